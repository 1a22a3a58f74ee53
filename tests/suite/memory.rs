//! Memory follows the inputs and outputs, never their broadcast shape.

use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::{map_reduce, matmul};

use crate::support::{
    as_f64, assert_close, expand, in_own_process, leaf, on_each_device, peak_bytes, random,
};

/// A term for each batch would take 0.8 GB or more in each.
#[expand(on_each_device)]
#[rstest]
#[case::shared_a(&[1024, 1024], &[192, 1024, 1], "mk,bkn->bmn")]
#[case::partly_shared_b(&[512, 32, 1, 128], &[32, 128, 128], "abmk,bkn->abmn")]
#[case::interleaved(&[16, 2, 32, 2, 1, 256], &[2, 1, 2, 256, 400], "abcdmk,bzdkn->abcdmn")]
fn a_broadcast_matrix_is_not_repeated(
    device: Device,
    #[case] a: &[i64],
    #[case] b: &[i64],
    #[case] formula: &str,
) {
    if !in_own_process(&[]) {
        return;
    }
    let inputs = [(a, 0), (b, 1)].map(|(shape, seed)| leaf(&random(shape, seed, Kind::Float, device)));
    let peak = peak_bytes(device, || matmul(&inputs[0], &inputs[1]).square().sum(None).backward());
    assert!(peak < 200 << 20, "{peak} bytes");
    let exact = inputs.each_ref().map(|input| leaf(&as_f64(input)));
    Tensor::einsum(formula, &exact, None::<i64>).square().sum(None).backward();
    inputs.iter().zip(&exact).for_each(|(got, exact)| assert_close("gradient", &got.grad(), &exact.grad()));
}

/// The broadcast shape would take 2 GB.
#[expand(on_each_device)]
#[rstest]
fn pairwise_distances_are_not_stored(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    let [a, b] =
        [(2000, 0), (2001, 1)].map(|(count, seed)| leaf(&random(&[count, 128], seed, Kind::Float, device)));
    let distances =
        || map_reduce("(a - b) * (a - b)", &[a.unsqueeze(1), b.shallow_clone()], "sum", &[2], false);
    let mut y = Tensor::new();
    let peak = peak_bytes(device, || {
        y = distances();
        y.sum(None).backward();
    });
    assert!(peak < if device.is_cuda() { 80 << 20 } else { 200 << 20 }, "{peak} bytes");
    let [p, q] = [&a, &b].map(|points| leaf(&as_f64(points)));
    let expected = Tensor::cdist(&p, &q, 2.0, None).square();
    expected.sum(None).backward();
    for (got, expected) in [(y, expected), (a.grad(), p.grad()), (b.grad(), q.grad())] {
        assert_close("distances", &got, &expected);
    }
}

#[expand(on_each_device)]
#[rstest]
fn an_extreme_is_found_again_across_tiles(
    device: Device,
    #[values("max", "min", "mean")] reduction: &'static str,
) {
    let case = crate::cases::map_reduce([&[301, 1, 67], &[45, 67], &[45, 1]], reduction, &[0, 2]);
    case.check("many tiles", &case.tensors(Kind::Float, device, 0));
}
