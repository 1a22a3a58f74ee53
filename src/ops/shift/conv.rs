//! The shift convolution: a GEMM that shifts its operand while it loads it.

use tch::Tensor;

use super::{Moves, Shift};
use crate::Result;
use crate::dispatch::{Args, Backward, Operator, Saves, Value, empty, shape};
use crate::error::require;
use crate::kernels::Fusion;
use crate::kernels::conv::{Geometry, Shifts};
use crate::kernels::shift::conv as kernels;
use crate::ops::conv::check::ConvCall;
use crate::ops::conv::{self, bias_gradient};
use crate::ops::{Builtin, panicking};
use crate::tensor::check;
use crate::tensor::window::{Window, pair};

/// The settings of [`f_shift_conv2d`]. Pairs are (height, width).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ShiftOptions {
    /// The step between outputs: 1 by default.
    pub stride: [i64; 2],
    /// Pixels within this margin of an edge are not moved. By default all are, and zeros move in.
    pub keep_border: Option<[i64; 2]>,
}

impl Default for ShiftOptions {
    fn default() -> Self {
        Self { stride: [1; 2], keep_border: None }
    }
}

/// A 1x1 convolution of [`f_shift`](crate::f_shift)`(x, shifts)`:
///
/// `y[n,o,i,j] = bias[o] + Σ weight[o,c] * shift(x)[n, c, i*stride, j*stride]`
///
/// On a GPU the shifted pixels are not kept for the backward pass, though either pass may store them while it runs.
/// Channels-last in gives channels-last out. f32 is rounded to TF32 only if
/// [`Tf32::convolution`](crate::cuda::Tf32::convolution) allows it.
///
/// ```
/// use tch::Tensor;
/// let x = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).view([1, 2, 1, 2]);
/// let (weight, shifts) = (Tensor::from_slice(&[1.0, 10.0]), Tensor::from_slice(&[0, 1, 0, -1]));
/// let y = tch_ops::f_shift_conv2d(&x, &weight.view([1, 2]), None, &shifts.view([2, 2]), Default::default())?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [2., 30.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_shift_conv2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    shifts: &Tensor,
    options: ShiftOptions,
) -> Result<Tensor> {
    ShiftConv::call_one(&[
        x.into(),
        weight.into(),
        bias.into(),
        shifts.into(),
        options.stride.into(),
        options.keep_border.into(),
    ])
}
panicking!(shift_conv2d = f_shift_conv2d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, shifts: &Tensor, options: ShiftOptions) -> Tensor);

fn as_filters(weight: &Tensor) -> Result<Tensor> {
    Ok(weight.f_unsqueeze(2)?.f_unsqueeze(3)?)
}

/// The checked arguments that both operators have.
struct ShiftConvCall<'a> {
    x: &'a Tensor,
    filters: Tensor,
    window: Window,
    moves: Moves<'a>,
}

impl<'a> ShiftConvCall<'a> {
    fn of(args: &'a Args) -> Result<Self> {
        let (x, weight) = (args.tensor("x")?, args.tensor("weight")?);
        let (kind, sizes) = check::floating_shape("x", x, 4..=4, "[N, C, H, W]")?;
        check::has_kind("weight", weight, kind)?;
        let (channels, got) = (&sizes[1], shape(weight)?);
        let fits = got.len() == 2 && !got[0].is_below(1)? && got[1].equals(channels)?;
        require!(fits, "weight", "the shape [filters, {channels}]", format_args!("{got:?}"));
        let window = Window { stride: pair(args, "stride", 1)?, ..Window::default() };
        Ok(Self { x, filters: as_filters(weight)?, window, moves: Moves::of(args, channels)? })
    }

    fn checked(&self) -> Result<ConvCall<'_>> {
        ConvCall::new(self.x, &self.filters, self.window, Some(1))
    }

    fn on_cpu(&self, compute: impl FnOnce(&ConvCall) -> Result<()>) -> Result<()> {
        let checked = self.checked()?;
        checked.geometry()?;
        compute(&ConvCall { x: &self.moves.on_cpu(self.x, false)?, ..checked })
    }

    fn on_cuda(&self, compute: impl FnOnce(Geometry, Shifts) -> Result<()>) -> Result<()> {
        compute(
            self.checked()?.geometry()?,
            Shifts { distances: &self.moves.distances()?, border: self.moves.border },
        )
    }

    /// `before`, the shifts, the stride and the border.
    fn arguments<const N: usize>(&self, before: [Value; N]) -> Vec<Value> {
        let [shifts, border] = self.moves.arguments();
        before.into_iter().chain([shifts, self.window.stride.into(), border]).collect()
    }

    fn x_gradient(&self, grad: &Tensor, weight: &Tensor) -> Result<Tensor> {
        // The composite would write the zeros between the strides, and read them again.
        if self.window.stride != [1; 2] && self.moves.border == [0; 2] {
            return InputGradient::call_one(&self.arguments([
                grad.into(),
                self.x.f_detach()?.into(),
                weight.into(),
            ]));
        }
        let moved = conv::one_gradient([grad, self.x, &as_filters(weight)?], self.window, Some(1), 0)?;
        let [shifts, border] = self.moves.arguments();
        Shift::<true>::call_one(&[moved.into(), shifts, border])
    }
}

pub struct ShiftConv;

