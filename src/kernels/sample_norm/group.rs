//! The configs of `csrc/kernels/norm/group.cu`.

use std::fmt;

use tch::{Kind, Tensor};

use super::Data;
use crate::Result;
use crate::kernels::choice::{Configs, Problem, choose};
use crate::kernels::sizes::{
    LONGEST_THREAD_SUM, TUNED_SMS, bytes_of, ceil_div, even_piece, next_power_of_two, partial_sum_sharers,
};
use crate::kernels::target::{Target, address};
use crate::sys::abi::sample_norm::{Divisor, Grid, GroupParams, SAMPLE_THREADS, SampleTensors};
use crate::tensor::activation::Activation;
use crate::tensor::layout::Layout;

/// The sizes are the samples, the channels and the pixels.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GroupProblem {
    pub data: Data,
    pub groups: i64,
    pub layout: Layout,
}

impl fmt::Display for GroupProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group-norm {} in {}, {} groups", self.data, self.layout, self.groups)
    }
}

/// Without addresses and activation.
pub(super) struct GroupConfig(GroupParams, Layout);

impl fmt::Display for GroupConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GroupParams { tiling, splits, .. } = self.0;
        write!(f, "group-norm {} vector={} splits={splits}", self.1, tiling.vector)
    }
}

impl Problem for GroupProblem {
    type Config = GroupConfig;

    fn configs(&self, list: &mut Configs<GroupConfig>) {
        let Data { kind, sizes: [samples, channels, pixels], alignment, .. } = self.data;
        if !list.admits("group-norm", [(samples.max(channels) < 1 << 30, "under 2^30 samples and channels")])
        {
            return;
        }
        if self.layout == Layout::ChannelsLast {
            let configs = alignment.vectors(kind, channels).map(|vector| self.nhwc(vector));
            list.offer(configs, "a thread keeps to a few channels of one sample");
        } else {
            let configs = alignment.vectors(kind, pixels).map(|vector| self.nchw(vector));
            list.offer(configs, "some lanes stream a run of one channel");
        }
    }
}

impl GroupProblem {
    fn config(&self, vector: i64, splits: i64, grid: Grid) -> GroupConfig {
        let ([samples, channels, pixels], groups) = (self.data.sizes, self.groups);
        let per_group = channels / groups;
        let params = GroupParams {
            tiling: self.data.tiling(per_group * pixels, samples * splits, vector, grid),
            per_group: Divisor::new(per_group),
            groups: groups as i32,
            splits: splits as i32,
            is_nhwc: (self.layout == Layout::ChannelsLast).into(),
            group_sharers: partial_sum_sharers(samples * groups, per_group * splits),
            ..Default::default()
        };
        GroupConfig(params, self.layout)
    }

    fn nchw(&self, vector: i64) -> GroupConfig {
        let [samples, channels, pixels] = self.data.sizes;
        let (planes, vectors) = (samples * channels, pixels / vector);
        // A lane takes 16 vectors, or as few as 4 while that leaves the card short of threads.
        let each = (planes * vectors / (1024 * TUNED_SMS)).clamp(4, 16);
        let sector = 32 / (vector * bytes_of(self.data.kind));
        let width = next_power_of_two(ceil_div(vectors, each).max(sector.min(vectors))).min(32);
        let (splits, height) = (ceil_div(vectors, 32 * each), SAMPLE_THREADS / width);
        self.config(vector, splits, Grid::new(ceil_div(planes * splits, height), [width, height], 0))
    }

    fn nhwc(&self, vector: i64) -> GroupConfig {
        let [samples, channels, pixels] = self.data.sizes;
        let width = even_piece(channels / vector, (SAMPLE_THREADS / pixels).max(64));
        let height = (SAMPLE_THREADS / width).min(pixels);
        let unsplit = samples * ceil_div(channels / vector, width);
        // Two blocks fit an SM. Either one wave nearly fills the card, or there are so many that the last matters little.
        let wave = 2 * TUNED_SMS;
        let splits = if 4 * unsplit <= wave { wave / unsplit } else { ceil_div(4 * wave, unsplit) };
        let splits =
            splits.clamp(ceil_div(pixels, height * LONGEST_THREAD_SUM), ceil_div(pixels, height * 8));
        self.config(vector, splits, Grid::new(unsplit * splits, [width, height], 0))
    }

    /// `pairs` allocates that many of a type.
    ///
    /// # Safety
    /// The tensors are memory of the target's device, type and stream, as `csrc/abi/sample_norm.h` lays them out.
    pub(super) unsafe fn launch(
        &self,
        tensors: SampleTensors,
        activation: Activation,
        pairs: impl Fn(i64, Kind) -> Result<Tensor>,
        target: &Target,
    ) -> Result<()> {
        let (params, [samples, channels, _]) = (choose(self)?.0, self.data.sizes);
        // One allocation serves both, since the host bounds small layers. No accumulator is wider than f64.
        let count = samples * i64::from(params.splits) * channels;
        let owner = pairs(count + samples * self.groups, Kind::Double)?;
        let partials = address(Some(&owner));
        let finished = partials.wrapping_byte_add(count as usize * size_of::<[f64; 2]>());
        // SAFETY: the caller vouches for the tensors, and the others are allocated for this config.
        unsafe {
            GroupParams { tensors, partials, finished, activation: activation.into(), ..params }
                .launch(target)
        }
    }
}
