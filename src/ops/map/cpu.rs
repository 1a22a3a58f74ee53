//! Evaluates a program node by node with libtorch. Halves are computed in f32.

use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::expression::{Op, Reduction};
use crate::kernels::elementwise::Job;
use crate::tensor::broadcast::reduced_axes;
use crate::tensor::check::accumulator;

fn evaluate(op: Op, arguments: &[&Tensor], job: &Job) -> Result<Tensor> {
    let wide = accumulator(job.kind);
    let number = |value: f64| Tensor::f_scalar_tensor(value, (wide, Device::Cpu));
    let truth = |mask: Result<Tensor, _>| mask?.f_to_kind(wide);
    Ok(match (op, arguments) {
        (Op::Input(index), _) => job.inputs[index].f_to_kind(wide),
        (Op::Number(bits), _) => Tensor::from(f64::from_bits(bits)).f_to_kind(wide),
        (Op::Scale, _) => number(job.scale),
        (Op::Round, [a]) => a.f_to_kind(job.kind)?.f_to_kind(wide),
        (Op::Neg, [a]) => a.f_neg(),
        (Op::Abs, [a]) => a.f_abs(),
        (Op::Sign, [a]) => a.f_sign(),
        (Op::Sqrt, [a]) => a.f_sqrt(),
        (Op::Rsqrt, [a]) => a.f_rsqrt(),
        (Op::Exp, [a]) => a.f_exp(),
        (Op::Expm1, [a]) => a.f_expm1(),
        (Op::Log, [a]) => a.f_log(),
        (Op::Log1p, [a]) => a.f_log1p(),
        (Op::Sin, [a]) => a.f_sin(),
        (Op::Cos, [a]) => a.f_cos(),
        (Op::Tanh, [a]) => a.f_tanh(),
        (Op::Sigmoid, [a]) => a.f_sigmoid(),
        (Op::Erf, [a]) => a.f_erf(),
        (Op::Relu, [a]) => a.f_relu(),
        (Op::Add, [a, b]) => a.f_add(b),
        (Op::Sub, [a, b]) => a.f_sub(b),
        (Op::Mul, [a, b]) => a.f_mul(b),
        (Op::Div, [a, b]) => a.f_div(b),
        (Op::Pow, [a, b]) => a.f_pow(b),
        (Op::Min, [a, b]) => a.f_minimum(b),
        (Op::Max, [a, b]) => a.f_maximum(b),
        (Op::Less, [a, b]) => truth(a.f_lt_tensor(b)),
        (Op::AtMost, [a, b]) => truth(a.f_le_tensor(b)),
        (Op::Equal, [a, b]) => truth(a.f_eq_tensor(b)),
        (Op::Unequal, [a, b]) => truth(a.f_ne_tensor(b)),
        (Op::Where, [test, a, b]) => a.f_where_self(&test.f_to_kind(Kind::Bool)?, b),
        _ => unreachable!("{op:?} has {} arguments", arguments.len()),
    }?)
}

pub fn run(job: &Job) -> Result<()> {
    let (graph, roots) = (&job.program.graph, &job.program.outputs);
    let (last_uses, mut values) = (graph.last_uses(roots), Vec::<Option<Tensor>>::new());
    for (id, (op, arguments)) in graph.nodes.iter().enumerate() {
        let tensors: Vec<_> = arguments.iter().filter_map(|&argument| values[argument].as_ref()).collect();
        values.push(last_uses[id].map(|_| evaluate(*op, &tensors, job)).transpose()?);
        arguments
            .iter()
            .filter(|&&argument| last_uses[argument] == Some(id))
            .for_each(|&argument| values[argument] = None);
    }
    for (value, output) in roots.iter().filter_map(|&root| values[root].as_ref()).zip(&job.outputs) {
        let (value, axes) = (value.f_expand(&job.shape[..], false)?, reduced_axes(&job.shape, output));
        let axes: Vec<_> = (0..job.shape.len() as i64).filter(|&axis| axes[axis as usize]).collect();
        let result = match job.reduction {
            _ if axes.is_empty() => value,
            Reduction::Max => value.f_amax(&axes[..], true)?,
            Reduction::Min => value.f_amin(&axes[..], true)?,
            Reduction::Sum | Reduction::Mean => value.f_sum_dim_intlist(&axes[..], true, None)?,
        };
        output.shallow_clone().f_copy_(&result.f_reshape(output.size())?)?;
    }
    Ok(())
}
