//! The configs of `csrc/kernels/conv/direct_wgrad.cu`.

use tch::Tensor;

use super::patch::{DirectConfig, Job, RESIDENT_BLOCKS, Reading, Tile, chunk_counts, powers_up_to, share};
use crate::Result;
use crate::kernels::conv::ConvProblem;
use crate::kernels::conv::implicit::weight_indices;
use crate::kernels::gemm::{Output, SplitK};
use crate::kernels::sizes::ceil_div;
use crate::kernels::target::Target;
use crate::sys::abi::conv::{DirectWgradParams, MAX_PIXELS, WARPS};

fn tile_filters_of(conv: &ConvProblem) -> i64 {
    if Job::bundle_groups(conv) * conv.filters <= 8 { 8 } else { 16 }
}

#[derive(Clone, Copy)]
pub struct DirectWgrad<'a> {
    conv: &'a ConvProblem,
    job: Job,
    tile_filters: i64,
    tile: Tile,
}

impl<'a> DirectWgrad<'a> {
    pub fn new(conv: &'a ConvProblem, DirectConfig { job, tile }: DirectConfig) -> Self {
        Self { conv, job, tile_filters: tile_filters_of(conv), tile }
    }

    pub fn configs(conv: &'a ConvProblem) -> Vec<DirectConfig> {
        let (bundle_groups, group_sizes) = (Job::bundle_groups(conv), [conv.channels, conv.filters]);
        let (bundles, filter_tiles) = (
            ceil_div(conv.groups, bundle_groups),
            ceil_div(bundle_groups * conv.filters, tile_filters_of(conv)),
        );
        let (all_chunks, mut jobs) = (ceil_div(bundle_groups * conv.channels, conv.machine.vector()), vec![]);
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
        let (reading, mut all) = (Reading::forward(conv), vec![]);
        let pass = |job, tile| Self::new(conv, DirectConfig { job, tile });
        for job in jobs.into_iter().filter(|&job| pass(job, [1; 3]).pixel_warps() > 0) {
            let stage_bytes = |tile| pass(job, tile).sum_over_both(Reading::stage_bytes);
            all.extend(
                reading.candidates(conv, MAX_PIXELS, stage_bytes).map(|tile| DirectConfig { job, tile }),
            );
        }
        DirectConfig::best(all, |&config| Self::new(conv, config).cycles())
    }

    fn m_tiles(&self) -> i64 {
        ceil_div(Reading::forward(self.conv).tap_count() * self.job.chunks * self.conv.machine.vector(), 16)
    }

    fn unit_warps(&self) -> i64 {
        share(ceil_div(self.m_tiles(), if self.tile_filters == 8 { 5 } else { 9 }), 2 * WARPS)
    }

    /// As the kernel is instantiated.
    fn warp_m_tiles(&self) -> i64 {
        match ceil_div(self.m_tiles(), self.unit_warps()) {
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
        let chunks = self.job.block_filter_tiles * self.tile_filters / self.conv.machine.vector();
        Job { group_sizes: [self.conv.filters; 2], chunks, ..self.job }
    }

    fn sum_over_both(&self, amount: fn(&Reading, &ConvProblem, Tile, i64) -> i64) -> i64 {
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

    fn splits(&self) -> i64 {
        (RESIDENT_BLOCKS / self.blocks_per_tile()).clamp(1, self.tiles())
    }

    /// An estimate, to choose a tile by.
    fn cycles(&self) -> i64 {
        let k_tiles =
            ceil_div(self.tile.iter().product(), 2 * self.conv.machine.vector() * self.pixel_warps());
        let products = k_tiles * WARPS * 4 * (self.warp_m_tiles() + 2);
        let stage = products + self.sum_over_both(Reading::staging_cycles) + 400;
        ceil_div(self.blocks_per_tile(), RESIDENT_BLOCKS) * ceil_div(self.tiles(), self.splits()) * stage
    }

    pub fn launch(&self, [x, grad, gradient]: [&Tensor; 3], target: &Target) -> Result<()> {
        let (Self { conv, job, tile, .. }, reading) = (*self, Reading::forward(self.conv));
        let (n, m, batch) = weight_indices(conv, gradient);
        let split_k = SplitK::new(self.splits(), [conv.groups, 1], Output { m, n, batch }, conv.machine.kind);
        let params = |partials| DirectWgradParams {
            patch: reading.patch(conv, x, conv.is_aligned[0], tile, &job),
            grad: Reading::plain(conv.output_sizes()).patch(
                conv,
                grad,
                conv.is_aligned[1],
                tile,
                &self.grad_job(),
            ),
            tiling: reading.tiling(tile),
            division: job.division(conv, &reading),
            partials,
            m_tiles: self.warp_m_tiles() as i32,
            tile_filters: self.tile_filters as i32,
            unit_warps: self.unit_warps() as i32,
            pixel_warps: self.pixel_warps() as i32,
            splits: self.splits() as i32,
        };
        // SAFETY: the sizes and strides are the tensors' own, and the partial sums are allocated for this config.
        unsafe {
            split_k.run(x, gradient.data_ptr(), Default::default(), target, |partials| {
                params(partials.cast()).launch(target)
            })
        }
    }
}
