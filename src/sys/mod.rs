//! The unsafe boundary: the bridge's functions, and the structs of `csrc/abi`. Errors and panics stop here, in both
//! directions.

/// A module for each header of `csrc/abi`, which documents it.
#[allow(
    dead_code,
    unused_imports,
    clippy::derivable_impls,
    clippy::unnecessary_cast,
    reason = "generated, for both languages"
)]
pub(crate) mod abi {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}
pub(crate) mod ffi;

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::{Error, Result};

/// Null, or a message that the receiver owns.
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(*mut c_char);

impl Status {
    /// # Safety
    /// `message` is null, or a C string from `malloc` that nothing else frees.
    pub unsafe fn from_raw(message: *mut c_char) -> Self {
        Self(message)
    }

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

/// A panic leaves every value that this crate locks usable, so poisoning is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::new(format_args!("panicked: {}", text.unwrap_or("no message"))))
    })
}

/// What a `TCH_OPS_LAUNCHER` of `csrc/abi` is in Rust.
macro_rules! launcher {
    ($name:ident, $params:ty) => {
        impl $params {
            /// # Safety
            /// Each pointer is to memory of the target's device, of the type and extent that the other fields
            /// describe, and that memory belongs to the target's stream.
            pub unsafe fn launch(&self, target: &Target) -> $crate::Result<()> {
                $crate::sys::ffi::cuda_functions! {
                    #[link_name = concat!("tch_ops_launch_", stringify!($name))]
                    fn run(params: &$params, target: &Target);
                }
                if cfg!(not(cuda)) && target.is_simulated != 0 {
                    return Ok(());
                }
                // SAFETY: the caller vouches for the fields.
                unsafe { run(self, target) }.check()
            }
        }
    };
}
use launcher;

/// Checks, once, that the libtorch which is loaded is that of the build.
pub(crate) fn start() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        ffi::tch_ops_keep_libtorch_cuda();
        ffi::tch_ops_check_libtorch().check()
    };
    STARTED.get_or_init(start).clone()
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
