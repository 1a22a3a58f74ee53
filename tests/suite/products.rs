//! The kernels under `matmul`, `conv2d` and `shift_conv2d`: shapes that reach each of them and their edges, on
//! Hopper's path and the portable one, with and without TF32.

use rstest::rstest;
use rstest_reuse::{apply, template};
use tch::{Device, Kind, Tensor};
use tch_ops::cuda::Tf32;

use crate::cases::{self, Case, random_gradient, window};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{
    CPU, CUDA, KINDS, as_f64, assert_close, assert_within, leaf, needs, passes_in_child, random,
};

#[template]
#[rstest]
#[case::matmul_tiles(cases::matmul(&[520, 200], &[200, 264]))]
#[case::matmul_odd(cases::matmul(&[129, 67], &[67, 133]))]
#[case::matmul_deep(cases::matmul(&[72, 4104], &[4104, 40]))]
#[case::matmul_many_tiles(cases::matmul(&[2056, 16], &[16, 2312]))]
#[case::matmul_linear(cases::matmul(&[3, 2, 40, 72], &[72, 136]))]
#[case::matmul_batches(cases::matmul(&[3, 1, 72, 64], &[1, 2, 64, 80]))]
#[case::matmul_attention(cases::matmul(&[6, 197, 64], &[6, 64, 197]))]
#[case::matmul_rank_6(cases::matmul(&[2, 1, 2, 1, 24, 16], &[3, 1, 2, 16, 24]))]
#[case::matmul_many_small(cases::matmul(&[100_000, 8, 8], &[100_000, 8, 8]))]
#[case::matmul_dot(cases::matmul(&[70_001], &[70_001]))]
#[case::matmul_row(cases::matmul(&[264], &[3, 264, 72]))]
#[case::matmul_column(cases::matmul(&[2, 300, 264], &[264]))]
#[case::matmul_inner_0(cases::matmul(&[2, 5, 0], &[0, 7]))]
#[case::matmul_inner_1(cases::matmul(&[136, 1], &[1, 72]))]
#[case::conv_dense(cases::conv2d(&[3, 64, 14, 14], 64, [3, 3], window([1, 1], [1, 1], [1, 1]), 1, "bias relu"))]
#[case::conv_odd_at_stride_2(cases::conv2d_same(&[2, 72, 15, 13], 136, 3, 2, 1))]
#[case::conv_unequal_strides(cases::conv2d(&[2, 40, 17, 19], 48, [3, 2], window([3, 2], [4, 0], [2, 3]), 1, ""))]
#[case::conv_pointwise(cases::conv2d(&[3, 72, 8, 12], 264, [1, 1], Default::default(), 1, "bias relu"))]
#[case::conv_pointwise_7(cases::conv2d_same(&[9, 136, 7, 7], 40, 1, 1, 1))]
#[case::conv_pointwise_stride(cases::conv2d_same(&[2, 64, 14, 15], 128, 1, 2, 1))]
#[case::conv_pointwise_odd(cases::conv2d_same(&[2, 35, 20, 21], 1, 1, 1, 1))]
#[case::conv_wide_groups(cases::conv2d_same(&[2, 128, 9, 10], 144, 3, 1, 2))]
#[case::conv_far_padding(cases::conv2d(&[1, 40, 3, 4], 40, [2, 1], window([9, 1], [130, 0], [1, 1]), 1, "bias"))]
#[case::conv_stem(cases::conv2d_same(&[2, 3, 38, 45], 64, 7, 2, 1))]
#[case::conv_patchify(cases::conv2d(&[2, 3, 24, 28], 96, [4, 4], window([4, 4], [0, 0], [1, 1]), 1, "bias"))]
#[case::conv_one_channel(cases::conv2d_same(&[3, 1, 28, 28], 10, 5, 1, 1))]
#[case::conv_narrow_dilated(cases::conv2d(&[2, 32, 36, 40], 32, [3, 3], window([1, 1], [2, 2], [2, 2]), 1, "bias relu"))]
#[case::conv_narrow_stride_and_dilation(cases::conv2d(&[2, 8, 23, 20], 8, [3, 3], window([2, 2], [0, 1], [2, 3]), 1, ""))]
#[case::conv_few_filters(cases::conv2d_same(&[1, 136, 19, 33], 3, 3, 1, 1))]
#[case::conv_groups_of_4(cases::conv2d_same(&[2, 128, 14, 28], 128, 3, 1, 32))]
#[case::conv_groups_of_3(cases::conv2d(&[3, 21, 40, 23], 14, [3, 3], window([2, 2], [0, 0], [1, 1]), 7, "bias"))]
#[case::conv_groups_of_16(cases::conv2d_same(&[21, 64, 7, 7], 64, 3, 2, 4))]
#[case::conv_long_row(cases::conv2d(&[1, 4, 1, 3001], 6, [1, 9], window([1, 1], [0, 4], [1, 1]), 1, "bias"))]
#[case::conv_many_samples(cases::conv2d_same(&[70_000, 2, 2, 2], 3, 3, 1, 1))]
#[case::conv_depthwise(cases::conv2d(&[2, 8, 9, 12], 8, [3, 3], window([1, 1], [1, 1], [1, 1]), 8, "bias relu"))]
#[case::shift_conv_few_filters(cases::shift_conv2d(&[3, 144, 9, 16], 16, 1, [1, 1], None))]
#[case::shift_conv_wide(cases::shift_conv2d(&[2, 72, 11, 24], 264, 2, [1, 1], None))]
#[case::shift_conv_reach_4(cases::shift_conv2d(&[3, 136, 20, 8], 40, 4, [1, 1], None))]
#[case::shift_conv_beyond_the_image(cases::shift_conv2d(&[2, 64, 7, 16], 24, 20, [1, 1], None))]
#[case::shift_conv_odd(cases::shift_conv2d(&[2, 37, 13, 15], 19, 1, [2, 1], None))]
#[case::shift_conv_border(cases::shift_conv2d(&[2, 40, 12, 16], 24, 2, [1, 2], Some([1, 2])))]
fn product_cases(#[case] case: Case) {}

/// With the second axis last in memory, which for a matrix means transposed.
fn turned(tensor: &Tensor) -> Tensor {
    if tensor.dim() == 2 { LAYOUTS[1].1(tensor) } else { LAYOUTS[2].1(tensor) }
}

fn in_each_layout(inputs: &[Tensor], check: impl Fn(&str, &[Tensor])) {
    check("contiguous", inputs);
    let all = arranged(inputs, turned);
    check("turned", &all);
    check("first turned", &all[..1].iter().chain(&inputs[1..]).map(leaf).collect::<Vec<_>>());
}

#[apply(product_cases)]
fn shapes_match_the_reference(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    // On the CPU these are libtorch's kernels.
    for kind in if device == CPU { &KINDS[..1] } else { &KINDS } {
        in_each_layout(&case.tensors(*kind, device, 0), |name, inputs| {
            case.check(name, inputs).assert_identical(&case.run(inputs))
        });
    }
}

/// Values that bf16 holds are exact in TF32, so the results must have the accuracy of f32.
#[apply(product_cases)]
fn shapes_match_the_reference_in_tf32(#[case] case: Case) {
    needs!(alone);
    let _tf32 = Tf32::ON.enter().unwrap();
    let inputs = arranged(&case.tensors(Kind::BFloat16, CUDA, 0), |input| input.to_kind(Kind::Float));
    let incoming =
        |index, output: &Tensor| random_gradient(index, output).to_kind(Kind::BFloat16).to_kind(Kind::Float);
    in_each_layout(&inputs, |name, inputs| drop(case.check_with(name, inputs, incoming)));
}

#[test]
fn the_portable_kernels_pass_too() {
    needs!(CUDA);
    passes_in_child(&["products::", "--skip", "CPU", "--skip", "portable"], &[("TCH_OPS_PORTABLE", "1")]);
}

/// Just below 1 + 2^-10, which TF32 holds: rounding adds 2^-13 to each operand, and cutting off would take 7 times that.
#[rstest]
#[case::matmul(cases::matmul(&[136, 64], &[64, 72]))]
#[case::matmul_odd(cases::matmul(&[135, 63], &[63, 71]))]
#[case::conv(cases::conv2d(&[2, 64, 9, 9], 64, [3, 3], Default::default(), 1, ""))]
#[case::conv_narrow(cases::conv2d(&[2, 8, 9, 9], 8, [3, 3], Default::default(), 1, ""))]
#[case::shift_conv(cases::shift_conv2d(&[2, 16, 8, 8], 16, 0, [1, 1], None))]
fn only_its_own_switch_allows_tf32_which_rounds(#[case] case: Case) {
    needs!(alone);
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
fn infinities_and_nan_reach_only_their_outputs(#[case] case: Case, #[values(0, 2)] layout: usize) {
    needs!(CUDA);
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
