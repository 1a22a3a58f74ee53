//! libtorch's convolutions. Every form of the forward pass ends in `_convolution`, which traced models call directly.

mod call;
pub mod features;
pub mod fused;
mod with_relu;

use call::{backward_call, forward_call};
use features::problem;
use tch::Tensor;
pub use with_relu::{ADD_RELU, RELU};

use super::{INPUT, Pass, Route, crossed, describe, output_mask};
use crate::Result;
use crate::dispatch::{Args, Intercepted, Outputs, Value, empty, sizes};
use crate::tensor::check::has_kind_and_shape;

pub const FORWARD: Route = Route {
    operator: "aten::_convolution",
    input: INPUT,
    layer,
    passes: |_| Ok(vec![Pass::Forward]),
    problem: |args, pass, card| {
        let (conv, bias) = (forward_call(args)?, args.optional_tensor("bias")?);
        bias.map(|bias| has_kind_and_shape("bias", bias, conv.kind(), &conv.output_shape()[1..2]))
            .transpose()?;
        problem(&conv, pass, card, bias.is_some(), &[conv.x()])
    },
    serve: |_, args, _| {
        let conv = forward_call(args)?;
        let mut y = conv.layout().empty(conv.x(), conv.output_shape(), conv.kind())?;
        conv.forward(args.optional_tensor("bias")?, &mut y)?;
        Ok(vec![Some(y)])
    },
};

pub const BACKWARD: Route = Route {
    operator: "aten::convolution_backward",
    input: INPUT,
    layer,
    passes: |args| {
        let asked = [Pass::Dgrad, Pass::Wgrad].into_iter().zip(output_mask(args)?);
        Ok(asked.filter_map(|(pass, is_asked)| is_asked.then_some(pass)).collect())
    },
    problem: |args, pass, card| {
        let ((conv, _), grad) = (backward_call(args)?, args.tensor("grad_output")?);
        has_kind_and_shape("grad_output", grad, conv.kind(), conv.output_shape())?;
        match pass {
            Pass::Dgrad => problem(&conv, pass, card, false, &[grad]),
            _ => problem(&conv, pass, card, output_mask(args)?[2], &[grad, conv.x()]),
        }
    },
    serve: backward,
};

fn layer(args: &Args) -> Result<String> {
    layer_of(if args.bool("transposed")? { "conv-transpose" } else { "conv" }, args.tensor(INPUT)?, args)
}

fn layer_of(operator: &str, x: &Tensor, args: &Args) -> Result<String> {
    let (x, weight) = (describe(x)?, crossed(&args.tensor("weight")?.size()));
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

fn backward(call: &Intercepted, args: &Args, ours: &[Pass]) -> Result<Outputs> {
    let ((conv, weight_layout), grad) = (backward_call(args)?, args.tensor("grad_output")?);
    let (asked, has_wgrad) = (output_mask(args)?, ours.contains(&Pass::Wgrad));
    let served = [ours.contains(&Pass::Dgrad), has_wgrad, has_wgrad && asked[2]];
    let (x, kind) = (conv.x(), conv.kind());
    let gradients = [
        served[0].then(|| conv.layout().empty(x, &sizes(x)?, kind)).transpose()?,
        served[1].then(|| weight_layout.empty(x, &sizes(args.tensor("weight")?)?, kind)).transpose()?,
        served[2].then(|| empty(x, &conv.output_shape()[1..2], kind)).transpose()?,
    ];
    conv.backward(grad, &gradients)?;
    if served == asked {
        return Ok(gradients.into());
    }
    let left = asked.iter().zip(served).map(|(asked, served)| *asked && !served).collect();
    let others = call.run_original("output_mask", Value::Bools(left))?;
    Ok(gradients.into_iter().zip(others).map(|(ours, other)| ours.or(other)).collect())
}
