//! The configs of `csrc/kernels/gemm/gather.cu`, which takes any GEMM on any card.

use std::fmt;

use tch::Kind;

use super::{GemmData, GemmProblem, Image, Index, Operand, SplitK};
use crate::Result;
use crate::kernels::Machine;
use crate::kernels::sizes::{TUNED_SMS, ceil_div, round_up, small};
use crate::sys::abi::gemm::{self as abi, GATHER_TILE, GatherParams, Math, Shifts, Side};

/// Best first, each with its reason.
pub fn maths(problem: &GemmProblem) -> Vec<(Math, &'static str)> {
    let tiled = match problem.machine {
        Machine { kind: Kind::Double, .. } => return vec![(Math::Naive, "f64 has no other kernel")],
        machine if machine.has_tensor_cores() => (Math::Mma, "it gathers any layout for the tensor cores"),
        _ => (Math::Ffma, "f32 is exact on plain multiply-adds"),
    };
    let ([m, n, _], naive) = (problem.mnk(), (Math::Naive, "a tile would be almost empty"));
    if m * n <= 16 || problem.is_tiny() { vec![naive, tiled] } else { vec![tiled, naive] }
}

/// How many elements the image's origin lies from its first pixel.
pub fn origin_of(operand: &Operand) -> i64 {
    operand.image.map_or(0, |image| image.origin[0] * image.strides[0] + image.origin[1] * image.strides[1])
}

pub fn describe(
    operand: &Operand,
    offset: i64,
    shift_border: Option<[i64; 2]>,
    machine: &Machine,
) -> abi::Operand {
    let image = operand.image.unwrap_or(Image { sides: [1; 2], strides: [0; 2], origin: [0; 2] });
    let bytes = machine.element_bytes();
    let [mn, k] = [operand.mn, operand.k].map(|index| index.through(image.strides).merged());
    let is_k_major = k.spacing() <= mn.spacing();
    let [Index([run, along @ ..]), Index(across)] = if is_k_major { [k, mn] } else { [mn, k] };
    let others = along.iter().chain(&across).map(|digit| digit.stride).chain(operand.batch);
    let is_vectorized = shift_border.is_none()
        && (run.stride, run.pixel) == (1, [0; 2])
        && (offset + origin_of(operand) * bytes) % 16 == 0
        && others.chain([run.size]).all(|elements| elements % machine.vector() == 0);
    let channels = match shift_border {
        None => Side::None,
        Some(_) if operand.has_positions_in_k() => Side::Mn,
        Some(_) => Side::K,
    };
    let [row, column] = image.strides.map(|stride| stride * bytes);
    let [[border_y, border_x], [y, x], [height, width]] =
        [shift_border.unwrap_or_default(), image.origin, image.sides].map(small);
    abi::Operand {
        mn: mn.in_bytes(bytes),
        k: k.in_bytes(bytes),
        shifts: Shifts { row, column, border_y, border_x, channels, ..Default::default() },
        batch: operand.batch.map(|stride| stride * bytes),
        y,
        x,
        height,
        width,
        is_k_major: is_k_major.into(),
        is_vectorized: is_vectorized.into(),
        is_plain: (is_vectorized && operand.image.is_none() && along[0].size == 1 && across[1].size == 1)
            .into(),
        ..Default::default()
    }
}

pub struct GatherConfig {
    /// Without addresses.
    params: GatherParams,
    split_k: Option<SplitK>,
}

impl GatherConfig {
    pub fn new(problem: &GemmProblem, math: Math) -> Self {
        let GemmProblem { machine, a, b, out, batch, offsets, shift_border, .. } = problem;
        let ([m, n, k], batches) = (problem.mnk(), problem.batches());
        // K is split until the card is full, while a split still repays its partial sums.
        let splits = match math {
            Math::Naive => (1024 * TUNED_SMS / (m * n * batches)).min(k.isqrt()).min(k / 32),
            _ => {
                (2 * TUNED_SMS / (ceil_div(m, GATHER_TILE) * ceil_div(n, GATHER_TILE) * batches)).min(k / 256)
            }
        };
        let k_per_split = round_up(ceil_div(k, splits.max(1)), 32);
        let splits = ceil_div(k, k_per_split);
        let split_k = (splits > 1).then(|| SplitK::new(splits, *batch, *out, machine.kind));
        let params = GatherParams {
            a: describe(a, offsets[0], *shift_border, machine),
            b: describe(b, offsets[1], None, machine),
            out: split_k
                .as_ref()
                .map_or_else(|| out.in_bytes(*batch, machine.element_bytes()), SplitK::as_output),
            splits,
            k_per_split,
            math,
        };
        Self { params, split_k }
    }

    /// # Safety
    /// As for [`GemmProblem::run`], of the problem that this config was made for.
    pub unsafe fn launch(&self, problem: &GemmProblem, data: GemmData) -> Result<()> {
        let mut params = self.params;
        params.a.data = problem.machine.advance(data.a, origin_of(&problem.a));
        (params.b.data, params.a.shifts.distances) = (data.b, data.distances);
        // SAFETY: the caller vouches for the tensors, and the partial sums are allocated for this config.
        unsafe {
            data.write(self.split_k.as_ref(), problem.bias_strides, |out, epilogue| {
                (params.out.data, params.out.epilogue) = (out, epilogue);
                params.launch(data.target)
            })
        }
    }
}

impl fmt::Display for GatherConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernel = match self.params.math {
            Math::Mma => "gather mma",
            Math::Ffma => "gather ffma",
            Math::Naive => "naive",
        };
        write!(f, "{kernel} splits={}", self.params.splits)
    }
}
