//! Times `InferenceModel` on one image in f16 beside libtorch's ways to run the same file, and prints a Markdown table.
//! `docs/performance.md` describes the method.

#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../operators/timing.rs"]
mod timing;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::cuda::Graph;
use tch_ops::{Acceleration, InferenceModel, InferenceOptions};
use timing::{relative_error, seconds_per_step};

/// TorchScript profiles and recompiles in its first calls, and `InferenceModel` captures in its fourth.
const WARM_UP_CALLS: usize = 5;

#[derive(Parser)]
struct Options {
    /// What scripts/routing/save_networks.py wrote
    folder: PathBuf,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

fn warm_up(call: impl Fn() -> tch_ops::Result<Tensor>) -> tch_ops::Result<()> {
    (0..WARM_UP_CALLS).try_for_each(|_| call().map(drop))
}

/// The seconds that a call takes in a loop, and its result.
fn time_loop(device: Device, call: impl Fn() -> tch_ops::Result<Tensor>) -> Result<(f64, Tensor)> {
    warm_up(&call)?;
    Ok((seconds_per_step(device, || call().map(drop))?, call()?))
}

fn load(path: &Path, device: Device) -> Result<CModule> {
    CModule::load_on_device(path, device).with_context(|| format!("cannot load {}", path.display()))
}

/// The CPU has no graphs, so there it is a loop.
fn time_graph(model: &CModule, x: &Tensor) -> Result<f64> {
    let (device, call) = (x.device(), || Ok(model.forward_ts(&[x])?));
    if !device.is_cuda() {
        return Ok(time_loop(device, call)?.0);
    }
    warm_up(call)?;
    let (mut graph, _output) = Graph::capture(device, call)?;
    Ok(seconds_per_step(device, || graph.replay())?)
}

fn compare(folder: &Path, name: &str, device: Device) -> Result<()> {
    let path = folder.join(format!("{name}.pt"));
    let x = Tensor::randn([1, 224, 224, 3], (Kind::Half, device)).movedim(-1, 1);

    tch_ops::set_acceleration(Acceleration::Off);
    let plain = load(&path, device)?;
    let (looped, expected) = time_loop(device, || Ok(plain.forward_ts(&[&x])?))?;
    let optimized = time_graph(&load(&path.with_extension("optimized.pt"), device)?, &x)?;

    tch_ops::accelerate();
    let model =
        InferenceModel::load(&path, InferenceOptions::new(device).kind(Kind::Half).channels_last(true))?;
    let (ours, output) = time_loop(device, || Ok(model.forward(&[&x])?.swap_remove(0)))?;

    let beside = |theirs: f64| format!("{:.3} | {:.2}x", theirs * 1e3, theirs / ours);
    let error = relative_error(&[output], &[expected]);
    println!("| {name} | {:.3} | {} | {} | {error:.0e} |", ours * 1e3, beside(looped), beside(optimized));
    Ok(())
}

fn main() -> Result<()> {
    let Options { folder, .. } = Options::parse();
    let mut names = vec![];
    for entry in folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))? {
        names.extend(entry?.file_name().to_string_lossy().strip_suffix(".optimized.pt").map(String::from));
    }
    ensure!(!names.is_empty(), "{} has no networks: run scripts/routing/save_networks.py", folder.display());
    names.sort();

    let device = timing::gpu_or_cpu();
    let _no_grad = tch::no_grad_guard();
    if device.is_cuda() {
        tch::Cuda::cudnn_set_benchmark(true);
    }
    println!(
        "| Network, on {device:?} | Ours ms | `forward_ts` ms | Ratio | Optimised graph ms | Ratio | Error |"
    );
    println!("|---|{}", "--:|".repeat(6));
    names.iter().try_for_each(|name| compare(&folder, name, device))
}
