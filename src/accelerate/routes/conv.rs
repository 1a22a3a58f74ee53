//! libtorch's convolutions. Every form of the forward pass ends in `_convolution`, which traced models call directly.

use tch::{Device, Kind, Tensor};

use super::{INPUT, Pass, Route, alignment, crossed, describe, is_plain, needs, on_device_of, output_mask};
use crate::Result;
use crate::accelerate::rule::{self, Problem};
use crate::cuda::{DeviceGuard, Tf32};
use crate::dispatch::{Args, Intercepted, Outputs, Value, empty, sizes};
use crate::kernels::{self, Machine, Target};
use crate::ops::conv::check::ConvCall;
use crate::ops::conv::{self, cpu};
use crate::sys::abi::launch::Card;
use crate::tensor::check::has_kind_and_shape;
use crate::tensor::layout::Layout;
use crate::tensor::window::{Window, check_pair};

pub const FORWARD: Route = Route {
    operator: "aten::_convolution",
    layer,
    passes: |_| Ok(vec![Pass::Forward]),
    problem: |args, pass, card| {
        let (conv, bias) = (forward_call(args)?, args.optional_tensor("bias")?);
        conv.check_bias(bias)?;
        problem(&conv, pass, card, bias.is_some(), &[conv.x])
    },
    serve: |_, args, _| {
        let (conv, bias) = (forward_call(args)?, args.optional_tensor("bias")?);
        let mut y = conv.output(bias, true)?;
        on_device_of(conv.x, [conv::forward_on_cuda, cpu::forward], |run| run(&conv, bias, false, &mut y))?;
        Ok(vec![Some(y)])
    },
};

pub const BACKWARD: Route = Route {
    operator: "aten::convolution_backward",
    layer,
    passes: |args| {
        let asked = [Pass::Dgrad, Pass::Wgrad].into_iter().zip(output_mask(args)?);
        Ok(asked.filter_map(|(pass, is_asked)| is_asked.then_some(pass)).collect())
    },
    problem: |args, pass, card| {
        let ((conv, _), grad) = (backward_call(args)?, args.tensor("grad_output")?);
        has_kind_and_shape("grad_output", grad, conv.kind, &conv.output_shape)?;
        match pass {
            Pass::Dgrad => problem(&conv, pass, card, false, &[grad]),
            _ => problem(&conv, pass, card, output_mask(args)?[2], &[grad, conv.x]),
        }
    },
    serve: backward,
};

/// The rule's verdict on a call that does not come through libtorch's operator.
pub fn is_forward_faster(conv: ConvCall, has_bias: bool) -> Result<bool> {
    let Device::Cuda(index) = conv.x.device() else { return Ok(false) };
    let (_device, allows_tf32) = (DeviceGuard::enter(index as i32)?, Some(Tf32::switches()?.convolution));
    let (card, conv) = (Target::on(conv.x.device())?.card, ConvCall { allows_tf32, ..conv });
    Ok(rule::judge(&problem(&conv, Pass::Forward, &card, has_bias, &[conv.x])?, Pass::Forward, &card).0)
}

fn layer(args: &Args) -> Result<String> {
    let operator = if args.bool("transposed")? { "conv-transpose" } else { "conv" };
    let (x, weight) = (describe(args.tensor(INPUT)?)?, crossed(&args.tensor("weight")?.size()));
    let mut text = format!("{operator} {x}, weight {weight}");
    for (name, default) in [("stride", 1), ("padding", 0), ("dilation", 1)] {
        let values = args.ints(name)?;
        if values.iter().any(|&value| value != default) {
            text += &format!(", {name} {}", crossed(&values));
        }
    }
    let groups = args.int("groups")?;
    Ok(if groups == 1 { text } else { format!("{text}, groups {groups}") })
}

/// Its layout is that of libtorch's output.
fn checked(args: &Args, allows_tf32: bool) -> Result<ConvCall<'_>> {
    let (x, weight) = (args.tensor(INPUT)?, args.tensor("weight")?);
    needs(!args.bool("transposed")?, "transposed convolutions are not routed")?;
    needs(x.dim() == 4, "only 2D convolutions are routed")?;
    needs(matches!(args.ints("output_padding")?[..], [0] | [0, 0]), "it has an output padding")?;
    let pair = |name, least| match args.ints(name)?[..] {
        [both] => check_pair(name, &[both; 2], least),
        ref values => check_pair(name, values, least),
    };
    let window =
        Window { stride: pair("stride", 1)?, padding: pair("padding", 0)?, dilation: pair("dilation", 1)? };
    let conv = ConvCall::new(x, weight, window, Some(args.int("groups")?))?;

    // Without cuDNN, a dense convolution follows cuBLAS's switches, and each backend has a layout of its own.
    let has_cudnn = tch::Cuda::user_enabled_cudnn();
    needs(has_cudnn || conv.is_depthwise, "cuDNN is switched off")?;
    let may_be_nhwc = has_cudnn && conv.kind != Kind::Double;
    let layout = if may_be_nhwc {
        either(Layout::suggested_by(x)?, Layout::suggested_by(weight)?)
    } else {
        Layout::Contiguous
    };
    Ok(ConvCall { layout, allows_tf32: Some(allows_tf32), ..conv })
}

/// cuDNN's choice for two tensors.
fn either(a: Layout, b: Layout) -> Layout {
    if a == Layout::ChannelsLast { a } else { b }
}

