//! Partial sums, for products with few results and a long depth.

use std::ffi::c_void;

use tch::Tensor;

use super::index::RawIndex;
use super::{Finish, Index, Machine, Output};
use crate::Result;
use crate::cuda::launch::{kernel, round_up};
use crate::dispatch::empty;
use crate::ops::check::accumulator;

/// `Output` of `csrc/gemm/product.cuh`.
#[repr(C)]
pub(super) struct RawOutput {
    data: *mut c_void,
    indices: [RawIndex; 2],
    finish: Finish,
    batch: [i64; 2],
    batch_sizes: [i64; 2],
    part: i64,
    width: i32,
    along_columns: i32,
    is_wide: i32,
}

impl RawOutput {
    pub fn new(out: &Output, batch_sizes: [i64; 2], finish: Finish, element_bytes: i64) -> Self {
        Self {
            data: out.data,
            indices: [out.rows, out.columns].map(|index| index.raw(element_bytes)),
            finish,
            batch: out.batch.map(|stride| stride * element_bytes),
            batch_sizes,
            part: 0,
            width: 1,
            along_columns: (out.columns.spacing() <= out.rows.spacing()).into(),
            is_wide: 0,
        }
    }
}

#[repr(C)]
struct PartsParams {
    sums: *mut c_void,
    out: RawOutput,
    count: i64,
}
kernel!(product_parts, PartsParams);

/// Of the accumulator's type, as `[part][batch][row][column]`, with the columns rounded up to 4.
pub struct Parts {
    sums: Tensor,
    count: i64,
    batch: [i64; 2],
    out: Output,
}

impl Parts {
    pub fn new(count: i64, batch: [i64; 2], out: Output, machine: &Machine) -> Result<Self> {
        let shape = [count, batch[0] * batch[1], out.rows.count(), round_up(out.columns.count(), 4)];
        let sums = empty(&machine.like, &shape.map(Into::into), accumulator(machine.kind))?;
        Ok(Self { sums, count, batch, out })
    }

    pub fn data(&self) -> *mut c_void {
        self.sums.data_ptr()
    }

    /// The first part, and the distance to the next.
    pub(super) fn first_and_next(&self) -> (Output, i64) {
        let (rows, columns) = (self.out.rows.count(), self.out.columns.count());
        let pitch = round_up(columns, 4);
        let batch = [rows * pitch, rows * pitch * self.batch[0]];
        let first = Output {
            data: self.data(),
            rows: Index::plain(rows, pitch),
            columns: Index::plain(columns, 1),
            batch,
        };
        (first, batch[1] * self.batch[1])
    }

    pub(super) fn raw(&self) -> RawOutput {
        let ((first, next), bytes) = (self.first_and_next(), self.sums.kind().elt_size_in_bytes() as i64);
        RawOutput {
            part: next * bytes,
            is_wide: 1,
            ..RawOutput::new(&first, self.batch, Finish::NOTHING, bytes)
        }
    }

    /// Leaves out the elements whose x reaches `width`.
    ///
    /// # Safety
    /// The output and the bias are memory of the machine's device, type and stream.
    pub unsafe fn add_up(&self, finish: Finish, width: i64, machine: &Machine) -> Result<()> {
        let out = RawOutput {
            width: width as i32,
            ..RawOutput::new(&self.out, self.batch, finish, machine.element_bytes())
        };
        // SAFETY: the sums were allocated for this output, for which the caller vouches.
        unsafe { PartsParams { sums: self.data(), out, count: self.count }.launch(&machine.target) }
    }
}
