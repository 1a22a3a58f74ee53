//! Convolutions on the CPU, by libtorch's own kernels. Halves are computed in f32.

use std::sync::LazyLock;

use tch::{Kind, Tensor};

use super::Gradients;
use super::check::ConvCall;
use crate::dispatch::{Handle, Value};
use crate::kernels::conv::Geometry;
use crate::kernels::{FoldedNorm, Fusion};
use crate::sys::abi::index::Axis;
use crate::tensor::check::{LONGEST_F32_SUM, widened, widened_for_sum};
use crate::tensor::host::{self, Real, Values, with_real};
use crate::tensor::window::Window;
use crate::{Activation, Result};

pub fn forward(conv: &ConvCall, fusion: Fusion, output: &mut Tensor) -> Result<()> {
    let terms = conv.geometry()?.channels * conv.kernel[0] * conv.kernel[1];
    let (Window { stride, padding, dilation }, wide) = (conv.window, |tensor| widened_for_sum(tensor, terms));
    let y = wide(conv.x)?.f_conv2d(
        &wide(conv.weight)?,
        fusion.bias.map(wide).transpose()?,
        stride,
        padding,
        dilation,
        conv.groups,
    )?;
    end(&y, fusion, output)
}

/// Takes a convolution with its bias through the rest of the fusion.
pub fn end(sum: &Tensor, fusion: Fusion, y: &mut Tensor) -> Result<()> {
    let normalised = |FoldedNorm { per_channel, eps }| {
        let [weight, bias, mean, var] =
            per_channel.map(|values| values.map(|values| values.f_to_kind(sum.kind())).transpose());
        Ok::<_, crate::Error>(sum.f_batch_norm(weight?, bias?, mean?, var?, false, 0.0, eps, false)?)
    };
    let sum = fusion.norm.map_or_else(|| Ok(sum.shallow_clone()), normalised)?;
    let sum = fusion.residual.into_iter().try_fold(sum, |sum, residual| sum.f_add(residual))?;
    match fusion.activation {
        Activation::None => Ok(y.f_copy_(&sum)?),
        Activation::Relu => Ok(y.f_copy_(&sum.f_relu()?)?),
        activation => with_real!(y.f_kind()?, activate(activation, &sum, y, fusion.slope)),
    }
}

fn activate<F: Real>(
    activation: Activation,
    input: &Tensor,
    y: &mut Tensor,
    slope: Option<&Tensor>,
) -> Result<()> {
    let input = Values::<F>::of(input)?;
    let map = |output: &mut Tensor, function: &dyn Fn(F) -> F| {
        host::fill(output, |values: &mut [F]| {
            values.iter_mut().zip(input.iter()).for_each(|(value, &own)| *value = function(own));
            Ok(())
        })
    };
    slope
        .map(|slope| map(&mut slope.shallow_clone(), &|own| activation.backpropagate(F::one(), own)))
        .transpose()?;
    map(y, &|own| activation.apply(own))
}

