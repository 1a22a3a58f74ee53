//! Loads and launches kernels that were compiled at run time.

use std::ffi::{CString, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use tch::{Device, Tensor};

use super::Stream;

use crate::dispatch::{Stack, c_string};
use crate::error::require;
use crate::sys::{ffi, is_grad_enabled, is_tracing, without_panic};
use crate::{Error, Result};

/// The blocks and threads of a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// `gridDim`. With a zero in it, nothing is launched.
    pub blocks: [u64; 3],
    /// `blockDim`.
    pub threads: [u32; 3],
    /// Dynamic shared memory per block, up to all that the card has.
    pub shared_bytes: u32,
}

impl Grid {
    /// Blocks of 256 threads, with at least `count` threads in all.
    pub fn covering(count: usize) -> Self {
        Self { blocks: [(count as u64).div_ceil(256), 1, 1], threads: [256, 1, 1], shared_bytes: 0 }
    }
}

/// One argument of a kernel, made with `into()`: a tensor for a pointer, `None` for a null pointer, or a
/// number of the very type that the kernel declares.
#[derive(Debug, Clone, Copy)]
pub struct KernelArg<'a> {
    tensor: Option<&'a Tensor>,
    bytes: [u8; 8],
    size: usize,
}

impl<'a> From<Option<&'a Tensor>> for KernelArg<'a> {
    fn from(tensor: Option<&'a Tensor>) -> Self {
        Self { tensor, bytes: [0; 8], size: 8 }
    }
}

impl<'a> From<&'a Tensor> for KernelArg<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Some(tensor).into()
    }
}

impl From<bool> for KernelArg<'_> {
    fn from(flag: bool) -> Self {
        u8::from(flag).into()
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for KernelArg<'_> {
            fn from(number: $type) -> Self {
                let (mut bytes, size) = ([0; 8], size_of::<$type>());
                bytes[..size].copy_from_slice(&number.to_ne_bytes());
                Self { tensor: None, bytes, size }
            }
        }
    )*};
}
numbers!(i8, u8, i16, u16, i32, u32, i64, u64, usize, f32, f64);

