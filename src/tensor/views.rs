//! Views that take symbolic sizes, which tch's would fix.

use std::sync::LazyLock;

use tch::Tensor;

use crate::Result;
use crate::dispatch::{Dim, Handle};

pub fn unflatten(tensor: &Tensor, axis: i64, sizes: &[Dim]) -> Result<Tensor> {
    static UNFLATTEN: LazyLock<Result<Handle>> = LazyLock::new(|| Handle::find("aten::unflatten.int"));
    UNFLATTEN.as_ref().map_err(Clone::clone)?.call_for_tensor(&[tensor.into(), axis.into(), sizes.into()])
}

/// With `count` more axes of size 1 at the end, so that it broadcasts along an earlier axis.
pub fn followed_by_axes(tensor: &Tensor, count: usize) -> Result<Tensor> {
    Ok((0..count).try_fold(tensor.shallow_clone(), |tensor, _| tensor.f_unsqueeze(-1))?)
}
