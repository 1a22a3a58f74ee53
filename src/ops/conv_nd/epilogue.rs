//! The bias, the residual and the activation of a convolution whose kernel lacks them, as one expression.

use tch::Tensor;

use crate::ops::map::f_map;
use crate::tensor::check::widened;
use crate::{Activation, Result};

/// The expression that applies the activation to the expression `y`. `min` would share its slope at the corner.
fn around(activation: Activation, y: &str) -> String {
    let relu6 = |y: &str| format!("where({y} >= 6, 6, relu({y}))");
    match activation {
        Activation::None => y.into(),
        Activation::Relu | Activation::Silu | Activation::Gelu => format!("{activation}({y})"),
        Activation::Relu6 => relu6(y),
        Activation::Hardswish => format!("({y}) * {} / 6", relu6(&format!("{y} + 3"))),
    }
}

/// The activation of the sum of `y` and those `terms` that are there, in one pass. `y` is in f32 or f64.
pub fn activated_sum(activation: Activation, y: Tensor, terms: [Option<&Tensor>; 2]) -> Result<Tensor> {
    let mut inputs = vec![y];
    for term in terms.into_iter().flatten() {
        inputs.push(widened(term)?);
    }
    if activation == Activation::None && inputs.len() == 1 {
        return Ok(inputs.remove(0));
    }
    f_map(&around(activation, &["a", "b", "c"][..inputs.len()].join(" + ")), &inputs)
}
