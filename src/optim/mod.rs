//! A whole training step: libtorch's fused optimisers, checkpoints, CUDA graphs and several GPUs. `docs/training.md` is
//! the guide.
//!
//! ```
//! use tch::nn::{Module, VarStore};
//! use tch::{Device, Kind, Tensor};
//! use tch_ops::optim::{AdamW, CapturedStep, Optimizer};
//!
//! let store = VarStore::new(Device::cuda_if_available());
//! let model = tch::nn::linear(store.root(), 4, 1, Default::default());
//! let optimizer = Optimizer::new(&store, AdamW::new(1e-3))?;
//! let mut step = CapturedStep::new(optimizer, |batch| Ok(model.forward(&batch[0]).square().mean(None)));
//! for _ in 0..10 {
//!     step.run(&[Tensor::randn([8, 4], (Kind::Float, Device::Cpu))])?;
//! }
//! assert_eq!(step.optimizer().steps(), 10);
//! # Ok::<(), tch_ops::Error>(())
//! ```

mod captured;
mod checkpoint;
mod fused;
mod method;
mod optimizer;
mod parallel;
mod parameter;
mod scaling;

pub use captured::CapturedStep;
pub(crate) use checkpoint::PREFIX as CHECKPOINT_PREFIX;
pub use method::{Adam, AdamW, Method, Sgd};
pub use optimizer::Optimizer;
pub use parallel::ProcessGroup;
pub use scaling::LossScaling;
