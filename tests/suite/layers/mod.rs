//! The layers: variable names, start values, checkpoints and training.

mod batch_norm;
mod conv;
mod irnn;
mod msd;
mod msd_models;
mod shift;

use std::collections::BTreeMap;

use tch::nn::VarStore;

fn shapes(store: &VarStore) -> BTreeMap<String, Vec<i64>> {
    store.variables().into_iter().map(|(name, tensor)| (name, tensor.size())).collect()
}

fn named(shapes: &[(&str, &[i64])]) -> BTreeMap<String, Vec<i64>> {
    shapes.iter().map(|&(name, shape)| (name.into(), shape.into())).collect()
}
