//! Plans and launches `csrc/ops/conv/direct_weights.cu`.

use std::ffi::c_void;

use tch::Tensor;

use super::patch::{
    Division, Job, MAX_PIXELS, Patch, Purpose, RESIDENT_BLOCKS, Reading, Tile, Tiling, WARPS, chunk_counts,
    powers_up_to, remembered, share,
};
use crate::Result;
use crate::cuda::launch::{ceil_div, kernel};
use crate::ops::conv::dense::Convolution;
use crate::ops::conv::implicit::weight_indices;
use crate::ops::product::{Finish, Output, Parts};

#[repr(C)]
struct DirectWeightsParams {
    patch: Patch,
    grad: Patch,
    tiling: Tiling,
    division: Division,
    sums: *mut c_void,
    row_tiles: i32,
    tile_filters: i32,
    unit_warps: i32,
    pixel_warps: i32,
    block_parts: i32,
}
kernel!(conv_direct_weights, DirectWeightsParams);

#[derive(Clone, Copy)]
pub struct WeightPass<'a> {
    conv: &'a Convolution,
    job: Job,
    tile_filters: i64,
    tile: Tile,
}

impl<'a> WeightPass<'a> {
    pub fn new(conv: &'a Convolution) -> Option<Self> {
        let (bundle_groups, group_sizes) = (Job::bundle_groups(conv), [conv.channels, conv.filters]);
        let (bundles, filters) = (ceil_div(conv.groups, bundle_groups), bundle_groups * conv.filters);
        let tile_filters = if filters <= 8 { 8 } else { 16 };
        let (filter_tiles, all_chunks) =
            (ceil_div(filters, tile_filters), ceil_div(bundle_groups * conv.channels, conv.machine.pack()));

        let pass = |(job, tile)| Self { conv, job, tile_filters, tile };

        let search = || {
            let mut jobs = vec![];
            for block_bundles in powers_up_to(bundles.min(4)) {
                for block_filter_tiles in powers_up_to(share(filter_tiles, 4)) {
                    let job = |chunks| Job {
                        group_sizes,
                        bundle_groups,
                        filter_tiles,
                        block_bundles,
                        block_filter_tiles,
                        chunks,
                    };
                    jobs.extend(chunk_counts(all_chunks, block_bundles).map(job));
                }
            }
            let (reading, mut choices) = (Reading::forward(conv), vec![]);
            for job in jobs.into_iter().filter(|&job| pass((job, [1; 3])).pixel_warps() > 0) {
                let stage_bytes = |tile| pass((job, tile)).sum_over_both(Reading::stage_bytes);
                choices.extend(reading.candidates(conv, MAX_PIXELS, stage_bytes).map(|tile| (job, tile)));
            }
            choices.into_iter().min_by_key(|&choice| pass(choice).cycles())
        };
        remembered(conv, Purpose::WeightGradient, search).map(pass)
    }

    fn row_tiles(&self) -> i64 {
        ceil_div(Reading::forward(self.conv).tap_count() * self.job.chunks * self.conv.machine.pack(), 16)
    }

    fn unit_warps(&self) -> i64 {
        share(ceil_div(self.row_tiles(), if self.tile_filters == 8 { 5 } else { 9 }), 2 * WARPS)
    }

    /// As the kernel is instantiated.
    fn warp_row_tiles(&self) -> i64 {
        match ceil_div(self.row_tiles(), self.unit_warps()) {
            _ if self.tile_filters == 8 => 5,
            ..=7 => 7,
            _ => 9,
        }
    }

    fn pixel_warps(&self) -> i64 {
        WARPS / (self.job.block_bundles * self.job.block_filter_tiles * self.unit_warps())
    }

    /// The gradient is staged as an image whose channels are the filters.
    fn grad_job(&self) -> Job {
        let chunks = self.job.block_filter_tiles * self.tile_filters / self.conv.machine.pack();
        Job { group_sizes: [self.conv.filters; 2], chunks, ..self.job }
    }

    fn sum_over_both(&self, amount: fn(&Reading, &Convolution, Tile, i64) -> i64) -> i64 {
        let both = [
            (Reading::forward(self.conv), self.job),
            (Reading::plain(self.conv.output_sizes()), self.grad_job()),
        ];
        both.iter()
            .map(|(reading, job)| amount(reading, self.conv, self.tile, job.block_bundles * job.chunks))
            .sum()
    }

    fn tiles(&self) -> i64 {
        Reading::forward(self.conv).tiles(self.tile)
    }

    fn blocks_per_tile(&self) -> i64 {
        self.job.sharers(self.conv) * self.job.slabs(self.conv)
    }

    fn block_parts(&self) -> i64 {
        (RESIDENT_BLOCKS / self.blocks_per_tile()).clamp(1, self.tiles())
    }

    /// An estimate, to choose a tile by.
    fn cycles(&self) -> i64 {
        let steps = ceil_div(self.tile.iter().product(), 2 * self.conv.machine.pack() * self.pixel_warps());
        let products = steps * WARPS * 4 * (self.warp_row_tiles() + 2);
        let stage = products + self.sum_over_both(Reading::staging_cycles) + 400;
        ceil_div(self.blocks_per_tile(), RESIDENT_BLOCKS) * ceil_div(self.tiles(), self.block_parts()) * stage
    }

    pub fn run(&self, x: &Tensor, grad: &Tensor, gradient: &Tensor) -> Result<()> {
        let (Self { conv, job, tile, .. }, reading) = (*self, Reading::forward(self.conv));
        let (columns, rows, batch) = weight_indices(conv, gradient);
        let out = Output { data: gradient.data_ptr(), rows, columns, batch };
        let sums = Parts::new(self.block_parts(), [conv.groups, 1], out, &conv.machine)?;
        let params = DirectWeightsParams {
            patch: reading.patch(conv, x, tile, &job),
            grad: Reading::plain(conv.output_sizes()).patch(conv, grad, tile, &self.grad_job()),
            tiling: reading.tiling(tile),
            division: job.division(conv, &reading),
            sums: sums.data(),
            row_tiles: self.warp_row_tiles() as i32,
            tile_filters: self.tile_filters as i32,
            unit_warps: self.unit_warps() as i32,
            pixel_warps: self.pixel_warps() as i32,
            block_parts: self.block_parts() as i32,
        };
        // SAFETY: the sizes and strides are the tensors' own, and the partial sums were allocated for this plan.
        unsafe {
            params.launch(&conv.machine.target)?;
            sums.add_up(Finish::NOTHING, 1, &conv.machine)
        }
    }
}
