//! The shift convolution: the `conv_*.cu` of `csrc/kernels/shift` where they apply and pay, and otherwise a 1x1
//! convolution of the moved image, or a GEMM that gathers single elements.

use std::ffi::c_void;
use std::fmt;

use tch::Tensor;

use crate::Result;
use crate::dispatch::Dim;
use crate::kernels::choice::{Configs, Problem, choose};
use crate::kernels::conv::{Conv, Geometry, Pass, Shifts};
use crate::kernels::copy::arranged;
use crate::kernels::gemm::{Index, NARROWEST_PADDED, Output, SHORTEST_RUN, SplitK};
use crate::kernels::sizes::{Alignment, TUNED_SMS, ceil_div, round_up, small};
use crate::kernels::target::{Target, address};
use crate::kernels::{Fusion, Machine};
use crate::sys::abi::gemm::GATHER_TILE;
use crate::sys::abi::index::Axis;
use crate::sys::abi::shift::{
    Divisor, Epilogue, MAX_CHANNELS, NarrowParams, NchwParams, NhwcParams, PATCH_SIDE, TILE_CHANNELS,
    TILE_FILTERS,
};
use crate::tensor::layout::Layout;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ShiftConvProblem {
    machine: Machine,
    geometry: Geometry,
    /// Forward or wgrad. Dgrad is a plain convolution's, shifted back.
    pass: Pass,
    has_border: bool,
    /// Of all three tensors.
    alignment: Alignment,
}

impl fmt::Display for ShiftConvProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shift-conv {}: {}, {}", self.pass, self.machine, self.geometry)
    }
}

/// The parameters have no addresses.
enum ShiftConvConfig {
    Nchw(NchwParams),
    Nhwc(NhwcParams),
    Narrow(NarrowParams),
    /// Moves the image first, and keeps only the pixels that the stride meets.
    Moved,
    Gather,
}

impl fmt::Display for ShiftConvConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nchw(params) => write!(f, "shift-conv mma filters={}", 8 * params.n_tiles),
            Self::Nhwc(_) => f.write_str("shift-conv wgmma"),
            Self::Narrow(_) => f.write_str("shift-conv narrow"),
            Self::Moved => f.write_str("shift-conv moved"),
            Self::Gather => f.write_str("shift-conv gather"),
        }
    }
}

impl Problem for ShiftConvProblem {
    type Config = ShiftConvConfig;

