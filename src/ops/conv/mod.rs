//! Convolutions. One backward operator serves them all, and with them gives every higher derivative.

pub mod check;
pub mod cpu;

use check::ConvCall;
use tch::{Kind, Tensor};

use super::conv_nd::epilogue::through_relu;
use super::{Builtin, panicking};
use crate::dispatch::{Args, Backward, Operator, Saves, empty, sizes};
use crate::kernels::conv::Conv;
use crate::kernels::{Fusion, depthwise, elementwise};
use crate::tensor::check::has_kind_and_shape;
use crate::tensor::layout::Layout;
use crate::tensor::views::followed_by_axes;
use crate::tensor::wanted;
use crate::tensor::window::Window;
use crate::{Activation, Result};

/// The settings of [`f_conv2d`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Conv2dOptions {
    /// The stride, padding and dilation.
    pub window: Window,
    /// Into how many independent groups the channels and the filters fall: 1 by default.
    pub groups: i64,
    /// Whether a ReLU follows: not by default.
    pub relu: bool,
}

impl Default for Conv2dOptions {
    fn default() -> Self {
        Self { window: Window::default(), groups: 1, relu: false }
    }
}

/// Convolves `x` `[N,C,H,W]` with `weight` `[filters,C/groups,kh,kw]`, as tch's `conv2d` does:
///
/// `y[n,o,i,j] = bias[o] + Σ weight[o,c,p,q] * x[n, c of o's group, i*stride + p*dilation - padding, j*stride + q*dilation - padding]`
/// The batch axis may be missing. Channels-last in gives channels-last out. On a GPU, f32 is rounded to TF32 only if
/// [`Tf32::convolution`](crate::cuda::Tf32::convolution) allows it.
///
/// ```
/// use tch::Tensor;
/// let x = Tensor::from_slice(&[1.0, 2.0, 3.0, -4.0]).view([1, 2, 1, 2]);
/// let weight = Tensor::from_slice(&[1.0, 10.0]).view([1, 2, 1, 1]);
/// let y = tch_ops::f_conv2d(&x, &weight, None, tch_ops::Conv2dOptions { relu: true, ..Default::default() })?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [31., 0.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_conv2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: Conv2dOptions,
) -> Result<Tensor> {
    let Conv2dOptions { window, groups, relu } = options;
    Conv2d::call_one(&window.among([x.into(), weight.into(), bias.into()], [groups.into(), relu.into()]))
}
panicking!(conv2d = f_conv2d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: Conv2dOptions) -> Tensor);

/// Convolves each channel of `x` `[N,C,H,W]` with its own `m` filters, and adds the bias:
///
/// `y[n,o,i,j] = bias[o] + Σ weight[o,0,p,q] * x[n, o/m, i*stride + p*dilation - padding, j*stride + q*dilation - padding]`
///
/// `weight` is `[C*m,1,kh,kw]`, as for tch's `conv2d` with `C` groups. The batch axis may be missing.
/// Channels-last in gives channels-last out.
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
pub type Gradients = [Option<Tensor>; 3];

/// An image without a batch axis as a batch of one.
fn batch_of_one(image: &Tensor) -> Result<Option<Tensor>> {
    Ok((image.dim() == 3).then(|| image.f_unsqueeze(0)).transpose()?)
}

/// Checks the call, and gives `body` its form with a batch axis.
fn with_call<T>(
    args: &Args,
    groups: Option<i64>,
    body: impl FnOnce(&ConvCall, Option<&Tensor>) -> Result<T>,
) -> Result<T> {
    let (x, one) = (args.tensor("x")?, batch_of_one(args.tensor("x")?)?);
    let conv = ConvCall::new(one.as_ref().unwrap_or(x), args.tensor("weight")?, Window::of(args)?, groups)?;
    body(&conv, args.optional_tensor("bias")?)
}

fn allocate(args: &Args, groups: Option<i64>) -> Result<Vec<Tensor>> {
    with_call(args, groups, |conv, bias| Ok(vec![conv.output(bias, args.tensor("x")?.dim() == 4)?]))
}

fn forward(
    args: &Args,
    groups: Option<i64>,
    relu: bool,
    y: &mut Tensor,
    compute: fn(&ConvCall, Fusion, &mut Tensor) -> Result<()>,
) -> Result<()> {
    let activation = if relu { Activation::Relu } else { Activation::None };
    with_call(args, groups, |conv, bias| {
        compute(conv, Fusion { activation, ..Fusion::of_bias(bias) }, batch_of_one(y)?.as_mut().unwrap_or(y))
    })
}

