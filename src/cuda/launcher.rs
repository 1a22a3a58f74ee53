//! The Rust side of `tch_ops::Call` in `tch_ops.cuh`, for the launchers of other crates.

use std::ffi::{c_char, c_void};
use std::ptr;

use tch::{Device, Kind, Tensor};

use super::{DeviceGuard, Stream};
use crate::error::require;
use crate::sys::{Status, ffi, is_grad_enabled, is_tracing, without_panic};
use crate::{Error, Result};

/// Defines a module for each `.h` file that `tch_ops_build::Kernels` found, with its structs and launchers.
#[macro_export]
macro_rules! include_kernels {
    () => {
        include!(concat!(env!("OUT_DIR"), "/tch_ops_kernels.rs"));
    };
}

/// For the code that `tch-ops-build` generates. Its layout is that of `tch_ops::Call`.
#[doc(hidden)]
#[repr(C)]
pub struct RawCall {
    stream: *mut c_void,
    element: i32,
    allocate: extern "C" fn(*mut c_void, usize, usize) -> *mut c_void,
    owner: *mut c_void,
}

/// Freed once the launcher returns: the allocator gives the memory only to later work of the same stream.
struct Scratch {
    device: Device,
    blocks: Vec<Tensor>,
    failure: Option<Error>,
}

extern "C" fn allocate(owner: *mut c_void, count: usize, size: usize) -> *mut c_void {
    // SAFETY: `run` made the owner from a `Scratch` that nothing else uses during the launcher.
    let scratch = unsafe { &mut *owner.cast::<Scratch>() };
    // Never null, which would tell CUB to only measure.
    let bytes = count.saturating_mul(size).clamp(1, i64::MAX as usize) as i64;
    match without_panic(|| Ok(Tensor::f_empty([bytes], (Kind::Uint8, scratch.device))?)) {
        Ok(block) => {
            let address = block.data_ptr();
            scratch.blocks.push(block);
            address
        }
        Err(error) => {
            scratch.failure = Some(error);
            ptr::null_mut()
        }
    }
}

impl RawCall {
    /// # Safety
    /// `launcher` returns null, or a message from `malloc`.
    pub unsafe fn run(name: &str, like: &Tensor, launcher: impl FnOnce(&Self) -> *mut c_char) -> Result<()> {
        let run = || {
            require!(like.defined() && like.device().is_cuda(), "like", "a CUDA tensor", "one that is not");
            // Neither sees what a kernel does behind its pointers.
            if is_tracing() || is_grad_enabled() {
                return Err(Error::new(
                    "a launch is hidden from traces and from autograd; make it inside an operator, an autograd \
                     function or `tch::no_grad`",
                ));
            }
            let stream = Stream::current(like.device())?;
            let _device = DeviceGuard::enter(stream.0.device)?;
            let mut scratch = Scratch { device: like.device(), blocks: vec![], failure: None };
            let (element, owner) = (ffi::kind_code(like.f_kind()?)?, (&raw mut scratch).cast());
            let message = launcher(&Self { stream: stream.raw()?, element, allocate, owner });
            // SAFETY: the caller vouches for the message.
            unsafe { Status::from_raw(message) }.check().map_err(|error| scratch.failure.unwrap_or(error))
        };
        run().map_err(|error| error.within(name))
    }
}
