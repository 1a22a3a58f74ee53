//! The spatial IRNN layer, with the variable names of SPANet's checkpoints.

use std::borrow::Borrow;

use tch::nn::{Init, Path};
use tch::{Kind, Tensor};

use crate::Result;
use crate::error::require;

/// The settings of a [`SpatialIrnn`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SpatialIrnnConfig {
    /// The start value of every weight: 1 by default.
    pub alpha: f64,
}

impl Default for SpatialIrnnConfig {
    fn default() -> Self {
        Self { alpha: 1.0 }
    }
}

/// [`crate::irnn`] with its variables `{up,right,down,left}_weight.{weight,bias}`.
#[derive(Debug)]
#[non_exhaustive]
pub struct SpatialIrnn {
    /// Each direction's weight, `[C,1,1,1]`.
    pub weights: [Tensor; 4],
    /// Each direction's bias, `[C]`.
    pub biases: [Tensor; 4],
}

impl SpatialIrnn {
    /// `[N,C,H,W]` to `[N,4C,H,W]`. f32 variables follow a half input, such as autocast's convolutions give.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        let is_half = matches!(x.f_kind()?, Kind::Half | Kind::BFloat16);
        let stacked = |variables: &[Tensor; 4]| {
            let all = Tensor::f_stack(variables, 0)?.f_flatten(1, -1)?;
            if is_half && all.f_kind()? == Kind::Float { all.f_type_as(x) } else { Ok(all) }
        };
        crate::f_irnn(x, &stacked(&self.weights)?, &stacked(&self.biases)?)
    }
}

/// A spatial IRNN layer. Its biases start uniform between -1 and 1.
pub fn f_spatial_irnn<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    config: SpatialIrnnConfig,
) -> Result<SpatialIrnn> {
    super::build("nn::spatial_irnn", || {
        require!(channels >= 1, "channels", "at least 1", channels);
        let variables = |name: &str, shape: &[i64], init| -> Result<[Tensor; 4]> {
            let [up, right, down, left] = ["up", "right", "down", "left"]
                .map(|direction| (path.borrow() / format!("{direction}_weight")).f_var(name, shape, init));
            Ok([up?, right?, down?, left?])
        };
        Ok(SpatialIrnn {
            weights: variables("weight", &[channels, 1, 1, 1], Init::Const(config.alpha))?,
            biases: variables("bias", &[channels], Init::Uniform { lo: -1.0, up: 1.0 })?,
        })
    })
}
super::panicking!(spatial_irnn = f_spatial_irnn(channels: i64, config: SpatialIrnnConfig) -> SpatialIrnn);

super::modules!(SpatialIrnn);
