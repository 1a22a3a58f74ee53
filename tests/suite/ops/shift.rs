use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::cuda::{memory_stats, reset_peak_memory};
use tch_ops::inspect::Inspector;
use tch_ops::{ShiftOptions, f_shift, f_shift_conv2d, shift, shift_conv2d};

use crate::cases::{self, random_gradient};
use crate::configs::{both_passes, with_each_config};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{
    CPU, CUDA, assert_close, assert_error, expand, leaf, on_each_device, own_gpu, random, values,
};

#[expand(on_each_device)]
#[rstest]
fn the_worked_example_holds(device: Device, #[values(Kind::Int, Kind::Int64)] kind: Kind) {
    let x = Tensor::arange_start(1, 17, (Kind::Float, device)).view([1, 1, 4, 4]);
    let shifts = Tensor::from_slice(&[1, -1]).view([1, 2]).to_kind(kind).to(device);
    for (keep_border, expected) in [
        (None, [0, 5, 6, 7, 0, 9, 10, 11, 0, 13, 14, 15, 0, 0, 0, 0]),
        (Some([1, 1]), [1, 2, 3, 4, 5, 9, 10, 8, 9, 13, 14, 12, 13, 14, 15, 16]),
    ] {
        assert_eq!(values(&shift(&x, &shifts, keep_border)), expected.map(f64::from));
        let options = ShiftOptions { keep_border, ..Default::default() };
        assert_eq!(
            values(&shift_conv2d(
                &x,
                &shifts.new_ones([1, 1], (Kind::Float, device)),
                None,
                &shifts,
                options
            )),
            expected.map(f64::from)
        );
    }
}

#[expand(on_each_device)]
#[rstest]
fn the_largest_shifts_give_zeros(device: Device, #[values(0, 2)] layout: usize) {
    let x = leaf(&LAYOUTS[layout].1(&random(&[2, 8, 8, 8], 0, Kind::Half, device)));
    let shifts = Tensor::from_slice(&[i64::MAX, 0, 0, i64::MIN, 1 << 32, 0, 0, -8])
        .view([4, 2])
        .repeat([2, 1])
        .to(device);
    let weight = leaf(&random(&[8, 8], 1, Kind::Half, device));
    let y = shift(&x, &shifts, None) + shift_conv2d(&x, &weight, None, &shifts, Default::default());
    y.sum(None).backward();
    assert!([y, x.grad(), weight.grad()].iter().flat_map(values).all(|value| value == 0.0));
}

#[expand(on_each_device)]
#[rstest]
fn bad_arguments_are_named(device: Device) {
    let (ones, plain) = (|shape: &[i64], kind| Tensor::ones(shape, (kind, device)), ShiftOptions::default());
    let (x, weight, shifts) =
        (ones(&[1, 3, 4, 4], Kind::Float), ones(&[2, 3], Kind::Float), ones(&[3, 2], Kind::Int));
    assert_error(
        f_shift(&x, &ones(&[3, 2], Kind::Float), None),
        &["tch_ops::shift", "`shifts`", "got Float"],
    );
    assert_error(f_shift(&x, &ones(&[2, 3], Kind::Int), None), &["`shifts`", "[3, 2]", "got [2, 3]"]);
    assert_error(f_shift(&x, &shifts, Some([-1, 0])), &["`keep_border`", "got [-1, 0]"]);
    assert_error(
        f_shift_conv2d(&x, &weight.tr(), None, &shifts, plain),
        &["tch_ops::shift_conv2d", "`weight`", "[filters, 3]", "got [3, 2]"],
    );
    assert_error(
        f_shift_conv2d(&x, &weight, None, &shifts, ShiftOptions { stride: [0, 1], ..plain }),
        &["`stride`"],
    );
    if device != CPU {
        assert_error(f_shift(&x, &shifts.to(CPU), None), &["`shifts`", "got Cpu"]);
    }
    assert_close("sum", &shift_conv2d(&x, &weight, None, &shifts, plain).sum(None), &Tensor::from(54.0));
}

#[expand(on_each_device)]
#[rstest]
fn chwn_activations_and_an_in_out_weight_are_views(device: Device) {
    let case = cases::shift_conv2d(&[4, 16, 6, 8], 24, 1, [1, 1], Some([1, 1]));
    for kind in [Kind::Float, Kind::Half] {
        let mut inputs = case.tensors(kind, device, 0);
        inputs[0] = leaf(&inputs[0].permute([1, 2, 3, 0]).contiguous().permute([3, 0, 1, 2]));
        inputs[1] = leaf(&inputs[1].tr().contiguous().tr());
        case.check("views", &inputs);
    }
}

#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn the_forward_pass_peaks_without_the_shifted_tensor(
    #[values(0, 2)] layout: usize,
    #[values(1, 2)] stride: i64,
) {
    let _gpu = own_gpu();
    let inputs = arranged(
        &cases::shift_conv2d(&[16, 64, 32, 32], 16, 1, [1, 1], None).tensors(Kind::BFloat16, CUDA, 0),
        LAYOUTS[layout].1,
    );
    let shifts = Tensor::ones([64, 2], (Kind::Int64, CUDA));
    reset_peak_memory(CUDA).unwrap();
    let _y = shift_conv2d(
        &inputs[0],
        &inputs[1],
        None,
        &shifts,
        ShiftOptions { stride: [stride; 2], keep_border: None },
    );
    let stats = memory_stats(CUDA).unwrap();
    assert_eq!(stats.peak_allocated, stats.allocated);
}

#[expand(on_each_device)]
#[rstest]
fn channels_last_is_kept_both_ways(device: Device) {
    let case = cases::shift(&[2, 3, 4, 5], 1, None);
    let inputs = arranged(&case.tensors(Kind::Float, device, 0), LAYOUTS[2].1);
    let results = case.check_with("channels-last", &inputs, |index, output| {
        LAYOUTS[2].1(&cases::random_gradient(index, output))
    });
    assert!(results.named().all(|(_, tensor)| tensor.stride() == inputs[0].stride()));
}

#[expand(on_each_device)]
#[rstest]
fn nan_stays_in_its_channel_of_the_weights_gradient(
    device: Device,
    #[values([2, 8, 6, 8], [2, 72, 11, 24], [3, 136, 20, 8], [2, 37, 13, 15])] shape: [i64; 4],
) {
    let case = cases::shift_conv2d(&shape, 24, 2, [1, 1], None);
    for (kind, (name, layout)) in
        [Kind::BFloat16, Kind::Float].into_iter().flat_map(|kind| [0, 2].map(|i| (kind, LAYOUTS[i])))
    {
        for channel in [0, 3, shape[1] - 1] {
            let inputs = case.tensors(kind, device, 0);
            let _ = inputs[0].detach().select(1, channel).fill_(f64::NAN);
            let inputs = arranged(&inputs, layout);
            let incoming = random_gradient(0, &(case.call)(&inputs).unwrap()[0]);
            with_each_config(
                &Inspector::new(),
                || both_passes(&case, &inputs, &incoming),
                |forced, got, _| {
                    let spoilt = got.gradients[1].isnan().any_dim(0, false).nonzero();
                    assert_eq!(values(&spoilt), [channel as f64], "{kind:?}, {name}, {forced:?}");
                },
            );
        }
    }
}
