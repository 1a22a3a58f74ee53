//! Removes rain from a photograph with SPANet.

#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "each example uses a part")]
mod common;
mod spanet;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use spanet::Spanet;
use tch::nn::VarStore;
use tch::{Device, Tensor};
use tch_ops::cuda::Tf32;

/// Removes rain from a photograph with SPANet (Wang et al., CVPR 2019).
#[derive(Parser)]
struct Options {
    /// SPANet's published checkpoint, converted by scripts/convert_checkpoint.py
    checkpoint: PathBuf,
    /// A PNG, JPEG or TIFF
    input: PathBuf,
    /// A picture with 8 bits, or a .npy file for the unrounded floats as [RGB, height, width]
    output: PathBuf,
    /// Stay on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

/// Unlike `VarStore::load`, this keeps the variables in f32 and never broadcasts a tensor of the wrong shape.
fn load(store: &VarStore, file: &Path) -> Result<()> {
    let stored: HashMap<_, _> = Tensor::read_safetensors(file)?.into_iter().collect();
    for (name, mut variable) in store.variables() {
        let value = stored.get(&name).with_context(|| format!("it has no tensor `{name}`"))?;
        ensure!(value.size() == variable.size(), "`{name}` is {:?}, not {:?}", value.size(), variable.size());
        variable.f_copy_(value)?;
    }
    Ok(())
}

fn run(Options { checkpoint, input, output, cpu }: &Options) -> Result<()> {
    let is_array = output.extension().is_some_and(|extension| extension == "npy");
    ensure!(
        is_array || common::is_picture_name(output),
        "the output must end in .png, .jpg, .tif or .npy, not {}",
        output.display()
    );
    common::check_output(output, Some(input))?;
    let picture = common::read_picture(input)?;

    let mut store = VarStore::new(common::choose_device(*cpu));
    let network = Spanet::new(&store.root())?;
    store.freeze();
    load(&store, checkpoint).with_context(|| format!("cannot load {}", checkpoint.display()))?;
    if store.device().is_cuda() {
        Tf32::OFF.set()?;
    }
    let bgr = picture.f_expand([1, 3, -1, -1], false)?.f_flip(1)?.f_to_device(store.device())?;
    let rgb = network.forward(&bgr)?.f_flip(1)?.f_squeeze_dim(0)?.f_to_device(Device::Cpu)?;
    if is_array {
        rgb.write_npy(output).with_context(|| format!("cannot write {}", output.display()))?;
    } else {
        common::write_picture(output, &rgb)?;
    }
    println!("wrote {}", output.display());
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}
