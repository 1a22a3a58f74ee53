use rstest::rstest;
use tch::nn::{ConvConfig, Init, Module, VarStore};
use tch::{Device, Kind};
use tch_ops::nn::{self, Conv2dConfig, DepthwiseConfig};

use super::shapes;
use crate::cases::same;
use crate::support::{CPU, assert_close, assert_error, expand, on_each_device, random};

#[expand(on_each_device)]
#[rstest]
fn depthwise_takes_the_checkpoint_of_tchs_layer(device: Device) {
    let (mut store, theirs) = (VarStore::new(device), VarStore::new(CPU));
    let config = ConvConfig {
        stride: 2,
        padding: 2,
        groups: 60,
        bs_init: Init::Uniform { lo: -1.0, up: 1.0 },
        ..Default::default()
    };
    let peer = tch::nn::conv2d(theirs.root(), 60, 120, 5, config);
    let config = DepthwiseConfig { window: same([5, 5], [2, 2]), multiplier: 2, ..Default::default() };
    let layer = nn::depthwise_conv2d(store.root(), 60, [5, 5], config);
    assert_eq!(shapes(&store), shapes(&theirs));
    assert!(
        (layer.weight.std(false).double_value(&[]) / peer.ws.std(false).double_value(&[]) - 1.0).abs() < 0.1
    );

    let file = tempfile::NamedTempFile::with_suffix(".safetensors").unwrap();
    theirs.save(&file).unwrap();
    store.load(&file).unwrap();
    let x = random(&[2, 60, 9, 8], 0, Kind::Float, CPU);
    assert_close("output", &layer.forward(&x.to(device)), &peer.forward(&x));
}

#[test]
fn a_bad_depthwise_config_is_named_and_adds_no_variable() {
    let (store, plain) = (VarStore::new(CPU), DepthwiseConfig::default());
    let with = |kernel, config| nn::f_depthwise_conv2d(store.root(), 4, kernel, config);
    assert_error(with([0, 3], plain), &["nn::depthwise_conv2d", "`kernel`", "got [0, 3]"]);
    assert_error(with([3, 3], DepthwiseConfig { multiplier: 0, ..plain }), &["multiplier", "got 0"]);
    assert_error(with([3, 3], DepthwiseConfig { window: same([3, 3], [0, 1]), ..plain }), &["`stride`"]);
    assert!(store.is_empty());
}

#[expand(on_each_device)]
#[rstest]
fn conv2d_takes_the_checkpoint_of_tchs_layer(device: Device) {
    let (mut store, theirs) = (VarStore::new(device), VarStore::new(CPU));
    let config = ConvConfig {
        stride: 2,
        padding: 1,
        groups: 3,
        bs_init: Init::Uniform { lo: -1.0, up: 1.0 },
        ..Default::default()
    };
    let peer = tch::nn::conv2d(theirs.root(), 30, 60, 3, config);
    let config = Conv2dConfig { window: same([3, 3], [2, 2]), groups: 3, relu: true, ..Default::default() };
    let layer = nn::conv2d(store.root(), 30, 60, [3, 3], config);
    assert_eq!(shapes(&store), shapes(&theirs));

    let file = tempfile::NamedTempFile::with_suffix(".safetensors").unwrap();
    theirs.save(&file).unwrap();
    store.load(&file).unwrap();
    let x = random(&[2, 30, 9, 8], 0, Kind::Float, CPU);
    assert_close("output", &layer.forward(&x.to(device)), &peer.forward(&x).relu());
}

#[test]
fn a_bad_conv2d_config_is_named_and_adds_no_variable() {
    let store = VarStore::new(CPU);
    let with = |filters, groups| {
        nn::f_conv2d(store.root(), 6, filters, [3, 3], Conv2dConfig { groups, ..Default::default() })
    };
    assert_error(with(4, 0), &["nn::conv2d", "groups", "got 0"]);
    assert_error(with(4, 3), &["`filters`", "multiple of 3", "got 4"]);
    assert_error(with(4, 4), &["`channels`", "got 6"]);
    assert!(store.is_empty());
}
