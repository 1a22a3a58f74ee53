//! Cases of the convolutions of any rank, and of the norms with any activation.

use tch::Tensor;
use tch_ops::{Activation, BatchNormActOptions, BatchNormOptions};

use super::case::Input;
use super::{Case, Exact, data, parameter};
use crate::reference::{self, Geometry};

/// The activation that `features` names, if any.
fn activation_in(features: &str) -> Activation {
    features.split(' ').find_map(|word| word.parse().ok()).unwrap_or_default()
}

/// Weights this much larger than usual take values past the corners at 3 and 6.
fn gain(activation: Activation) -> f64 {
    if matches!(activation, Activation::Relu6 | Activation::Hardswish) { 4.0 } else { 1.0 }
}

/// Along each axis: the kernel's side, the stride, the padding, the dilation, and for a transposed one the output padding.
pub fn geometry<const N: usize>(axes: &[[i64; N]], groups: i64) -> Geometry {
    let along = |index: usize| axes.iter().map(|axis| axis.get(index).copied().unwrap_or(0)).collect();
    let [kernel, stride, padding, dilation, output_padding] = [0, 1, 2, 3, 4].map(along);
    Geometry { kernel, stride, padding, dilation, output_padding, groups }
}

/// x, the weight and, if `features` holds those words, the `bias` and the `residual`.
fn conv_inputs(shape: &[i64], filters: i64, geometry: &Geometry, features: &str) -> Vec<Input> {
    let weight = [&[filters, shape[1] / geometry.groups], &geometry.kernel[..]].concat();
    let deviation = (weight[1..].iter().product::<i64>() as f64).powf(-0.5) * gain(activation_in(features));
    let mut inputs = vec![data(shape), parameter(&weight, deviation)];
    inputs.extend(features.contains("bias").then(|| parameter(&[filters], 0.5)));
    let output = [&[shape[0], filters], &geometry.output_sides(&shape[2..])[..]].concat();
    inputs.extend(features.contains("residual").then(|| data(&output)));
    inputs
}

/// `features` holds any of `bias`, `residual` and an activation's name.
pub fn conv(shape: &[i64], filters: i64, geometry: Geometry, features: &str) -> Case {
    let ([bias, residual], activation) =
        (["bias", "residual"].map(|word| features.contains(word)), activation_in(features));
    let options = geometry.options().activation(activation);
    let case = Case::new(
        "conv",
        conv_inputs(shape, filters, &geometry, features),
        move |t| tch_ops::f_conv(&t[0], &t[1], bias.then(|| &t[2]), t.last().filter(|_| residual), &options),
        move |t, _| {
            let y = reference::conv(&t[0], &t[1], bias.then(|| &t[2]), &geometry);
            reference::activate(&y, t.last().filter(|_| residual), activation)
        },
    );
    let is_linear_in_pieces = matches!(activation, Activation::None | Activation::Relu | Activation::Relu6);
    Case { autocast: true, exact: if is_linear_in_pieces { Exact::Always } else { Exact::Never }, ..case }
}

pub fn conv_transpose(shape: &[i64], filters: i64, geometry: Geometry, bias: bool) -> Case {
    let weight = [&[shape[1], filters / geometry.groups], &geometry.kernel[..]].concat();
    let mut inputs = vec![data(shape), parameter(&weight, 0.3)];
    inputs.extend(bias.then(|| parameter(&[filters], 0.5)));
    let options = geometry.transposed_options();
    let case = Case::new(
        "conv_transpose",
        inputs,
        move |t| tch_ops::f_conv_transpose(&t[0], &t[1], t.get(2), &options),
        move |t, _| reference::conv_transpose(&t[0], &t[1], t.get(2), &geometry),
    );
    Case { autocast: true, ..case }
}

const EPS: f64 = 0.01;

fn three(outputs: (Tensor, Tensor, Tensor)) -> Vec<Tensor> {
    <[_; 3]>::from(outputs).into()
}

/// A norm's weight and bias, if `features` holds `affine`.
fn affine_inputs(channels: i64, features: &str) -> Vec<Input> {
    let deviations = [gain(activation_in(features)), 0.5].into_iter().filter(|_| features.contains("affine"));
    deviations.map(|deviation| parameter(&[channels], deviation)).collect()
}

