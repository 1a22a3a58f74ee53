//! The sizes of a convolution, which the dense, depthwise and shift kernels share.

use std::fmt;

use crate::kernels::sizes::describe_window;
use crate::sys::abi::index::Axis;
use crate::tensor::layout::Layout;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Geometry {
    pub batch: i64,
    pub groups: i64,
    /// In each group.
    pub channels: i64,
    pub filters: i64,
    pub axes: [Axis; 2],
    /// That of the results.
    pub layout: Layout,
}

impl Geometry {
    /// Without those along a depth.
    pub fn planar_taps(&self) -> i64 {
        self.axes.iter().map(|axis| i64::from(axis.kernel)).product()
    }

    pub fn input_sizes(&self) -> [i64; 4] {
        [self.batch, self.groups * self.channels, self.axes[0].size.into(), self.axes[1].size.into()]
    }

    pub fn output_sizes(&self) -> [i64; 4] {
        [self.batch, self.groups * self.filters, self.axes[0].outputs.into(), self.axes[1].outputs.into()]
    }
}

impl fmt::Display for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sizes, filters, window) =
            (self.input_sizes(), self.groups * self.filters, describe_window(self.axes));
        write!(f, "{} {sizes:?}, filters {filters}, groups {}, {window}", self.layout, self.groups)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    /// The input's gradient.
    Dgrad,
    /// The weight's gradient.
    Wgrad,
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["forward", "dgrad", "wgrad"][*self as usize])
    }
}
