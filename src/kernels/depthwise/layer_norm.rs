//! The configs of `csrc/kernels/depthwise/layer_norm.cu`.

use std::fmt;

use tch::{Kind, Tensor};

use crate::Result;
use crate::kernels::choice::{Configs, Problem, best, choose};
use crate::kernels::conv::Geometry;
use crate::kernels::copy::aligned;
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div, round_up, type_name};
use crate::kernels::target::{Target, address};
use crate::sys::abi::depthwise_layer_norm::{
    Card, Divisor, Grid, LAYER_NORM_COLUMNS, LAYER_NORM_SEGMENT, LAYER_NORM_THREADS, LayerNormParams,
};
use crate::tensor::layout::Layout;

/// The geometry is depthwise.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LayerNormProblem {
    pub geometry: Geometry,
    pub kind: Kind,
}

impl fmt::Display for LayerNormProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "depthwise-layer-norm: {}, {}", type_name(self.kind), self.geometry)
    }
}

/// Without its addresses and `eps`.
pub struct LayerNormConfig(LayerNormParams);

impl LayerNormConfig {
    /// Of one of an SM's four schedulers. A warp has about 1,000 or 1,400 at 7x7, by the SASS.
    fn instructions(&self) -> i64 {
        let LayerNormParams { grid: Grid { blocks, threads: [lanes, tiles], .. }, tile_rows, .. } = self.0;
        ceil_div(blocks, TUNED_SMS) * ceil_div((lanes * tiles).into(), 128) * i64::from(600 + 400 * tile_rows)
    }
}

impl fmt::Display for LayerNormConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "depthwise-layer-norm rows={}", self.0.tile_rows)
    }
}

impl Problem for LayerNormProblem {
    type Config = LayerNormConfig;

    fn configs(&self, list: &mut Configs<LayerNormConfig>) {
        if list.admits("depthwise-layer-norm", self.needs()) {
            let mut configs = [1, 2].map(|rows| self.config(rows));
            configs.sort_by_key(LayerNormConfig::instructions);
            list.offer(configs, "with this tile, an SM issues the fewest instructions");
        }
    }
}

impl LayerNormProblem {
    fn pixel_bytes(&self) -> i64 {
        self.geometry.groups * bytes_of(self.kind)
    }

    /// What the kernel needs, and whether the problem has it.
    pub fn needs(&self) -> [(bool, &'static str); 5] {
        let Geometry { filters, axes: axes @ [down, across], .. } = self.geometry;
        let values = |sizes: [i64; 4]| sizes.into_iter().fold(1, i64::saturating_mul);
        let most_values = values(self.geometry.input_sizes()).max(values(self.geometry.output_sizes()));
        let is_dense = axes.iter().all(|axis| axis.stride == 1 && axis.dilation == 1);
        [
            (self.kind != Kind::Double, "f32 or halves"),
            (down.kernel == across.kernel && [3, 5, 7].contains(&down.kernel), "3x3, 5x5 or 7x7"),
            (is_dense && filters == 1, "a stride, a dilation and a multiplier of 1"),
            // Then the weights and the sums take at most 99 KB, which every card has.
            (
                self.pixel_bytes() % 16 == 0 && self.pixel_bytes() <= 4 * LAYER_NORM_THREADS,
                "pixels of whole 16 bytes, and at most 2 KB",
            ),
            (most_values < 1 << 30, "under 2^30 values"),
        ]
    }

    /// Whether each block has an SM to itself. Then it beats the convolution and the norm apart, and later it soon loses.
    pub fn is_one_wave(&self, card: &Card) -> Result<bool> {
        Ok(self.geometry.batch > 0 && best(self)?.0.grid.blocks <= card.sms.into())
    }

    fn config(&self, tile_rows: i64) -> LayerNormConfig {
        let Geometry { batch, groups: channels, axes: [down, across], .. } = self.geometry;
        let [tiles_down, tiles_across] =
            [ceil_div(down.outputs.into(), tile_rows), ceil_div(across.outputs.into(), LAYER_NORM_COLUMNS)];
        let (tiles, lanes) =
            (batch * tiles_down * tiles_across, round_up(self.pixel_bytes() / 4, LAYER_NORM_SEGMENT));
        // A block has whole warps, so tiles that end in half of one come in pairs.
        let unit = if lanes % 32 != 0 && 2 * lanes <= LAYER_NORM_THREADS { 2 } else { 1 };
        let lanes = if unit == 1 { round_up(lanes, 32) } else { lanes };
        let per_block = unit * ceil_div(tiles, unit * TUNED_SMS).min(LAYER_NORM_THREADS / (unit * lanes));
        LayerNormConfig(LayerNormParams {
            inverse_channels: 1.0 / channels as f32,
            channels: channels as i32,
            kernel: down.kernel,
            tile_rows: tile_rows as i32,
            down,
            across,
            tiles_across: Divisor::new(tiles_across),
            tiles_down: Divisor::new(tiles_down),
            tiles: tiles as u32,
            grid: Grid::new(
                ceil_div(tiles, per_block),
                [lanes, per_block],
                self.pixel_bytes() * self.geometry.planar_taps(),
            ),
            ..Default::default()
        })
    }

    /// `per_channel` are the convolution's bias, and the norm's weight and bias. `y` is new, dense in NHWC, and not empty.
    pub fn run(
        &self,
        [x, weight]: [&Tensor; 2],
        per_channel: [Option<&Tensor>; 3],
        eps: f64,
        y: &Tensor,
    ) -> Result<()> {
        let (x, weight) = (aligned(Layout::ChannelsLast, x)?, aligned(Layout::Contiguous, weight)?);
        let [bias, scale, offset] =
            per_channel.map(|given| given.map(|given| aligned(Layout::Contiguous, given)).transpose());
        let owners = [bias?, scale?, offset?];
        let mut params = choose(self)?.0;
        [params.bias, params.scale, params.offset] =
            owners.each_ref().map(|owner| address(owner.as_ref()).cast_const());
        (params.x, params.weight, params.y, params.eps) =
            (x.data_ptr(), weight.data_ptr(), y.data_ptr(), eps as f32);
        // SAFETY: all are dense and aligned, with the geometry's sizes and the problem's type.
        unsafe { params.launch(&Target::of(&x)?) }
    }
}