    fn configs(&self, list: &mut Configs<ShiftConvConfig>) {
        let (Geometry { filters, axes, layout, .. }, vector) = (self.geometry, self.machine.vector());
        let [batch, channels, height, width] = self.geometry.input_sizes();
        let widest = channels.max(filters);
        let is_strided = axes.iter().any(|axis| axis.stride > 1);
        let needs = [
            (!(self.has_border && is_strided), "zero fill or stride 1"),
            // So a layer that narrows an image needs little more memory than its result.
            (self.pass == Pass::Wgrad || channels <= 2 * filters, "no more channels than twice the filters"),
        ];
        let can_move = list.can_run("shift-conv moved", needs);
        let is_nchw = layout == Layout::Contiguous;
        // Otherwise the GEMM gathers single elements either way. A wide layer in NCHW gets them from a transposed copy.
        let is_wide = channels.min(filters) >= 64 && channels % vector == 0 && filters % vector == 0;
        let gains_vectors = can_move && (!is_nchw || is_strided || height * width % vector == 0 || is_wide);
        // In NHWC each tile of filters picks its elements again, and a patch may lie mostly beyond the image.
        let patched = round_up(height, PATCH_SIDE) * round_up(width, PATCH_SIDE);
        let is_wasteful =
            if is_nchw { filters > 64 } else { filters > TILE_FILTERS || height * width < patched / 10 * 7 };
        let is_moved_best = gains_vectors && self.machine.has_wgmma && is_wasteful;
        if is_moved_best {
            list.offer([ShiftConvConfig::Moved], "the GEMM's full tiles repay a pass over the image");
        }
        let needs = [
            (self.machine.has_tensor_cores(), "halves or TF32"),
            (!self.has_border && !is_strided, "zero fill and stride 1"),
            (
                channels % vector == 0 && self.alignment == Alignment::FULL,
                "aligned tensors, and channels of whole 16 bytes",
            ),
            (widest <= MAX_CHANNELS, "at most 2,048 channels and filters"),
            (height * width < (1 << 29) / widest && batch * height * width < 1 << 27, "fewer pixels"),
        ];
        if list.admits("shift-conv mma, wgmma", needs) {
            if layout == Layout::ChannelsLast {
                let needs = [
                    (
                        self.machine.has_wgmma && (vector == 8 || self.pass == Pass::Forward),
                        "Hopper, and for wgrad halves",
                    ),
                    (filters % vector == 0, "filters of whole 16 bytes"),
                ];
                if list.admits("shift-conv wgmma", needs) {
                    list.offer([self.nhwc()], "TMA brings patches with their halo, from which lanes pick");
                }
            } else if list.admits(
                "shift-conv mma",
                [(
                    height * width % vector == 0 && width >= vector,
                    "planes of whole 16 bytes, and rows of at least that",
                )],
            ) {
                let n_tiles = if filters <= 32 { [2, 8] } else { [8, 2] };
                list.offer(
                    n_tiles.map(|n_tiles| self.nchw(n_tiles)),
                    "it makes each shifted vector from two aligned ones",
                );
            }
        }
        if gains_vectors && !is_moved_best {
            list.offer([ShiftConvConfig::Moved], "the GEMM then loads vectors");
        }
        // `gemm padded` copies odd planes once more, which a layer that narrows the image does not repay.
        let is_padded = can_move
            && !gains_vectors
            && self.machine.has_wgmma_for(channels)
            && height * width >= SHORTEST_RUN
            && channels.min(filters) >= NARROWEST_PADDED
            && channels <= 2 * filters;
        if is_padded {
            list.offer([ShiftConvConfig::Moved], "wgmma repays a pass over the image and a padded copy");
        }
        list.offer([ShiftConvConfig::Gather], "it takes any geometry");
        let needs = [
            (self.pass == Pass::Forward && !self.has_border, "the forward pass, and zero fill"),
            (self.machine.has_tensor_cores(), "halves or TF32"),
            (widest <= MAX_CHANNELS, "at most 2,048 channels and filters"),
            (batch * channels * height * width < 1 << 31, "fewer pixels"),
        ];
        let narrow = list.can_run("shift-conv narrow", needs).then(|| self.narrow());
        let tiles = ceil_div(self.pixels(), GATHER_TILE) * ceil_div(filters, GATHER_TILE);
        list.challenge(
            narrow,
            |best| match best {
                ShiftConvConfig::Gather => tiles < TUNED_SMS || filters <= GATHER_TILE / 2,
                _ => is_padded && tiles < TUNED_SMS,
            },
            [
                "a GEMM's tiles would be half empty, or too few to fill the card",
                "it is made for small or narrow results that would be gathered or padded",
            ],
        );
    }
}

impl ShiftConvProblem {
    /// Wgrad fills the card once, with at least 256 pixels in each split. `resident` tiles fit an SM.
    fn splits(&self, tile: [i64; 2], resident: i64) -> i64 {
        let [batch, channels, height, width] = self.geometry.input_sizes();
        let tiles = ceil_div(channels, tile[0]) * ceil_div(self.geometry.filters, tile[1]);
        if self.pass == Pass::Wgrad {
            (TUNED_SMS * resident / tiles).min(batch * height * width / 256).max(1)
        } else {
            0
        }
    }

    /// Of the result, in one filter of the whole batch.
    fn pixels(&self) -> i64 {
        let [batch, _, rows, columns] = self.geometry.output_sizes();
        batch * rows * columns
    }

    fn narrow(&self) -> ShiftConvConfig {
        let Geometry { channels, filters, axes: [down, across], layout, .. } = self.geometry;
        let ([channels, filters], columns) = (small([channels, filters]), i64::from(across.outputs));
        ShiftConvConfig::Narrow(NarrowParams {
            plane: Divisor::new(i64::from(down.outputs) * columns),
            columns: Divisor::new(columns),
            pixels: self.pixels() as u32,
            height: down.size,
            width: across.size,
            stride_y: down.stride,
            stride_x: across.stride,
            channels,
            filters,
            is_nhwc: (layout == Layout::ChannelsLast).into(),
            weight_has_vectors: (channels % 4 == 0 && self.alignment == Alignment::FULL).into(),
            ..Default::default()
        })
    }

