use std::collections::HashMap;

use rstest::rstest;
use tch::nn::{Adam, Module, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use tch_ops::nn::{self, MsdConfig, MsdLoss, MsdModel};

use super::shapes;
use crate::support::{
    CPU, assert_error, assert_within, expand, fixture, in_seeded_process, on_each_device, random, values,
};

fn small(depth: i64, dimensions: usize) -> MsdConfig {
    MsdConfig { depth, dimensions, dilations: vec![1, 2], ..Default::default() }
}

#[expand(on_each_device)]
#[rstest]
fn regression_fits_its_scalings_over_uneven_batches(device: Device) {
    let store = VarStore::new(device);
    let model = nn::msd_regression(store.root(), 2, 1, small(2, 2));
    assert_eq!(
        (shapes(&store)["0.weight"].clone(), store.trainable_variables().len()),
        (vec![2, 2, 1, 1], 5)
    );
    // One channel is 998 in a quarter of the pixels and 1002 elsewhere; the other is constant.
    let batch = |samples, value: f32| {
        Tensor::from_slice(&[value, 7.0]).view([1, 2, 1, 1]).repeat([samples, 1, 2, 2]).to(device)
    };
    let pairs = [batch(1, 998.0), batch(0, 0.0), batch(3, 1002.0)].map(|x| (x.copy(), x.narrow(1, 0, 1) * 2));
    assert_error(model.f_fit_normalisation([(&pairs[0].0, &pairs[0].0)]), &["`target`", "1 channels"]);
    assert_error(model.f_fit_normalisation([(batch(1, f32::NAN), pairs[0].1.copy())]), &["`x`", "finite"]);
    assert_error(model.f_fit_normalisation::<Tensor>([]), &["some data"]);
    assert_eq!(values(&model.scale_in.weight), [1., 0., 0., 1.]);

    model.fit_normalisation(pairs.iter().map(|(x, target)| (x, target)));
    let deviation = 3f64.sqrt();
    let close = |got: &Tensor, expected: &[f64]| {
        assert_within("scaling", &got.view(-1), &Tensor::from_slice(expected), 1e-6)
    };
    close(&model.scale_in.weight, &[1.0 / deviation, 0., 0., 1.]);
    close(&model.scale_in.bias, &[-1001.0 / deviation, -7.]);
    close(&model.scale_out.weight, &[2.0 * deviation]);
    // The untrained network gives zero, and so the model the targets' mean, 2002.
    let (x, target) = &pairs[0];
    assert_eq!(
        [MsdLoss::L1, MsdLoss::L2].map(|loss| model.loss(x, target, loss).double_value(&[])),
        [6.0, 36.0]
    );
    assert_error(
        model.f_loss(&pairs[2].0, target, MsdLoss::L2),
        &["`target`", "[3, 1, 2, 2]", "got [1, 1, 2, 2]"],
    );
}

#[expand(on_each_device)]
#[rstest]
fn segmentation_converges(device: Device, #[values(2, 3)] dimensions: usize) {
    if !in_seeded_process(&[]) {
        return;
    }
    let store = VarStore::new(device);
    let model = nn::msd_segmentation(store.root(), 1, 3, small(12, dimensions));
    let noise =
        random(if dimensions == 2 { &[4, 1, 20, 20] } else { &[2, 1, 8, 8, 8] }, 0, Kind::Float, device);
    // A pixel's label depends on its neighbour.
    let width = noise.size()[dimensions + 1];
    let left = Tensor::cat(&[noise.narrow(-1, 0, 1), noise.narrow(-1, 0, width - 1)], -1);
    let (labels, x) = (left.gt(0).to_kind(Kind::Uint8) + noise.gt(0), noise * 300 + 5000);
    model.fit_normalisation([&x]);
    assert!((model.loss(&x, &labels).double_value(&[]) - 3f64.ln()).abs() < 1e-5);
    let mut optimiser = Adam::default().build(&store, 3e-2).unwrap();
    (0..300).for_each(|_| optimiser.backward_step(&model.loss(&x, &labels)));
    let right = model.forward(&x).argmax(1, true).eq_tensor(&labels).to_kind(Kind::Float).mean(None);
    assert!(right.double_value(&[]) > 0.88, "{right}");
}

#[expand(on_each_device)]
#[rstest]
fn bad_labels_are_named_and_the_next_call_works(device: Device) {
    let store = VarStore::new(device);
    let (model, x) = (
        nn::msd_segmentation(store.root(), 1, 3, small(1, 2)),
        random(&[1, 1, 2, 2], 0, Kind::Float, device),
    );
    let loss =
        |label: f64| model.f_loss(&x, &Tensor::from_slice(&[0., 1., label, 2.]).view([1, 2, 2]).to(device));
    for label in [3.0, -1.0, -100.0, 0.5, f64::NAN] {
        assert_error(loss(label), &["`labels`", "from 0 to 2", &format!("got {label} at [0, 1, 0]")]);
    }
    assert_error(model.f_loss(&x, &x.view([1, 4])), &["`labels`", "[1, 2, 2]", "got [1, 4]"]);
    assert!(loss(1.0).unwrap().double_value(&[]) > 1.0);
}

/// Plain PyTorch gave the stored outputs.
#[expand(on_each_device)]
#[rstest]
#[case("msd_regression")]
#[case("msd_segmentation_3d")]
fn a_model_is_built_from_its_checkpoint_alone(device: Device, #[case] name: &str) {
    let mut store = VarStore::new(device);
    let model = nn::load_msd(store.root(), &fixture(&format!("{name}.safetensors")), None);
    assert_eq!(matches!(model, MsdModel::Segmentation(_)), name.contains("segmentation"));
    store.double();
    let example: HashMap<_, _> =
        Tensor::read_npz(fixture(&format!("{name}.npz"))).unwrap().into_iter().collect();
    assert_within("output", &model.forward(&example["x"].to(device)), &example["y"], 1e-10);
}

#[rstest]
#[case("1.msd_block.weight2", None, "`1.msd_block.weight2` is missing")]
#[case("1.msd_block.weight1", None, "`1.msd_block.weight1` is missing")]
#[case("1.msd_block.weight0", Some(vec![9]), "`1.msd_block.weight0` has the shape [9]")]
#[case("1.msd_block.weight1", Some(vec![2, 2, 3, 3]), "`1.msd_block.weight1` has the shape [2, 2, 3, 3], expected [2, 4, 3, 3]")]
#[case("1.msd_block.bias", Some(vec![8]), "`1.msd_block.bias` has the shape [8], expected [6]")]
#[case("1.final_layer.linear.weight", Some(vec![1, 9, 1]), "`1.final_layer.linear.weight` has the shape [1, 9, 1]")]
#[case("2.bias", None, "`2.bias` is missing")]
#[case("extra", Some(vec![1]), "`extra` belongs to no part")]
fn a_missing_or_misshapen_tensor_is_named(
    #[case] name: &str,
    #[case] shape: Option<Vec<i64>>,
    #[case] expected: &str,
) {
    let mut tensors = Tensor::read_safetensors(fixture("msd_regression.safetensors")).unwrap();
    tensors.retain(|tensor| tensor.0 != name);
    tensors.extend(shape.map(|shape| (name.into(), Tensor::zeros(shape, (Kind::Float, CPU)))));
    let (file, store) = (tempfile::NamedTempFile::with_prefix("broken").unwrap(), VarStore::new(CPU));
    Tensor::write_safetensors(&tensors, &file).unwrap();
    assert_error(nn::f_load_msd(store.root(), file.path(), None), &["cannot load", "broken", expected]);
    assert!(store.is_empty());
}
