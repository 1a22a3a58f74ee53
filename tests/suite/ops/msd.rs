use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, backward, grad};
use tch_ops::cuda::{memory_stats, reset_peak_memory};
use tch_ops::{f_msd_block, f_msd_conv, f_msd_conv_out, msd_block, msd_conv};

use crate::support::{
    CPU, CUDA, assert_close, assert_error, expand, in_own_process, leaf, on_each_device, own_gpu, random,
    values,
};
use crate::{cases, reference};

fn ones(shape: &[i64], device: Device) -> Tensor {
    Tensor::ones(shape, (Kind::Float, device))
}

#[expand(on_each_device)]
#[rstest]
#[case(1, [21., 27., 33., 39., 45., 51., 57., 63., 69.])]
#[case(2, [45.; 9])]
#[case(3, [57., 54., 51., 48., 45., 42., 39., 36., 33.])]
fn the_boundary_repeats_the_edge(device: Device, #[case] dilation: i64, #[case] expected: [f64; 9]) {
    let x = Tensor::arange_start(1, 10, (Kind::Float, device)).view([1, 1, 3, 3]);
    assert_eq!(values(&msd_conv(&x, &x.ones_like(), None, dilation, true)), expected);
}

#[expand(on_each_device)]
#[rstest]
fn bad_arguments_are_named(device: Device) {
    let ones = |shape: &[i64]| ones(shape, device);
    let (x, weight) = (ones(&[1, 2, 4, 6]), ones(&[1, 2, 3, 3]));
    for dilation in [5, 0, -1, i64::MAX, i64::MIN] {
        let got = format!("got {dilation}");
        assert_error(
            f_msd_conv(&x, &weight, None, dilation, true),
            &["msd_conv", "`dilation`", "[4, 6]", &got],
        );
    }
    assert_error(f_msd_conv(&x.get(0), &weight, None, 1, true), &["`x`", "[N, C, H, W]", "got [2, 4, 6]"]);
    assert_error(f_msd_conv(&ones(&[1, 2, 0, 6]), &weight, None, 1, true), &["`dilation`", "[0, 6]"]);
    assert_error(
        f_msd_conv(&x, &ones(&[1, 3, 3, 3]), None, 1, true),
        &["`weight`", "[1, 2, 3, 3]", "got [1, 3, 3, 3]"],
    );
    assert_error(f_msd_conv(&x, &ones(&[0, 2, 3, 3]), None, 1, true), &["`weight`", "got [0, 2, 3, 3]"]);
    assert_error(f_msd_conv(&x, &weight, Some(&ones(&[2])), 1, true), &["`bias`", "[1]", "got [2]"]);

    let (weights, bias) = ([&weight, &ones(&[2, 3, 3, 3])], ones(&[3]));
    assert_error(f_msd_block(&x, &weights, &bias, &[1]), &["msd_block", "`dilations`", "2 weights", "got 1"]);
    assert_error(f_msd_block(&x, &weights, &bias, &[1, 5]), &["`dilations[1]`", "got 5"]);
    assert_error(f_msd_block(&x, &[&weight, &weight], &bias, &[1, 1]), &["`weights[1]`", "[1, 3, 3, 3]"]);
    assert_error(f_msd_block(&x, &weights, &ones(&[2]), &[1, 1]), &["`bias`", "[3]", "got [2]"]);
    assert_error(f_msd_block::<Tensor>(&x, &[], &bias, &[]), &["`weights`", "at least one"]);
    assert_eq!(msd_block(&x, &weights, &bias, &[1, 4]).size(), [1, 5, 4, 6]);
}

#[test]
#[should_panic(expected = "tch_ops::msd_conv: argument `dilation`")]
fn the_plain_form_panics_with_the_message() {
    let _ = msd_conv(&ones(&[1, 1, 2, 2], CPU), &ones(&[1, 1, 3, 3], CPU), None, 3, true);
}

/// Inputs are numbered x, bias, then the 21 weights.
#[expand(on_each_device)]
#[rstest]
#[case::middle_layer(|i| i != 12)]
#[case::all_but_one_layer(|i| i == 12)]
#[case::input_and_bias(|i| i >= 2)]
#[case::early_layers(|i| i >= 15)]
#[case::late_layers(|i| i < 8)]
#[case::weights(|i| i < 2)]
fn any_part_of_a_block_may_be_frozen(device: Device, #[case] trains: fn(usize) -> bool) {
    let case = cases::msd_block(&[2, 1, 12, 20], &[1; 21], &[1, 2, 5]);
    let inputs = case.tensors(Kind::Float, device, 0);
    let inputs: Vec<_> =
        inputs.iter().enumerate().map(|(i, t)| t.detach().set_requires_grad(trains(i))).collect();
    case.check("partly frozen", &inputs);
    (case.call)(&inputs).unwrap()[0].sum(None).backward();
    assert!(inputs.iter().all(|input| input.grad().defined() == input.requires_grad()));
}

#[expand(on_each_device)]
#[rstest]
fn relu_has_no_slope_at_zero(device: Device) {
    let (x, weight) = (leaf(&ones(&[1, 1, 4, 4], device).zeros_like()), ones(&[1, 1, 3, 3], device));
    (msd_conv(&x, &weight, None, 1, true).sum(None)
        + msd_block(&x, &[&weight], &ones(&[1], device).zeros_like(), &[1]).sum(None))
    .backward();
    assert_eq!(values(&x.grad()), [1.0; 16]);
}

