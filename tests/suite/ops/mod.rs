//! What is particular to each operator.

mod batch_norm;
mod columns;
mod depthwise;
mod irnn;
mod map;
mod msd;
mod ncrelu;
mod primitives;
