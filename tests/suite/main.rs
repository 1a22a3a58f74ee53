//! The one integration-test binary: each binary embeds every kernel.

mod autograd;
mod cases;
mod cuda;
mod custom_operator;
mod endurance;
mod generic;
mod kernels;
mod large;
mod layers;
mod models;
mod ops;
mod products;
mod properties;
mod reference;
mod support;
mod torchscript;
