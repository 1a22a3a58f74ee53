//! Events.

use std::ptr;
use std::time::Duration;

use super::Stream;
use crate::Result;
use crate::sys::ffi;

/// A point in a stream's work.
#[derive(Debug)]
pub struct Event {
    pub(super) raw: ffi::Handle,
}

// SAFETY: the event is recorded once, before it is shared; CUDA lets any thread query it or wait for it.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// Marks the end of the work that the stream has been given so far.
    pub fn record(stream: Stream) -> Result<Self> {
        Self::new(stream, false)
    }

    /// As [`record`](Self::record), and notes the time at which the stream gets there.
    pub fn record_timed(stream: Stream) -> Result<Self> {
        Self::new(stream, true)
    }

    fn new(stream: Stream, timed: bool) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: libtorch gave out the stream.
        unsafe { ffi::tch_ops_event_record(stream.0, timed, &mut raw) }.check()?;
        Ok(Self { raw })
    }

    /// Blocks until the stream has reached the event.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { ffi::tch_ops_event_synchronize(self.raw) }.check()
    }

    /// Whether the stream has reached the event.
    pub fn is_done(&self) -> Result<bool> {
        let mut done = false;
        // SAFETY: the event is live.
        unsafe { ffi::tch_ops_event_is_done(self.raw, &mut done) }.check()?;
        Ok(done)
    }

    /// Waits for both timed events, and returns the GPU's time between them: zero if `start` is the later.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        start.synchronize()?;
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live.
        unsafe { ffi::tch_ops_event_milliseconds(start.raw, self.raw, &mut milliseconds) }.check()?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `new` made the event, and it is freed once. CUDA keeps it for streams that still wait.
        let _ = unsafe { ffi::tch_ops_event_free(self.raw) }.check();
    }
}
