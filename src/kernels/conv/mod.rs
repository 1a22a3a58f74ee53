//! Convolutions with several channels in a group: direct, or as an implicit GEMM.

mod direct;
mod geometry;
mod implicit;

use std::fmt;
use std::ops::Deref;

use direct::{DirectConfig, DirectPass, DirectWgrad};
pub use geometry::{Geometry, Pass};
use tch::Tensor;

use super::Machine;
use super::choice::{Configs, Problem, best, choose};
use super::copy::{alignment_in, arranged, filled};
use super::sizes::Alignment;
use super::target::Target;
use crate::Result;
use crate::tensor::layout::Layout;

/// Up to this many channels or filters in a group, a GEMM's tiles would be mostly empty.
const NARROW: i64 = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConvProblem {
    machine: Machine,
    geometry: Geometry,
    pass: Pass,
    shift_border: Option<[i64; 2]>,
    /// Whether the tensors with the input's and with the output's shape start on 16 bytes.
    is_aligned: [bool; 2],
}

impl Deref for ConvProblem {
    type Target = Geometry;

    fn deref(&self) -> &Geometry {
        &self.geometry
    }
}

impl fmt::Display for ConvProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "conv {}: {}, {}", self.pass, self.machine, self.geometry)
    }
}

pub enum ConvConfig {
    Direct(DirectConfig),
    /// On images in this layout, which are copied if it is not the problem's.
    ImplicitGemm(Layout),
}

impl fmt::Display for ConvConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct(config) => write!(f, "conv direct {config}"),
            Self::ImplicitGemm(layout) => write!(f, "conv implicit-gemm {layout}"),
        }
    }
}

impl Problem for ConvProblem {
    type Config = ConvConfig;

    fn configs(&self, list: &mut Configs<ConvConfig>) {
        let is_pointwise = self.axes.iter().all(|axis| (axis.kernel, axis.stride, axis.padding) == (1, 1, 0));
        let is_whole = |count: i64| count % self.machine.vector() == 0;
        let has_vectors = is_whole(self.channels) && is_whole(self.filters);
        let is_narrow =
            (self.groups > 1 || !is_pointwise) && (self.channels.min(self.filters) <= NARROW || !has_vectors);
        if is_narrow {
            self.offer_direct(list, "a group's channels or filters would leave a GEMM's tiles mostly empty");
        }
        let has_tma =
            self.machine.has_wgmma && self.machine.has_tensor_cores() && self.shift_border.is_none();
        let takes_nchw =
            is_pointwise && is_whole(i64::from(self.axes[0].size) * i64::from(self.axes[1].size));
        if self.layout == Layout::Contiguous && has_tma && has_vectors && !takes_nchw && !is_narrow {
            list.offer(
                [ConvConfig::ImplicitGemm(Layout::ChannelsLast)],
                "TMA follows a window only through NHWC, and repays the copies",
            );
        }
        list.offer([ConvConfig::ImplicitGemm(self.layout)], "a GEMM reads the images in place");
        if !is_narrow {
            self.offer_direct(list, "it is made for narrower groups");
        }
    }
}

impl ConvProblem {
    fn offer_direct(&self, list: &mut Configs<ConvConfig>, reason: &'static str) {
        let needs = [
            (self.machine.has_tensor_cores(), "halves or TF32"),
            (self.shift_border.is_none(), "an image that is not shifted"),
        ];
        if list.admits("conv direct", needs) {
            let configs =
                if self.pass == Pass::Wgrad { DirectWgrad::configs(self) } else { DirectPass::configs(self) };
            list.admits(
                "conv direct",
                [(
                    !configs.is_empty(),
                    "a patch that fits shared memory; in dgrad, no stride with a dilation",
                )],
            );
            list.offer(configs.into_iter().map(ConvConfig::Direct), reason);
        }
    }

    fn in_layout_of(mut self, config: &ConvConfig) -> Self {
        if let ConvConfig::ImplicitGemm(layout) = config {
            self.geometry.layout = *layout;
        }
        self
    }
}

