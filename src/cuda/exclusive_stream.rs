//! Streams for graphs.

use std::sync::Mutex;

use tch::Device;

use super::{Stream, prepare};
use crate::Result;
use crate::sys::ffi::{self, StreamId};
use crate::sys::lock;

static SPARE: Mutex<Vec<Stream>> = Mutex::new(vec![]);

/// A stream that nobody else is given until this is dropped, unlike those of libtorch's pool.
///
/// A capture records all work on its stream, other threads' too. Its graph keeps using that stream's cuBLAS workspace,
/// so it must not run beside other work from there. And newer libtorch frees the workspace with any graph of the stream.
#[derive(Debug)]
pub struct ExclusiveStream(Stream);

impl ExclusiveStream {
    pub fn take(device: Device) -> Result<Self> {
        let (index, mut id) = (prepare(device)?, StreamId::default());
        let mut spare = lock(&SPARE);
        if let Some(place) = spare.iter().rposition(|stream| stream.device() == device) {
            return Ok(Self(spare.remove(place)));
        }
        // SAFETY: the device exists.
        unsafe { ffi::tch_ops_stream_create(index, &mut id) }.check()?;
        Ok(Self(Stream(id)))
    }

    pub fn get(&self) -> Stream {
        self.0
    }
}

impl Drop for ExclusiveStream {
    fn drop(&mut self) {
        lock(&SPARE).push(self.0);
    }
}
