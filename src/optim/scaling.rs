//! Dynamic loss scaling, decided on the device.

use tch::{Device, Kind, Tensor};

use super::fused::{Batch, Scaled, aten};
use crate::Result;
use crate::error::require;

/// Keeps small f16 gradients from becoming zero, as PyTorch's `GradScaler` does.
///
/// The loss is multiplied by a scale, and the gradients are divided by it. A step whose gradients overflow changes no
/// variable, and halves the scale. A run of steps without that doubles it.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct LossScaling {
    initial_scale: f64,
    growth_interval: i64,
}

impl Default for LossScaling {
    fn default() -> Self {
        Self { initial_scale: 65536.0, growth_interval: 2000 }
    }
}

impl LossScaling {
    /// By default 65,536.
    pub fn initial_scale(self, initial_scale: f64) -> Self {
        Self { initial_scale, ..self }
    }

    /// The length of the run that doubles the scale: by default 2,000 steps.
    pub fn growth_interval(self, growth_interval: i64) -> Self {
        Self { growth_interval, ..self }
    }
}

/// Its tensors exist while scaling is off too, so that a checkpoint fits either way.
#[derive(Debug)]
pub(super) struct Scaler {
    settings: Option<LossScaling>,
    pub scale: Tensor,
    /// The steps since the scale last changed.
    pub streak: Tensor,
}

impl Scaler {
    pub fn new(settings: Option<LossScaling>, device: Device) -> Result<Self> {
        let LossScaling { initial_scale, growth_interval } = settings.unwrap_or_default();
        require!(
            (initial_scale as f32).is_normal() && initial_scale > 0.0,
            "initial_scale",
            "a positive f32",
            initial_scale
        );
        require!(
            i32::try_from(growth_interval).is_ok_and(|steps| steps > 0),
            "growth_interval",
            "a positive i32",
            growth_interval
        );
        let scale = Tensor::f_scalar_tensor(initial_scale, (Kind::Float, device))?;
        Ok(Self { settings, scale, streak: Tensor::f_scalar_tensor(0, (Kind::Int, device))? })
    }

    pub fn current(&self) -> Option<&Tensor> {
        self.settings.map(|_| &self.scale)
    }

    /// Looks for an overflow. The update's kernel divides, in f32, so this need not.
    pub fn inspect<'a>(&self, batches: impl Iterator<Item = &'a Batch>) -> Result<Option<Scaled>> {
        let Some(scale) = self.current() else { return Ok(None) };
        let (mut overflow, one) = (scale.f_zeros_like()?, scale.f_ones_like()?);
        for batch in batches {
            // libtorch's check takes no bf16 on CUDA.
            if batch.gradients[0].kind() == Kind::BFloat16 {
                let is_bad = batch.squared_norm()?.f_isfinite()?.f_logical_not()?;
                overflow = overflow.f_maximum(&is_bad.f_to_kind(Kind::Float)?)?;
                continue;
            }
            let arguments = [batch.gradients[..].into(), (&overflow).into(), (&one).into()];
            aten("_amp_foreach_non_finite_check_and_unscale_", &arguments)?;
        }
        Ok(Some(Scaled { scale: scale.shallow_clone(), overflow }))
    }

    pub fn adapt(&self, scaled: &Scaled) -> Result<()> {
        let [scale, streak, overflow] = [&self.scale, &self.streak, &scaled.overflow].map(Into::into);
        let interval = self.settings.unwrap_or_default().growth_interval.into();
        aten("_amp_update_scale_", &[scale, streak, overflow, 2.0.into(), 0.5.into(), interval]).map(drop)
    }
}
