//! Expressions as graphs in which equal nodes are one, and their derivatives.

use std::collections::HashMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    Input(usize),
    /// The bits of an f64.
    Number(u64),
    /// A factor that each launch gives: that of a mean.
    Scale,
    /// Rounds to the tensors' type.
    ToElement,
    Neg,
    Abs,
    Sign,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Erf,
    Relu,
    Floor,
    /// Halves go to the even neighbour.
    Round,
    Softplus,
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,
    Atan2,
    Less,
    AtMost,
    Equal,
    Unequal,
    Where,
    Clamp,
}

pub type Id = usize;

/// A node comes after its arguments, so one sweep visits a graph in order, however deep it is.
#[derive(Debug, Clone, Default)]
pub struct Graph {
    pub nodes: Vec<(Op, Vec<Id>)>,
    known: HashMap<(Op, Vec<Id>), Id>,
}

impl Graph {
    pub fn number(&mut self, value: f64) -> Id {
        self.add(Op::Number(value.to_bits()), &[])
    }

    fn value_of(&self, id: Id) -> Option<f64> {
        if let Op::Number(bits) = self.nodes[id].0 { Some(f64::from_bits(bits)) } else { None }
    }

    pub fn add(&mut self, op: Op, arguments: &[Id]) -> Id {
        let value = |index: usize| self.value_of(*arguments.get(index)?);
        // Enough to keep the slow `pow` out of a square and its derivatives.
        match (op, value(0), value(1)) {
            (Op::Sub, Some(a), Some(b)) if (a - b).is_finite() => return self.number(a - b),
            (Op::Pow, _, Some(1.0)) => return arguments[0],
            (Op::Pow, _, Some(2.0)) => return self.add(Op::Mul, &[arguments[0]; 2]),
            _ => {}
        }
        *self.known.entry((op, arguments.to_vec())).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    /// For each node, the last one that reads it on the way to `roots`; a root's is past the end.
    pub fn last_uses(&self, roots: &[Id]) -> Vec<Option<Id>> {
        let mut last = vec![None; self.nodes.len()];
        roots.iter().for_each(|&root| last[root] = Some(self.nodes.len()));
        for (id, (_, arguments)) in self.nodes.iter().enumerate().rev() {
            if last[id].is_some() {
                arguments.iter().for_each(|&argument| last[argument] = last[argument].or(Some(id)));
            }
        }
        last
    }

    /// The nodes that `roots` need, each after its arguments and as late as can be, so that few values wait at a time.
    pub fn depth_first(&self, roots: &[Id]) -> Vec<Id> {
        let (mut order, mut is_done) = (vec![], vec![false; self.nodes.len()]);
        let mut path: Vec<_> = roots.iter().rev().copied().collect();
        while let Some(&id) = path.last() {
            if let Some(&argument) = self.nodes[id].1.iter().find(|&&argument| !is_done[argument]) {
                path.push(argument);
                continue;
            }
            path.pop();
            order.extend((!std::mem::replace(&mut is_done[id], true)).then_some(id));
        }
        order
    }

    /// The gradients of the numbered `inputs`, from pairs of a node and its gradient. Reverse mode adds a few nodes
    /// for each one, so nesting costs no more than length.
    pub fn gradients(&mut self, seeds: &[(Id, Id)], inputs: &[usize]) -> Vec<Id> {
        let mut varies = vec![];
        for (op, arguments) in &self.nodes {
            let is_wanted = matches!(op, Op::Input(input) if inputs.contains(input));
            varies.push(is_wanted || arguments.iter().any(|&argument| varies[argument]));
        }
        let mut sums: Vec<Option<Id>> = vec![None; varies.len()];
        for &(node, gradient) in seeds {
            self.accumulate(&mut sums[node], gradient);
        }
        for id in (0..varies.len()).rev() {
            let Some(gradient) = sums[id] else { continue };
            for (position, argument) in
                self.nodes[id].1.clone().into_iter().enumerate().filter(|&(_, argument)| varies[argument])
            {
                if let Some(term) = self.through(id, position, gradient) {
                    self.accumulate(&mut sums[argument], term);
                }
            }
        }
        let gradient = |&input: &usize| {
            let node = self.add(Op::Input(input), &[]);
            sums.get(node).copied().flatten().unwrap_or_else(|| self.number(0.0))
        };
        inputs.iter().map(gradient).collect()
    }

    fn accumulate(&mut self, sum: &mut Option<Id>, term: Id) {
        *sum = Some(sum.map_or(term, |sum| self.add(Op::Add, &[sum, term])));
    }

    /// What the gradient `g` of node `y` gives one of its arguments, with PyTorch's conventions at kinks.
    fn through(&mut self, y: Id, position: usize, g: Id) -> Option<Id> {
        use Op::*;
        macro_rules! node {
            ($value:literal) => { self.number($value) };
            ($id:ident) => { $id };
            (($op:ident $($argument:tt)+)) => {{
                let arguments = [$(node!($argument)),+];
                self.add($op, &arguments)
            }};
        }
        let (op, arguments) = self.nodes[y].clone();
        let (a, b) = (arguments[0], arguments[1.min(arguments.len() - 1)]);
        let (own, other) = if position == 0 { (a, b) } else { (b, a) };
        Some(match (op, position) {
            (Input(_) | Number(_) | Scale | Sign | Floor | Round | Less | AtMost | Equal | Unequal, _)
            | (Where, 0) => {
                return None;
            }
            (Add | ToElement, _) | (Sub, 0) => g,
            (Neg | Sub, _) => node!((Neg g)),
            (Abs, _) => node!((Mul g (Sign a))),
            (Sqrt, _) => node!((Div g (Mul 2.0 y))),
            (Rsqrt, _) => node!((Neg (Mul (Mul g 0.5) (Mul y (Mul y y))))),
            (Exp, _) => node!((Mul g y)),
            (Expm1, _) => node!((Mul g (Add y 1.0))),
            (Log, _) => node!((Div g a)),
            (Log1p, _) => node!((Div g (Add a 1.0))),
            (Sin, _) => node!((Mul g (Cos a))),
            (Cos, _) => node!((Mul g (Neg (Sin a)))),
            (Tanh, _) => node!((Mul g (Sub 1.0 (Mul y y)))),
            (Sigmoid, _) => node!((Mul g (Mul y (Sub 1.0 y)))),
            (Erf, _) => {
                let factor = self.number(std::f64::consts::FRAC_2_SQRT_PI);
                node!((Mul g (Mul factor (Exp (Neg (Mul a a))))))
            }
            (Relu, _) => node!((Where (AtMost a 0.0) 0.0 g)),
            (Mul, _) => node!((Mul g other)),
            (Div, 0) => node!((Div g b)),
            (Div, _) => node!((Neg (Mul (Div g b) y))),
            (Pow, 0) => node!((Where (Equal b 0.0) 0.0 (Mul (Mul g b) (Pow a (Sub b 1.0))))),
            (Pow, _) => node!((Mul g (Where (Mul (Equal a 0.0) (AtMost 0.0 b)) 0.0 (Mul y (Log a))))),
            (Min, _) => node!((Where (Less other own) 0.0 (Where (Equal a b) (Mul g 0.5) g))),
            (Max, _) => node!((Where (Less own other) 0.0 (Where (Equal a b) (Mul g 0.5) g))),
            (Softplus, _) => node!((Where (Less 20.0 a) g (Mul g (Sigmoid a)))),
            (Atan2, _) => {
                let square = node!((Add (Mul a a) (Mul b b)));
                let numerator = if position == 0 { b } else { node!((Neg a)) };
                // The inner choice keeps 0 / 0 out of the next derivative.
                node!((Where (Equal square 0.0) 0.0 (Div (Mul g numerator) (Where square square 1.0))))
            }
            (Clamp, _) => {
                let high = arguments[2];
                let is_chosen = match position {
                    0 => node!((Mul (AtMost b a) (AtMost a high))),
                    1 => node!((Mul (Less a b) (Less b high))),
                    _ => node!((Add (Less high a) (Less high b))),
                };
                node!((Where is_chosen g 0.0))
            }
            (Where, 1) => node!((Where a g 0.0)),
            (Where, _) => node!((Where a 0.0 g)),
        })
    }
}
