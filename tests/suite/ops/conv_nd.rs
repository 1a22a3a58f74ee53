use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::cuda::Tf32;
use tch_ops::inspect::{Gpu, Inspector};
use tch_ops::{Activation, ConvOptions, ConvTransposeOptions};

use crate::cases::{self, Case, geometry};
use crate::configs::{both_passes, with_each_config};
use crate::generic::{arranged, channels_last};
use crate::support::{
    CPU, CUDA, assert_error, assert_within, expand, leaf, on_each_device, random, share_gpu, values,
};

fn ones(shape: &[i64]) -> Tensor {
    Tensor::ones(shape, (Kind::Float, CPU))
}

#[expand(on_each_device)]
#[rstest]
#[case::relu(Activation::Relu, [0., 0., 0., 3., 6., 7.], [0., 0., 0., 1., 1., 1.])]
#[case::relu6(Activation::Relu6, [0., 0., 0., 3., 6., 6.], [0., 0., 0., 1., 0., 0.])]
#[case::hardswish(Activation::Hardswish, [0., 0., 0., 3., 6., 7.], [0., 0., 0.5, 1., 1., 1.])]
fn an_activation_has_pytorchs_slope_at_its_corners(
    device: Device,
    #[case] activation: Activation,
    #[case] expected: [f64; 6],
    #[case] slopes: [f64; 6],
) {
    let x = leaf(&Tensor::from_slice(&[-4.0, -3.0, 0.0, 3.0, 6.0, 7.0]).view([1, 1, 6]).to(device));
    let (weight, options) =
        (x.detach().narrow(2, 0, 1).ones_like(), ConvOptions::default().activation(activation));
    let y = tch_ops::conv(&x, &weight, None, None, &options);
    let gradient = grad(&[&y], &[y.ones_like()], &[&x], Retain::Nothing).unwrap().remove(0).unwrap();
    assert_eq!((values(&y), values(&gradient)), (expected.into(), slopes.into()));
}

#[expand(on_each_device)]
#[rstest]
#[case::dense(cases::conv(&[2, 4, 3, 4, 5], 6, geometry(&[[3, 1, 1, 1]; 3], 1), ""))]
#[case::depthwise(cases::conv(&[2, 4, 3, 4, 5], 4, geometry(&[[3, 1, 1, 1]; 3], 4), "bias relu"))]
#[case::transposed(cases::conv_transpose(&[2, 4, 3, 4, 5], 6, geometry(&[[2, 2, 0, 1]; 3], 2), false))]
fn a_volume_keeps_its_layout(device: Device, #[case] case: Case) {
    let inputs = case.tensors(Kind::Float, device, 0);
    assert!((case.call)(&inputs).unwrap()[0].is_contiguous());
    assert!((case.call)(&arranged(&inputs, channels_last)).unwrap()[0].movedim(1, -1).is_contiguous());
}

#[test]
fn one_number_serves_every_axis() {
    let (x, weight) = (ones(&[1, 2, 5, 6, 7]), ones(&[2, 2, 3, 3, 3]));
    let options = ConvOptions::default().stride([2]).padding([1]);
    assert_eq!(tch_ops::conv(&x, &weight, None, None, &options).size(), [1, 2, 3, 3, 4]);
    let options = ConvTransposeOptions::default().stride([2]).output_padding([1]);
    assert_eq!(tch_ops::conv_transpose(&x, &weight, None, &options).size(), [1, 2, 12, 14, 16]);
}

/// The dense kernels may round to TF32, which a depthwise convolution must not.
#[rstest]
#[cfg_attr(not(cuda), ignore = "needs the kernels")]
#[case::line(cases::conv(&[2, 8, 16], 16, geometry(&[[3, 1, 1, 1]], 8), ""))]
#[case::volume(cases::conv(&[2, 8, 4, 8, 8], 16, geometry(&[[3, 1, 1, 1]; 3], 8), ""))]
#[case::transposed(cases::conv_transpose(&[2, 8, 8, 8], 24, geometry(&[[4, 2, 1, 1]; 2], 8), false))]
#[case::transposed_volume(cases::conv_transpose(&[2, 8, 4, 4, 4], 8, geometry(&[[2, 2, 0, 1]; 3], 8), false))]
fn every_depthwise_form_takes_depthwise_kernels(#[case] case: Case) {
    let run = || Ok(case.run(&case.tensors(Kind::Float, CPU, 0)));
    let explanation = Inspector::new().simulate(Gpu::H100, Tf32::ON).run(run).unwrap().1;
    let has = |family| explanation.choices().any(|choice| choice.config().starts_with(family));
    assert!(has("depthwise") && !has("conv") && !has("gemm"), "{explanation}");
}

