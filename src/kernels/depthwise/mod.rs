//! Depthwise convolution of any rank, and its transpose: one channel in each group.

mod config;
mod cost;
mod gather;
mod general;
pub mod layer_norm;
mod line;
mod polyphase;
mod problem;
mod reach;
mod rolling;
mod small;
mod stencil;
mod stencil_nhwc;
mod toeplitz_nhwc;
mod volume;
mod wide;

use std::ptr;
use std::rc::Rc;

use config::{Costed, DepthwiseConfig, Kernel};
pub use problem::Shape;
use problem::{DepthwiseProblem, SOURCE, TARGET};
use rolling::{Backward, BothGradients};
use tch::{Kind, Tensor};

use super::Fusion;
use super::choice::{best, choose};
use super::conv::{Geometry, Pass};
use super::copy::{arranged, filled};
use super::sizes::{Alignment, LONGEST_THREAD_SUM, partial_sum_sharers, small};
use super::target::{Target, address, bytes_between, scratch};
use crate::Result;
use crate::sys::abi::depthwise::{
    self as abi, Conv, Divisor, GatherParams, GeneralParams, Image, LineParams, PolyphaseParams,
    SlidingParams, SmallParams, StencilNchwParams, StencilNhwcParams, SumParams, ToeplitzNhwcParams,
    ToeplitzParams, VolumeParams,
};
use crate::sys::abi::depthwise_rolling::{RollingExtras, RollingParams};
use crate::sys::abi::epilogue::Epilogue;
use crate::tensor::check::accumulator;
use crate::tensor::layout::Layout;

/// The name of the config for aligned tensors.
pub fn best_config(shape: &Shape, kind: Kind, pass: Pass) -> Result<String> {
    Ok(best(&DepthwiseProblem::new(shape, kind, pass, [Alignment::FULL; 2]))?.to_string())
}

/// One pass, with its config and its tensors' addresses.
struct Launch {
    config: Rc<DepthwiseConfig>,
    conv: Conv,
    values_per_split: i64,
    extras: RollingExtras,
}

impl Launch {
    /// `images` are the source and the target, dense in the shape's layout.
    fn new(
        shape: &Shape,
        pass: Pass,
        images: [&Tensor; 2],
        [weight, bias]: [Option<&Tensor>; 2],
        fusion: Fusion,
        config_of: impl FnOnce(&DepthwiseProblem) -> Result<Rc<DepthwiseConfig>>,
    ) -> Result<Self> {
        let addresses = images.map(Tensor::data_ptr);
        let mut problem = DepthwiseProblem::new(
            shape,
            images[0].f_kind()?,
            pass,
            addresses.map(|address| Alignment::of([address])),
        );
        problem.is_ended = fusion.is_ended();
        let Epilogue { norm, ending, .. } = fusion.epilogue(images[TARGET]);
        let config = config_of(&problem)?;
        let [source, target] = [SOURCE, TARGET].map(|image| {
            let ([sample, channel, slice, row, column], [depth, height, width]) =
                (problem.strides(image), small(problem.volume(image)));
            Image { data: addresses[image], sample, channel, slice, row, column, depth, height, width }
        });
        let [per_source, per_target] =
            [SOURCE, TARGET].map(|image| Divisor::new(problem.filters_per_channel(image)));
        let [z, y, x] = problem.all_axes();
        let conv = Conv {
            source,
            target,
            weight: address(weight),
            bias: address(bias),
            partials: ptr::null_mut(),
            moments: ptr::null_mut(),
            norm,
            ending,
            batch: problem.batch,
            z,
            y,
            x,
            channels: problem.groups as i32,
            multiplier: problem.multiplier() as i32,
            per_source,
            per_target,
            is_nhwc: problem.is_nhwc().into(),
            splits: config.splits as i32,
            pass: [abi::Pass::Forward, abi::Pass::Dgrad, abi::Pass::Wgrad][pass as usize],
            is_paired: 0,
        };
        Ok(Self {
            config,
            conv,
            values_per_split: problem.values_per_split(),
            extras: RollingExtras::default(),
        })
    }

    fn needs_nchw(&self) -> bool {
        matches!(self.config.kernel, Kernel::ThroughNchw)
    }

    /// Whether the forward pass can take batch norm's statistics, without too long a sum in f32.
    fn can_measure(&self) -> bool {
        let per_thread = match &self.config.kernel {
            Kernel::Rolling(tiling) => rolling::measured(tiling, &self.conv, self.config.splits),
            Kernel::StencilNhwc(tiling) => stencil_nhwc::measured(tiling, self.config.splits),
            _ => None,
        };
        per_thread.is_some_and(|results| results <= 4 * LONGEST_THREAD_SUM)
    }

