//! Streams, events, graphs, memory and switches.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::cuda::{Event, Graph, KernelSource, Stream, Tf32, empty_cache, memory_stats, reset_peak_memory};
use tch_ops::{Autocast, Error, Result};

use crate::support::{
    CPU, CUDA, assert_error, expand, in_own_process, keep_gpu_busy, on_each_device, own_gpu, random,
    share_gpu, values,
};

fn filled(count: i64, value: f64) -> Tensor {
    Tensor::full([count], value, (Kind::Float, CUDA))
}

fn total(tensor: &Tensor) -> f64 {
    tensor.sum(Kind::Double).double_value(&[])
}

fn panic_while<G>(guard: impl FnOnce() -> G) {
    let result = catch_unwind(AssertUnwindSafe(|| {
        let _guard = guard();
        std::panic::resume_unwind(Box::new("on purpose"));
    }));
    assert_eq!(result.unwrap_err().downcast_ref(), Some(&"on purpose"));
}

#[test]
fn without_a_gpu_each_call_is_an_error() {
    if !in_own_process(&[("CUDA_VISIBLE_DEVICES", "")]) {
        return;
    }
    let results = [
        Stream::current(CUDA).map(drop),
        Stream::pooled(CUDA).map(drop),
        Graph::capture(CUDA, || Ok(())).map(drop),
        memory_stats(CUDA).map(drop),
        reset_peak_memory(CUDA),
        empty_cache(),
        Tf32::current().map(drop),
        Tf32::ON.enter().map(drop),
        Autocast::enable(CUDA, Kind::BFloat16).map(drop),
        KernelSource::new("k", "").compile(CUDA).map(drop),
    ];
    results.into_iter().for_each(|result| assert_error(result, &["CUDA"]));
    assert_error(Stream::current(CPU), &["`device`", "got Cpu"]);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_device_that_does_not_exist_is_an_error() {
    let _gpu = share_gpu();
    for index in [100, 256, usize::MAX] {
        assert_error(Stream::pooled(Device::Cuda(index)), &["there is no CUDA device"]);
    }
    assert_error(Stream::current(CUDA).unwrap().record_tensor(&Tensor::from(1.0)), &["a CUDA tensor"]);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn stream_guards_nest_and_survive_a_panic() {
    let _gpu = share_gpu();
    let current = || Stream::current(CUDA).unwrap();
    let (first, a, b) =
        (current(), Stream::pooled(CUDA).unwrap(), Stream::pooled_high_priority(CUDA).unwrap());
    assert!(first != a && a != b && a.device() == CUDA && !a.raw().unwrap().is_null());
    let outer = a.enter().unwrap();
    panic_while(|| {
        let inner = b.enter().unwrap();
        assert_eq!(current(), b);
        inner
    });
    assert_eq!(current(), a);
    drop(outer);
    assert_eq!(current(), first);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_stream_waits_for_another_and_events_time_it() -> Result<()> {
    let _gpu = own_gpu();
    let (main, side, mut x) = (Stream::current(CUDA)?, Stream::pooled(CUDA)?, filled(1000, 0.0));
    keep_gpu_busy();
    let start = Event::record_timed(main)?;
    keep_gpu_busy();
    let _ = x.fill_(2.0);
    let end = Event::record_timed(main)?;
    side.wait_stream(main)?;
    let guard = side.enter()?;
    assert_eq!(total(&x), 2000.0);
    drop(guard);
    assert!(end.is_done()? && main.is_done()?);
    assert!(!end.elapsed_since(&start)?.is_zero() && start.elapsed_since(&end)?.is_zero());
    assert_error(Event::record(main)?.elapsed_since(&start), &["timing"]);
    Ok(())
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_recorded_tensor_outlives_its_drop() {
    let _gpu = own_gpu();
    let (main, side, x) =
        (Stream::current(CUDA).unwrap(), Stream::pooled(CUDA).unwrap(), filled(1 << 20, 1.0));
    side.wait_stream(main).unwrap();
    let guard = side.enter().unwrap();
    keep_gpu_busy();
    let copy = x.copy();
    drop(guard);
    side.record_tensor(&x).unwrap();
    drop(x);
    let _successors: Vec<_> = (0..8).map(|_| filled(1 << 20, 5.0)).collect();
    main.wait_stream(side).unwrap();
    assert_eq!(total(&copy), f64::from(1 << 20));
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_graph_keeps_dropped_tensors_from_being_reused() {
    let _gpu = own_gpu();
    let (input, mut counter) = (filled(4096, 3.0), filled(4096, 0.0));
    let (mut graph, output) = Graph::capture(CUDA, || Ok(counter.f_add_(&input)? * 2.0)).unwrap();
    assert_eq!(total(&counter), 0.0, "a capture runs nothing");
    drop((input, counter));
    let successors: Vec<_> = (0..64).map(|_| filled(4096, 100.0)).collect();
    (0..2).for_each(|_| graph.replay().unwrap());
    assert_eq!(total(&output), 12.0 * 4096.0);
    assert!(successors.iter().all(|tensor| total(tensor) == 409_600.0));
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_graph_reuses_its_temporaries_and_frees_its_memory() {
    let _gpu = own_gpu();
    empty_cache().unwrap();
    let (before, size) = (memory_stats(CUDA).unwrap(), 1 << 24);
    let x = filled(size, 0.0);
    let (mut graph, y) = Graph::capture(CUDA, || Ok((0..20).fold(x.copy(), |y, _| y + 1.0))).unwrap();
    graph.replay().unwrap();
    assert_eq!(y.double_value(&[5]), 20.0);
    assert!(memory_stats(CUDA).unwrap().reserved - before.reserved < 5 * 4 * size as u64);
    drop((graph, x, y));
    empty_cache().unwrap();
    assert!(memory_stats(CUDA).unwrap().reserved < before.reserved + 4 * size as u64);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_graph_from_the_default_stream_shares_its_stream_with_nothing() -> Result<()> {
    let _gpu = own_gpu();
    let mut x = filled(8, 0.0);
    let mut capture = || Graph::capture(CUDA, || Stream::current(x.f_add_scalar_(1)?.device()));
    // More than libtorch's pool has.
    let mut graphs = (0..40).map(|_| capture()).collect::<Result<Vec<_>>>()?;
    let pooled = (0..32).map(|_| Stream::pooled(CUDA).unwrap());
    let streams: HashSet<_> = graphs.iter().map(|(_, stream)| *stream).chain(pooled).collect();
    assert_eq!(streams.len(), 40 + 32);

    let (graph, freed) = graphs.remove(0);
    drop(graph);
    assert_eq!(capture()?.1, freed);
    graphs.iter_mut().try_for_each(|(graph, _)| graph.replay())?;
    assert_eq!(total(&x), 39.0 * 8.0);
    Ok(())
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_failed_graph_capture_leaves_the_device_working() {
    let _gpu = own_gpu();
    let (x, stream) = (filled(8, 1.0), Stream::current(CUDA).unwrap());
    let still_works = || {
        assert_eq!(Stream::current(CUDA).unwrap(), stream);
        assert!(total(&x.rand_like()) > 0.0);
        empty_cache().unwrap();
        let (mut graph, y) = Graph::capture(CUDA, || Ok(&x + 1.0)).unwrap();
        graph.replay().unwrap();
        assert_eq!(total(&y), 16.0);
    };
    assert_error(
        Graph::capture(CUDA, || (&x + 1.0).f_view([5]).map_err(Error::from)),
        &["invalid for input"],
    );
    still_works();
    assert!(Graph::capture(CUDA, || Ok((&x + 1.0).f_double_value(&[0])?)).is_err());
    still_works();
    assert_error(
        Graph::capture(CUDA, || Ok(Stream::current(CUDA)?.synchronize().is_ok())),
        &["cannot be captured"],
    );
    still_works();
    assert_error(
        Graph::capture(CUDA, || Graph::capture(CUDA, || Ok(&x + 1.0)).map(drop)),
        &["another graph"],
    );
    still_works();
    panic_while(|| {
        Graph::capture(CUDA, || -> Result<()> {
            let _y = &x + 1.0;
            std::panic::resume_unwind(Box::new("on purpose"))
        })
    });
    still_works();
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn memory_stats_count_tensors_and_the_cache() {
    let _gpu = own_gpu();
    let (stats, bytes) = (|| memory_stats(CUDA).unwrap(), 1u64 << 28);
    empty_cache().unwrap();
    reset_peak_memory(CUDA).unwrap();
    let before = stats();
    let x = filled(bytes as i64 / 4, 0.0);
    assert_eq!(stats().allocated, before.allocated + bytes);
    drop(x);
    let cached = stats();
    assert_eq!((cached.allocated, cached.peak_allocated), (before.allocated, before.allocated + bytes));
    empty_cache().unwrap();
    assert!(stats().reserved <= before.reserved && cached.reserved >= bytes);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn the_tf32_switch_acts_and_its_guard_restores() {
    let _gpu = own_gpu();
    let (before, a) = (Tf32::current().unwrap(), random(&[512, 512], 0, Kind::Float, CUDA));
    let exact = a.to_kind(Kind::Double).matmul(&a.to_kind(Kind::Double));
    let error_with = |setting: Tf32| {
        let _guard = setting.enter().unwrap();
        assert_eq!(Tf32::current().unwrap(), setting);
        (a.matmul(&a) - &exact).abs().max().double_value(&[])
    };
    assert!(error_with(Tf32::OFF) < 1e-3 && error_with(Tf32::ON) > 3e-3);
    panic_while(|| Tf32 { matmul: !before.matmul, convolution: !before.convolution }.enter().unwrap());
    assert_eq!(Tf32::current().unwrap(), before);
}

#[expand(on_each_device)]
#[rstest]
fn autocast_guards_nest_and_survive_a_panic(device: Device) {
    let x = Tensor::ones([2, 2], (Kind::Float, device)).set_requires_grad(true);
    let kind = || x.matmul(&x).kind();
    let outer = Autocast::enable(device, Kind::BFloat16).unwrap();
    assert_eq!(kind(), Kind::BFloat16);
    for (guard, expected) in [(Some(Kind::Half), Kind::Half), (None, Kind::Float)] {
        panic_while(|| {
            let inner = guard
                .map_or_else(|| Autocast::disable(device), |kind| Autocast::enable(device, kind))
                .unwrap();
            assert_eq!(kind(), expected);
            inner
        });
        assert_eq!(kind(), Kind::BFloat16);
    }
    drop(outer);
    assert_eq!(kind(), Kind::Float);

    let _ = x.detach().fill_(2.0);
    let _again = Autocast::enable(device, Kind::BFloat16).unwrap();
    assert_eq!(values(&x.matmul(&x)), [8.0; 4], "the cast weight was kept after the guard");
    assert_error(Autocast::enable(device, Kind::Double), &["`kind`", "got Double"]);
}
