//! Depthwise convolution: one channel in each group.

mod general;
mod problem;
mod stencil;
mod wide;

use std::{fmt, ptr};

use problem::DepthwiseProblem;
use tch::{Kind, Tensor};

use super::choice::{Configs, Problem, best, choose};
use super::conv::{Geometry, Pass};
use super::copy::arranged;
use super::sizes::{Alignment, bytes_of, partial_sum_sharers};
use super::target::{Target, address, scratch};
use crate::Result;
use crate::sys::abi::depthwise::{
    self as abi, Conv, GeneralParams, Grid, Image, SlidingParams, SlidingTiling, StencilNchwParams,
    StencilNchwTiling, StencilNhwcParams, StencilNhwcTiling, SumParams, ToeplitzParams, ToeplitzTiling,
};
use crate::tensor::check::accumulator;
use crate::tensor::layout::Layout;

enum Kernel {
    StencilNchw(StencilNchwTiling),
    StencilNhwc(StencilNhwcTiling),
    Toeplitz(ToeplitzTiling),
    Sliding(SlidingTiling),
    General,
}

pub struct DepthwiseConfig {
    kernel: Kernel,
    grid: Grid,
    splits: i64,
}

impl fmt::Display for DepthwiseConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kernel {
            Kernel::StencilNchw(t) => write!(f, "depthwise stencil {}x{}", t.y.results, t.x.results),
            Kernel::StencilNhwc(t) => {
                write!(f, "depthwise stencil {}x{} vector={}", t.y.results, t.x.results, t.vector)
            }
            Kernel::Toeplitz(t) => write!(f, "depthwise toeplitz {0}x{0}", t.side),
            Kernel::Sliding(t) => write!(f, "depthwise sliding {}x{}", t.height, t.width),
            Kernel::General => f.write_str("depthwise general"),
        }
    }
}

impl Problem for DepthwiseProblem {
    type Config = DepthwiseConfig;

    fn configs(&self, list: &mut Configs<DepthwiseConfig>) {
        let is_plain = self.filters == 1 && self.axes.iter().all(|axis| axis.dilation == 1);
        let needs =
            [(bytes_of(self.kind) < 8, "halves or f32"), (is_plain, "a multiplier and dilations of 1")];
        let is_tiled = list.admits("depthwise stencil, toeplitz, sliding", needs);
        if is_tiled {
            stencil::offer(self, list);
        }
        // The wide kernels read NHWC one element at a time, which only many taps pay for.
        let has_many_taps = self.taps() > if self.is_nhwc() { 49 } else { 9 };
        if is_tiled && has_many_taps {
            wide::offer(self, list, "it stages each pixel once for all of many taps");
        }
        list.offer([general::config(self)], "it takes any geometry, and no tiled kernel pays here");
        if is_tiled && !has_many_taps {
            wide::offer(self, list, "it is made for more taps");
        }
    }
}

impl DepthwiseConfig {
    /// # Safety
    /// `conv` has the problem's tensors, and in wgrad room for every split's partial sums.
    unsafe fn launch(&self, conv: Conv, target: &Target) -> Result<()> {
        let grid = self.grid;
        // SAFETY: the caller vouches for the tensors, and the tiling was made for their sizes.
        unsafe {
            match self.kernel {
                Kernel::StencilNchw(tiling) => StencilNchwParams { conv, tiling, grid }.launch(target),
                Kernel::StencilNhwc(tiling) => StencilNhwcParams { conv, tiling, grid }.launch(target),
                Kernel::Toeplitz(tiling) => ToeplitzParams { conv, tiling, grid }.launch(target),
                Kernel::Sliding(tiling) => SlidingParams { conv, tiling, grid }.launch(target),
                Kernel::General => GeneralParams { conv, grid }.launch(target),
            }
        }
    }
}

/// The name of the config for aligned tensors.
pub fn best_config(geometry: &Geometry, kind: Kind, pass: Pass) -> Result<String> {
    Ok(best(&DepthwiseProblem { geometry: *geometry, kind, pass, alignments: [Alignment::FULL; 2] })?
        .to_string())
}

