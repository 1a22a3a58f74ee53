//! cuDNN's convolutions with a ReLU, which `torch.jit.optimize_for_inference` emits. cuDNN fuses them too, so the rule
//! judges them as convolutions without a bias.

use tch::Tensor;

use super::call::{Call, with_relu_call};
use super::features::problem;
use crate::accelerate::routes::{Pass, Route, is_one, needs, on_device_of};
use crate::dispatch::Args;
use crate::kernels::Fusion;
use crate::ops::conv::check::ConvCall;
use crate::ops::conv::{cpu, forward_on_cuda};
use crate::tensor::check::has_kind_and_shape;
use crate::{Activation, Result};

pub const RELU: Route = Route {
    operator: "aten::cudnn_convolution_relu",
    input: "self",
    layer: |args| {
        super::layer_of(
            if args.declares("z") { "conv-add-relu" } else { "conv-relu" },
            args.tensor("self")?,
            args,
        )
    },
    passes: |_| Ok(vec![Pass::Forward]),
    problem: |args, pass, card| {
        let conv = with_relu_call(args)?;
        let residual = fusion_of(args, &conv)?.residual;
        let read: Vec<&Tensor> = [conv.x].into_iter().chain(residual).collect();
        problem(&Call::Planar(conv), pass, card, false, &read)
    },
    serve: |_, args, _| {
        let conv = with_relu_call(args)?;
        let (fusion, mut y) = (fusion_of(args, &conv)?, conv.output(None, true)?);
        on_device_of(conv.x, [forward_on_cuda, cpu::forward], |run| run(&conv, fusion, &mut y))?;
        Ok(vec![Some(y)])
    },
};

pub const ADD_RELU: Route = Route { operator: "aten::cudnn_convolution_add_relu", ..RELU };

fn fusion_of<'a>(args: &'a Args, conv: &ConvCall) -> Result<Fusion<'a>> {
    let (bias, residual) = (args.optional_tensor("bias")?, args.tensor_if_declared("z")?);
    conv.check_bias(bias)?;
    if let Some(residual) = residual {
        has_kind_and_shape("z", residual, conv.kind, &conv.output_shape)?;
        needs(!args.has("alpha")? || is_one(args, "alpha"), "it has a factor")?;
    }
    Ok(Fusion { bias, residual, activation: Activation::Relu, ..Fusion::default() })
}
