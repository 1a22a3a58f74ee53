//! The check and shape rule of the convolutions of any rank.

use tch::{Kind, Tensor};

use crate::Result;
use crate::dispatch::{Args, Dim, Dims, sizes};
use crate::error::require;
use crate::kernels::conv::Geometry;
use crate::kernels::depthwise::Shape;
use crate::ops::conv::check::{MAX_COUNT, check_groups};
use crate::sys::abi::index::Axis;
use crate::tensor::check;
use crate::tensor::layout::Layout;
use crate::tensor::window::{MAX_EXTENT, Window};

/// How the window slides along one spatial axis.
#[derive(Clone, Copy)]
pub struct Slide {
    pub kernel: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
    pub output_padding: i64,
}

impl Slide {
    /// Along an axis that the window leaves as it is.
    pub const NONE: Self = Self { kernel: 1, stride: 1, padding: 0, dilation: 1, output_padding: 0 };

    /// One for each side of the `kernel`. The lists are the stride, the padding, the dilation and the output padding.
    pub fn along(kernel: &[i64], lists: [&[i64]; 4]) -> Result<Vec<Self>> {
        let rank = kernel.len();
        let fits = |values: &[i64], least| values.iter().all(|value| (least..=MAX_EXTENT).contains(value));
        let is_kernel = (1..=3).contains(&rank) && fits(kernel, 1);
        require!(is_kernel, "kernel", "1 to 3 sides from 1 to {MAX_EXTENT}", format_args!("{kernel:?}"));
        for ((name, least), values) in
            [("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0)].into_iter().zip(lists)
        {
            require!(
                [1, rank].contains(&values.len()) && fits(values, least),
                name,
                "values from {least} to {MAX_EXTENT}, one for all or one for each of the {rank} spatial axes",
                format_args!("{values:?}")
            );
        }
        let slide = |(axis, &kernel): (usize, &i64)| {
            let [stride, padding, dilation, output_padding] = lists.map(|values| values[axis % values.len()]);
            require!(
                output_padding < stride.max(dilation),
                "output_padding",
                "less than the stride {stride} or the dilation {dilation}",
                output_padding
            );
            Ok(Self { kernel, stride, padding, dilation, output_padding })
        };
        kernel.iter().enumerate().map(slide).collect()
    }

    fn reach(&self) -> i64 {
        self.dilation * (self.kernel - 1) + 1
    }

    /// Below 1 if the window does not fit.
    fn output(&self, side: &Dim, is_transposed: bool) -> Dim {
        match is_transposed {
            false => (side + 2 * self.padding - self.reach()) / self.stride + 1,
            true => (side - 1) * self.stride - 2 * self.padding + self.reach() + self.output_padding,
        }
    }
}

impl From<[Slide; 2]> for Window {
    fn from(axes: [Slide; 2]) -> Self {
        Self {
            stride: axes.map(|axis| axis.stride),
            padding: axes.map(|axis| axis.padding),
            dilation: axes.map(|axis| axis.dilation),
        }
    }
}

pub struct ConvNdCall<'a> {
    /// With a batch axis, as is `output_shape`.
    pub x: Tensor,
    pub weight: &'a Tensor,
    pub has_batch: bool,
    pub is_transposed: bool,
    pub kind: Kind,
    pub layout: Layout,
    pub slides: Vec<Slide>,
    pub channels: i64,
    pub filters: i64,
    pub groups: i64,
    pub output_shape: Dims,
}

impl<'a> ConvNdCall<'a> {
    /// Checks `x`, `weight` and the geometry.
    pub fn of(args: &'a Args, is_transposed: bool) -> Result<Self> {
        Self::with_input(args, args.tensor("x")?, is_transposed)
    }

