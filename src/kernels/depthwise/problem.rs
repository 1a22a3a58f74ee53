//! One pass of a depthwise convolution, and what the configs of its kernels share.

use std::fmt;
use std::ops::Deref;

use tch::Kind;

use crate::kernels::conv::{Geometry, Pass};
use crate::kernels::sizes::{Alignment, TUNED_SMS, bytes_of, ceil_div, describe_window, type_name};
use crate::sys::abi::depthwise::{Axis, Stage};
use crate::tensor::check::accumulator;
use crate::tensor::layout::Layout;
use crate::tensor::window::MAX_EXTENT;

/// A depthwise convolution of any rank. In its geometry, a group has one channel or one filter.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub geometry: Geometry,
    pub depth: Axis,
}

impl Axis {
    /// One that the window leaves as it is.
    pub const fn untouched(size: i32) -> Self {
        Self { size, kernel: 1, stride: 1, padding: 0, dilation: 1, outputs: size }
    }

    /// Whether its one output reads its one pixel. With a padding and a long stride, it reads the padding instead.
    fn can_be_dropped(self) -> bool {
        [self.size, self.kernel, self.outputs] == [1; 3] && self.padding == 0
    }
}

impl From<Geometry> for Shape {
    fn from(geometry: Geometry) -> Self {
        Self { geometry, depth: Axis::untouched(1) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DepthwiseProblem {
    pub geometry: Geometry,
    pub depth: Axis,
    /// Whether the geometry's rows are the samples of a batch of lines, which lets the kernels tile over them.
    pub has_lines: bool,
    /// Whether the geometry's rows are the images' columns. In NHWC that makes a column of taps a row.
    pub is_turned: bool,
    pub kind: Kind,
    pub pass: Pass,
    /// Whether more than a bias follows.
    pub is_ended: bool,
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
        write!(f, "depthwise {}: {}, {}", self.pass, type_name(self.kind), self.geometry)?;
        if self.is_planar() {
            return Ok(());
        }
        write!(f, "; depth {}, {}", self.depth.size, describe_window([self.depth]))
    }
}

pub const SOURCE: usize = 0;
pub const TARGET: usize = 1;

/// It fits every card, and leaves room for two blocks on an SM of Hopper.
pub const MOST_SHARED: i64 = 96 << 10;

impl Stage {
    pub(super) fn new([rows, columns]: [i64; 2], pitch: i64, plane_pitch: i64, vector: i64) -> Self {
        let [rows, columns, pitch, plane_pitch, vector] =
            [rows, columns, pitch, plane_pitch, vector].map(|n| n as i32);
        Self { rows, columns, pitch, plane_pitch, vector }
    }
}

impl DepthwiseProblem {
    pub fn new(shape: &Shape, kind: Kind, pass: Pass, alignments: [Alignment; 2]) -> Self {
        // One tap has no dilation.
        let plain = |axis: Axis| if axis.kernel == 1 { Axis { dilation: 1, ..axis } } else { axis };
        let (mut geometry, depth) = (shape.geometry, plain(shape.depth));
        geometry.axes = geometry.axes.map(plain);
        // One channel looks the same in both layouts.
        if geometry.groups * geometry.channels * geometry.filters == 1 {
            geometry.layout = Layout::Contiguous;
        }
        let mut problem = Self {
            geometry,
            depth,
            has_lines: false,
            is_turned: false,
            kind,
            pass,
            is_ended: false,
            alignments,
        };
        if problem.is_planar() && geometry.axes[0].can_be_dropped() && problem.most_elements() <= MAX_EXTENT {
            (problem.geometry.axes[0], problem.geometry.batch) = (Axis::untouched(geometry.batch as i32), 1);
            problem.has_lines = true;
        }
        let [y, x] = problem.axes;
        if problem.is_nhwc() && bytes_of(kind) == 2 && y.kernel > 1 && x == Axis::untouched(x.size) {
            (problem.geometry.axes, problem.is_turned) = ([x, y], true);
        }
        problem
    }

    /// The problem of its tensors' copies in NCHW.
    pub fn in_nchw(&self) -> Self {
        let geometry = Geometry { layout: Layout::Contiguous, ..self.geometry };
        Self { geometry, alignments: [Alignment::FULL; 2], ..*self }
    }

    pub fn is_planar(&self) -> bool {
        self.depth.can_be_dropped()
    }

    pub fn all_axes(&self) -> [Axis; 3] {
        [self.depth, self.axes[0], self.axes[1]]
    }

    /// The filters of a group.
    pub fn multiplier(&self) -> i64 {
        self.channels * self.filters
    }

    /// How many filters share a channel of that image.
    pub fn filters_per_channel(&self, image: usize) -> i64 {
        self.groups * self.multiplier() / self.sizes()[image][1]
    }

    /// How many of the source's channels a result sums.
    pub fn summed(&self) -> i64 {
        self.filters_per_channel(TARGET)
    }

    /// The target's channels, and in wgrad the filters.
    pub fn result_channels(&self) -> i64 {
        if self.pass == Pass::Wgrad { self.groups * self.multiplier() } else { self.sizes()[TARGET][1] }
    }

    /// The depth, height and width of an image.
    pub fn volume(&self, image: usize) -> [i64; 3] {
        let is_input = (image == SOURCE) != (self.pass == Pass::Dgrad);
        self.all_axes().map(|axis| if is_input { axis.size } else { axis.outputs }.into())
    }

    /// Of the sample, the channel, and the three axes.
    pub fn strides(&self, image: usize) -> [i64; 5] {
        let ([depth, height, width], channels) = (self.volume(image), self.sizes()[image][1]);
        if self.has_lines {
            let [row, channel, _, column] = self.layout.strides([height, channels, 1, width]);
            return [0, channel, 0, row, column];
        }
        let [sample, channel, row, column] =
            self.layout.strides([self.batch, channels, depth * height, width]);
        if self.is_turned {
            return [sample, channel, height * row, column, height * column];
        }
        [sample, channel, height * row, row, column]
    }

    pub fn elements(&self, image: usize) -> i64 {
        self.batch * self.sizes()[image][1] * self.volume(image).iter().product::<i64>()
    }

    /// Of the convolution, whatever the pass.
    pub fn outputs(&self) -> i64 {
        self.elements(if self.pass == Pass::Dgrad { SOURCE } else { TARGET })
    }

    /// Of the larger image.
    pub fn most_elements(&self) -> i64 {
        self.elements(SOURCE).max(self.elements(TARGET))
    }

    /// Wgrad's partial sums: each filter's taps and bias.
    pub fn values_per_split(&self) -> i64 {
        self.groups * self.multiplier() * (self.taps() + 1)
    }

    pub fn is_nhwc(&self) -> bool {
        self.layout == Layout::ChannelsLast
    }

    pub fn kernel(&self) -> [i64; 2] {
        self.axes.map(|axis| axis.kernel.into())
    }

    pub fn taps(&self) -> i64 {
        self.all_axes().iter().map(|axis| i64::from(axis.kernel)).product()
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
        if self.pass == Pass::Dgrad { (axis.kernel - 1) * axis.dilation - axis.padding } else { axis.padding }
            .into()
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
            let inputs = self.input_sizes().iter().product::<i64>() * i64::from(self.depth.size);
            let room = (inputs * bytes_of(self.kind) / 11).max(3 << 19);
            most = most.min(
                (room / bytes_of(accumulator(self.kind)) / self.values_per_split()).clamp(1, 8 * TUNED_SMS),
            );
        }
        // A block's start and end count as half a task.
        let cost = |&splits: &i64| ceil_div(splits * groups, resident) * (2 * ceil_div(tasks, splits) + 1);
        let counts = (0..=waves).rev().map(|wave| (resident * wave / groups).clamp(1, most));
        counts.min_by_key(cost).unwrap_or(1)
    }
}
