//! TF32, and values that are not finite, in the kernels under `matmul`, `conv2d` and `shift_conv2d`; and the
//! activations' approximations.

use rstest::rstest;

use tch::{Device, Kind, Tensor};
use tch_ops::cuda::Tf32;
use tch_ops::{Activation, BatchNormActOptions, ConvOptions};

use crate::cases::{self, Case};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{
    CUDA, as_f64, assert_close, assert_within, expand, leaf, on_each_device, own_gpu, random, share_gpu,
};

/// Just below 1 + 2^-10, which TF32 holds: rounding adds 2^-13 to each operand, and cutting off would take 7 times that.
/// Smaller products never reach the tensor cores.
#[rstest]
#[case::matmul(cases::matmul(&[264, 64], &[64, 200]))]
#[case::matmul_odd(cases::matmul(&[1035, 63], &[63, 1071]))]
#[case::conv(cases::conv2d(&[2, 64, 9, 9], 64, [3, 3], Default::default(), 1, ""))]
#[case::conv_narrow(cases::conv2d(&[2, 8, 9, 9], 8, [3, 3], Default::default(), 1, ""))]
#[case::shift_conv(cases::shift_conv2d(&[2, 16, 8, 8], 16, 0, [1, 1], None))]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn only_its_own_switch_allows_tf32_which_rounds(#[case] case: Case) {
    let _gpu = own_gpu();
    let filled = |value: f64| -> Vec<_> {
        let fill = |(i, input): (usize, &Tensor)| input.detach().full_like(if i < 2 { value } else { 0.0 });
        case.tensors(Kind::Float, CUDA, 0).iter().enumerate().map(fill).collect()
    };
    let (given, rounded) = (1.0 + 7.0 / 8192.0, 1.0 + 8.0 / 8192.0);
    for is_allowed in [false, true] {
        let is_matmul = case.operator == "matmul";
        let _tf32 =
            Tf32 { matmul: is_matmul == is_allowed, convolution: is_matmul != is_allowed }.enter().unwrap();
        let seen: Vec<_> = filled(if is_allowed { rounded } else { given }).iter().map(as_f64).collect();
        assert_within("y", &(case.call)(&filled(given)).unwrap()[0], &(case.reference)(&seen, None)[0], 3e-5);
    }
}

/// The kernels fill tiles with zeros, and zero times infinity must not reach a sum that never read it.
#[rstest]
#[case::groups(cases::conv2d_same(&[2, 16, 12, 16], 16, 3, 2, 4))]
#[case::stem(cases::conv2d_same(&[2, 3, 12, 16], 16, 3, 2, 1))]
#[case::dense(cases::conv2d_same(&[2, 72, 12, 16], 40, 3, 2, 1))]
#[case::shift_conv(cases::shift_conv2d(&[2, 24, 12, 16], 24, 1, [1, 1], None))]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn infinities_and_nan_reach_only_their_outputs(#[case] case: Case, #[values(0, 2)] layout: usize) {
    let _gpu = share_gpu();
    let spoil = |tensor: &Tensor| {
        for (sample, value) in [(0, f64::NAN), (1, f64::INFINITY)] {
            let _ = tensor.detach().get(sample).get(1).get(3).get(4).fill_(value);
        }
    };
    let inputs = arranged(&case.tensors(Kind::Half, CUDA, 0), LAYOUTS[layout].1);
    spoil(&inputs[0]);
    let incoming = |index, output: &Tensor| {
        let gradient =
            random(&output.size(), index as u64, Kind::Half, output.device()).to_kind(output.kind());
        spoil(&gradient);
        gradient
    };
    let exact = arranged(&inputs, as_f64);
    let expected = cases::Results::of((case.reference)(&exact, None), &exact, incoming);
    let got = cases::Results::of((case.call)(&inputs).unwrap(), &inputs, incoming);
    let marked = |tensor: &Tensor| tensor.detach().nan_to_num(20.0, 10.0, -10.0);
    assert_close("output", &marked(&got.outputs[0]), &marked(&expected.outputs[0]));
    assert_close("gradient", &marked(&got.gradients[0]), &marked(&expected.gradients[0]));
}

fn error(got: &Tensor, expected: &Tensor) -> f64 {
    ((got.to_kind(Kind::Double) - expected).norm() / expected.norm()).double_value(&[])
}

