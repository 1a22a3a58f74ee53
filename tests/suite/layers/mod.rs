//! The layers: variable names, start values, checkpoints and training.

mod batch_norm;
mod composites;
mod conv;
mod conv_batch_norm;
mod irnn;
mod msd;
mod msd_models;
mod shift;

use std::collections::BTreeMap;

use rstest::rstest;
use tch::nn::{ModuleT, Path, VarStore};
use tch::{Device, Kind};
use tch_ops::nn;

use crate::support::{KINDS, expand, on_each_device, random};

fn shapes(store: &VarStore) -> BTreeMap<String, Vec<i64>> {
    store.variables().into_iter().map(|(name, tensor)| (name, tensor.size())).collect()
}

fn named(shapes: &[(&str, &[i64])]) -> BTreeMap<String, Vec<i64>> {
    shapes.iter().map(|&(name, shape)| (name.into(), shape.into())).collect()
}

fn small() -> nn::MsdConfig {
    nn::MsdConfig { depth: 3, ..Default::default() }
}

type Build = fn(Path) -> Box<dyn ModuleT>;

#[expand(on_each_device)]
#[rstest]
#[case::batch_norm(|path: Path| Box::new(nn::batch_norm(path, 2, Default::default())) as _)]
#[case::conv2d(|path: Path| Box::new(nn::conv2d(path, 2, 4, [3, 3], Default::default())) as _)]
#[case::conv(|path: Path| Box::new(nn::conv(path, 2, 4, &[3, 3], Default::default())) as _)]
#[case::conv_batch_norm(|path: Path| Box::new(nn::conv_batch_norm([&path / 0, &path / 1], 2, 4, &[3, 3], nn::ConvConfig::default().bias(false), Default::default())) as _)]
#[case::conv_transpose(|path: Path| Box::new(nn::conv_transpose(path, 2, 4, &[3, 3], Default::default())) as _)]
#[case::layer_norm(|path: Path| Box::new(nn::layer_norm(path, 2, 1, Default::default())) as _)]
#[case::group_norm(|path: Path| Box::new(nn::group_norm(path, 1, 2, Default::default(), Default::default())) as _)]
#[case::depthwise(|path: Path| Box::new(nn::depthwise_conv2d(path, 2, [3, 3], Default::default())) as _)]
#[case::irnn(|path: Path| Box::new(nn::spatial_irnn(path, 2, Default::default())) as _)]
#[case::shift(|path: Path| Box::new(nn::shift_conv2d(path, 2, 4, 3, Default::default())) as _)]
#[case::msd_block(|path: Path| Box::new(nn::msd_block(path, 2, small())) as _)]
#[case::msd_network(|path: Path| Box::new(nn::msd_network(path, 2, 3, small())) as _)]
#[case::msd_regression(|path: Path| Box::new(nn::msd_regression(path, 2, 3, small())) as _)]
#[case::msd_segmentation(|path: Path| Box::new(nn::msd_segmentation(path, 2, 3, small())) as _)]
fn a_layer_takes_the_type_that_its_store_has_already(device: Device, #[case] build: Build) {
    for kind in KINDS {
        let mut store = VarStore::new(device);
        store.set_kind(kind);
        let (layer, x) = (build(store.root()), random(&[2, 2, 6, 6], 0, kind, device));
        for (name, variable) in store.variables() {
            assert_eq!(variable.kind(), if name == "shifts" { Kind::Int64 } else { kind }, "{name}");
        }
        layer.forward_t(&x, true).sum(None).backward();
        assert_eq!(layer.forward_t(&x, false).kind(), kind);
    }
}
