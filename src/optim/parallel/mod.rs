//! Data parallel training: one process for each GPU, and gradients averaged between them.

mod nccl;
mod reducer;
#[cfg(test)]
mod tests;

use std::fmt::Debug;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

pub(super) use reducer::Reducer;
use tch::{Cuda, Device, Tensor};

use crate::error::require;
use crate::{Error, Result};

/// Makes the current stream wait for an exchange.
pub(super) type Pending = Box<dyn FnOnce() -> Result<()> + Send>;

/// Exchanges of contiguous tensors, in place. All ranks start the same ones in the same order.
pub(super) trait Collective: Debug + Send + Sync {
    fn rank(&self) -> usize;

    fn average(&self, tensor: &Tensor) -> Result<Pending>;

    /// From rank 0.
    fn broadcast(&self, tensor: &Tensor) -> Result<Pending>;

    /// The work that the current stream has been given must end within the timeout.
    fn watch(&self) -> Result<()>;

    /// An error once a rank has failed.
    fn check(&self) -> Result<()>;
}

/// The processes that train together, as `torchrun` describes them. Pass it to
/// [`Optimizer::distribute`](super::Optimizer::distribute).
#[derive(Debug, Clone)]
pub struct ProcessGroup {
    rank: usize,
    size: usize,
    device: Device,
    nccl: Option<Arc<nccl::Nccl>>,
}

fn setting<T: FromStr>(name: &str, expected: &str) -> Result<T> {
    let text =
        std::env::var(name).map_err(|_| Error::new(format_args!("{name} is not set; torchrun sets it")))?;
    text.trim().parse().map_err(|_| Error::new(format_args!("{name} must be {expected}, not {text:?}")))
}

fn is_set(name: &str) -> bool {
    std::env::var_os(name).is_some()
}

impl ProcessGroup {
    /// Meets the other ranks, from `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `MASTER_ADDR` and `MASTER_PORT`. Without the first
    /// two, or with one rank, the process is a group by itself, on a GPU or else the CPU.
    ///
    /// `timeout` bounds the wait for the others, here and in each step. After it, the optimiser's calls are errors.
    pub fn from_env(timeout: Duration) -> Result<Self> {
        Self::join(timeout).map_err(|error| error.within("ProcessGroup::from_env"))
    }

    fn join(timeout: Duration) -> Result<Self> {
        require!(
            timeout >= Duration::from_millis(1),
            "timeout",
            "at least 1 ms",
            format_args!("{timeout:?}")
        );
        crate::sys::start()?;
        let number = |name| setting::<u16>(name, "a whole number").map(usize::from);
        let (rank, size) = if is_set("RANK") || is_set("WORLD_SIZE") {
            (number("RANK")?, number("WORLD_SIZE")?)
        } else {
            (0, 1)
        };
        if rank >= size {
            return Err(Error::new(format_args!("RANK is {rank}, but must be below WORLD_SIZE, {size}")));
        }
        let local_rank = if is_set("LOCAL_RANK") { number("LOCAL_RANK")? } else { rank };
        // A scheduler may show each process its own card only.
        let gpu = local_rank.checked_rem(Cuda::device_count() as usize).map(Device::Cuda);
        if size == 1 {
            return Ok(Self { rank, size, device: gpu.unwrap_or(Device::Cpu), nccl: None });
        }
        let place = (setting("MASTER_ADDR", "a host")?, setting("MASTER_PORT", "a port number")?);
        let device = gpu.ok_or_else(|| Error::new("several ranks need a GPU each, and there is none"))?;
        let nccl = nccl::Nccl::join(place, [rank, size], device, timeout)?;
        Ok(Self { rank, size, device, nccl: Some(Arc::new(nccl)) })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where this process keeps its variables.
    pub fn device(&self) -> Device {
        self.device
    }

    pub(super) fn collective(&self) -> Option<Arc<dyn Collective>> {
        self.nccl.clone().map(|nccl| nccl as _)
    }
}
