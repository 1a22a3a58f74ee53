//! Tensor primitives. They follow PyTorch in broadcasting and in their gradients.

pub mod arithmetic;
pub mod movement;
