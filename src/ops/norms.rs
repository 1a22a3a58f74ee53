//! Layer norm and group norm, as composites of expressions.

use tch::Tensor;

use super::map::{f_map, f_map_reduce};
use super::{Builtin, panicking};
use crate::dispatch::{Args, Dim, Operator};
use crate::error::require;
use crate::tensor::check::{self, widened};
use crate::tensor::layout::Layout;
use crate::tensor::views::{followed_by_axes, unflatten};
use crate::{Activation, Result};

/// `(x - mean) / sqrt(var + eps) * weight + bias`, with the mean and the biased variance along the one axis `dim`.
///
/// With `dim` 1 it is ConvNeXt's norm over an image's channels. The weight and the bias have one value for each place
/// along that axis, and may be f32 beside a half input. Channels-last in gives channels-last out.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 5.0, 3.0, 2.0]).view([2, 2]);
/// let y = tch_ops::f_layer_norm(&x, None, None, 0.0, -1)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [-1., 1., 1., -1.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_layer_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
    dim: i64,
) -> Result<Tensor> {
    LayerNorm::call_one(&[x.into(), weight.into(), bias.into(), eps.into(), dim.into()])
}
panicking!(layer_norm = f_layer_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64, dim: i64) -> Tensor);

/// `activation((x - mean) / sqrt(var + eps) * weight + bias)`, with statistics for each sample and group of channels.
///
/// `x` is `[N, C, …]`. The weight and the bias are `[C]`, and may be f32 beside a half input. Channels-last in gives
/// channels-last out.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 5.0, 3.0, 2.0]).view([1, 4]);
/// let y = tch_ops::f_group_norm(&x, 2, None, None, 0.0, tch_ops::Activation::Relu)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [0., 1., 1., 0.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_group_norm(
    x: &Tensor,
    groups: i64,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
    activation: Activation,
) -> Result<Tensor> {
    GroupNorm::call_one(&[x.into(), groups.into(), weight.into(), bias.into(), eps.into(), activation.into()])
}
panicking!(group_norm = f_group_norm(x: &Tensor, groups: i64, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64, activation: Activation) -> Tensor);

/// Normalises `x` over `axes`. `place` makes a parameter of `count` values broadcast against it.
fn normalise(
    args: &Args,
    x: &Tensor,
    axes: &[i64],
    count: &Dim,
    place: impl Fn(&Tensor) -> Result<Tensor>,
    activation: Activation,
) -> Result<Tensor> {
    let (kind, eps) = (x.f_kind()?, check::eps(args)?);
    require!(eps.is_finite(), "eps", "a finite number", eps);
    let [weight, bias] = ["weight", "bias"].map(|name| check::parameter(args, name, kind, count.clone()));
    let parameters = [('*', weight?), ('+', bias?)];

    // The deviations get a pass of their own, since the mean of the squares cancels where the mean is large.
    let x = widened(x)?;
    let mean = f_map_reduce("a", &[&x], "mean", axes, true)?;
    let var = f_map_reduce("(a - b) * (a - b)", &[&x, &mean], "mean", axes, true)?;
    let (mut y, mut inputs) = (format!("(a - b) * rsqrt(c + {eps:e})"), vec![x, mean, var]);
    for (operation, parameter) in parameters {
        if let Some(parameter) = parameter {
            y = format!("{y} {operation} {}", ['d', 'e'][inputs.len() - 3]);
            inputs.push(place(&widened(parameter)?)?);
        }
    }
    Ok(f_map(&activation.around(&y), &inputs)?.f_to_kind(kind)?)
}

pub struct LayerNorm;

impl Operator for LayerNorm {
    const SCHEMA: &str =
        "tch_ops::layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps=1e-05, int dim=-1) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (x, dim) = (args.tensor("x")?, args.int("dim")?);
        let shape = check::floating_shape("x", x, 1.., "of one axis or more")?.1;
        let rank = shape.len() as i64;
        require!((-rank..rank).contains(&dim), "dim", "one of the {rank} axes of `x`", dim);
        let axis = dim.rem_euclid(rank) as usize;
        let place = |parameter: &Tensor| followed_by_axes(parameter, shape.len() - 1 - axis);
        Ok(vec![normalise(args, x, &[dim], &shape[axis], place, Activation::None)?])
    }
}

pub struct GroupNorm;

impl Operator for GroupNorm {
    const SCHEMA: &str = "tch_ops::group_norm(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps=1e-05, \
                          str activation=\"none\") -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (x, groups) = (args.tensor("x")?, args.int("groups")?);
        let shape = check::floating_shape("x", x, 2.., "[N, C, …]")?.1;
        let (channels, rank, layout) = (shape[1].get()?, shape.len() as i64, Layout::of(x)?);
        check::divides_channels(groups, channels)?;

        // With its axes in the order of memory, and that of the channels split in two.
        let axis = if layout == Layout::ChannelsLast { rank - 1 } else { 1 };
        let split = [groups, channels / groups].map(Dim::from);
        let grouped = unflatten(&layout.view(x)?, axis, &split)?;
        let within_a_group: Vec<_> = (1..=rank).filter(|&other| other != axis).collect();
        let place = |parameter: &Tensor| {
            followed_by_axes(&unflatten(parameter, 0, &split)?, (rank - 1 - axis) as usize)
        };
        let y = normalise(args, &grouped, &within_a_group, &shape[1], place, Activation::of(args)?)?;
        Ok(vec![y.f_flatten(axis, axis + 1)?.f_movedim(axis, 1)?])
    }
}
