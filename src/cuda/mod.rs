//! Handles over libtorch's own CUDA streams, events, graphs and allocator, and kernels compiled at run time.
//!
//! Without a GPU, every function here that needs one returns an error.

mod event;
mod graph;
mod kernel;

mod memory;
mod nvrtc;
mod source;
mod stream;
mod tf32;

pub use event::Event;
pub use graph::Graph;
pub use kernel::{Grid, Kernel, KernelArg};
pub use memory::{MemoryStats, empty_cache, memory_stats, reset_peak_memory};
pub use source::KernelSource;
pub use stream::{Stream, StreamGuard};
use tch::Device;
pub use tf32::{Tf32, Tf32Guard};

use crate::sys::ffi;
use crate::{Error, Result};

/// Checks that the device exists, starts CUDA, and returns the device's index.
pub(crate) fn prepare(device: Device) -> Result<i32> {
    let Device::Cuda(index) = device else {
        return Err(Error::argument("device", "a CUDA device", format_args!("{device:?}")));
    };
    // SAFETY: the bridge checks the index.
    unsafe { ffi::tch_ops_device_prepare(index.try_into().unwrap_or(i64::MAX)) }.check()?;
    Ok(index as i32)
}
