//! The settings of the convolutions of any rank.

use crate::Activation;
use crate::dispatch::Value;

/// Defines a setter for each list of numbers along the spatial axes.
macro_rules! per_axis {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, values: impl AsRef<[i64]>) -> Self {
            Self { $name: values.as_ref().into(), ..self }
        }
    )*};
}

/// The settings of [`f_conv`](crate::f_conv). A list has one number for each spatial axis, or one for all.
///
/// ```
/// use tch_ops::{Activation, ConvOptions};
/// let options = ConvOptions::default().stride([1, 2, 2]).padding([1]).activation(Activation::Silu);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConvOptions {
    pub(crate) stride: Vec<i64>,
    pub(crate) padding: Vec<i64>,
    pub(crate) dilation: Vec<i64>,
    pub(crate) groups: i64,
    pub(crate) activation: Activation,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: vec![1], padding: vec![0], dilation: vec![1], groups: 1, activation: Activation::None }
    }
}

impl ConvOptions {
    per_axis! {
        /// The step between windows: 1 by default.
        stride;
        /// The zeros on each side of the input: none by default.
        padding;
        /// The step between a window's taps: 1 by default.
        dilation;
    }

    /// Into how many independent groups the channels and the filters fall: 1 by default.
    #[must_use]
    pub fn groups(self, groups: i64) -> Self {
        Self { groups, ..self }
    }

    /// What comes last: nothing by default.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The arguments from `stride` to `groups`.
    pub(crate) fn geometry(&self) -> [Value; 4] {
        [self.stride[..].into(), self.padding[..].into(), self.dilation[..].into(), self.groups.into()]
    }

    /// The same for an operator that takes pairs. The lists must have been checked for two axes.
    pub(crate) fn planar_geometry(&self) -> [Value; 4] {
        let pair = |values: &[i64]| Value::from([values[0], values[values.len() - 1]]);
        [pair(&self.stride), pair(&self.padding), pair(&self.dilation), self.groups.into()]
    }
}

/// The settings of [`f_conv_transpose`](crate::f_conv_transpose). A list has one number for each spatial axis, or
/// one for all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConvTransposeOptions {
    pub(crate) stride: Vec<i64>,
    pub(crate) padding: Vec<i64>,
    pub(crate) output_padding: Vec<i64>,
    pub(crate) dilation: Vec<i64>,
    pub(crate) groups: i64,
}

impl Default for ConvTransposeOptions {
    fn default() -> Self {
        Self { stride: vec![1], padding: vec![0], output_padding: vec![0], dilation: vec![1], groups: 1 }
    }
}

impl ConvTransposeOptions {
    per_axis! {
        /// The step between windows of the output: 1 by default.
        stride;
        /// How much is cut from each side of the output: nothing by default.
        padding;
        /// How much the output grows at its far side: nothing by default. It is below the stride or the dilation.
        output_padding;
        /// The step between a window's taps: 1 by default.
        dilation;
    }

    /// Into how many independent groups the channels and the filters fall: 1 by default.
    #[must_use]
    pub fn groups(self, groups: i64) -> Self {
        Self { groups, ..self }
    }
}
