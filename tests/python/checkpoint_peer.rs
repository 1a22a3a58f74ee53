//! For `test_layers.py`: `checkpoint_peer FOLDER` saves the start values of each layer, loads Python's checkpoint,
//! takes one step of SGD, and saves the result.

use std::path::PathBuf;

use tch::Tensor;
use tch::nn::{Module, OptimizerConfig, Sgd, VarStore};
use tch_ops::nn::{self, MsdConfig, ShiftConfig, ShiftInit, SpatialIrnnConfig};

fn main() -> anyhow::Result<()> {
    let folder = PathBuf::from(std::env::args().nth(1).unwrap_or_default());
    let mut store = VarStore::new(tch::Device::Cpu);
    let (root, msd) = (store.root(), MsdConfig { depth: 3, width: 2, dilations: vec![1, 2], dimensions: 2 });
    tch::manual_seed(0);
    let random = ShiftConfig { shifts: ShiftInit::Random, ..Default::default() };
    let network = tch::nn::seq()
        .add(nn::msd_regression(&root / 0, 2, 3, msd.clone()))
        .add(nn::spatial_irnn(&root / 1, 3, SpatialIrnnConfig { alpha: 0.5 }))
        .add(nn::shift_conv2d(&root / 2, 12, 4, 3, ShiftConfig { bias: true, ..Default::default() }))
        .add(nn::msd_block(&root / 3, 4, msd.clone()))
        .add(nn::shift_conv2d(&root / 4, 10, 2, 5, random))
        .add(nn::msd_segmentation(&root / 5, 2, 3, msd));
    store.save(folder.join("start.safetensors"))?;
    store.load(folder.join("python.safetensors"))?;
    let loss = network.forward(&Tensor::read_npy(folder.join("x.npy"))?).mean(None);
    Sgd::default().build(&store, 0.1)?.backward_step(&loss);
    Ok(store.save(folder.join("rust.safetensors"))?)
}