    /// libtorch's operators have the same arguments, but for the input's name.
    pub fn with_input(args: &'a Args, x: &Tensor, is_transposed: bool) -> Result<Self> {
        let (weight, groups) = (args.tensor("weight")?, args.int("groups")?);
        let kind = check::floating("x", x)?;
        check::has_kind("weight", weight, kind)?;
        let form = if is_transposed { "[C, filters / groups, …]" } else { "[filters, C / groups, …]" };
        let sizes = check::floating_shape("weight", weight, 3..=5, &format!("{form}, with 1 to 3 sides"))?.1;
        let sizes = sizes.iter().map(Dim::get).collect::<Result<Vec<_>>>()?;
        require!(!sizes.contains(&0), "weight", "no empty axis", format_args!("the shape {sizes:?}"));
        let rank = sizes.len() - 2;
        let expected = ["[(N,) C, L]", "[(N,) C, H, W]", "[(N,) C, D, H, W]"][rank - 1];
        let mut shape = check::floating_shape("x", x, rank + 1..=rank + 2, expected)?.1;
        let has_batch = shape.len() == sizes.len();
        if !has_batch {
            shape.insert(0, 1.into());
        }

        let channels = shape[1].get()?;
        check_groups(channels, groups)?;
        let (filters, fits) = match is_transposed {
            false => (sizes[0], sizes[0] % groups == 0 && sizes[1] == channels / groups),
            true => (sizes[1].saturating_mul(groups), sizes[0] == channels),
        };
        require!(
            fits && filters <= MAX_COUNT,
            "weight",
            "the shape {form} for {channels} channels in {groups} groups",
            format_args!("{sizes:?}")
        );

        let output_padding = if is_transposed { args.ints("output_padding")? } else { vec![0] };
        let lists = [args.ints("stride")?, args.ints("padding")?, args.ints("dilation")?, output_padding];
        let slides = Slide::along(&sizes[2..], lists.each_ref().map(|list| &list[..]))?;
        let mut output_shape = Dims::from_iter([shape[0].clone(), filters.into()]);
        for (side, slide) in shape[2..].iter().zip(&slides) {
            let (output, reach, padding) = (slide.output(side, is_transposed), slide.reach(), slide.padding);
            require!(
                !side.is_below(1)? && !output.is_below(1)?,
                "x",
                "sides that leave an output of a window of {reach} and a padding of {padding}",
                format_args!("{:?}", &shape[2..])
            );
            output_shape.push(output);
        }

        let x = if has_batch { x.shallow_clone() } else { x.f_unsqueeze(0)? };
        let layout = Layout::of_conv(&x, channels, weight)?;
        Ok(Self {
            x,
            weight,
            has_batch,
            is_transposed,
            kind,
            layout,
            slides,
            channels,
            filters,
            groups,
            output_shape,
        })
    }

    pub fn is_depthwise(&self) -> bool {
        self.groups == self.channels && self.groups > 1
    }

    /// The stride, the padding, the output padding and the dilation.
    pub fn lists(&self) -> [Vec<i64>; 4] {
        let values = |slide: &Slide| [slide.stride, slide.padding, slide.output_padding, slide.dilation];
        [0, 1, 2, 3].map(|list| self.slides.iter().map(|slide| values(slide)[list]).collect())
    }

    /// For the kernels; if transposed, that of the convolution whose dgrad it is. It fixes symbolic sizes, and so is not for a shape rule.
    pub fn shape(&self) -> Result<Shape> {
        let (mut axes, [from, to]) =
            ([Axis::untouched(1); 3], [self.channels, self.filters].map(|all| all / self.groups));
        let taps = self.slides.iter().fold(from.max(to), |taps, slide| taps.saturating_mul(slide.kernel));
        require!(taps <= MAX_COUNT, "weight", "at most {MAX_COUNT} values for each channel and filter", taps);
        let sides = sizes(&self.x)?;
        for (i, slide) in self.slides.iter().enumerate() {
            let (from, to) = (sides[2 + i].get()?, self.output_shape[2 + i].get()?);
            let (size, outputs) = if self.is_transposed { (to, from) } else { (from, to) };
            let padded = size.saturating_add(2 * slide.padding);
            require!(padded <= MAX_EXTENT, "x", "padded sides of at most {MAX_EXTENT}", padded);
            let [size, kernel, stride, padding, dilation, outputs] =
                [size, slide.kernel, slide.stride, slide.padding, slide.dilation, outputs].map(|n| n as i32);
            axes[3 - self.slides.len() + i] = Axis { size, kernel, stride, padding, dilation, outputs };
        }
        let ([depth, axes @ ..], batch) = (axes, sides[0].get()?);
        let (channels, filters) = if self.is_transposed { (to, from) } else { (from, to) };
        Ok(Shape {
            geometry: Geometry { batch, groups: self.groups, channels, filters, axes, layout: self.layout },
            depth,
        })
    }

    pub fn bias<'b>(&self, args: &'b Args) -> Result<Option<&'b Tensor>> {
        self.per_filter(args, "bias")
    }

    pub fn per_filter<'b>(&self, args: &'b Args, name: &str) -> Result<Option<&'b Tensor>> {
        self.checked(args, name, &self.output_shape[1..2])
    }

    /// As it came, so with a batch axis only if `x` had one.
    pub fn residual<'b>(&self, args: &'b Args) -> Result<Option<&'b Tensor>> {
        self.checked(args, "residual", &self.output_shape[usize::from(!self.has_batch)..])
    }

    fn checked<'b>(&self, args: &'b Args, name: &str, shape: &[Dim]) -> Result<Option<&'b Tensor>> {
        let tensor = args.optional_tensor(name)?;
        tensor.map(|tensor| check::has_kind_and_shape(name, tensor, self.kind, shape)).transpose()?;
        Ok(tensor)
    }

    /// A result with a batch axis, in the type, layout and rank that the caller gets.
    pub fn delivered(&self, y: &Tensor) -> Result<Tensor> {
        let y = self.layout.dense(&y.f_to_kind(self.kind)?)?;
        Ok(if self.has_batch { y } else { y.f_squeeze_dim(0)? })
    }
}
