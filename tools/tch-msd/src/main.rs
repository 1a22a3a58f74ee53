//! The program. `docs/tch-msd.md` is its manual.

use std::process::ExitCode;

use clap::Parser;
use tch_msd::{apply, train};

/// Trains mixed-scale dense networks on TIFF stacks, and applies them.
#[derive(Parser)]
#[command(version)]
enum Command {
    Train(train::Options),
    Apply(apply::Options),
}

fn main() -> ExitCode {
    tch_msd::run(|| match Command::parse() {
        Command::Train(options) => train::train(&options),
        Command::Apply(options) => apply::apply(&options, apply::Labels::Integers),
    })
}
