//! Times whole training steps on this crate's layers and on tch's, and prints a Markdown table.
//! `docs/performance.md` describes the method.

mod layers;
mod networks;
#[allow(dead_code, reason = "only two operators lack a built-in")]
#[path = "../../tests/suite/reference.rs"]
mod reference;
#[path = "../../examples/derain/spanet.rs"]
mod spanet;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../operators/timing.rs"]
mod timing;

use anyhow::{Result, ensure};
use clap::Parser;
use layers::Library;
use networks::Network;
use tch::nn::{ModuleT, OptimizerConfig, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_ops::cuda::{Graph, Stream, empty_cache, memory_stats, reset_peak_memory};
use tch_ops::optim::{CapturedStep, Optimizer, Sgd};
use timing::seconds_per_step;

const GPU: Device = Device::Cuda(0);

#[derive(Parser)]
struct Options {
    /// Run the networks whose name contains one of these [default: all]
    names: Vec<String>,
    /// Leave tch's side out, as for a profiler
    #[arg(long)]
    ours: bool,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

struct Training {
    first_output: Tensor,
    seconds: f64,
    graph_seconds: f64,
    peak_bytes: u64,
    /// On our side only.
    fused: Option<Fused>,
}

/// The same training with `tch_ops::optim`, in seconds per step.
struct Fused {
    bare_graph: f64,
    captured_step: f64,
    optimiser: f64,
}

const LEARNING_RATE: f64 = 1e-7;
const MOMENTUM: f64 = 0.9;

fn train_fused(store: &VarStore, batch: &[Tensor], loss_of: impl Fn(&[Tensor]) -> Tensor) -> Result<Fused> {
    let mut optimizer = Optimizer::new(store, Sgd::new(LEARNING_RATE).momentum(MOMENTUM))?;
    optimizer.backward_step(&loss_of(batch))?;
    let replay = |work: &mut dyn FnMut() -> tch_ops::Result<()>| {
        empty_cache()?;
        let (mut graph, ()) = Graph::capture(GPU, work)?;
        seconds_per_step(GPU, || graph.replay())
    };
    let optimiser = replay(&mut || optimizer.step())?;
    let bare_graph = replay(&mut || optimizer.backward_step(&loss_of(batch)))?;
    let mut step = CapturedStep::new(optimizer, |batch| Ok(loss_of(batch)));
    // Past its warm-up and capture.
    (0..5).try_for_each(|_| step.run(batch).map(drop))?;
    Ok(Fused { bare_graph, captured_step: seconds_per_step(GPU, || step.run(batch).map(drop))?, optimiser })
}

fn train(network: &Network, library: Library) -> Result<Training> {
    let laid_out = |tensor: &Tensor| match tensor.dim() {
        4 if network.is_channels_last => tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1),
        _ => tensor.detach(),
    };
    empty_cache()?;
    let before = memory_stats(GPU)?.allocated;
    tch::manual_seed(0);
    let mut store = VarStore::new(GPU);
    let model = (network.build)(library, store.root());
    if network.kind == Kind::BFloat16 {
        store.bfloat16();
    }
    store.trainable_variables().iter_mut().for_each(|variable| variable.set_data(&laid_out(variable)));

    let x = laid_out(&Tensor::rand(network.input, (network.kind, GPU)));
    let first_output = tch::no_grad(|| model.forward_t(&x, true)).to_kind(Kind::Float).to(Device::Cpu);
    let target = match first_output.size()[..] {
        [batch, classes] => Tensor::randint(classes, [batch], (Kind::Int64, GPU)),
        _ => x.rand_like(),
    };
    let loss_of = |batch: &[Tensor]| match model.forward_t(&batch[0], true) {
        logits if logits.dim() == 2 => logits.cross_entropy_for_logits(&batch[1]),
        image => image.l1_loss(&batch[1], Reduction::Mean),
    };
    let batch = [x, target];
    let loss = || loss_of(&batch);
    let mut optimiser =
        tch::nn::Sgd { momentum: MOMENTUM, ..Default::default() }.build(&store, LEARNING_RATE)?;
    let mut step = || {
        optimiser.backward_step(&loss());
        Ok(())
    };

    // These also let cuDNN try its algorithms, whose workspaces would count as the peak.
    (0..2).try_for_each(|_| step())?;
    reset_peak_memory(GPU)?;
    let seconds = seconds_per_step(GPU, &mut step)?;
    let peak_bytes = memory_stats(GPU)?.peak_allocated - before;
    empty_cache()?;
    let (mut graph, ()) = Graph::capture(GPU, step)?;
    let graph_seconds = seconds_per_step(GPU, || graph.replay())?;
    drop(graph);
    let fused = matches!(library, Library::Ours).then(|| train_fused(&store, &batch, loss_of)).transpose()?;
    ensure!(tch::no_grad(loss).double_value(&[]).is_finite(), "{} diverged on {library:?}", network.name);
    Ok(Training { first_output, seconds, graph_seconds, peak_bytes, fused })
}

fn print_fused(networks: &[Network], results: Vec<Option<Fused>>) {
    println!("\n| With `optim` | Bare graph ms | Captured step ms | Ratio | Optimiser ms | Of the step |");
    println!("|---|{}", "--:|".repeat(5));
    for (network, Fused { bare_graph, captured_step, optimiser }) in
        networks.iter().zip(results.into_iter().flatten())
    {
        let [bare_graph, step, optimiser] =
            [bare_graph, captured_step, optimiser].map(|seconds| seconds * 1e3);
        let (name, ratio, share) = (network.name, step / bare_graph, 100.0 * optimiser / step);
        println!("| {name} | {bare_graph:.2} | {step:.2} | {ratio:.3}x | {optimiser:.3} | {share:.1}% |");
    }
}

fn compare(network: &Network) -> Result<Option<Fused>> {
    let (theirs, ours) = (train(network, Library::Tch)?, train(network, Library::Ours)?);
    let times =
        |theirs: f64, ours: f64| format!("{:.1} | {:.1} | {:.2}x", theirs * 1e3, ours * 1e3, theirs / ours);
    println!(
        "| {} | {} {}{} | {} | {} | {:.1} | {:.1} | {:.0e} |",
        network.name,
        network.input.map(|size| size.to_string()).join("x"),
        if network.kind == Kind::Float { "f32" } else { "bf16" },
        if network.is_channels_last { " nhwc" } else { "" },
        times(theirs.seconds, ours.seconds),
        times(theirs.graph_seconds, ours.graph_seconds),
        theirs.peak_bytes as f64 / 1e9,
        ours.peak_bytes as f64 / 1e9,
        timing::relative_error(&[ours.first_output], &[theirs.first_output]),
    );
    Ok(ours.fused)
}

fn time_ours(network: &Network) -> Result<Option<Fused>> {
    let Training { seconds, graph_seconds, fused, .. } = train(network, Library::Ours)?;
    println!("{}: {:.1} ms, as a graph {:.1} ms", network.name, seconds * 1e3, graph_seconds * 1e3);
    Ok(fused)
}

fn main() -> Result<()> {
    let Options { names, ours, .. } = Options::parse();
    let is_chosen =
        |network: &Network| names.is_empty() || names.iter().any(|part| network.name.contains(part));
    let networks: Vec<_> = networks::all().into_iter().filter(is_chosen).collect();
    ensure!(!networks.is_empty(), "no network has such a name");
    if let Err(reason) = Stream::current(GPU) {
        println!("skipped the models: {reason}");
        return Ok(());
    }
    tch::Cuda::cudnn_set_benchmark(true);
    if !ours {
        println!(
            "| Model | Input | tch ms | Ours ms | Ratio | tch graph ms | Our graph ms | Graph ratio | tch GB | Our GB | Error |"
        );
        println!("|---|---|{}", "--:|".repeat(9));
    }
    let fused = networks.iter().map(if ours { time_ours } else { compare }).collect::<Result<_>>()?;
    print_fused(&networks, fused);
    Ok(())
}
