//! Autocast with a choice of type and device.

use std::marker::PhantomData;

use tch::{Device, Kind};

use crate::Result;
use crate::error::require;
use crate::sys::ffi::{self, AutocastState};

/// Sets this thread's autocast until it is dropped, also by a panic. Drop nested guards in reverse order.
///
/// `tch::autocast` offers only f16 on CUDA; this also does bf16, and the CPU. Let the guard end before the
/// optimiser's step: libtorch keeps the cast weights until the outermost guard is dropped.
///
/// ```
/// use tch::{Device, Kind, Tensor};
/// let x = Tensor::ones([2, 2], (Kind::Float, Device::Cpu));
/// let guard = tch_ops::Autocast::enable(Device::Cpu, Kind::BFloat16)?;
/// assert_eq!(x.matmul(&x).kind(), Kind::BFloat16);
/// drop(guard);
/// assert_eq!(x.matmul(&x).kind(), Kind::Float);
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[must_use = "autocast ends when the guard is dropped"]
pub struct Autocast {
    cuda: bool,
    before: AutocastState,
    this_thread: PhantomData<*const ()>,
}

impl Autocast {
    /// Runs eligible operators in `kind`, `Half` or `BFloat16`, on all devices of this one's type.
    pub fn enable(device: Device, kind: Kind) -> Result<Self> {
        require!(
            matches!(kind, Kind::Half | Kind::BFloat16),
            "kind",
            "Half or BFloat16",
            format_args!("{kind:?}")
        );
        Self::set(device, true, kind)
    }

    /// Suspends autocast on all devices of this one's type.
    pub fn disable(device: Device) -> Result<Self> {
        Self::set(device, false, if device.is_cuda() { Kind::Half } else { Kind::BFloat16 })
    }

    fn set(device: Device, enabled: bool, kind: Kind) -> Result<Self> {
        let cuda = device != Device::Cpu;
        if cuda {
            crate::cuda::prepare(device)?;
        }
        let mut state = AutocastState { enabled, kind: ffi::kind_code(kind)? };
        ffi::tch_ops_autocast_swap(cuda, true, &mut state).check()?;
        Ok(Self { cuda, before: state, this_thread: PhantomData })
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        // It restores a state that libtorch itself reported, so it cannot fail.
        let _ = ffi::tch_ops_autocast_swap(self.cuda, false, &mut self.before).check();
    }
}
