//! The geometry of a sliding window, which im2col and the convolutions share.

use crate::dispatch::{Args, Dim, Value};
use crate::error::require;
use crate::sys::abi::index::Axis;
use crate::{Error, Result};

/// The kernels keep coordinates, and sums of two of them, in 32 bits.
pub(crate) const MAX_EXTENT: i64 = (1 << 30) - 1;

/// How a window slides over an image. Pairs are (height, width).
///
/// ```
/// let window = tch_ops::Window { stride: [2, 2], padding: [1, 1], ..Default::default() };
/// assert_eq!(window.dilation, [1, 1]);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// The step between windows: 1 by default.
    pub stride: [i64; 2],
    /// The zeros on each side of the image: none by default.
    pub padding: [i64; 2],
    /// The step between a window's taps: 1 by default.
    pub dilation: [i64; 2],
}

impl Default for Window {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2] }
    }
}

pub(crate) fn check_pair(name: &str, values: &[i64], least: i64) -> Result<[i64; 2]> {
    let pair = <[i64; 2]>::try_from(values)
        .ok()
        .filter(|pair| pair.iter().all(|value| (least..=MAX_EXTENT).contains(value)));
    pair.ok_or_else(|| {
        Error::argument(
            name,
            format_args!("two values from {least} to {MAX_EXTENT}"),
            format_args!("{values:?}"),
        )
    })
}

/// An `int[2]` argument, whose length the dispatcher does not check.
pub(crate) fn pair(args: &Args, name: &str, least: i64) -> Result<[i64; 2]> {
    match args.dims(name)? {
        [down, across] => check_pair(name, &[down.get()?, across.get()?], least),
        _ => check_pair(name, &args.ints(name)?, least),
    }
}

impl Window {
    pub(crate) fn of(args: &Args) -> Result<Self> {
        Ok(Self {
            stride: pair(args, "stride", 1)?,
            padding: pair(args, "padding", 0)?,
            dilation: pair(args, "dilation", 1)?,
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let pairs =
            [("stride", self.stride, 1), ("padding", self.padding, 0), ("dilation", self.dilation, 1)];
        pairs.iter().try_for_each(|(name, pair, least)| check_pair(name, pair, *least).map(drop))
    }

    /// `before`, the stride, the padding, the dilation and `after`, as arguments of a call.
    pub(crate) fn among<const B: usize, const A: usize>(
        &self,
        before: [Value; B],
        after: [Value; A],
    ) -> Vec<Value> {
        before
            .into_iter()
            .chain([self.stride, self.padding, self.dilation].map(Value::from))
            .chain(after)
            .collect()
    }

    /// How many windows fit along each of the two `sides` of the argument `name`.
    pub(crate) fn outputs(&self, name: &str, sides: &[Dim], kernel: [i64; 2]) -> Result<[Dim; 2]> {
        let reach = [0, 1].map(|i| self.dilation[i] * (kernel[i] - 1) + 1);
        let padding = self.padding;
        let along = |i: usize| {
            let padded = &sides[i] + 2 * padding[i];
            let fits = !sides[i].is_below(1)? && !padded.is_below(reach[i])?;
            require!(
                fits,
                name,
                "an image that, padded by {padding:?}, holds a window of {reach:?}",
                format_args!("the size {sides:?}")
            );
            Ok((padded - reach[i]) / self.stride[i] + 1)
        };
        Ok([along(0)?, along(1)?])
    }

    /// For the kernels, once [`outputs`](Self::outputs) has passed.
    pub(crate) fn axes(&self, name: &str, sides: &[i64], kernel: [i64; 2]) -> Result<[Axis; 2]> {
        let along = |i: usize| {
            let padded = sides[i].saturating_add(2 * self.padding[i]);
            require!(padded <= MAX_EXTENT, name, "padded sides of at most {MAX_EXTENT}", padded);
            let outputs = (padded - self.dilation[i] * (kernel[i] - 1) - 1) / self.stride[i] + 1;
            let [size, kernel, stride, padding, dilation, outputs] =
                [sides[i], kernel[i], self.stride[i], self.padding[i], self.dilation[i], outputs]
                    .map(|n| n as i32);
            Ok(Axis { size, kernel, stride, padding, dilation, outputs })
        };
        Ok([along(0)?, along(1)?])
    }
}