/// `tensors` are the source and the target, dense in the geometry's layout.
fn prepare(
    geometry: &Geometry,
    pass: Pass,
    tensors: [&Tensor; 2],
    [weight, bias]: [Option<&Tensor>; 2],
) -> Result<(std::rc::Rc<DepthwiseConfig>, Conv)> {
    // One channel looks the same in both layouts.
    let layout = if geometry.groups * geometry.filters == 1 { Layout::Contiguous } else { geometry.layout };
    let addresses = tensors.map(Tensor::data_ptr);
    let alignments = addresses.map(|address| Alignment::of([address]));
    let problem = DepthwiseProblem {
        geometry: Geometry { layout, ..*geometry },
        kind: tensors[0].f_kind()?,
        pass,
        alignments,
    };
    let config = choose(&problem)?;
    let [source, target] = [0, 1].map(|i| {
        let sizes = problem.sizes()[i];
        let [sample, channel, row, column] = layout.strides(sizes);
        Image {
            data: addresses[i],
            sample,
            channel,
            row,
            column,
            height: sizes[2] as i32,
            width: sizes[3] as i32,
        }
    });
    let conv = Conv {
        source,
        target,
        weight: address(weight),
        bias: address(bias),
        partials: ptr::null_mut(),
        batch: geometry.batch,
        y: geometry.axes[0],
        x: geometry.axes[1],
        channels: geometry.groups as i32,
        multiplier: geometry.filters as i32,
        is_nhwc: problem.is_nhwc().into(),
        splits: config.splits as i32,
        pass: [abi::Pass::Forward, abi::Pass::Dgrad, abi::Pass::Wgrad][pass as usize],
        is_paired: 0,
    };
    Ok((config, conv))
}

/// `y` is dense in the geometry's layout, and not empty.
pub fn forward(
    geometry: &Geometry,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    y: &Tensor,
) -> Result<()> {
    let (x, weight) = (arranged(geometry.layout, x)?, weight.f_contiguous()?);
    let bias = bias.map(Tensor::f_contiguous).transpose()?;
    let (config, conv) = prepare(geometry, Pass::Forward, [&x, y], [Some(&weight), bias.as_ref()])?;
    // SAFETY: all are dense, with the geometry's sizes.
    unsafe { config.launch(conv, &Target::of(&x)?) }
}

/// The gradients are those of x, the weight and the bias, and are dense.
pub fn backward(
    geometry: &Geometry,
    [grad, x, weight]: [&Tensor; 3],
    [by_x, by_weight, by_bias]: [Option<&Tensor>; 3],
) -> Result<()> {
    // All tensors are made first, and live to the end, because the two launches overlap.
    let (grad, weight, target) =
        (arranged(geometry.layout, grad)?, weight.f_contiguous()?, Target::of(grad)?);
    let x = by_weight.or(by_bias).map(|_| arranged(geometry.layout, x)).transpose()?;
    let dgrad =
        by_x.map(|by_x| prepare(geometry, Pass::Dgrad, [&grad, by_x], [Some(&weight), None])).transpose()?;
    let wgrad =
        x.as_ref().map(|x| prepare(geometry, Pass::Wgrad, [x, &grad], [by_weight, by_bias])).transpose()?;
    let (values, wide) = (problem::values_per_split(geometry), accumulator(grad.f_kind()?));
    let partials =
        wgrad.as_ref().map(|(config, _)| scratch(&grad, &[config.splits, values], wide)).transpose()?;
    let is_paired = (dgrad.is_some() && wgrad.is_some()).into();
    // SAFETY: all are dense, with the geometry's sizes, and the partial sums have room for every split.
    unsafe {
        if let Some((config, conv)) = dgrad {
            config.launch(Conv { is_paired, ..conv }, &target)?;
        }
        let Some((config, conv)) = wgrad else { return Ok(()) };
        let conv = Conv { is_paired, partials: address(partials.as_ref()), ..conv };
        config.launch(conv, &target)?;
        SumParams { conv, sharers: partial_sum_sharers(values, config.splits) }.launch(&target)
    }
}
