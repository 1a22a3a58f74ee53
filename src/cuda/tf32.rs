//! libtorch's TF32 switches.

use tch::Device;

use super::prepare;
use crate::Result;
use crate::sys::ffi;

/// Which f32 operators may round their operands to TF32. The switches belong to the whole process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tf32 {
    /// Matrix products: cuBLAS's switch, off at the start.
    pub matmul: bool,
    /// Convolutions: cuDNN's switch, on at the start.
    pub convolution: bool,
}

impl Tf32 {
    /// Full f32 accuracy everywhere.
    pub const OFF: Self = Self { matmul: false, convolution: false };
    /// TF32 wherever it is offered.
    pub const ON: Self = Self { matmul: true, convolution: true };

    /// The present setting.
    pub fn current() -> Result<Self> {
        prepare(Device::Cuda(0))?;
        Self::switches()
    }

    /// The same, with or without a GPU.
    pub(crate) fn switches() -> Result<Self> {
        let mut setting = Self::OFF;
        ffi::tch_ops_tf32_get(&mut setting.matmul, &mut setting.convolution).check()?;
        Ok(setting)
    }

    /// Makes this the setting.
    pub fn set(self) -> Result<()> {
        prepare(Device::Cuda(0))?;
        ffi::tch_ops_tf32_set(self.matmul, self.convolution).check()
    }

    /// Makes this the setting until the guard is dropped.
    pub fn enter(self) -> Result<Tf32Guard> {
        let guard = Tf32Guard(Self::current()?);
        self.set()?;
        Ok(guard)
    }
}

/// Restores the earlier [`Tf32`] setting when dropped, also by a panic.
#[must_use = "the setting holds only until the guard is dropped"]
#[derive(Debug)]
pub struct Tf32Guard(Tf32);

impl Drop for Tf32Guard {
    fn drop(&mut self) {
        // The same call succeeded when the guard was made.
        let _ = self.0.set();
    }
}
