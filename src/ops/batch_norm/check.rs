//! The check of the batch norm operators, for every device.

use tch::{Kind, Tensor};

use crate::dispatch::{Args, Dim, Dims};
use crate::error::require;
use crate::kernels::norm::Settings;
use crate::tensor::check;
use crate::tensor::layout::Layout;
use crate::{Activation, Result};

pub struct BatchNormCall {
    pub kind: Kind,
    shape: Dims,
    axis: usize,
    layout: Layout,
}

impl BatchNormCall {
    /// Each tensor has the shape of x or one value per channel, as its name says.
    pub fn of(args: &Args) -> Result<Self> {
        let (x, axis) = (args.tensor("x")?, args.int("channel_dim")?);
        let (kind, shape) = check::floating_shape("x", x, 2.., "[N, C, …]")?;
        let rank = shape.len() as i64;
        require!((-rank..rank).contains(&axis), "channel_dim", "one of the {rank} axes of `x`", axis);
        let call = Self { kind, shape, axis: axis.rem_euclid(rank) as usize, layout: Layout::of(x)? };
        for (name, tensor) in args.named_tensors() {
            match name {
                "x" => {}
                "residual" | "grad" | "output" => check::has_kind_and_shape(name, tensor, kind, &call.shape)?,
                _ => check::per_channel(name, tensor, kind, call.channels())?,
            }
        }
        Ok(call)
    }

    pub fn check_count(&self) -> Result<()> {
        check_count(&self.shape, self.axis)
    }

    pub fn channels(&self) -> Dim {
        self.shape[self.axis].clone()
    }

    pub fn empty_like_x(&self, like: &Tensor) -> Result<Tensor> {
        self.layout.empty(like, &self.shape, self.kind)
    }
}

/// For the statistics of a batch of this shape.
pub fn check_count(shape: &[Dim], channel_axis: usize) -> Result<()> {
    // The batch comes last, so that a symbolic one is compared only when it decides.
    for (axis, size) in shape.iter().enumerate().rev() {
        if axis != channel_axis && !size.equals(1)? {
            return Ok(());
        }
    }
    Err(crate::Error::argument("x", "more than one value per channel", format_args!("the shape {shape:?}")))
}

/// Of arguments that have been checked.
pub fn settings_of(args: &Args, activation: Activation) -> Result<Settings> {
    let x = args.tensor("x")?;
    let (layout, shape) = (Layout::of(x)?, x.size());
    let sizes = layout.around(&shape, args.int("channel_dim")?.rem_euclid(shape.len() as i64) as usize);
    Ok(Settings { layout, sizes, eps: args.float("eps")?, activation, is_inverted: false })
}
