use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::dispatch::{Handle, Value};
use tch_ops::{Activation, Autocast};

use crate::cases::{self, Case, Results, geometry, random_gradient};
use crate::support::{CPU, assert_error, assert_within, expand, leaf, on_each_device};

fn pointwise_with_norm(features: &str) -> Case {
    cases::conv_batch_norm(&[8, 1, 50], 4, geometry(&[[1, 1, 0, 1]], 1), features)
}

/// f32 holds values near 1000 to 3e-5, and so does their mean.
#[expand(on_each_device)]
#[rstest]
#[case::layer_norm(cases::layer_norm(&[6, 300], 1, "affine"))]
#[case::layer_norm_of_an_image(cases::layer_norm(&[2, 300, 4, 6], 1, "affine"))]
#[case::group_norm(cases::group_norm(&[3, 8, 9, 10], 2, "affine silu"))]
#[case::group_norm_of_features(cases::group_norm(&[3, 600], 2, "affine"))]
#[case::batch_norm_act(cases::batch_norm_act(&[30, 4, 20], 1, "affine gelu"))]
#[case::conv_batch_norm(pointwise_with_norm("affine"))]
fn a_large_mean_costs_only_its_rounding(device: Device, #[case] mut case: Case) {
    case.inputs[0].mean = 1000.0;
    let inputs = case.tensors(Kind::Float, device, 0);
    let (got, expected) = (case.run(&inputs), case.expected(&inputs, None, random_gradient));
    assert_within("output", &got.outputs[0], &expected.outputs[0], 2e-4);
    assert_within("gradient", &got.gradients[0], &expected.gradients[0], 2e-4);
}

#[expand(on_each_device)]
#[rstest]
#[case::layer_norm(cases::layer_norm(&[2, 6, 5, 4], 1, "affine"), 1)]
#[case::group_norm(cases::group_norm(&[2, 6, 5, 4], 3, "affine gelu"), 1)]
#[case::batch_norm_act(cases::batch_norm_act(&[2, 6, 5, 4], 1, "affine hardswish"), 1)]
#[case::conv_batch_norm(cases::conv_batch_norm(&[4, 3, 30], 6, geometry(&[[3, 1, 1, 1]], 1), "affine silu"), 2)]
fn parameters_stay_in_f32_beside_halves(
    device: Device,
    #[case] case: Case,
    #[case] halves: usize,
    #[values(false, true)] under_autocast: bool,
) {
    let mut inputs = case.tensors(Kind::Float, device, 0);
    inputs[..halves].iter_mut().for_each(|input| *input = leaf(&input.to_kind(Kind::BFloat16)));
    let guard = under_autocast.then(|| Autocast::enable(device, Kind::BFloat16).unwrap());
    let outputs = (case.call)(&inputs).unwrap();
    drop(guard);
    let got = Results::of(outputs, &inputs, random_gradient);
    got.assert_identical(&case.run(&inputs));
    assert_eq!(got.outputs[0].kind(), Kind::BFloat16);
    assert!(got.outputs[1..].iter().chain(&got.gradients[halves..]).all(|wide| wide.kind() == Kind::Float));
    let expected = case.expected(&inputs, None, |index, _| random_gradient(index, &got.outputs[index]));
    for ((name, got), (_, expected)) in got.named().zip(expected.named()) {
        assert_within(&name, got, expected, 1.6e-2);
    }
}

/// A mean that is off by one rounding would be multiplied by `1 / sqrt(eps)`.
#[expand(on_each_device)]
#[rstest]
#[case::rows(cases::layer_norm(&[3, 300], 1, ""))]
#[case::columns(cases::layer_norm(&[2, 300, 6], 1, ""))]
#[case::groups(cases::group_norm(&[2, 6, 7, 11], 2, ""))]
fn equal_values_become_zeros(device: Device, #[case] mut case: Case) {
    (case.inputs[0].mean, case.inputs[0].deviation) = (1000.1, 0.0);
    let y = (case.call)(&case.tensors(Kind::Float, device, 0)).unwrap().remove(0);
    assert_eq!(y.abs().max().double_value(&[]), 0.0);
}

#[expand(on_each_device)]
#[rstest]
fn given_statistics_come_back_as_copies(device: Device) {
    let case = cases::batch_norm_act(&[4, 3], 1, "eval");
    let inputs = case.tensors(Kind::Float, device, 0);
    for (returned, given) in (case.call)(&inputs).unwrap()[1..].iter().zip(&inputs[1..]) {
        assert!(
            returned.equal(given) && returned.data_ptr() != given.data_ptr() && !returned.requires_grad()
        );
    }
}

#[test]
fn bad_arguments_are_named() {
    let ones = |shape: &[i64]| Tensor::ones(shape, (Kind::Float, CPU));
    let (x, none) = (ones(&[2, 6, 5]), Activation::None);
    assert_error(tch_ops::f_layer_norm(&x, None, None, 1e-5, 3), &["tch_ops::layer_norm", "`dim`", "got 3"]);
    assert_error(tch_ops::f_layer_norm(&x, None, None, f64::NAN, 1), &["`eps`", "got NaN"]);
    assert_error(tch_ops::f_layer_norm(&ones(&[]), None, None, 1e-5, 0), &["`x`", "got []"]);
    assert_error(
        tch_ops::f_group_norm(&x, 4, None, None, 1e-5, none),
        &["tch_ops::group_norm", "`groups`", "got 4"],
    );
    assert_error(
        tch_ops::f_conv_batch_norm(&ones(&[1, 6, 5]), &x, None, None, None, &Default::default(), 1e-5),
        &["tch_ops::conv_batch_norm: argument `x`", "more than one value per channel"],
    );
    let call = |name, arguments: &[Value]| Handle::find(name).unwrap().call(arguments);
    let mean_alone = [(&x).into(), Value::None, Value::None, ones(&[6]).into()];
    assert_error(
        call("tch_ops::batch_norm_act", &mean_alone),
        &["`var`", "both `mean` and `var`, or neither"],
    );
    let unknown = [(&x).into(), 2.into(), Value::None, Value::None, 1e-5.into(), "mish".into()];
    assert_error(call("tch_ops::group_norm", &unknown), &["`activation`", "relu6, silu", "got \"mish\""]);
}
