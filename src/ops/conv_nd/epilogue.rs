//! The way back through a convolution's activation, in one pass that also sums the bias's gradient.

use tch::Tensor;

use crate::dispatch::{empty, sizes};
use crate::ops::map::derivative::gradients_of;
use crate::tensor::views::followed_by_axes;
use crate::{Activation, Result};

/// The gradient before the activation, and the bias's if `sums` asked for it.
pub type Unwound = (Tensor, Option<Tensor>);

/// In `expression`, `a + b` stands for the convolution and its bias, and `c` is `kept`. Its derivative reads only `c`,
/// so the others give no more than their shapes.
fn unwind(expression: &str, kept: &Tensor, grad: &Tensor, sums: bool) -> Result<Unwound> {
    let kept = kept.f_detach()?;
    let unread = || followed_by_axes(&empty(&kept, &sizes(&kept)?[1..2], kept.f_kind()?)?, kept.dim() - 2);
    let bias = sums.then(unread).transpose()?;
    let inputs = [&kept, bias.as_ref().unwrap_or(&kept), &kept];
    let mut gradients = gradients_of(expression, &inputs, grad, &[true, sums, false])?;
    let by_bias = gradients.get(1).map(|by_bias| by_bias.f_flatten(0, -1)).transpose()?;
    Ok((gradients.remove(0), by_bias))
}

/// `y` is its result.
pub fn through_relu(y: &Tensor, grad: &Tensor, sums: bool) -> Result<Unwound> {
    match sums {
        true => unwind("where(c <= 0, 0, a + b)", y, grad, sums),
        false => Ok((gradients_of("relu(a)", &[&y.f_detach()?], grad, &[true])?.remove(0), None)),
    }
}

/// Where the activation is flat, even a NaN becomes 0.
pub fn through_slope(slope: &Tensor, grad: &Tensor, sums: bool) -> Result<Unwound> {
    unwind("where(c == 0, 0, (a + b) * c)", slope, grad, sums)
}

/// From its input, which autograd follows. `min` would share its slope at the corner.
pub fn through_activation(activation: Activation, input: &Tensor, grad: &Tensor) -> Result<Tensor> {
    let relu6 = |y: &str| format!("where({y} >= 6, 6, relu({y}))");
    let expression = match activation {
        Activation::None => "a".into(),
        Activation::Relu | Activation::Silu | Activation::Gelu => format!("{activation}(a)"),
        Activation::Relu6 => relu6("a"),
        Activation::Hardswish => format!("a * {} / 6", relu6("a + 3")),
    };
    Ok(gradients_of(&expression, &[input], grad, &[true])?.remove(0))
}
