//! One module for each family of kernels. Each has a [`Problem`](choice::Problem), a pure function that lists the
//! configs that can run it, and a launcher that does what a config says.
//!
//! The functions here take CUDA tensors whose types and shapes an operator has checked.

mod choice;
pub mod conv;
pub mod copy;
pub mod depthwise;
pub mod elementwise;
mod epilogue;
pub mod gemm;
pub mod im2col;
pub mod inspection;
pub mod irnn;
mod machine;
pub mod msd;
pub mod ncrelu;
pub mod norm;
pub mod sample_norm;
pub mod shift;
mod sizes;
mod target;

pub use epilogue::{FoldedNorm, Fusion};
pub use machine::Machine;
pub use sizes::{TUNED_SMS, type_name};
pub use target::Target;
