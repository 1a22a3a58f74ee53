//! The configs of `csrc/kernels/norm/layer.cu`.

use std::fmt;

use tch::{Kind, Tensor};

use super::Data;
use crate::Result;
use crate::kernels::choice::{Configs, Problem, choose};
use crate::kernels::sizes::{LONGEST_THREAD_SUM, TUNED_SMS, bytes_of, ceil_div, next_power_of_two};
use crate::kernels::target::{Target, address};
use crate::sys::abi::sample_norm::{
    Grid, LayerParams, ROW_VALUES_BY1, ROW_VALUES_BY4, ROW_VALUES_BY8, SAMPLE_THREADS, SampleTensors,
    SampleTiling,
};
use crate::tensor::check::accumulator;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct LayerProblem(Data);

impl fmt::Display for LayerProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer-norm {} along the middle", self.0)
    }
}

struct LayerConfig {
    tiling: SampleTiling,
    by_rows: bool,
}

impl fmt::Display for LayerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kernel, SampleTiling { vector, grid, .. }) =
            (if self.by_rows { "rows" } else { "columns" }, self.tiling);
        write!(f, "layer-norm {kernel} vector={vector} width={}", grid.threads[0])
    }
}

impl Problem for LayerProblem {
    type Config = LayerConfig;

    fn configs(&self, list: &mut Configs<LayerConfig>) {
        let Data { kind, sizes: [_, channels, inner], alignment, .. } = self.0;
        let rows = alignment.vectors(kind, channels).filter_map(|vector| self.rows(vector));
        let needs = [
            (inner == 1, "an axis that is the last in memory"),
            (kind != Kind::Double, "f32 or halves"),
            (rows.clone().next().is_some(), "rows of up to 6,144 halves or 4,096 floats; unaligned, 2,048"),
        ];
        if list.admits("layer-norm rows", needs) {
            list.offer(rows, "a row fits the registers, so it is read once");
        }
        let configs = alignment.vectors(kind, inner).map(|vector| self.columns(vector));
        list.offer(configs, "it takes any axis, and reads a tile again from the caches");
    }
}

impl LayerProblem {
    /// Backward, each block leaves partial sums for every channel. So there are only about `enough`, which share
    /// the tiles evenly.
    fn config(&self, by_rows: bool, vector: i64, width: i64, tiles: i64, enough: i64) -> LayerConfig {
        let each = if self.0.is_backward { ceil_div(tiles, enough).min(LONGEST_THREAD_SUM) } else { 1 };
        let grid = Grid::new(ceil_div(tiles, each), [width, SAMPLE_THREADS / width], 0);
        LayerConfig { tiling: self.0.tiling(self.0.sizes[1], grid.blocks, vector, grid), by_rows }
    }

    fn rows(&self, vector: i64) -> Option<LayerConfig> {
        let [outer, channels, _] = self.0.sizes;
        let values = match vector {
            8 => ROW_VALUES_BY8,
            4 => ROW_VALUES_BY4,
            _ => ROW_VALUES_BY1,
        };
        let width = next_power_of_two(ceil_div(channels, values));
        // The launch bounds promise registers for two blocks.
        (width <= SAMPLE_THREADS)
            .then(|| self.config(true, vector, width, ceil_div(outer, SAMPLE_THREADS / width), 2 * TUNED_SMS))
    }

    fn columns(&self, vector: i64) -> LayerConfig {
        let Data { kind, sizes: [outer, channels, inner], .. } = self.0;
        let vectors = outer * inner / vector;
        // Narrower tiles fill the card once, down to one sector of memory. Lanes of different samples share none.
        let narrowest = (32 / (vector * bytes_of(kind))).min(next_power_of_two(inner / vector));
        let mut width = if inner == 1 { narrowest } else { 32 };
        while width > narrowest && ceil_div(vectors, width) <= TUNED_SMS
            || width > 1 && channels > LONGEST_THREAD_SUM * SAMPLE_THREADS / width
        {
            width /= 2;
        }
        // A short axis would leave most rows of a narrow block idle.
        width = width.max((SAMPLE_THREADS / next_power_of_two(channels)).min(32));
        self.config(false, vector, width, ceil_div(vectors, width), 8 * TUNED_SMS)
    }
}

/// `pairs` allocates that many of a type.
///
/// # Safety
/// The tensors are memory of the target's device, type and stream, as `csrc/abi/sample_norm.h` lays them out.
pub(super) unsafe fn launch(
    data: Data,
    tensors: SampleTensors,
    pairs: impl Fn(i64, Kind) -> Result<Tensor>,
    target: &Target,
) -> Result<()> {
    let LayerConfig { tiling, by_rows } = *choose(&LayerProblem(data))?;
    let has_sums = !(tensors.weight_gradient.data.is_null() && tensors.bias_gradient.data.is_null());
    let partials =
        has_sums.then(|| pairs(tiling.grid.blocks * tiling.channels, accumulator(data.kind))).transpose()?;
    let params =
        LayerParams { tiling, tensors, partials: address(partials.as_ref()), by_rows: by_rows.into() };
    // SAFETY: the caller vouches for the tensors, and the partial sums are allocated for this grid.
    unsafe { params.launch(target) }
}
