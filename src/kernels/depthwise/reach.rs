//! How strides and dilations split the results and the taps of one axis into phases.

use super::problem::DepthwiseProblem;
use crate::kernels::conv::Pass;
use crate::sys::abi::depthwise::{Axis, Divisor, Reach};

/// The stride and the dilation without their common factor.
pub fn coprime(axis: Axis) -> [i64; 2] {
    let (mut common, mut rest) = (axis.stride, axis.dilation);
    while rest != 0 {
        (common, rest) = (rest, common % rest);
    }
    [axis.stride / common, axis.dilation / common].map(i64::from)
}

impl DepthwiseProblem {
    pub fn reaches(&self) -> [Reach; 3] {
        self.all_axes().map(|axis| {
            let Axis { kernel, stride, padding, dilation, .. } = axis;
            let [tap_step, pixel_step] = coprime(axis).map(|step| step as i32);
            let (divisor, [scale, offset, tap_step, source_step, period, advance]) = match self.pass {
                Pass::Dgrad => (stride, [1, padding, tap_step, -pixel_step, stride, 1]),
                _ => (1, [stride, -padding, 1, dilation, 1, stride]),
            };
            Reach {
                kernel,
                scale,
                offset,
                divisor: Divisor::new(divisor.into()),
                dilation_quotient: dilation / divisor,
                dilation_remainder: dilation % divisor,
                tap_step,
                source_step,
                period,
                advance,
            }
        })
    }
}
