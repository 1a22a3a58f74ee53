//! The current device.

use std::marker::PhantomData;

use tch::Device;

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

/// Keeps a device current on this thread, as libtorch's own guard does.
#[derive(Debug)]
pub(crate) struct DeviceGuard {
    /// `None` if it was current already.
    before: Option<i32>,
    this_thread: PhantomData<*const ()>,
}

impl DeviceGuard {
    pub fn enter(index: i32) -> Result<Self> {
        let mut before = index;
        // SAFETY: the runtime checks the index.
        unsafe { ffi::tch_ops_device_enter(&mut before) }.check()?;
        Ok(Self { before: (before != index).then_some(before), this_thread: PhantomData })
    }
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        let Some(before) = self.before else { return };
        // SAFETY: it was current before, so it exists. If CUDA has failed since, the next call says so.
        let _ = unsafe { ffi::tch_ops_device_restore(before) }.check();
    }
}
