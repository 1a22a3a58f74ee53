//! Plans and launches `csrc/ops/conv/direct.cu`, for convolutions with few channels or filters in a group.
//! The images are dense in the convolution's layout, and have its sizes.

mod patch;
mod weights;

use std::ffi::c_void;

use patch::{
    Division, Image, Job, Patch, Purpose, RESIDENT_BLOCKS, Reading, Tile, Tiling, WARPS, chunk_counts,
    powers_up_to, remembered, share,
};
use tch::{Kind, Tensor};
pub use weights::WeightPass;

use super::dense::Convolution;
use crate::Result;
use crate::cuda::launch::{address, ceil_div, kernel, small};
use crate::ops::layout::Layout;

const WARP_PIXELS: i64 = 64;
const MAX_UNITS: i64 = 512;
/// The kernel packs the coordinates within a tile.
const MAX_SIDE: i64 = 512;

#[repr(C)]
struct DirectParams {
    patch: Patch,
    tiling: Tiling,
    division: Division,
    out: Image,
    weight: *mut c_void,
    bias: *mut c_void,
    packed: *mut c_void,
    weight_strides: [i64; 5],
    phases: [i32; 2],
    kernel: [i32; 2],
    first_tap: [i32; 2],
    tap_pace: [i32; 2],
    columns: i32,
    relu: i32,
    stores_packs: i32,
    has_filler: i32,
}
kernel!(conv_direct, DirectParams);

/// The forward pass, or the input's gradient.
pub struct Pass<'a> {
    conv: &'a Convolution,
    reading: Reading,
    is_gradient: bool,
    phases: [i64; 2],
    columns: i64,
    job: Job,
    tile: Tile,
}

impl<'a> Pass<'a> {
    pub fn forward(conv: &'a Convolution) -> Option<Self> {
        Self::new(conv, Reading::forward(conv), false)
    }

    /// The taps are those that any phase meets. With both a stride and a dilation, most would be zeros.
    pub fn input_gradient(conv: &'a Convolution) -> Option<Self> {
        let mut reading = Reading::plain(conv.output_sizes());
        for (i, axis) in conv.axes.iter().enumerate() {
            let [size, kernel, stride, padding, dilation] =
                [axis.size, axis.kernel, axis.stride, axis.padding, axis.dilation].map(i64::from);
            if stride > 1 && dilation > 1 || stride > 32 {
                return None;
            }
            let [first, last] =
                [padding - (kernel - 1) * dilation, padding].map(|end| (end + stride - 1).div_euclid(stride));
            (reading.positions[i], reading.origin[i]) = (ceil_div(size, stride), first);
            (reading.taps[i], reading.tap_steps[i]) = ((last - first) / dilation + 1, dilation);
        }
        Self::new(conv, reading, true)
    }

    fn new(conv: &'a Convolution, reading: Reading, is_gradient: bool) -> Option<Self> {
        let phases = conv.axes.map(|axis| if is_gradient { axis.stride.into() } else { 1 });
        let group_sizes =
            if is_gradient { [conv.filters, conv.channels] } else { [conv.channels, conv.filters] };
        let bundle_groups = Job::bundle_groups(conv);
        let (bundles, filters) =
            (ceil_div(conv.groups, bundle_groups), bundle_groups * group_sizes[1] * phases[0] * phases[1]);
        let (columns, all_chunks) =
            (share(ceil_div(filters, 8), 4), ceil_div(bundle_groups * group_sizes[0], conv.machine.pack()));
        let filter_tiles = ceil_div(filters, 8 * columns);
        let block_filter_tiles = share(filter_tiles, 4);

        let pass = |(job, tile)| Self { conv, reading, is_gradient, phases, columns, job, tile };

        let search = || {
            let mut choices = vec![];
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
                    choices.extend(reading.candidates(conv, most, stage_bytes).map(|tile| (job, tile)));
                }
            }
            choices
                .into_iter()
                .filter(|&choice| pass(choice).packed_words() < 1 << 26)
                .min_by_key(|&choice| pass(choice).cycles())
        };
        remembered(conv, if is_gradient { Purpose::InputGradient } else { Purpose::Forward }, search)
            .map(pass)
    }

    fn steps(&self) -> i64 {
        ceil_div(self.reading.tap_count() * self.job.chunks, 2)
    }

    fn packed_words(&self) -> i64 {
        let tiles = self.job.bundles(self.conv) * self.job.filter_tiles;
        // The kernel reads one step ahead.
        (tiles.saturating_mul(self.job.slabs(self.conv) * self.steps()).min(1 << 30) + 1) * 64 * self.columns
    }

    /// An estimate, to choose a tile by.
    fn cycles(&self) -> i64 {
        let Self { conv, reading, job, tile, .. } = self;
        let warps = ceil_div(tile.iter().product(), WARP_PIXELS) * job.block_bundles * job.block_filter_tiles;
        let products = (warps + WARPS) / 2 * self.steps() * (16 + 4 * self.columns);
        // Eight pixels that span two rows meet in the banks.
        let conflicts = if tile[2] % 8 == 0 { 0 } else { products * 4 / tile[2].max(4) };
        let stage =
            products + conflicts + reading.staging_cycles(conv, *tile, job.block_bundles * job.chunks) + 400;
        ceil_div(reading.tiles(*tile) * job.sharers(conv), RESIDENT_BLOCKS) * job.slabs(conv) * stage
    }

    pub fn run(
        &self,
        source: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        relu: bool,
        out: &Tensor,
    ) -> Result<()> {
        let Self { conv, reading, job, tile, is_gradient, phases, columns } = *self;
        let (strides, packed) =
            (weight.stride(), Tensor::f_empty([self.packed_words()], (Kind::Int, out.device()))?);
        let [filter, channel] = if is_gradient { [strides[1], strides[0]] } else { [strides[0], strides[1]] };
        let sizes = if is_gradient { conv.input_sizes() } else { conv.output_sizes() };
        let first_tap = |i: usize| {
            (i64::from(conv.axes[i].padding) - reading.origin[i] * phases[i]) / reading.tap_steps[i]
        };
        let stores_packs = conv.layout == Layout::ChannelsLast
            && out.data_ptr().addr().is_multiple_of(16)
            && [job.bundle_groups * job.group_sizes[1], sizes[1]]
                .iter()
                .all(|count| count % (2 * columns) == 0);
        let params = DirectParams {
            patch: reading.patch(conv, source, tile, &job),
            tiling: reading.tiling(tile),
            division: job.division(conv, &reading),
            out: Image::new(out, sizes, conv.layout),
            weight: weight.data_ptr(),
            bias: address(bias),
            packed: packed.data_ptr(),
            weight_strides: [conv.filters * strides[0], filter, channel, strides[2], strides[3]],
            phases: small(phases),
            kernel: conv.axes.map(|axis| axis.kernel),
            first_tap: if is_gradient { small([0, 1].map(first_tap)) } else { [0; 2] },
            tap_pace: if is_gradient { small(phases) } else { [-1; 2] },
            columns: columns as i32,
            relu: relu.into(),
            stores_packs: stores_packs.into(),
            has_filler: (job.bundle_groups > 1
                || phases != [1; 2]
                || reading.tap_count() * job.chunks % 2 == 1)
                .into(),
        };
        // SAFETY: the sizes and strides are the tensors' own, and the packed weights were allocated for this plan.
        unsafe { params.launch(&conv.machine.target) }
    }
}
