//! The configs of `halo.cu` and `halo_wgrad.cu` in `csrc/kernels/conv`. The images are dense NHWC, with the problem's sizes.

use std::fmt;

use tch::{Kind, Tensor};

use super::implicit::weight_indices;
use super::{ConvProblem, Pass};
use crate::Result;
use crate::kernels::Fusion;
use crate::kernels::copy::aligned;
use crate::kernels::gemm::{Output, SplitK};
use crate::kernels::sizes::{LONGEST_THREAD_SUM, TUNED_SMS, ceil_div, round_up, small};
use crate::kernels::target::{Target, address, scratch};
use crate::sys::abi::halo::{
    Axis, Divisor, Epilogue, Grid, HALO_CHUNK, HALO_SIDE, HALO_STORE_BYTES, HALO_TEAM_STAGES, HALO_TEAMS,
    HALO_WGRAD_STAGES, HaloParams, HaloTiling, HaloWgradParams, LINE_BYTES, TmaTensor,
};
use crate::tensor::layout::Layout;

/// A block's on Hopper, less that of the barriers.
const MOST_SHARED: i64 = 226 << 10;
const BARRIER_BYTES: i64 = 1 << 10;
/// A wgmma of wgrad reads three taps from overlapping lines. compute-sanitizer takes them to lie end to end, which
/// would pass the last stage.
const WGRAD_SLACK_BYTES: i64 = 3 * 16 * LINE_BYTES;

#[derive(Clone, Copy)]
pub struct HaloConfig {
    tiling: HaloTiling,
    tile_filters: i64,
    /// In wgrad, the stages.
    teams: i64,
    grid: Grid,
}

impl fmt::Display for HaloConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "filters={}", self.tile_filters)
    }
}

