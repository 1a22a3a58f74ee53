//! The one integration-test binary: each binary embeds every kernel.

mod acceleration;
mod autograd;
mod build;
mod cases;
mod choices;
mod configs;
mod cuda;
mod custom_operator;
mod endurance;
mod generic;
mod large;
mod layers;
mod memory;
mod mixed_types;
mod models;
mod operator_test;
mod ops;
mod optim;
mod precision;
mod properties;
mod reference;
mod runtime_kernels;
mod support;
mod torchscript;
