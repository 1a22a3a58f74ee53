//! libtorch's caching allocator.

use tch::Device;

use super::{DeviceGuard, prepare};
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

/// The bytes that CUDA has left on a device, for this process and any other. libtorch's cache counts as taken.
pub fn free_memory(device: Device) -> Result<u64> {
    let (_device, mut bytes) = (DeviceGuard::enter(prepare(device)?)?, 0);
    // SAFETY: the device is current.
    unsafe { ffi::tch_ops_memory_free(&mut bytes) }.check().map(|()| bytes as u64)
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
