//! The Rust side of `csrc/bridge`: errors and panics stop here, in both directions.

pub(crate) mod ffi;
pub(crate) mod stack;

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use crate::{Error, Result};

/// Null, or a message that the receiver owns.
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(*mut c_char);

impl Status {
    pub fn check(self) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the bridge made this C string for us, and `self` is consumed, so it is freed once.
        unsafe {
            let error = Error::new(CStr::from_ptr(self.0).to_string_lossy());
            ffi::tch_ops_error_free(self.0);
            Err(error)
        }
    }

    pub fn failure(error: &Error) -> Self {
        let text = error.to_string().replace('\0', "\\0");
        // SAFETY: the pointer and length are those of `text`, which the bridge copies.
        unsafe { ffi::tch_ops_error_new(text.as_ptr(), text.len()) }
    }

    /// The body of every function that C++ calls. `name` is put in front of its errors.
    pub fn of(name: &str, body: impl FnOnce() -> Result<()>) -> Self {
        match without_panic(body) {
            Ok(()) => Self(std::ptr::null_mut()),
            Err(error) => Self::failure(&error.within(name)),
        }
    }
}

pub(crate) fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::new(format_args!("panicked: {}", text.unwrap_or("no message"))))
    })
}

pub(crate) fn is_tracing() -> bool {
    ffi::tch_ops_is_tracing()
}

pub(crate) fn is_grad_enabled() -> bool {
    ffi::tch_ops_is_grad_enabled()
}

/// Hands the tasks to libtorch's thread pool, which `tch::set_num_threads` sizes.
///
/// A pool of our own would fight for the cores with libtorch's threads, which spin between operators.
pub(crate) fn parallel_for_each<I>(tasks: I, work: impl Fn(I::Item) + Sync) -> Result<()>
where
    I: ExactSizeIterator + Send,
{
    extern "C" fn run(state: *const c_void) -> Status {
        // SAFETY: `state` is the reference made below, which outlives the blocking call.
        let drain = unsafe { *state.cast::<&(dyn Fn() + Sync)>() };
        Status::of("worker thread", || {
            drain();
            Ok(())
        })
    }
    let count = tasks.len();
    let tasks = Mutex::new(tasks);
    let drain = || std::iter::from_fn(|| tasks.lock().ok()?.next()).for_each(&work);
    let drain: &(dyn Fn() + Sync) = &drain;
    // SAFETY: `run` reads the state as the type given here, and the call returns after all threads have.
    unsafe { ffi::tch_ops_on_threads(count as i64, run, (&raw const drain).cast()) }.check()
}
