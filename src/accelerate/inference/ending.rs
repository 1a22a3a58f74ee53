//! The residual and the activation that end a rewritten convolution or norm.

use tch::Tensor;

use crate::dispatch::Args;
use crate::tensor::layout::Layout;
use crate::{Activation, Result};

/// Ends a result of libtorch's, which nothing else reads.
pub fn by_libtorch(args: &Args, y: Tensor) -> Result<Tensor> {
    let mut y = match args.optional_tensor("residual")? {
        Some(residual) if args.bool("is_residual_first")? => residual.f_add(&y)?,
        Some(residual) => y.f_add(residual)?,
        None => y,
    };
    Ok(match args.str("activation")?.parse()? {
        Activation::None => y,
        Activation::Relu => y.f_relu_()?,
        Activation::Relu6 => y.f_relu6_()?,
        Activation::Silu => y.f_silu_()?,
        Activation::Gelu => y.f_gelu_("none")?,
        Activation::Hardswish => y.f_hardswish_()?,
    })
}

/// A sum has the layout of its first term, and the model may view it. `y` is ours, and ended.
pub fn laid_out(args: &Args, y: Tensor) -> Result<Tensor> {
    let (Some(first), true) = (args.optional_tensor("residual")?, args.bool("is_residual_first")?) else {
        return Ok(y);
    };
    let layout = Layout::of(first)?;
    if layout.holds(first)? { layout.dense(&y) } else { Ok(y) }
}
