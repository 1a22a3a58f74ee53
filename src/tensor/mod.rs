//! What the operators and the kernels share on the host: checks, layouts, windows, broadcasting and activations.

pub mod activation;
pub mod broadcast;
pub mod check;
pub mod host;
pub mod layout;
pub mod out;
pub mod views;
pub mod wanted;
pub mod window;
