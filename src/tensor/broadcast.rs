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
