//! im2col and col2im. Each is the other's backward pass.

use tch::{Kind, Tensor};

use super::{Builtin, panicking};
use crate::Result;
use crate::dispatch::{Args, Backward, Dim, Dims, Operator, Saves, empty, same_shape};
use crate::error::require;
use crate::kernels::im2col as kernels;
use crate::sys::abi::index::Axis;
use crate::tensor::window::{self, Window};
use crate::tensor::{check, out};

/// Every window of an image: `[(N,) C, H, W]` to `[(N,) C, kh, kw, Ho, Wo]`, with
///
/// `y[c,p,q,i,j] = x[c, i*stride + p*dilation - padding, j*stride + q*dilation - padding]`, and 0 outside.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0, 3.0]).view([1, 1, 3]);
/// let y = tch_ops::f_im2col(&x, [1, 2], Default::default())?;
/// assert_eq!(y.size(), [1, 1, 2, 1, 2]);
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [1., 2., 2., 3.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_im2col(x: &Tensor, kernel: [i64; 2], window: Window) -> Result<Tensor> {
    Im2col::call_one(&window.among([x.into(), kernel.into()], []))
}
panicking!(im2col = f_im2col(x: &Tensor, kernel: [i64; 2], window: Window) -> Tensor);

/// [`f_im2col`] into `out`, with no gradient.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0, 3.0]).view([1, 1, 3]);
/// let out = tch::Tensor::zeros([1, 1, 2, 1, 2], tch::kind::DOUBLE_CPU);
/// tch_ops::f_im2col_out(&x, [1, 2], Default::default(), &out)?;
/// assert_eq!(Vec::<f64>::try_from(out.view(-1))?, [1., 2., 2., 3.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_im2col_out(x: &Tensor, kernel: [i64; 2], window: Window, out: &Tensor) -> Result<()> {
    Im2colOut::call(&window.among([x.into(), kernel.into()], [out.into()])).map(drop)
}
panicking!(im2col_out = f_im2col_out(x: &Tensor, kernel: [i64; 2], window: Window, out: &Tensor) -> ());

/// The adjoint of [`f_im2col`]: puts the windows back, and sums where they overlap.
///
/// With a stride, several image sizes give the same windows; without `size` it takes the smallest.
///
/// ```
/// let col = tch::Tensor::from_slice(&[1.0, 2.0, 2.0, 3.0]).view([1, 1, 2, 1, 2]);
/// let x = tch_ops::f_col2im(&col, None, Default::default())?;
/// assert_eq!(Vec::<f64>::try_from(x.view(-1))?, [1., 4., 3.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_col2im(col: &Tensor, size: Option<[i64; 2]>, window: Window) -> Result<Tensor> {
    Col2im::call_one(&window.among([col.into(), size.into()], []))
}
panicking!(col2im = f_col2im(col: &Tensor, size: Option<[i64; 2]>, window: Window) -> Tensor);

/// [`f_col2im`] into `out`, with no gradient.
///
/// ```
/// let col = tch::Tensor::ones([1, 1, 2, 1, 2], tch::kind::DOUBLE_CPU);
/// let out = tch::Tensor::zeros([1, 1, 3], tch::kind::DOUBLE_CPU);
/// tch_ops::f_col2im_out(&col, None, Default::default(), &out)?;
/// assert_eq!(Vec::<f64>::try_from(out.view(-1))?, [1., 2., 1.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_col2im_out(col: &Tensor, size: Option<[i64; 2]>, window: Window, out: &Tensor) -> Result<()> {
    Col2imOut::call(&window.among([col.into(), size.into()], [out.into()])).map(drop)
}
panicking!(col2im_out = f_col2im_out(col: &Tensor, size: Option<[i64; 2]>, window: Window, out: &Tensor) -> ());

/// A checked call of either operator.
struct ColumnsCall<'a> {
    input: &'a Tensor,
    to_columns: bool,
    kind: Kind,
    kernel: [i64; 2],
    window: Window,
    output_shape: Dims,
}

impl<'a> ColumnsCall<'a> {
    fn of_im2col(args: &'a Args) -> Result<Self> {
        let input = args.tensor("x")?;
        let (kind, mut output_shape) = check::floating_shape("x", input, 3..=4, "[C, H, W] or [N, C, H, W]")?;
        let (kernel, window) = (window::pair(args, "kernel", 1)?, Window::of(args)?);
        let sides: Dims = output_shape.drain(output_shape.len() - 2..).collect();
        output_shape.extend(kernel.map(Dim::from).into_iter().chain(window.outputs("x", &sides, kernel)?));
        Ok(Self { input, to_columns: true, kind, kernel, window, output_shape })
    }

