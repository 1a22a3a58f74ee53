//! Shapes that broadcast, and loops over strided tensors.

use tch::Tensor;

use crate::Result;
use crate::dispatch::{Dim, Dims};

/// Aligned at the last axis; `None` if they do not fit.
pub fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Option<Dims>> {
    let (longer, shorter) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut common = Dims::from(longer);
    for (size, other) in common.iter_mut().rev().zip(shorter.iter().rev()) {
        if size.equals(1)? {
            *size = other.clone();
        } else if !other.equals(1)? && !size.equals(other)? {
            return Ok(None);
        }
    }
    Ok(Some(common))
}

/// A view with leading axes of size 1.
pub fn with_rank(tensor: &Tensor, rank: usize) -> Result<Tensor> {
    Ok((tensor.dim()..rank).try_fold(tensor.shallow_clone(), |tensor, _| tensor.f_unsqueeze(0))?)
}

/// `y = a * b` for matrices that are not empty, by a `product` of `[B,M,K]` and `[B,K,N]`. A batch axis that only one
/// operand has becomes more of M or N, so the other is not repeated.
pub fn as_one_batch(
    [a, b, y]: &[Tensor; 3],
    product: impl FnOnce(Tensor, Tensor) -> Result<Tensor>,
) -> Result<()> {
    let (a, b, sizes) = (with_rank(a, y.dim())?, with_rank(b, y.dim())?, y.size());
    let (a_sizes, b_sizes, m, n) = (a.size(), b.size(), y.dim() as i64 - 2, y.dim() as i64 - 1);
    let axes = |owners: [bool; 2]| -> Vec<i64> {
        (0..m)
            .filter(|&axis| {
                [&a_sizes, &b_sizes].map(|own| own[axis as usize] == sizes[axis as usize]) == owners
            })
            .collect()
    };
    let [shared, rows, columns] = [[true, true], [true, false], [false, true]].map(axes);
    let (batch, depth) = (shared.iter().map(|&axis| sizes[axis as usize]).product(), a_sizes[n as usize]);
    let a = a.f_permute([&shared[..], &columns, &rows, &[m, n]].concat())?.f_reshape([batch, -1, depth])?;
    let b =
        b.f_permute([&shared[..], &rows, &[m], &columns, &[n]].concat())?.f_reshape([batch, depth, -1])?;
    let mut y = y.f_permute([&shared[..], &rows, &[m], &columns, &[n]].concat())?;
    Ok(y.f_copy_(&product(a, b)?.f_reshape(y.size())?)?)
}

/// The axes of `shape` that `output` lacks.
pub fn reduced_axes(shape: &[i64], output: &Tensor) -> Vec<bool> {
    let sizes = output.size();
    let sizes = std::iter::repeat_n(&1, shape.len() - sizes.len()).chain(&sizes);
    sizes.zip(shape).map(|(own, full)| own != full).collect()
}

/// One axis of an iteration, with the stride of each operand.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LoopAxis {
    pub size: i64,
    pub is_reduced: bool,
    pub strides: Vec<i64>,
}

/// A tensor's strides along the axes of a shape that it broadcasts to.
pub fn broadcast_strides(tensor: &Tensor, rank: usize) -> Vec<i64> {
    let own = tensor
        .size()
        .into_iter()
        .zip(tensor.stride())
        .map(|(size, stride)| if size == 1 { 0 } else { stride });
    std::iter::repeat_n(0, rank - tensor.dim()).chain(own).collect()
}

/// The axes, fastest first in the memory of operand `lead`, with neighbours merged where every operand allows it.
pub fn merged_axes(shape: &[i64], reduced: &[bool], strides: &[Vec<i64>], lead: usize) -> Vec<LoopAxis> {
    let axis = |i: usize| LoopAxis {
        size: shape[i],
        is_reduced: reduced[i],
        strides: strides.iter().map(|own| own[i]).collect(),
    };
    let mut axes: Vec<_> = (0..shape.len()).rev().filter(|&i| shape[i] > 1).map(axis).collect();
    axes.sort_by_key(|axis| (axis.strides[lead] == 0, axis.strides[lead]));
    axes.dedup_by(|outer, inner| {
        let continues =
            outer.strides.iter().zip(&inner.strides).all(|(&outer, stride)| outer == stride * inner.size);
        let merges = continues && outer.is_reduced == inner.is_reduced;
        inner.size *= if merges { outer.size } else { 1 };
        merges
    });
    axes
}
