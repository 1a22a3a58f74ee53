//! Describes an operand or an output to TMA, where its limits allow. The address is taken to be aligned.

use crate::kernels::gemm::{Digit, Image, Index, Operand, Output};
use crate::kernels::sizes::round_up;
use crate::sys::abi::gemm::{Divisor, LINE_BYTES, Matrix, TmaTensor};

/// Leaves room to round a count up to whole tiles in 32 bits.
pub const MAX_COUNT: i64 = (1 << 31) - 1024;

impl Matrix {
    fn new([line, outer @ ..]: [Digit; 4], rows: i64, bytes: i64) -> Option<Self> {
        let strides = outer.map(|axis| if axis.size == 1 { 16 } else { axis.stride * bytes });
        let sizes = [line.size, outer[0].size, outer[1].size, outer[2].size];
        let fits = (line.stride == 1 || line.size == 1)
            && strides.iter().all(|stride| stride % 16 == 0 && (1..1 << 40).contains(stride))
            && sizes.iter().chain([&rows]).all(|&size| size <= MAX_COUNT);
        let (sizes, strides) = (sizes.map(i64::cast_unsigned), strides.map(i64::cast_unsigned));
        let tensor = TmaTensor { sizes, strides, ..Default::default() };
        fits.then(|| Self { tensor, rows: rows as i32, ..Self::default() })
    }

    /// The index is the operand's K, as (within a tap, tap, tap).
    pub fn tiled(
        operand: &Operand,
        Index([inner, taps @ ..]): Index,
        batch: [i64; 2],
        bytes: i64,
    ) -> Option<Self> {
        let rows = operand.mn.single()?;
        let by_tap = taps.map(|tap| tap.size > 1);
        let by_batch = [0, 1].map(|i| batch[i] > 1 && operand.batch[i] != 0);
        if (0..2).any(|i| by_tap[i] && by_batch[i]) {
            return None;
        }
        let outer = |i: usize| if by_batch[i] { Digit::new(batch[i], operand.batch[i]) } else { taps[i] };
        let along = |line, across| Self::new([line, across, outer(0), outer(1)], rows.size, bytes);
        let matrix = along(inner, rows).or_else(|| Some(Self { is_mn_major: 1, ..along(rows, inner)? }))?;
        Some(Self { by_tap: by_tap.map(i32::from), by_batch: by_batch.map(i32::from), ..matrix })
    }

    pub fn im2col(operand: &Operand, image: Image, bytes: i64) -> Option<Self> {
        let is_mn_major = operand.has_positions_in_k();
        let [positions, taps] = if is_mn_major { [operand.k, operand.mn] } else { [operand.mn, operand.k] };
        let ([channels, taps @ ..], samples) = (taps.0, positions.0[2]);
        let padded_taps = round_up(channels.size, LINE_BYTES / bytes) * taps[0].size * taps[1].size;
        let side = |axis: usize| Digit::new(image.sides[axis], image.strides[axis]);
        let rows = if is_mn_major { padded_taps } else { positions.count() };
        let mut matrix = Self::new([channels, side(1), side(0), samples], rows, bytes)?;
        (matrix.is_mn_major, matrix.tensor.is_im2col) = (is_mn_major.into(), 1);
        // TMA counts x first.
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
            (matrix.tensor.lower[i], matrix.tensor.upper[i], matrix.tensor.steps[i]) =
                (lower as i32, upper as i32, step as i32);
            (matrix.first_tap[i], matrix.tap_steps[i]) = (-reach.min(0) as i32, tap_step as i32);
            matrix.positions[i] = Divisor::new(count);
        }
        (positions.count() <= MAX_COUNT).then_some(matrix)
    }

    /// For stores without TMA, which need only contiguous rows.
    pub fn ragged_output(out: &Output, bytes: i64) -> Option<Self> {
        let (rows, columns) = (out.m.single()?, out.n.single()?);
        let strides =
            [rows.stride, out.batch[0], out.batch[1]].map(|stride| (stride * bytes).cast_unsigned());
        (columns.stride == 1)
            .then(|| Self { tensor: TmaTensor { strides, ..Default::default() }, ..Self::default() })
    }

    /// Rows that are not evenly spaced go out as the positions of a window. Their columns may lie in runs of whole lines.
    pub fn output(out: &Output, batch: [i64; 2], bytes: i64) -> Option<Self> {
        let (Index([run, runs, rest]), count) = (out.n.merged(), out.m.count());
        let has_lines =
            run.size * bytes % LINE_BYTES == 0 && runs.stride > run.size && runs.stride * bytes % 16 == 0;
        let is_interleaved = [out.m.0[0].stride, out.m.0[1].stride] == [run.size, runs.size * runs.stride];
        if rest.size > 1 || runs.size > 1 && !(has_lines && is_interleaved) {
            return None;
        }
        // To TMA, the gaps between the runs are columns too.
        let columns = Digit::new(run.size + (runs.size - 1) * runs.stride, run.stride);
        if let Some(rows) = out.m.single().filter(|_| runs.size == 1) {
            let [inner, outer] = [0, 1].map(|i| Digit::new(batch[i], out.batch[i]));
            return Some(Self {
                by_batch: [1; 2],
                ..Self::new([columns, rows, inner, outer], count, bytes)?
            });
        }
        let [x, y, samples] = out.m.0;
        let mut matrix = Self::new([columns, x, y, samples], count, bytes).filter(|_| batch == [1; 2])?;
        (matrix.tensor.is_im2col, matrix.tensor.steps) = (1, [1; 2]);
        (matrix.run, matrix.gap) = (Divisor::new(run.size), (runs.stride - run.size).max(0) as i32);
        Some(Self { positions: [x, y].map(|digit| Divisor::new(digit.size)), ..matrix })
    }
}