    fn nchw(&self, n_tiles: i64) -> ShiftConvConfig {
        let ([batch, channels, height, width], filters) =
            (self.geometry.input_sizes(), self.geometry.filters);
        let (plane, filter_tiles) = (height * width / self.machine.vector(), ceil_div(filters, 8 * n_tiles));
        let splits = self.splits([32, 8 * n_tiles], if n_tiles == 2 { 12 } else { 8 });
        let sharers = if filter_tiles > 2 { 4 } else { filter_tiles };
        let [vectors, channels, filters, n_tiles, sharers, splits] =
            small([batch * plane, channels, filters, n_tiles, sharers, splits]);
        ShiftConvConfig::Nchw(NchwParams {
            plane_vectors: Divisor::new(plane),
            width: Divisor::new(width),
            height: height as i32,
            wraps: (width % self.machine.vector() != 0).into(),
            vectors,
            channels,
            filters,
            n_tiles,
            sharers,
            splits,
            ..Default::default()
        })
    }

    fn nhwc(&self) -> ShiftConvConfig {
        let ([batch, channels, height, width], filters) =
            (self.geometry.input_sizes(), self.geometry.filters);
        let counts @ [across, down, filter_tiles, channel_tiles] = [
            ceil_div(width, PATCH_SIDE),
            ceil_div(height, PATCH_SIDE),
            ceil_div(filters, TILE_FILTERS),
            ceil_div(channels, TILE_CHANNELS),
        ];
        let (patches, splits) = (batch * across * down, self.splits([TILE_CHANNELS, TILE_FILTERS], 1));
        let tiles = filter_tiles * if splits > 0 { channel_tiles * splits } else { ceil_div(patches, 2) };
        let [batch, height, width, channels, filters, splits, patches, tiles] =
            small([batch, height, width, channels, filters, splits, patches, tiles]);
        let [across, down, filter_tiles, channel_tiles] = counts.map(Divisor::new);
        ShiftConvConfig::Nhwc(NhwcParams {
            batch,
            height,
            width,
            channels,
            filters,
            splits,
            across,
            down,
            filter_tiles,
            channel_tiles,
            patches,
            tiles,
            ..Default::default()
        })
    }
}

impl ShiftConvConfig {
    /// # Safety
    /// The three are dense with the problem's sizes. In wgrad, the last is the partial sums of every split.
    unsafe fn launch(
        &self,
        [x, y, weight]: [*mut c_void; 3],
        bias: Option<&Tensor>,
        shifts: Shifts,
        target: &Target,
    ) -> Result<()> {
        let (bias, distances) = (address(bias).cast_const(), shifts.distances.data_ptr().cast());
        let epilogue = Epilogue { bias, bias_n: 1, ..Default::default() };
        // SAFETY: the caller vouches for the tensors, and the config for the rest.
        unsafe {
            match *self {
                Self::Nchw(params) => NchwParams { x, y, weight, bias, distances, ..params }.launch(target),
                Self::Nhwc(params) => {
                    NhwcParams { x, y, weight, epilogue, distances, ..params }.launch(target)
                }
                Self::Narrow(params) => {
                    NarrowParams { x, y, weight, bias, distances, ..params }.launch(target)
                }
                Self::Moved | Self::Gather => unreachable!("the GEMM has its own launcher"),
            }
        }
    }
}

fn problem(
    conv: &Conv,
    geometry: Geometry,
    pass: Pass,
    shifts: Shifts,
    tensors: [&Tensor; 3],
) -> ShiftConvProblem {
    let (has_border, alignment) = (shifts.border != [0; 2], Alignment::of(tensors.map(Tensor::data_ptr)));
    ShiftConvProblem { machine: conv.machine, geometry, pass, has_border, alignment }
}

