//! libtorch's `ProcessGroupNCCL`, and a watchdog that turns a lost rank into an error.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, ptr};

use tch::{Device, Tensor};

use super::{Collective, Pending};
use crate::cuda::{DeviceGuard, Event, Graph, Stream, prepare};
use crate::dispatch::c_string;
use crate::sys::{Status, ffi};
use crate::{Error, Result};

/// A C++ object, and the function that frees it.
#[derive(Debug)]
struct Owned(ffi::Handle, unsafe extern "C" fn(ffi::Handle) -> Status);

// SAFETY: libtorch's process groups and their work may be used, and aborted, from any thread.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the bridge made the object, and it is freed once.
        let _ = unsafe { self.1(self.0) }.check();
    }
}

#[derive(Debug)]
struct Shared {
    group: Owned,
    is_aborted: AtomicBool,
    timeout: Duration,
}

impl Shared {
    fn has_failed(&self) -> bool {
        let mut has_failed = false;
        // SAFETY: the group is live.
        let asked = unsafe { ffi::tch_ops_group_has_failed(self.group.0, &mut has_failed) }.check();
        has_failed || asked.is_err() || self.is_aborted.load(Ordering::SeqCst)
    }

    /// libtorch's own watchdog does not see a graph's replays. Each event's time starts when the one before is done.
    fn watch(&self, events: mpsc::Receiver<Event>) {
        for event in events {
            let start = Instant::now();
            while event.is_done() != Ok(true) {
                if start.elapsed() > self.timeout || self.has_failed() {
                    self.is_aborted.store(true, Ordering::SeqCst);
                    // SAFETY: the group is live. Its kernels end, and so free a host that waits for them.
                    return drop(unsafe { ffi::tch_ops_group_abort(self.group.0) }.check());
                }
                thread::sleep(Duration::from_millis(2));
            }
        }
    }
}

#[derive(Debug)]
pub struct Nccl {
    shared: Arc<Shared>,
    rank: usize,
    device: Device,
    watchdog: Option<(mpsc::Sender<Event>, JoinHandle<()>)>,
}

impl Nccl {
    pub fn join(
        (host, port): (String, u16),
        [rank, size]: [usize; 2],
        device: Device,
        timeout: Duration,
    ) -> Result<Self> {
        static GROUPS: AtomicUsize = AtomicUsize::new(0);
        // torchrun's agent may host the store, which then outlives a restart of the ranks.
        let agent_hosts = env::var("TORCHELASTIC_USE_AGENT_STORE").is_ok_and(|value| value == "True");
        let attempt = env::var("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
        let prefix = c_string(&format!("tch_ops/{attempt}/{}", GROUPS.fetch_add(1, Ordering::SeqCst)))?;
        let (address, index) = (c_string(&host)?, prepare(device)?);
        let rendezvous = ffi::Rendezvous {
            address: address.as_ptr(),
            prefix: prefix.as_ptr(),
            // libtorch adds it to the clock, in nanoseconds.
            timeout_ms: timeout.as_millis().min(1 << 40) as i64,
            port: port.into(),
            rank: rank as i32,
            size: size as i32,
            hosts_store: rank == 0 && !agent_hosts,
        };
        let (_device, mut raw) = (DeviceGuard::enter(index)?, ptr::null_mut());
        // SAFETY: the two strings outlive the call.
        unsafe { ffi::tch_ops_group_join(&rendezvous, &mut raw) }.check()?;
        let shared = Arc::new(Shared {
            group: Owned(raw, ffi::tch_ops_group_free),
            is_aborted: false.into(),
            timeout,
        });
        let ((sender, events), watched) = (mpsc::channel(), shared.clone());
        let watchdog = thread::spawn(move || {
            let _device = DeviceGuard::enter(index);
            watched.watch(events);
        });
        Ok(Self { shared, rank, device, watchdog: Some((sender, watchdog)) })
    }

    fn start(&self, tensor: &Tensor, averages: bool) -> Result<Pending> {
        self.check()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the group and the tensor are live.
        unsafe { ffi::tch_ops_group_start(self.shared.group.0, tensor.as_ptr(), averages, &mut raw) }
            .check()?;
        let work = Owned(raw, ffi::tch_ops_work_free);
        Ok(Box::new(move || {
            let work = &work;
            // SAFETY: the work is live.
            unsafe { ffi::tch_ops_work_wait(work.0) }.check()
        }))
    }
}

impl Collective for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn average(&self, tensor: &Tensor) -> Result<Pending> {
        self.start(tensor, true)
    }

    fn broadcast(&self, tensor: &Tensor) -> Result<Pending> {
        self.start(tensor, false)
    }

    fn watch(&self) -> Result<()> {
        // An event of a capture cannot be asked.
        if let Some((events, _)) = self.watchdog.as_ref().filter(|_| !Graph::is_capturing()) {
            let _ = events.send(Event::record(Stream::current(self.device)?)?);
        }
        self.check()
    }

    fn check(&self) -> Result<()> {
        if !self.shared.has_failed() {
            return Ok(());
        }
        Err(Error::new(format_args!(
            "another rank has failed, or has not answered within {:?}; resume all ranks from a checkpoint",
            self.shared.timeout
        )))
    }
}

impl Drop for Nccl {
    /// Other ranks may still need this one's part of the last step.
    fn drop(&mut self) {
        if let Some((events, watchdog)) = self.watchdog.take() {
            drop(events);
            let _ = watchdog.join();
        }
    }
}
