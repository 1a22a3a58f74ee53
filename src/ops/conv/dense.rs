//! Convolutions with several channels in a group, on CUDA: chooses the kernel, and lays the tensors out for it.

use tch::Tensor;

use super::plan::Plan;
use super::{direct, implicit};
use crate::Result;
use crate::cuda::Tf32;
use crate::ops::layout::Layout;
use crate::ops::product::{Machine, Shifts, has_hopper_kernel};
use crate::ops::window::Axis;

/// Up to this many channels or filters in a group, a product's tiles would be mostly empty.
const NARROW: i64 = 32;

/// The sizes of a convolution whose images are dense in one layout.
pub struct Convolution {
    pub machine: Machine,
    pub batch: i64,
    pub groups: i64,
    /// In each group.
    pub channels: i64,
    pub filters: i64,
    pub axes: [Axis; 2],
    pub layout: Layout,
    pub shifts: Option<Shifts>,
    is_narrow: bool,
}

impl Convolution {
    pub fn new(plan: &Plan, shifts: Option<Shifts>) -> Result<Self> {
        let (machine, axes) = (Machine::of(plan.x, Tf32::current()?.convolution)?, plan.axes()?);
        let (channels, filters) = (plan.channels / plan.groups, plan.filters / plan.groups);
        let is_pointwise = axes.iter().all(|axis| (axis.kernel, axis.stride, axis.padding) == (1, 1, 0));
        let is_packed = |count: i64| count % machine.pack() == 0;
        let has_packs = is_packed(channels) && is_packed(filters);
        let is_narrow = machine.has_tensor_cores()
            && shifts.is_none()
            && (plan.groups > 1 || !is_pointwise)
            && (channels.min(filters) <= NARROW || !has_packs);
        // Hopper's copy engine follows a window only through channels-last images, and repays the two copies.
        let takes_planes = is_pointwise && is_packed(i64::from(axes[0].size) * i64::from(axes[1].size));
        let converts =
            !is_narrow && !takes_planes && has_packs && shifts.is_none() && has_hopper_kernel(&machine)?;
        let layout = if converts { Layout::ChannelsLast } else { plan.layout };
        Ok(Self {
            machine,
            batch: plan.output_shape[0].get()?,
            groups: plan.groups,
            channels,
            filters,
            axes,
            layout,
            shifts,
            is_narrow,
        })
    }

    pub fn input_sizes(&self) -> [i64; 4] {
        [self.batch, self.groups * self.channels, self.axes[0].size.into(), self.axes[1].size.into()]
    }

    pub fn output_sizes(&self) -> [i64; 4] {
        [self.batch, self.groups * self.filters, self.axes[0].outputs.into(), self.axes[1].outputs.into()]
    }

    pub fn forward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        relu: bool,
        y: &Tensor,
    ) -> Result<()> {
        let (x, bias) = (self.layout.arranged(x)?, bias.map(Tensor::f_contiguous).transpose()?);
        self.layout.fill(y, |y| match self.is_narrow.then(|| direct::Pass::forward(self)).flatten() {
            Some(pass) => pass.run(&x, weight, bias.as_ref(), relu, y),
            None => implicit::forward(self, &x, weight, bias.as_ref(), relu, y),
        })
    }

    pub fn backward(
        &self,
        [grad, x, weight]: [&Tensor; 3],
        x_gradient: Option<&Tensor>,
        weight_gradient: Option<&Tensor>,
    ) -> Result<()> {
        let grad = self.layout.arranged(grad)?;
        if let Some(gradient) = x_gradient {
            self.layout.fill(gradient, |gradient| {
                match self.is_narrow.then(|| direct::Pass::input_gradient(self)).flatten() {
                    Some(pass) => pass.run(&grad, weight, None, false, gradient),
                    None => implicit::input_gradient(self, &grad, weight, gradient),
                }
            })?;
        }
        let Some(gradient) = weight_gradient else { return Ok(()) };
        let x = self.layout.arranged(x)?;
        match self.is_narrow.then(|| direct::WeightPass::new(self)).flatten() {
            Some(pass) => pass.run(&x, &grad, gradient),
            None => implicit::weight_gradient(self, &x, &grad, gradient),
        }
    }
}
