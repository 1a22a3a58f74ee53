//! CUDA graphs.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use tch::Device;

use super::{ExclusiveStream, Stream};
use crate::sys::ffi;
use crate::{Error, Result};

thread_local!(static IS_CAPTURING: Cell<bool> = const { Cell::new(false) });

/// GPU work that was recorded once, and is launched again with one call.
///
/// A replay reads and writes the very tensors that the capture saw: copy new data into those, and read the
/// results from the tensors that the capture returned. The graph keeps all their memory alive, so dropping
/// any of them is safe. Once one was resized in place, a replay is an error.
///
/// ```no_run
/// use tch::{Device, Kind, Tensor};
/// use tch_ops::cuda::Graph;
/// let gpu = Device::Cuda(0);
/// let mut x = Tensor::zeros([3], (Kind::Float, gpu));
/// let (mut graph, y) = Graph::capture(gpu, || Ok(&x * 2.0 + 1.0))?;
/// x.copy_(&Tensor::from_slice(&[1f32, 2., 3.]));
/// graph.replay()?;
/// assert_eq!(y.double_value(&[2]), 7.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct Graph {
    raw: ffi::Handle,
    device: Device,
    _own_stream: Option<ExclusiveStream>,
}

// SAFETY: a finished graph belongs to no thread, and every use needs `&mut self`.
unsafe impl Send for Graph {}

impl Graph {
    /// Records the GPU work of `work` without running it, and returns what `work` returned.
    ///
    /// Run the same work once beforehand, so that libraries have set themselves up. It must not wait for the
    /// GPU, as reading a value does; whatever the host computes is frozen into the graph. After an error or a
    /// panic the device works as before. One capture can run at a time.
    ///
    /// It records on the current stream, or on one of its own if that is the default stream, which CUDA cannot
    /// capture. Graphs of one stream share cuBLAS's workspace: replay them in turn, and drop them together.
    pub fn capture<T>(device: Device, work: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let is_default = Stream::current(device)?.raw()?.is_null();
        Self::capture_on(is_default.then(|| ExclusiveStream::take(device)).transpose()?, device, work)
    }

    /// On the current stream, unless it is given one.
    pub(crate) fn capture_on<T>(
        own_stream: Option<ExclusiveStream>,
        device: Device,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let current = Stream::current(device)?;
        let stream = own_stream.as_ref().map_or(current, ExclusiveStream::get);
        // Starting a capture resets the random generator's offset on that stream.
        stream.wait_stream(current)?;
        let guard = stream.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: CUDA has been started; the capture is ended below on the same stream, whatever `work` does.
        unsafe { ffi::tch_ops_graph_begin(&mut raw) }.check()?;
        let graph = Self { raw, device, _own_stream: own_stream };
        IS_CAPTURING.set(true);
        let result = catch_unwind(AssertUnwindSafe(work));
        IS_CAPTURING.set(false);
        let ended = stream.enter().and_then(|_still_current| {
            // SAFETY: this capture is under way.
            unsafe { ffi::tch_ops_graph_end(raw) }.check()
        });
        drop(guard);
        let value = result.unwrap_or_else(|panic| resume_unwind(panic))?;
        ended.map_err(|error| Error::new(format_args!("the work cannot be captured: {error}")))?;
        current.wait_stream(stream)?;
        Ok((graph, value))
    }

    /// Whether this thread is inside [`capture`](Self::capture).
    pub(crate) fn is_capturing() -> bool {
        IS_CAPTURING.get()
    }

    /// Launches the work on the current stream of the graph's device.
    pub fn replay(&mut self) -> Result<()> {
        // SAFETY: the capture succeeded, and the graph holds the memory that it refers to.
        unsafe { ffi::tch_ops_graph_replay(self.raw) }.check()
    }

    /// The graph's device.
    pub fn device(&self) -> Device {
        self.device
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `capture` made the graph, and it is freed once.
        let _ = unsafe { ffi::tch_ops_graph_free(self.raw) }.check();
    }
}
