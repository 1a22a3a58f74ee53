//! Convolutions. One backward operator serves them all, and with them gives every higher derivative.

mod cpu;
mod depthwise;
mod plan;

use plan::Plan;
use tch::Tensor;

use super::layout::Layout;
use super::wanted::{self, Wanted};
use super::window::Window;
use super::{Builtin, check, panicking};
use crate::Result;
use crate::dispatch::{Args, Backward, Operator, Saves, empty, shape};

/// Convolves each channel of `x` `[N,C,H,W]` with its own `m` filters, and adds the bias:
///
/// `y[n,o,i,j] = bias[o] + Σ weight[o,0,p,q] * x[n, o/m, i*stride + p*dilation - padding, j*stride + q*dilation - padding]`
///
/// `weight` is `[C*m,1,kh,kw]`, as for tch's `conv2d` with `C` groups. Channels-last in gives channels-last out.
///
/// ```
/// use tch::Tensor;
/// let x = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).view([1, 2, 1, 2]);
/// let weight = Tensor::from_slice(&[1.0, 1.0, 10.0, -1.0]).view([2, 1, 1, 2]);
/// let y = tch_ops::f_depthwise_conv2d(&x, &weight, None, Default::default())?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [3., 26.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_depthwise_conv2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
) -> Result<Tensor> {
    Depthwise::call_one(&window.among([x.into(), weight.into(), bias.into()], []))
}
panicking!(depthwise_conv2d = f_depthwise_conv2d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, window: Window) -> Tensor);

/// Those of x, the weight and the bias.
type Gradients = [Option<Tensor>; 3];

fn first_derivative(pass: &mut Backward, grad: &Tensor, groups: i64) -> Result<()> {
    let (args, wanted) = (pass.args(), Wanted::by(pass, ["x", "weight", "bias"])?);
    let tensors = [grad.into(), args.tensor("x")?.into(), args.tensor("weight")?.into()];
    let gradients = ConvBackward::call(&Window::of(args)?.among(tensors, [groups.into(), wanted.flags()]))?;
    wanted.deliver(pass, gradients)
}

pub struct Depthwise;

impl Operator for Depthwise {
    const SCHEMA: &str = "tch_ops::depthwise_conv2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, \
                          int[2] padding=0, int[2] dilation=1) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        Plan::of(args, None)?.output(args.optional_tensor("bias")?).map(|output| vec![output])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        cpu::forward(&Plan::of(args, None)?, args.optional_tensor("bias")?, false, &mut outputs[0])
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        depthwise::forward(&Plan::of(args, None)?, args.optional_tensor("bias")?, &outputs[0])
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().argument("x").argument("weight"))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (grad, channels) = (pass.grad(0)?.shallow_clone(), pass.shape("x")?[1].get()?);
        first_derivative(pass, &grad, channels)
    }
}

/// `wanted` flags x, the weight and the bias.
pub struct ConvBackward;

impl ConvBackward {
    fn plan(args: &Args) -> Result<Plan<'_>> {
        Plan::of(args, Some(args.int("groups")?))
    }

    fn run(
        args: &Args,
        outputs: &[Tensor],
        compute: fn(&Plan, &Tensor, Gradients) -> Result<()>,
    ) -> Result<()> {
        let (grad, mut gradients) = (args.tensor("grad")?, wanted::spread(args, outputs)?);
        if grad.numel() == 0 {
            wanted::zero(&mut gradients)
        } else {
            compute(&Self::plan(args)?, grad, gradients)
        }
    }
}

impl Operator for ConvBackward {
    const SCHEMA: &str = "tch_ops::_conv_backward(Tensor grad, Tensor x, Tensor weight, int[2] stride, int[2] padding, \
                          int[2] dilation, int groups, int[] wanted) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let plan = Self::plan(args)?;
        check::has_kind_and_shape("grad", args.tensor("grad")?, plan.kind, &plan.output_shape)?;
        wanted::allocate::<3>(args, |index| match index {
            0 => plan.layout.empty(plan.x, &shape(plan.x)?, plan.kind),
            1 => Layout::of(plan.weight)?.empty(plan.x, &shape(plan.weight)?, plan.kind),
            _ => empty(plan.x, &plan.output_shape[1..2], plan.kind),
        })
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::backward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, depthwise::backward)
    }

    /// Each gradient is linear in `grad`, and in the other of x and the weight.
    fn backward(pass: &mut Backward) -> Result<()> {
        let (args, window) = (pass.args(), Window::of(pass.args())?);
        let (grad, x, weight, groups) =
            (args.tensor("grad")?, args.tensor("x")?, args.tensor("weight")?, args.int("groups")?);
        let incoming: Vec<_> =
            (0..3).map_while(|index| pass.grad(index).ok().map(Tensor::shallow_clone)).collect();
        let [by_x, by_weight, by_bias] = wanted::spread(args, &incoming)?;

        let mut results = vec![];
        if pass.needs("grad")? {
            let convolve = |x: &Tensor, weight: &Tensor| f_depthwise_conv2d(x, weight, None, window);
            let terms = [
                by_x.as_ref().map(|by_x| convolve(by_x, weight)),
                by_weight.as_ref().map(|by_weight| convolve(x, by_weight)),
                by_bias.map(|by_bias| Ok(by_bias.f_view([-1, 1, 1])?.f_expand_as(grad)?)),
            ];
            let sum = terms.into_iter().flatten().reduce(|a, b| crate::f_add(&a?, &b?));
            results.push(("grad", sum.transpose()?));
        }
        let one = |x: &Tensor, weight: &Tensor, wanted: [bool; 3]| {
            let tensors = [grad.into(), x.into(), weight.into()];
            ConvBackward::call_one(&window.among(tensors, [groups.into(), wanted::flags(&wanted)]))
        };
        if pass.needs("x")? {
            results.push((
                "x",
                by_weight.map(|by_weight| one(x, &by_weight, [true, false, false])).transpose()?,
            ));
        }
        if pass.needs("weight")? {
            results.push(("weight", by_x.map(|by_x| one(&by_x, weight, [false, true, false])).transpose()?));
        }
        results.into_iter().try_for_each(|(name, gradient)| pass.set_each(name, vec![gradient]))
    }
}
