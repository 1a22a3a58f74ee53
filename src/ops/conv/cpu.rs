//! Convolutions on the CPU, by libtorch's own kernels. Halves are computed in f32.

use std::sync::LazyLock;

use tch::Tensor;

use super::Gradients;
use super::plan::Plan;
use crate::Result;
use crate::dispatch::{Handle, Value};
use crate::ops::check::widened;
use crate::ops::window::Window;

pub fn forward(plan: &Plan, bias: Option<&Tensor>, relu: bool, output: &mut Tensor) -> Result<()> {
    plan.axes()?;
    let (Window { stride, padding, dilation }, bias) = (plan.window, bias.map(widened).transpose()?);
    let mut y =
        widened(plan.x)?.f_conv2d(&widened(plan.weight)?, bias, stride, padding, dilation, plan.groups)?;
    if relu {
        y = y.f_relu_()?;
    }
    Ok(output.f_copy_(&y)?)
}

pub fn backward(plan: &Plan, grad: &Tensor, mut gradients: Gradients) -> Result<()> {
    // tch has no binding for it.
    static BACKWARD: LazyLock<Result<Handle>> = LazyLock::new(|| Handle::find("aten::convolution_backward"));
    let before =
        [widened(grad)?.into(), widened(plan.x)?.into(), widened(plan.weight)?.into(), [plan.filters].into()];
    let wanted = Value::Bools(gradients.iter().map(Option::is_some).collect());
    let arguments = plan.window.among(before, [false.into(), [0, 0].into(), plan.groups.into(), wanted]);
    let results = BACKWARD.as_ref().map_err(Clone::clone)?.call(&arguments)?;
    for (gradient, result) in gradients.iter_mut().zip(&results) {
        gradient
            .iter_mut()
            .zip(result.tensors())
            .try_for_each(|(gradient, result)| gradient.f_copy_(result))?;
    }
    Ok(())
}
