//! Plans one launch of `csrc/common/elementwise.cuh`, which describes each field.

use std::ffi::c_void;

use tch::Tensor;

use crate::Result;
use crate::cuda::launch::{Divisor, PROCESSORS, ceil_div};
use crate::error::require;

pub const MAX_RANK: usize = 8;
const THREADS: i64 = 256;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Axes {
    rank: i64,
    count: i64,
    sizes: [i64; MAX_RANK],
    dividers: [[u32; 2]; MAX_RANK],
}

impl Axes {
    /// Fastest first.
    pub fn new(sizes: &[i64]) -> Result<Self> {
        require!(sizes.len() <= MAX_RANK, "x", "at most {MAX_RANK} axes that cannot be merged", sizes.len());
        Ok(Self {
            rank: sizes.len() as i64,
            count: sizes.iter().product(),
            sizes: padded(sizes.iter().copied()),
            dividers: padded(sizes.iter().copied().map(Divisor::factor_and_shift)),
        })
    }
}

pub fn padded<T: Default>(values: impl IntoIterator<Item = T>) -> [T; MAX_RANK] {
    let mut values = values.into_iter();
    std::array::from_fn(|_| values.next().unwrap_or_default())
}

#[repr(i32)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Role {
    #[default]
    Absent,
    Memory,
    Reduced,
    Constant,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Operand {
    pub data: *mut c_void,
    pub constant: f64,
    pub part: i64,
    pub slab: i64,
    pub lane: i64,
    pub role: Role,
    pub is_wide: i32,
    pub kept: [i64; MAX_RANK],
    pub reduced: [i64; MAX_RANK],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Plan {
    kept: Axes,
    reduced: Axes,
    part_length: i64,
    all_slabs: i64,
    scale: f64,
    kept_blocks: u32,
    keepers: u32,
    sharers: u32,
    reduces_fastest: u32,
}

/// One axis of an iteration, with the stride of each operand.
#[derive(Clone)]
pub struct Axis {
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
pub fn merged_axes(shape: &[i64], reduced: &[bool], strides: &[Vec<i64>], lead: usize) -> Vec<Axis> {
    let axis = |i: usize| Axis {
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

pub struct Launch {
    plan: Plan,
    pub operands: Vec<Operand>,
    pub has_packs: bool,
    pub parts: i64,
}

impl Launch {
    /// `operands` have their data, role and width; `pack` is how many elements make 16 bytes, or 1.
    pub fn new(
        mut axes: Vec<Axis>,
        mut operands: Vec<Operand>,
        inputs: usize,
        pack: i64,
        scale: f64,
    ) -> Result<Self> {
        let reduces = operands.iter().any(|operand| operand.role == Role::Reduced);
        axes.iter_mut().for_each(|axis| axis.is_reduced |= !reduces);
        let is_aligned = |(i, operand): (usize, &Operand)| match axes[0].strides[i] {
            _ if operand.role != Role::Memory => true,
            0 => true,
            1 => operand.data.addr() % 16 == 0 && axes[1..].iter().all(|axis| axis.strides[i] % pack == 0),
            _ => false,
        };
        let has_packs = pack > 1
            && axes.first().is_some_and(|axis| axis.size % pack == 0)
            && operands.iter().enumerate().all(is_aligned);
        if let Some(fastest) = axes.first_mut() {
            operands.iter_mut().zip(&fastest.strides).for_each(|(operand, &stride)| operand.lane = stride);
            if has_packs {
                fastest.size /= pack;
                fastest.strides.iter_mut().for_each(|stride| *stride *= pack);
            }
        }
        let reduces_fastest = axes.first().is_none_or(|axis| axis.is_reduced);
        let (mut reduced, kept): (Vec<_>, Vec<_>) = axes.into_iter().partition(|axis| axis.is_reduced);
        let all_slabs: i64 = reduced.iter().map(|axis| axis.size).product();
        if let Some(slowest) = reduced.last_mut() {
            let slabs = match inputs {
                1 if reduces => 8,
                ..=4 => 4,
                5..=8 => 2,
                _ => 1,
            };
            slowest.size = ceil_div(slowest.size, slabs);
            operands
                .iter_mut()
                .zip(&slowest.strides)
                .for_each(|(operand, stride)| operand.slab = stride * slowest.size);
        }
        for (i, operand) in operands.iter_mut().enumerate() {
            [operand.kept, operand.reduced] =
                [&kept, &reduced].map(|axes| padded(axes.iter().map(|axis| axis.strides[i])));
        }
        let [kept, reduced] =
            [kept, reduced].map(|axes| Axes::new(&axes.iter().map(|axis| axis.size).collect::<Vec<_>>()));
        let (kept, reduced) = (kept?, reduced?);

        let (keepers, sharers) = if reduces_fastest {
            let sharers = (reduced.count as u64).next_power_of_two().min(THREADS as u64) as i64;
            (THREADS / sharers, sharers)
        } else {
            let most = THREADS / reduced.count.min(8);
            let keepers = ceil_div(kept.count, ceil_div(kept.count, most));
            (keepers, (THREADS / keepers).min(reduced.count))
        };
        let kept_blocks = ceil_div(kept.count, keepers);
        // Short parts fill the card evenly; long ones leave few partial results, and none if there is one.
        let steps = ceil_div(reduced.count, sharers);
        let longest = if !reduces {
            1
        } else if reduces_fastest {
            8
        } else {
            16
        };
        let part_steps = if reduces && steps <= longest {
            steps
        } else {
            (steps * kept_blocks / (8 * PROCESSORS)).clamp(1, longest)
        };
        let parts = ceil_div(steps, part_steps);
        let blocks = kept_blocks * parts;
        require!(
            blocks <= i32::MAX.into(),
            "x",
            "a size that one launch can take",
            format_args!("{blocks} blocks")
        );
        let [kept_blocks, keepers, sharers, reduces_fastest] =
            [kept_blocks, keepers, sharers, reduces_fastest.into()].map(|n| n as u32);
        let part_length = ceil_div(steps, parts) * i64::from(sharers);
        let plan = Plan {
            kept,
            reduced,
            part_length,
            all_slabs,
            scale,
            kept_blocks,
            keepers,
            sharers,
            reduces_fastest,
        };
        Ok(Self { plan, operands, has_packs, parts })
    }

    pub fn blocks(&self) -> i64 {
        i64::from(self.plan.kept_blocks) * self.parts
    }

    /// The rank of the reduced axes if 32 bits can count them, else 0.
    pub fn small_rank(&self) -> usize {
        if self.plan.reduced.count >> 31 == 0 { self.plan.reduced.rank as usize } else { 0 }
    }

    pub fn threads(&self) -> u32 {
        self.plan.keepers * self.plan.sharers
    }

    /// The kernel's argument.
    pub fn call(&self) -> Vec<u64> {
        fn words<T: Copy>(values: &[T]) -> &[u64] {
            // SAFETY: both structs are `repr(C)`, aligned to eight bytes, and have no padding.
            unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values) / 8) }
        }
        [words(&[self.plan]), words(&self.operands)].concat()
    }
}
