//! The mode of the process.

use std::fmt;
use std::str::FromStr;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::router;
use crate::{Error, Result};

const VARIABLE: &str = "TCH_OPS_ACCELERATION";

/// Who serves libtorch's own operators on CUDA. Its text is `off`, `auto` or `always`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Acceleration {
    /// libtorch, as if this crate were absent. It is the mode at the start.
    #[default]
    Off,
    /// This crate's kernel where it is faster, else libtorch's.
    Auto,
    /// This crate's kernel wherever it has one. For tests and benchmarks.
    Always,
}

impl Acceleration {
    const ALL: [Self; 3] = [Self::Off, Self::Auto, Self::Always];

    pub(super) fn name(self) -> &'static str {
        ["off", "auto", "always"][self as usize]
    }
}

impl fmt::Display for Acceleration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Acceleration {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mode = Self::ALL.into_iter().find(|mode| mode.name() == text);
        mode.ok_or_else(|| Error::argument("mode", "off, auto or always", format_args!("{text:?}")))
    }
}

static MODE: AtomicUsize = AtomicUsize::new(Acceleration::Off as usize);

pub fn get() -> Acceleration {
    Acceleration::ALL[MODE.load(Ordering::Relaxed)]
}

fn of_environment() -> Result<Option<Acceleration>> {
    let Some(value) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) else { return Ok(None) };
    let mode = value.to_string_lossy().trim().to_ascii_lowercase().parse();
    mode.map(Some)
        .map_err(|_| Error::new(format_args!("{VARIABLE} must be off, auto or always, not {value:?}")))
}

/// Whether the environment rules our kernels out.
pub fn is_forced_off() -> bool {
    of_environment() == Ok(Some(Acceleration::Off))
}

pub fn set(wanted: Acceleration) -> Result<()> {
    let mode = of_environment()?.unwrap_or(wanted);
    if mode != Acceleration::Off {
        router::install()?;
        if let Some(reason) = crate::build_info().why_no_cuda.filter(|_| tch::Cuda::is_available()) {
            warn_of_missing_kernels(format_args!("it was built without CUDA: {reason}"));
        }
    }
    MODE.store(mode as usize, Ordering::Relaxed);
    Ok(())
}

/// Starts in the mode that the environment names, even if the program sets none.
pub fn follow_environment() -> Result<()> {
    of_environment()?.map_or(Ok(()), super::f_set_acceleration)
}

/// Once for the process.
pub fn warn_of_missing_kernels(reason: impl fmt::Display) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| eprintln!("tch-ops will speed nothing up on this GPU: {reason}"));
}