#[rstest]
#[cfg_attr(not(cuda), ignore = "needs the kernels")]
#[case::gemm(cases::conv(&[32, 64, 28, 28], 128, geometry(&[[1, 1, 0, 1]; 2], 1), "bias residual gelu"))]
#[case::batch_1(cases::conv(&[1, 128, 14, 14], 128, geometry(&[[3, 1, 1, 1]; 2], 1), "bias residual relu"))]
#[case::depthwise(cases::conv(&[2, 64, 14, 14], 64, geometry(&[[3, 1, 1, 1]; 2], 64), "bias silu"))]
fn a_convolution_and_its_ending_are_one_launch(#[case] case: Case) {
    let inputs = arranged(&case.tensors(Kind::BFloat16, CPU, 0), channels_last);
    let explanation = Inspector::new().simulate(Gpu::H100, Tf32::OFF).run(|| (case.call)(&inputs)).unwrap().1;
    assert_eq!(explanation.kernels().count(), 1, "{explanation}");
}

/// Training is the convolution, one kernel for both gradients, and the sum of wgrad's splits. With a norm, the forward
/// pass is the convolution, the sum of its statistics, and the norm.
#[test]
#[cfg_attr(not(cuda), ignore = "needs the kernels")]
fn a_large_depthwise_layer_makes_no_pass_for_its_derivative_or_its_statistics() {
    let (shape, geometry) = ([12, 144, 56, 56], || geometry(&[[3, 1, 1, 1]; 2], 144));
    let kernels = |case: Case, trains: bool| {
        let inputs = arranged(&case.tensors(Kind::BFloat16, CPU, 0), channels_last);
        let run = || match trains {
            true => Ok(both_passes(&case, &inputs, &inputs[0].detach())?.gradients),
            false => (case.call)(&inputs),
        };
        Inspector::new().simulate(Gpu::H100, Tf32::OFF).run(run).unwrap().1
    };
    let training = kernels(cases::conv(&shape, 144, geometry(), "bias silu"), true);
    assert_eq!(training.kernels().count(), 3, "{training}");
    let normalising = kernels(cases::conv_batch_norm(&shape, 144, geometry(), "affine silu"), false);
    assert_eq!(normalising.kernels().count(), 3, "{normalising}");
}

#[expand(on_each_device)]
#[rstest]
fn a_flat_activation_stops_a_nan(
    device: Device,
    #[values(Activation::Relu, Activation::Relu6)] activation: Activation,
) {
    let x = leaf(&channels_last(&Tensor::full([2, 4, 5, 9], -1, (Kind::Float, device))));
    let weight = leaf(&Tensor::ones([4, 1, 3, 3], (Kind::Float, device)));
    let options = ConvOptions::default().padding([1]).groups(4).activation(activation);
    let gradients = || {
        let y = tch_ops::f_conv(&x, &weight, None, None, &options)?;
        grad(&[&y], &[y.full_like(f64::NAN)], &[&x, &weight], Retain::Nothing)
    };
    with_each_config(&Inspector::new(), gradients, |_, got, explanation| {
        assert!(
            got.iter().flat_map(|gradient| values(gradient.as_ref().unwrap())).all(|value| value == 0.0),
            "{explanation}"
        );
    });
}

