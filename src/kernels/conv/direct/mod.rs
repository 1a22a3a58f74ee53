//! The configs of `csrc/kernels/conv/direct.cu`, for convolutions with few channels or filters in a group.
//! The images are dense in the problem's layout, and have its sizes.

mod patch;
mod wgrad;

use std::iter::successors;

pub use patch::DirectConfig;
use patch::{Job, RESIDENT_BLOCKS, Reading, Tile, chunk_counts, powers_up_to, share};
use tch::{Kind, Tensor};
pub use wgrad::DirectWgrad;

use super::{ConvProblem, Pass};
use crate::Result;
use crate::kernels::Fusion;
use crate::kernels::sizes::{TUNED_SMS, ceil_div, small};
use crate::kernels::target::{Target, address, scratch};
use crate::sys::abi::conv::{DirectParams, Epilogue, Image, MAX_SIDE, MAX_UNITS, WARP_PIXELS, WARPS};
use crate::tensor::layout::Layout;

/// Dgrad's taps are those that any phase meets.
fn reading_of(conv: &ConvProblem) -> Reading {
    if conv.pass == Pass::Forward {
        return Reading::forward(conv);
    }
    let mut reading = Reading::plain(conv.output_sizes());
    for (i, axis) in conv.axes.iter().enumerate() {
        let [size, kernel, stride, padding, dilation] =
            [axis.size, axis.kernel, axis.stride, axis.padding, axis.dilation].map(i64::from);
        let [first, last] =
            [padding - (kernel - 1) * dilation, padding].map(|end| (end + stride - 1).div_euclid(stride));
        (reading.positions[i], reading.origin[i]) = (ceil_div(size, stride), first);
        (reading.taps[i], reading.tap_steps[i]) = ((last - first) / dilation + 1, dilation);
    }
    reading
}

fn phases_of(conv: &ConvProblem) -> [i64; 2] {
    conv.axes.map(|axis| if conv.pass == Pass::Dgrad { axis.stride.into() } else { 1 })
}

/// The source's channels and the results' in one group.
fn group_sizes_of(conv: &ConvProblem) -> [i64; 2] {
    if conv.pass == Pass::Dgrad { [conv.filters, conv.channels] } else { [conv.channels, conv.filters] }
}

/// How many tiles of 8 filters a bundle has, counting those of every phase.
fn all_n_tiles(conv: &ConvProblem) -> i64 {
    ceil_div(Job::bundle_groups(conv) * group_sizes_of(conv)[1] * phases_of(conv).iter().product::<i64>(), 8)
}

/// The forward pass, or dgrad.
pub struct DirectPass<'a> {
    conv: &'a ConvProblem,
    reading: Reading,
    n_tiles: i64,
    job: Job,
    tile: Tile,
}

impl<'a> DirectPass<'a> {
    pub fn new(conv: &'a ConvProblem, DirectConfig { job, tile }: DirectConfig) -> Self {
        Self { conv, reading: reading_of(conv), n_tiles: share(all_n_tiles(conv), 4), job, tile }
    }

    pub fn configs(conv: &ConvProblem) -> Vec<DirectConfig> {
        // With both a stride and a dilation, most of a phase's taps would be zeros.
        if conv.pass == Pass::Dgrad
            && conv.axes.iter().any(|axis| axis.stride > 1 && axis.dilation > 1 || axis.stride > 32)
        {
            return vec![];
        }
        let (reading, phases, group_sizes) = (reading_of(conv), phases_of(conv), group_sizes_of(conv));
        let bundle_groups = Job::bundle_groups(conv);
        let (bundles, all_chunks) = (
            ceil_div(conv.groups, bundle_groups),
            ceil_div(bundle_groups * group_sizes[0], conv.machine.vector()),
        );
        let filter_tiles = ceil_div(all_n_tiles(conv), 4);
        let (block_filter_tiles, mut all) = (share(filter_tiles, 4), vec![]);
        for block_bundles in powers_up_to(bundles.min(4).min(WARPS / block_filter_tiles)) {
            for chunks in chunk_counts(all_chunks, block_bundles)
                .filter(|chunks| reading.tap_count() <= MAX_UNITS / chunks)
            {
                let job = Job {
                    group_sizes,
                    bundle_groups,
                    filter_tiles,
                    block_bundles,
                    block_filter_tiles,
                    chunks,
                };
                let stage_bytes = |tile: Tile| {
                    let fits = (0..2).all(|i| tile[1 + i] * phases[i] <= MAX_SIDE);
                    if fits { reading.stage_bytes(conv, tile, block_bundles * chunks) } else { i64::MAX }
                };
                let most = WARPS / (block_bundles * block_filter_tiles) * WARP_PIXELS;
                // Smaller tiles leave warps idle, which only pays while SMs are idle too.
                let pixels = reading.sizes[0] * reading.positions[0] * reading.positions[1];
                let has_idle_sms = |tile: i64| pixels.saturating_mul(job.sharers(conv)) < tile * TUNED_SMS;
                let halved = |&tile: &i64| (tile > WARP_PIXELS && has_idle_sms(tile)).then_some(tile / 2);
                let tiles: Vec<_> = successors(Some(most), halved)
                    .flat_map(|most| reading.candidates(conv, most, stage_bytes))
                    .collect();
                let new = tiles.iter().enumerate().filter(|&(i, tile)| !tiles[..i].contains(tile));
                all.extend(new.map(|(_, &tile)| DirectConfig { job, tile }));
            }
        }
        all.retain(|&config| DirectPass::new(conv, config).packed_words() < 1 << 26);
        DirectConfig::best(all, |&config| DirectPass::new(conv, config).cycles())
    }

