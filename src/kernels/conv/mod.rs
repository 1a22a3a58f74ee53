//! Convolutions with several channels in a group: direct, as an implicit GEMM, or through im2col.

mod columns;
mod direct;
mod geometry;
mod halo;
mod implicit;
mod windows;

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;

use direct::{DirectConfig, DirectPass, DirectWgrad};
pub use geometry::{Geometry, Pass};
use halo::HaloConfig;
use tch::Tensor;

use super::choice::{Configs, Problem, best, choose};
use super::copy::{alignment_in, arranged};
use super::sizes::Alignment;
use super::target::Target;
use super::{Fusion, Machine};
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
    /// Whether dgrad adds a bias, as a transposed convolution does.
    is_biased: bool,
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
    Halo(HaloConfig),
    /// On images in this layout, which are copied if it is not the problem's.
    ImplicitGemm(Layout),
    Columns,
    Windows,
}

impl fmt::Display for ConvConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct(config) => write!(f, "conv direct {config}"),
            Self::Halo(config) => write!(f, "conv halo {config}"),
            Self::ImplicitGemm(layout) => write!(f, "conv implicit-gemm {layout}"),
            Self::Columns => f.write_str("conv columns"),
            Self::Windows => f.write_str("conv windows"),
        }
    }
}

impl Problem for ConvProblem {
    type Config = ConvConfig;

