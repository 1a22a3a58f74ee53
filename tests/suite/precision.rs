//! TF32, and values that are not finite, in the kernels under `matmul`, `conv2d` and `shift_conv2d`.

use rstest::rstest;

use tch::{Kind, Tensor};
use tch_ops::cuda::Tf32;

use crate::cases::{self, Case};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{CUDA, as_f64, assert_close, assert_within, own_gpu, random, share_gpu};

/// Just below 1 + 2^-10, which TF32 holds: rounding adds 2^-13 to each operand, and cutting off would take 7 times that.
#[rstest]
#[case::matmul(cases::matmul(&[136, 64], &[64, 72]))]
#[case::matmul_odd(cases::matmul(&[135, 63], &[63, 71]))]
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
