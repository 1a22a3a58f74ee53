//! Describes an operand or an output to Hopper's copy engine, where its limits allow.

use std::ffi::c_void;

use crate::cuda::launch::{Divisor, round_up};
use crate::ops::product::{Digit, Image, Index, Operand, Output};

/// The run of neighbours that the engine moves at once.
pub const LINE_BYTES: i64 = 128;

/// Leaves room to round a count up to whole tiles in 32 bits.
pub const MAX_COUNT: i64 = (1 << 31) - 1024;

/// `Boxes` of `csrc/gemm/bulk_copy.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Boxes {
    data: *mut c_void,
    sizes: [i64; 4],
    strides: [i64; 3],
    has_window: i32,
    lower: [i32; 2],
    upper: [i32; 2],
    steps: [i32; 2],
}

/// `Matrix` of `csrc/gemm/hopper.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Matrix {
    boxes: Boxes,
    pub rows: i32,
    is_transposed: i32,
    by_tap: [i32; 2],
    by_batch: [i32; 2],
    positions: [Divisor; 2],
    first_tap: [i32; 2],
    tap_steps: [i32; 2],
}

fn is_contiguous(digit: Digit) -> bool {
    digit.stride == 1 || digit.size == 1
}

impl Matrix {
    fn new(data: *mut c_void, [line, outer @ ..]: [Digit; 4], rows: i64, bytes: i64) -> Option<Self> {
        let strides = outer.map(|axis| if axis.size == 1 { 16 } else { axis.stride * bytes });
        let sizes = [line.size, outer[0].size, outer[1].size, outer[2].size];
        let fits = is_contiguous(line)
            && data.addr().is_multiple_of(16)
            && strides.iter().all(|stride| stride % 16 == 0 && (1..1 << 40).contains(stride))
            && sizes.iter().chain([&rows]).all(|&size| size <= MAX_COUNT);
        fits.then(|| Self {
            boxes: Boxes { data, sizes, strides, ..Boxes::default() },
            rows: rows as i32,
            ..Self::default()
        })
    }

    /// `depth` is the operand's, as (within a tap, tap, tap).
    pub fn plain(
        operand: &Operand,
        Index([inner, taps @ ..]): Index,
        batch: [i64; 2],
        bytes: i64,
    ) -> Option<Self> {
        let rows = operand.rows.single()?;
        let by_tap = taps.map(|tap| tap.size > 1);
        let by_batch = [0, 1].map(|i| batch[i] > 1 && operand.batch[i] != 0);
        if (0..2).any(|i| by_tap[i] && by_batch[i]) {
            return None;
        }
        let outer = |i: usize| if by_batch[i] { Digit::new(batch[i], operand.batch[i]) } else { taps[i] };
        let along =
            |line, across| Self::new(operand.data, [line, across, outer(0), outer(1)], rows.size, bytes);
        let matrix = along(inner, rows).or_else(|| Some(Self { is_transposed: 1, ..along(rows, inner)? }))?;
        Some(Self { by_tap: by_tap.map(i32::from), by_batch: by_batch.map(i32::from), ..matrix })
    }

    pub fn windowed(operand: &Operand, image: Image, bytes: i64) -> Option<Self> {
        let is_transposed = operand.has_positions_in_depth();
        let [positions, taps] =
            if is_transposed { [operand.depth, operand.rows] } else { [operand.rows, operand.depth] };
        let ([channels, taps @ ..], samples) = (taps.0, positions.0[2]);
        let padded_taps = round_up(channels.size, LINE_BYTES / bytes) * taps[0].size * taps[1].size;
        let side = |axis: usize| Digit::new(image.sides[axis], image.strides[axis]);
        let rows = if is_transposed { padded_taps } else { positions.count() };
        let mut matrix = Self::new(operand.data, [channels, side(1), side(0), samples], rows, bytes)?;
        (matrix.is_transposed, matrix.boxes.has_window) = (is_transposed.into(), 1);
        // The engine counts x first.
        for (i, axis) in [(0, 1), (1, 0)] {
            let (count, step, tap_step) =
                (positions.0[i].size, positions.0[i].pixel[axis], taps[i].pixel[axis]);
            let reach = tap_step * (taps[i].size - 1);
            let lower = image.origin[axis] + reach.min(0);
            let upper = lower + (count - 1) * step + 1 - image.sides[axis];
            if step > 8
                || reach.abs() > 255
                || [lower, upper].iter().any(|corner| !(-128..128).contains(corner))
            {
                return None;
            }
            (matrix.boxes.lower[i], matrix.boxes.upper[i], matrix.boxes.steps[i]) =
                (lower as i32, upper as i32, step as i32);
            (matrix.first_tap[i], matrix.tap_steps[i]) = (-reach.min(0) as i32, tap_step as i32);
            matrix.positions[i] = Divisor::new(count);
        }
        (positions.count() <= MAX_COUNT).then_some(matrix)
    }

    /// Rows that are not evenly spaced go out as the positions of a window.
    pub fn output(out: &Output, batch: [i64; 2], bytes: i64) -> Option<Self> {
        let (columns, count) = (out.columns.single()?, out.rows.count());
        if let Some(rows) = out.rows.single() {
            let [inner, outer] = [0, 1].map(|i| Digit::new(batch[i], out.batch[i]));
            return Some(Self {
                by_batch: [1; 2],
                ..Self::new(out.data, [columns, rows, inner, outer], count, bytes)?
            });
        }
        let [x, y, samples] = out.rows.0;
        let mut matrix =
            Self::new(out.data, [columns, x, y, samples], count, bytes).filter(|_| batch == [1; 2])?;
        (matrix.boxes.has_window, matrix.boxes.steps) = (1, [1; 2]);
        Some(Self { positions: [x, y].map(|digit| Divisor::new(digit.size)), ..matrix })
    }
}
