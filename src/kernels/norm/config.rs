//! The choice among the schedules of `csrc/abi/norm.h`.

use std::fmt;

use tch::Kind;

use crate::kernels::choice::{Configs, Problem};
use crate::kernels::sizes::{
    Alignment, LONGEST_THREAD_SUM, TUNED_SMS, bytes_of, ceil_div, partial_sum_sharers, round_up, type_name,
};
use crate::sys::abi::norm::{
    COLUMN_THREADS, Card, Grid, MAX_NORM_CLUSTER, NCHW_THREADS, RESIDENT_THREADS, Schedule, Tiling,
};
use crate::tensor::activation::Activation;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NormProblem {
    pub card: Card,
    pub kind: Kind,
    /// `[outer, channels, inner]`
    pub sizes: [i64; 3],
    pub activation: Activation,
    /// Of all tensors of that shape.
    pub alignment: Alignment,
    pub is_backward: bool,
    /// Whether it takes sums over the channels, and whether it writes a value for each element.
    pub sums: bool,
    pub maps: bool,
}

impl fmt::Display for NormProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pass, [outer, channels, inner]) =
            (if self.is_backward { "backward" } else { "forward" }, self.sizes);
        let work = if !self.sums {
            "map"
        } else if self.maps {
            "sums and map"
        } else {
            "sums"
        };
        write!(
            f,
            "batch-norm {pass}: {}, outer {outer}, channels {channels}, inner {inner}, {work}",
            type_name(self.kind)
        )
    }
}

pub struct NormConfig {
    /// Without the partial sums' address.
    pub tiling: Tiling,
    /// How many pairs of f64 those take.
    pub partials: i64,
}

impl fmt::Display for NormConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tiling { schedule, vector, splits, grid, .. } = self.tiling;
        let name = ["nchw", "resident", "columns", "cooperative-columns", "whole-columns"][schedule as usize];
        match schedule {
            Schedule::WholeColumns => {
                write!(f, "batch-norm {name} vector={vector} width={}", grid.threads[0])?;
                if splits > 1 { write!(f, " cluster={splits}") } else { Ok(()) }
            }
            _ => write!(f, "batch-norm {name} vector={vector} splits={splits}"),
        }
    }
}

impl Problem for NormProblem {
    type Config = NormConfig;

    fn configs(&self, list: &mut Configs<NormConfig>) {
        // The thresholds here come from timings of each config of 400 random layers on an H100.
        let ([outer, channels, inner], splits) = (self.sizes, self.channel_splits());
        if (512..=6400).contains(&outer) {
            list.offer(
                self.clusters(),
                "the rows are so few that a cluster's barrier can stand in for the grid's",
            );
        }
        let has_few_rows = outer <= 1600 && (outer >= 16 || channels > 2048);
        if has_few_rows {
            self.offer_whole_columns(list, "the rows are few, so no block need wait for another");
        }
        let run = inner * bytes_of(self.kind);
        // By columns the sums take three launches, where a block with a whole channel needs one.
        let is_small = splits == 1 && outer * channels * inner <= 1 << 21;
        let is_worth_launches = !self.sums || inner == 1 || (inner < 256 && !is_small);
        let has_short_runs = (run < 128 || (run < 4096 && inner % 4 != 0)) && is_worth_launches;
        if has_short_runs && list.admits("batch-norm columns", [(outer >= 16, "16 rows or more")]) {
            self.offer_columns(list, "a channel's runs are too short or too ragged for vectors");
        }
        for vector in self.alignment.vectors(self.kind, inner) {
            if self.sums && self.maps {
                list.offer(
                    self.resident(vector, splits),
                    "the splits fit shared memory, so the data is read once",
                );
            }
            list.offer([self.nchw(vector, splits)], "a block streams the runs of one channel");
        }
        if !has_short_runs && outer >= 16 {
            self.offer_columns(list, "it is made for shorter runs");
        }
        if !has_few_rows && outer <= 1 << 12 {
            self.offer_whole_columns(list, "it is made for 16 to 1,600 rows");
        }
    }
}

impl NormProblem {
    /// Backward reads two tensors twice, and forward one.
    fn kept_bytes(&self) -> i64 {
        bytes_of(self.kind) * if self.is_backward { 2 } else { 1 }
    }

    fn config(&self, schedule: Schedule, vector: i64, splits: i64, grid: Grid) -> NormConfig {
        let [outer, channels, inner] = self.sizes;
        let per_channel = match schedule {
            _ if !self.sums => 0,
            Schedule::Columns | Schedule::CooperativeColumns => splits * inner,
            _ if splits == 1 || schedule == Schedule::WholeColumns => 0,
            _ => splits,
        };
        // Such an activation leaves the threads too few loads under way. Without one, prefetches only crowd L2.
        let is_slow = matches!(self.activation, Activation::Silu | Activation::Gelu);
        let lead = if is_slow && outer * channels * inner > 1 << 23 { 4 } else { 0 };
        let tiling = Tiling {
            outer,
            channels,
            inner,
            partials: std::ptr::null_mut(),
            inverse_count: 1.0 / (outer * inner) as f64,
            schedule,
            splits: splits as i32,
            vector: vector as i32,
            lead,
            sharers: partial_sum_sharers(channels, per_channel),
            grid,
        };
        NormConfig { tiling, partials: per_channel * channels }
    }