pub fn needs(conv: &ConvProblem) -> [(bool, &'static str); 4] {
    let is_near = |axis: &Axis| axis.stride == 1 && (axis.kernel - 1) * axis.dilation <= 64;
    [
        (
            conv.machine.has_wgmma && conv.machine.element_bytes() == 2,
            "halves, Hopper, and a build for sm_90a",
        ),
        (
            conv.groups == 1
                && conv.shift_border.is_none()
                && conv.planar_taps() > 1
                && conv.axes.iter().all(is_near),
            "one group, several taps within 64 pixels, and a stride of 1",
        ),
        (
            conv.layout == Layout::ChannelsLast
                && conv.is_aligned == [true; 2]
                && (conv.channels | conv.filters) % 8 == 0,
            "aligned NHWC, with channels and filters in eights",
        ),
        (
            conv.pass != Pass::Wgrad || conv.axes[0].kernel <= 3 && conv.axes[1].kernel == 3,
            "in wgrad 1x3, 2x3 or 3x3",
        ),
    ]
}

/// Of the image under the taps, and of the one that is tiled.
fn sizes(conv: &ConvProblem) -> [[i64; 4]; 2] {
    let (input, output) = (conv.input_sizes(), conv.output_sizes());
    if conv.pass == Pass::Dgrad { [output, input] } else { [input, output] }
}

/// The lines of one tap's box of weights, which in dgrad are its K.
fn weight_rows(conv: &ConvProblem, tile_filters: i64) -> i64 {
    if conv.pass == Pass::Dgrad { round_up(conv.filters, 32).min(HALO_CHUNK) } else { tile_filters }
}

fn image(data: &Tensor, [batch, channels, height, width]: [i64; 4]) -> TmaTensor {
    let strides =
        [channels, channels * width, channels * width * height].map(|stride| 2 * stride.cast_unsigned());
    let sizes = [channels, width, height, batch].map(i64::cast_unsigned);
    TmaTensor { data: data.data_ptr(), sizes, strides, ..Default::default() }
}

impl HaloConfig {
    pub fn of(conv: &ConvProblem) -> Option<Self> {
        let [[_, channels, ..], [batch, filters, height, width]] = sizes(conv);
        // A line of results leaves whole, so only the last filter can cut it short.
        let tile_filters = if filters <= 32 && conv.pass != Pass::Wgrad { 32 } else { HALO_CHUNK };
        let [down, across] = [height, width].map(|side| ceil_div(side, HALO_SIDE));
        let reach = conv.axes.map(|axis| i64::from(axis.kernel - 1) * i64::from(axis.dilation));
        let sides = reach.map(|reach| HALO_SIDE + reach);
        let (box_bytes, chunks) =
            (round_up(sides[0] * sides[1], 8) * LINE_BYTES, ceil_div(channels, HALO_CHUNK));
        let (tiles, filter_tiles) = (batch.saturating_mul(down * across), ceil_div(filters, tile_filters));
        let (jobs, threads, teams, shared) = if conv.pass == Pass::Wgrad {
            let stage = box_bytes + HALO_SIDE * HALO_SIDE * LINE_BYTES;
            let stages = (MOST_SHARED / stage).min(HALO_WGRAD_STAGES);
            let shared = (stages * stage + WGRAD_SLACK_BYTES).min(MOST_SHARED);
            (filter_tiles * chunks, 128 * i64::from(conv.axes[0].kernel) + 32, stages, shared)
        } else {
            let weights = chunks * conv.planar_taps() * weight_rows(conv, tile_filters) * LINE_BYTES;
            let team = HALO_TEAM_STAGES * box_bytes + 4 * HALO_STORE_BYTES;
            let teams = ((MOST_SHARED - weights) / team).min(HALO_TEAMS);
            (filter_tiles, 128 * teams, teams, weights + teams * team)
        };
        let is_small = [conv.input_sizes(), conv.output_sizes()]
            .iter()
            .all(|sizes| sizes[1..].iter().product::<i64>() < 1 << 31);
        if teams < 2 || tiles > 1 << 30 || jobs > TUNED_SMS || !is_small {
            return None;
        }
        let padding = |i: usize| i64::from(conv.axes[i].padding);
        let origin =
            [0, 1].map(|i| if conv.pass == Pass::Dgrad { padding(i) - reach[i] } else { -padding(i) });
        let tiling = HaloTiling {
            across: Divisor::new(across),
            down: Divisor::new(down),
            tiles: tiles as u32,
            taps: conv.axes.map(|axis| axis.kernel),
            tap_steps: conv.axes.map(|axis| axis.dilation),
            origin: small(origin),
            sides: small(sides),
            box_bytes: box_bytes as i32,
            chunks: chunks as i32,
            jobs: Divisor::new(jobs),
        };
        // A split of wgrad has some tiles, to repay its partial sums.
        let splits =
            (TUNED_SMS / jobs).min(if conv.pass == Pass::Wgrad { ceil_div(tiles, 4) } else { tiles });
        Some(Self {
            tiling,
            tile_filters,
            teams,
            grid: Grid::new(jobs * splits, [threads, 1], shared + BARRIER_BYTES),
        })
    }

    fn splits(&self) -> i64 {
        self.grid.blocks / i64::from(self.tiling.jobs.divisor)
    }

    /// Whether it beats the direct kernel and the implicit GEMM. The limits are from 4,000 random passes on an H200.
    pub fn is_best(&self, conv: &ConvProblem) -> bool {
        let ([[_, channels, ..], [batch, filters, height, width]], tiles) =
            (sizes(conv), i64::from(self.tiling.tiles));
        let share = |count: i64, multiple: i64| count as f64 / round_up(count, multiple) as f64;
        let filling = (batch * height * width) as f64 / (tiles * HALO_SIDE * HALO_SIDE) as f64;
        // The share of its products that count, and an SM's tiles.
        let useful = |k_step| filling * share(channels, k_step) * share(filters, self.tile_filters);
        let rounds = (tiles * i64::from(self.tiling.jobs.divisor)) as f64 / TUNED_SMS as f64;
        let fewer = channels.min(filters);
        if conv.pass != Pass::Wgrad {
            return (useful(HALO_CHUNK / 2) > 0.25 || rounds < 0.56)
                && (fewer <= 96 && filling > 0.5 || rounds <= 1.0);
        }
        let repays_partial_sums = fewer <= 96 && filling > 0.88 && rounds > 23.0;
        rounds > 1.5 && useful(HALO_CHUNK) > 0.09 && (fewer <= 40 || repays_partial_sums)
    }

    /// The forward pass or dgrad. It gives partial sums as [`Conv::forward`](super::Conv::forward) does.
    pub fn convolve(
        &self,
        conv: &ConvProblem,
        [source, weight, out]: [&Tensor; 3],
        fusion: Fusion,
        wants_sums: bool,
        target: &Target,
    ) -> Result<Option<Tensor>> {
        let ([source_sizes, out_sizes], taps) = (sizes(conv), conv.planar_taps());
        let weight = aligned(Layout::ChannelsLast, weight)?;
        let rounds = ceil_div(self.tiling.tiles.into(), self.splits() * self.teams);
        let has_sums = wants_sums && 16 * rounds <= 4 * LONGEST_THREAD_SUM;
        let sums =
            has_sums.then(|| scratch(out, &[self.splits(), conv.filters, 2], Kind::Double)).transpose()?;
        let params = HaloParams {
            source: image(source, source_sizes),
            weight: TmaTensor {
                strides: [taps, 1, 1].map(|lines| (2 * lines * conv.channels).cast_unsigned()),
                ..image(&weight, [1, conv.channels, taps, conv.filters])
            },
            out: image(out, out_sizes),
            tiling: self.tiling,
            epilogue: Epilogue { bias_n: 1, ..fusion.epilogue(out) },
            sums: address(sums.as_ref()),
            tile_filters: self.tile_filters as i32,
            weight_rows: weight_rows(conv, self.tile_filters) as i32,
            is_dgrad: (conv.pass == Pass::Dgrad).into(),
            grid: self.grid,
        };
        // SAFETY: the sizes and strides are the tensors' own, and the sums were allocated for this config.
        unsafe { params.launch(target) }?;
        Ok(sums)
    }

    pub fn wgrad(
        &self,
        conv: &ConvProblem,
        [x, grad, gradient]: [&Tensor; 3],
        target: &Target,
    ) -> Result<()> {
        let (n, m, batch) = weight_indices(conv, gradient);
        let split_k = SplitK::new(self.splits(), [1; 2], Output { m, n, batch }, conv.machine.kind);
        let params = |partials| HaloWgradParams {
            source: image(x, conv.input_sizes()),
            grad: image(grad, conv.output_sizes()),
            tiling: self.tiling,
            partials,
            stages: self.teams as i32,
            grid: self.grid,
        };
        // SAFETY: the sizes and strides are the tensors' own, and the partial sums are allocated for this config.
        unsafe {
            split_k.run(x, gradient.data_ptr(), Default::default(), target, |partials| {
                params(partials.cast()).launch(target)
            })
        }
    }
}
