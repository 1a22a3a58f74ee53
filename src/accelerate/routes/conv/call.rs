//! A call of libtorch's convolution as one of ours, in the layouts that libtorch would give its results.

use tch::{Kind, Tensor};

use crate::Result;
use crate::accelerate::routes::{INPUT, needs, on_device_of, output_mask};
use crate::cuda::Tf32;
use crate::dispatch::{Args, Dim};
use crate::kernels::Fusion;
use crate::ops::conv::check::ConvCall;
use crate::ops::conv::{self, Gradients, cpu};
use crate::ops::conv_nd::check::ConvNdCall;
use crate::ops::conv_nd::{self, depthwise, fused};
use crate::tensor::layout::Layout;
use crate::tensor::window::{Window, check_pair};

pub enum Call<'a> {
    Planar(ConvCall<'a>),
    /// In 1D or 3D, or transposed.
    Depthwise(ConvNdCall<'a>),
}

impl Call<'_> {
    pub fn x(&self) -> &Tensor {
        match self {
            Self::Planar(conv) => conv.x,
            Self::Depthwise(conv) => &conv.x,
        }
    }

    pub fn kind(&self) -> Kind {
        let (Self::Planar(ConvCall { kind, .. }) | Self::Depthwise(ConvNdCall { kind, .. })) = self;
        *kind
    }

    pub fn layout(&self) -> Layout {
        let (Self::Planar(ConvCall { layout, .. }) | Self::Depthwise(ConvNdCall { layout, .. })) = self;
        *layout
    }

    fn in_layout(mut self, new: Layout) -> Self {
        let (Self::Planar(ConvCall { layout, .. }) | Self::Depthwise(ConvNdCall { layout, .. })) = &mut self;
        *layout = new;
        self
    }

    pub fn output_shape(&self) -> &[Dim] {
        match self {
            Self::Planar(conv) => &conv.output_shape,
            Self::Depthwise(conv) => &conv.output_shape,
        }
    }

    pub fn forward(&self, bias: Option<&Tensor>, y: &mut Tensor) -> Result<()> {
        match self {
            Self::Planar(call) => on_device_of(call.x, [conv::forward_on_cuda, cpu::forward], |run| {
                run(call, Fusion::of_bias(bias), y)
            }),
            Self::Depthwise(call) => {
                on_device_of(&call.x, [fused::forward_on_cuda, conv_nd::cpu::forward], |run| {
                    run(call, Fusion::of_bias(bias), y)
                })
            }
        }
    }

    pub fn backward(&self, grad: &Tensor, gradients: &Gradients) -> Result<()> {
        let own = || gradients.each_ref().map(|gradient| gradient.as_ref().map(Tensor::shallow_clone));
        match self {
            Self::Planar(call) => {
                on_device_of(call.x, [conv::backward_on_cuda, cpu::backward], |run| run(call, grad, own()))
            }
            Self::Depthwise(call) => {
                let paths = [depthwise::backward_on_cuda, conv_nd::cpu::backward];
                on_device_of(&call.x, paths, |run| run(call, grad, own()))
            }
        }
    }
}

fn planar<'a>(args: &'a Args, x: &'a Tensor, allows_tf32: bool) -> Result<ConvCall<'a>> {
    let pair = |name, least| match args.ints(name)?[..] {
        [both] => check_pair(name, &[both; 2], least),
        ref values => check_pair(name, values, least),
    };
    let window =
        Window { stride: pair("stride", 1)?, padding: pair("padding", 0)?, dilation: pair("dilation", 1)? };
    let conv = ConvCall::new(x, args.tensor("weight")?, window, Some(args.int("groups")?))?;
    // Without cuDNN, a dense convolution follows cuBLAS's switches, and each backend has a layout of its own.
    needs(tch::Cuda::user_enabled_cudnn() || conv.is_depthwise, "cuDNN is switched off")?;
    Ok(ConvCall { allows_tf32: Some(allows_tf32), ..conv })
}

