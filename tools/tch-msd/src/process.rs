//! What both commands need of their process: the device, progress, Ctrl-C, and files that appear whole.

use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use tch::Device;
use tempfile::TempDir;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// What shells report after Ctrl-C.
const INTERRUPTED_CODE: u8 = 130;

/// Runs a command, and prints its error as one line. A first Ctrl-C asks it to stop, and a second ends the process.
pub fn run(command: impl FnOnce() -> Result<()>) -> ExitCode {
    let listen = |signal| {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            INTERRUPTED_CODE.into(),
            INTERRUPTED.clone(),
        )?;
        signal_hook::flag::register(signal, INTERRUPTED.clone()).map(drop)
    };
    let result =
        [SIGINT, SIGTERM].into_iter().try_for_each(listen).map_err(Into::into).and_then(|()| command());
    let Err(error) = result else { return ExitCode::SUCCESS };
    // The decoders' errors hold the text of their causes.
    let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|cause, before| before.contains(cause.as_str()));
    eprintln!("error: {}", causes.join(": ").lines().next().unwrap_or_default());
    if is_interrupted() { INTERRUPTED_CODE.into() } else { ExitCode::FAILURE }
}

pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn go_on() -> Result<()> {
    ensure!(!is_interrupted(), "interrupted");
    Ok(())
}

/// The GPU if there is one and this build can use it. Says which it took.
pub fn choose_device(cpu_only: bool) -> Device {
    let gpu = Device::Cuda(0);
    let usable =
        if cpu_only { Err(tch_ops::Error::new("as asked")) } else { tch_ops::cuda::Stream::current(gpu) };
    match &usable {
        Ok(_) => println!("device: {gpu:?}"),
        Err(reason) => println!("device: CPU, {} threads ({reason})", tch::get_num_threads()),
    }
    usable.map_or(Device::Cpu, |_| gpu)
}

pub fn progress_bar(length: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
    Ok(ProgressBar::new(length as u64).with_style(style).with_finish(indicatif::ProgressFinish::AndClear))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A hidden folder for files that are not yet whole. Dropping it removes them.
pub fn staging_in(folder: &Path) -> Result<TempDir> {
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    TempDir::with_prefix_in(".partial-", folder)
        .with_context(|| format!("cannot write in {}", folder.display()))
}

/// Replaces a file with what `write` puts at the path that it is given.
pub fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let replace = || -> Result<()> {
        let staging = staging_in(folder_of(path))?;
        let partial = staging.path().join(path.file_name().context("it has no name")?);
        write(&partial)?;
        std::fs::File::open(&partial)?.sync_all()?;
        Ok(std::fs::rename(partial, path)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
