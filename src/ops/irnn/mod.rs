//! The four-direction spatial IRNN of SPANet and DSC.

mod cpu;

use tch::{Kind, Tensor};

use super::{Builtin, panicking};
use crate::dispatch::{Args, Backward, Dim, Operator, Saves, empty, exactly};
use crate::error::require;
use crate::kernels::irnn::{self as kernels, Shape};
use crate::tensor::check;
use crate::tensor::host::with_real;
use crate::tensor::wanted::{self, Wanted};
use crate::{Error, Result};

/// Scans each line of `x` `[N,C,H,W]` upwards, to the right, downwards and to the left:
///
/// `h[0] = relu(x[0])`, then `h[t] = relu(weight * h[t-1] + bias + x[t])`
///
/// `weight` and `bias` are `[4,C]`, and the result is contiguous `[N,4C,H,W]`, all in that order of directions.
/// It has no second derivative.
///
/// ```
/// use tch::{Device, Kind, Tensor};
/// let x = Tensor::from_slice(&[-1.0, 2.0, -3.0, 1.0]).view([1, 1, 1, 4]);
/// let full = |value| Tensor::full([4, 1], value, (Kind::Double, Device::Cpu));
/// let y = tch_ops::f_irnn(&x, &full(0.5), &full(0.25))?;
/// assert_eq!(Vec::<f64>::try_from(y.select(1, 1).view(-1))?, [0., 2.25, 0., 1.25]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_irnn(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    Irnn::call_one(&[x.into(), weight.into(), bias.into()])
}
panicking!(irnn = f_irnn(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor);

/// [`f_irnn`] as four views of the shape of `x`: up, right, down and left.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0]).view([1, 1, 1, 2]);
/// let ones = tch::Tensor::ones([4, 1], tch::kind::DOUBLE_CPU);
/// let [_up, right, _down, _left] = tch_ops::f_irnn_directions(&x, &ones, &ones)?;
/// assert_eq!(Vec::<f64>::try_from(right.reshape(-1))?, [1., 4.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_irnn_directions(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<[Tensor; 4]> {
    exactly(f_irnn(x, weight, bias)?.f_chunk(4, 1)?)
}
panicking!(irnn_directions = f_irnn_directions(x: &Tensor, weight: &Tensor, bias: &Tensor) -> [Tensor; 4]);

/// `None` if there is nothing to scan.
fn shape_of(output: &Tensor) -> Result<Option<Shape>> {
    const MAX_EXTENT: i64 = 1 << 30;
    let (batch, channels, height, width) = output.size4()?;
    let largest = height.max(width).max(channels / 4);
    require!(largest <= MAX_EXTENT, "x", "sides and channels of at most {MAX_EXTENT}", largest);
    let [channels, height, width] = [channels / 4, height, width].map(|n| n as i32);
    Ok((output.numel() > 0).then_some(Shape { batch, channels, height, width }))
}

fn check_parameter(args: &Args, name: &str, kind: Kind, channels: &Dim) -> Result<()> {
    check::has_kind_and_shape(name, args.tensor(name)?, kind, &[4.into(), channels.clone()])
}

pub struct Irnn;

impl Irnn {
    fn inputs(args: &Args) -> Result<[&Tensor; 3]> {
        Ok([args.tensor("x")?, args.tensor("weight")?, args.tensor("bias")?])
    }
}

impl Operator for Irnn {
    const SCHEMA: &str = "tch_ops::irnn(Tensor x, Tensor weight, Tensor bias) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let x = args.tensor("x")?;
        let (kind, mut shape) = check::floating_shape("x", x, 4..=4, "[N, C, H, W]")?;
        check_parameter(args, "weight", kind, &shape[1])?;
        check_parameter(args, "bias", kind, &shape[1])?;
        shape[1] = &shape[1] * 4;
        Ok(vec![empty(x, &shape, kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let Some(shape) = shape_of(&outputs[0])? else { return Ok(()) };
        with_real!(outputs[0].f_kind()?, cpu::forward(shape, Self::inputs(args)?, &mut outputs[0]))
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let Some(shape) = shape_of(&outputs[0])? else { return Ok(()) };
        kernels::forward(shape, Self::inputs(args)?, &outputs[0])
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().argument("weight").output(0))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let wanted = Wanted::by(pass, ["x", "weight", "bias"])?;
        let weight = pass.args().tensor("weight")?;
        let gradients = IrnnBackward::call(&[
            pass.grad(0)?.into(),
            pass.output(0)?.into(),
            weight.into(),
            wanted.flags(),
        ])?;
        wanted.deliver(pass, gradients)
    }
}

/// `wanted` flags x, the weight and the bias.
pub struct IrnnBackward;

type Gradients = [Option<Tensor>; 3];

impl IrnnBackward {
    fn run(
        args: &Args,
        outputs: &[Tensor],
        compute: impl FnOnce(Shape, [&Tensor; 3], Gradients) -> Result<()>,
    ) -> Result<()> {
        let (output, mut gradients) = (args.tensor("output")?, wanted::spread(args, outputs)?);
        let Some(shape) = shape_of(output)? else { return wanted::zero(&mut gradients) };
        compute(shape, [args.tensor("grad")?, output, args.tensor("weight")?], gradients)
    }
}

impl Operator for IrnnBackward {
    const SCHEMA: &str =
        "tch_ops::_irnn_backward(Tensor grad, Tensor output, Tensor weight, int[] wanted) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let output = args.tensor("output")?;
        let (kind, mut shape) = check::floating_shape("output", output, 4..=4, "[N, 4C, H, W]")?;
        check::has_kind_and_shape("grad", args.tensor("grad")?, kind, &shape)?;
        let channels = &shape[1] / 4;
        require!(shape[1].equals(&channels * 4)?, "output", "4C channels", &shape[1]);
        check_parameter(args, "weight", kind, &channels)?;
        shape[1] = channels.clone();
        let parameter = [4.into(), channels];
        wanted::allocate::<3>(args, |index| empty(output, if index == 0 { &shape } else { &parameter }, kind))
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, |shape, inputs, gradients| {
            with_real!(inputs[0].f_kind()?, cpu::backward(shape, inputs, gradients))
        })
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, kernels::backward)
    }

    fn backward(_: &mut Backward) -> Result<()> {
        Err(Error::new("irnn has no second derivative"))
    }
}
