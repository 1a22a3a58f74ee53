//! Copies that change where elements lie.

mod slice;

use std::fmt;

pub use slice::slice;
use tch::{Kind, Tensor};

use super::choice::{Configs, Problem, choose};
use super::elementwise::{self, check_rank, padded};
use super::sizes::{Alignment, type_name};
use super::target::Target;
use crate::Result;
use crate::sys::abi::copy::{Axes, TransposeParams};
use crate::tensor::broadcast::{LoopAxis, merged_axes};
use crate::tensor::layout::Layout;

#[derive(Clone, PartialEq, Eq, Hash)]
struct CopyProblem {
    kind: Kind,
    /// The target's fastest first, with the strides of the source and the target.
    axes: Vec<LoopAxis>,
    alignment: Alignment,
}

impl fmt::Display for CopyProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sizes, strides): (Vec<_>, Vec<_>) =
            self.axes.iter().rev().map(|axis| (axis.size, axis.strides[0])).unzip();
        write!(f, "copy: {}, {sizes:?}, from the strides {strides:?}", type_name(self.kind))
    }
}

enum CopyConfig {
    /// Without addresses.
    Transpose(Box<TransposeParams>),
    Elementwise,
}

impl fmt::Display for CopyConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transpose(params) => write!(f, "copy transpose vector={}", params.vector),
            Self::Elementwise => f.write_str("copy elementwise"),
        }
    }
}

impl Problem for CopyProblem {
    type Config = CopyConfig;

    fn configs(&self, list: &mut Configs<CopyConfig>) {
        /// Narrower matrices would leave most of a tile empty, and L1 serves their strided reads.
        const SMALLEST_SIDE: i64 = 16;
        let fastest = self.axes.iter().position(|axis| axis.strides[0] == 1);
        if let Some(fastest) =
            fastest.filter(|&i| i > 0 && self.axes[i].size.min(self.axes[0].size) >= SMALLEST_SIDE)
        {
            let mut batch = self.axes.clone();
            let (columns, rows) = (batch.remove(fastest), batch.remove(0));
            let [source_strides, target_strides] =
                [0, 1].map(|side| padded(batch.iter().map(|axis| axis.strides[side])));
            let sizes @ [rows, columns, source_pitch, target_pitch] =
                [rows.size, columns.size, rows.strides[0], columns.strides[1]];
            let bits =
                sizes.iter().chain(&source_strides).chain(&target_strides).fold(0, |bits, size| bits | size);
            let batch = Axes::new(batch.iter().map(|axis| axis.size));
            let config = |vector: i64| {
                let (source, target, vector) = (std::ptr::null(), std::ptr::null_mut(), vector as i32);
                CopyConfig::Transpose(Box::new(TransposeParams {
                    source,
                    target,
                    rows,
                    columns,
                    source_pitch,
                    target_pitch,
                    batch,
                    source_strides,
                    target_strides,
                    vector,
                }))
            };
            list.offer(
                self.alignment.vectors(self.kind, bits).map(config),
                "the two have different fastest axes, both of 16 or more",
            );
        }
        list.offer([CopyConfig::Elementwise], "the fastest axes are the same, or short");
    }
}

/// Copies a tensor into a dense one of the same shape and type.
pub fn copy(source: &Tensor, target: &Tensor) -> Result<()> {
    let shape = source.size();
    if shape.contains(&0) {
        return Ok(());
    }
    let axes = merged_axes(&shape, &vec![false; shape.len()], &[source.stride(), target.stride()], 1);
    if check_rank(axes.len()).is_err() {
        return Ok(target.shallow_clone().f_copy_(source)?);
    }
    let alignment = Alignment::of([source, target].map(Tensor::data_ptr));
    match &*choose(&CopyProblem { kind: source.f_kind()?, axes, alignment })? {
        CopyConfig::Elementwise => elementwise::apply("a", source, target),
        CopyConfig::Transpose(params) => {
            let params = TransposeParams { source: source.data_ptr(), target: target.data_ptr(), ..**params };
            // SAFETY: the sizes and strides are the two tensors' own.
            unsafe { params.launch(&Target::of(source)?) }
        }
    }
}

/// A new tensor of the same shape in this layout, unless the tensor is dense in it.
fn stand_in(layout: Layout, tensor: &Tensor) -> Result<Option<Tensor>> {
    (!layout.holds(tensor)?).then(|| layout.empty_like(tensor)).transpose()
}

/// The tensor, copied unless it is dense in this layout.
pub fn arranged(layout: Layout, tensor: &Tensor) -> Result<Tensor> {
    let Some(dense) = stand_in(layout, tensor)? else { return Ok(tensor.shallow_clone()) };
    copy(tensor, &dense).map(|()| dense)
}

/// [`arranged`], and also copied unless its address suits the widest vectors.
pub fn aligned(layout: Layout, tensor: &Tensor) -> Result<Tensor> {
    if alignment_in(layout, tensor)? == Alignment::FULL {
        return arranged(layout, tensor);
    }
    let dense = layout.empty_like(tensor)?;
    copy(tensor, &dense).map(|()| dense)
}

/// The alignment of what [`arranged`] gives.
pub fn alignment_in(layout: Layout, tensor: &Tensor) -> Result<Alignment> {
    let own = Alignment::of([tensor.data_ptr()]);
    Ok(if own == Alignment::FULL || layout.holds(tensor)? { own } else { Alignment::FULL })
}

/// Fills a dense tensor by `write`, which is given one that is dense in this layout.
pub fn filled(layout: Layout, tensor: &Tensor, write: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
    let Some(dense) = stand_in(layout, tensor)? else { return write(tensor) };
    write(&dense)?;
    copy(&dense, tensor)
}
