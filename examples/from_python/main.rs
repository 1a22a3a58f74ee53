//! Runs the model that `export.py` trained in Python.

#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "each example uses a part")]
mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tch::CModule;

/// Applies a TorchScript model that holds tch-ops' operators to a picture.
#[derive(Parser)]
struct Options {
    /// The file that examples/from_python/export.py wrote
    model: PathBuf,
    /// A PNG, JPEG or TIFF
    input: PathBuf,
    /// A picture with 8 bits
    output: PathBuf,
    /// Stay on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

fn run(Options { model, input, output, cpu }: &Options) -> Result<()> {
    ensure!(
        common::is_picture_name(output),
        "the output must end in .png, .jpg or .tif, not {}",
        output.display()
    );
    common::check_output(output, Some(input))?;
    let (picture, device) = (common::read_picture(input)?, common::choose_device(*cpu));

    tch_ops::init();
    let module =
        CModule::load_on_device(model, device).with_context(|| format!("cannot load {}", model.display()))?;
    let result = tch::no_grad(|| module.forward_ts(&[picture.unsqueeze(0).to(device)]))?;

    common::write_picture(output, &result.f_squeeze_dim(0)?)?;
    println!("wrote {}", output.display());
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}
