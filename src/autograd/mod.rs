//! Functions with their own backward pass, backward passes from supplied gradients, and gradient checks.

mod check;
mod engine;
mod function;

pub use check::{Tolerance, gradcheck, gradgradcheck};
pub use engine::{Retain, backward, grad};

pub use function::{Context, Function};
