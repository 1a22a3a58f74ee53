//! A depthwise convolution and layer norm over its channels, as one kernel. It has no gradient, and takes only what
//! that kernel does.

use tch::Tensor;

use crate::dispatch::{Args, Operator};
use crate::error::require;
use crate::kernels::depthwise::layer_norm::LayerNormProblem;
use crate::ops::conv_nd::check::ConvNdCall;
use crate::tensor::check;
use crate::tensor::layout::Layout;
use crate::{Error, Result};

pub struct Call<'a> {
    pub conv: ConvNdCall<'a>,
    pub problem: LayerNormProblem,
    /// The convolution's bias, and the norm's weight and bias.
    per_channel: [Option<&'a Tensor>; 3],
    eps: f64,
}

impl<'a> Call<'a> {
    pub fn of(args: &'a Args) -> Result<Self> {
        let conv = ConvNdCall::of(args, false)?;
        require!(conv.has_batch && conv.slides.len() == 2, "x", "the shape [N, C, H, W]", "another");
        require!(conv.is_depthwise(), "groups", "one for each channel", conv.groups);
        let problem = LayerNormProblem { geometry: conv.shape()?.geometry, kind: conv.kind };
        if let Some((_, need)) = problem.needs().into_iter().find(|&(holds, _)| !holds) {
            return Err(Error::new(format_args!("it needs {need}")));
        }
        let [bias, scale, offset] = ["bias", "scale", "offset"].map(|name| conv.per_filter(args, name));
        Ok(Self { per_channel: [bias?, scale?, offset?], conv, problem, eps: check::eps(args)? })
    }
}

/// The result is channels-last.
pub struct AfterDepthwise;

impl Operator for AfterDepthwise {
    const SCHEMA: &str = "tch_ops::_depthwise_layer_norm(Tensor x, Tensor weight, Tensor? bias, int[] stride, \
                          int[] padding, int[] dilation, int groups, Tensor? scale, Tensor? offset, float eps) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = Call::of(args)?.conv;
        Ok(vec![Layout::ChannelsLast.empty(&conv.x, &conv.output_shape, conv.kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let Call { conv, per_channel, eps, .. } = Call::of(args)?;
        let [bias, scale, offset] = per_channel.map(|given| given.map(check::widened).transpose());
        let ([stride, padding, _, dilation], weight) = (conv.lists(), check::widened(conv.weight)?);
        let sums =
            check::widened(&conv.x)?.f_conv2d(&weight, bias?, stride, padding, dilation, conv.groups)?;
        let y = sums.f_movedim(1, -1)?.f_layer_norm([conv.filters], scale?, offset?, eps, false)?;
        Ok(outputs[0].f_copy_(&y.f_movedim(-1, 1)?)?)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let Call { conv, problem, per_channel, eps } = Call::of(args)?;
        if outputs[0].numel() == 0 {
            return Ok(());
        }
        problem.run([&conv.x, conv.weight], per_channel, eps, &outputs[0])
    }
}
