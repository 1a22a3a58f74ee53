//! Launches the kernels that `build.rs` compiled.

use std::ffi::c_void;

use tch::{Kind, Tensor};

use super::Stream;
use crate::Result;
use crate::bridge::ffi;

/// Work is split for this many multiprocessors on every card, so that sums keep their order across cards.
pub(crate) const PROCESSORS: i64 = 132;

/// Where a kernel runs and on which element type: `Target` of `csrc/common/launch.cuh`.
#[repr(C)]
pub(crate) struct Target {
    stream: *mut c_void,
    device: i32,
    kind: i32,
}

impl Target {
    /// The current stream of the tensor's device, and the tensor's type.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Self::with_kind(tensor, tensor.f_kind()?)
    }

    pub fn with_kind(tensor: &Tensor, kind: Kind) -> Result<Self> {
        let stream = Stream::current(tensor.device())?;
        Ok(Self { stream: stream.raw()?, device: stream.0.device, kind: ffi::kind_code(kind)? })
    }
}

/// Gives a `#[repr(C)]` parameter struct the method `launch`, which calls the `TCH_OPS_KERNEL` of that name.
macro_rules! kernel {
    ($name:ident, $params:ty) => {
        impl $params {
            /// # Safety
            /// Each pointer is to memory of the target's device, of the type and extent that the other fields
            /// describe, and that memory belongs to the target's stream.
            pub(super) unsafe fn launch(&self, target: &$crate::cuda::launch::Target) -> $crate::Result<()> {
                $crate::bridge::ffi::cuda_functions! {
                    #[link_name = concat!("tch_ops_kernel_", stringify!($name))]
                    fn run(params: *const std::ffi::c_void, size: usize, target: &$crate::cuda::launch::Target);
                }
                // SAFETY: the caller vouches for the fields, and the other side checks the struct's size.
                unsafe { run(std::ptr::from_ref(self).cast(), size_of::<Self>(), target) }.check()
            }
        }
    };
}
pub(crate) use kernel;

/// Null for `None`.
pub(crate) fn address(tensor: Option<&Tensor>) -> *mut c_void {
    tensor.map_or(std::ptr::null_mut(), Tensor::data_ptr)
}

pub(crate) fn ceil_div(a: i64, b: i64) -> i64 {
    (a + b - 1) / b
}

pub(crate) fn round_up(a: i64, b: i64) -> i64 {
    ceil_div(a, b) * b
}

/// For values that a plan has found to fit.
pub(crate) fn small<const N: usize>(values: [i64; N]) -> [i32; N] {
    values.map(|value| value as i32)
}

/// Lets a kernel divide by a multiplication: `Divisor` of `csrc/common/index.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Divisor {
    divisor: u32,
    factor_and_shift: [u32; 2],
}

impl Divisor {
    pub fn new(divisor: i64) -> Self {
        Self { divisor: divisor as u32, factor_and_shift: Self::factor_and_shift(divisor) }
    }

    pub fn factor_and_shift(divisor: i64) -> [u32; 2] {
        let shift = (divisor as u64).next_power_of_two().ilog2();
        [((((1u128 << shift) - divisor as u128) << 32) / divisor as u128 + 1) as u32, shift]
    }
}