    fn k_tiles(&self) -> i64 {
        ceil_div(self.reading.tap_count() * self.job.chunks, 2)
    }

    fn packed_words(&self) -> i64 {
        let tiles = self.job.bundles(self.conv) * self.job.filter_tiles;
        // The kernel reads one K tile ahead.
        (tiles.saturating_mul(self.job.slabs(self.conv) * self.k_tiles()).min(1 << 30) + 1)
            * 64
            * self.n_tiles
    }

    /// An estimate, to choose a tile by.
    fn cycles(&self) -> i64 {
        let Self { conv, reading, job, tile, .. } = self;
        let warps = ceil_div(tile.iter().product(), WARP_PIXELS) * job.block_bundles * job.block_filter_tiles;
        let products = (warps + WARPS) / 2 * self.k_tiles() * (16 + 4 * self.n_tiles);
        // Eight pixels that span two rows meet in the banks.
        let conflicts = if tile[2] % 8 == 0 { 0 } else { products * 4 / tile[2].max(4) };
        let stage =
            products + conflicts + reading.staging_cycles(conv, *tile, job.block_bundles * job.chunks) + 400;
        ceil_div(reading.tiles(*tile) * job.sharers(conv), RESIDENT_BLOCKS) * job.slabs(conv) * stage
    }

    /// It gives partial sums as [`Conv::forward`](super::Conv::forward) does.
    pub fn launch(
        &self,
        [source, weight, out]: [&Tensor; 3],
        fusion: Fusion,
        wants_sums: bool,
        target: &Target,
    ) -> Result<Option<Tensor>> {
        let Self { conv, reading, job, tile, n_tiles } = *self;
        let (is_dgrad, phases) = (conv.pass == Pass::Dgrad, phases_of(conv));
        let (strides, packed) = (weight.stride(), scratch(out, &[self.packed_words()], Kind::Int)?);
        let [filter_stride, channel_stride] =
            if is_dgrad { [strides[1], strides[0]] } else { [strides[0], strides[1]] };
        let sizes = if is_dgrad { conv.input_sizes() } else { conv.output_sizes() };
        let first_tap = |i: usize| {
            (i64::from(conv.axes[i].padding) - reading.origin[i] * phases[i]) / reading.tap_steps[i]
        };
        let stores_vectors = conv.layout == Layout::ChannelsLast
            && conv.is_aligned[usize::from(!is_dgrad)]
            && [job.bundle_groups * job.group_sizes[1], sizes[1]]
                .iter()
                .all(|count| count % (2 * n_tiles) == 0);
        // In NCHW, batch norm reads the result only once anyway. In a bundle, a NaN would reach other groups' sums.
        let is_nhwc_halves = conv.layout == Layout::ChannelsLast && conv.machine.element_bytes() == 2;
        let has_sums = wants_sums && is_nhwc_halves && job.bundle_groups == 1;
        let splits = (RESIDENT_BLOCKS / job.sharers(conv)).clamp(1, reading.tiles(tile));
        let sums = has_sums.then(|| scratch(out, &[splits, sizes[1], 2], Kind::Double)).transpose()?;
        let Epilogue { bias, norm, ending, .. } = fusion.epilogue(out);
        let params = DirectParams {
            patch: reading.patch(conv, source, conv.is_aligned[usize::from(is_dgrad)], tile, &job),
            tiling: reading.tiling(tile),
            division: job.division(conv, &reading),
            out: Image::new(out, sizes, conv.layout),
            weight: weight.data_ptr(),
            bias,
            packed: packed.data_ptr(),
            group_stride: conv.filters * strides[0],
            filter_stride,
            channel_stride,
            tap_strides: [strides[2], strides[3]],
            phases: small(phases),
            kernel: conv.axes.map(|axis| axis.kernel),
            first_tap: if is_dgrad { small([0, 1].map(first_tap)) } else { [0; 2] },
            tap_pace: if is_dgrad { small(phases) } else { [-1; 2] },
            n_tiles: n_tiles as i32,
            norm,
            ending,
            stores_vectors: stores_vectors.into(),
            has_filler: (job.bundle_groups > 1
                || phases != [1; 2]
                || reading.tap_count() * job.chunks % 2 == 1)
                .into(),
            sums: address(sums.as_ref()),
            splits: splits as i32,
        };
        // SAFETY: the sizes and strides are the tensors' own, and the scratch was allocated for this config.
        unsafe { params.launch(target) }?;
        Ok(sums)
    }
}
