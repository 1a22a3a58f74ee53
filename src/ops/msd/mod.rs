//! Mixed-scale dense convolution and block (Pelt and Sethian, 2018).

mod check;
mod cpu;

use std::borrow::Borrow;

use check::{MsdCall, allocate_gradients, gradients_among, spread_gradients};
use tch::Tensor;

use super::{Builtin, panicking};
use crate::dispatch::{Args, Backward, Operator, Saves, Value, empty, shape};
use crate::kernels::msd::{self as kernels, Gradients};
use crate::tensor::check::has_kind_and_shape;
use crate::tensor::host::with_real;
use crate::tensor::out;
use crate::tensor::wanted::{self, Wanted};
use crate::{Error, Result};

/// A dilated 3x3 or 3x3x3 convolution with a symmetric boundary, and optionally a ReLU:
///
/// `y[n,o,i,j] = bias[o] + Σ weight[o,c,p,q] * x[n,c, r(i + (p-1)*d), r(j + (q-1)*d)]`
///
/// where `r` mirrors an index at the edge, repeating the edge sample. `x` is `[N,C,H,W]` or `[N,C,D,H,W]`,
/// and the dilation lies between 1 and the smallest spatial size. The result is contiguous.
/// It has no second derivative.
///
/// ```
/// use tch::{Device, Kind, Tensor};
/// let x = Tensor::arange_start(1, 10, (Kind::Float, Device::Cpu)).view([1, 1, 3, 3]);
/// let y = tch_ops::f_msd_conv(&x, &x.ones_like(), None, 1, true)?;
/// assert_eq!(Vec::<f32>::try_from(y.view(-1))?, [21., 27., 33., 39., 45., 51., 57., 63., 69.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_msd_conv(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    dilation: i64,
    relu: bool,
) -> Result<Tensor> {
    Conv::call_one(&[x.into(), weight.into(), bias.into(), dilation.into(), relu.into()])
}
panicking!(msd_conv = f_msd_conv(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, dilation: i64, relu: bool) -> Tensor);

/// [`f_msd_conv`] into `out`, with no gradient. `out` may be other channels of the buffer that holds `x`.
///
/// ```
/// use tch::{Device, Kind, Tensor};
/// let buffer = Tensor::ones([2, 2, 4, 4], (Kind::Float, Device::Cpu));
/// let weight = Tensor::ones([1, 1, 3, 3], (Kind::Float, Device::Cpu));
/// tch_ops::f_msd_conv_out(&buffer.narrow(1, 0, 1), &weight, None, 2, true, &buffer.narrow(1, 1, 1))?;
/// assert_eq!(buffer.double_value(&[1, 1, 0, 0]), 9.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_msd_conv_out(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    dilation: i64,
    relu: bool,
    out: &Tensor,
) -> Result<()> {
    ConvOut::call(&[x.into(), weight.into(), bias.into(), dilation.into(), relu.into(), out.into()]).map(drop)
}
panicking!(msd_conv_out = f_msd_conv_out(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, dilation: i64, relu: bool, out: &Tensor) -> ());

/// A dense stack of [`f_msd_conv`] layers with ReLU: layer `i` reads all earlier channels, with `dilations[i]`,
/// and appends `weights[i].size()[0]` of its own. `bias` holds all layers' biases in order.
///
/// The result is `x` followed by every layer's output, and is the only activation that the backward pass
/// keeps. It has no second derivative.
///
/// ```
/// use tch::{Device, Kind, Tensor};
/// let ones = |shape: &[i64]| Tensor::ones(shape, (Kind::Float, Device::Cpu));
/// let weights = [ones(&[1, 1, 3, 3]), ones(&[1, 2, 3, 3])];
/// let y = tch_ops::f_msd_block(&ones(&[1, 1, 4, 4]), &weights, &ones(&[2]), &[1, 2])?;
/// assert_eq!(Vec::<f32>::try_from(y.amax([0, 2, 3], false))?, [1., 10., 100.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_msd_block<T: Borrow<Tensor>>(
    x: &Tensor,
    weights: &[T],
    bias: &Tensor,
    dilations: &[i64],
) -> Result<Tensor> {
    let weights = Value::Tensors(weights.iter().map(|weight| weight.borrow().shallow_clone()).collect());
    Block::call_one(&[x.into(), weights, bias.into(), dilations.into()])
}
panicking!(msd_block<T: Borrow<Tensor>> = f_msd_block(x: &Tensor, weights: &[T], bias: &Tensor, dilations: &[i64]) -> Tensor);

pub struct Conv;

impl Conv {
    fn checked(args: &Args) -> Result<MsdCall<'_>> {
        let call = MsdCall::of_conv(args)?;
        if let Some(bias) = args.optional_tensor("bias")? {
            has_kind_and_shape("bias", bias, call.kind, &[call.slots().into()])?;
        }
        Ok(call)
    }

    fn on_cpu(args: &Args, output: &mut Tensor) -> Result<()> {
        let call = MsdCall::of_conv(args)?;
        with_real!(
            call.kind,
            cpu::conv(&call, args.tensor("x")?, args.optional_tensor("bias")?, args.bool("relu")?, output)
        )
    }

    fn on_cuda(args: &Args, output: &mut Tensor) -> Result<()> {
        let call = MsdCall::of_conv(args)?;
        kernels::conv(
            &call,
            call.volume()?,
            args.tensor("x")?,
            args.optional_tensor("bias")?,
            args.bool("relu")?,
            output,
        )
    }
}

