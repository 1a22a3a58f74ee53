//! What one kernel computes: an expression, or a derivative of it of any order.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use super::graph::{Graph, Id, Op};
use super::parser::{MAX_INPUTS, parse};
use crate::error::require;
use crate::sys::lock;
use crate::{Error, Result};

/// Each order multiplies the nodes. No second derivative has as many.
const MAX_NODES: usize = 1 << 18;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
}

impl Reduction {
    pub fn named(name: &str) -> Result<Self> {
        let all = [("sum", Self::Sum), ("mean", Self::Mean), ("max", Self::Max), ("min", Self::Min)];
        let found = all.into_iter().find_map(|(known, reduction)| (known == name).then_some(reduction));
        found.ok_or_else(|| Error::argument("reduction", "sum, mean, max or min", format_args!("{name:?}")))
    }

    pub fn selects(self) -> bool {
        matches!(self, Self::Max | Self::Min)
    }
}

/// The function of the expression's value `v` that a program starts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    /// `v`
    Plain,
    /// `v * scale`
    Scaled,
    /// `v == extreme`, which is one more input.
    Ties,
    /// `v * (v == extreme) / ties`, which are two more inputs. Its gradient is that of a maximum or minimum.
    Selected,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Recipe {
    pub expression: String,
    /// How many inputs the expression has.
    pub inputs: usize,
    pub form: Form,
    /// For each differentiation, the inputs whose gradients become the outputs. The gradients of the earlier outputs
    /// are then appended to the inputs.
    pub derivatives: Vec<Vec<usize>>,
}

#[derive(Debug)]
pub struct Program {
    pub recipe: Recipe,
    pub graph: Graph,
    pub inputs: usize,
    pub outputs: Vec<Id>,
}

impl Recipe {
    pub fn new(expression: &str, inputs: usize, form: Form) -> Self {
        Self { expression: expression.into(), inputs, form, derivatives: vec![] }
    }

    pub fn program(self) -> Result<Arc<Program>> {
        const MOST_KEPT: usize = 1024;
        static KEPT: LazyLock<Mutex<HashMap<Recipe, Arc<Program>>>> = LazyLock::new(Mutex::default);
        let kept = || lock(&KEPT);
        if let Some(program) = kept().get(&self) {
            return Ok(program.clone());
        }
        let (program, mut kept) = (Arc::new(self.clone().build()?), kept());
        if kept.len() >= MOST_KEPT {
            kept.clear();
        }
        kept.insert(self, program.clone());
        Ok(program)
    }

    fn build(self) -> Result<Program> {
        require!((1..=MAX_INPUTS).contains(&self.inputs), "inputs", "1 to {MAX_INPUTS} tensors", self.inputs);
        let ((mut graph, value), mut inputs) = (parse(&self.expression, self.inputs)?, self.inputs);
        let next_input = |graph: &mut Graph, inputs: &mut usize| {
            *inputs += 1;
            graph.add(Op::Input(*inputs - 1), &[])
        };
        let mut outputs = vec![match self.form {
            Form::Plain => value,
            Form::Scaled => {
                let scale = graph.add(Op::Scale, &[]);
                graph.add(Op::Mul, &[value, scale])
            }
            Form::Ties | Form::Selected => {
                let sides = [graph.add(Op::ToElement, &[value]), next_input(&mut graph, &mut inputs)];
                let is_tie = graph.add(Op::Equal, &sides);
                if self.form == Form::Ties {
                    is_tie
                } else {
                    let terms = [graph.add(Op::Mul, &[value, is_tie]), next_input(&mut graph, &mut inputs)];
                    graph.add(Op::Div, &terms)
                }
            }
        }];
        for wanted in &self.derivatives {
            require!(
                wanted.iter().all(|&input| input < inputs),
                "wanted",
                "inputs below {inputs}",
                format_args!("{wanted:?}")
            );
            let seeds: Vec<_> =
                outputs.iter().map(|&output| (output, next_input(&mut graph, &mut inputs))).collect();
            outputs = graph.gradients(&seeds, wanted);
            let nodes = graph.nodes.len();
            require!(
                nodes <= MAX_NODES,
                "expression",
                "a derivative of at most {MAX_NODES} operations",
                nodes
            );
        }
        Ok(Program { recipe: self, graph, inputs, outputs })
    }
}
