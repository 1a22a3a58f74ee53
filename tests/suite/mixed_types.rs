//! Where tensors of different types may meet.

use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::{Autocast, f_add, mul};

use crate::cases::{self, Case, Results, random_gradient};
use crate::support::{CPU, KINDS, assert_error, expand, leaf, on_each_device, values};

#[expand(on_each_device)]
#[rstest]
fn two_0d_tensors_promote_as_in_pytorch(device: Device) {
    for (first, second) in KINDS.into_iter().flat_map(|first| KINDS.map(|second| (first, second))) {
        for place in [device, CPU] {
            let a = leaf(&Tensor::from(2.0).to_kind(first).to(device));
            let b = leaf(&Tensor::from(49152.0).to_kind(second).to(place));
            let (got, expected) = (mul(&a, &b), &a * &b);
            assert_eq!(
                (got.kind(), got.device(), values(&got)),
                (expected.kind(), device, values(&expected))
            );
            got.backward();
            assert_eq!(
                [a.grad(), b.grad()].map(|by| (by.kind(), values(&by)[0])),
                [(first, 49152.), (second, 2.)]
            );
        }
    }
}

/// The inputs that are `low` come from a convolution. All should be computed as if they had the type `common`.
#[expand(on_each_device)]
#[rstest]
#[case::add(cases::elementwise("add", &[&[2, 3, 8], &[8]]), &[0], Kind::Float)]
#[case::sub(cases::elementwise("sub", &[&[2, 3, 8], &[8]]), &[1], Kind::Float)]
#[case::mul(cases::elementwise("mul", &[&[2, 3, 8], &[8]]), &[0], Kind::Float)]
#[case::pow(cases::elementwise("pow", &[&[2, 3, 8], &[8]]), &[1], Kind::Float)]
#[case::both_low(cases::elementwise("add", &[&[2, 3, 8], &[8]]), &[0, 1], Kind::BFloat16)]
#[case::map(cases::map([&[2, 3, 8], &[3, 1], &[8]]), &[0, 2], Kind::Float)]
#[case::map_reduce(cases::map_reduce([&[2, 3, 8], &[3, 1], &[8]], "max", &[1]), &[1], Kind::Float)]
#[case::irnn(cases::irnn(&[2, 2, 3, 8]), &[0], Kind::BFloat16)]
#[case::residual(cases::batch_norm(&[2, 8, 3, 3], 1, "residual relu"), &[0], Kind::BFloat16)]
#[case::low_residual(cases::batch_norm(&[2, 8, 3, 3], 1, "residual"), &[1], Kind::Float)]
fn under_autocast_halves_meet_f32(
    device: Device,
    #[case] case: Case,
    #[case] low: &[usize],
    #[case] common: Kind,
) {
    let mut inputs = case.tensors(Kind::Float, device, 0);
    low.iter().for_each(|&index| inputs[index] = leaf(&inputs[index].to_kind(Kind::BFloat16)));
    let guard = Autocast::enable(device, Kind::BFloat16).unwrap();
    let outputs = (case.call)(&inputs).unwrap();
    drop(guard);
    let mut expected = case.run(&inputs.iter().map(|input| leaf(&input.to_kind(common))).collect::<Vec<_>>());
    expected.gradients.iter_mut().zip(&inputs).for_each(|(by, input)| *by = by.to_kind(input.kind()));
    Results::of(outputs, &inputs, random_gradient).assert_identical(&expected);
}

#[expand(on_each_device)]
#[rstest]
fn a_scalar_does_not_widen_and_without_autocast_nothing_does(device: Device) {
    let x = Tensor::ones([3], (Kind::BFloat16, device));
    assert_error(f_add(&x, &x.to_kind(Kind::Float)), &["`b`", "BFloat16", "got Float"]);
    let _autocast = Autocast::enable(device, Kind::BFloat16).unwrap();
    for place in [CPU, device] {
        let y = mul(&Tensor::from(3f32).to(place), &x);
        assert_eq!((y.kind(), values(&y)), (Kind::BFloat16, vec![3.0; 3]));
    }
}
