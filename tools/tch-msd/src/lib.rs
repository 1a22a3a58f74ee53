//! The inside of the program `tch-msd`, which the example `msd_apply` of tch-ops shares. It is no public interface:
//! any release may change it.

#![doc(hidden)]
#![forbid(unsafe_code)]

pub mod apply;
mod network;
mod process;
mod stack;
pub mod train;

pub use process::run;
