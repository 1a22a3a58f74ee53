//! Trains a classifier of stripes' directions with a captured step, f16, clipping, checkpoints and any number of GPUs:
//!
//! ```sh
//! cargo run --release --example train_classifier -- run.safetensors
//! torchrun --nproc-per-node 2 --no-python target/release/examples/train_classifier run.safetensors
//! ```
//!
//! Stop it at any time, and the same command goes on from the last checkpoint.

use std::f64::consts::PI;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tch::nn::{self, Module};
use tch::{Kind, Tensor};
use tch_ops::Autocast;
use tch_ops::optim::{AdamW, CapturedStep, LossScaling, Optimizer, ProcessGroup};

const CLASSES: i64 = 6;
const STEPS: u64 = 300;

/// Noisy stripes, and their directions.
fn draw(count: i64) -> [Tensor; 2] {
    let labels = Tensor::randint(CLASSES, [count], tch::kind::INT64_CPU);
    let angle = (labels.to_kind(Kind::Float) * PI / CLASSES).view([-1, 1, 1, 1]);
    let x = Tensor::arange(16, tch::kind::FLOAT_CPU);
    let stripes = (&x * angle.cos() + x.unsqueeze(1) * angle.sin() + angle.rand_like() * 2.0 * PI).sin();
    [&stripes + stripes.randn_like(), labels]
}

fn main() -> Result<()> {
    let checkpoint = PathBuf::from(std::env::args_os().nth(1).context("name a file for the checkpoint")?);
    let group = ProcessGroup::from_env(Duration::from_secs(60))?;
    let device = group.device();
    tch_ops::f_accelerate()?;
    // With one seed, one checkpoint holds the generators of all ranks.
    tch::manual_seed(0);

    let store = nn::VarStore::new(device);
    let strided = nn::ConvConfig { stride: 2, ..Default::default() };
    let model = nn::seq()
        .add(nn::conv2d(store.root() / "first", 1, 16, 5, Default::default()))
        .add_fn(Tensor::relu)
        .add(nn::conv2d(store.root() / "second", 16, 32, 3, strided))
        .add_fn(|x| x.relu().adaptive_avg_pool2d([1, 1]).flatten(1, -1))
        .add(nn::linear(store.root().set_group(1) / "head", 32, CLASSES, Default::default()));

    let mut optimizer = Optimizer::new(&store, AdamW::new(1e-2))?;
    optimizer.set_group(1, AdamW::new(1e-2).weight_decay(0.0))?;
    optimizer.set_max_gradient_norm(1.0)?;
    optimizer.set_loss_scaling(LossScaling::default())?;
    if checkpoint.exists() {
        optimizer.load(&checkpoint)?;
    }
    optimizer.distribute(&group)?;

    let mut step = CapturedStep::new(optimizer, |batch| {
        let _f16 = device.is_cuda().then(|| Autocast::enable(device, Kind::Half)).transpose()?;
        Ok(model.forward(&batch[0]).cross_entropy_for_logits(&batch[1]))
    });
    for done in step.optimizer().steps()..STEPS {
        step.optimizer().set_learning_rate(5e-3 * (1.0 + (PI * done as f64 / STEPS as f64).cos()))?;
        let share = draw(64 * group.size() as i64).map(|all| all.narrow(0, 64 * group.rank() as i64, 64));
        let loss = step.run(&share)?;
        if (done + 1) % 50 == 0 && group.rank() == 0 {
            step.optimizer().save(&checkpoint)?;
            println!("step {}: loss {:.3}", done + 1, loss.double_value(&[]));
        }
    }

    let [images, labels] = draw(1000).map(|tensor| tensor.to(device));
    let accuracy = model.forward(&images).accuracy_for_logits(&labels).double_value(&[]);
    println!("rank {}: {:.1}% of new pictures are right", group.rank(), 100.0 * accuracy);
    ensure!(accuracy > 0.9, "the network did not learn");
    Ok(())
}
