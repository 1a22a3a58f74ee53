//! A 2D convolution, batch norm by given statistics, a residual and an activation, as one kernel. It has no gradient.

use tch::Tensor;

use super::after_conv::checked;
use crate::dispatch::{Args, Operator};
use crate::kernels::{FoldedNorm, Fusion};
use crate::ops::conv::check::ConvCall;
use crate::ops::conv::{cpu, forward_on_cuda};
use crate::{Activation, Result};

pub struct Folded;

impl Folded {
    fn run(
        args: &Args,
        y: &mut Tensor,
        compute: fn(&ConvCall, Fusion, &mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let [scale, offset, mean, var, bias, residual] =
            ["scale", "offset", "mean", "var", "bias", "residual"].map(|name| args.optional_tensor(name));
        let norm = Some(FoldedNorm { per_channel: [scale?, offset?, mean?, var?], eps: args.float("eps")? });
        let fusion =
            Fusion { bias: bias?, norm, residual: residual?, activation: Activation::of(args)?, slope: None };
        compute(&checked(args)?, fusion, y)
    }
}

impl Operator for Folded {
    const SCHEMA: &str = "tch_ops::_conv_batch_norm_eval(Tensor x, Tensor weight, Tensor? bias, Tensor? scale, \
                          Tensor? offset, Tensor mean, Tensor var, int[2] stride, int[2] padding, int[2] dilation, \
                          int groups, float eps, Tensor? residual, str activation) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = checked(args)?;
        super::after_conv::check_norm(args, &conv, ["scale", "offset", "mean", "var"])?;
        Ok(vec![conv.output(args.optional_tensor("bias")?, true)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, &mut outputs[0], cpu::forward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, &mut outputs[0], forward_on_cuda)
    }
}
