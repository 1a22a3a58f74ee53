//! What a rewritten model calls. A graph holds no shapes, so each call chooses between `conv` and what it replaced.

use tch::Tensor;

use super::ending;
use crate::accelerate::routes::card_of;
use crate::accelerate::routes::conv::fused::{self, Setting};
use crate::accelerate::{Acceleration, mode};
use crate::dispatch::{Args, Definition, Handle, Operator};
use crate::ops::conv_nd::check::ConvNdCall;
use crate::tensor::layout::is_strided;
use crate::{Activation, Result};

pub const NAME: &str = "tch_ops::_routed_conv";

pub static DEFINITION: Definition = Definition::of::<RoutedConv>().composite();

/// The arguments of libtorch's convolutions, with which `conv`'s start.
pub const LIBTORCHS: [&str; 7] = ["x", "weight", "bias", "stride", "padding", "dilation", "groups"];

/// An error means that only libtorch takes these arguments, as it does a residual that broadcasts.
fn is_ours(args: &Args) -> Result<bool> {
    args.check_one_device(false)?;
    if !args.named_tensors().all(|(_, tensor)| is_strided(tensor)) {
        return Ok(false);
    }
    let conv = ConvNdCall::of(args, false)?;
    let bias = conv.residual(args).and(conv.bias(args))?;
    if mode::get() == Acceleration::Always {
        return Ok(true);
    }
    let endings = [bias.is_some(), args.has("residual")?, Activation::of(args)? != Activation::None];
    let (card, endings) = (card_of(&conv.x)?, endings.into_iter().map(i64::from).sum());
    fused::is_faster(conv, &card, Setting { has_bias: bias.is_some(), endings, trains: false })
}

fn by_libtorch(args: &Args) -> Result<Tensor> {
    let rank = args.tensor("weight")?.dim().clamp(3, 5) - 2;
    ending::by_libtorch(
        args,
        Handle::find(&format!("aten::conv{rank}d"))?.call_for_tensor(&args.copies(&LIBTORCHS)?)?,
    )
}

struct RoutedConv;

impl Operator for RoutedConv {
    const SCHEMA: &str = "tch_ops::_routed_conv(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, \
                          int[] dilation, int groups, Tensor? residual, bool is_residual_first, \
                          str activation) -> Tensor";
    // A trace makes such a residual of a size.
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        Ok(vec![match is_ours(args) {
            Ok(true) => {
                let arguments = args.copies(&[&LIBTORCHS[..], &["residual", "activation"]].concat())?;
                ending::laid_out(args, Handle::find("tch_ops::conv")?.call_for_tensor(&arguments)?)?
            }
            _ => by_libtorch(args)?,
        }])
    }
}