/// The name of the config for aligned tensors.
pub fn best_config(geometry: &Geometry, machine: Machine, pass: Pass) -> Result<String> {
    let problem =
        ConvProblem { machine, geometry: *geometry, pass, shift_border: None, is_aligned: [true; 2] };
    Ok(best(&problem)?.to_string())
}

/// Moves each channel of the input by its own distance, except in a border.
#[derive(Clone, Copy)]
pub struct Shifts<'a> {
    /// Dense int64, as `[channel][y, x]`.
    pub distances: &'a Tensor,
    pub border: [i64; 2],
}

/// The launches of one convolution.
pub struct Conv<'a> {
    pub machine: Machine,
    pub target: Target,
    geometry: Geometry,
    shifts: Option<Shifts<'a>>,
}

impl<'a> Conv<'a> {
    pub fn new(geometry: Geometry, x: &Tensor, shifts: Option<Shifts<'a>>) -> Result<Self> {
        let (machine, target) = Machine::of(x, |tf32| tf32.convolution)?;
        Ok(Self { machine, target, geometry, shifts })
    }

    fn problem(&self, pass: Pass, [input, output]: [&Tensor; 2]) -> Result<ConvProblem> {
        let is_aligned =
            |image| Ok::<_, crate::Error>(alignment_in(self.geometry.layout, image)? == Alignment::FULL);
        let (shift_border, is_aligned) =
            (self.shifts.map(|shifts| shifts.border), [is_aligned(input)?, is_aligned(output)?]);
        Ok(ConvProblem { machine: self.machine, geometry: self.geometry, pass, shift_border, is_aligned })
    }

    pub fn forward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        relu: bool,
        y: &Tensor,
    ) -> Result<()> {
        let problem = self.problem(Pass::Forward, [x, y])?;
        let config = choose(&problem)?;
        let problem = problem.in_layout_of(&config);
        let (x, bias) = (arranged(problem.layout, x)?, bias.map(Tensor::f_contiguous).transpose()?);
        filled(problem.layout, y, |y| match &*config {
            ConvConfig::Direct(config) => {
                DirectPass::new(&problem, *config).launch([&x, weight, y], bias.as_ref(), relu, &self.target)
            }
            ConvConfig::ImplicitGemm(_) => {
                implicit::forward(self, &problem, [&x, weight, y], bias.as_ref(), relu)
            }
        })
    }

    pub fn backward(
        &self,
        [grad, x, weight]: [&Tensor; 3],
        x_gradient: Option<&Tensor>,
        weight_gradient: Option<&Tensor>,
    ) -> Result<()> {
        // Where both passes take one layout, they share one copy.
        let mut grad = grad.shallow_clone();
        if let Some(gradient) = x_gradient {
            let problem = self.problem(Pass::Dgrad, [gradient, &grad])?;
            let config = choose(&problem)?;
            let problem = problem.in_layout_of(&config);
            grad = arranged(problem.layout, &grad)?;
            filled(problem.layout, gradient, |gradient| match &*config {
                ConvConfig::Direct(config) => DirectPass::new(&problem, *config).launch(
                    [&grad, weight, gradient],
                    None,
                    false,
                    &self.target,
                ),
                ConvConfig::ImplicitGemm(_) => implicit::dgrad(self, &problem, [&grad, weight, gradient]),
            })?;
        }
        let Some(gradient) = weight_gradient else { return Ok(()) };
        let problem = self.problem(Pass::Wgrad, [x, &grad])?;
        let config = choose(&problem)?;
        let problem = problem.in_layout_of(&config);
        let tensors = [&arranged(problem.layout, x)?, &arranged(problem.layout, &grad)?, gradient];
        match &*config {
            ConvConfig::Direct(config) => DirectWgrad::new(&problem, *config).launch(tensors, &self.target),
            ConvConfig::ImplicitGemm(_) => implicit::wgrad(self, &problem, tensors),
        }
    }
}
