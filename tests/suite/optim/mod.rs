//! `tch_ops::optim`. The references are tch's own optimisers, which use no fused kernel.

mod captured;
mod checkpoint;
mod ranks;
mod rules;

use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};

use crate::generic::channels_last;
use crate::support::random;

/// A channels-last convolution in group 0, and a linear layer in group 1.
fn network(kind: Kind, device: Device) -> VarStore {
    let mut store = VarStore::new(device);
    store.set_kind(kind);
    let value = |shape: &[i64], seed| random(shape, seed, kind, device) / 4;
    let _ = store.root().add("conv", channels_last(&value(&[8, 3, 3, 3], 0)), true);
    let _ = store.root().add("offset", value(&[8], 1), false);
    let _ = store.root().set_group(1).add("linear", value(&[8, 20], 2), true);
    store
}

fn batch(size: i64, step: u64, store: &VarStore) -> Tensor {
    random(&[size, 3, 5, 5], 100 + step, store.kind(), store.device())
}

fn loss(store: &VarStore, x: &Tensor) -> Tensor {
    let variables = store.variables();
    let hidden = x.conv2d(&variables["conv"], Some(&variables["offset"]), 1, 0, 1, 1).tanh().mean_dim(
        [2, 3].as_slice(),
        false,
        None,
    );
    (hidden.matmul(&variables["linear"]) - 1).square().mean(None)
}

/// All variables, in the order of their names.
fn snapshot(store: &VarStore) -> Tensor {
    let variables = std::collections::BTreeMap::from_iter(store.variables());
    Tensor::cat(&variables.values().map(|variable| variable.detach().flatten(0, -1)).collect::<Vec<_>>(), 0)
}
