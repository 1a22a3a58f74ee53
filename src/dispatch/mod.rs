//! Operators of libtorch's dispatcher: defining them in Rust, and calling them by name.
//!
//! This crate's operators and users' own implement the same [`Operator`] trait. `docs/custom-ops.md` is the guide.

mod backward;
mod backward_kernel;
mod command;
mod dim;
mod handle;
mod operator;
mod overriding;
mod record;
mod script_module;
mod stack;
mod value;

pub(crate) use backward::check_gradient_shape;
pub use backward::{Backward, Saves};
pub use backward_kernel::{BackwardKernel, KernelPass, register_with_backward};
pub(crate) use command::Command;
pub use dim::{Dim, empty, empty_in_order, same_shape, shape, strides};
pub(crate) use dim::{Dims, sizes, steps};
pub use handle::Handle;
pub(crate) use handle::{c_string, exactly};
pub(crate) use operator::Definition;
pub use operator::{Operator, register};
pub(crate) use overriding::{Intercepted, Outputs, Override, register_override};
pub(crate) use script_module::ScriptModule;
pub(crate) use stack::Stack;
pub use value::{Args, Value};
