//! What follows a convolution in the same kernel.

use tch::Tensor;

use super::copy::{aligned, filled};
use super::target::{address, bytes_between};
use crate::Result;
use crate::sys::abi::epilogue::{self as abi, Ending, Epilogue, PerChannel};
use crate::tensor::activation::Activation;
use crate::tensor::layout::Layout;

/// Batch norm by given statistics. Only 2D convolutions take it.
#[derive(Clone, Copy)]
pub struct FoldedNorm<'a> {
    /// The weight, the bias, the mean and the variance.
    pub per_channel: [Option<&'a Tensor>; 4],
    pub eps: f64,
}

/// The result is `activation(norm(y + bias) + residual)`.
#[derive(Clone, Copy, Default)]
pub struct Fusion<'a> {
    pub bias: Option<&'a Tensor>,
    pub norm: Option<FoldedNorm<'a>>,
    pub residual: Option<&'a Tensor>,
    pub activation: Activation,
    /// Gets the derivative of an activation other than a ReLU. It is new, and laid out as the result.
    pub slope: Option<&'a Tensor>,
}

impl<'a> Fusion<'a> {
    pub fn of_bias(bias: Option<&'a Tensor>) -> Self {
        Self { bias, ..Self::default() }
    }

    /// Whether more than a bias follows.
    pub(super) fn is_ended(self) -> bool {
        self.norm.is_some() || self.residual.is_some() || self.activation != Activation::None
    }

    /// Fills `y` by `write`, which is given a result and a fusion whose tensors are dense in this layout.
    pub(super) fn fill(
        self,
        layout: Layout,
        y: &Tensor,
        write: impl FnOnce(&Tensor, Fusion) -> Result<()>,
    ) -> Result<()> {
        let bias = self.bias.map(Tensor::f_contiguous).transpose()?;
        let residual = self.residual.map(|residual| aligned(layout, residual)).transpose()?;
        let mut copies = [const { None }; 4];
        for (copy, values) in copies.iter_mut().zip(self.norm.map_or([None; 4], |norm| norm.per_channel)) {
            *copy = values.map(Tensor::f_contiguous).transpose()?;
        }
        let norm =
            self.norm.map(|norm| FoldedNorm { per_channel: copies.each_ref().map(Option::as_ref), ..norm });
        let dense = Fusion { norm, bias: bias.as_ref(), residual: residual.as_ref(), ..self };
        filled(layout, y, |y| match self.slope {
            Some(slope) => filled(layout, slope, |slope| write(y, Fusion { slope: Some(slope), ..dense })),
            None => write(y, dense),
        })
    }

    /// For the kernels, of what [`fill`](Self::fill) gave. It lacks the bias's strides.
    pub(super) fn epilogue(self, y: &Tensor) -> Epilogue {
        let [residual, slope] =
            [self.residual, self.slope].map(|tensor| tensor.map_or(0, |tensor| bytes_between(y, tensor)));
        let norm = self.norm.map_or_else(Default::default, |FoldedNorm { per_channel, eps }| {
            let [weight, bias, mean, var] = per_channel.map(PerChannel::of);
            abi::FoldedNorm { weight, bias, mean, var, eps, first_channel: 0 }
        });
        let ending = Ending { residual, slope, activation: self.activation.into() };
        Epilogue { bias: address(self.bias), norm, ending, ..Default::default() }
    }
}