fn depthwise_of_any_rank(args: &Args, is_transposed: bool) -> Result<ConvNdCall<'_>> {
    let conv = ConvNdCall::with_input(args, args.tensor(INPUT)?, is_transposed)?;
    needs(
        conv.has_batch && conv.is_depthwise(),
        "in 1D and 3D, and if transposed, only depthwise ones are routed",
    )?;
    // In these corners libtorch takes other backends, whose layouts differ.
    let has_pixels = |shape: &[i64]| shape[2..].iter().any(|&side| side > 1);
    let output = conv.output_shape.iter().map(Dim::get).collect::<Result<Vec<_>>>()?;
    needs(has_pixels(&conv.x.size()) && has_pixels(&output), "a map of one pixel is in both layouts")?;
    needs(
        conv.slides.iter().all(|slide| slide.output_padding < slide.stride),
        "its output padding is a stride or more",
    )?;
    needs(tch::Cuda::user_enabled_cudnn() || !is_transposed, "cuDNN is switched off")?;
    let (weight, is_line) = (conv.weight, conv.slides.len() == 1);
    let is_usual = weight.stride() == Layout::Contiguous.dense_strides(&weight.size());
    needs(!is_line || is_usual, "its weight is strided")?;
    Ok(conv)
}

/// Its layout is that of libtorch's output.
fn checked(args: &Args, allows_tf32: bool) -> Result<Call<'_>> {
    let (x, weight, is_transposed) = (args.tensor(INPUT)?, args.tensor("weight")?, args.bool("transposed")?);
    let output_padding = args.ints("output_padding")?;
    let is_unpadded = [1, x.dim().saturating_sub(2)].contains(&output_padding.len())
        && output_padding.iter().all(|&n| n == 0);
    needs(is_transposed || is_unpadded, "it has an output padding")?;
    let call = match x.dim() == 4 && !is_transposed {
        true => Call::Planar(planar(args, x, allows_tf32)?),
        false => Call::Depthwise(depthwise_of_any_rank(args, is_transposed)?),
    };
    Ok(call.in_layout(output_layout(x, weight)?))
}

fn output_layout(x: &Tensor, weight: &Tensor) -> Result<Layout> {
    // libtorch makes lines contiguous.
    let may_be_nhwc = tch::Cuda::user_enabled_cudnn() && x.f_kind()? != Kind::Double && x.dim() > 3;
    let layout = either(Layout::suggested_by(x)?, Layout::suggested_by(weight)?);
    Ok(if may_be_nhwc { layout } else { Layout::Contiguous })
}

/// Of the operators in `with_relu.rs`.
pub fn with_relu_call(args: &Args) -> Result<ConvCall<'_>> {
    let conv = planar(args, args.tensor("self")?, Tf32::switches()?.convolution)?;
    needs(
        tch::Cuda::user_enabled_cudnn() && conv.kind != Kind::Double,
        "cuDNN is switched off, or it is f64",
    )?;
    Ok(ConvCall { layout: output_layout(conv.x, conv.weight)?, ..conv })
}

/// cuDNN's choice for two tensors.
fn either(a: Layout, b: Layout) -> Layout {
    if a == Layout::ChannelsLast { a } else { b }
}

/// A traced model brings its own switches.
pub fn forward_call(args: &Args) -> Result<Call<'_>> {
    needs(
        args.bool("cudnn_enabled")? == tch::Cuda::user_enabled_cudnn(),
        "it was traced with cuDNN switched otherwise",
    )?;
    checked(args, args.bool("allow_tf32")?)
}

/// The call, in the layout that libtorch gives the input's gradient, and the layout of the weight's.
///
/// libtorch converts x, then the incoming gradient to what x suggests, and takes each layout from the two tensors of
/// that pass. A tensor with one channel or one pixel may be in both layouts, and then stays as it is.
pub fn backward_call(args: &Args) -> Result<(Call<'_>, Layout)> {
    let (conv, grad) = (checked(args, Tf32::switches()?.convolution)?, args.tensor("grad_output")?);
    let (x, layout) = (args.tensor(INPUT)?, conv.layout());
    if layout == Layout::Contiguous {
        return Ok((conv, Layout::Contiguous));
    }
    let once_converted = |layout, tensor: &Tensor| match tensor.size()[..] {
        [_, 1, 1, 1] => Layout::Contiguous,
        _ => layout,
    };
    let converts_x = output_mask(args)?[1] && !layout.holds(x)?;
    let of_x = if converts_x { once_converted(layout, x) } else { Layout::suggested_by(x)? };
    let of_grad = if Layout::suggested_by(grad)? == of_x { of_x } else { once_converted(of_x, grad) };
    Ok((conv.in_layout(either(of_grad, Layout::suggested_by(args.tensor("weight")?)?)), of_x))
}
