//! Streams.

use std::ffi::c_void;

use std::ptr;

use tch::{Device, Tensor};

use super::device::DeviceGuard;
use super::{Event, prepare};
use crate::Result;
use crate::error::require;
use crate::sys::ffi::{self, StreamId};

/// One of libtorch's CUDA streams. They live as long as the process, so this is a plain name for one.
///
/// ```no_run
/// use tch::{Device, Kind, Tensor};
/// use tch_ops::cuda::Stream;
/// let gpu = Device::Cuda(0);
/// let (main, side) = (Stream::current(gpu)?, Stream::pooled(gpu)?);
/// let x = Tensor::ones([1000], (Kind::Float, gpu));
/// side.wait_stream(main)?;
/// let y = {
///     let _on_side = side.enter()?;
///     x.exp()
/// };
/// side.record_tensor(&x)?;
/// main.wait_stream(side)?;
/// main.record_tensor(&y)?;
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stream(pub(crate) StreamId);

impl Stream {
    /// The stream that this thread's operators on `device` go to.
    pub fn current(device: Device) -> Result<Self> {
        let mut id = StreamId::default();
        // SAFETY: the device exists.
        unsafe { ffi::tch_ops_stream_current(prepare(device)?, &mut id) }.check()?;
        Ok(Self(id))
    }

    /// The next stream of libtorch's pool, which hands out 32 per device in turn.
    pub fn pooled(device: Device) -> Result<Self> {
        Self::from_pool(device, false)
    }

    /// As [`pooled`](Self::pooled), from the pool whose work the GPU starts first.
    pub fn pooled_high_priority(device: Device) -> Result<Self> {
        Self::from_pool(device, true)
    }

    fn from_pool(device: Device, high_priority: bool) -> Result<Self> {
        let mut id = StreamId::default();
        // SAFETY: the device exists.
        unsafe { ffi::tch_ops_stream_pooled(prepare(device)?, high_priority, &mut id) }.check()?;
        Ok(Self(id))
    }

    /// The stream's device.
    pub fn device(self) -> Device {
        Device::Cuda(self.0.device as usize)
    }

    /// Makes this stream and its device current on this thread, until the guard is dropped.
    pub fn enter(self) -> Result<StreamGuard> {
        let guard = StreamGuard {
            stream: Self::current(self.device())?,
            _device: DeviceGuard::enter(self.0.device)?,
        };
        // SAFETY: libtorch gave out the stream.
        unsafe { ffi::tch_ops_stream_make_current(self.0) }.check()?;
        Ok(guard)
    }

    /// Makes this stream's later work wait for the work that `other` has been given so far.
    pub fn wait_stream(self, other: Stream) -> Result<()> {
        self.wait_event(&Event::record(other)?)
    }

    /// Makes this stream's later work wait for the event.
    pub fn wait_event(self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are live.
        unsafe { ffi::tch_ops_event_block(event.raw, self.0) }.check()
    }

    /// PyTorch's `record_stream`: once dropped, the tensor's memory is not reused before this stream has
    /// finished what it was given until then. Needed for a tensor that was allocated on another stream.
    pub fn record_tensor(self, tensor: &Tensor) -> Result<()> {
        require!(tensor.defined() && tensor.device().is_cuda(), "tensor", "a CUDA tensor", "one that is not");
        // SAFETY: the tensor and the stream are live.
        unsafe { ffi::tch_ops_stream_record_tensor(self.0, tensor.as_ptr()) }.check()
    }

    /// Blocks until the stream has finished its work.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: libtorch gave out the stream.
        unsafe { ffi::tch_ops_stream_synchronize(self.0) }.check()
    }

    /// Whether the stream has finished its work.
    pub fn is_done(self) -> Result<bool> {
        let mut done = false;
        // SAFETY: libtorch gave out the stream.
        unsafe { ffi::tch_ops_stream_is_done(self.0, &mut done) }.check()?;
        Ok(done)
    }

    /// The `cudaStream_t`, for other CUDA libraries. It stays libtorch's: do not destroy it.
    pub fn raw(self) -> Result<*mut c_void> {
        let mut handle = ptr::null_mut();
        // SAFETY: libtorch gave out the stream.
        unsafe { ffi::tch_ops_stream_handle(self.0, &mut handle) }.check()?;
        Ok(handle)
    }
}

/// Restores the earlier stream and device when dropped, also by a panic. Drop nested guards in reverse order.
#[must_use = "the stream is current only until the guard is dropped"]
#[derive(Debug)]
pub struct StreamGuard {
    stream: Stream,
    _device: DeviceGuard,
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        // SAFETY: it was current before, so it exists. If CUDA has failed since, the next call says so.
        let _ = unsafe { ffi::tch_ops_stream_make_current(self.stream.0) }.check();
    }
}
