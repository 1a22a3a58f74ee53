//! Devices, seeded data and comparisons.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use tch::{Device, Kind, Tensor};

pub const CPU: Device = Device::Cpu;
pub const CUDA: Device = Device::Cuda(0);
pub const KINDS: [Kind; 4] = [Kind::Float, Kind::Double, Kind::Half, Kind::BFloat16];

/// Graph captures, memory counts and process-wide switches need the GPU to themselves.
static GPU: RwLock<()> = RwLock::new(());

pub fn test_name() -> String {
    std::thread::current().name().unwrap_or("?").into()
}

pub fn say_skipped(reason: &str) {
    // Straight to the stream, since the test runner hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "skipped ({reason}): {}", test_name());
}

fn is_present(device: Device) -> bool {
    static FULL_ACCURACY: Once = Once::new();
    if device == CPU {
        return true;
    }
    if tch_ops::cuda::Stream::current(device).is_ok() {
        FULL_ACCURACY.call_once(|| tch_ops::cuda::Tf32::OFF.set().unwrap());
        return true;
    }
    let required = std::env::var("TCH_OPS_REQUIRE_CUDA").is_ok_and(|value| value == "1");
    assert!(!required, "TCH_OPS_REQUIRE_CUDA=1, but: {:?}", tch_ops::cuda::Stream::current(device));
    say_skipped("no GPU");
    false
}

pub fn share(device: Device) -> Option<Option<RwLockReadGuard<'static, ()>>> {
    is_present(device).then(|| device.is_cuda().then(|| GPU.read().unwrap_or_else(PoisonError::into_inner)))
}

pub fn own_gpu() -> Option<RwLockWriteGuard<'static, ()>> {
    is_present(CUDA).then(|| GPU.write().unwrap_or_else(PoisonError::into_inner))
}

/// Skips the test if the device is missing. `alone` keeps other tests off the GPU meanwhile.
macro_rules! needs {
    (alone) => {
        let Some(_gpu) = $crate::support::own_gpu() else { return };
    };
    ($device:expr) => {
        let Some(_gpu) = $crate::support::share($device) else { return };
    };
}
pub(crate) use needs;

/// Runs the tests that the arguments select in a process of their own.
pub fn passes_in_child(arguments: &[&str], settings: &[(&str, &str)]) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(arguments).env("TCH_OPS_TEST_CHILD", "1").envs(settings.iter().copied());
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains(" passed") && !log.contains(" 0 passed"), "{log}");
}

/// Runs the calling test again in a process of its own, and returns whether this is that process.
pub fn in_own_process(settings: &[(&str, &str)]) -> bool {
    let is_child = std::env::var_os("TCH_OPS_TEST_CHILD").is_some();
    if !is_child {
        passes_in_child(&["--exact", &test_name()], settings);
    }
    is_child
}

/// [`in_own_process`], with libtorch's generator seeded, for a test that depends on a layer's start values.
pub fn in_seeded_process(settings: &[(&str, &str)]) -> bool {
    let is_child = in_own_process(settings);
    if is_child {
        tch::manual_seed(0);
    }
    is_child
}

/// Tests run from the top of the checkout, or of a pack.
pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from("tests/fixtures").join(name)
}

/// Standard normal f64 values on the CPU. libtorch's generator is shared by all tests, so it would not repeat.
pub fn normal(shape: &[i64], seed: u64) -> Tensor {
    let mut state = seed.wrapping_mul(0xD134_2543_DE82_EF95);
    let mut uniform = || {
        state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (((mixed ^ (mixed >> 31)) >> 11) as f64 + 0.5) / (1u64 << 53) as f64
    };
    let draw = |_| (-2.0 * uniform().ln()).sqrt() * (std::f64::consts::TAU * uniform()).cos();
    Tensor::from_slice(&(0..shape.iter().product()).map(draw).collect::<Vec<_>>()).view(shape)
}

pub fn random(shape: &[i64], seed: u64, kind: Kind, device: Device) -> Tensor {
    normal(shape, seed).to_kind(kind).to(device)
}

pub fn leaf(tensor: &Tensor) -> Tensor {
    tensor.detach().set_requires_grad(true)
}

pub fn as_f64(tensor: &Tensor) -> Tensor {
    tensor.detach().to(CPU).to_kind(Kind::Double)
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    as_f64(tensor).reshape(-1).try_into().unwrap()
}

/// The largest error allowed, as a share of the reference's largest magnitude: a few roundings of the type.
pub fn tolerance(kind: Kind) -> f64 {
    match kind {
        Kind::Double => 1e-12,
        Kind::Float => 1e-5,
        Kind::Half => 2e-3,
        _ => 1.6e-2,
    }
}

#[track_caller]
pub fn assert_within(what: &str, got: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(got.size(), expected.size(), "{what}: shape");
    if expected.numel() == 0 {
        return;
    }
    let (got, expected) = (as_f64(got), as_f64(expected));
    let errors = (&got - &expected).abs().nan_to_num(f64::INFINITY, f64::INFINITY, None).reshape(-1);
    let (worst, scale) = (errors.argmax(0, false).int64_value(&[]), expected.abs().max().double_value(&[]));
    let at = |tensor: &Tensor| tensor.reshape(-1).double_value(&[worst]);
    assert!(
        at(&errors) <= tolerance * scale,
        "{what}: element {worst} of {:?} is {}, expected {} (largest {scale}, tolerance {tolerance})",
        got.size(),
        at(&got),
        at(&expected),
    );
}

#[track_caller]
pub fn assert_close(what: &str, got: &Tensor, expected: &Tensor) {
    assert_within(what, got, expected, tolerance(got.kind()));
}

#[track_caller]
pub fn assert_error<T, E: std::fmt::Display>(result: Result<T, E>, parts: &[&str]) {
    let Err(error) = result else { panic!("no error, expected one with {parts:?}") };
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

/// Keeps the current stream busy for some milliseconds, so that work on a wrong stream would overtake it.
pub fn keep_gpu_busy() {
    let x = Tensor::ones([1 << 25], (Kind::Float, CUDA));
    (0..100).for_each(|_| drop(x.sin()));
}

pub fn resident_bytes() -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<i64>().unwrap() * 1024
}
