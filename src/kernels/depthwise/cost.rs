//! The estimate of time by which the gather, polyphase and toeplitz-nhwc kernels, and their tiles, are chosen.

use super::problem::{DepthwiseProblem, SOURCE, TARGET};
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div};
use crate::sys::abi::depthwise::PLAN_BYTES;

/// Of an H100.
const CLOCKS_PER_MICROSECOND: f64 = 1980.0;
const BYTES_PER_MICROSECOND: f64 = 3e6;

/// How many blocks with so much dynamic shared memory fit an SM of Hopper.
pub fn blocks_by(shared: i64) -> i64 {
    (228 << 10) / (shared + PLAN_BYTES + 1024)
}

/// A kernel's blocks: the `tasks` of each of `groups` go to `splits` of them, and an SM runs `resident` at once.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub groups: i64,
    pub tasks: i64,
    pub splits: i64,
    pub resident: i64,
}

/// The clocks of the busiest SM.
#[derive(Clone, Copy)]
pub struct Clocks {
    /// In which it issues instructions.
    pub work: f64,
    /// For which it would wait, if none of that overlapped.
    pub wait: f64,
}

impl Blocks {
    /// A task takes `instructions` over all its threads, and waits for `latency` clocks. A block waits for `start` more.
    pub fn clocks(self, instructions: f64, latency: f64, start: f64) -> Clocks {
        let (blocks, tasks) =
            (ceil_div(self.groups * self.splits, TUNED_SMS), ceil_div(self.tasks, self.splits) as f64);
        let waves = ceil_div(blocks, self.resident) as f64;
        Clocks { work: blocks as f64 * tasks * instructions / 128.0, wait: waves * (start + tasks * latency) }
    }
}

impl DepthwiseProblem {
    /// In microseconds.
    pub fn pass_over_memory(&self) -> f64 {
        let elements = self.elements(SOURCE) as f64 + self.elements(TARGET) as f64;
        elements * bytes_of(self.kind) as f64 / BYTES_PER_MICROSECOND
    }

    /// `weights` are those of a constant, the work, the wait, and a pass over memory. They are rough: on an H100 the
    /// estimate is off by 20% or more.
    pub fn microseconds(&self, clocks: Clocks, weights: [f64; 4]) -> f64 {
        let [work, wait] = [clocks.work, clocks.wait].map(|clocks| clocks / CLOCKS_PER_MICROSECOND);
        weights
            .iter()
            .zip([1.0, work, wait, self.pass_over_memory()])
            .map(|(weight, term)| weight * term)
            .sum()
    }
}