    /// # Safety
    /// The tensors live, and in wgrad `conv` has room for every split's partial sums.
    unsafe fn run(&self, conv: Conv, target: &Target) -> Result<()> {
        let grid = self.config.grid;
        // SAFETY: the caller vouches for the tensors, and the tiling was made for their sizes.
        unsafe {
            match self.config.kernel {
                Kernel::StencilNchw(tiling) => StencilNchwParams { conv, tiling, grid }.launch(target),
                Kernel::StencilNhwc(ref tiling) => {
                    StencilNhwcParams { conv, tiling: **tiling, grid }.launch(target)
                }
                Kernel::Rolling(tiling) => {
                    RollingParams { conv, tiling, grid, extras: self.extras }.launch(target)
                }
                Kernel::Line(tiling) => LineParams { conv, tiling, grid }.launch(target),
                Kernel::Volume(tiling) => VolumeParams { conv, tiling, grid }.launch(target),
                Kernel::Toeplitz(tiling) => ToeplitzParams { conv, tiling, grid }.launch(target),
                Kernel::ToeplitzNhwc(ref tiling) => {
                    ToeplitzNhwcParams { conv, tiling: **tiling, grid }.launch(target)
                }
                Kernel::Small(ref tiling) => SmallParams { conv, tiling: **tiling, grid }.launch(target),
                Kernel::Sliding(tiling) => SlidingParams { conv, tiling, grid }.launch(target),
                Kernel::Gather(tiling) => GatherParams { conv, tiling, grid }.launch(target),
                Kernel::Polyphase(ref tiling) => {
                    PolyphaseParams { conv, tiling: **tiling, grid }.launch(target)
                }
                Kernel::General(axes) => GeneralParams { conv, axes, grid }.launch(target),
                Kernel::ThroughNchw => unreachable!("it poses another problem"),
            }
        }
    }
}

impl Shape {
    fn in_nchw(&self) -> Self {
        Self { geometry: Geometry { layout: Layout::Contiguous, ..self.geometry }, ..*self }
    }
}

/// A transposed convolution has the shape of the convolution whose dgrad it is. `y` is dense, and not empty.
pub fn forward(
    shape: &Shape,
    is_transposed: bool,
    inputs: [&Tensor; 2],
    fusion: Fusion,
    y: &Tensor,
) -> Result<()> {
    convolve(shape, if is_transposed { Pass::Dgrad } else { Pass::Forward }, inputs, fusion, y, false)
        .map(drop)
}

/// The bare forward pass. If its kernel can, it gives partial sums as [`Conv::forward`](super::conv::Conv::forward) does.
pub fn summing_forward(shape: &Shape, inputs: [&Tensor; 2], y: &Tensor) -> Result<Option<Tensor>> {
    convolve(shape, Pass::Forward, inputs, Fusion::default(), y, true)
}

fn convolve(
    shape: &Shape,
    pass: Pass,
    [x, weight]: [&Tensor; 2],
    fusion: Fusion,
    y: &Tensor,
    wants_sums: bool,
) -> Result<Option<Tensor>> {
    let layout = shape.geometry.layout;
    let (x, weight) = (arranged(layout, x)?, weight.f_contiguous()?);
    let mut sums = None;
    fusion.fill(layout, y, |y, fusion| {
        let launch = Launch::new(shape, pass, [&x, y], [Some(&weight), fusion.bias], fusion, choose)?;
        if launch.needs_nchw() {
            return convolve(&shape.in_nchw(), pass, [&x, &weight], fusion, y, false).map(drop);
        }
        if wants_sums && launch.can_measure() {
            sums = Some(scratch(y, &[launch.config.splits, launch.conv.channels.into(), 2], Kind::Double)?);
        }
        // SAFETY: all are dense, with the shape's sizes, and any sums have room for every split.
        unsafe { launch.run(Conv { moments: address(sums.as_ref()), ..launch.conv }, &Target::of(&x)?) }
    })?;
    Ok(sums)
}

/// An activation after the convolution, through which the output's gradient has yet to go.
#[derive(Clone, Copy)]
pub struct Gate<'a> {
    /// A ReLU's result, or another activation's slope.
    pub kept: &'a Tensor,
    pub is_relu: bool,
    /// Takes a gradient through it in a pass of its own, for the kernels that cannot do so as they load it.
    pub unwind: &'a dyn Fn(&Tensor) -> Result<Tensor>,
}

