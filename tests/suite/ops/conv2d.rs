use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::{Conv2dOptions, Window, conv2d, f_conv2d};

use crate::cases::{self, random_gradient};
use crate::generic::{arranged, channels_last};
use crate::support::{CPU, assert_error, expand, in_own_process, leaf, on_each_device};

#[expand(on_each_device)]
#[rstest]
fn bad_arguments_are_named(device: Device) {
    let ones = |shape: &[i64]| Tensor::ones(shape, (Kind::Float, device));
    let (x, plain) = (ones(&[1, 6, 4, 4]), Conv2dOptions::default());
    let with = |weight: &[i64], groups| f_conv2d(&x, &ones(weight), None, Conv2dOptions { groups, ..plain });
    for groups in [0, -1, 4, i64::MAX] {
        assert_error(with(&[4, 3, 3, 3], groups), &["tch_ops::conv2d", "`groups`", "6 channels"]);
    }
    assert_error(with(&[4, 6, 3, 3], 2), &["`weight`", "[a multiple of 2, 3, kh, kw]", "got [4, 6, 3, 3]"]);
    assert_error(with(&[5, 3, 3, 3], 2), &["`weight`", "got [5, 3, 3, 3]"]);
    assert_error(with(&[4, 6, 5, 3], 1), &["`x`", "a window of [5, 3]"]);
    let window = Window { dilation: [1, 0], ..Default::default() };
    assert_error(
        f_conv2d(&x, &ones(&[4, 6, 1, 1]), None, Conv2dOptions { window, ..plain }),
        &["`dilation`", "got [1, 0]"],
    );
    assert_eq!(conv2d(&x, &ones(&[1, 6, 4, 4]), None, plain).double_value(&[0, 0, 0, 0]), 96.0);
}

#[expand(on_each_device)]
#[rstest]
fn one_channel_takes_the_layout_of_the_weight(device: Device) {
    let case = cases::conv2d_same(&[2, 1, 9, 11], 16, 3, 1, 1);
    let mut inputs = case.tensors(Kind::BFloat16, device, 0);
    inputs[1] = leaf(&inputs[1].as_strided([16, 1, 3, 3], [9, 1, 3, 1], 0));
    assert_eq!(case.check("one channel", &inputs).outputs[0].stride()[1], 1);
}

#[expand(on_each_device)]
#[rstest]
fn a_crsk_weight_is_a_permuted_view(device: Device, #[values(8, 72)] channels: i64) {
    let case = cases::conv2d_same(&[2, channels, 9, 10], 48, 3, 2, 1);
    for kind in [Kind::Float, Kind::Half] {
        let mut inputs = case.tensors(kind, device, 0);
        inputs[1] = leaf(&inputs[1].permute([1, 2, 3, 0]).contiguous().permute([3, 0, 1, 2]));
        case.check("contiguous", &inputs);
        inputs[0] = leaf(&channels_last(&inputs[0]));
        case.check("channels-last", &inputs);
    }
}

#[expand(on_each_device)]
#[rstest]
fn each_sample_gets_its_own_gradient(device: Device, #[values(8, 64)] channels: i64) {
    let case = cases::conv2d_same(&[3, channels, 6, 7], channels, 3, 1, 1);
    let results =
        case.check_with("one sample silent", &case.tensors(Kind::Half, device, 0), |index, output| {
            let gradient = random_gradient(index, output);
            let _ = gradient.get(1).zero_();
            gradient
        });
    let is_silent = |sample| results.gradients[0].get(sample).count_nonzero(None).int64_value(&[]) == 0;
    assert_eq!([0, 1, 2].map(is_silent), [false, true, false]);
}

/// oneDNN has other kernels for each instruction set, and one for AVX2 writes out of bounds.
#[rstest]
fn strided_convolutions_are_right_with_fewer_instructions(#[values("AVX2", "SSE41")] instructions: &str) {
    if !in_own_process(&[("ONEDNN_MAX_CPU_ISA", instructions)]) {
        return;
    }
    for (channels, filters, groups) in
        [(4, 8, 1), (4, 3, 1), (1, 16, 1), (7, 32, 1), (24, 16, 1), (8, 16, 2), (8, 8, 8)]
    {
        for (kernel, stride, padding) in
            [(1, [2, 2], 0), (1, [1, 3], 0), (1, [2, 1], 1), (1, [1, 1], 0), (3, [2, 2], 1)]
        {
            let window = Window { stride, padding: [padding; 2], ..Default::default() };
            let case = cases::conv2d(&[32, channels, 32, 32], filters, [kernel; 2], window, groups, "");
            let (what, inputs) =
                (format!("{channels} to {filters}, {window:?}"), case.tensors(Kind::Float, CPU, 0));
            case.check(&what, &inputs);
            case.check(&what, &arranged(&inputs, channels_last));
        }
    }
}

/// Until libtorch has set up its threads, MKL takes no more than there are cores.
#[test]
fn the_first_call_gives_the_bits_of_later_ones() {
    if in_own_process(&[("OMP_NUM_THREADS", "8")]) {
        let case = cases::row("depthwise_31");
        let inputs = case.tensors(Kind::Float, CPU, 0);
        case.run(&inputs).assert_identical(&case.run(&inputs));
    }
}
