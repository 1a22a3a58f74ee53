//! The shift convolution layer of ShiftNet (Wu et al., 2018).

use std::borrow::Borrow;

use tch::nn::{Init, Path};
use tch::{Kind, Tensor};

use crate::dispatch::Dim;
use crate::error::require;
use crate::tensor::window::check_pair;
use crate::{Error, Result, ShiftOptions};

/// How a [`ShiftConv2d`] gets its shifts, which reach `kernel / 2` each way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum ShiftInit {
    /// The channels take the kernel's places in turn, row by row. Those after the last full round stay unshifted.
    #[default]
    Grid,
    /// Drawn for each axis, small shifts more often. The kernel is 3, 5, 7 or 9.
    Random,
}

/// The settings of a [`ShiftConv2d`].
#[derive(Debug, Clone, Copy, Default)]
pub struct ShiftConfig {
    /// The stride and the border.
    pub options: ShiftOptions,
    /// Whether there is a bias: not by default.
    pub bias: bool,
    /// The shifts' values.
    pub shifts: ShiftInit,
}

/// [`crate::shift_conv2d`] with its variables.
#[derive(Debug)]
#[non_exhaustive]
pub struct ShiftConv2d {
    /// `weight`, `[filters, channels]`
    pub weight: Tensor,
    /// `bias`
    pub bias: Option<Tensor>,
    /// `shifts`, `[channels, 2]`: saved, but not trained.
    pub shifts: Tensor,
    /// The stride and the border.
    pub options: ShiftOptions,
}

impl ShiftConv2d {
    /// The convolution of `x`.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        // Unlike `VarStore::half`, `VarStore::set_kind` converts integers too.
        let shifts = self.shifts.f_to_kind(Kind::Int64)?;
        crate::f_shift_conv2d(x, &self.weight, self.bias.as_ref(), &shifts, self.options)
    }
}

impl ShiftInit {
    fn shifts(self, channels: i64, kernel: i64) -> Result<Tensor> {
        let places = match self {
            Self::Grid => {
                let channel = Tensor::f_arange(channels, tch::kind::INT64_CPU)?;
                let places =
                    Tensor::f_stack(&[channel.f_floor_divide_scalar(kernel)?, channel.shallow_clone()], 1)?;
                let is_left_over = channel.f_ge(channels - channels % (kernel * kernel))?.f_unsqueeze(1)?;
                places.f_remainder(kernel)?.f_masked_fill(&is_left_over, kernel / 2)?
            }
            Self::Random => {
                let chances: &[f64] = match kernel {
                    3 => &[0.3, 0.4, 0.3],
                    5 => &[0.1, 0.25, 0.3, 0.25, 0.1],
                    7 => &[0.075, 0.1, 0.175, 0.3, 0.175, 0.1, 0.075],
                    9 => &[0.05, 0.075, 0.1, 0.175, 0.2, 0.175, 0.1, 0.075, 0.05],
                    _ => return Err(Error::argument("kernel", "3, 5, 7 or 9 for random shifts", kernel)),
                };
                Tensor::f_from_slice(chances)?.f_multinomial(2 * channels, true)?.f_view([channels, 2])?
            }
        };
        Ok(places.f_sub_scalar(kernel / 2)?)
    }
}

/// A shift convolution layer. The weight and the bias start uniform within `±1/√channels`.
pub fn f_shift_conv2d<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    filters: i64,
    kernel: i64,
    config: ShiftConfig,
) -> Result<ShiftConv2d> {
    super::build("nn::shift_conv2d", || {
        let (path, options) = (path.borrow(), config.options);
        require!((1..=1 << 30).contains(&channels), "channels", "1 to 2^30", channels);
        require!(filters >= 1, "filters", "at least 1", filters);
        (Dim::from(filters) * channels).get()?;
        check_pair("kernel", &[kernel; 2], 1)?;
        check_pair("stride", &options.stride, 1)?;
        check_pair("keep_border", &options.keep_border.unwrap_or_default(), 0)?;
        let shifts = config.shifts.shifts(channels, kernel)?.f_to_device(path.device())?;
        let bound = (channels as f64).powf(-0.5);
        let variable = |name, shape: &[i64]| path.f_var(name, shape, Init::Uniform { lo: -bound, up: bound });
        let weight = variable("weight", &[filters, channels])?;
        let bias = config.bias.then(|| variable("bias", &[filters])).transpose()?;
        Ok(ShiftConv2d { weight, bias, shifts: path.add("shifts", shifts, false), options })
    })
}
super::panicking!(shift_conv2d = f_shift_conv2d(channels: i64, filters: i64, kernel: i64, config: ShiftConfig) -> ShiftConv2d);

super::modules!(ShiftConv2d);
