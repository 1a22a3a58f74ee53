//! Runs libtorch's own operators on this crate's kernels. `docs/acceleration.md` is the guide.

#![forbid(unsafe_code)]

mod commands;
mod inference;
mod mode;
mod report;
mod router;
mod routes;
mod rule;

pub(crate) use commands::register_all;
pub use inference::{InferenceModel, InferenceOptions};
pub use mode::Acceleration;
pub(crate) use mode::follow_environment;
pub use report::{AccelerationReport, ReportRow};

use crate::Result;
use crate::error::or_panic;

/// From here on, libtorch's convolutions and batch norms on CUDA run on this crate's kernels where those are faster.
/// That covers tch's layers and TorchScript models, forward and backward, in every thread.
///
/// It sets [`Acceleration::Auto`]. Call it before other threads start to use libtorch.
///
/// ```
/// use tch::nn::{ModuleT, VarStore};
///
/// tch_ops::accelerate();
///
/// let store = VarStore::new(tch::Device::cuda_if_available());
/// let network = tch::vision::mobilenet::v2(&store.root(), 10);
/// network.forward_t(&tch::Tensor::ones([2, 3, 32, 32], (tch::Kind::Float, store.device())), true);
/// println!("{}", tch_ops::acceleration_report());
/// ```
pub fn f_accelerate() -> Result<()> {
    f_set_acceleration(Acceleration::Auto)
}

/// Sets the mode of the whole process, unless the variable `TCH_OPS_ACCELERATION` names one. Any other value of that
/// variable is an error.
///
/// ```
/// use tch_ops::Acceleration;
///
/// tch_ops::f_set_acceleration("always".parse()?)?;
/// assert_eq!(tch_ops::f_acceleration()?, Acceleration::Always);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_set_acceleration(mode: Acceleration) -> Result<()> {
    commands::call(&commands::SET_MODE, &[mode.name().into()]).map(drop)
}

/// The mode that holds.
pub fn f_acceleration() -> Result<Acceleration> {
    commands::call(&commands::MODE, &[])?.parse()
}

/// Each distinct layer that has run in a mode other than [`Acceleration::Off`], who served it, and why.
pub fn f_acceleration_report() -> Result<AccelerationReport> {
    AccelerationReport::decode(&commands::call(&commands::ROWS, &[])?)
}

/// Empties the report.
pub fn f_reset_acceleration_report() -> Result<()> {
    commands::call(&commands::RESET_REPORT, &[]).map(drop)
}

/// [`f_accelerate`], panicking on an error.
#[track_caller]
pub fn accelerate() {
    or_panic(f_accelerate());
}

/// [`f_set_acceleration`], panicking on an error.
#[track_caller]
pub fn set_acceleration(mode: Acceleration) {
    or_panic(f_set_acceleration(mode));
}

/// [`f_acceleration`], panicking on an error.
#[track_caller]
pub fn acceleration() -> Acceleration {
    or_panic(f_acceleration())
}

/// [`f_acceleration_report`], panicking on an error.
#[track_caller]
pub fn acceleration_report() -> AccelerationReport {
    or_panic(f_acceleration_report())
}

/// [`f_reset_acceleration_report`], panicking on an error.
#[track_caller]
pub fn reset_acceleration_report() {
    or_panic(f_reset_acceleration_report());
}
