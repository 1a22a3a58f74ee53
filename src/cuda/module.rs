//! Machine code that the driver has loaded.

use std::ffi::{CString, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use tch::Device;

use super::device::DeviceGuard;
use super::{Grid, Stream};
use crate::dispatch::c_string;
use crate::sys::abi::launch::{self, ModuleLaunch};
use crate::sys::ffi;
use crate::{Error, Result};

/// One kernel. A drop unloads it, unless a graph has captured it and so may replay it at any time.
pub(crate) struct Module {
    pub(super) name: CString,
    index: i32,
    handles: launch::Module,
    /// `None` if the driver is too old to tell.
    pub(super) parameter_sizes: Option<Vec<usize>>,
    is_captured: AtomicBool,
}

// SAFETY: the driver's handles may be used from any thread, and these never change.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} on {:?}", self.name, self.device())
    }
}

impl Module {
    /// `compile` is given the compute capability of the device `index`.
    pub(super) fn load(
        name: &str,
        index: i32,
        parameter_count: Option<usize>,
        compile: impl FnOnce((u32, u32)) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let (name, mut major, mut minor, mut handles) = (c_string(name)?, 0, 0, launch::Module::default());
        // SAFETY: the runtime checks the index.
        unsafe { ffi::tch_ops_device_capability(index, &mut major, &mut minor) }.check()?;
        let (cubin, _device) = (compile((major as u32, minor as u32))?, DeviceGuard::enter(index)?);
        // SAFETY: the code is NVRTC's, and the driver copies it.
        unsafe { ffi::tch_ops_module_load(cubin.as_ptr(), name.as_ptr(), index, &mut handles) }.check()?;
        let size_of_parameter = |parameter| {
            let mut size = 0;
            // SAFETY: the module is loaded.
            unsafe { ffi::tch_ops_module_parameter_size(&handles, parameter, &mut size) }.check().ok()?;
            usize::try_from(size).ok()
        };
        let sizes = (0..parameter_count.unwrap_or(usize::MAX)).map(size_of_parameter);
        let parameter_sizes = sizes.take_while(|&size| size != Some(0)).collect();
        Ok(Self { name, index, handles, parameter_sizes, is_captured: false.into() })
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.index as usize)
    }

    pub fn is_captured(&self) -> bool {
        self.is_captured.load(Ordering::Relaxed)
    }

    /// Launches a kernel whose one parameter is a struct.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), with `words` as that struct.
    pub unsafe fn launch_with_struct(&self, grid: Grid, words: &[u64]) -> Result<()> {
        if self.parameter_sizes.as_ref().is_some_and(|sizes| sizes[..] != [size_of_val(words)]) {
            return Err(Error::new("a kernel's parameter differs between Rust and CUDA"));
        }
        // SAFETY: the driver only reads the struct, and the caller vouches for it.
        unsafe { self.launch(grid, &mut [words.as_ptr().cast_mut().cast()]) }
    }

    /// # Safety
    /// `arguments` point to the values of the kernel's parameters, with which it is safe to run on this grid.
    pub(super) unsafe fn launch(&self, grid: Grid, arguments: &mut [*mut c_void]) -> Result<()> {
        let (_device, mut is_captured) = (DeviceGuard::enter(self.index)?, false);
        let launch = ModuleLaunch {
            stream: Stream::current(self.device())?.raw()?,
            arguments: arguments.as_mut_ptr().cast(),
            device: self.index,
            blocks: grid.blocks.map(|count| count as u32),
            threads: grid.threads,
            shared_bytes: grid.shared_bytes,
        };
        // SAFETY: the module is loaded, and the caller vouches for the arguments.
        let status = unsafe { ffi::tch_ops_module_launch(&self.handles, &launch, &mut is_captured) };
        self.is_captured.fetch_or(is_captured, Ordering::Relaxed);
        status.check()
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if !self.is_captured() {
            // SAFETY: nothing can launch it any more, and the driver waits for launches that are under way.
            let _ = unsafe { ffi::tch_ops_module_unload(&self.handles) }.check();
        }
    }
}
