//! The ways in which a tensor can lie in memory. The crate's own tests include this file too.

use tch::Tensor;

/// The same values with the axes laid out in memory in this order.
fn laid_out(tensor: &Tensor, order: &[i64]) -> Tensor {
    let back: Vec<_> =
        (0..order.len() as i64).map(|axis| order.iter().position(|&o| o == axis).unwrap() as i64).collect();
    tensor.permute(order).contiguous().permute(back)
}

pub fn reversed(tensor: &Tensor) -> Tensor {
    laid_out(tensor, &(0..tensor.dim() as i64).rev().collect::<Vec<_>>())
}

pub fn channels_last(tensor: &Tensor) -> Tensor {
    let rank = tensor.dim() as i64;
    if rank < 3 {
        tensor.shallow_clone()
    } else {
        laid_out(tensor, &[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())
    }
}

fn offset_by_one(tensor: &Tensor) -> Tensor {
    Tensor::cat(&[tensor.new_zeros([1], (tensor.kind(), tensor.device())), tensor.reshape(-1)], 0)
        .narrow(0, 1, tensor.numel() as i64)
        .view(&tensor.size()[..])
}

fn channels_last_offset_by_one(tensor: &Tensor) -> Tensor {
    let mut view = offset_by_one(tensor).as_strided(tensor.size(), channels_last(tensor).stride(), 1);
    view.copy_(tensor);
    view
}

/// A view with gaps along one axis, filled with NaN.
fn sliced(tensor: &Tensor, axis: i64) -> Tensor {
    if tensor.dim() == 0 || tensor.numel() == 0 {
        return tensor.shallow_clone();
    }
    let axis = axis.rem_euclid(tensor.dim() as i64);
    let gap = tensor.narrow(axis, 0, 1).full_like(if tensor.is_floating_point() { f64::NAN } else { 1.0 });
    Tensor::cat(&[&gap, tensor, &gap], axis).narrow(axis, 1, tensor.size()[axis as usize])
}

/// The first sample, channel or column repeated by a stride of 0.
fn repeated(tensor: &Tensor, axis: i64) -> Tensor {
    if tensor.dim() == 0 { tensor.shallow_clone() } else { tensor.slice(axis, 0, 1, 1).expand_as(tensor) }
}

pub type Layout = (&'static str, fn(&Tensor) -> Tensor);

pub const LAYOUTS: [Layout; 8] = [
    ("contiguous", Tensor::shallow_clone),
    ("reversed", reversed),
    ("channels-last", channels_last),
    ("offset by one", offset_by_one),
    ("channels-last, offset by one", channels_last_offset_by_one),
    ("channel slice", |tensor| sliced(tensor, 1)),
    ("column slice", |tensor| sliced(tensor, -1)),
    ("stride 0", |tensor| repeated(tensor, 0)),
];
