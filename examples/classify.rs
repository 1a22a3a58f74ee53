//! Classifies a picture with a TorchScript file.

#[path = "common/mod.rs"]
#[allow(dead_code, reason = "each example uses a part")]
mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tch::vision::imagenet;
use tch::{Kind, Tensor};
use tch_ops::{InferenceModel, InferenceOptions};

/// Prints the five likeliest ImageNet classes of a picture.
#[derive(Parser)]
struct Options {
    /// A scripted or traced classifier of 224x224 pictures
    model: PathBuf,
    /// A PNG, JPEG or TIFF
    picture: PathBuf,
    /// Stay on the CPU even if there is a GPU, which computes in f16
    #[arg(long)]
    cpu: bool,
}

/// The middle square, at the size and with the mean and deviation that such networks are trained on.
fn network_input(picture: &Tensor) -> Result<Tensor> {
    let (_, height, width) = picture.size3()?;
    let side = height.min(width);
    let square = picture.narrow(1, (height - side) / 2, side).narrow(2, (width - side) / 2, side);
    let small = square.unsqueeze(0).internal_upsample_bilinear2d_aa([224, 224], false, None, None);
    let per_channel = |values: [f32; 3]| Tensor::from_slice(&values).view([3, 1, 1]);
    Ok((small - per_channel([0.485, 0.456, 0.406])) / per_channel([0.229, 0.224, 0.225]))
}

fn run(Options { model, picture, cpu }: &Options) -> Result<()> {
    let (input, device) = (network_input(&common::read_picture(picture)?)?, common::choose_device(*cpu));
    let options = InferenceOptions::new(device);
    let options = if device.is_cuda() { options.kind(Kind::Half).channels_last(true) } else { options };
    let model = InferenceModel::load(model, options)?;
    println!("{model}");

    let logits = model.forward(&[input])?.into_iter().next().context("the model gives no tensor")?;
    ensure!(logits.size() == [1, 1000], "expected 1000 logits, got the shape {:?}", logits.size());
    for (probability, class) in imagenet::top(&logits.softmax(1, Kind::Float), 5) {
        println!("{:6.2}%  {class}", 100.0 * probability);
    }
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}
