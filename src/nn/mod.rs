//! Layers over tch's `VarStore`, built like tch's own: from a path, sizes and a `Config` with a `Default`.
//!
//! A layer holds only its variables, so `VarStore::half`, `set_device` and `load` all reach it.

mod msd;

pub use msd::{MsdBlock, MsdConfig, MsdNetwork, f_msd_block, f_msd_network, msd_block, msd_network};

/// Implements tch's `Module` as the panicking form of `f_forward`.
macro_rules! modules {
    ($($layer:ty),*) => {$(
        impl tch::nn::Module for $layer {
            #[track_caller]
            fn forward(&self, x: &tch::Tensor) -> tch::Tensor {
                $crate::error::or_panic(self.f_forward(x))
            }
        }
    )*};
}
use modules;
