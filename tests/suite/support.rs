//! Devices, seeded data and comparisons.

use std::path::PathBuf;
use std::process::Command;
use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub use macro_rules_attribute::apply as expand;
use tch::{Device, Kind, Tensor};

pub const CPU: Device = Device::Cpu;
pub const CUDA: Device = Device::Cuda(0);
pub const KINDS: [Kind; 4] = [Kind::Float, Kind::Double, Kind::Half, Kind::BFloat16];

/// Graph captures, memory counts and process-wide switches need the GPU to themselves.
static GPU: RwLock<()> = RwLock::new(());

pub fn test_name() -> String {
    std::thread::current().name().unwrap_or("?").into()
}

fn start_gpu() {
    static FULL_ACCURACY: Once = Once::new();
    tch_ops::cuda::Stream::current(CUDA).expect("this test needs a GPU");
    FULL_ACCURACY.call_once(|| tch_ops::cuda::Tf32::OFF.set().unwrap());
}

pub fn share_gpu() -> RwLockReadGuard<'static, ()> {
    start_gpu();
    GPU.read().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps other tests off the GPU meanwhile.
pub fn own_gpu() -> RwLockWriteGuard<'static, ()> {
    start_gpu();
    GPU.write().unwrap_or_else(PoisonError::into_inner)
}

/// `#[expand(on_each_device)]` makes the tests `cpu` and `cuda` of one whose first argument is the device.
/// The second is ignored where the build saw no GPU.
macro_rules! on_each_device {
    ($(#[$($attribute:tt)*])* fn $name:ident($device:ident: $type:ty $(, $($rest:tt)*)?) $body:block) => {
        mod $name {
            use super::*;

            $(#[$($attribute)*])*
            fn cpu($($($rest)*)?) {
                let $device: $type = $crate::support::CPU;
                $body
            }

            $(#[$($attribute)*])*
            #[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
            #[allow(unused_attributes, reason = "the test may be ignored for a reason of its own")]
            fn cuda($($($rest)*)?) {
                let (_gpu, $device): (_, $type) = ($crate::support::share_gpu(), $crate::support::CUDA);
                $body
            }
        }
    };
}
pub(crate) use on_each_device;

#[test]
fn a_required_gpu_is_there() {
    let is_required = std::env::var("TCH_OPS_REQUIRE_CUDA").is_ok_and(|value| value == "1");
    let stream = tch_ops::cuda::Stream::current(CUDA);
    assert!(!is_required || stream.is_ok(), "TCH_OPS_REQUIRE_CUDA=1, but: {stream:?}");
}

/// Runs the calling test again in a process of its own, and gives what that printed. In that process it gives `None`.
pub fn output_of_own_process(settings: &[(&str, &str)]) -> Option<String> {
    if std::env::var_os("TCH_OPS_TEST_CHILD").is_some() {
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", &test_name()]).env("TCH_OPS_TEST_CHILD", "1");
    let output = command.envs(settings.iter().copied()).output().unwrap();
    let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains(" 1 passed"), "{log}");
    Some(log.into_owned())
}

/// [`output_of_own_process`], returning whether this is that process.
pub fn in_own_process(settings: &[(&str, &str)]) -> bool {
    output_of_own_process(settings).is_none()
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
    // On the GPU if the reference is there, which spares large results the way to the host.
    let [got, expected] =
        [got, expected].map(|tensor| tensor.detach().to(expected.device()).to_kind(Kind::Double));
    let errors = (&got - &expected).abs().nan_to_num(f64::INFINITY, f64::INFINITY, None).reshape(-1);
    let scale = expected.abs().max();
    // One wait for the GPU, which the suite's processes take in turns.
    if errors.max().le_tensor(&(&scale * tolerance)).int64_value(&[]) == 1 {
        return;
    }
    let (worst, scale) = (errors.argmax(0, false).int64_value(&[]), scale.double_value(&[]));
    let at = |tensor: &Tensor| tensor.reshape(-1).double_value(&[worst]);
    panic!(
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

fn process_bytes(field: &str) -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse::<i64>().unwrap() * 1024
}

pub fn resident_bytes() -> i64 {
    process_bytes("VmRSS:")
}

/// The most that `work` adds to the device's memory. For a test in its own process.
pub fn peak_bytes(device: Device, work: impl FnOnce()) -> i64 {
    if device == CPU {
        let before = resident_bytes();
        work();
        return process_bytes("VmHWM:") - before;
    }
    tch_ops::cuda::reset_peak_memory(device).unwrap();
    let before = tch_ops::cuda::memory_stats(device).unwrap().allocated;
    work();
    (tch_ops::cuda::memory_stats(device).unwrap().peak_allocated - before) as i64
}
