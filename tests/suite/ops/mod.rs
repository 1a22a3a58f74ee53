//! What is particular to each operator.

mod batch_norm;
mod columns;
mod conv2d;
mod conv_nd;
mod depthwise;
pub mod depthwise_layer_norm;
mod irnn;
mod map;
mod matmul;
mod msd;
mod ncrelu;
mod norms;
mod primitives;
mod shift;
