//! Checks the arguments of a kernel that was compiled at run time, and launches it.

use std::ffi::c_void;
use std::ptr;

use tch::{Device, Tensor};

use super::Module;
use crate::dispatch::Stack;
use crate::error::require;
use crate::sys::{ffi, is_grad_enabled, is_tracing};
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
pub struct Kernel(pub(super) &'static Module);

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Kernel {}

impl Kernel {
    /// The kernel's device.
    pub fn device(&self) -> Device {
        self.0.device()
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
            let (name, device) = (format_args!("arguments[{index}]"), self.0.device());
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
    /// - A tensor from another stream was waited for, and announced with [`Stream::record_tensor`](super::Stream::record_tensor).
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
                self.0.launch(grid, &mut pointers)
            }
        };
        launch().map_err(|error| error.within(&self.0.name.to_string_lossy()))
    }
}
