//! The choice among the depthwise kernels.

use std::fmt;

use super::problem::DepthwiseProblem;
use super::{
    gather, general, line, polyphase, rolling, small, stencil, stencil_nhwc, toeplitz_nhwc, volume, wide,
};
use crate::kernels::choice::{Configs, Problem};
use crate::kernels::sizes::bytes_of;
use crate::sys::abi::depthwise::{
    GatherTiling, Grid, LineTiling, PolyphaseTiling, Reach, SlidingTiling, SmallTiling, StencilNchwTiling,
    StencilNhwcTiling, ToeplitzNhwcTiling, ToeplitzTiling, VolumeTiling,
};
use crate::sys::abi::depthwise_rolling::RollingTiling;

pub enum Kernel {
    Rolling(RollingTiling),
    StencilNchw(StencilNchwTiling),
    StencilNhwc(Box<StencilNhwcTiling>),
    Line(LineTiling),
    Volume(VolumeTiling),
    Toeplitz(ToeplitzTiling),
    ToeplitzNhwc(Box<ToeplitzNhwcTiling>),
    Sliding(SlidingTiling),
    /// Copies the images to NCHW and back, and poses that problem.
    ThroughNchw,
    Gather(GatherTiling),
    Polyphase(Box<PolyphaseTiling>),
    Small(Box<SmallTiling>),
    General([Reach; 3]),
}

pub struct DepthwiseConfig {
    pub kernel: Kernel,
    pub grid: Grid,
    pub splits: i64,
}

/// With its estimated microseconds.
pub type Costed = (f64, DepthwiseConfig);

impl fmt::Display for DepthwiseConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kernel {
            Kernel::StencilNchw(t) => write!(f, "depthwise stencil {}x{}", t.y.results, t.x.results),
            Kernel::StencilNhwc(t) => {
                write!(f, "depthwise stencil {}x{} vector={}", t.y.results, t.x.results, t.vector)
            }
            Kernel::Rolling(_) => f.write_str("depthwise rolling"),
            Kernel::Line(_) => f.write_str("depthwise line"),
            Kernel::Volume(t) => write!(f, "depthwise volume run={}", t.run),
            Kernel::Toeplitz(t) => write!(f, "depthwise toeplitz {0}x{0}", t.side),
            Kernel::ToeplitzNhwc(t) => {
                write!(f, "depthwise toeplitz-nhwc 16x{} planes={}", 8 * t.across, 8 << t.vector_bits)
            }
            Kernel::Small(_) => f.write_str("depthwise small"),
            Kernel::Sliding(t) => write!(f, "depthwise sliding {}x{}", t.height, t.width),
            Kernel::ThroughNchw => f.write_str("depthwise through-nchw"),
            Kernel::Gather(t) => write!(f, "depthwise gather vector={}", t.vector),
            Kernel::Polyphase(t) => {
                let ([depth, height, width], threads) = (t.axes.map(|axis| axis.tile), self.grid.threads[0]);
                write!(
                    f,
                    "depthwise polyphase {depth}x{height}x{width} planes={} threads={threads}",
                    t.planes
                )
            }
            Kernel::General(_) => f.write_str("depthwise general"),
        }
    }
}

impl Problem for DepthwiseProblem {
    type Config = DepthwiseConfig;

    fn configs(&self, list: &mut Configs<DepthwiseConfig>) {
        let is_narrow = (bytes_of(self.kind) < 8, "halves or f32");
        let is_tiled = list.admits(
            "depthwise stencil, toeplitz, sliding",
            [is_narrow, (self.multiplier() == 1, "a multiplier of 1")],
        );
        let offer_stencil = if self.is_nhwc() { stencil_nhwc::offer } else { stencil::offer };
        let is_stencil_best =
            is_tiled && if self.is_nhwc() { stencil_nhwc::is_best(self) } else { stencil::is_best(self) };
        let is_wide_best = wide::is_best(self);
        if !self.is_planar() && !self.is_nhwc() {
            volume::offer(self, list);
        }
        if is_tiled && !self.is_nhwc() {
            line::offer(self, list);
        }
        if is_stencil_best {
            offer_stencil(self, list, "it is unrolled for this kernel and stride");
        }
        if is_tiled && is_wide_best {
            wide::offer(self, list, "it is made for so many taps");
        }
        if list.admits("depthwise gather, polyphase", [is_narrow]) {
            self.offer_by_cost(list);
        }
        if is_tiled && !is_stencil_best {
            offer_stencil(self, list, "it is made for larger maps with aligned rows");
        }
        if is_tiled && !is_wide_best {
            wide::offer(self, list, "it is made for more taps");
        }
        small::offer(self, list);
        if is_tiled && self.is_nhwc() {
            rolling::offer(self, list);
            toeplitz_nhwc::offer(self, list);
        }
        list.offer([general::config(self)], "it takes any type and size");
    }
}

impl DepthwiseProblem {
    fn offer_by_cost(&self, list: &mut Configs<DepthwiseConfig>) {
        let (most, mut costed) = (i32::MAX.into(), vec![]);
        if list.admits("depthwise gather", [(self.most_elements() <= most, "images of under 2^31 elements")])
        {
            costed.extend(gather::configs(self));
        }
        let is_near = self
            .all_axes()
            .iter()
            .all(|a| i64::from(a.stride) * i64::from(a.dilation) <= polyphase::MOST_STEP);
        let needs = [
            (self.most_elements() / self.batch <= most, "samples of under 2^31 elements"),
            (is_near, "strides times dilations of at most 4,096"),
        ];
        if list.admits("depthwise polyphase", needs) {
            costed.extend(polyphase::configs(self));
        }
        costed.sort_by(|a, b| a.0.total_cmp(&b.0));
        list.offer(
            costed.into_iter().map(|(_, config)| config),
            "it takes any geometry, in the least estimated time",
        );
    }
}
