//! Handles over libtorch's own CUDA streams, events, graphs and allocator, and kernels compiled at run time.
//!
//! Without a GPU, every function here that needs one returns an error.

mod device;
mod event;
mod exclusive_stream;
mod graph;
mod kernel;
mod launcher;
mod memory;
mod module;
mod nvrtc;
mod source;
mod stream;
mod tf32;

pub(crate) use device::{DeviceGuard, prepare};
pub use event::Event;
pub(crate) use exclusive_stream::ExclusiveStream;
pub use graph::Graph;
pub use kernel::{Grid, Kernel, KernelArg};
#[doc(hidden)]
pub use launcher::RawCall;
pub use memory::{MemoryStats, empty_cache, free_memory, memory_stats, reset_peak_memory};
pub(crate) use module::Module;
pub use source::KernelSource;
pub use stream::{Stream, StreamGuard};
pub use tf32::{Tf32, Tf32Guard};