fn first_derivative(pass: &mut Backward, groups: Option<i64>, relu: bool) -> Result<()> {
    let batched =
        |image: &Tensor| Ok::<_, crate::Error>(batch_of_one(image)?.unwrap_or_else(|| image.shallow_clone()));
    let (args, grad, needs_bias) = (pass.args(), batched(pass.grad(0)?)?, pass.needs("bias")?);
    let (grad, by_bias) =
        if relu { through_relu(&batched(pass.output(0)?)?, &grad, needs_bias)? } else { (grad, None) };
    let (x, needed) = (args.tensor("x")?, [pass.needs("x")?, pass.needs("weight")?, needs_bias && !relu]);
    let tensors = [&grad, &batched(x)?, args.tensor("weight")?];
    let [by_x, by_weight, summed] =
        wanted::placed(needed, gradients(tensors, Window::of(args)?, groups, needed)?);
    let by_x = by_x.map(|by_x| Ok(if x.dim() == 3 { by_x.f_squeeze_dim(0)? } else { by_x }));
    set_some(pass, [("x", by_x), ("weight", by_weight.map(Ok)), ("bias", by_bias.or(summed).map(Ok))])
}

/// Those of x, the weight and the bias that are `needed`.
pub(super) fn gradients(
    grad_x_weight: [&Tensor; 3],
    window: Window,
    groups: Option<i64>,
    needed: [bool; 3],
) -> Result<Vec<Tensor>> {
    if needed == [false; 3] {
        return Ok(vec![]);
    }
    ConvBackward::call(&window.among(grad_x_weight.map(Into::into), [groups.into(), wanted::flags(&needed)]))
}

/// The gradient of x for an `index` of 0, and of the weight for 1.
pub(super) fn one_gradient(
    grad_x_weight: [&Tensor; 3],
    window: Window,
    groups: Option<i64>,
    index: usize,
) -> Result<Tensor> {
    Ok(gradients(grad_x_weight, window, groups, [index == 0, index == 1, false])?.remove(0))
}

pub(super) fn bias_gradient(grad: &Tensor) -> Result<Tensor> {
    super::primitives::arithmetic::f_sum(grad, &[0, 2, 3], false)
}

pub(super) fn set_some<const N: usize>(
    pass: &mut Backward,
    gradients: [(&str, Option<Result<Tensor>>); N],
) -> Result<()> {
    gradients
        .into_iter()
        .try_for_each(|(name, gradient)| gradient.map_or(Ok(()), |gradient| pass.set(name, gradient?)))
}

pub(super) fn dense_launches(conv: &ConvCall) -> Result<Conv<'static>> {
    let mut launches = Conv::new(conv.geometry()?, conv.x, None)?;
    if let Some(allows_tf32) = conv.allows_tf32 {
        launches.machine.is_tf32 = allows_tf32 && conv.kind == Kind::Float;
    }
    Ok(launches)
}

pub fn forward_on_cuda(conv: &ConvCall, fusion: Fusion, y: &mut Tensor) -> Result<()> {
    if y.numel() == 0 {
        return Ok(());
    }

    match conv.is_depthwise {
        true => depthwise::forward(&conv.geometry()?.into(), false, [conv.x, conv.weight], fusion, y),
        false => dense_launches(conv)?.forward(conv.x, conv.weight, fusion, y).map(drop),
    }
}

pub fn backward_on_cuda(conv: &ConvCall, grad: &Tensor, gradients: Gradients) -> Result<()> {
    let (tensors, gradients @ [by_x, by_weight, by_bias]) =
        ([grad, conv.x, conv.weight], gradients.each_ref().map(Option::as_ref));
    if conv.is_depthwise {
        return depthwise::backward(&conv.geometry()?.into(), false, tensors, None, gradients);
    }
    if let Some(by_bias) = by_bias {
        elementwise::apply("a", grad, &by_bias.f_view([-1, 1, 1])?)?;
    }
    dense_launches(conv)?.backward(tensors, [by_x, by_weight])
}

pub struct Conv2d;

impl Operator for Conv2d {
    const SCHEMA: &str = "tch_ops::conv2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, \
                          int[2] dilation=1, int groups=1, bool relu=False) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        allocate(args, Some(args.int("groups")?))
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        forward(args, Some(args.int("groups")?), args.bool("relu")?, &mut outputs[0], cpu::forward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        forward(args, Some(args.int("groups")?), args.bool("relu")?, &mut outputs[0], forward_on_cuda)
    }

