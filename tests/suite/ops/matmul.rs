use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::cuda::{memory_stats, reset_peak_memory};
use tch_ops::{f_matmul, matmul};

use crate::support::{CUDA, assert_error, expand, leaf, on_each_device, own_gpu, random};

#[expand(on_each_device)]
#[rstest]
fn bad_arguments_are_named(device: Device) {
    let with = |a: &[i64], b: &[i64]| {
        f_matmul(&Tensor::ones(a, (Kind::Float, device)), &Tensor::ones(b, (Kind::Float, device)))
    };
    assert_error(with(&[2, 3], &[4, 5]), &["tch_ops::matmul", "`b`", "[2, 3]", "got the shape [4, 5]"]);
    assert_error(with(&[3], &[4]), &["`b`", "[3]", "got the shape [4]"]);
    assert_error(with(&[2, 1, 3], &[5, 3, 1]), &["`b`", "broadcast with [2]", "got [5]"]);
    assert_error(with(&[], &[3]), &["`a`", "got []"]);
    assert_error(with(&[3], &[]), &["`b`", "got []"]);
    assert_eq!(with(&[3], &[3]).unwrap().double_value(&[]), 3.0);
}

#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn transposed_operands_peaks_show_no_copy(#[values(Kind::Float, Kind::BFloat16)] kind: Kind) {
    let _gpu = own_gpu();
    let [a, b] = [0, 1].map(|seed| leaf(&random(&[2048, 2048], seed, kind, CUDA).tr()));
    let incoming = a.detach().contiguous();
    reset_peak_memory(CUDA).unwrap();
    let y = matmul(&a, &b);
    let gradients = grad(&[&y], &[&incoming], &[&a, &b], Retain::Nothing).unwrap();
    let stats = memory_stats(CUDA).unwrap();
    assert_eq!(stats.peak_allocated, stats.allocated);
    assert!(gradients.iter().flatten().all(|gradient| gradient.stride() == a.stride()));
}

/// Each batch's term is beyond f16.
#[expand(on_each_device)]
#[rstest]
fn terms_of_a_broadcast_gradient_cancel_before_they_are_rounded(device: Device) {
    let half = |numbers: &[f32], shape: &[i64]| {
        Tensor::from_slice(numbers).view(shape).to_kind(Kind::Half).to(device)
    };
    let (shared, batches) = (leaf(&half(&[1.], &[1, 1, 1])), half(&[300., -300., 1.], &[3, 1, 1]));
    for y in [matmul(&shared, &batches), matmul(&batches, &shared)] {
        let gradients = grad(&[y], &[half(&[300.; 3], &[3, 1, 1])], &[&shared], Retain::Nothing).unwrap();
        assert_eq!(gradients[0].as_ref().unwrap().double_value(&[0, 0, 0]), 300.0);
    }
}
