//! im2col along the depth of a volume, into the layout that a 2D convolution reads; and its adjoint.

use tch::Tensor;

use super::check::Slide;
use crate::dispatch::{Args, Backward, Dim, Operator, Saves, empty};
use crate::error::require;
use crate::ops::Builtin;
use crate::tensor::{check, window};
use crate::{Result, Window, kernels};

/// `[N, outer, D, inner, run]` as `[N, D', outer, inner, taps, run]`.
pub fn stack(x: &Tensor, depth: Slide) -> Result<Tensor> {
    Stack::call_one(&Window::from([depth, Slide::NONE]).among([x.into(), depth.kernel.into()], []))
}

fn windows(args: &Args, name: &str, depth: &Dim, taps: i64) -> Result<Dim> {
    let kernel = window::check_pair("kernel", &[taps, 1], 1)?;
    Window::of(args)?.outputs(name, &[depth.clone(), 1.into()], kernel).map(|[windows, _]| windows)
}

/// From the first tensor, which is contiguous, into the second.
fn on_cuda(args: &Args, [source, target]: [&Tensor; 2], is_adjoint: bool) -> Result<()> {
    let tensors @ [image, stacked] = if is_adjoint { [target, source] } else { [source, target] };
    let [axis, _] = Window::of(args)?.axes("x", &[image.size()[2], 1], [stacked.size()[4], 1])?;
    if target.numel() == 0 { Ok(()) } else { kernels::im2col::stack(tensors, axis, is_adjoint) }
}

/// Views of a volume with its padding: for each tap, the slices that it meets, as `[N, D', outer, inner, run]`.
fn taps_of(padded: &Tensor, window: Window, stacked: &Tensor) -> Result<Vec<Tensor>> {
    let (sizes, stride) = (stacked.size(), window.stride[0]);
    let slices = |first: i64| padded.f_slice(2, first, first + (sizes[1] - 1) * stride + 1, stride);
    (0..sizes[4]).map(|tap| Ok(slices(tap * window.dilation[0])?.f_transpose(1, 2)?)).collect()
}

pub struct Stack;

impl Operator for Stack {
    const SCHEMA: &str = "tch_ops::_stack_slices(Tensor x, int kernel, int[2] stride, int[2] padding, \
                          int[2] dilation) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (x, taps) = (args.tensor("x")?, args.int("kernel")?);
        let (kind, mut shape) = check::floating_shape("x", x, 5..=5, "[N, outer, D, inner, run]")?;
        let depth = shape.remove(2);
        shape.insert(1, windows(args, "x", &depth, taps)?);
        shape.insert(4, taps.into());
        Ok(vec![empty(x, &shape, kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (window, stacked) = (Window::of(args)?, &mut outputs[0]);
        let padded =
            args.tensor("x")?.f_constant_pad_nd([0, 0, 0, 0, window.padding[0], window.padding[0]])?;
        Ok(stacked.f_copy_(&Tensor::f_stack(&taps_of(&padded, window, stacked)?, 4)?)?)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        on_cuda(args, [&args.tensor("x")?.f_contiguous()?, &outputs[0]], false)
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing())
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let shape = pass.shape("x")?;
        let arguments = Window::of(pass.args())?.among([pass.grad(0)?.into(), shape[2..3].into()], []);
        pass.set("x", Unstack::call_one(&arguments)?)
    }
}

pub struct Unstack;

impl Operator for Unstack {
    const SCHEMA: &str = "tch_ops::_unstack_slices(Tensor stacked, SymInt[] depth, int[2] stride, int[2] padding, \
                          int[2] dilation) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (stacked, depth) = (args.tensor("stacked")?, args.dims("depth")?);
        let (kind, mut shape) =
            check::floating_shape("stacked", stacked, 6..=6, "[N, D', outer, inner, taps, run]")?;
        let (taps, given) = (shape.remove(4).get()?, shape.remove(1));
        let fits = depth.len() == 1 && windows(args, "depth", &depth[0], taps)?.equals(&given)?;
        require!(fits, "depth", "one size that has {given:?} windows", format_args!("{depth:?}"));
        shape.insert(2, depth[0].clone());
        Ok(vec![empty(stacked, &shape, kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (window, stacked, image) = (Window::of(args)?, args.tensor("stacked")?, &mut outputs[0]);
        let (mut sizes, padding) = (image.size(), window.padding[0]);
        sizes[2] += 2 * padding;
        let padded = Tensor::f_zeros(&sizes, (check::accumulator(image.f_kind()?), image.device()))?;
        for (mut slices, terms) in taps_of(&padded, window, stacked)?.into_iter().zip(stacked.f_unbind(4)?) {
            let _ = slices.f_add_(&terms)?;
        }
        Ok(image.f_copy_(&padded.f_narrow(2, padding, sizes[2] - 2 * padding)?)?)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        on_cuda(args, [&args.tensor("stacked")?.f_contiguous()?, &outputs[0]], true)
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing())
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let taps = pass.shape("stacked")?[4].get()?;
        let arguments = Window::of(pass.args())?.among([pass.grad(0)?.into(), taps.into()], []);
        pass.set("stacked", Stack::call_one(&arguments)?)
    }
}
