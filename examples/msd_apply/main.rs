//! Runs a trained mixed-scale dense network on a picture, a TIFF stack or a folder of slices. It is `tch-msd apply`,
//! whose source is in `tools/tch-msd`, but writes labels as floats.

use std::process::ExitCode;

use clap::Parser;
use tch_msd::apply::{Labels, Options, apply};

fn main() -> ExitCode {
    tch_msd::run(|| apply(&Options::parse(), Labels::Floats))
}
