//! Registers this crate's operators, and loads other people's.

use std::path::Path;

use crate::error::or_panic;
use crate::{Error, Result, accelerate, ops, sys};

/// Registers the operators with libtorch's dispatcher. Any thread may call it, any number of times.
///
/// The crate's functions do this themselves. Call it in a program that only loads TorchScript models:
/// a linker drops a crate that the program never names.
pub fn f_init() -> Result<()> {
    ops::register_all().and_then(|()| accelerate::register_all())
}

/// [`f_init`], panicking on an error.
#[track_caller]
pub fn init() {
    or_panic(f_init());
}

/// Runs when the library is loaded, which is all that `torch.ops.load_library` does.
// SAFETY: the loader calls what is in this section as C functions, after libtorch has set itself up.
#[unsafe(link_section = ".init_array")]
#[used]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        if let Err(error) = sys::without_panic(f_init) {
            eprintln!("tch-ops could not register its operators: {error}");
        } else if let Err(error) = sys::without_panic(accelerate::follow_environment) {
            eprintln!("tch-ops: {error}");
        }
    }
    on_load
};

/// Loads a shared library of libtorch operators for good, as `torch.ops.load_library` does in Python.
///
/// # Safety
/// Loading runs the library's code. It must be trusted, and built for this program's libtorch.
pub unsafe fn load_library(path: impl AsRef<Path>) -> Result<()> {
    use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
    let path = path.as_ref();
    let failure =
        |cause: anyhow::Error| Error::new(format_args!("cannot load {}: {cause:#}", path.display()));
    f_init()?;
    // A bare file name would be looked up on the loader's path instead of in the current folder.
    let full = path.canonicalize().map_err(|error| failure(error.into()))?;
    // SAFETY: the caller vouches for the library.
    let library = unsafe { Library::open(Some(&full), RTLD_NOW | RTLD_GLOBAL) };
    // Unloading it would pull its operators from under the models that use them.
    library.map(std::mem::forget).map_err(|error| failure(error.into()))
}