    fn configs(&self, list: &mut Configs<ConvConfig>) {
        let is_pointwise = self.axes.iter().all(|axis| (axis.kernel, axis.stride, axis.padding) == (1, 1, 0));
        let is_whole = |count: i64| count % self.machine.vector() == 0;
        let has_vectors = is_whole(self.channels) && is_whole(self.filters);
        let taps = self.planar_taps();
        let products =
            self.output_sizes().into_iter().chain([self.channels, taps]).fold(1, i64::saturating_mul);
        // The direct kernel's two launches would take longer than the work.
        let is_quick = self.layout == Layout::ChannelsLast
            && self.machine.element_bytes() == 2
            && has_vectors
            && products.saturating_mul(NARROW)
                <= self.filters.min(NARROW).min(self.channels) << if self.groups > 1 { 27 } else { 30 };
        let is_narrow = (self.groups > 1 || !is_pointwise)
            && (self.channels.min(self.filters) <= NARROW || !has_vectors)
            && !is_quick;
        if is_narrow {
            self.offer_direct(list, "a group's channels or filters would leave a GEMM's tiles mostly empty");
        }
        let has_windows = self.pass == Pass::Forward && list.can_run("conv windows", windows::needs(self));
        if has_windows && windows::is_best(self) {
            list.offer(
                [ConvConfig::Windows],
                "its long filters would make im2col's columns far larger than the image",
            );
        }
        if columns::suits(self) && !self.is_biased {
            list.offer(
                [ConvConfig::Columns],
                "its few channels make a K of many once im2col has spread their taps",
            );
        }
        let has_tma = self.machine.has_wgmma_for(self.channels * taps) && self.shift_border.is_none();
        // `gemm padded` takes odd planes with one copy, but each sample starts a tile, so small ones waste most.
        let plane = i64::from(self.axes[0].size) * i64::from(self.axes[1].size);
        let takes_nchw = is_pointwise && (is_whole(plane) || plane > 256);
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
        if has_windows && !windows::is_best(self) {
            list.offer([ConvConfig::Windows], "it is made for long filters on long lines");
        }
        if let Some(config) = list.can_run("conv halo", halo::needs(self)).then(|| HaloConfig::of(self)) {
            list.can_run("conv halo", [(config.is_some(), "filters and tiles that fit shared memory")]);
            let reasons = [
                "with so few filters, loading each pixel once matters most",
                "it is made for few channels on large maps",
            ];
            list.challenge(
                config.map(ConvConfig::Halo),
                |_| config.is_some_and(|config| config.is_best(self)),
                reasons,
            );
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
            list.can_run(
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
        match config {
            ConvConfig::ImplicitGemm(layout) => self.geometry.layout = *layout,
            ConvConfig::Columns | ConvConfig::Windows => self.geometry.layout = Layout::Contiguous,
            ConvConfig::Direct(_) | ConvConfig::Halo(_) => {}
        }
        self
    }
}

/// The name of the config for aligned tensors.
pub fn best_config(geometry: &Geometry, machine: Machine, pass: Pass) -> Result<String> {
    let problem = ConvProblem {
        machine,
        geometry: *geometry,
        pass,
        shift_border: None,
        is_biased: false,
        is_aligned: [true; 2],
    };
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
    wants_sums: bool,
}

impl<'a> Conv<'a> {
    pub fn new(geometry: Geometry, x: &Tensor, shifts: Option<Shifts<'a>>) -> Result<Self> {
        let (machine, target) = Machine::of(x, |tf32| tf32.convolution)?;
        Ok(Self { machine, target, geometry, shifts, wants_sums: false })
    }

    /// Asks the forward pass for the sums behind batch norm's statistics.
    pub fn summing(self) -> Self {
        Self { wants_sums: true, ..self }
    }

    fn problem(&self, pass: Pass, [input, output]: [&Tensor; 2]) -> Result<ConvProblem> {
        let is_aligned =
            |image| Ok::<_, crate::Error>(alignment_in(self.geometry.layout, image)? == Alignment::FULL);
        let (shift_border, is_aligned) =
            (self.shifts.map(|shifts| shifts.border), [is_aligned(input)?, is_aligned(output)?]);
        Ok(ConvProblem {
            machine: self.machine,
            geometry: self.geometry,
            pass,
            shift_border,
            is_biased: false,
            is_aligned,
        })
    }

    /// If it was asked to and its kernel can, it gives partial sums of each channel's results and of their squares, in
    /// f64 as `[split][channel][2]`.
    pub fn forward(&self, x: &Tensor, weight: &Tensor, fusion: Fusion, y: &Tensor) -> Result<Option<Tensor>> {
        let problem = self.problem(Pass::Forward, [x, y])?;
        let (config, sums) = (choose(&problem)?, Cell::new(None));
        let problem = problem.in_layout_of(&config);
        let x = arranged(problem.layout, x)?;
        let written =
            if matches!(*config, ConvConfig::Windows) { Layout::ChannelsLast } else { problem.layout };
        fusion.fill(written, y, |y, fusion| match &*config {
            ConvConfig::Direct(config) => DirectPass::new(&problem, *config)
                .launch([&x, weight, y], fusion, self.wants_sums, &self.target)
                .map(|partials| sums.set(partials)),
            ConvConfig::ImplicitGemm(_) => {
                let sums = (self.wants_sums && problem.groups == 1).then_some(&sums);
                implicit::forward(self, &problem, [&x, weight, y], fusion, sums)
            }
            ConvConfig::Halo(config) => config
                .convolve(&problem, [&x, weight, y], fusion, self.wants_sums, &self.target)
                .map(|partials| sums.set(partials)),
            ConvConfig::Columns => columns::forward(self, [&x, weight, y], fusion),
            ConvConfig::Windows => windows::forward(self, &problem, [&x, weight, y], fusion),
        })?;
        Ok(sums.into_inner())
    }

    /// With a bias it is a transposed convolution. It gives `grad` in the layout that it read.
    pub fn dgrad(
        &self,
        grad: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        gradient: &Tensor,
    ) -> Result<Tensor> {
        let problem =
            ConvProblem { is_biased: bias.is_some(), ..self.problem(Pass::Dgrad, [gradient, grad])? };
        let config = choose(&problem)?;
        let problem = problem.in_layout_of(&config);
        let grad = arranged(problem.layout, grad)?;
        Fusion::of_bias(bias).fill(problem.layout, gradient, |gradient, fusion| {
            let tensors = [&grad, weight, gradient];
            match &*config {
                ConvConfig::Direct(config) => {
                    DirectPass::new(&problem, *config).launch(tensors, fusion, false, &self.target).map(drop)
                }
                ConvConfig::ImplicitGemm(_) => implicit::dgrad(self, &problem, tensors, fusion.bias),
                ConvConfig::Halo(config) => {
                    config.convolve(&problem, tensors, fusion, false, &self.target).map(drop)
                }
                ConvConfig::Columns => columns::dgrad(self, tensors),
                ConvConfig::Windows => unreachable!("it has only a forward pass"),
            }
        })?;
        Ok(grad)
    }

    pub fn wgrad(&self, x: &Tensor, grad: &Tensor, gradient: &Tensor) -> Result<()> {
        self.launch_wgrad([x, grad, gradient], false)
    }

    /// Each of the gradients of x and the weight that is given. Where both passes take one layout, they share one copy.
    pub fn backward(
        &self,
        [grad, x, weight]: [&Tensor; 3],
        [by_x, by_weight]: [Option<&Tensor>; 2],
    ) -> Result<()> {
        let read = by_x.map(|by_x| self.dgrad(grad, weight, None, by_x)).transpose()?;
        let Some(by_weight) = by_weight else { return Ok(()) };
        self.launch_wgrad([x, read.as_ref().unwrap_or(grad), by_weight], read.is_some())
    }

    fn launch_wgrad(&self, [x, grad, gradient]: [&Tensor; 3], follows_dgrad: bool) -> Result<()> {
        let problem = self.problem(Pass::Wgrad, [x, grad])?;
        let config = choose(&problem)?;
        let problem = problem.in_layout_of(&config);
        let loads_early = follows_dgrad && problem.layout.holds(x)? && problem.layout.holds(grad)?;
        let tensors = [&arranged(problem.layout, x)?, &arranged(problem.layout, grad)?, gradient];
        match &*config {
            ConvConfig::Direct(config) => DirectWgrad::new(&problem, *config).launch(tensors, &self.target),
            ConvConfig::ImplicitGemm(_) => implicit::wgrad(self, &problem, tensors, loads_early),
            ConvConfig::Halo(config) => config.wgrad(&problem, tensors, &self.target),
            ConvConfig::Columns => columns::wgrad(self, tensors),
            ConvConfig::Windows => unreachable!("it has only a forward pass"),
        }
    }
}
