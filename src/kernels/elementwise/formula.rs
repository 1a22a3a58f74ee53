//! The CUDA statements that compute some nodes of a graph: one for each node, or a loop over a table of them.
//!
//! The time to compile statements grows faster than their number. That of a table hardly grows.

use std::fmt::Write;

use crate::Result;
use crate::error::require;
use crate::expression::{Graph, Id, Op};

/// NVRTC takes a few seconds for statements of this [`cost`].
const MOST_COMPILED: usize = 4000;

fn formula(op: Op, arguments: &[usize]) -> String {
    let template = match op {
        Op::Input(index) => return format!("x[{index}]"),
        Op::Number(bits) => return format!("A(__longlong_as_double({bits:#x}ull))"),
        Op::Scale => "scale",
        Op::ToElement => "A(T(#0))",
        Op::Neg => "-#0",
        Op::Abs => "fabs(#0)",
        Op::Sign => "(#0 > 0) - (#0 < 0)",
        Op::Sqrt => "sqrt(#0)",
        Op::Rsqrt => "rsqrt(#0)",
        Op::Exp => "exp(#0)",
        Op::Expm1 => "expm1(#0)",
        Op::Log => "log(#0)",
        Op::Log1p => "log1p(#0)",
        Op::Sin => "sin(#0)",
        Op::Cos => "cos(#0)",
        Op::Tanh => "tanh(#0)",
        Op::Sigmoid => "1 / (1 + exp(-#0))",
        Op::Erf => "erf(#0)",
        Op::Relu => "#0 <= 0 ? A(0) : #0",
        Op::Floor => "floor(#0)",
        Op::Round => "rint(#0)",
        Op::Softplus => "#0 > 20 ? #0 : log1p(exp(#0))",
        Op::Atan2 => "atan2(#0, #1)",
        Op::Clamp => "smaller(larger(#0, #1), #2)",
        Op::Add => "#0 + #1",
        Op::Sub => "#0 - #1",
        Op::Mul => "#0 * #1",
        Op::Div => "#0 / #1",
        Op::Pow => "pow(#0, #1)",
        Op::Min => "smaller(#0, #1)",
        Op::Max => "larger(#0, #1)",
        Op::Less => "#0 < #1",
        Op::AtMost => "#0 <= #1",
        Op::Equal => "#0 == #1",
        Op::Unequal => "#0 != #1",
        Op::Where => "#0 != 0 ? #1 : #2",
    };
    arguments
        .iter()
        .enumerate()
        .fold(template.into(), |text, (i, id)| text.replace(&format!("#{i}"), &format!("v{id}")))
}

/// About how many instructions the compiler gets for an operation.
fn cost(op: Op) -> usize {
    match op {
        Op::Pow | Op::Sin | Op::Cos | Op::Atan2 | Op::Softplus => 20,
        Op::Exp | Op::Expm1 | Op::Log | Op::Log1p | Op::Tanh | Op::Sigmoid | Op::Erf => 8,
        Op::Div | Op::Sqrt | Op::Rsqrt => 4,
        _ => 1,
    }
}

/// Sets `y[index]` for each `(index, node)` of `outputs`, from `x` and `scale`.
pub fn statements(graph: &Graph, outputs: &[(usize, Id)]) -> Result<String> {
    let roots: Vec<_> = outputs.iter().map(|&(_, root)| root).collect();
    let mut order = graph.depth_first(&roots);
    if order.iter().map(|&id| cost(graph.nodes[id].0)).sum::<usize>() > MOST_COMPILED {
        return interpreted(graph, &order, outputs);
    }
    order.sort_unstable();
    let mut text = String::new();
    for id in order {
        let (op, arguments) = &graph.nodes[id];
        let _ = writeln!(text, "    const A v{id} = {};", formula(*op, arguments));
    }
    for (index, root) in outputs {
        let _ = writeln!(text, "    y[{index}] = v{root};");
    }
    Ok(text)
}

/// A place for each node's value, which a later node takes over after its last use, and how many places that makes.
fn places(graph: &Graph, order: &[Id], outputs: &[(usize, Id)]) -> (Vec<usize>, usize) {
    let mut readers = vec![0; graph.nodes.len()];
    let reads = order.iter().flat_map(|&id| &graph.nodes[id].1).chain(outputs.iter().map(|(_, root)| root));
    reads.for_each(|&id| readers[id] += 1);
    let (mut places, mut free, mut count) = (vec![0; graph.nodes.len()], vec![], 0);
    for &id in order {
        for &argument in &graph.nodes[id].1 {
            readers[argument] -= 1;
            free.extend((readers[argument] == 0).then_some(places[argument]));
        }
        places[id] = free.pop().unwrap_or(count);
        count = count.max(places[id] + 1);
    }
    (places, count)
}

/// A step of the table is one word: 8 bits for its case, and 14 each for the places of its result and arguments. A
/// number's bits follow its step.
fn interpreted(graph: &Graph, order: &[Id], outputs: &[(usize, Id)]) -> Result<String> {
    const MOST_PLACES: usize = 1 << 14;
    let (places, count) = places(graph, order, outputs);
    require!(
        count <= MOST_PLACES,
        "expression",
        "a derivative that keeps at most {MOST_PLACES} values at once",
        count
    );
    let (mut cases, mut table) = (vec![], String::new());
    for &id in order {
        let (op, arguments) = &graph.nodes[id];
        let case = if let Op::Number(_) = op { Op::Number(0) } else { *op };
        let index = cases.iter().position(|&known| known == case).unwrap_or(cases.len());
        cases.extend((index == cases.len()).then_some(case));
        let fields = [id].iter().chain(arguments).rev().fold(0, |word, &id| word << 14 | places[id] as u64);
        let _ = write!(table, "{:#x}ull,", fields << 8 | index as u64);
        if let Op::Number(bits) = op {
            let _ = write!(table, "{bits:#x}ull,");
        }
    }
    let mut text = format!(
        "    static const uint64_t kSteps[] = {{{table}}};
    A values[{count}];
    values[0] = 0;
#pragma unroll 1
    for (int i = 0; i < sizeof(kSteps) / 8; ++i) {{
      const uint64_t step = kSteps[i];
      auto field = [&](int n) -> A& {{ return values[step >> (8 + 14 * n) & 0x3fff]; }};
      const A v1 = field(1), v2 = field(2), v3 = field(3);
      switch (step & 0xff) {{\n"
    );
    for (index, &op) in cases.iter().enumerate() {
        let value = match op {
            Op::Number(_) => "A(__longlong_as_double(kSteps[++i]))".into(),
            _ => formula(op, &[1, 2, 3]),
        };
        let _ = writeln!(text, "        case {index}: field(0) = {value}; break;");
    }
    text += "      }\n    }\n";
    for &(index, root) in outputs {
        let _ = writeln!(text, "    y[{index}] = values[{}];", places[root]);
    }
    Ok(text)
}
