//! The activations that end a convolution or a norm.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};
use std::fmt;
use std::str::FromStr;

use super::host::Real;
use crate::dispatch::{Args, Value};
use crate::sys::abi::activation as abi;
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

    pub(crate) fn of(args: &Args) -> Result<Self> {
        args.str("activation")?.parse()
    }

    /// Whether it only clamps, which the ReLU's kernels do too.
    pub(crate) fn clamps(self) -> bool {
        matches!(self, Self::None | Self::Relu | Self::Relu6)
    }

    #[inline(always)]
    pub(crate) fn apply<F: Real>(self, y: F) -> F {
        let [three, six] = [3.0, 6.0].map(F::rounded);
        let relu6 = |y: F| if y > six { six } else { y.relu() };
        match self {
            Self::None => y,
            Self::Relu => y.relu(),
            Self::Relu6 => relu6(y),
            Self::Silu => y * sigmoid(y),
            Self::Gelu => y * normal_distribution(y),
            Self::Hardswish => y * (relu6(y + three) / six),
        }
    }

    /// Takes `grad` back through it, where its input was `y`. Where it is flat, even a NaN becomes 0.
    #[inline(always)]
    pub(crate) fn backpropagate<F: Real>(self, grad: F, y: F) -> F {
        let [zero, half, one, three, six] = [0.0, 0.5, 1.0, 3.0, 6.0].map(F::rounded);
        match self {
            Self::None => grad,
            Self::Relu => grad.unless(y <= zero),
            Self::Relu6 => grad.unless((y <= zero) | (y >= six)),
            Self::Silu => {
                let gate = sigmoid(y);
                grad * gate * (one + y * (one - gate))
            }
            Self::Gelu => {
                grad * (normal_distribution(y) + y * (-half * y * y).exp() / F::rounded(TAU.sqrt()))
            }
            Self::Hardswish if y >= three => grad,
            Self::Hardswish => (grad * (y / three + half)).unless(y <= -three),
        }
    }
}

fn sigmoid<F: Real>(y: F) -> F {
    (F::one() + (-y).exp()).recip()
}

fn normal_distribution<F: Real>(y: F) -> F {
    F::rounded(0.5 + 0.5 * libm::erf(y.as_f64() * FRAC_1_SQRT_2))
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

impl From<Activation> for abi::Activation {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::None => Self::None,
            Activation::Relu => Self::Relu,
            Activation::Relu6 => Self::Relu6,
            Activation::Silu => Self::Silu,
            Activation::Gelu => Self::Gelu,
            Activation::Hardswish => Self::Hardswish,
        }
    }
}