#[expand(on_each_device)]
#[rstest]
fn out_may_be_other_channels_of_the_inputs_buffer(
    device: Device,
    #[values(false, true)] channels_last: bool,
) {
    let buffer = random(&[3, 5, 6, 8], 0, Kind::Float, device);
    let buffer = if channels_last { crate::generic::channels_last(&buffer) } else { buffer };
    let (x, before, weight) =
        (buffer.narrow(1, 0, 2), buffer.copy(), random(&[2, 2, 3, 3], 1, Kind::Float, device));
    let into = |out: &Tensor| f_msd_conv_out(&x, &weight, None, 2, true, out);

    assert_error(into(&buffer.narrow(1, 1, 2)), &["msd_conv.out", "`out`", "apart from `x`"]);
    assert_error(into(&x), &["apart from `x`"]);
    assert_error(into(&buffer.narrow(1, 2, 3)), &["`out`", "[3, 2, 6, 8]", "got [3, 3, 6, 8]"]);
    assert_error(into(&buffer.narrow(1, 2, 1).expand_as(&x)), &["`out`", "a place for each element"]);
    assert_error(
        f_msd_conv_out(&x, &leaf(&weight), None, 2, true, &buffer.narrow(1, 2, 2)),
        &["no gradient"],
    );
    assert!(buffer.equal(&before));

    let factor = leaf(&ones(&[1], device));
    let saved_the_buffer = (&buffer * &factor).sum(None);
    into(&buffer.narrow(1, 2, 2)).unwrap();
    let y = reference::msd_conv(&x.to_kind(Kind::Double), &weight.to_kind(Kind::Double), None, 2, true);
    assert_close("buffer", &buffer, &Tensor::cat(&[before.narrow(1, 0, 2), y, before.narrow(1, 4, 1)], 1));
    assert_error(saved_the_buffer.f_backward(), &["modified by an inplace operation"]);
}

#[test]
fn the_thread_count_changes_no_bit() {
    if in_own_process(&[]) {
        let case = cases::msd_block(&[2, 1, 50, 60], &[1; 6], &[1, 2, 3]);
        let [one, three] = [1, 3].map(|threads| {
            tch::set_num_threads(threads);
            case.run(&case.tensors(Kind::Float, CPU, 0))
        });
        one.assert_identical(&three);
    }
}

#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn training_peaks_under_three_and_a_half_outputs(
    #[values(100, 30)] depth: usize,
    #[values(Kind::Float, Kind::BFloat16)] kind: Kind,
) {
    let _gpu = own_gpu();
    let case = cases::msd_block(&[4, 1, 512, 512], &vec![1; depth], &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
    let inputs = case.tensors(kind, CUDA, 0);
    reset_peak_memory(CUDA).unwrap();
    let before = memory_stats(CUDA).unwrap().allocated;
    let y = (case.call)(&inputs).unwrap().remove(0);
    backward(&[&y], &[y.ones_like()], Retain::Nothing).unwrap();
    let outputs = (memory_stats(CUDA).unwrap().peak_allocated - before) as f64
        / (y.numel() * kind.elt_size_in_bytes()) as f64;
    assert!((2.0..=3.5).contains(&outputs), "{outputs}");
}

/// The samples are copies of one, so each must give what that one gives alone.
#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn huge_block_passes_2_31_elements() {
    let _gpu = own_gpu();
    let (case, copies) = (cases::msd_block(&[1, 1, 256, 256], &[1; 16], &[1, 2, 3, 4]), 2048);
    let mut inputs = case.tensors(Kind::BFloat16, CUDA, 0);
    let one = case.run(&inputs);
    inputs[0] = leaf(&inputs[0].repeat([copies, 1, 1, 1]));
    let y = (case.call)(&inputs).unwrap().remove(0);
    assert!(y.numel() > 1 << 31 && y.equal(&one.outputs[0].expand_as(&y)));
    let incoming = cases::random_gradient(0, &one.outputs[0]).expand_as(&y);
    let gradients: Vec<_> =
        grad(&[&y], &[incoming], &inputs, Retain::Nothing).unwrap().into_iter().flatten().collect();
    assert!(gradients[0].equal(&one.gradients[0].expand_as(&gradients[0])));
    for (got, expected) in gradients.iter().zip(&one.gradients).skip(1) {
        assert_close("parameter gradient", got, &(expected * copies));
    }
}

/// Rows are equal, so a strip of the image gives every row.
#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn huge_image_passes_2_31_pixels() {
    let _gpu = own_gpu();
    let (side, weight) = (46_400, leaf(&random(&[1, 1, 3, 3], 1, Kind::BFloat16, CUDA)));
    let row = random(&[1, 1, 1, side], 0, Kind::BFloat16, CUDA);
    let run = |height: i64| {
        let x = leaf(&row.repeat([1, 1, height, 1]));
        let y = msd_conv(&x, &weight, None, 1, false);
        let gradients = grad(&[&y], &[row.expand_as(&y)], &[&x, &weight], Retain::Nothing).unwrap();
        let [x_gradient, weight_gradient] = [0, 1].map(|i| gradients[i].as_ref().unwrap());
        [y.narrow(2, -2, 2).copy(), x_gradient.narrow(2, -2, 2).copy(), weight_gradient / height]
    };
    run(side).iter().zip(&run(4)).for_each(|(got, expected)| assert_close("last rows", got, expected));
}
