//! Runs a trained mixed-scale dense network on a picture, a TIFF stack or a folder of slices.

#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "each example uses a part")]
mod common;
mod slices;

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};
use tch_ops::cuda::Tf32;
use tch_ops::nn::{MsdModel, f_load_msd};

/// Runs a trained MSD network. A 2D network takes each slice by itself, and a 3D one all of them as a volume.
/// A segmentation model writes each pixel's label.
#[derive(Parser)]
struct Options {
    /// A .safetensors file, as scripts/convert_checkpoint.py makes it
    checkpoint: PathBuf,
    /// A PNG, JPEG or TIFF, or a folder of them. Float TIFFs keep their values; integers become 0..1
    input: PathBuf,
    /// A file or, for a folder, a folder. TIFFs get unscaled 32-bit floats, and other formats 0..1 in 8 bits
    output: PathBuf,
    /// The dilations that the network was trained with [default: 1 to 10]
    #[arg(long, value_delimiter = ',')]
    dilations: Option<Vec<i64>>,
    /// Keep the values of integer pictures too, if the network was trained on those
    #[arg(long)]
    unscaled: bool,
    /// Stay on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

/// Each input file, and where its result goes.
fn jobs(options: &Options) -> Result<Vec<(PathBuf, PathBuf)>> {
    let Options { input, output, .. } = options;
    if !input.is_dir() {
        let is_writable = common::is_picture_name(output);
        ensure!(is_writable, "the output must end in .tif, .png or .jpg, not {}", output.display());
        common::check_output(output, Some(input))?;
        return Ok(vec![(input.clone(), output.clone())]);
    }
    ensure!(
        output.canonicalize().ok() != Some(input.canonicalize()?),
        "the output folder is the input folder"
    );
    let (mut jobs, mut taken) = (vec![], HashSet::new());
    for file in slices::list(input)? {
        let mut result = output.join(file.file_name().context("a file has no name")?);
        if !slices::is_tiff(&result) {
            result.set_extension("tif");
        }
        ensure!(taken.insert(result.clone()), "two inputs would both be written to {}", result.display());
        jobs.push((file, result));
    }
    std::fs::create_dir_all(output)
        .with_context(|| format!("cannot make the folder {}", output.display()))?;
    Ok(jobs)
}

/// From `[C, (D,) H, W]` to the same with the model's channels, or with the labels.
fn apply(model: &MsdModel, x: &Tensor) -> Result<Tensor> {
    let first = &model.network().block.weights[0];
    let (expected, got) = (first.size()[1], x.size()[0]);
    ensure!(got == expected, "the network takes {expected} channels, and the picture has {got}");
    let y = model.f_forward(&x.f_to_device(first.device())?.unsqueeze(0))?.squeeze_dim(0);
    let is_segmentation = matches!(model, MsdModel::Segmentation(_));
    Ok(if is_segmentation { y.argmax(0, true).to_kind(Kind::Float) } else { y }.to(Device::Cpu))
}

fn run(options: &Options) -> Result<()> {
    let mut store = VarStore::new(common::choose_device(options.cpu));
    let model = f_load_msd(store.root(), &options.checkpoint, options.dilations.as_deref())?;
    store.freeze();
    if store.device().is_cuda() {
        Tf32::OFF.set()?;
    }
    let white = if options.unscaled || matches!(model, MsdModel::Segmentation(_)) { 255.0 } else { 1.0 };
    let jobs = jobs(options)?;
    let bar = common::progress_bar(jobs.len() as u64)?;
    let read = |job: &(PathBuf, PathBuf)| slices::read(&job.0, options.unscaled);

    if model.network().block.weights[0].dim() == 4 {
        for job in bar.wrap_iter(jobs.iter()) {
            let results: Result<Vec<_>> = read(job)?.iter().map(|slice| apply(&model, slice)).collect();
            slices::write(&job.1, &results.with_context(|| job.0.display().to_string())?, white)?;
        }
    } else {
        let files = bar.wrap_iter(jobs.iter()).map(read).collect::<Result<Vec<_>>>()?;
        for (job, slices) in jobs.iter().zip(&files) {
            let is_alike = slices.iter().all(|slice| slice.size() == files[0][0].size());
            ensure!(is_alike, "{} has a slice of another size than the first", job.0.display());
        }
        let volume = apply(&model, &Tensor::f_stack(&files.iter().flatten().collect::<Vec<_>>(), 1)?)?;
        let mut results = volume.unbind(1).into_iter();
        for (job, slices) in jobs.iter().zip(&files) {
            slices::write(&job.1, &results.by_ref().take(slices.len()).collect::<Vec<_>>(), white)?;
        }
    }
    bar.finish_and_clear();
    println!("wrote {}", options.output.display());
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}