    fn saves(args: &Args) -> Result<Saves> {
        let saves = Saves::nothing().argument("x").argument("weight");
        Ok(if args.bool("relu")? { saves.output(0) } else { saves })
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        first_derivative(pass, Some(pass.args().int("groups")?), pass.args().bool("relu")?)
    }
}

pub struct Depthwise;

impl Operator for Depthwise {
    const SCHEMA: &str = "tch_ops::depthwise_conv2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, \
                          int[2] padding=0, int[2] dilation=1) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        allocate(args, None)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        forward(args, None, false, &mut outputs[0], cpu::forward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        forward(args, None, false, &mut outputs[0], forward_on_cuda)
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().argument("x").argument("weight"))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        first_derivative(pass, None, false)
    }
}

/// `wanted` flags x, the weight and the bias. Without `groups` it is depthwise, and never uses TF32.
pub struct ConvBackward;

impl ConvBackward {
    fn groups(args: &Args) -> Result<Option<i64>> {
        args.has("groups")?.then(|| args.int("groups")).transpose()
    }

    fn checked(args: &Args) -> Result<ConvCall<'_>> {
        ConvCall::new(args.tensor("x")?, args.tensor("weight")?, Window::of(args)?, Self::groups(args)?)
    }

    fn run(
        args: &Args,
        outputs: &[Tensor],
        compute: fn(&ConvCall, &Tensor, Gradients) -> Result<()>,
    ) -> Result<()> {
        let (grad, mut gradients) = (args.tensor("grad")?, wanted::spread(args, outputs)?);
        if grad.numel() == 0 {
            wanted::zero(&mut gradients)
        } else {
            compute(&Self::checked(args)?, grad, gradients)
        }
    }
}

impl Operator for ConvBackward {
    const SCHEMA: &str = "tch_ops::_conv_backward(Tensor grad, Tensor x, Tensor weight, int[2] stride, int[2] padding, \
                          int[2] dilation, int? groups, int[] wanted) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = Self::checked(args)?;
        has_kind_and_shape("grad", args.tensor("grad")?, conv.kind, &conv.output_shape)?;
        wanted::allocate::<3>(args, |index| match index {
            0 => conv.layout.empty(conv.x, &sizes(conv.x)?, conv.kind),
            1 => Layout::of(conv.weight)?.empty(conv.x, &sizes(conv.weight)?, conv.kind),
            _ => empty(conv.x, &conv.output_shape[1..2], conv.kind),
        })
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::backward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, backward_on_cuda)
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (window, groups) = (Window::of(pass.args())?, Self::groups(pass.args())?);
        let convolve = |x: &Tensor, weight: &Tensor| match groups {
            Some(groups) => f_conv2d(x, weight, None, Conv2dOptions { window, groups, relu: false }),
            None => f_depthwise_conv2d(x, weight, None, window),
        };
        second_derivative(pass, convolve, |tensors, index| one_gradient(tensors, window, groups, index))
    }
}

/// The backward pass of a convolution's backward operator, whose gradients are each linear in `grad`, and in the other
/// of x and the weight. `gradient` is as [`one_gradient`].
pub(super) fn second_derivative(
    pass: &mut Backward,
    convolve: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
    gradient: impl Fn([&Tensor; 3], usize) -> Result<Tensor>,
) -> Result<()> {
    let args = pass.args();
    let (grad, x, weight) = (args.tensor("grad")?, args.tensor("x")?, args.tensor("weight")?);
    let incoming: Vec<_> =
        (0..3).map_while(|index| pass.grad(index).ok().map(Tensor::shallow_clone)).collect();
    let [by_x, by_weight, by_bias] = wanted::spread(args, &incoming)?;
    let by_grad = || {
        let terms = [
            by_x.as_ref().map(|by_x| convolve(by_x, weight)),
            by_weight.as_ref().map(|by_weight| convolve(x, by_weight)),
            by_bias.map(|by_bias| Ok(followed_by_axes(&by_bias, grad.dim() - 2)?.f_expand_as(grad)?)),
        ];
        terms.into_iter().flatten().reduce(|a, b| super::primitives::arithmetic::f_add(&a?, &b?))
    };
    let (needs_x, needs_weight) = (pass.needs("x")?, pass.needs("weight")?);
    let results = [
        ("grad", pass.needs("grad")?.then(by_grad).flatten()),
        ("x", by_weight.filter(|_| needs_x).map(|by| gradient([grad, x, &by], 0))),
        ("weight", by_x.filter(|_| needs_weight).map(|by| gradient([grad, &by, weight], 1))),
    ];
    set_some(pass, results)
}