/// With `spread`, the values' exponents cover that many powers of two on either side.
#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn an_f32_product_is_within_twice_the_error_of_cublas(
    #[values(1, 16, 127, 128, 256, 1000, 4096, 100_000)] k: i64,
    #[values((0.0, 0.0), (1.0, 0.0), (0.0, 30.0))] mean_and_spread: (f64, f64),
) {
    let ((mean, spread), side, _gpu) = (mean_and_spread, if k > 4096 { 256 } else { 1024 }, share_gpu());
    let options = (Kind::Float, CUDA);
    let draw = |shape: [i64; 2]| {
        (Tensor::randn(shape, options) + mean) * ((Tensor::rand(shape, options) * 2.0 - 1.0) * spread).exp2()
    };
    let (a, b) = (draw([side, k]), draw([k, side]));
    let expected = a.to_kind(Kind::Double).matmul(&b.to_kind(Kind::Double));
    let [ours, theirs] = [tch_ops::matmul(&a, &b), a.matmul(&b)].map(|got| error(&got, &expected));
    println!("K {k}, mean {mean}, spread {spread}: ours {ours:.1e}, cuBLAS {theirs:.1e}");
    assert!(ours <= 2.0 * theirs);
}

/// An infinity has no low part, and the largest float must not be rounded up to one.
#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn an_f32_product_keeps_infinities_to_their_rows_and_columns() {
    let _gpu = share_gpu();
    let [a, b] = [0, 1].map(|seed| random(&[512, 512], seed, Kind::Float, CUDA).abs() / 8);
    let nan_with_a_low_payload = Tensor::from(f32::from_bits(0x7f80_0001));
    for (matrix, first) in [(&a, 0), (&b.tr(), 7)] {
        let values = [f32::INFINITY, f32::NEG_INFINITY, f32::MAX].map(Tensor::from);
        for (i, value) in (first..).zip(values.iter().chain([&nan_with_a_low_payload])) {
            matrix.get(i).get(40 + 9 * i).copy_(value);
        }
    }
    let (got, expected) = (tch_ops::matmul(&a, &b), as_f64(&a).matmul(&as_f64(&b)));
    // Each value counts by itself, whatever the size of the others.
    let marked = |tensor: &Tensor| as_f64(tensor).asinh().nan_to_num(3.0, 2.0, -2.0);
    assert_within("product", &marked(&got), &marked(&expected.to_kind(Kind::Float)), 2e-8);
}

/// A norm that changes nothing leaves only its activation. Each value counts by itself, also far out in the tail.
#[expand(on_each_device)]
#[rstest]
fn gelu_and_its_slope_are_exact_to_f32(device: Device) {
    let far = Tensor::from_slice(&[-1e30f32, -1e4, 1e4, 1e30]);
    let x = Tensor::cat(&[Tensor::linspace(-20, 20, 40_001, (Kind::Float, Device::Cpu)), far], 0)
        .view([1, 1, -1]);
    let (ours, exact) = (leaf(&x.to(device)), leaf(&as_f64(&x)));
    let [mean, var] = [0.0f32, 1.0].map(|value| Tensor::from_slice(&[value]).to(device));
    let options =
        BatchNormActOptions::default().statistics(&mean, &var).eps(0.0).activation(Activation::Gelu);
    let got = tch_ops::batch_norm_act(&ours, None, None, None, options).0;
    let expected = exact.gelu("none");
    [&got, &expected].into_iter().for_each(|y| y.sum(None).backward());
    let worst = |got: &Tensor, expected: &Tensor| {
        ((as_f64(got) - expected).abs() / (expected.abs() + 1)).max().double_value(&[])
    };
    assert!(worst(&got, &expected) < 4e-7 && worst(&ours.grad(), &exact.grad()) < 4e-7);
}

/// Halves get a shorter polynomial. Rounding alone gives up to 4.9e-4.
#[expand(on_each_device)]
#[rstest]
fn gelu_of_every_f16_is_within_five_eighths_of_a_unit(device: Device) {
    let bits = Tensor::arange(1 << 16, (Kind::Int, Device::Cpu)).to_kind(Kind::Int16);
    let x = bits.view_dtype(Kind::Half).nan_to_num(0.0, 0.0, 0.0).view([1, 64, 32, 32]);
    let identity = Tensor::eye(64, (Kind::Half, device)).view([64, 64, 1, 1]);
    let options = ConvOptions::default().activation(Activation::Gelu);
    let got = tch_ops::conv(&x.to(device), &identity, None, None, &options);
    let (expected, smallest_normal) = (as_f64(&x).gelu("none"), 2f64.powi(-14));
    let errors = (as_f64(&got) - &expected).abs() / expected.abs().clamp_min(smallest_normal);
    assert!(errors.max().double_value(&[]) < 0.625 / 1024.0, "{}", errors.max());
}
