//! Measures time, memory and error, and the hardware's limits.

use std::fmt;
use std::time::Instant;

use tch::{Device, Kind, Tensor};
use tch_ops::Result;
use tch_ops::cuda::{Event, Graph, Stream, Tf32, empty_cache, memory_stats, reset_peak_memory};

pub struct Measured<T> {
    pub seconds: f64,
    /// Beyond what was allocated before. Only the GPU's allocator counts.
    pub peak_bytes: Option<u64>,
    pub results: T,
}

/// The largest distance between two sides' results, as a share of the norm.
pub fn relative_error(ours: &[Tensor], theirs: &[Tensor]) -> f64 {
    let error = |(a, b): (&Tensor, &Tensor)| {
        let (a, b) = (a.detach().to_kind(Kind::Float), b.detach().to_kind(Kind::Float));
        (a - &b).norm().double_value(&[]) / b.norm().double_value(&[]).max(1e-20)
    };
    ours.iter().zip(theirs).map(error).max_by(f64::total_cmp).unwrap_or(0.0)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// The median of 3 to 25 times.
pub fn repeat(budget_seconds: f64, mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times = vec![];
    while times.len() < 3 || (times.len() < 25 && times.iter().sum::<f64>() < budget_seconds) {
        times.push(time()?);
    }
    Ok(median(times))
}

/// On a GPU the step is replayed as a graph, from an emptied L2.
pub fn measure<T>(device: Device, step: impl Fn() -> Result<T>) -> Result<Measured<T>> {
    let results = step()?;
    if !device.is_cuda() {
        let seconds = repeat(2.0, || {
            let start = Instant::now();
            step().map(|_| start.elapsed().as_secs_f64())
        })?;
        return Ok(Measured { seconds, peak_bytes: None, results });
    }
    reset_peak_memory(device)?;
    let before = memory_stats(device)?.allocated;
    step()?;
    let peak_bytes = Some(memory_stats(device)?.peak_allocated - before);
    empty_cache()?;
    let ((mut graph, _kept), stream) = (Graph::capture(device, &step)?, Stream::current(device)?);
    let larger_than_l2 = Tensor::zeros([1 << 26], (Kind::Float, device));
    let seconds = repeat(0.2, || {
        drop(larger_than_l2.sum(None));
        let start = Event::record_timed(stream)?;
        graph.replay()?;
        Ok(Event::record_timed(stream)?.elapsed_since(&start)?.as_secs_f64())
    })?;
    Ok(Measured { seconds, peak_bytes, results })
}

pub fn gpu_or_cpu() -> Device {
    if Stream::current(Device::Cuda(0)).is_ok() { Device::Cuda(0) } else { Device::Cpu }
}

fn synchronize(device: Device) {
    if let Device::Cuda(index) = device {
        tch::Cuda::synchronize(index as i64);
    }
}

/// The steps of a round follow each other without waiting for the GPU, as in a program's loop.
#[allow(dead_code, reason = "only the benchmarks of whole networks use it")]
pub fn seconds_per_step(device: Device, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = |steps: u32| -> Result<f64> {
        synchronize(device);
        let start = Instant::now();
        (0..steps).try_for_each(|_| step())?;
        synchronize(device);
        Ok(start.elapsed().as_secs_f64())
    };
    let steps = (0.2 / round(1)?).ceil() as u32;
    Ok(repeat(1.0, || round(steps))? / f64::from(steps))
}

/// Seconds per call, without a graph. The calls take turns, so that a drifting clock rate hits all alike.
pub fn per_call(device: Device, calls: &[&dyn Fn() -> Tensor]) -> Vec<f64> {
    const CALLS: u32 = 2000;
    let mut times = vec![vec![]; calls.len()];
    for _ in 0..15 {
        for (call, times) in calls.iter().zip(&mut times) {
            let start = Instant::now();
            (0..CALLS).for_each(|_| drop(call()));
            synchronize(device);
            times.push(start.elapsed().as_secs_f64() / f64::from(CALLS));
        }
    }
    times.into_iter().map(median).collect()
}

/// Measured rates, per second: of a pass over memory, and of libtorch's large matrix products.
pub struct Ceilings {
    bytes: f64,
    f32_flops: f64,
    tf32_flops: f64,
    half_flops: f64,
}

impl Ceilings {
    pub fn measure(device: Device) -> Result<Self> {
        let (count, side) = if device.is_cuda() { (1 << 29, 8192) } else { (1 << 25, 1024) };
        let (x, y) =
            (Tensor::rand([count], (Kind::Float, device)), Tensor::zeros([count], (Kind::Float, device)));
        let bytes = 8.0 * count as f64 / measure(device, || Ok(x.neg_out(&y)))?.seconds;
        let flops = |kind| -> Result<f64> {
            let a = Tensor::randn([side, side], (kind, device));
            Ok(2.0 * (side as f64).powi(3) / measure(device, || Ok(a.matmul(&a.tr())))?.seconds)
        };
        let f32_flops = flops(Kind::Float)?;
        if !device.is_cuda() {
            return Ok(Self { bytes, f32_flops, tf32_flops: f32_flops, half_flops: f32_flops });
        }
        let _tf32 = Tf32::ON.enter()?;
        Ok(Self { bytes, f32_flops, tf32_flops: flops(Kind::Float)?, half_flops: flops(Kind::BFloat16)? })
    }

    pub fn floor(&self, bytes: f64, flops: f64, kind: Kind, allows_tf32: bool) -> f64 {
        let rate = match kind {
            Kind::Float if allows_tf32 => self.tf32_flops,
            Kind::Float => self.f32_flops,
            _ => self.half_flops,
        };
        (bytes / self.bytes).max(flops / rate)
    }
}

impl fmt::Display for Ceilings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [single, tf32, half] = [self.f32_flops, self.tf32_flops, self.half_flops].map(|rate| rate / 1e12);
        write!(
            f,
            "memory {:.0} GB/s; f32 {single:.2}, TF32 {tf32:.2} and bf16 {half:.2} TFLOP/s",
            self.bytes / 1e9
        )
    }
}