/// The gradient of an x of any rank with these `sides`, as a transposed convolution. libtorch's own dgrad multiplies into
/// scratch from malloc, and MKL rounds by its alignment, so its bits would not repeat.
pub fn dgrad(
    [grad, weight]: [&Tensor; 2],
    sides: &[i64],
    [stride, padding, dilation]: [&[i64]; 3],
    groups: i64,
) -> Result<Tensor> {
    let kernel = &weight.size()[2..];
    let unread = |i: usize| (sides[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) % stride[i];
    let output_padding: Vec<_> = (0..sides.len()).map(unread).collect();
    Ok(grad.f_convolution(weight, None::<Tensor>, stride, padding, dilation, true, output_padding, groups)?)
}

/// libtorch's gradient of a weight of any rank. `lists` are the stride, the padding, the output padding and the dilation.
pub fn wgrad(tensors: [&Tensor; 3], lists: [&[i64]; 4], is_transposed: bool, groups: i64) -> Result<Tensor> {
    // tch has no binding for it.
    static BACKWARD: LazyLock<Result<Handle>> = LazyLock::new(|| Handle::find("aten::convolution_backward"));
    let ([grad, x, weight], [stride, padding, output_padding, dilation]) =
        (tensors.map(Value::from), lists.map(Value::from));
    let mut arguments = vec![grad, x, weight, Value::None, stride, padding, dilation];
    arguments.extend([
        is_transposed.into(),
        output_padding,
        groups.into(),
        Value::Bools(vec![false, true, false]),
    ]);
    Ok(BACKWARD.as_ref().map_err(Clone::clone)?.call(&arguments)?[1].tensors()[0].shallow_clone())
}

fn wgrad_2d(tensors @ [grad, x, weight]: [&Tensor; 3], window: Window, groups: i64) -> Result<Tensor> {
    let Window { stride, padding: padding @ [above, beside], dilation } = window;
    // Without AVX-512, oneDNN's weight gradient of a strided 1x1 convolution writes out of bounds.
    if weight.size()[2..] == [1, 1] && stride != [1, 1] {
        let x = x.f_constant_pad_nd([beside, beside, above, above])?;
        let x = x.f_slice(2, 0, None, stride[0])?.f_slice(3, 0, None, stride[1])?;
        return wgrad_2d([grad, &x, weight], Window::default(), groups);
    }
    wgrad(tensors, [&stride, &padding, &[0, 0], &dilation], false, groups)
}

/// Cuts `0..count` into runs, as their start and length.
fn runs(count: i64, most: i64) -> impl Iterator<Item = (i64, i64)> + Clone {
    (0..count).step_by(most as usize).map(move |start| (start, most.min(count - start)))
}

/// The pixels of `x` under a run of outputs along one axis, and the zeros of the padding before and after them.
fn under(x: &Tensor, dim: i64, axis: Axis, (start, length): (i64, i64)) -> Result<(Tensor, [i64; 2])> {
    let [size, kernel, stride, padding, dilation] =
        [axis.size, axis.kernel, axis.stride, axis.padding, axis.dilation].map(i64::from);
    let (first, span) = (start * stride - padding, (length - 1) * stride + (kernel - 1) * dilation + 1);
    let (low, high) = (first.clamp(0, size), (first + span).clamp(0, size));
    let before = (low - first).clamp(0, span);
    Ok((x.f_narrow(dim, low, high - low)?, [before, span - before - (high - low)]))
}

/// The weight's gradient sums over all pixels, so libtorch gets tiles of them, which are added in f64.
fn weight_gradient(conv: &ConvCall, geometry: &Geometry, grad: &Tensor) -> Result<Tensor> {
    let [batch, _, height, width] = geometry.output_sizes();
    let (columns, weight) = (width.min(LONGEST_F32_SUM), widened(conv.weight)?);
    let rows = height.min(LONGEST_F32_SUM / columns);
    let mut total = weight.f_zeros_like()?.f_to_kind(Kind::Double)?;
    for (first, count) in runs(batch, LONGEST_F32_SUM / (rows * columns)) {
        let [grad, x] = [grad, conv.x].map(|tensor| widened(&tensor.f_narrow(0, first, count)?));
        let (grad, x) = (grad?, x?);
        if [rows, columns] == [height, width] {
            let _ = total.f_add_(&wgrad_2d([&grad, &x, &weight], conv.window, conv.groups)?)?;
            continue;
        }
        for (down, across) in
            runs(height, rows).flat_map(|down| runs(width, columns).map(move |across| (down, across)))
        {
            let (x, [top, bottom]) = under(&x, 2, geometry.axes[0], down)?;
            let (x, [left, right]) = under(&x, 3, geometry.axes[1], across)?;
            let (x, grad) = (
                x.f_constant_pad_nd([left, right, top, bottom])?,
                grad.f_narrow(2, down.0, down.1)?.f_narrow(3, across.0, across.1)?,
            );
            let window = Window { padding: [0; 2], ..conv.window };
            let _ = total.f_add_(&wgrad_2d([&grad, &x, &weight], window, conv.groups)?)?;
        }
    }
    Ok(total)
}

pub fn backward(conv: &ConvCall, grad: &Tensor, [by_x, by_weight, by_bias]: Gradients) -> Result<()> {
    let geometry = conv.geometry()?;
    if let Some(mut by_x) = by_x {
        let wide = |tensor| widened_for_sum(tensor, geometry.filters * conv.kernel[0] * conv.kernel[1]);
        let (Window { stride, padding, dilation }, sides) = (conv.window, &geometry.input_sizes()[2..]);
        let tensors = [&wide(grad)?, &wide(conv.weight)?];
        by_x.f_copy_(&dgrad(tensors, sides, [&stride, &padding, &dilation], conv.groups)?)?;
    }
    if let Some(mut by_weight) = by_weight {
        by_weight.f_copy_(&weight_gradient(conv, &geometry, grad)?)?;
    }
    if let Some(mut by_bias) = by_bias {
        // Some samples at a time, since libtorch converts before it adds.
        let samples = grad.f_split(((1 << 20) * geometry.batch / grad.numel() as i64).max(1), 0)?;
        let sums = samples.iter().map(|grad| grad.f_sum_dim_intlist(&[0, 2, 3][..], false, Kind::Double));
        by_bias.f_copy_(&sums.reduce(|total, sum| total?.f_add(&sum?)).expect("the batch is not empty")?)?;
    }
    Ok(())
}
