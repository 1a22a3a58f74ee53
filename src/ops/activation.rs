//! The activations that end a convolution or a norm.

use std::fmt;
use std::str::FromStr;

use tch::Tensor;

use super::map::f_map;
use crate::dispatch::{Args, Value};
use crate::tensor::check::widened;
use crate::{Error, Result};

/// The last step of a fused operator, after its bias and its residual. Each has PyTorch's slope at its corners.
///
/// ```
/// use tch_ops::Activation;
/// assert_eq!("hardswish".parse(), Ok(Activation::Hardswish));
/// assert_eq!(Activation::default().to_string(), "none");
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `y`
    #[default]
    None,
    /// `max(y, 0)`
    Relu,
    /// `min(max(y, 0), 6)`
    Relu6,
    /// `y * sigmoid(y)`
    Silu,
    /// `y * (1 + erf(y / √2)) / 2`
    Gelu,
    /// `y * relu6(y + 3) / 6`
    Hardswish,
}

impl Activation {
    const ALL: [Self; 6] = [Self::None, Self::Relu, Self::Relu6, Self::Silu, Self::Gelu, Self::Hardswish];

    fn name(self) -> &'static str {
        ["none", "relu", "relu6", "silu", "gelu", "hardswish"][self as usize]
    }

    pub(super) fn of(args: &Args) -> Result<Self> {
        args.str("activation")?.parse()
    }

    /// The expression that applies it to the expression `y`. `min` would share its slope at the corner.
    pub(super) fn around(self, y: &str) -> String {
        let relu6 = |y: &str| format!("where({y} >= 6, 6, relu({y}))");
        match self {
            Self::None => y.into(),
            Self::Relu | Self::Silu | Self::Gelu => format!("{self}({y})"),
            Self::Relu6 => relu6(y),
            Self::Hardswish => format!("({y}) * {} / 6", relu6(&format!("{y} + 3"))),
        }
    }

    /// The activation of the sum of `y` and those `terms` that are there, in one pass. `y` is in f32 or f64.
    pub(super) fn of_sum(self, y: Tensor, terms: &[Option<&Tensor>]) -> Result<Tensor> {
        let mut inputs = vec![y];
        for term in terms.iter().flatten() {
            inputs.push(widened(term)?);
        }
        if self == Self::None && inputs.len() == 1 {
            return Ok(inputs.remove(0));
        }
        f_map(&self.around(&["a", "b", "c"][..inputs.len()].join(" + ")), &inputs)
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|activation| activation.name() == name).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::argument("activation", format_args!("one of {names}"), format_args!("{name:?}"))
        })
    }
}

impl From<Activation> for Value {
    fn from(activation: Activation) -> Self {
        activation.name().into()
    }
}