/// Each block's sums cover several tiles. Both convolutions copy their input.
#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn statistics_from_the_epilogue_survive_a_mean_of_1000(#[values(false, true)] is_depthwise: bool) {
    let _gpu = share_gpu();
    let x = channels_last(&(random(&[7, 128, 75, 77], 0, Kind::Float, CUDA) + 1000));
    let eye = |side| Tensor::eye(side, (Kind::Float, CUDA));
    let (weight, options) = match is_depthwise {
        true => {
            (eye(9).get(4).repeat(128).view([128, 1, 3, 3]), ConvOptions::default().padding([1]).groups(128))
        }
        false => (eye(128).view([128, 128, 1, 1]), ConvOptions::default()),
    };
    let (var, mean) = x.to_kind(Kind::Double).var_mean_correction(&[0, 2, 3][..], 0, false);
    with_each_config(
        &Inspector::new(),
        || tch_ops::f_conv_batch_norm(&x, &weight, None, None, None, &options, 0.0),
        |_, got, explanation| {
            assert_within(&format!("mean, {explanation}"), &got.1, &mean, 1e-6);
            assert_within(&format!("var, {explanation}"), &got.2, &var, 1e-4);
        },
    );
}

#[rstest]
#[case(&[2, 4, 9], &[6, 4], ConvOptions::default(), &["`weight`", "1 to 3 sides", "got [6, 4]"])]
#[case(&[2, 4, 9, 9], &[6, 4, 3], ConvOptions::default(), &["`x`", "[(N,) C, L]", "got [2, 4, 9, 9]"])]
#[case(&[2, 4, 9], &[6, 3, 3], ConvOptions::default(), &["`weight`", "4 channels in 1 groups", "got [6, 3, 3]"])]
#[case(&[2, 4, 9], &[6, 4, 0], ConvOptions::default(), &["`weight`", "no empty axis"])]
#[case(&[2, 4, 9], &[6, 1, 3], ConvOptions::default().groups(4), &["`weight`", "in 4 groups"])]
#[case(&[2, 4, 9], &[6, 4, 3], ConvOptions::default().groups(0), &["`groups`", "got 0"])]
#[case(&[2, 4, 9], &[6, 4, 3], ConvOptions::default().stride([1, 1]), &["`stride`", "got [1, 1]"])]
#[case(&[2, 4, 9], &[6, 4, 3], ConvOptions::default().stride([]), &["`stride`", "got []"])]
#[case(&[2, 4, 9], &[6, 4, 3], ConvOptions::default().padding([-1]), &["`padding`", "got [-1]"])]
#[case(&[2, 4, 9], &[6, 4, 3], ConvOptions::default().dilation([i64::MAX]), &["`dilation`"])]
#[case(&[2, 4, 9], &[6, 4, 3], ConvOptions::default().dilation([5]), &["`x`", "a window of 11", "got [9]"])]
fn a_bad_convolution_is_named(
    #[case] x: &[i64],
    #[case] weight: &[i64],
    #[case] options: ConvOptions,
    #[case] parts: &[&str],
) {
    let result = tch_ops::f_conv(&ones(x), &ones(weight), None, None, &options);
    assert_error(result, &[&["tch_ops::conv: argument"], parts].concat());
}

#[rstest]
#[case(&[6, 4, 3], ConvTransposeOptions::default(), &["`weight`", "[C, filters / groups, …]"])]
#[case(&[4, 6, 3], ConvTransposeOptions::default().output_padding([1]), &["`output_padding`", "got 1"])]
#[case(&[4, 6, 3], ConvTransposeOptions::default().padding([6]), &["`x`", "a padding of 6"])]
fn a_bad_transposed_convolution_is_named(
    #[case] weight: &[i64],
    #[case] options: ConvTransposeOptions,
    #[case] parts: &[&str],
) {
    let result = tch_ops::f_conv_transpose(&ones(&[2, 4, 9]), &ones(weight), None, &options);
    assert_error(result, &[&["tch_ops::conv_transpose: argument"], parts].concat());
}

#[test]
fn a_residual_does_not_broadcast() {
    let result = tch_ops::f_conv(
        &ones(&[2, 4, 9]),
        &ones(&[6, 4, 3]),
        None,
        Some(&ones(&[6, 7])),
        &Default::default(),
    );
    assert_error(result, &["`residual`", "[2, 6, 7]", "got [6, 7]"]);
}
