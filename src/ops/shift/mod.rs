//! Moves each channel of an image by its own distance, and the 1x1 convolution of such an image.

pub mod conv;

use tch::{Kind, Tensor};

use super::{Builtin, panicking};
use crate::Result;
use crate::dispatch::{Args, Backward, Dim, Operator, Saves, Value, same_shape, shape};
use crate::error::require;
use crate::kernels::conv::Shifts;
use crate::kernels::shift as kernels;
use crate::tensor::check::{self, widened};
use crate::tensor::layout::Layout;
use crate::tensor::window::{Window, pair};

/// Moves each channel of `x` `[N,C,H,W]`: `y[n,c,i,j] = x[n, c, i + shifts[c,0], j + shifts[c,1]]`, and 0 outside.
///
/// `shifts` is `[C,2]`, int32 or int64, with any values. Pixels within `keep_border` (rows, columns) of an edge
/// are not moved. Channels-last in gives channels-last out.
///
/// ```
/// use tch::Tensor;
/// let x = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).view([1, 1, 2, 2]);
/// let y = tch_ops::f_shift(&x, &Tensor::from_slice(&[0, 1]).view([1, 2]), None)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [2., 0., 4., 0.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_shift(x: &Tensor, shifts: &Tensor, keep_border: Option<[i64; 2]>) -> Result<Tensor> {
    Shift::<false>::call_one(&[x.into(), shifts.into(), keep_border.into()])
}
panicking!(shift = f_shift(x: &Tensor, shifts: &Tensor, keep_border: Option<[i64; 2]>) -> Tensor);

/// The arguments `shifts` and `keep_border`, checked.
struct Moves<'a> {
    shifts: &'a Tensor,
    border: [i64; 2],
}

impl<'a> Moves<'a> {
    fn of(args: &'a Args, channels: &Dim) -> Result<Self> {
        let shifts = args.tensor("shifts")?;
        let (kind, got) = (shifts.f_kind()?, shape(shifts)?);
        require!(
            matches!(kind, Kind::Int | Kind::Int64),
            "shifts",
            "the type Int or Int64",
            format_args!("{kind:?}")
        );
        require!(
            same_shape(&got, &[channels.clone(), 2.into()])?,
            "shifts",
            "the shape [{channels}, 2]",
            format_args!("{got:?}")
        );
        Ok(Self {
            shifts,
            border: if args.has("keep_border")? { pair(args, "keep_border", 0)? } else { [0; 2] },
        })
    }

    fn arguments(&self) -> [Value; 2] {
        [self.shifts.into(), self.border.into()]
    }

    fn distances(&self) -> Result<Tensor> {
        Ok(self.shifts.f_to_kind(Kind::Int64)?.f_contiguous()?)
    }

    /// `target` is dense in the layout of `x`, which is not empty.
    fn on_cuda(&self, x: &Tensor, target: &Tensor, is_adjoint: bool) -> Result<()> {
        Window::default().axes("x", &x.size()[2..], [1; 2])?;
        let shifts = Shifts { distances: &self.distances()?, border: self.border };
        kernels::shift(Layout::of(x)?, [x, target], shifts, [1; 2], is_adjoint)
    }

    /// By libtorch's gather, or for the adjoint its scatter. Pixels outside the image are one more, which is zero.
    fn on_cpu(&self, x: &Tensor, is_adjoint: bool) -> Result<Tensor> {
        let (batch, channels, height, width) = x.size4()?;
        let (distances, pixels) = (Vec::<i64>::try_from(self.distances()?.f_view(-1)?)?, height * width);
        let source = |distance: &[i64], pixel: i64| {
            let (y, x, [rows, columns]) = (pixel / width, pixel % width, self.border);
            if !(rows..height - rows).contains(&y) || !(columns..width - columns).contains(&x) {
                return pixel;
            }
            let (y, x) = (y.saturating_add(distance[0]), x.saturating_add(distance[1]));
            if (0..height).contains(&y) && (0..width).contains(&x) { y * width + x } else { pixels }
        };
        let sources: Vec<_> = distances
            .chunks(2)
            .flat_map(|distance| (0..pixels).map(move |pixel| source(distance, pixel)))
            .collect();
        let sources = Tensor::f_from_slice(&sources)?
            .f_view([channels, pixels])?
            .f_expand([batch, channels, pixels], false)?;
        let planes = widened(x)?.f_flatten(2, 3)?;
        let moved = if is_adjoint {
            let zeros =
                planes.f_new_zeros([batch, channels, pixels + 1], (planes.kind(), planes.device()))?;
            zeros.f_scatter_add(2, &sources, &planes)?.f_narrow(2, 0, pixels)?
        } else {
            planes.f_constant_pad_nd([0, 1])?.f_gather(2, &sources, false)?
        };
        Ok(moved.f_unflatten(2, [height, width])?)
    }
}

/// Each of the two is the other's backward pass.
pub struct Shift<const IS_ADJOINT: bool>;

impl<const IS_ADJOINT: bool> Shift<IS_ADJOINT> {
    fn checked(args: &Args) -> Result<(&Tensor, Moves<'_>)> {
        let x = args.tensor("x")?;
        let sizes = check::floating_shape("x", x, 4..=4, "[N, C, H, W]")?.1;
        require!(sizes[1].is_below((1 << 30) + 1)?, "x", "at most 2^30 channels", &sizes[1]);
        Ok((x, Moves::of(args, &sizes[1])?))
    }
}

impl<const IS_ADJOINT: bool> Operator for Shift<IS_ADJOINT> {
    const SCHEMA: &'static str = if IS_ADJOINT {
        "tch_ops::_shift_adjoint(Tensor x, Tensor shifts, int[2]? keep_border=None) -> Tensor"
    } else {
        "tch_ops::shift(Tensor x, Tensor shifts, int[2]? keep_border=None) -> Tensor"
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let x = Self::checked(args)?.0;
        Ok(vec![Layout::of(x)?.empty(x, &shape(x)?, x.f_kind()?)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (x, moves) = Self::checked(args)?;
        if x.numel() > 0 {
            outputs[0].f_copy_(&moves.on_cpu(x, IS_ADJOINT)?)?;
        }
        Ok(())
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (x, moves) = Self::checked(args)?;
        if x.numel() == 0 {
            return Ok(());
        }
        moves.on_cuda(x, &outputs[0], IS_ADJOINT)
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().argument("shifts"))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let [shifts, border] = Moves::of(pass.args(), &pass.shape("x")?[1])?.arguments();
        let other = if IS_ADJOINT { Shift::<false>::call_one } else { Shift::<true>::call_one };
        pass.set("x", other(&[pass.grad(0)?.into(), shifts, border])?)
    }
}
