//! The check and shape rule of the convolutions, for every device.

use tch::{Kind, Tensor};

use crate::Result;
use crate::dispatch::{Dim, empty_in_order};
use crate::error::require;
use crate::kernels::conv::Geometry;
use crate::tensor::check;
use crate::tensor::layout::Layout;
use crate::tensor::window::{Window, check_pair};

/// The kernels keep channel numbers, and places within one filter, in 32 bits.
pub const MAX_COUNT: i64 = 1 << 30;

pub fn check_groups(channels: i64, groups: i64) -> Result<()> {
    require!((1..=MAX_COUNT).contains(&channels), "x", "1 to {MAX_COUNT} channels", channels);
    check::divides_channels(groups, channels)
}

pub struct ConvCall<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    pub kind: Kind,
    pub layout: Layout,
    pub window: Window,
    pub kernel: [i64; 2],
    pub channels: i64,
    pub filters: i64,
    pub groups: i64,
    pub is_depthwise: bool,
    pub sides: [Dim; 2],
    pub output_shape: [Dim; 4],
    /// `None` leaves it to libtorch's switch.
    pub allows_tf32: Option<bool>,
}

impl<'a> ConvCall<'a> {
    /// Operators without the argument `groups` are depthwise.
    pub fn new(x: &'a Tensor, weight: &'a Tensor, window: Window, groups: Option<i64>) -> Result<Self> {
        let (kind, shape) = check::floating_shape("x", x, 4..=4, "[N, C, H, W] or [C, H, W]")?;
        check::has_kind("weight", weight, kind)?;
        let sizes = check::floating_shape("weight", weight, 4..=4, "[filters, C / groups, kh, kw]")?.1;
        let sizes = [sizes[0].get()?, sizes[1].get()?, sizes[2].get()?, sizes[3].get()?];
        let (channels, filters) = (shape[1].get()?, sizes[0]);
        // One channel with many filters is a stem, which the tensor cores serve better.
        let is_depthwise = groups.is_none_or(|groups| groups == channels && groups > 1);
        let groups = groups.unwrap_or(channels);
        check_groups(channels, groups)?;
        let each = channels / groups;
        require!(
            filters >= 1 && filters % groups == 0 && sizes[1] == each,
            "weight",
            "the shape [a multiple of {groups}, {each}, kh, kw] for {channels} input channels",
            format_args!("{sizes:?}")
        );
        let kernel = check_pair("weight's kernel", &sizes[2..], 1)?;
        let largest = filters.max((kernel[0] * kernel[1]).saturating_mul(each.max(filters / groups)));
        require!(largest <= MAX_COUNT, "weight", "at most {MAX_COUNT} filters, and values in each", largest);

        let [height, width] = window.outputs("x", &shape[2..], kernel)?;
        let layout = Layout::of_conv(x, channels, weight)?;
        let output_shape = [shape[0].clone(), filters.into(), height, width];
        Ok(Self {
            x,
            weight,
            kind,
            layout,
            window,
            kernel,
            channels,
            filters,
            groups,
            is_depthwise,
            sides: [shape[2].clone(), shape[3].clone()],
            output_shape,
            allows_tf32: None,
        })
    }

    pub fn check_bias(&self, bias: Option<&Tensor>) -> Result<()> {
        bias.map_or(Ok(()), |bias| {
            check::has_kind_and_shape("bias", bias, self.kind, &self.output_shape[1..2])
        })
    }

    pub fn output(&self, bias: Option<&Tensor>, has_batch: bool) -> Result<Tensor> {
        self.check_bias(bias)?;
        if has_batch {
            return self.layout.empty(self.x, &self.output_shape, self.kind);
        }
        let order: Vec<_> = self.layout.order(4)[1..].iter().map(|axis| axis - 1).collect();
        empty_in_order(self.x, &self.output_shape[1..], &order, self.kind)
    }

    /// It fixes symbolic sizes, and so is not for a shape rule.
    pub fn geometry(&self) -> Result<Geometry> {
        let axes = self.window.axes("x", &[self.sides[0].get()?, self.sides[1].get()?], self.kernel)?;
        let (groups, layout, batch) = (self.groups, self.layout, self.output_shape[0].get()?);
        Ok(Geometry {
            batch,
            groups,
            channels: self.channels / groups,
            filters: self.filters / groups,
            axes,
            layout,
        })
    }
}