    fn of_col2im(args: &'a Args) -> Result<Self> {
        let (input, window) = (args.tensor("col")?, Window::of(args)?);
        let (kind, mut output_shape) =
            check::floating_shape("col", input, 5..=6, "[(N,) C, kh, kw, Ho, Wo]")?;
        let last: Dims = output_shape.drain(output_shape.len() - 4..).collect();
        let (kernel, outputs) =
            (window::check_pair("col's kernel", &[last[0].get()?, last[1].get()?], 1)?, &last[2..]);
        let smallest = |i: usize| {
            (&outputs[i] - 1) * window.stride[i] - 2 * window.padding[i]
                + window.dilation[i] * (kernel[i] - 1)
                + 1
        };
        let (name, sides) = if args.has("size")? {
            ("size", args.dims("size")?.to_vec())
        } else {
            ("col", vec![smallest(0), smallest(1)])
        };
        require!(sides.len() == 2, "size", "two values", format_args!("{sides:?}"));
        let windows = window.outputs(name, &sides, kernel)?;
        require!(
            same_shape(&windows, outputs)?,
            name,
            "an image of {outputs:?} windows",
            format_args!("{sides:?}, which has {windows:?}")
        );
        output_shape.extend(sides);
        Ok(Self { input, to_columns: false, kind, kernel, window, output_shape })
    }

    /// How many planes there are, and the window over each.
    fn geometry(&self, output: &Tensor) -> Result<(i64, [Axis; 2])> {
        let sizes = if self.to_columns { self.input.size() } else { output.size() };
        let (planes, sides) = sizes.split_at(sizes.len() - 2);
        Ok((
            planes.iter().product(),
            self.window.axes(if self.to_columns { "x" } else { "size" }, sides, self.kernel)?,
        ))
    }

    fn on_cuda(&self, output: &mut Tensor) -> Result<()> {
        let (planes @ 1.., axes) = self.geometry(output)? else { return Ok(()) };
        let (input, launch) =
            (self.input.f_contiguous()?, if self.to_columns { kernels::im2col } else { kernels::col2im });
        out::through_contiguous(output, |output| launch(&input, output, planes, axes))
    }

    fn on_cpu(&self, output: &mut Tensor) -> Result<()> {
        let (planes @ 1.., axes) = self.geometry(output)? else { return Ok(()) };
        Ok(output.f_copy_(
            &self.by_libtorch(planes, &axes.map(|axis| axis.size.into()))?.f_view(&output.size()[..])?,
        )?)
    }

    /// libtorch's own kernels. Its col2im would sum halves as halves.
    fn by_libtorch(&self, planes: i64, sides: &[i64]) -> Result<Tensor> {
        let (Window { stride, padding, dilation }, kernel) = (self.window, self.kernel);
        Ok(if self.to_columns {
            self.input.f_reshape([planes, sides[0], sides[1]])?.f_im2col(kernel, dilation, padding, stride)?
        } else {
            let columns = self
                .input
                .f_to_kind(check::accumulator(self.kind))?
                .f_reshape([planes * kernel[0] * kernel[1], -1])?;
            columns.f_col2im(sides, kernel, dilation, padding, stride)?.f_contiguous()?
        })
    }
}

/// An operator and its `.out` overload.
macro_rules! operators {
    ($name:ident, $out:ident, $function:literal, $arguments:literal, $call:path, $backward:path) => {
        pub struct $name;

        impl Operator for $name {
            const SCHEMA: &str = concat!("tch_ops::", $function, "(", $arguments, ") -> Tensor");

            fn outputs(args: &Args) -> Result<Vec<Tensor>> {
                let call = $call(args)?;
                Ok(vec![empty(call.input, &call.output_shape, call.kind)?])
            }

            fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
                $call(args)?.on_cpu(&mut outputs[0])
            }

            fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
                $call(args)?.on_cuda(&mut outputs[0])
            }

            fn saves(_: &Args) -> Result<Saves> {
                Ok(Saves::nothing())
            }

            fn backward(pass: &mut Backward) -> Result<()> {
                $backward(pass)
            }
        }

        pub struct $out;

        impl Operator for $out {
            const SCHEMA: &str =
                concat!("tch_ops::", $function, ".out(", $arguments, ", *, Tensor(a!) out) -> ()");

            fn outputs(args: &Args) -> Result<Vec<Tensor>> {
                let call = $call(args)?;
                out::check(args, call.kind, &call.output_shape)
            }

            fn cpu(args: &Args, _: &mut [Tensor]) -> Result<()> {
                $call(args)?.on_cpu(&mut out::target(args)?)
            }

            fn cuda(args: &Args, _: &mut [Tensor]) -> Result<()> {
                $call(args)?.on_cuda(&mut out::target(args)?)
            }
        }
    };
}

operators!(
    Im2col,
    Im2colOut,
    "im2col",
    "Tensor x, int[2] kernel, int[2] stride=1, int[2] padding=0, int[2] dilation=1",
    ColumnsCall::of_im2col,
    im2col_backward
);
operators!(
    Col2im,
    Col2imOut,
    "col2im",
    "Tensor col, SymInt[2]? size=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1",
    ColumnsCall::of_col2im,
    col2im_backward
);

fn im2col_backward(pass: &mut Backward) -> Result<()> {
    let image = pass.shape("x")?;
    let arguments =
        Window::of(pass.args())?.among([pass.grad(0)?.into(), image[image.len() - 2..].into()], []);
    pass.set("x", Col2im::call_one(&arguments)?)
}

fn col2im_backward(pass: &mut Backward) -> Result<()> {
    let columns = pass.shape("col")?;
    let kernel = [columns[columns.len() - 4].get()?, columns[columns.len() - 3].get()?];
    let gradient = f_im2col(pass.grad(0)?, kernel, Window::of(pass.args())?)?;
    pass.set("col", gradient)
}