/// The plain 1x1 convolution of the pixels that the stride meets, and room for those.
fn pointwise(geometry: Geometry, like: &Tensor) -> Result<(Conv<'static>, Tensor)> {
    let geometry = Geometry { axes: geometry.axes.map(|axis| Axis::untouched(axis.outputs)), ..geometry };
    let image = geometry.layout.empty(like, &geometry.input_sizes().map(Dim::from), like.f_kind()?)?;
    Ok((Conv::new(geometry, like, None)?, image))
}

fn stride_of(geometry: Geometry) -> [i64; 2] {
    geometry.axes.map(|axis| axis.stride.into())
}

fn moved(geometry: Geometry, shifts: Shifts, x: &Tensor) -> Result<(Conv<'static>, Tensor)> {
    let (conv, image) = pointwise(geometry, x)?;
    super::shift(geometry.layout, [x, &image], shifts, stride_of(geometry), false).map(|()| (conv, image))
}

/// With zero fill. `gradient` is dense in the geometry's layout.
pub fn dgrad(geometry: Geometry, shifts: Shifts, [grad, weight, gradient]: [&Tensor; 3]) -> Result<()> {
    let (conv, image) = pointwise(geometry, grad)?;
    conv.backward([grad, &image, weight], [Some(&image), None])?;
    super::shift(geometry.layout, [&image, gradient], shifts, stride_of(geometry), true)
}

/// The weight is `[filters, channels, 1, 1]`, and `y` is dense in the geometry's layout.
pub fn forward(
    geometry: Geometry,
    shifts: Shifts,
    [x, weight, y]: [&Tensor; 3],
    bias: Option<&Tensor>,
) -> Result<()> {
    let (conv, x, weight) =
        (Conv::new(geometry, x, Some(shifts))?, arranged(geometry.layout, x)?, weight.f_contiguous()?);
    let config = choose(&problem(&conv, geometry, Pass::Forward, shifts, [&x, y, &weight]))?;
    let convolve = |conv: Conv, x: &Tensor| conv.forward(x, &weight, Fusion::of_bias(bias), y).map(drop);
    match *config {
        ShiftConvConfig::Moved => {
            return moved(geometry, shifts, &x).and_then(|(conv, x)| convolve(conv, &x));
        }
        ShiftConvConfig::Gather => return convolve(conv, &x),
        _ => {}
    }
    let bias = bias.map(Tensor::f_contiguous).transpose()?;
    // SAFETY: all are dense, with the geometry's sizes.
    unsafe { config.launch([&x, y, &weight].map(Tensor::data_ptr), bias.as_ref(), shifts, &conv.target) }
}

/// `gradient` is contiguous `[filters, channels, 1, 1]`.
pub fn wgrad(geometry: Geometry, shifts: Shifts, [x, grad, gradient]: [&Tensor; 3]) -> Result<()> {
    let (conv, x, grad) = (
        Conv::new(geometry, x, Some(shifts))?,
        arranged(geometry.layout, x)?,
        arranged(geometry.layout, grad)?,
    );
    let config = choose(&problem(&conv, geometry, Pass::Wgrad, shifts, [&x, &grad, gradient]))?;
    let (filters, channels) =
        (Index::plain(geometry.filters, geometry.channels), Index::plain(geometry.channels, 1));
    let (m, n, splits) = match *config {
        ShiftConvConfig::Nchw(params) => (filters, channels, params.splits),
        ShiftConvConfig::Nhwc(params) => (channels, filters, params.splits),
        ShiftConvConfig::Moved => {
            return moved(geometry, shifts, &x).and_then(|(conv, x)| conv.wgrad(&x, &grad, gradient));
        }
        ShiftConvConfig::Gather => return conv.wgrad(&x, &grad, gradient),
        ShiftConvConfig::Narrow(_) => unreachable!("it has only a forward pass"),
    };
    let split_k = SplitK::new(splits.into(), [1; 2], Output { m, n, batch: [0; 2] }, conv.machine.kind);
    // SAFETY: all are dense, with the geometry's sizes, and the partial sums are allocated for this config.
    unsafe {
        split_k.run(&x, gradient.data_ptr(), Default::default(), &conv.target, |partials| {
            config.launch([x.data_ptr(), grad.data_ptr(), partials], None, shifts, &conv.target)
        })
    }
}
