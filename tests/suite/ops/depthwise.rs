use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::inspect::Inspector;
use tch_ops::{Autocast, Window, depthwise_conv2d, f_depthwise_conv2d};

use crate::cases::{self, random_gradient, same};
use crate::configs::{both_passes, with_each_config};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{
    CUDA, as_f64, assert_close, assert_error, expand, leaf, on_each_device, own_gpu, random,
};

#[expand(on_each_device)]
#[rstest]
fn bad_arguments_are_named(device: Device) {
    let ones = |shape: &[i64]| Tensor::ones(shape, (Kind::Float, device));
    let (x, weight, plain) = (ones(&[1, 12, 4, 4]), ones(&[12, 1, 3, 3]), Window::default());
    let with = |weight: &[i64]| f_depthwise_conv2d(&x, &ones(weight), None, plain);
    let expected = "tch_ops::depthwise_conv2d: argument `weight`: expected the shape [a multiple of 12, 1, kh, kw] \
                    for 12 input channels, got [18, 1, 3, 3]";
    assert_eq!(with(&[18, 1, 3, 3]).unwrap_err().to_string(), expected);
    assert_error(with(&[12, 2, 3, 3]), &["`weight`", "got [12, 2, 3, 3]"]);
    assert_error(with(&[0, 1, 3, 3]), &["`weight`", "got [0, 1, 3, 3]"]);
    assert_error(with(&[12, 1, 0, 3]), &["weight's kernel", "got [0, 3]"]);
    assert_error(with(&[12, 1, 3]), &["`weight`", "got [12, 1, 3]"]);
    assert_error(with(&[12, 1, 5, 3]), &["`x`", "a window of [5, 3]", "got the size [4, 4]"]);
    assert_error(f_depthwise_conv2d(&x, &weight, Some(&ones(&[3])), plain), &["`bias`", "[12]", "got [3]"]);
    assert_error(
        f_depthwise_conv2d(&x, &weight, None, Window { stride: [0, 1], ..plain }),
        &["`stride`", "got [0, 1]"],
    );
    assert_eq!(depthwise_conv2d(&x, &weight, None, plain).sum(None).double_value(&[]), 9.0 * 48.0);
}

#[expand(on_each_device)]
#[rstest]
fn a_stride_may_step_over_an_axis_of_one_pixel(
    device: Device,
    #[values(&[2, 4, 1], &[2, 4, 1, 8], &[2, 4, 1, 8, 8])] shape: &[i64],
    #[values(false, true)] is_transposed: bool,
) {
    let axes = [vec![[1, 3, 1, 1, 2 * i64::from(is_transposed)]], vec![[3, 1, 1, 1, 0]; shape.len() - 3]];
    let geometry = cases::geometry(&axes.concat(), 4);
    let case = match is_transposed {
        true => cases::conv_transpose(shape, 4, geometry, true),
        false => cases::conv(shape, 4, geometry, "bias"),
    };
    let inputs: Vec<_> = case.tensors(Kind::Float, device, 0).iter().map(leaf).collect();
    let work = || both_passes(&case, &inputs, &Tensor::ones([1], (Kind::Float, device)));
    with_each_config(&Inspector::new(), work, |forced, got, _| {
        let beyond_bias = got.outputs[0].movedim(1, -1) - &inputs[2];
        for zeros in [&beyond_bias, &got.gradients[0], &got.gradients[1]] {
            assert_eq!(zeros.count_nonzero(None).int64_value(&[]), 0, "{forced:?}");
        }
    });
}

/// The shapes reach every family of kernels.
#[expand(on_each_device)]
#[rstest]
fn every_family_takes_unaligned_tensors_and_keeps_nan_in_its_window(
    device: Device,
    #[values([3, 3], [7, 7], [13, 13], [2, 2])] kernel: [i64; 2],
    #[values(Kind::Float, Kind::Half)] kind: Kind,
    #[values(0, 2)] layout: usize,
) {
    let case = cases::depthwise_same(&[2, 8, 24, 40], kernel, [1, 1]);
    let (aligned, unaligned) = (LAYOUTS[layout].1, LAYOUTS[3 + layout / 2].1);
    let [shifted, inputs] =
        [unaligned, aligned].map(|layout| arranged(&case.tensors(kind, device, 0), layout));
    let incoming = |index, output: &Tensor| unaligned(&random_gradient(index, output));
    with_each_config(&Inspector::new(), || Ok(case.check("unaligned input", &shifted)), |_, _, _| ());
    with_each_config(
        &Inspector::new(),
        || Ok(case.check_with("unaligned gradient", &inputs, incoming)),
        |_, _, _| (),
    );

    for (sample, value) in [(0, f64::NAN), (1, f64::INFINITY)] {
        let _ = inputs[0].detach().get(sample).get(1).get(9).get(17).fill_(value);
    }
    let expected = (case.reference)(&inputs.iter().map(as_f64).collect::<Vec<_>>(), None).remove(0);
    let marked = |y: &Tensor| y.detach().nan_to_num(20.0, 10.0, -10.0);
    with_each_config(
        &Inspector::new(),
        || (case.call)(&inputs),
        |forced, got, _| {
            assert_close(&format!("{forced:?}"), &marked(&got[0]), &marked(&expected));
        },
    );
}

#[expand(on_each_device)]
#[rstest]
fn autocast_takes_a_half_input_with_f32_weights(device: Device) {
    let (x, weight) =
        (random(&[2, 4, 9, 9], 0, Kind::Half, device), leaf(&random(&[4, 1, 3, 3], 1, Kind::Float, device)));
    assert_error(
        f_depthwise_conv2d(&x, &weight, None, Default::default()),
        &["`weight`", "Half", "got Float"],
    );
    let guard = Autocast::enable(device, Kind::Half).unwrap();
    let y = depthwise_conv2d(&x, &weight, None, Default::default());
    drop(guard);
    assert!(y.equal(&depthwise_conv2d(&x, &weight.to_kind(Kind::Half), None, Default::default())));
    y.sum(None).backward();
    assert_eq!(weight.grad().kind(), Kind::Float);
}

/// Rows are equal, so a strip of the image gives every row.
#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn huge_image_passes_2_31_elements(
    #[values([3, 3], [1, 11], [1, 2])] kernel: [i64; 2],
    #[values(0, 2)] layout: usize,
) {
    let _gpu = own_gpu();
    let (side, window) = (32_800, same(kernel, [1, 1]));
    let weight = leaf(&random(&[2, 1, kernel[0], kernel[1]], 1, Kind::Half, CUDA));
    let row = random(&[1, 2, 1, side], 0, Kind::Half, CUDA) / 256;
    let run = |height: i64| {
        let x = leaf(&LAYOUTS[layout].1(&row.repeat([1, 1, height, 1])));
        let y = depthwise_conv2d(&x, &weight, None, window);
        let incoming = y.detach().narrow(2, 1, 1).expand_as(&y);
        let gradients = grad(&[&y], &[incoming], &[&x, &weight], Retain::Nothing).unwrap();
        let [x_gradient, weight_gradient] = [0, 1].map(|i| gradients[i].as_ref().unwrap());
        [
            y.narrow(2, -2, 2).copy(),
            x_gradient.narrow(2, -2, 2).copy(),
            weight_gradient.select(2, kernel[0] / 2) / height,
        ]
    };
    run(side).iter().zip(&run(4)).for_each(|(got, expected)| assert_close("last rows", got, expected));
}
