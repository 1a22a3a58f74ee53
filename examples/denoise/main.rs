//! Trains a mixed-scale dense network to denoise a photograph.
//!
//! The default picture, `camera.png`, is by Lav Varshney, who put it in the public domain (CC0); the copy is
//! scikit-image's.

#[path = "../common/mod.rs"]
mod common;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tch::nn::{Adam, OptimizerConfig, VarStore};
use tch::{CModule, Device, Kind, Reduction, Tensor};
use tch_ops::cuda::Graph;
use tch_ops::nn::{MsdConfig, MsdNetwork, f_msd_network};

const PATCH: i64 = 48;
const BATCH: i64 = 8;
const SMALLEST_SIDE: i64 = 16;
const LEARNING_RATE: f64 = 1e-2;

/// Trains a network to denoise the left three quarters of a picture, and tests it on the rest.
#[derive(Parser)]
struct Options {
    /// A PNG, JPEG or TIFF: grey or colour, 8 or 16 bits [default: a photograph that is built in]
    picture: Option<PathBuf>,
    /// The deviation of the noise that is added, where white is 255
    #[arg(long, default_value_t = 25.0)]
    noise: f64,
    /// Training steps
    #[arg(long, default_value_t = 1500)]
    steps: u64,
    /// Layers of the network
    #[arg(long, default_value_t = 30)]
    depth: i64,
    /// Where to write the test part: noisy, denoised and clean, side by side
    #[arg(long, default_value = "denoise.png")]
    output: PathBuf,
    /// Where to save the network as TorchScript
    #[arg(long, default_value = "denoise.pt")]
    model: PathBuf,
    /// Stay on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// On a GPU, launch each kernel by itself instead of replaying a CUDA graph
    #[arg(long)]
    no_graph: bool,
    /// The seed of the start values and the noise
    #[arg(long, default_value_t = 0)]
    seed: i64,
}

/// The network sees values around zero, and predicts the correction.
fn denoise(network: &MsdNetwork, noisy: &Tensor) -> tch_ops::Result<Tensor> {
    Ok(noisy + network.f_forward(&((noisy - 0.5) * 4.0))? * 0.25)
}

fn psnr(picture: &Tensor, clean: &Tensor) -> f64 {
    -10.0 * picture.mse_loss(clean, Reduction::Mean).double_value(&[]).log10()
}

fn gaussian_blur(picture: &Tensor, deviation: f64) -> Tensor {
    let radius = (3.0 * deviation).ceil() as i64;
    let offsets = Tensor::arange_start(-radius, radius + 1, (Kind::Float, picture.device()));
    let bell = (offsets.square() / (-2.0 * deviation * deviation)).softmax(0, Kind::Float);
    let padded = picture.replication_pad2d([radius; 4]);
    [2, 3].iter().fold(padded, |blurred, &axis| blurred.unfold(axis, 2 * radius + 1, 1).matmul(&bell))
}

fn train(network: &MsdNetwork, store: &VarStore, clean: &Tensor, options: &Options) -> Result<()> {
    let (device, (_, height, width)) = (store.device(), clean.size3()?);
    let side = PATCH.min(height).min(width);
    let patches = clean.unfold(1, side, 1).unfold(2, side, 1).permute([1, 2, 0, 3, 4]);
    let backward_pass = || {
        let corner = [height, width]
            .map(|size| Some(Tensor::randint(size - side + 1, [BATCH], (Kind::Int64, device))));
        let clean = patches.index(&corner).contiguous();
        let noisy = &clean + clean.randn_like() * (options.noise / 255.0);
        let loss = denoise(network, &noisy)?.mse_loss(&clean, Reduction::Mean);
        loss.f_backward()?;
        Ok(loss.detach())
    };

    // The optimiser stays outside the graph, which would freeze its step count and learning rate.
    let mut optimiser = Adam::default().build(store, LEARNING_RATE)?;
    let mut captured = None;
    if device.is_cuda() && !options.no_graph {
        drop(backward_pass()?);
        optimiser.zero_grad();
        captured = Some(Graph::capture(device, backward_pass)?);
    }
    let bar = common::progress_bar(options.steps)?;
    for step in 0..options.steps {
        let loss = match &mut captured {
            Some((graph, loss)) => graph.replay().map(|()| loss.shallow_clone())?,
            None => {
                optimiser.zero_grad();
                backward_pass()?
            }
        };
        optimiser.set_lr(LEARNING_RATE * (1.0 - step as f64 / options.steps as f64));
        optimiser.step();
        if step % 50 == 0 {
            bar.set_message(format!("{:.1} dB", -10.0 * loss.double_value(&[]).log10()));
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(())
}

fn run(options: &Options) -> Result<()> {
    ensure!(
        options.noise > 0.0 && options.noise.is_finite(),
        "--noise must be above 0, not {}",
        options.noise
    );
    let picture = match &options.picture {
        Some(path) => common::read_picture(path)?,
        None => common::decode_picture(include_bytes!("camera.png"))?,
    };
    let (channels, height, width) = picture.size3()?;
    ensure!(
        height.min(width) >= SMALLEST_SIDE,
        "the picture is {width}x{height}; each side must be {SMALLEST_SIDE} or more"
    );
    for path in [&options.output, &options.model] {
        common::check_output(path, options.picture.as_deref())?;
    }
    let is_writable = common::is_picture_name(&options.output);
    ensure!(is_writable, "--output must end in .png, .jpg or .tif, not {}", options.output.display());

    let device = common::choose_device(options.cpu);
    tch::manual_seed(options.seed);
    let mut store = VarStore::new(device);
    let config = MsdConfig { depth: options.depth, dilations: vec![1, 1, 2, 1, 3], ..Default::default() };
    let network = f_msd_network(store.root(), channels, channels, config)?;
    let parts = picture.to(device).split_with_sizes([width - width / 4, width / 4], 2);
    let clean = parts[1].unsqueeze(0);
    let noisy = &clean + clean.randn_like() * (options.noise / 255.0);

    let start = Instant::now();
    train(&network, &store, &parts[0], options)?;
    store.freeze();
    let denoised = denoise(&network, &noisy)?;
    let (before, after) = (psnr(&noisy, &clean), psnr(&denoised, &clean));
    println!("trained for {} steps in {:.1} s", options.steps, start.elapsed().as_secs_f64());
    let blurred = (3..=30)
        .map(|tenths| psnr(&gaussian_blur(&noisy, f64::from(tenths) / 10.0), &clean))
        .fold(f64::MIN, f64::max);
    println!("PSNR on the right quarter, which training never saw:");
    println!("  noisy               {before:.2} dB");
    println!("  best Gaussian blur  {blurred:.2} dB");
    println!("  denoised            {after:.2} dB ({:+.2})", after - before);

    common::write_picture(&options.output, &Tensor::cat(&[&noisy, &denoised, &clean], 3).squeeze_dim(0))?;
    // Traced on the CPU, the model opens on any machine; `CModule::load_on_device` moves it.
    store.set_device(Device::Cpu);
    let example = [Tensor::zeros([1, channels, SMALLEST_SIDE, SMALLEST_SIDE], (Kind::Float, Device::Cpu))];
    let mut forward = |x: &[Tensor]| vec![denoise(&network, &x[0]).expect("the network has just run")];
    let model = CModule::create_by_tracing("Denoiser", "forward", &example, &mut forward)?;
    model.save(&options.model).with_context(|| format!("cannot write {}", options.model.display()))?;
    println!("wrote {} and {}", options.output.display(), options.model.display());
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}
