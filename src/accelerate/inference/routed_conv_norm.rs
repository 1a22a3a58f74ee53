//! What a rewritten model calls for a convolution, a permutation and a layer norm, as in ConvNeXt. Each call chooses
//! between one kernel and the two routed operators.

use tch::Tensor;

use super::{routed_conv, routed_norm};
use crate::accelerate::routes::card_of;
use crate::accelerate::{Acceleration, mode};
use crate::dispatch::{Args, Definition, Handle, Operator, Value};
use crate::ops::Builtin;
use crate::ops::norms::after_depthwise::{AfterDepthwise, Call};
use crate::tensor::layout::{Layout, is_strided};
use crate::{Activation, Result};

pub const NAME: &str = "tch_ops::_routed_conv_norm";

pub static DEFINITION: Definition = Definition::of::<RoutedConvNorm>().composite();

const CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];

/// An error means that the kernel does not take these arguments.
fn is_one_kernel(args: &Args) -> Result<bool> {
    args.check_one_device(false)?;
    let Call { conv, problem, .. } = Call::of(args)?;
    let is_over_channels = args.ints("order")? == CHANNELS_LAST && args.ints("shape")? == [conv.filters];
    if !is_over_channels
        || !args.named_tensors().all(|(_, tensor)| is_strided(tensor))
        || mode::is_forced_off()
    {
        return Ok(false);
    }
    Ok(mode::get() == Acceleration::Always
        || Layout::ChannelsLast.holds(&conv.x)? && problem.is_one_wave(&card_of(&conv.x)?)?)
}

fn apart(args: &Args) -> Result<Tensor> {
    let call = |name, mut arguments: Vec<Value>| {
        arguments.extend([Value::None, false.into(), Activation::None.into()]);
        Handle::find(name)?.call_for_tensor(&arguments)
    };
    let y = call(routed_conv::NAME, args.copies(&routed_conv::LIBTORCHS)?)?.f_permute(args.ints("order")?)?;
    let mut arguments = vec![y.into()];
    arguments.extend(args.copies(&["scale", "offset", "eps"])?);
    arguments.extend([Value::None, Value::None, Value::None, args.value("shape")?.plain_copy()]);
    call(routed_norm::NAME, arguments)
}

struct RoutedConvNorm;

impl Operator for RoutedConvNorm {
    const SCHEMA: &str = "tch_ops::_routed_conv_norm(Tensor x, Tensor weight, Tensor? bias, int[] stride, \
                          int[] padding, int[] dilation, int groups, int[] order, int[] shape, Tensor? scale, \
                          Tensor? offset, float eps) -> Tensor";
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        if !is_one_kernel(args).unwrap_or(false) {
            return Ok(vec![apart(args)?]);
        }
        let arguments = args.copies(&[&routed_conv::LIBTORCHS[..], &["scale", "offset", "eps"]].concat())?;
        Ok(vec![AfterDepthwise::call_one(&arguments)?.f_permute(CHANNELS_LAST)?])
    }
}
