//! What each operator computes, written with tch's built-ins. Autograd through these gives the gradients.
//! The tests run them in f64; the benchmark times them.

use tch::Tensor;

fn pad_symmetric(x: &Tensor, width: i64) -> Tensor {
    (2..x.dim() as i64).fold(x.shallow_clone(), |x, axis| {
        let edge = |start| x.narrow(axis, start, width).flip(axis);
        Tensor::cat(&[edge(0), x.shallow_clone(), edge(-width)], axis)
    })
}

fn dilated(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, dilation: i64) -> Tensor {
    match x.dim() {
        4 => x.conv2d(weight, bias, [1; 2], [0; 2], [dilation; 2], 1),
        _ => x.conv3d(weight, bias, [1; 3], [0; 3], [dilation; 3], 1),
    }
}

pub fn msd_conv(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, dilation: i64, relu: bool) -> Tensor {
    let y = dilated(&pad_symmetric(x, dilation), weight, bias, dilation);
    if relu { y.relu() } else { y }
}

/// Each channel is padded once, by the largest dilation.
///
/// In half precision, one rounding that falls the other way moves later ReLUs across zero. So, given the
/// `stored` result of a block, each layer is computed from the stored channels before it, and is checked by itself.
pub fn msd_block(
    x: &Tensor,
    weights: &[Tensor],
    bias: &Tensor,
    dilations: &[i64],
    stored: Option<&Tensor>,
) -> Tensor {
    let margin = *dilations.iter().max().unwrap();
    let biases = bias.split_with_sizes(weights.iter().map(|weight| weight.size()[0]).collect::<Vec<_>>(), 0);
    let (mut channels, mut padded) = (vec![x.shallow_clone()], pad_symmetric(x, margin));
    for ((weight, bias), &dilation) in weights.iter().zip(&biases).zip(dilations) {
        let crop = |y: Tensor, axis: usize| y.narrow(axis as i64, margin - dilation, x.size()[axis]);
        let y = (2..x.dim()).fold(dilated(&padded, weight, Some(bias), dilation), crop).relu();
        let as_stored =
            stored.map(|stored| (stored.narrow(1, weight.size()[1], weight.size()[0]) - &y).detach() + &y);
        padded = Tensor::cat(&[padded, pad_symmetric(as_stored.as_ref().unwrap_or(&y), margin)], 1);
        channels.push(y);
    }
    Tensor::cat(&channels, 1)
}
