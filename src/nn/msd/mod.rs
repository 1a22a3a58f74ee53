//! Mixed-scale dense layers, with the variable names of msd_pytorch's checkpoints.

pub(super) mod checkpoint;
pub(super) mod models;

use std::borrow::Borrow;

use tch::Tensor;
use tch::nn::{Init, Path};

use crate::Result;
use crate::dispatch::Dim;
use crate::error::require;

/// The shape of an [`MsdBlock`] or [`MsdNetwork`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MsdConfig {
    /// The number of layers: 100 by default.
    pub depth: i64,
    /// The channels that each layer adds: 1 by default.
    pub width: i64,
    /// The layers cycle through these: 1 to 10 by default. A `VarStore` does not store them.
    pub dilations: Vec<i64>,
    /// 2 for images, the default, or 3 for volumes.
    pub dimensions: usize,
}

impl Default for MsdConfig {
    fn default() -> Self {
        Self { depth: 100, width: 1, dilations: (1..=10).collect(), dimensions: 2 }
    }
}

/// [`crate::msd_block`] with its variables `weight0`, `weight1`, … and `bias`.
#[derive(Debug)]
#[non_exhaustive]
pub struct MsdBlock {
    /// One weight per layer.
    pub weights: Vec<Tensor>,
    /// All layers' biases.
    pub bias: Tensor,
    /// One dilation per layer.
    pub dilations: Vec<i64>,
}

impl MsdBlock {
    /// `fan_out` enters the start values: they have the variance 2 / (the last layer's fan-in + `fan_out`).
    fn new(path: &Path, inputs: i64, fan_out: i64, config: &MsdConfig) -> Result<Self> {
        let MsdConfig { depth, width, dimensions, .. } = *config;
        require!(inputs >= 1, "in_channels", "at least 1", inputs);
        require!(depth >= 1, "config.depth", "at least 1", depth);
        require!(width >= 1, "config.width", "at least 1", width);
        require!(matches!(dimensions, 2 | 3), "config.dimensions", "2 or 3", dimensions);
        let positive = config.dilations.iter().min().is_some_and(|&least| least >= 1);
        require!(
            positive,
            "config.dilations",
            "one or more, each at least 1",
            format_args!("{:?}", config.dilations)
        );

        let fan =
            (((Dim::from(width) * (depth - 1)) + inputs) * 3i64.pow(dimensions as u32) + fan_out).get()?;
        let init = Init::Randn { mean: 0.0, stdev: (2.0 / fan as f64).sqrt() };
        let weight = |layer: i64| {
            let shape = [width, inputs + layer * width, 3, 3, 3];
            path.f_var(&format!("weight{layer}"), &shape[..2 + dimensions], init)
        };
        Ok(Self {
            bias: path.f_var("bias", &[depth * width], Init::Const(0.0))?,
            weights: (0..depth).map(weight).collect::<Result<_, _>>()?,
            dilations: config.dilations.iter().copied().cycle().take(depth as usize).collect(),
        })
    }

    /// The input followed by every layer's output.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::f_msd_block(x, &self.weights, &self.bias, &self.dilations)
    }
}

/// A block that turns `in_channels` into `in_channels + depth * width`.
pub fn f_msd_block<'a>(path: impl Borrow<Path<'a>>, in_channels: i64, config: MsdConfig) -> Result<MsdBlock> {
    super::build("nn::msd_block", || MsdBlock::new(path.borrow(), in_channels, config.width, &config))
}
super::panicking!(msd_block = f_msd_block(in_channels: i64, config: MsdConfig) -> MsdBlock);

/// An [`MsdBlock`], `msd_block.*`, and a 1x1 convolution of all its channels, `final_layer.linear.*`.
#[derive(Debug)]
#[non_exhaustive]
pub struct MsdNetwork {
    /// The block.
    pub block: MsdBlock,
    /// The final weight, `[out_channels, in_channels + depth * width, 1]`. It starts at zero.
    pub weight: Tensor,
    /// The final bias. It starts at zero.
    pub bias: Tensor,
}

/// A 1x1 convolution of images or volumes. It reads no size, so a traced model takes any.
fn mix_channels(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    let weight = weight.f_flatten(1, -1)?.f_unsqueeze(-1)?.f_unsqueeze(-1)?;
    Ok(match x.dim() {
        5 => x.f_conv3d(&weight.f_unsqueeze(-1)?, Some(bias), [1; 3], [0; 3], [1; 3], 1)?,
        _ => x.f_conv2d(&weight, Some(bias), [1; 2], [0; 2], [1; 2], 1)?,
    })
}

impl MsdNetwork {
    /// `out_channels` values for each pixel.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        mix_channels(&self.block.f_forward(x)?, &self.weight, &self.bias)
    }
}

/// A mixed-scale dense network.
pub fn f_msd_network<'a>(
    path: impl Borrow<Path<'a>>,
    in_channels: i64,
    out_channels: i64,
    config: MsdConfig,
) -> Result<MsdNetwork> {
    let path = path.borrow();
    super::build("nn::msd_network", || {
        require!(out_channels >= 1, "out_channels", "at least 1", out_channels);
        let block = MsdBlock::new(&(path / "msd_block"), in_channels, out_channels, &config)?;
        let last = path / "final_layer" / "linear";
        let weight = last.f_var(
            "weight",
            &[out_channels, in_channels + config.depth * config.width, 1],
            Init::Const(0.0),
        )?;
        Ok(MsdNetwork { block, weight, bias: last.f_var("bias", &[out_channels], Init::Const(0.0))? })
    })
}
super::panicking!(msd_network = f_msd_network(in_channels: i64, out_channels: i64, config: MsdConfig) -> MsdNetwork);

super::modules!(MsdBlock, MsdNetwork);
