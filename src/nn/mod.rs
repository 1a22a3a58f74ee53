//! Layers over tch's `VarStore`, built like tch's own: from a path, sizes and a `Config` with a `Default`.
//!
//! A layer holds only its variables, so `VarStore::half`, `set_device` and `load` all reach it.

mod batch_norm;
mod conv;
mod conv_batch_norm;
mod conv_nd;
mod irnn;
mod msd;
mod norms;
mod shift;

pub use batch_norm::{BatchNorm, BatchNormConfig, batch_norm, f_batch_norm};
pub use conv::{
    Conv2d, Conv2dConfig, DepthwiseConfig, DepthwiseConv2d, conv2d, depthwise_conv2d, f_conv2d,
    f_depthwise_conv2d,
};
pub use conv_batch_norm::{ConvBatchNorm, conv_batch_norm, f_conv_batch_norm};
pub use conv_nd::{Conv, ConvConfig, ConvTranspose, conv, conv_transpose, f_conv, f_conv_transpose};
pub use irnn::{SpatialIrnn, SpatialIrnnConfig, f_spatial_irnn, spatial_irnn};
pub use msd::checkpoint::{MsdModel, f_load_msd, load_msd};
pub use msd::models::{
    MsdLoss, MsdRegression, MsdSegmentation, Scaling, f_msd_regression, f_msd_segmentation, msd_regression,
    msd_segmentation,
};
pub use msd::{MsdBlock, MsdConfig, MsdNetwork, f_msd_block, f_msd_network, msd_block, msd_network};
pub use norms::{GroupNorm, LayerNorm, NormConfig, f_group_norm, f_layer_norm, group_norm, layer_norm};
pub use shift::{ShiftConfig, ShiftConv2d, ShiftInit, f_shift_conv2d, shift_conv2d};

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

/// Defines `name`, the panicking twin of the constructor `f_name`. The path comes before the listed arguments.
macro_rules! panicking {
    ($name:ident = $fallible:ident($($argument:ident: $type:ty),*) -> $layer:ty) => {
        #[doc = concat!("[`", stringify!($fallible), "`], panicking on an error.")]
        #[track_caller]
        pub fn $name<'a>(path: impl std::borrow::Borrow<tch::nn::Path<'a>>, $($argument: $type),*) -> $layer {
            $crate::error::or_panic($fallible(path, $($argument),*))
        }
    };
}
use panicking;

/// Runs a constructor, and names it in its errors.
fn build<Layer>(name: &str, make: impl FnOnce() -> crate::Result<Layer>) -> crate::Result<Layer> {
    make().map_err(|error| error.within(name))
}

/// A variable that is saved but not trained, in the store's type. tch's `zeros_no_train` is always f32.
fn buffer(path: &tch::nn::Path, name: &str, shape: &[i64], value: f64) -> crate::Result<tch::Tensor> {
    Ok(path.add(name, tch::Tensor::f_full(shape, value, (path.kind(), path.device()))?, false))
}
