use rstest::rstest;
use tch::nn::{Module, VarStore};
use tch::{Device, Kind};
use tch_ops::ShiftOptions;
use tch_ops::nn::{self, ShiftConfig, ShiftInit};

use super::{named, shapes};
use crate::support::{CPU, assert_error, assert_within, expand, on_each_device, random, values};

#[test]
fn the_start_values_are_shiftnets() {
    let store = VarStore::new(CPU);
    let layer = nn::shift_conv2d(store.root(), 11, 400, 3, Default::default());
    assert_eq!(shapes(&store), named(&[("weight", &[400, 11]), ("shifts", &[11, 2])]));
    assert_eq!(store.trainable_variables().len(), 1);
    assert_eq!(values(&layer.shifts.select(1, 0)), [-1., -1., -1., 0., 0., 0., 1., 1., 1., 0., 0.]);
    assert_eq!(values(&layer.shifts.select(1, 1)), [-1., 0., 1., -1., 0., 1., -1., 0., 1., 0., 0.]);
    assert!((0.98..=1.0001).contains(&(layer.weight.abs().max().double_value(&[]) * 11f64.sqrt())));

    let config = ShiftConfig { shifts: ShiftInit::Random, ..Default::default() };
    let drawn = nn::shift_conv2d(store.root() / "drawn", 50_000, 1, 5, config).shifts;
    let shares = (drawn.view(-1) + 2i64).bincount::<tch::Tensor>(None, 0).to_kind(Kind::Double) / 100_000.0;
    assert_within("shares", &shares, &tch::Tensor::from_slice(&[0.1, 0.25, 0.3, 0.25, 0.1]), 0.04);
}

#[expand(on_each_device)]
#[rstest]
fn the_shifts_survive_saving_and_half(device: Device, #[values(".safetensors", ".ot")] suffix: &str) {
    let config = ShiftConfig { shifts: ShiftInit::Random, bias: true, ..Default::default() };
    let (saved, mut loaded) = (VarStore::new(CPU), VarStore::new(device));
    let [first, second] = [&saved, &loaded].map(|store| nn::shift_conv2d(store.root(), 40, 8, 9, config));
    let file = tempfile::NamedTempFile::with_suffix(suffix).unwrap();
    saved.save(&file).unwrap();
    loaded.load(&file).unwrap();
    let x = random(&[2, 40, 10, 12], 0, Kind::Float, CPU);
    for convert in [VarStore::half, |store: &mut VarStore| store.set_kind(Kind::Half)] {
        convert(&mut loaded);
        assert_eq!(values(&second.shifts), values(&first.shifts));
        assert_within("output", &second.forward(&x.to_kind(Kind::Half).to(device)), &first.forward(&x), 3e-3);
    }
}

#[test]
fn a_bad_config_is_named_and_adds_no_variable() {
    let (store, plain) = (VarStore::new(CPU), ShiftConfig::default());
    let with = |kernel, config| nn::f_shift_conv2d(store.root(), 4, 4, kernel, config);
    assert_error(with(0, plain), &["nn::shift_conv2d", "`kernel`"]);
    assert_error(with(4, ShiftConfig { shifts: ShiftInit::Random, ..plain }), &["3, 5, 7 or 9", "got 4"]);
    assert_error(
        with(3, ShiftConfig { options: ShiftOptions { stride: [1, 0], keep_border: None }, ..plain }),
        &["`stride`"],
    );
    assert!(store.is_empty());
}
