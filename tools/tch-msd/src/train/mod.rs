//! Trains a network on patches, keeps the best one, and resumes where it was stopped.

mod data;
mod model;
mod patches;
mod report;

use std::f64::consts::PI;
use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use data::{Data, Part};
use indicatif::HumanDuration;
use model::Model;
use patches::{Patches, Shape};
use report::{Table, Validation, save_preview};
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};
use tch_ops::nn::MsdConfig;
use tch_ops::optim::{Adam, CapturedStep, Optimizer};

use crate::network::Recipe;
use crate::process;

/// Trains a network to turn inputs into targets. After an interruption, the same command goes on.
#[derive(clap::Parser)]
pub struct Options {
    /// The .safetensors file for the best network. A table, a preview and the run's state go beside it
    checkpoint: PathBuf,
    /// An input and its target, each a TIFF, a picture or a folder of them. More pairs may follow
    #[arg(required = true, num_args = 2.., value_names = ["INPUT", "TARGET"])]
    pairs: Vec<PathBuf>,
    /// The targets are labels
    #[arg(long)]
    segment: bool,
    /// A target value that means "no label". NaN always does, and so do negative labels
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    unlabelled: Option<f64>,
    /// Give the network this odd number of neighbouring slices
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..256))]
    slab: u16,
    /// Train a 3D network
    #[arg(long = "3d", conflicts_with = "slab")]
    is_3d: bool,
    /// The network's layers
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u16).range(1..))]
    depth: u16,
    /// The channels that each layer adds
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    width: u8,
    /// The layers cycle through these [default: 1 to 10, or 1 to 3 in 3D]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(i64).range(1..))]
    dilations: Option<Vec<i64>>,
    /// The length of the training. A finished run goes on if this is raised
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u64).range(1..))]
    steps: u64,
    /// The side of a patch [default: 96, or 32 in 3D]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    patch: Option<u16>,
    /// The patches in a step [default: 8, or 2 in 3D]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    batch: Option<u16>,
    /// Adam's at the start; it falls to zero
    #[arg(long, default_value_t = 0.01)]
    learning_rate: f64,
    /// Do not mirror patches, for a task in which left and right differ
    #[arg(long)]
    no_flips: bool,
    /// For the start values and the patches
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// Start afresh, and replace the checkpoint and the run's state
    #[arg(long)]
    restart: bool,
    /// Stay on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

/// The steps between two validations, each of which also saves the run's state.
const ROUND: u64 = 100;
/// The batches that validate, and that the scalings are fitted to.
const FIXED_BATCHES: u64 = 8;
/// Before the names of the variables that belong to the run and not to the network.
const RUN: &str = "run";

impl Options {
    /// Patches are no larger than the smallest slice and volume.
    fn shape(&self, data: &Data) -> Shape {
        let (patch, batch) = if self.is_3d { (32, 2) } else { (96, 8) };
        let side = |length: fn(&data::Slice) -> i64| {
            data.slices.iter().map(length).fold(self.patch.unwrap_or(patch).into(), i64::min)
        };
        Shape {
            depth: self.is_3d.then(|| side(|slice| slice.volume.len() as i64) as usize),
            slab: self.slab.into(),
            size: [side(|slice| slice.size[0]), side(|slice| slice.size[1])],
            batch: self.batch.unwrap_or(batch).into(),
            flips: !self.no_flips,
        }
    }

    fn config(&self, shape: Shape) -> Result<MsdConfig> {
        let shortest =
            shape.size.into_iter().fold(shape.depth.map_or(i64::MAX, |depth| depth as i64), i64::min);
        let dilations = self
            .dilations
            .clone()
            .unwrap_or_else(|| (1..=shortest.min(if self.is_3d { 3 } else { 10 })).collect());
        let fit = dilations.iter().all(|&dilation| dilation <= shortest);
        ensure!(fit, "no dilation may be above the patches' shortest side, which is {shortest}");
        Ok(MsdConfig {
            depth: self.depth.into(),
            width: self.width.into(),
            dilations,
            dimensions: 2 + usize::from(self.is_3d),
        })
    }

    /// All that must be the same for a run to go on.
    fn summary(&self, data: &Data, shape: Shape, config: &MsdConfig, input_sum: f64) -> String {
        let Self { segment, unlabelled, slab, is_3d, depth, width, learning_rate, seed, .. } = self;
        format!(
            "segment {segment}; unlabelled {unlabelled:?}; slab {slab}; 3d {is_3d}; depth {depth}; width {width}; dilations {:?}; \
             learning rate {learning_rate}; seed {seed}; flips {}; {} slices; patch {:?}; batch {}; data with the sums {:.5e} and {input_sum:.5e}",
            config.dilations,
            shape.flips,
            data.slices.len(),
            shape.size,
            shape.batch,
            data.target_sum,
        )
    }

    fn beside(&self, ending: &str) -> PathBuf {
        self.checkpoint.with_extension(ending)
    }
}

/// Names the first setting in which the stored run differs.
fn check_same_run(state: &Path, summary: &str) -> Result<()> {
    // The optimiser says what is wrong with a file that cannot be read.
    let tensors = Tensor::read_safetensors(state).unwrap_or_default();
    let Some((_, stored)) = tensors.iter().find(|(name, _)| *name == format!("{RUN}.summary")) else {
        return Ok(());
    };
    let stored = Vec::<u8>::try_from(stored)?;
    match String::from_utf8_lossy(&stored)
        .split("; ")
        .zip(summary.split("; "))
        .find(|(then, now)| then != now)
    {
        Some((then, now)) => bail!("{} is from a run with {then}, and this one has {now}", state.display()),
        None => Ok(()),
    }
}