    fn offer_whole_columns(&self, list: &mut Configs<NormConfig>, reason: &'static str) {
        let [outer, channels, inner] = self.sizes;
        if inner != 1 || !self.sums || !self.maps {
            return;
        }
        let config = |vector: i64| {
            // As narrow as lets a thread load its rows in one go, or as fills the card.
            let vectors = channels / vector;
            let width = (4 * COLUMN_THREADS / outer).max(vectors / TUNED_SMS).clamp(2, 32).min(vectors);
            let grid = Grid::new(ceil_div(vectors, width), [width, COLUMN_THREADS / width], 0);
            self.config(Schedule::WholeColumns, vector, 1, grid)
        };
        list.offer(self.column_vectors().into_iter().map(config), reason);
    }

    /// A cluster has 64 bytes of each row, or 32 where that would leave most SMs idle. All clusters run at once.
    fn clusters(&self) -> Option<NormConfig> {
        let [outer, channels, inner] = self.sizes;
        let vector = self.alignment.vectors(self.kind, channels).next()?;
        let (row_bytes, splits) =
            (channels * bytes_of(self.kind), if outer < 1024 { 4 } else { MAX_NORM_CLUSTER });
        let width =
            if row_bytes / 64 * splits < TUNED_SMS / 2 { 32 } else { 64 } / (vector * bytes_of(self.kind));
        let grid = Grid::new(ceil_div(channels / vector, width) * splits, [width, COLUMN_THREADS / width], 0);
        let has_clusters = self.card.has_wgmma != 0 && i64::from(self.card.sms) >= MAX_NORM_CLUSTER;
        let is_one_wave = grid.blocks <= 2 * TUNED_SMS - MAX_NORM_CLUSTER;
        (has_clusters && is_one_wave && inner == 1 && self.sums && self.maps)
            .then(|| self.config(Schedule::WholeColumns, vector, splits, grid))
    }

    /// Best first. What a thread does once for each of its columns outweighs the wider loads, unless the data is large.
    fn column_vectors(&self) -> Vec<i64> {
        let [outer, channels, inner] = self.sizes;
        let mut vectors: Vec<_> = self.alignment.vectors(self.kind, channels * inner).collect();
        if vectors[0] == 8 && self.sums && outer * channels * inner <= 1 << 22 {
            vectors.swap(0, 1);
        }
        vectors
    }

    fn offer_columns(&self, list: &mut Configs<NormConfig>, reason: &'static str) {
        let [outer, channels, inner] = self.sizes;
        for vector in self.column_vectors() {
            let vectors = channels * inner / vector;
            let (across, width) = (ceil_div(vectors, 32), ceil_div(vectors, ceil_div(vectors, 32)));
            // Two blocks fit an SM. A thread's f32 sums stay short, and the partial sums smaller than the input.
            let rows_at_once = COLUMN_THREADS / vectors.min(32);
            let splits = (2 * TUNED_SMS / across).max(outer / (rows_at_once * LONGEST_THREAD_SUM));
            let splits = splits
                .clamp(1, ceil_div(outer, if self.sums { 8 } else { 4 } * rows_at_once).min(outer / 16));
            let grid = Grid::new(across * splits, [width, COLUMN_THREADS / width], 0);
            if self.sums && self.maps && inner == 1 && grid.blocks <= 2 * i64::from(self.card.sms) {
                let config = self.config(Schedule::CooperativeColumns, vector, splits, grid);
                list.offer(
                    [config],
                    "each channel is a column, and all blocks fit the card, so one launch does",
                );
            }
            list.offer([self.config(Schedule::Columns, vector, splits, grid)], reason);
        }
    }

    fn channel_splits(&self) -> i64 {
        let [outer, channels, inner] = self.sizes;
        // Two splits fit an SM's shared memory on Hopper, and one on every card.
        let (most, channel_bytes) = (98 << 10, self.kept_bytes() * outer * inner);
        let split_bytes = (channel_bytes * channels / (4 * TUNED_SMS)).clamp(16 << 10, most);
        let whole = if channels >= TUNED_SMS { most } else { 32 << 10 };
        if channel_bytes <= whole { 1 } else { ceil_div(channel_bytes, split_bytes) }
    }

    /// A channel's splits wait for each other, so they must all fit the card.
    fn resident(&self, vector: i64, splits: i64) -> Option<NormConfig> {
        /// The kernel's own shared memory, and what CUDA keeps for each block.
        const OTHER_BYTES: [i64; 2] = [512, 1024];
        let [outer, channels, inner] = self.sizes;
        let share = round_up(ceil_div(outer * inner / vector, splits), 32);
        let shared = share * vector * self.kept_bytes();
        let threads = round_up(ceil_div(share, 4), 32).min(if shared > 56 << 10 {
            RESIDENT_THREADS
        } else {
            RESIDENT_THREADS / 2
        });
        // The launch bounds promise registers for two blocks.
        let per_sm =
            (i64::from(self.card.shared_bytes_per_sm) / (shared + OTHER_BYTES[0] + OTHER_BYTES[1])).min(2);
        let fits =
            vector > 1 && splits <= per_sm * i64::from(self.card.sms) && channels * splits <= i32::MAX.into();
        fits.then(|| {
            self.config(
                Schedule::Resident,
                vector,
                splits,
                Grid::new(channels * splits, [threads, 1], shared),
            )
        })
    }

    fn nchw(&self, vector: i64, splits: i64) -> NormConfig {
        let [outer, channels, inner] = self.sizes;
        let threads = round_up(ceil_div(outer * inner / vector, 4 * splits), 32).min(NCHW_THREADS);
        self.config(Schedule::Nchw, vector, splits, Grid::new(channels * splits, [threads, 1], 0))
    }
}
