//! libtorch's operators that are routed. To add one, write a [`Route`], list it in [`ALL`], and refit the rule.

pub mod batch_norm;
pub mod conv;
pub mod gemm;
pub mod sample_norm;

use tch::{Device, Tensor};

use super::rule::Problem;
use crate::cuda::DeviceGuard;
use crate::dispatch::{Args, Intercepted, Outputs, Value};
use crate::kernels::{Target, inspection, type_name};
use crate::sys::abi::launch::Card;
use crate::tensor::check;
use crate::tensor::layout::Layout;
use crate::{Error, Result};

pub static ALL: [Route; 15] = [
    conv::FORWARD,
    conv::BACKWARD,
    conv::RELU,
    conv::ADD_RELU,
    batch_norm::NATIVE_FORWARD,
    batch_norm::NATIVE_BACKWARD,
    batch_norm::CUDNN_FORWARD,
    batch_norm::CUDNN_BACKWARD,
    sample_norm::LAYER_FORWARD,
    sample_norm::LAYER_BACKWARD,
    sample_norm::GROUP_FORWARD,
    sample_norm::GROUP_BACKWARD,
    gemm::MM,
    gemm::ADDMM,
    gemm::BMM,
];

/// What the convolutions and the norms call x.
const INPUT: &str = "input";

/// Only `serve` runs on every call. The others run once for each signature, so they read no float and no value.
pub struct Route {
    pub operator: &'static str,
    /// The argument whose device is the call's.
    pub input: &'static str,
    /// The layer's name in the report, which is the same in all its passes. Its arguments may be invalid.
    pub layer: fn(&Args) -> Result<String>,
    /// The parts of the call, which are decided one by one.
    pub passes: fn(&Args) -> Result<Vec<Pass>>,
    /// An error says why we cannot give exactly what libtorch would, be that a result or an error.
    pub problem: fn(&Args, Pass, &Card) -> Result<Problem>,
    /// Gives all outputs, with these passes on our kernels. On an error libtorch runs, so nothing may have changed.
    pub serve: fn(&Intercepted, &Args, &[Pass]) -> Result<Outputs>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Forward,
    /// The input's gradient.
    Dgrad,
    /// The weight's gradient, with the bias's.
    Wgrad,
    /// All gradients at once.
    Backward,
}

impl Pass {
    pub const NAMES: [&str; 4] = ["forward", "dgrad", "wgrad", "backward"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

fn needs(condition: bool, otherwise: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::new(otherwise)) }
}

/// A float is no part of a call's signature, so no decision may depend on its value, and only the integer counts.
fn is_one(args: &Args, name: &str) -> bool {
    matches!(args.value(name), Ok(Value::Int(factor)) if factor.get() == Ok(1))
}

fn output_mask(args: &Args) -> Result<[bool; 3]> {
    let mask = args.bools("output_mask")?;
    mask.try_into().map_err(|_| Error::argument("output_mask", "three flags", mask.len()))
}

/// As in `64x3x224x224`.
fn crossed(sizes: &[i64]) -> String {
    sizes.iter().map(i64::to_string).collect::<Vec<_>>().join("x")
}

/// The rule's name for a config's kernel.
fn family_of(config: &str) -> String {
    config.split(' ').take(2).collect::<Vec<_>>().join("-")
}

fn kind_name(x: &Tensor) -> Result<String> {
    let kind = x.f_kind()?;
    Ok(check::floating(INPUT, x).map_or_else(|_| format!("{kind:?}"), |kind| type_name(kind).into()))
}

fn describe(x: &Tensor) -> Result<String> {
    Ok(format!("{} {} {}", kind_name(x)?, Layout::suggested_by(x)?, crossed(&x.size())))
}

/// Whether the kernels take the tensor as it is, with their widest loads.
fn is_plain(layout: Layout, tensor: &Tensor) -> Result<bool> {
    Ok(layout.holds(tensor)? && tensor.data_ptr().addr().is_multiple_of(16))
}

/// The most bytes, up to 16, that divide a run of `count` elements.
fn alignment(count: i64, bytes: i64) -> i64 {
    1 << (count.wrapping_mul(bytes) | 16).trailing_zeros()
}

pub fn enter_device(x: &Tensor) -> Result<Option<DeviceGuard>> {
    let Device::Cuda(index) = x.device() else { return Ok(None) };
    DeviceGuard::enter(index as i32).map(Some)
}

pub fn card_of(x: &Tensor) -> Result<Card> {
    let _device = enter_device(x)?.ok_or_else(|| Error::new("it is not on a GPU"))?;
    Ok(Target::on(x.device())?.card)
}

/// Runs the path of the tensor's device. While a card is simulated both run, as in an operator.
fn on_device_of<T>(x: &Tensor, [cuda, cpu]: [T; 2], mut run: impl FnMut(T) -> Result<()>) -> Result<()> {
    if x.device().is_cuda() {
        return run(cuda);
    }
    if inspection::simulated().is_some() {
        run(cuda)?;
    }
    run(cpu)
}
