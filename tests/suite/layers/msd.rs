use rstest::rstest;
use tch::nn::{Module, OptimizerConfig, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_ops::nn::{self, MsdConfig};

use super::{named, shapes};
use crate::reference;
use crate::support::{
    CPU, assert_error, assert_within, expand, fixture, in_seeded_process, on_each_device, random,
};

#[test]
fn msd_network_has_the_variables_of_existing_checkpoints() {
    let store = VarStore::new(CPU);
    let network = nn::msd_network(store.root(), 3, 5, MsdConfig { depth: 2, width: 2, ..Default::default() });
    let expected = named(&[
        ("msd_block.bias", &[4]),
        ("msd_block.weight0", &[2, 3, 3, 3]),
        ("msd_block.weight1", &[2, 5, 3, 3]),
        ("final_layer.linear.weight", &[5, 7, 1]),
        ("final_layer.linear.bias", &[5]),
    ]);
    assert_eq!(shapes(&store), expected);
    let y = network.forward(&random(&[1, 3, 4, 4], 0, Kind::Float, CPU));
    assert!(y.equal(&Tensor::zeros([1, 5, 4, 4], (Kind::Float, CPU))));
}

#[rstest]
fn msd_start_values_have_the_stated_variance(#[values(2, 3)] dimensions: usize) {
    let store = VarStore::new(CPU);
    let block = nn::msd_network(store.root(), 1, 50, MsdConfig { dimensions, ..Default::default() }).block;
    assert_eq!(block.dilations[..12], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 1, 2]);
    let all = Tensor::cat(&block.weights.iter().map(|weight| weight.view(-1)).collect::<Vec<_>>(), 0);
    let expected = 2.0 / (3f64.powi(dimensions as i32) * 100.0 + 50.0);
    assert!((all.square().mean(None).double_value(&[]) / expected - 1.0).abs() < 0.04);
    assert_eq!(block.bias.abs().max().double_value(&[]), 0.0);
}

#[test]
fn a_bad_msd_config_is_named_and_adds_no_variable() {
    let store = VarStore::new(CPU);
    let with = |config| nn::f_msd_network(store.root(), 1, 1, config);
    assert_error(with(MsdConfig { depth: 0, ..Default::default() }), &["nn::msd_network", "depth", "got 0"]);
    assert_error(with(MsdConfig { width: -1, ..Default::default() }), &["width", "got -1"]);
    assert_error(with(MsdConfig { width: i64::MAX, ..Default::default() }), &["overflows"]);
    assert_error(with(MsdConfig { dilations: vec![], ..Default::default() }), &["dilations", "got []"]);
    assert_error(with(MsdConfig { dimensions: 1, ..Default::default() }), &["dimensions", "2 or 3"]);
    assert!(store.is_empty());
}

#[expand(on_each_device)]
#[rstest]
fn msd_block_follows_its_store_to_a_new_type_and_device(device: Device) {
    let mut store = VarStore::new(CPU);
    let block = nn::msd_block(store.root(), 1, MsdConfig { depth: 3, ..Default::default() });
    let x = random(&[1, 1, 8, 8], 0, Kind::Float, CPU);
    let expected = reference::msd_block(&x, &block.weights, &block.bias, &[1, 2, 3], None);
    store.half();
    store.set_device(device);
    let y = block.forward(&x.to_kind(Kind::Half).to(device));
    assert_eq!((y.kind(), y.device()), (Kind::Half, device));
    assert_within("output", &y, &expected, 4e-3);
}

#[expand(on_each_device)]
#[rstest]
fn the_stored_msd_checkpoint_loads(device: Device) {
    let mut store = VarStore::new(device);
    let network = nn::msd_network(store.root(), 1, 2, MsdConfig { depth: 4, ..Default::default() });
    store.load(fixture("msd_network.safetensors")).unwrap();
    // f64, so that the final convolution cannot use TF32.
    store.double();
    let (x, y) = crate::torchscript::stored_example("msd");
    assert_within("output", &network.forward(&x.to_kind(Kind::Double).to(device)), &y, 1e-5);
}

#[expand(on_each_device)]
#[rstest]
fn msd_network_learns_a_filter(device: Device) {
    if !in_seeded_process(&[]) {
        return;
    }
    let store = VarStore::new(device);
    let network = nn::msd_network(
        store.root(),
        1,
        1,
        MsdConfig { depth: 12, dilations: vec![1, 2], ..Default::default() },
    );
    let x = random(&[4, 1, 24, 24], 0, Kind::Float, device);
    let target = reference::msd_conv(&x, &random(&[1, 1, 3, 3], 1, Kind::Float, device), None, 1, false);
    let mut optimiser = tch::nn::Adam::default().build(&store, 2e-2).unwrap();
    let loss = || network.forward(&x).mse_loss(&target, Reduction::Mean);
    let first = loss().double_value(&[]);
    (0..150).for_each(|_| optimiser.backward_step(&loss()));
    assert!(loss().double_value(&[]) < first / 50.0);
}
