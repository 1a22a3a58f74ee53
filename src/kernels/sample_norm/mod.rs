//! Layer norm and group norm, whose statistics each belong to one sample.

mod group;
mod layer;

use std::fmt;

use tch::{Kind, Tensor};

use super::copy::{aligned, arranged};
use super::sizes::{Alignment, partial_sum_sharers, type_name};
use super::target::{Target, address, scratch};
use crate::Result;
use crate::sys::abi::sample_norm::{Grid, PerChannel, SampleTensors, SampleTiling};
use crate::tensor::activation::Activation;
use crate::tensor::layout::Layout;

/// Which values share their statistics.
#[derive(Clone, Copy)]
pub enum Over {
    /// Those along this axis. The statistics have the shape of x, but 1 there.
    Axis(usize),
    /// Those of a sample in one of this many groups of channels. The statistics are `[N, groups]`.
    Groups(i64, Activation),
}

impl Over {
    pub fn layout_of_statistics(self, of_x: Layout) -> Layout {
        if let Self::Axis(_) = self { of_x } else { Layout::Contiguous }
    }
}

/// A forward pass or, with `grad`, a backward one. What it writes is dense in `layout`, and x is not empty.
pub struct SamplePass<'a> {
    pub over: Over,
    pub layout: Layout,
    /// Only the forward pass reads it.
    pub eps: f64,
    pub x: &'a Tensor,
    pub grad: Option<&'a Tensor>,
    /// The weight and the bias.
    pub parameters: [Option<&'a Tensor>; 2],
    /// The mean and `1 / sqrt(variance + eps)`, which the forward pass writes. Along an axis they have the
    /// accumulator's type.
    pub statistics: [&'a Tensor; 2],
    /// The result, or the gradient of x.
    pub output: Option<&'a Tensor>,
    pub parameter_gradients: [Option<&'a Tensor>; 2],
}

/// What the problems of both norms have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Data {
    kind: Kind,
    /// `[outer, channels, inner]`
    sizes: [i64; 3],
    /// Of all tensors of that shape.
    alignment: Alignment,
    is_backward: bool,
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pass, kind) = (if self.is_backward { "backward" } else { "forward" }, type_name(self.kind));
        write!(f, "{pass}: {kind}, {:?}", self.sizes)
    }
}

impl Data {
    /// `count` values share their statistics, and a channel's parameters have `partials` partial sums.
    fn tiling(&self, count: i64, partials: i64, vector: i64, grid: Grid) -> SampleTiling {
        let [outer, channels, inner] = self.sizes;
        let (inverse_count, sharers) = (1.0 / count as f64, partial_sum_sharers(channels, partials));
        SampleTiling { outer, channels, inner, inverse_count, vector: vector as i32, sharers, grid }
    }
}

pub fn run(pass: &SamplePass) -> Result<()> {
    let SamplePass { over, layout, eps, output, .. } = *pass;
    let (x, target) = (arranged(layout, pass.x)?, Target::of(pass.x)?);
    let grad = pass.grad.map(|grad| arranged(layout, grad)).transpose()?;
    let [weight, bias] =
        pass.parameters.map(|given| given.map(|given| aligned(Layout::Contiguous, given)).transpose());
    let [mean, inverse] =
        pass.statistics.map(|statistic| aligned(over.layout_of_statistics(layout), statistic));
    let owners = [weight?, bias?, Some(mean?), Some(inverse?)];

    let [weight, bias, mean, inverse] = owners.each_ref().map(|owner| PerChannel::of(owner.as_ref()));
    let [weight_gradient, bias_gradient] = pass.parameter_gradients.map(PerChannel::of);
    let addresses @ [x_data, grad, output] = [Some(&x), grad.as_ref(), output].map(address);
    let tensors = SampleTensors {
        x: x_data,
        grad,
        output,
        weight,
        bias,
        mean,
        inverse,
        weight_gradient,
        bias_gradient,
        eps,
    };
    let (kind, shape, alignment) = (x.f_kind()?, x.size(), Alignment::of(addresses));
    let data = |sizes| Data { kind, sizes, alignment, is_backward: pass.grad.is_some() };
    let pairs = |count: i64, kind: Kind| scratch(&x, &[count, 2], kind);
    // SAFETY: all tensors are dense in the layout and alive, and their shapes are those that `SamplePass` names.
    unsafe {
        match over {
            Over::Axis(axis) => layer::launch(data(layout.around(&shape, axis)), tensors, pairs, &target),
            Over::Groups(groups, activation) => {
                let pixels = shape[2..].iter().product();
                let layout = if pixels == 1 { Layout::ChannelsLast } else { layout };
                let problem =
                    group::GroupProblem { data: data([shape[0], shape[1], pixels]), groups, layout };
                problem.launch(tensors, activation, pairs, &target)
            }
        }
    }
}
