//! One pass of a depthwise convolution, and what the configs of its kernels share.

use std::fmt;
use std::ops::Deref;

use tch::Kind;

use crate::kernels::conv::{Geometry, Pass};
use crate::kernels::sizes::{Alignment, TUNED_SMS, bytes_of, ceil_div, type_name};
use crate::sys::abi::depthwise::{Axis, Stage};
use crate::tensor::check::accumulator;
use crate::tensor::layout::Layout;

/// The geometry's groups are the channels, and its filters the multiplier.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DepthwiseProblem {
    pub geometry: Geometry,
    pub kind: Kind,
    pub pass: Pass,
    /// Of the source and the target, as `csrc/abi/depthwise.h` has them.
    pub alignments: [Alignment; 2],
}

impl Deref for DepthwiseProblem {
    type Target = Geometry;

    fn deref(&self) -> &Geometry {
        &self.geometry
    }
}

impl fmt::Display for DepthwiseProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "depthwise {}: {}, {}", self.pass, type_name(self.kind), self.geometry)
    }
}

pub const SOURCE: usize = 0;
pub const TARGET: usize = 1;

/// Wgrad's partial sums: each filter's taps and bias.
pub fn values_per_split(geometry: &Geometry) -> i64 {
    let [y, x] = geometry.axes;
    geometry.groups * geometry.filters * (i64::from(y.kernel) * i64::from(x.kernel) + 1)
}

impl Stage {
    pub(super) fn new([rows, columns]: [i64; 2], pitch: i64, plane_pitch: i64, vector: i64) -> Self {
        let [rows, columns, pitch, plane_pitch, vector] =
            [rows, columns, pitch, plane_pitch, vector].map(|n| n as i32);
        Self { rows, columns, pitch, plane_pitch, vector }
    }
}

impl DepthwiseProblem {
    pub fn is_nhwc(&self) -> bool {
        self.layout == Layout::ChannelsLast
    }

    pub fn kernel(&self) -> [i64; 2] {
        self.axes.map(|axis| axis.kernel.into())
    }

    pub fn taps(&self) -> i64 {
        self.kernel().iter().product()
    }

    /// Of the source and the target.
    pub fn sizes(&self) -> [[i64; 4]; 2] {
        let (input, output) = (self.input_sizes(), self.output_sizes());
        if self.pass == Pass::Dgrad { [output, input] } else { [input, output] }
    }

    pub fn sides(&self, image: usize) -> [i64; 2] {
        let [.., height, width] = self.sizes()[image];
        [height, width]
    }

    /// At stride 1, dgrad is a convolution with the flipped kernel and this padding.
    pub fn padding(&self, axis: Axis) -> i64 {
        if self.pass == Pass::Dgrad { axis.kernel - 1 - axis.padding } else { axis.padding }.into()
    }

    /// How many elements of an image's row can move at once, from a column that is a multiple of `start`.
    pub fn row_vector(&self, image: usize, start: i64) -> i64 {
        if self.is_nhwc() {
            1
        } else {
            self.alignments[image].vector(self.kind, self.sides(image)[1] | start)
        }
    }

    /// Among how many blocks to split the `tasks` of each of `groups`, if an SM runs `resident` blocks at once.
    /// It takes the count whose last wave is fullest, up to about `waves`.
    pub fn splits(&self, tasks: i64, groups: i64, resident: i64, waves: i64) -> i64 {
        let resident = resident * TUNED_SMS;
        let mut most = tasks.min((resident * waves / groups).max(1));
        if self.pass == Pass::Wgrad {
            // The partial sums take under a tenth of the input, unless that is small.
            let room = (self.input_sizes().iter().product::<i64>() * bytes_of(self.kind) / 11).max(3 << 19);
            most = most.min(
                (room / bytes_of(accumulator(self.kind)) / values_per_split(self)).clamp(1, 8 * TUNED_SMS),
            );
        }
        // A block's start and end count as half a task.
        let cost = |&splits: &i64| ceil_div(splits * groups, resident) * (2 * ceil_div(tasks, splits) + 1);
        let counts = (0..=waves).rev().map(|wave| (resident * wave / groups).clamp(1, most));
        counts.min_by_key(cost).unwrap_or(1)
    }
}
