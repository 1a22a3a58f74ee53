//! Checks that many operators share. They work on symbolic sizes.

use std::fmt::{self, Display};
use std::ops::RangeBounds;

use tch::{Kind, Tensor};

use crate::Result;
use crate::dispatch::{Args, Dim, Dims, same_shape, sizes};
use crate::error::require;

/// An argument such as `weight`, or with an index an element such as `weights[3]`. Only an error spells it out.
pub struct Name<'a> {
    pub one: &'a str,
    pub index: Option<usize>,
}

impl Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.one)?;
        self.index.map_or(Ok(()), |index| write!(f, "s[{index}]"))
    }
}

/// The tensor's type, which must be one of the four floating ones.
pub fn floating(name: impl Display, tensor: &Tensor) -> Result<Kind> {
    let kind = tensor.f_kind()?;
    let supported = matches!(kind, Kind::Float | Kind::Double | Kind::Half | Kind::BFloat16);
    require!(supported, name, "the type Float, Double, Half or BFloat16", format_args!("{kind:?}"));
    Ok(kind)
}

pub fn has_kind(name: impl Display, tensor: &Tensor, expected: Kind) -> Result<()> {
    let kind = tensor.f_kind()?;
    require!(kind == expected, name, "the type {expected:?}", format_args!("{kind:?}"));
    Ok(())
}

pub fn has_kind_and_shape(name: impl Display, tensor: &Tensor, kind: Kind, expected: &[Dim]) -> Result<()> {
    has_kind(&name, tensor, kind)?;
    let got = sizes(tensor)?;
    require!(same_shape(&got, expected)?, name, "the shape {expected:?}", format_args!("{got:?}"));
    Ok(())
}

/// One value for each of `count` channels, in the type `kind` or in its accumulator's.
pub fn per_channel(name: &str, tensor: &Tensor, kind: Kind, count: Dim) -> Result<()> {
    let wide = accumulator(kind);
    has_kind_and_shape(name, tensor, if tensor.f_kind()? == wide { wide } else { kind }, &[count])
}

/// An optional argument that is [`per_channel`].
pub fn parameter<'a>(args: &'a Args, name: &str, kind: Kind, count: Dim) -> Result<Option<&'a Tensor>> {
    let tensor = args.optional_tensor(name)?;
    tensor.map(|tensor| per_channel(name, tensor, kind, count)).transpose()?;
    Ok(tensor)
}

/// The argument `eps` of a norm.
pub fn eps(args: &Args) -> Result<f64> {
    let eps = args.float("eps")?;
    require!(eps >= 0.0, "eps", "0 or more", eps);
    Ok(eps)
}

pub fn divides_channels(groups: i64, channels: i64) -> Result<()> {
    require!(groups >= 1 && channels % groups == 0, "groups", "a divisor of the {channels} channels", groups);
    Ok(())
}

/// The type in which sums of `kind` are kept.
pub fn accumulator(kind: Kind) -> Kind {
    if kind == Kind::Double { kind } else { Kind::Float }
}

/// In its accumulator's type, for libtorch's CPU kernels.
pub fn widened(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_kind(accumulator(tensor.f_kind()?))?)
}

/// libtorch's CPU kernels may add in f32, one term after the other, depending on the processor and the threads. The
/// error of that grows as the root of the count, and here is about 3e-6.
pub const LONGEST_F32_SUM: i64 = 1 << 14;

/// [`widened`], and to f64 for a kernel whose sums have too many `terms` for f32.
pub fn widened_for_sum(tensor: &Tensor, terms: i64) -> Result<Tensor> {
    if terms > LONGEST_F32_SUM { Ok(tensor.f_to_kind(Kind::Double)?) } else { widened(tensor) }
}

/// The type and shape of a floating tensor whose rank is one of `ranks`, as `expected` spells them.
pub fn floating_shape(
    name: &str,
    tensor: &Tensor,
    ranks: impl RangeBounds<usize>,
    expected: &str,
) -> Result<(Kind, Dims)> {
    let (kind, shape) = (floating(name, tensor)?, sizes(tensor)?);
    require!(ranks.contains(&shape.len()), name, "the shape {expected}", format_args!("{shape:?}"));
    Ok((kind, shape))
}
