//! Fast, differentiable CUDA operators for [`tch`].
//!
//! [`accelerate()`] runs the convolutions and batch norms of an unchanged model on this crate's kernels.
//!
//! Each operator is a function on [`tch::Tensor`] with a backward pass, runs on the CPU and on libtorch's
//! current CUDA stream, and is registered with libtorch's dispatcher as `tch_ops::<name>`, so TorchScript
//! models can hold it. As in tch, `f_name` returns a [`Result`] and `name` panics.
//!
//! ```
//! use tch::{Device, Kind, Tensor, nn::Module};
//!
//! let store = tch::nn::VarStore::new(Device::cuda_if_available());
//! let config = tch_ops::nn::MsdConfig { depth: 10, ..Default::default() };
//! let network = tch_ops::nn::msd_network(store.root(), 1, 1, config);
//! let x = Tensor::randn([2, 1, 32, 32], (Kind::Float, store.device()));
//! network.forward(&x).mse_loss(&x, tch::Reduction::Mean).backward();
//! ```

mod accelerate;
mod autocast;
pub mod autograd;
mod build_info;
pub mod cuda;
pub mod dispatch;
mod error;
mod expression;
pub mod inspect;
mod kernels;
mod library;
pub mod nn;
mod ops;
pub mod optim;
mod sys;
mod tensor;
pub mod testing;

pub use accelerate::{
    Acceleration, AccelerationReport, InferenceModel, InferenceOptions, ReportRow, accelerate, acceleration,
    acceleration_report, f_accelerate, f_acceleration, f_acceleration_report, f_reset_acceleration_report,
    f_set_acceleration, reset_acceleration_report, set_acceleration,
};
pub use autocast::Autocast;
pub use build_info::{BuildInfo, build_info};
pub use error::{Error, Result};
pub use inspect::explain;
pub use library::{f_init, init, load_library};
pub use ops::batch_norm::activated::{
    BatchNormActOptions, batch_norm_act, conv_batch_norm, f_batch_norm_act, f_conv_batch_norm,
};
pub use ops::batch_norm::{
    BatchNormOptions, batch_norm, batch_norm_eval, batch_norm_eval_relu6, batch_norm_relu6, f_batch_norm,
    f_batch_norm_eval, f_batch_norm_eval_relu6, f_batch_norm_relu6,
};
pub use ops::conv::{Conv2dOptions, conv2d, depthwise_conv2d, f_conv2d, f_depthwise_conv2d};
pub use ops::conv_nd::{ConvOptions, ConvTransposeOptions, conv, conv_transpose, f_conv, f_conv_transpose};
pub use ops::im2col::{
    col2im, col2im_out, f_col2im, f_col2im_out, f_im2col, f_im2col_out, im2col, im2col_out,
};
pub use ops::irnn::{f_irnn, f_irnn_directions, irnn, irnn_directions};
pub use ops::map::dtype::{f_map_dtype, f_map_reduce_dtype, map_dtype, map_reduce_dtype};
pub use ops::map::{f_map, f_map_reduce, map, map_reduce};
pub use ops::matmul::{f_matmul, matmul};
pub use ops::msd::{f_msd_block, f_msd_conv, f_msd_conv_out, msd_block, msd_conv, msd_conv_out};
pub use ops::ncrelu::{f_ncrelu, ncrelu};
pub use ops::norms::{f_group_norm, f_layer_norm, group_norm, layer_norm};
pub use ops::primitives::arithmetic::{
    add, amax, exp, f_add, f_amax, f_exp, f_log, f_mul, f_pow, f_relu, f_sub, f_sum, log, mul, pow, relu,
    sub, sum,
};
pub use ops::primitives::movement::{f_permute, f_reshape, f_slice, permute, reshape, slice};
pub use ops::shift::conv::{ShiftOptions, f_shift_conv2d, shift_conv2d};
pub use ops::shift::{f_shift, shift};
pub use tensor::activation::Activation;
pub use tensor::window::Window;

/// Makes the manual's code part of the tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/acceleration.md")]
#[doc = include_str!("../docs/cuda-files.md")]
#[doc = include_str!("../docs/custom-ops.md")]
#[doc = include_str!("../docs/kernels.md")]
#[doc = include_str!("../docs/msd.md")]
#[doc = include_str!("../docs/torchscript.md")]
#[doc = include_str!("../docs/training.md")]
struct Manual;
