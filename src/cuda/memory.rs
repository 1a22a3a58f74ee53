//! libtorch's caching allocator.

use tch::Device;

use super::prepare;
use crate::Result;
use crate::sys::ffi;

/// One device's memory, in bytes.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by tensors.
    pub allocated: u64,
    /// The most that tensors held since the start, or since [`reset_peak_memory`].
    pub peak_allocated: u64,
    /// Taken from CUDA: what tensors hold, and the cache.
    pub reserved: u64,
    /// The most that was taken from CUDA over the same time.
    pub peak_reserved: u64,
}

/// The allocator's counts for a device.
pub fn memory_stats(device: Device) -> Result<MemoryStats> {
    let mut stats = ffi::AllocatorStats::default();
    // SAFETY: the device exists.
    unsafe { ffi::tch_ops_memory_stats(prepare(device)?, &mut stats) }.check()?;
    let ffi::AllocatorStats { allocated, peak_allocated, reserved, peak_reserved } = stats;
    Ok(MemoryStats { allocated, peak_allocated, reserved, peak_reserved })
}

/// Starts the peaks of [`memory_stats`] again from the present counts.
pub fn reset_peak_memory(device: Device) -> Result<()> {
    // SAFETY: the device exists.
    unsafe { ffi::tch_ops_memory_reset_peak(prepare(device)?) }.check()
}

/// Gives cached memory that no tensor or graph uses back to CUDA, on all devices.
pub fn empty_cache() -> Result<()> {
    prepare(Device::Cuda(0))?;
    // SAFETY: CUDA has been started.
    unsafe { ffi::tch_ops_memory_empty_cache() }.check()
}