/// A traced model brings its own switches.
fn forward_call(args: &Args) -> Result<ConvCall<'_>> {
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
fn backward_call(args: &Args) -> Result<(ConvCall<'_>, Layout)> {
    let (conv, grad) = (checked(args, Tf32::switches()?.convolution)?, args.tensor("grad_output")?);
    if conv.layout == Layout::Contiguous {
        return Ok((conv, Layout::Contiguous));
    }
    let once_converted = |layout, tensor: &Tensor| match tensor.size()[..] {
        [_, 1, 1, 1] => Layout::Contiguous,
        _ => layout,
    };
    let converts_x = output_mask(args)?[1] && !conv.layout.holds(conv.x)?;
    let of_x = if converts_x { once_converted(conv.layout, conv.x) } else { Layout::suggested_by(conv.x)? };
    let of_grad = if Layout::suggested_by(grad)? == of_x { of_x } else { once_converted(of_x, grad) };
    Ok((ConvCall { layout: either(of_grad, Layout::suggested_by(conv.weight)?), ..conv }, of_x))
}

fn backward(call: &Intercepted, args: &Args, ours: &[Pass]) -> Result<Outputs> {
    let ((conv, weight_layout), grad) = (backward_call(args)?, args.tensor("grad_output")?);
    let (asked, has_wgrad) = (output_mask(args)?, ours.contains(&Pass::Wgrad));
    let served = [ours.contains(&Pass::Dgrad), has_wgrad, has_wgrad && asked[2]];
    let gradients = [
        served[0].then(|| conv.layout.empty(conv.x, &sizes(conv.x)?, conv.kind)).transpose()?,
        served[1].then(|| weight_layout.empty(conv.x, &sizes(conv.weight)?, conv.kind)).transpose()?,
        served[2].then(|| empty(conv.x, &conv.output_shape[1..2], conv.kind)).transpose()?,
    ];
    on_device_of(conv.x, [conv::backward_on_cuda, cpu::backward], |run| {
        run(&conv, grad, gradients.each_ref().map(|gradient| gradient.as_ref().map(Tensor::shallow_clone)))
    })?;
    if served == asked {
        return Ok(gradients.into());
    }
    let left = asked.iter().zip(served).map(|(asked, served)| *asked && !served).collect();
    let others = call.run_original("output_mask", Value::Bools(left))?;
    Ok(gradients.into_iter().zip(others).map(|(ours, other)| ours.or(other)).collect())
}

/// `channels` and `filters` are those of one group; `stride` is the product of both axes'; `pixels` and `width` are the
/// output's; `inputs` and `outputs` count elements; `alignment` is that of the innermost runs, in bytes.
pub const FEATURES: [&str; 20] = [
    "bytes",
    "tensor_cores",
    "nhwc",
    "is_plain",
    "alignment",
    "bias",
    "batch",
    "groups",
    "channels",
    "filters",
    "taps",
    "kernel_height",
    "kernel_width",
    "stride",
    "dilation",
    "pixels",
    "width",
    "inputs",
    "outputs",
    "products",
];

/// `read` are the images that the pass reads.
fn problem(conv: &ConvCall, pass: Pass, card: &Card, has_bias: bool, read: &[&Tensor]) -> Result<Problem> {
    let geometry = conv.geometry()?;
    let [inputs, outputs] = [geometry.input_sizes(), geometry.output_sizes()]
        .map(|sizes| sizes.into_iter().fold(1, i64::saturating_mul));
    needs(inputs > 0, "the batch is empty")?;
    let is_nhwc = conv.layout == Layout::ChannelsLast;
    needs(
        !(conv.is_depthwise && is_nhwc) || inputs.max(outputs) <= i32::MAX.into(),
        "at this size libtorch's layout depends on the release of cuDNN",
    )?;

    let is_tf32 = conv.kind == Kind::Float && conv.allows_tf32 == Some(true);
    let machine = Machine { kind: conv.kind, is_tf32, has_wgmma: card.has_wgmma != 0 };
    let pass = match pass {
        Pass::Forward => kernels::conv::Pass::Forward,
        Pass::Dgrad => kernels::conv::Pass::Dgrad,
        _ => kernels::conv::Pass::Wgrad,
    };
    let config = match conv.is_depthwise {
        true => kernels::depthwise::best_config(&geometry, conv.kind, pass)?,
        false => kernels::conv::best_config(&geometry, machine, pass)?,
    };

    let ([.., height, width], [kh, kw]) = (geometry.output_sizes(), conv.kernel);
    let runs = match (is_nhwc, conv.is_depthwise) {
        (true, true) => conv.channels,
        (true, false) => geometry.channels | geometry.filters,
        (false, _) if kh * kw == 1 => (height * width) | (inputs / geometry.batch / conv.channels),
        (false, _) => width | geometry.input_sizes()[3],
    };
    let values: [i64; FEATURES.len()] = [
        machine.element_bytes(),
        (machine.has_tensor_cores() && !conv.is_depthwise).into(),
        is_nhwc.into(),
        read.iter().try_fold(true, |all, image| is_plain(conv.layout, image).map(|is| all && is))?.into(),
        alignment(runs, machine.element_bytes()),
        has_bias.into(),
        geometry.batch,
        geometry.groups,
        geometry.channels,
        geometry.filters,
        kh * kw,
        kh,
        kw,
        conv.window.stride.iter().product(),
        conv.window.dilation[0].max(conv.window.dilation[1]),
        height * width,
        width,
        inputs,
        outputs,
        outputs.saturating_mul(geometry.channels * kh * kw),
    ];
    let family = config.split(' ').take(2).collect::<Vec<_>>().join("-");
    Ok(Problem { family, features: FEATURES.into_iter().zip(values).collect() })
}