impl Operator for Conv {
    const SCHEMA: &str =
        "tch_ops::msd_conv(Tensor x, Tensor weight, Tensor? bias, int dilation, bool relu=True) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = Self::checked(args)?;
        Ok(vec![empty(args.tensor("x")?, &call.shape_with(call.slots()), call.kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::on_cpu(args, &mut outputs[0])
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::on_cuda(args, &mut outputs[0])
    }

    fn saves(args: &Args) -> Result<Saves> {
        let saves = Saves::nothing().argument("x").argument("weight");
        Ok(if args.bool("relu")? { saves.output(0) } else { saves })
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (args, wanted) = (pass.args(), Wanted::by(pass, ["x", "bias", "weight"])?);
        let gradients = ConvBackward::call(&[
            pass.grad(0)?.into(),
            args.tensor("x")?.into(),
            args.tensor("weight")?.into(),
            args.bool("relu")?.then(|| pass.output(0)).transpose()?.into(),
            args.int("dilation")?.into(),
            wanted.flags(),
        ])?;
        wanted.deliver(pass, gradients)
    }
}

pub struct ConvOut;

impl Operator for ConvOut {
    const SCHEMA: &str = "tch_ops::msd_conv.out(Tensor x, Tensor weight, Tensor? bias, int dilation, bool relu=True, \
                          *, Tensor(a!) out) -> ()";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = Conv::checked(args)?;
        out::check(args, call.kind, &call.shape_with(call.slots()))
    }

    fn cpu(args: &Args, _: &mut [Tensor]) -> Result<()> {
        Conv::on_cpu(args, &mut out::target(args)?)
    }

    fn cuda(args: &Args, _: &mut [Tensor]) -> Result<()> {
        Conv::on_cuda(args, &mut out::target(args)?)
    }
}

/// `wanted` flags x, the bias and each weight; the result holds those gradients alone.
pub struct ConvBackward;

impl Operator for ConvBackward {
    const SCHEMA: &str = "tch_ops::_msd_conv_backward(Tensor grad, Tensor x, Tensor weight, Tensor? output, \
                          int dilation, int[] wanted) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = MsdCall::of_conv(args)?;
        for (name, tensor) in args.named_tensors().filter(|(name, _)| ["grad", "output"].contains(name)) {
            has_kind_and_shape(name, tensor, call.kind, &call.shape_with(call.slots()))?;
        }
        allocate_gradients(&call, args)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (call, gradients) = (MsdCall::of_conv(args)?, gradients_among(outputs, args)?);
        with_real!(
            call.kind,
            cpu::conv_backward(
                &call,
                args.tensor("grad")?,
                args.tensor("x")?,
                args.optional_tensor("output")?,
                gradients
            )
        )
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (call, gradients) = (MsdCall::of_conv(args)?, gradients_among(outputs, args)?);
        kernels::conv_backward(
            &call,
            call.volume()?,
            args.tensor("grad")?,
            args.tensor("x")?,
            args.optional_tensor("output")?,
            gradients,
        )
    }

    fn backward(_: &mut Backward) -> Result<()> {
        Err(Error::new("msd_conv has no second derivative"))
    }
}

pub struct Block;

impl Operator for Block {
    const SCHEMA: &str =
        "tch_ops::msd_block(Tensor x, Tensor[] weights, Tensor bias, int[] dilations) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = MsdCall::of_block(args)?;
        has_kind_and_shape("bias", args.tensor("bias")?, call.kind, &[call.slots().into()])?;
        Ok(vec![empty(args.tensor("x")?, &call.shape_with(call.all_channels()), call.kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let call = MsdCall::of_block(args)?;
        with_real!(call.kind, cpu::block(&call, args.tensor("x")?, args.tensor("bias")?, &mut outputs[0]))
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let call = MsdCall::of_block(args)?;
        kernels::block(&call, call.volume()?, args.tensor("x")?, args.tensor("bias")?, &outputs[0])
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().argument("weights").output(0))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let wanted = [&[pass.needs("x")?, pass.needs("bias")?], pass.needs_each("weights")?].concat();
        let gradients = BlockBackward::call(&[
            pass.grad(0)?.into(),
            pass.output(0)?.into(),
            pass.args().tensors("weights")?.into(),
            pass.args().dims("dilations")?.into(),
            wanted::flags(&wanted),
        ])?;
        let Gradients { x, bias, weights } = spread_gradients(&gradients, wanted);
        x.map_or(Ok(()), |gradient| pass.set("x", gradient))?;
        bias.map_or(Ok(()), |gradient| pass.set("bias", gradient))?;
        pass.set_each("weights", weights)
    }
}

/// `wanted` is as in [`ConvBackward`].
pub struct BlockBackward;

impl Operator for BlockBackward {
    const SCHEMA: &str = "tch_ops::_msd_block_backward(Tensor grad, Tensor output, Tensor[] weights, \
                          int[] dilations, int[] wanted) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = MsdCall::of_block_output(args)?;
        has_kind_and_shape("grad", args.tensor("grad")?, call.kind, &shape(args.tensor("output")?)?)?;
        allocate_gradients(&call, args)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (call, gradients) = (MsdCall::of_block_output(args)?, gradients_among(outputs, args)?);
        with_real!(
            call.kind,
            cpu::block_backward(&call, args.tensor("grad")?, args.tensor("output")?, gradients)
        )
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (call, gradients) = (MsdCall::of_block_output(args)?, gradients_among(outputs, args)?);
        kernels::block_backward(
            &call,
            call.volume()?,
            args.tensor("grad")?,
            args.tensor("output")?,
            gradients,
        )
    }

    fn backward(_: &mut Backward) -> Result<()> {
        Err(Error::new("msd_block has no second derivative"))
    }
}