/// `features` holds any of `affine`, `residual` and an activation's name. The inputs are x, the weight, the scale and
/// the offset, and the residual.
pub fn conv_batch_norm(shape: &[i64], filters: i64, geometry: Geometry, features: &str) -> Case {
    let ([affine, residual], activation) =
        (["affine", "residual"].map(|word| features.contains(word)), activation_in(features));
    let mut inputs = conv_inputs(shape, filters, &geometry, features);
    inputs.splice(2..2, affine_inputs(filters, features));
    let options = geometry.options().activation(activation);
    let call = move |t: &[Tensor]| {
        let ([scale, offset], residual) =
            ([2, 3].map(|i| affine.then(|| &t[i])), t.last().filter(|_| residual));
        tch_ops::f_conv_batch_norm(&t[0], &t[1], scale, offset, residual, &options, EPS).map(three)
    };
    let reference = move |t: &[Tensor], _: Option<&Tensor>| {
        let ([scale, offset], y) =
            ([2, 3].map(|i| affine.then(|| &t[i])), reference::conv(&t[0], &t[1], None, &geometry));
        let [y, mean, var] =
            reference::batch_norm(&y, scale, offset, BatchNormOptions { eps: EPS, ..Default::default() });
        vec![reference::activate(&y, t.last().filter(|_| residual), activation), mean, var]
    };
    Case {
        operator: "conv_batch_norm",
        inputs,
        call: Box::new(call),
        reference: Box::new(reference),
        twice_differentiable: false,
        autocast: true,
        has_free_batch: true,
        exact: Exact::Never,
        reads_output: false,
    }
}

/// `features` are those of [`super::batch_norm`], which makes the inputs, with any activation's name for `relu`.
pub fn batch_norm_act(shape: &[i64], channel_dim: i64, features: &str) -> Case {
    let ([eval, affine, residual], activation) =
        (["eval", "affine", "residual"].map(|word| features.contains(word)), activation_in(features));
    let mut plain = super::batch_norm(shape, channel_dim, &features.replace("relu", ""));
    let first_affine = if eval { 3 } else { 1 };
    if affine {
        plain.inputs[first_affine].deviation = gain(activation);
    }
    let call = move |t: &[Tensor]| {
        let options = BatchNormActOptions::default().eps(EPS).channel_dim(channel_dim).activation(activation);
        let options = if eval { options.statistics(&t[1], &t[2]) } else { options };
        let [weight, bias] = [0, 1].map(|i| affine.then(|| &t[first_affine + i]));
        tch_ops::f_batch_norm_act(&t[0], weight, bias, t.last().filter(|_| residual), options).map(three)
    };
    let reference = move |t: &[Tensor], _: Option<&Tensor>| {
        let mut outputs = (plain.reference)(t, None);
        outputs[0] = reference::activate(&outputs[0], None, activation);
        outputs.extend(t[1..first_affine].iter().map(Tensor::detach));
        outputs
    };
    Case { operator: "batch_norm_act", call: Box::new(call), reference: Box::new(reference), ..plain }
}

/// `features` may hold `affine`.
pub fn layer_norm(shape: &[i64], dim: i64, features: &str) -> Case {
    let mut inputs = vec![Input { mean: 0.5, ..data(shape) }];
    inputs.extend(affine_inputs(shape[dim.rem_euclid(shape.len() as i64) as usize], features));
    let case = Case::new(
        "layer_norm",
        inputs,
        move |t| tch_ops::f_layer_norm(&t[0], t.get(1), t.get(2), EPS, dim),
        move |t, _| reference::layer_norm(&t[0], t.get(1), t.get(2), EPS, dim),
    );
    Case { exact: Exact::Never, twice_differentiable: false, ..case }
}

/// `features` holds any of `affine` and an activation's name.
pub fn group_norm(shape: &[i64], groups: i64, features: &str) -> Case {
    let (mut inputs, activation) = (vec![Input { mean: 0.5, ..data(shape) }], activation_in(features));
    inputs.extend(affine_inputs(shape[1], features));
    let case = Case::new(
        "group_norm",
        inputs,
        move |t| tch_ops::f_group_norm(&t[0], groups, t.get(1), t.get(2), EPS, activation),
        move |t, _| {
            let y = t[0].contiguous().group_norm(groups, t.get(1), t.get(2), EPS, false);
            reference::activate(&y, None, activation)
        },
    );
    Case { exact: Exact::Never, twice_differentiable: false, ..case }
}