/// A kernel that is loaded on one device: see [`KernelSource`](super::KernelSource).
/// Two are equal if they are the same loaded code.
#[derive(Debug, Clone, Copy)]
pub struct Kernel(&'static Loaded);

#[derive(Debug)]
struct Loaded {
    name: CString,
    device: Device,
    context: sys::CUcontext,
    function: sys::CUfunction,
    /// `None` if the driver is too old to tell.
    parameter_sizes: Option<Vec<usize>>,
}

// SAFETY: the driver's handles may be used from any thread, and these are never changed or unloaded.
unsafe impl Sync for Loaded {}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Kernel {}

fn driver(status: CUresult) -> Result<()> {
    status.result().map_err(|error| Error::new(format_args!("CUDA error: {error:?}")))
}

/// Runs `work` in a context, and leaves the thread's own as it was.
///
/// # Safety
/// The context is live.
unsafe fn in_context<T>(context: sys::CUcontext, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the caller vouches for the context, and the pop undoes the push.
    unsafe {
        driver(sys::cuCtxPushCurrent_v2(context))?;
        let result = without_panic(work);
        driver(sys::cuCtxPopCurrent_v2(&mut ptr::null_mut())).and(result)
    }
}

impl Kernel {
    /// `index` is a device that exists, so the driver's library does too.
    pub(super) fn load(
        name: &str,
        index: i32,
        parameter_count: Option<usize>,
        compile: impl FnOnce((u32, u32)) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        use CUdevice_attribute::*;
        use CUfunction_attribute::*;
        let (mut device, mut context, mut module, mut function) =
            (0, ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let c_name = c_string(name)?;
        // SAFETY: each call gets live handles and places for its results. The primary context is the one that
        // libtorch uses; it and the module are never released.
        unsafe {
            driver(sys::cuInit(0))?;
            driver(sys::cuDeviceGet(&mut device, index))?;
            let attribute = |attribute| {
                let mut value = 0;
                driver(sys::cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value)
            };
            let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let cubin =
                compile((major as u32, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32))?;
            driver(sys::cuDevicePrimaryCtxRetain(&mut context, device))?;

            // Loading is no stream work, so it may happen in the middle of a capture.
            let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            driver(sys::cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let parameter_sizes = in_context(context, || {
                driver(sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
                match sys::cuModuleGetFunction(&mut function, module, c_name.as_ptr()) {
                    CUresult::CUDA_ERROR_NOT_FOUND => {
                        driver(sys::cuModuleUnload(module))?;
                        return Err(Error::new(format_args!(
                            "the source has no extern \"C\" __global__ function {name}"
                        )));
                    }
                    status => driver(status)?,
                }
                let (mut fixed, mut version) = (0, 0);
                driver(sys::cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
                let most = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? - fixed;
                driver(sys::cuFuncSetAttribute(
                    function,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    most,
                ))?;
                driver(sys::cuDriverGetVersion(&mut version))?;
                let size_of_parameter = |index| {
                    let (mut offset, mut size) = (0, 0);
                    sys::cuFuncGetParamInfo(function, index, &mut offset, &mut size)
                        .result()
                        .ok()
                        .map(|()| size)
                };
                Ok((version >= 12040).then(|| {
                    (0..parameter_count.unwrap_or(usize::MAX)).map_while(size_of_parameter).collect()
                }))
            });
            driver(sys::cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let (device, parameter_sizes) = (Device::Cuda(index as usize), parameter_sizes?);
            Ok(Self(Box::leak(Box::new(Loaded { name: c_name, device, context, function, parameter_sizes }))))
        }
    }

    /// The kernel's device.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The arguments' values, with the tensors' addresses filled in.
    fn values(&self, arguments: &[KernelArg]) -> Result<Vec<u64>> {
        if is_tracing() {
            return Err(Error::new("a launch cannot be traced; register an operator that makes it"));
        }
        let sizes = self.0.parameter_sizes.as_deref();
        let count = sizes.map_or(arguments.len(), <[_]>::len);
        require!(arguments.len() == count, "arguments", "{count} of them", arguments.len());
        let value = |(index, argument): (usize, &KernelArg)| {
            let (name, device) = (format_args!("arguments[{index}]"), self.0.device);
            let size = sizes.map_or(argument.size, |sizes| sizes[index]);
            require!(argument.size == size, name, "{size} bytes, as the kernel declares", argument.size);
            let Some(tensor) = argument.tensor else { return Ok(u64::from_ne_bytes(argument.bytes)) };
            require!(
                tensor.defined() && !tensor.is_sparse(),
                name,
                "a dense tensor",
                "an undefined or sparse one"
            );
            require!(
                tensor.device() == device,
                name,
                "a tensor on {device:?}",
                format_args!("one on {:?}", tensor.device())
            );
            // Autograd would not see the kernel, and the gradient would be lost without a word.
            let recorded = tensor.requires_grad() && is_grad_enabled();
            require!(
                !recorded,
                name,
                "a launch inside an autograd function's forward pass or without gradients",
                "a tensor that requires one"
            );
            Ok(tensor.data_ptr() as u64)
        };
        arguments.iter().enumerate().map(value).collect()
    }

    /// Launches the kernel on the current stream of its device, without waiting. A graph can capture it.
    ///
    /// These are errors: a tensor on another device or the CPU; the wrong number or sizes of arguments (from
    /// driver 12.4 on); tracing; and, while gradients are on, a tensor that requires one.
    ///
    /// # Safety
    /// - Each argument has the type that the kernel declares. A tensor arrives as the address of its first
    ///   element, so the kernel must suit its type and strides, and may assume only an element's alignment.
    /// - The kernel stays within the tensors, and has no data race.
    /// - A tensor from another stream was waited for, and announced with [`Stream::record_tensor`].
    /// - It writes to no tensor that autograd has saved: such an edit is not detected.
    pub unsafe fn launch(&self, grid: Grid, arguments: &[KernelArg]) -> Result<()> {
        let launch = || {
            let mut values = self.values(arguments)?;
            if grid.blocks.contains(&0) {
                return Ok(());
            }
            let [x, y, z] = grid.blocks;
            let fits = x <= i32::MAX as u64 && y.max(z) <= 65535;
            require!(
                fits,
                "grid",
                "at most [2147483647, 65535, 65535] blocks",
                format_args!("{:?}", grid.blocks)
            );
            let mut tensors = Stack::new();
            arguments
                .iter()
                .filter_map(|argument| argument.tensor)
                .try_for_each(|tensor| tensors.push_tensor(tensor))?;
            let mut pointers: Vec<*mut c_void> =
                values.iter_mut().map(|value| ptr::from_mut(value).cast()).collect();
            // SAFETY: the name and the stack are live, the pointers lead to the values, and the caller vouches for the rest.
            unsafe {
                ffi::tch_ops_report_launch(self.0.name.as_ptr(), tensors.raw()).check()?;
                self.start(grid, &mut pointers)
            }
        };
        launch().map_err(|error| error.within(&self.0.name.to_string_lossy()))
    }

    /// Launches a kernel whose one parameter is a struct, from inside an operator.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), with `words` as that struct; and the grid is within CUDA's limits.
    pub(crate) unsafe fn launch_with_struct(&self, grid: Grid, words: &[u64]) -> Result<()> {
        if self.0.parameter_sizes.as_ref().is_some_and(|sizes| sizes[..] != [size_of_val(words)]) {
            return Err(Error::new("a kernel's parameter differs between Rust and CUDA"));
        }
        // SAFETY: the driver only reads the struct, and the caller vouches for it.
        unsafe { self.start(grid, &mut [words.as_ptr().cast_mut().cast()]) }
    }

    /// # Safety
    /// `arguments` point to the values of the kernel's parameters, with which it is safe to run.
    unsafe fn start(&self, grid: Grid, arguments: &mut [*mut c_void]) -> Result<()> {
        let (stream, function) = (Stream::current(self.0.device)?.raw()?.cast(), self.0.function);
        let ([x, y, z], [tx, ty, tz]) = (grid.blocks.map(|n| n as u32), grid.threads);
        let (shared, arguments) = (grid.shared_bytes, arguments.as_mut_ptr());
        // SAFETY: the handles are live, and the caller vouches for the arguments.
        unsafe {
            in_context(self.0.context, || {
                driver(sys::cuLaunchKernel(
                    function,
                    x,
                    y,
                    z,
                    tx,
                    ty,
                    tz,
                    shared,
                    stream,
                    arguments,
                    ptr::null_mut(),
                ))
            })
        }
    }
}
