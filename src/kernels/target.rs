//! Where a launch goes, and the memory that it is given.

use std::ffi::c_void;
use std::ptr;
use std::sync::LazyLock;

use tch::{Device, Kind, Tensor};

use super::inspection;
use crate::Result;
use crate::cuda::Stream;
use crate::dispatch::{Dims, empty};
use crate::error::require;
use crate::sys::abi::launch::ElementType;
pub use crate::sys::abi::launch::Target;
use crate::sys::ffi;

impl Target {
    /// The current stream of the tensor's device, and the tensor's type.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Self::with_kind(tensor, tensor.f_kind()?)
    }

    pub fn with_kind(tensor: &Tensor, kind: Kind) -> Result<Self> {
        let element = match kind {
            Kind::Half => ElementType::Half,
            Kind::BFloat16 => ElementType::BFloat16,
            Kind::Double => ElementType::Double,
            _ => ElementType::Float,
        };
        if !inspection::is_active() {
            return Ok(Self { element, ..Self::on(tensor.device())? });
        }
        let target = match inspection::simulated() {
            Some((card, _)) => {
                require!(
                    !tensor.device().is_cuda(),
                    "x",
                    "the CPU or Meta while a card is simulated",
                    "a GPU"
                );
                Self { card, is_simulated: 1, ..Self::default() }
            }
            None => Self::on(tensor.device())?,
        };
        Ok(Self { element, observe: Some(inspection::observe_launch), ..target })
    }

    /// The current stream of the current device, with no type. It fails if the build has no kernels for the card.
    pub fn on(device: Device) -> Result<Self> {
        static IS_PORTABLE: LazyLock<bool> = LazyLock::new(|| {
            std::env::var_os("TCH_OPS_PORTABLE").is_some_and(|value| !value.is_empty() && value != "0")
        });
        let stream = Stream::current(device)?;
        let mut target = Self { stream: stream.raw()?, device: stream.0.device, ..Self::default() };
        // SAFETY: the stream is libtorch's, and its device is the current one while an operator runs.
        unsafe { ffi::tch_ops_describe_card(&mut target) }.check()?;
        target.card.has_wgmma &= i32::from(!*IS_PORTABLE);
        Ok(target)
    }
}

/// Null only for `None`, though a simulation's Meta tensors have no memory.
pub fn address(tensor: Option<&Tensor>) -> *mut c_void {
    let present = |data: *mut c_void| if data.is_null() { ptr::without_provenance_mut(256) } else { data };
    tensor.map(Tensor::data_ptr).map_or(ptr::null_mut(), present)
}

/// How a kernel finds a tensor that lies as `first` does.
pub fn bytes_between(first: &Tensor, second: &Tensor) -> i64 {
    second.data_ptr().addr().wrapping_sub(first.data_ptr().addr()) as i64
}

/// An uninitialised, contiguous tensor on the device of `like`.
pub fn scratch(like: &Tensor, sizes: &[i64], kind: Kind) -> Result<Tensor> {
    empty(like, &sizes.iter().map(|&size| size.into()).collect::<Dims>(), kind)
}
