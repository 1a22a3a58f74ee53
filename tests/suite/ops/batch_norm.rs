use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::{BatchNormOptions, batch_norm, f_batch_norm, f_batch_norm_eval};

use crate::cases::{self, Results, random_gradient};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{
    as_f64, assert_close, assert_error, assert_within, expand, leaf, on_each_device, random, values,
};

/// The first value may be far from the rest, as a zero border is.
#[expand(on_each_device)]
#[rstest]
fn a_mean_of_1000_keeps_its_accuracy(
    device: Device,
    #[values([64, 3, 50, 50], [4, 3, 5, 5])] shape: [i64; 4],
    #[values(false, true)] outlier: bool,
) {
    let mut case = cases::batch_norm(&shape, 1, "affine");
    case.inputs[0].mean = 1000.0;
    for (name, layout) in [LAYOUTS[0], LAYOUTS[2]] {
        let inputs = arranged(&case.tensors(Kind::Float, device, 0), layout);
        if outlier {
            let _ = inputs[0].detach().select(0, 0).select(1, 0).select(1, 0).zero_();
        }
        let exact: Vec<_> = inputs.iter().map(|input| leaf(&as_f64(input))).collect();
        let expected = Results::of((case.reference)(&exact, None), &exact, random_gradient);
        let got = case.run(&inputs);
        assert_close(name, &got.outputs[2], &expected.outputs[2]);
        // f32 holds the mean itself only to 3e-5.
        got.named().zip(expected.named()).for_each(|((what, a), (_, b))| assert_within(&what, a, b, 5e-5));
    }
}

#[expand(on_each_device)]
#[rstest]
fn a_constant_channel_has_no_variance(device: Device) {
    let (y, mean, var) =
        batch_norm(&Tensor::full([999, 1], 1234.5, (Kind::Float, device)), None, None, Default::default());
    assert_eq!([values(&y.abs().max()), values(&mean), values(&var)], [[0.0], [1234.5], [0.0]]);
}

#[expand(on_each_device)]
#[rstest]
fn parameters_may_be_f32_beside_a_half_input(
    device: Device,
    #[values("affine residual relu", "eval affine")] features: &str,
    #[values(Kind::Half, Kind::BFloat16)] kind: Kind,
) {
    let case = cases::batch_norm(&[6, 8, 5, 4], 1, features);
    let inputs = case.tensors(Kind::Float, device, 0);
    let inputs: Vec<_> =
        inputs.iter().map(|t| leaf(&t.to_kind(if t.dim() == 1 { Kind::Float } else { kind }))).collect();
    let results = case.check("mixed", &inputs);
    assert!(results.outputs[1..].iter().all(|statistic| statistic.kind() == Kind::Float));
    assert!(results.gradients.iter().zip(&inputs).all(|(gradient, input)| gradient.kind() == input.kind()));
}

#[expand(on_each_device)]
#[rstest]
fn bad_arguments_are_named(device: Device) {
    let (x, plain) = (random(&[1, 3, 1, 1], 0, Kind::Float, device), BatchNormOptions::default());
    let train = |x: &Tensor, options| f_batch_norm(x, None, None, options);
    assert_error(
        train(&x, plain),
        &["tch_ops::batch_norm", "more than one value per channel", "[1, 3, 1, 1]"],
    );
    assert_error(train(&x.view(3), plain), &["`x`", "got [3]"]);
    for channel_dim in [4, -5, i64::MIN] {
        assert_error(train(&x, BatchNormOptions { channel_dim, ..plain }), &["`channel_dim`", "4 axes"]);
    }
    for eps in [-1.0, f64::NAN] {
        assert_error(train(&x, BatchNormOptions { eps, ..plain }), &["`eps`", "0 or more"]);
    }
    let ones = x.view(3).ones_like();
    assert_error(f_batch_norm_eval(&x, None, None, &ones, &Tensor::new(), plain), &["`var`"]);
    assert_close(
        "one value in evaluation",
        &f_batch_norm_eval(&x, None, None, &ones, &ones, plain).unwrap(),
        &(&x - 1),
    );
}

#[expand(on_each_device)]
#[rstest]
fn relu6_has_no_slope_at_its_corners_and_keeps_nan(device: Device) {
    let column = |values: &[f64]| Tensor::from_slice(values).to_kind(Kind::Float).to(device);
    let x = leaf(&column(&[-1.0, 0.0, 3.0, 6.0, 7.0, f64::INFINITY, f64::NAN]).view([-1, 1]));
    let y = tch_ops::batch_norm_eval_relu6(&x, None, None, &column(&[0.0]), &column(&[1.0]), 0.0, 1);
    y.sum(None).backward();
    assert_eq!(values(&y.nan_to_num(-1.0, None, None)), [0.0, 0.0, 3.0, 6.0, 6.0, 6.0, -1.0]);
    assert_eq!(values(&x.grad()), [0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
}
