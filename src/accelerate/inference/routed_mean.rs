//! What a rewritten model calls for a mean or an adaptive average pooling. Over an image's pixels, as in
//! squeeze-and-excite, each call chooses between `map_reduce` and what it replaced.

use tch::{Kind, Tensor};

use crate::Result;
use crate::accelerate::routes::card_of;
use crate::accelerate::{Acceleration, mode, rule};
use crate::dispatch::{Args, Definition, Operator};
use crate::tensor::check;
use crate::tensor::layout::{Layout, is_strided};

pub const NAME: &str = "tch_ops::_routed_mean";

pub static DEFINITION: Definition = Definition::of::<RoutedMean>().composite();

enum Mean {
    /// With the result's sides.
    Pooling(Vec<i64>),
    Over {
        dims: Vec<i64>,
        keepdim: bool,
    },
}

impl Mean {
    fn of(args: &Args) -> Result<Self> {
        Ok(match args.has("sides")? {
            true => Self::Pooling(args.ints("sides")?),
            false => Self::Over { dims: args.ints("dims")?, keepdim: args.bool("keepdim")? },
        })
    }

    /// Of an input of four axes.
    fn is_over_pixels(&self) -> bool {
        match self {
            Self::Pooling(sides) => sides == &[1, 1],
            Self::Over { dims, .. } => matches!(dims[..], [2 | -2, 3 | -1] | [3 | -1, 2 | -2]),
        }
    }

    /// With the strides of libtorch's result, which the layouts of later results may follow.
    fn by_us(&self, x: &Tensor) -> Result<Tensor> {
        let means = crate::f_map_reduce("a", &[x], "mean", &[2, 3], false)?.f_contiguous()?;
        let (batch, channels) = means.size2()?;
        Ok(match self {
            Self::Over { keepdim: false, .. } => means,
            Self::Pooling(_) if Layout::suggested_by(x)? == Layout::ChannelsLast => {
                means.f_view([batch, 1, 1, channels])?.f_movedim(-1, 1)?
            }
            _ => means.f_view([batch, channels, 1, 1])?,
        })
    }

    fn by_libtorch(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Pooling(sides) => x.f_adaptive_avg_pool2d(&sides[..])?,
            Self::Over { dims, keepdim } => x.f_mean_dim(&dims[..], *keepdim, None)?,
        })
    }
}

/// An error means that only libtorch takes it.
fn is_ours(x: &Tensor) -> Result<bool> {
    if !is_strided(x) || x.numel() == 0 || mode::is_forced_off() {
        return Ok(false);
    }
    let (kind, (_, channels, height, width)) = (check::floating("x", x)?, x.size4()?);
    // On an H100, libtorch took 1.1 to 3.5 times as long within these limits. Beyond them, or in NCHW, either may lead.
    let bytes = kind.elt_size_in_bytes();
    let is_small = kind != Kind::Double && height * width >= 16 && x.numel() <= (8 << 20) / bytes;
    let has_vectors = (channels as usize).is_multiple_of(16 / bytes) && Layout::ChannelsLast.holds(x)?;
    Ok(mode::get() == Acceleration::Always || is_small && has_vectors && rule::is_measured(&card_of(x)?))
}

struct RoutedMean;

impl Operator for RoutedMean {
    const SCHEMA: &str =
        "tch_ops::_routed_mean(Tensor x, int[]? sides, int[]? dims, bool? keepdim) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (x, mean) = (args.tensor("x")?, Mean::of(args)?);
        let is_ours = mean.is_over_pixels() && is_ours(x).unwrap_or(false);
        // Nearly every network has a mean, and must still run where NVRTC is missing.
        Ok(vec![match is_ours.then(|| mean.by_us(x)) {
            Some(Ok(y)) => y,
            _ => mean.by_libtorch(x)?,
        }])
    }
}