pub fn train(options: &Options) -> Result<()> {
    let (checkpoint, state) = (&options.checkpoint, options.beside("resume"));
    ensure!(options.slab % 2 == 1, "--slab must be odd, so that a slice is in the middle");
    ensure!(options.learning_rate > 0.0, "--learning-rate must be above 0");
    let is_named_well = checkpoint.extension().is_some_and(|ending| ending == "safetensors");
    ensure!(
        is_named_well,
        "the checkpoint comes first, and its name ends in .safetensors, unlike {}",
        checkpoint.display()
    );
    let resumes = state.exists() && !options.restart;
    ensure!(
        resumes || options.restart || !checkpoint.exists(),
        "{} exists; --restart would replace it",
        checkpoint.display()
    );
    process::staging_in(process::folder_of(checkpoint))?;

    let (device, data) = (process::choose_device(options.cpu), Data::survey(options)?);
    let shape = options.shape(&data);
    let (config, seed) = (options.config(shape)?, options.seed.into());
    let fixed = |patches: &mut Patches| {
        (0..FIXED_BATCHES).map(|step| patches.batch(step)).collect::<Result<Vec<_>>>()
    };
    let held_out = fixed(&mut Patches::new(&data, Part::Validation, Shape { flips: false, ..shape }, seed))?;
    let held_out: Vec<_> = held_out.into_iter().map(|batch| batch.map(|tensor| tensor.to(device))).collect();
    let mut patches = Patches::new(&data, Part::Training, shape, seed);
    let first = fixed(&mut patches)?;
    let summary = options.summary(&data, shape, &config, first[0][0].sum(Kind::Double).double_value(&[]));
    let recipe = Recipe {
        dilations: config.dilations.clone(),
        slab: options.slab.into(),
        labels: data.labels.clone(),
    };

    tch::manual_seed(seed as i64);
    let store = VarStore::new(device);
    let model = Model::new(store.root(), config, data.labels.len() as i64, &first)?;
    let of_run = |name, tensor: Tensor| store.root().sub(RUN).add(name, tensor.to(device), false);
    let _ = of_run("summary", Tensor::from_slice(summary.as_bytes()));
    let mut best = of_run("best_loss", f64::INFINITY.into());
    // The sum of this round's losses, and their count.
    let mut losses = of_run("losses", Tensor::zeros([2], (Kind::Double, Device::Cpu)));
    let mut optimizer = Optimizer::new(&store, Adam::new(options.learning_rate))?;
    optimizer.set_max_gradient_norm(1.0)?;
    if resumes {
        let resumed = check_same_run(&state, &summary).and_then(|()| Ok(optimizer.load(&state)?));
        resumed.context("cannot resume (--restart starts afresh)")?;
        // A network that was removed is no longer the one to beat.
        if !checkpoint.exists() {
            let _ = best.fill_(f64::INFINITY);
        }
        println!("resuming after step {}", optimizer.steps());
    } else {
        optimizer.save(&state)?;
    }

    let steps = optimizer.steps()..options.steps;
    let mut table = Table::open(options.beside("loss.csv"), options.segment, steps.start);
    let mut step = CapturedStep::new(optimizer, |batch| {
        model.sums(&batch[0], &batch[1], false).map(|[loss, _, count]| loss / count)
    });
    let bar = process::progress_bar(options.steps as usize)?.with_position(steps.start);
    bar.reset_eta();
    thread::scope(|scope| {
        let ((sender, batches), mut ahead) = (sync_channel(4), steps.clone());
        scope.spawn(move || ahead.try_for_each(|number| sender.send(patches.batch(number)).ok()));
        for (done, batch) in steps.clone().zip(batches) {
            if process::is_interrupted() {
                step.optimizer().save(&state)?;
                bail!("interrupted after step {done}; the same command resumes");
            }
            step.optimizer().set_learning_rate(
                options.learning_rate * (1.0 + (PI * done as f64 / steps.end as f64).cos()) / 2.0,
            )?;
            let loss = step.run(&batch?)?;
            losses += Tensor::stack(&[&loss, &loss.ones_like()], 0);
            bar.inc(1);
            let done = done + 1;
            if done % ROUND != 0 && done != steps.end {
                continue;
            }
            let (validation, loss) =
                (Validation::of(&model, &held_out)?, losses.double_value(&[0]) / losses.double_value(&[1]));
            ensure!(
                validation.loss.is_finite(),
                "the training has diverged; try --restart with a lower --learning-rate"
            );
            let is_best = validation.loss < best.double_value(&[]);
            if is_best {
                recipe.save(
                    store.variables().into_iter().filter(|(name, _)| !name.starts_with(RUN)),
                    checkpoint,
                )?;
                save_preview(&options.beside("preview.png"), &model, &held_out[0])?;
                let _ = best.fill_(validation.loss);
            }
            table.add(done, loss, &validation)?;
            let _ = losses.zero_();
            step.optimizer().save(&state)?;
            let (mark, left) = (if is_best { ", the best" } else { "" }, HumanDuration(bar.eta()));
            bar.suspend(|| {
                println!("step {done}/{}: loss {loss:.5}, {validation}{mark}; {left} left", steps.end)
            });
        }
        Ok(())
    })?;
    ensure!(
        checkpoint.exists(),
        "this run is finished, and its network is gone; raise --steps, or pass --restart"
    );
    println!(
        "the best network, with the validation loss {:.5}, is in {}",
        best.double_value(&[]),
        checkpoint.display()
    );
    Ok(())
}