/// The config of a dgrad that is also wgrad, if there is one and it is the better way.
fn one_launch_for_both(shape: &Shape, images: [&Tensor; 4]) -> Result<Option<Rc<DepthwiseConfig>>> {
    let alignments = [Alignment::of(images.map(Tensor::data_ptr)); 2];
    let both = BothGradients::of(DepthwiseProblem::new(shape, images[0].f_kind()?, Pass::Wgrad, alignments));
    Ok(match both.as_ref().map(choose).transpose()?.as_deref() {
        Some(Backward::Together(config)) => Some(config.clone()),
        _ => None,
    })
}

/// The gradient of x is dense in the shape's layout, and the others are contiguous. If transposed there is none for the bias.
pub fn backward(
    shape: &Shape,
    is_transposed: bool,
    [grad, x, weight]: [&Tensor; 3],
    gate: Option<Gate>,
    [by_x, by_weight, by_bias]: [Option<&Tensor>; 3],
) -> Result<()> {
    // All tensors are made first, and live to the end, because the two launches overlap.
    let layout = shape.geometry.layout;
    let (grad, weight, target) = (arranged(layout, grad)?, weight.f_contiguous()?, Target::of(grad)?);
    let dense_x = by_weight.or(by_bias).map(|_| arranged(layout, x)).transpose()?;
    let pass = if is_transposed { Pass::Forward } else { Pass::Dgrad };
    let kept = gate.map(|gate| arranged(layout, gate.kept)).transpose()?;
    let together = match (by_x, &dense_x) {
        (Some(by_x), Some(x)) if !is_transposed => {
            one_launch_for_both(shape, [&grad, x, by_x, kept.as_ref().unwrap_or(&grad)])?
        }
        _ => None,
    };
    let grad = match gate {
        Some(gate) if together.is_none() => arranged(layout, &(gate.unwind)(&grad)?)?,
        _ => grad,
    };
    let launch = |pass, images, parameters| {
        let config_of = |problem: &DepthwiseProblem| together.clone().map_or_else(|| choose(problem), Ok);
        Launch::new(shape, pass, images, parameters, Fusion::default(), config_of)
    };
    let dgrad = by_x.map(|by_x| launch(pass, [&grad, by_x], [Some(&weight), None])).transpose()?;
    let images = dense_x.as_ref().map(|x| if is_transposed { [&grad, x] } else { [x, &grad] });
    let wgrad = images.map(|images| launch(Pass::Wgrad, images, [by_weight, by_bias])).transpose()?;
    if dgrad.iter().chain(&wgrad).any(Launch::needs_nchw) {
        let in_nchw = |by_x: Option<&Tensor>| {
            backward(&shape.in_nchw(), is_transposed, [&grad, x, &weight], None, [by_x, by_weight, by_bias])
        };
        return by_x.map_or_else(
            || in_nchw(None),
            |by_x| filled(Layout::Contiguous, by_x, |by_x| in_nchw(Some(by_x))),
        );
    }
    let wide = accumulator(grad.f_kind()?);
    let partials = wgrad
        .as_ref()
        .filter(|wgrad| !matches!(wgrad.config.kernel, Kernel::Small(_)))
        .map(|wgrad| scratch(&grad, &[wgrad.config.splits, wgrad.values_per_split], wide));
    let (partials, is_paired) =
        (partials.transpose()?, (dgrad.is_some() && wgrad.is_some() && together.is_none()).into());
    // SAFETY: all are dense, with the shape's sizes, and the partial sums have room for every split.
    unsafe {
        if let Some(mut dgrad) = dgrad {
            if together.is_some() {
                dgrad.extras = RollingExtras {
                    input: address(dense_x.as_ref()),
                    gate: kept.as_ref().map_or(0, |kept| bytes_between(&grad, kept)),
                    is_gated: gate.is_some().into(),
                    is_relu: gate.is_some_and(|gate| gate.is_relu).into(),
                };
            }
            dgrad.run(Conv { is_paired, partials: address(partials.as_ref()), ..dgrad.conv }, &target)?;
        }
        let Some(wgrad) = wgrad else { return Ok(()) };
        let conv = Conv { is_paired, partials: address(partials.as_ref()), ..wgrad.conv };
        if together.is_none() {
            wgrad.run(conv, &target)?;
        }
        if partials.is_none() {
            return Ok(());
        }
        SumParams { conv, sharers: partial_sum_sharers(wgrad.values_per_split, wgrad.config.splits) }
            .launch(&target)
    }
}