impl Operator for ShiftConv {
    const SCHEMA: &str = "tch_ops::shift_conv2d(Tensor x, Tensor weight, Tensor? bias, Tensor shifts, int[2] stride=1, \
                          int[2]? keep_border=None) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        Ok(vec![ShiftConvCall::of(args)?.checked()?.output(args.optional_tensor("bias")?, true)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        ShiftConvCall::of(args)?.on_cpu(|checked| {
            conv::cpu::forward(checked, Fusion::of_bias(args.optional_tensor("bias")?), &mut outputs[0])
        })
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (call, bias) = (ShiftConvCall::of(args)?, args.optional_tensor("bias")?);
        if outputs[0].numel() == 0 {
            return Ok(());
        }
        call.on_cuda(|geometry, shifts| {
            kernels::forward(geometry, shifts, [call.x, &call.filters, &outputs[0]], bias)
        })
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().argument("x").argument("weight").argument("shifts"))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (call, grad, weight) =
            (ShiftConvCall::of(pass.args())?, pass.grad(0)?, pass.args().tensor("weight")?);
        let by_weight = || {
            WeightGradient::call_one(&call.arguments([grad.into(), call.x.into(), weight.f_detach()?.into()]))
        };
        let results = [
            ("x", pass.needs("x")?.then(|| call.x_gradient(grad, weight))),
            ("weight", pass.needs("weight")?.then(by_weight)),
            ("bias", pass.needs("bias")?.then(|| bias_gradient(grad))),
        ];
        conv::set_some(pass, results)
    }
}

/// With zero fill. x gives only its shape and its layout.
pub struct InputGradient;

impl InputGradient {
    fn run(
        args: &Args,
        outputs: &mut [Tensor],
        compute: impl FnOnce(&ShiftConvCall, &Tensor, &mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let grad = args.tensor("grad")?;
        if grad.numel() == 0 { Ok(()) } else { compute(&ShiftConvCall::of(args)?, grad, &mut outputs[0]) }
    }
}

impl Operator for InputGradient {
    const SCHEMA: &str = "tch_ops::_shift_conv_input_gradient(Tensor grad, Tensor x, Tensor weight, Tensor shifts, \
                          int[2] stride, int[2]? keep_border) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = ShiftConvCall::of(args)?;
        let (checked, border) = (call.checked()?, call.moves.border);
        require!(border == [0; 2], "keep_border", "none", format_args!("{border:?}"));
        check::has_kind_and_shape("grad", args.tensor("grad")?, checked.kind, &checked.output_shape)?;
        Ok(vec![checked.layout.empty(call.x, &shape(call.x)?, checked.kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, |call, grad, gradient| {
            conv::cpu::backward(&call.checked()?, grad, [Some(gradient.shallow_clone()), None, None])?;
            Ok(gradient.f_copy_(&call.moves.on_cpu(gradient, true)?)?)
        })
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, |call, grad, gradient| {
            call.on_cuda(|geometry, shifts| kernels::dgrad(geometry, shifts, [grad, &call.filters, gradient]))
        })
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (call, by_x, args) = (ShiftConvCall::of(pass.args())?, pass.grad(0)?, pass.args());
        let (grad, weight) = (args.tensor("grad")?, args.tensor("weight")?);
        let by_grad = || ShiftConv::call_one(&call.arguments([by_x.into(), weight.into(), Value::None]));
        let by_weight = || {
            WeightGradient::call_one(&call.arguments([grad.into(), by_x.into(), weight.f_detach()?.into()]))
        };
        let results =
            [("grad", pass.needs("grad")?.then(by_grad)), ("weight", pass.needs("weight")?.then(by_weight))];
        conv::set_some(pass, results)
    }
}

/// The weight gives only its shape.
pub struct WeightGradient;

impl WeightGradient {
    fn run(
        args: &Args,
        outputs: &mut [Tensor],
        compute: impl FnOnce(&ShiftConvCall, &Tensor, Tensor) -> Result<()>,
    ) -> Result<()> {
        let grad = args.tensor("grad")?;
        if grad.numel() == 0 {
            return Ok(outputs[0].f_zero_().map(drop)?);
        }
        compute(&ShiftConvCall::of(args)?, grad, as_filters(&outputs[0])?)
    }
}

impl Operator for WeightGradient {
    const SCHEMA: &str = "tch_ops::_shift_conv_weight_gradient(Tensor grad, Tensor x, Tensor weight, Tensor shifts, \
                          int[2] stride, int[2]? keep_border) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = ShiftConvCall::of(args)?;
        let checked = call.checked()?;
        check::has_kind_and_shape("grad", args.tensor("grad")?, checked.kind, &checked.output_shape)?;
        Ok(vec![empty(call.x, &shape(args.tensor("weight")?)?, checked.kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, |call, grad, gradient| {
            call.on_cpu(|checked| conv::cpu::backward(checked, grad, [None, Some(gradient), None]))
        })
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, |call, grad, gradient| {
            call.on_cuda(|geometry, shifts| kernels::wgrad(geometry, shifts, [call.x, grad, &gradient]))
        })
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (call, by_weight, grad) =
            (ShiftConvCall::of(pass.args())?, pass.grad(0)?, pass.args().tensor("grad")?);
        let by_grad = || ShiftConv::call_one(&call.arguments([call.x.into(), by_weight.into(), Value::None]));
        let results = [
            ("grad", pass.needs("grad")?.then(by_grad)),
            ("x", pass.needs("x")?.then(|| call.x_gradient(grad, by_weight))),
        ];
        conv::set_some(pass, results)
    }
}
