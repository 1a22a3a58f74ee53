//! A slice, padded with zeros.

use std::fmt;

use tch::Tensor;

use crate::Result;
use crate::kernels::choice::{Configs, Problem, choose};
use crate::kernels::elementwise::padded;
use crate::kernels::sizes::round_up;
use crate::kernels::target::Target;
use crate::sys::abi::copy::{Axes, Indexing, MAX_RANK, SLICE_ELEMENTS, SliceParams, THREADS};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SliceProblem {
    rank: usize,
    /// Whether 31 bits count the elements of both sides.
    is_small: bool,
}

impl fmt::Display for SliceProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "slice: {} merged axes, {} 2^31 elements",
            self.rank,
            if self.is_small { "under" } else { "over" }
        )
    }
}

impl fmt::Display for Indexing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["slice 32-bit unrolled", "slice 32-bit", "slice 64-bit"][*self as usize])
    }
}

impl Problem for SliceProblem {
    type Config = Indexing;

    fn configs(&self, list: &mut Configs<Indexing>) {
        list.offer(
            (self.is_small && self.rank == 3).then_some(Indexing::ThreeAxes32),
            "it is unrolled for three axes, as a padded image has",
        );
        list.offer(self.is_small.then_some(Indexing::AnyAxes32), "32-bit indices divide fast");
        list.offer([Indexing::AnyAxes64], "it takes any size");
    }
}

/// Puts `inside`, which is not empty, into the contiguous `output` at `offsets`, with zeros around it.
/// Returns false, and does nothing, if the kernel cannot take that many axes, or that few.
pub fn slice(inside: &Tensor, offsets: &[i64], output: &Tensor) -> Result<bool> {
    // Fastest first: the size, the first and the end of what lies inside, and the stride.
    let (sizes, lengths, strides) = (output.size(), inside.size(), inside.stride());
    let axis = |i: usize| [sizes[i], offsets[i], offsets[i] + lengths[i], strides[i]];
    let mut axes: Vec<_> = (0..sizes.len()).rev().filter(|&i| sizes[i] > 1).map(axis).collect();
    axes.dedup_by(|outer, inner| {
        let merges = inner[1..3] == [0, inner[0]] && outer[3] == inner[3] * inner[0];
        if merges {
            *inner = [outer[0] * inner[0], outer[1] * inner[0], outer[2] * inner[0], inner[3]];
        }
        merges
    });
    if !(1..=MAX_RANK as usize).contains(&axes.len()) {
        return Ok(false);
    }
    let reach: i64 = axes.iter().map(|[_, first, end, stride]| (end - first) * stride).sum();
    let is_small = reach.max(round_up(output.numel() as i64, THREADS * SLICE_ELEMENTS)) <= i32::MAX.into();
    let [first, end, strides] = [1, 2, 3].map(|field| padded(axes.iter().map(|axis| axis[field])));
    let params = SliceParams {
        source: inside.data_ptr(),
        target: output.data_ptr(),
        axes: Axes::new(axes.iter().map(|axis| axis[0])),
        first,
        end,
        strides,
        indexing: *choose(&SliceProblem { rank: axes.len(), is_small })?,
    };
    // SAFETY: the output is contiguous, and the kernel reads only what `inside` spans.
    unsafe { params.launch(&Target::of(output)?) }.map(|()| true)
}
