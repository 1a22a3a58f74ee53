//! Compiles a crate's own `.cu` files for tch-ops, with the toolkit, cards and settings of tch-ops's own build.
//!
//! ```no_run
//! // In the `main` of build.rs:
//! tch_ops_build::Kernels::new("cuda").compile();
//! ```
//!
//! The crate depends on `tch-ops`, and gets its launchers from `tch_ops::include_kernels!()`. `docs/cuda-files.md` of
//! tch-ops is the guide.

#[allow(missing_docs, reason = "internal")]
mod abi;
mod architectures;
mod compile;
mod kernels;
#[allow(missing_docs, reason = "internal")]
mod native;
mod toolkit;

pub use kernels::Kernels;

/// For the build script of tch-ops, which pins this crate's version. Any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::abi::Header;
    pub use crate::native::{Native, report, setting, sources, write_if_changed};
}
