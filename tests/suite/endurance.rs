//! Long runs, exhausted memory, and a second copy of the crate in the process.

use rstest::rstest;
use rstest_reuse::apply;
use tch::nn::{Module, ModuleT, OptimizerConfig, Path, Sgd, VarStore};
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::cuda::{empty_cache, memory_stats};
use tch_ops::{BatchNormOptions, Window, nn};

use crate::cases::table::tiny_rows;
use crate::cases::{self, Case};
use crate::support::{
    CUDA, assert_error, assert_within, expand, fixture, in_own_process, in_seeded_process, on_each_device,
    own_gpu, random, resident_bytes, share_gpu, values,
};
use crate::torchscript::stored_example;

/// A loss of `[2,1,8,8]` that passes every layer and every operator.
fn loss_through_everything(path: &Path) -> impl Fn(&Tensor) -> Tensor + use<> {
    let window = Window { padding: [1; 2], ..Default::default() };
    let layers = tch::nn::seq()
        .add(nn::msd_block(path / "msd", 1, nn::MsdConfig { depth: 3, ..Default::default() }))
        .add_fn(tch_ops::ncrelu)
        .add(nn::depthwise_conv2d(
            path / "depthwise",
            8,
            [3; 2],
            nn::DepthwiseConfig { window, ..Default::default() },
        ))
        .add(nn::shift_conv2d(path / "shift", 8, 2, 3, Default::default()))
        .add(nn::spatial_irnn(path / "irnn", 2, nn::SpatialIrnnConfig { alpha: 0.5 }))
        .add(nn::conv2d(path / "conv", 8, 2, [3; 2], nn::Conv2dConfig { window, ..Default::default() }));
    let norm = nn::batch_norm(path / "norm", 2, Default::default());
    let (filter, matrix) =
        (path.randn("filter", &[2, 2, 3, 3], 0.0, 0.2), path.randn("matrix", &[8, 4], 0.0, 0.2));
    let shifts = Tensor::from_slice(&[0, 1, -1, 0]).view([2, 2]).to(path.device());
    let (mean, var) = (path.zeros_no_train("mean", &[2]), path.ones_no_train("var", &[2]));
    move |x| {
        let y = tch_ops::msd_conv(&norm.forward_t(&layers.forward(x), true), &filter, None, 2, false);
        let y = tch_ops::col2im(&tch_ops::im2col(&y, [2; 2], Window::default()), None, Window::default());
        let y = tch_ops::batch_norm_eval(&y, None, None, &mean, &var, BatchNormOptions::default());
        let y =
            tch_ops::batch_norm_eval_relu6(&norm.forward_relu6_t(&y, true), None, None, &mean, &var, 1e-5, 1);
        let y = tch_ops::permute(&tch_ops::shift(&y, &shifts, None), &[0, 1, 3, 2]);
        let y =
            tch_ops::slice(&tch_ops::matmul(&tch_ops::reshape(&y, &[-1, 8]), &matrix), &[1, -1], &[30, 4]);
        let y = tch_ops::sub(&y, &tch_ops::amax(&y, &[1], true));
        let total = tch_ops::sum(&tch_ops::exp(&y), &[1], true);
        let y = tch_ops::add(
            &tch_ops::mul(&tch_ops::relu(&total), &y),
            &tch_ops::log(&tch_ops::pow(&total, &Tensor::from(2.0))),
        );
        tch_ops::map_reduce("a * a", &[tch_ops::map("tanh(a / 8)", &[y])], "mean", &[], false)
    }
}

#[expand(on_each_device)]
#[rstest]
fn memory_stays_flat_over_10_000_training_steps(device: Device) {
    if !in_seeded_process(&[("OMP_NUM_THREADS", "1")]) {
        return;
    }
    let (store, x) = (VarStore::new(device), random(&[2, 1, 8, 8], 0, Kind::Float, device));
    let loss = loss_through_everything(&store.root());
    let mut optimiser = Sgd::default().build(&store, 1e-3).unwrap();
    let first = values(&loss(&x))[0];
    let mut after = |steps| {
        (0..steps).for_each(|_| optimiser.backward_step(&loss(&x)));
        (resident_bytes(), memory_stats(device).ok().map(|stats| [stats.allocated, stats.reserved]))
    };
    let (warm, end) = (after(500), after(10_000));
    println!("{warm:?} became {end:?}");
    // One leaked tensor in each step would add 1.7 MB.
    assert!(end.0 - warm.0 < 1_000_000 && end.1 == warm.1, "{warm:?} grew to {end:?}");
    assert!(values(&loss(&x))[0] < first / 2.0);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn after_asking_for_too_much_memory_the_next_call_works() {
    let _gpu = own_gpu();
    let ones = |shape: &[i64]| Tensor::ones(shape, (Kind::Float, CUDA));
    let conv = |batch: i64| {
        tch_ops::f_msd_conv(
            &ones(&[1]).expand([batch, 1, 1024, 1024], false),
            &ones(&[1, 1, 3, 3]),
            None,
            1,
            true,
        )
    };
    assert_error(conv(1 << 20), &["tch_ops::msd_conv", "out of memory"]);
    assert_eq!(values(&conv(1).unwrap().sum(None)), [9.0 * 1024.0 * 1024.0]);
}

/// Takes every block that the allocator has or can get. The smallest come last.
fn fill_the_gpu() -> Vec<Tensor> {
    let blocks = |bytes: i64| std::iter::from_fn(move || Tensor::f_empty([bytes], (Kind::Uint8, CUDA)).ok());
    [1 << 24, 1 << 20, 1 << 14, 1 << 9].into_iter().flat_map(blocks).collect()
}

/// Memory comes back block by block, so each allocation of both passes fails in turn.
#[apply(tiny_rows)]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn running_out_of_memory_at_any_point_loses_nothing(#[case] case: Case) {
    let _gpu = share_gpu();
    // The allocator is limited, so that other tests keep their memory.
    if !in_own_process(&[("PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.001")]) {
        return;
    }
    let inputs = case.tensors(Kind::Float, CUDA, 0);
    let expected = case.run(&inputs);
    let incoming = cases::random_gradient(0, &expected.outputs[0]);
    empty_cache().unwrap();
    let before = memory_stats(CUDA).unwrap().allocated;
    let attempt = || -> tch_ops::Result<_> {
        let outputs = (case.call)(&inputs)?;
        let gradients = tch_ops::autograd::grad(
            &outputs[..1],
            &[&incoming],
            &inputs,
            tch_ops::autograd::Retain::Nothing,
        )?;
        Ok(cases::Results { outputs, gradients: gradients.into_iter().flatten().collect() })
    };
    let mut ballast = fill_the_gpu();
    let got = loop {
        match attempt() {
            Ok(results) => break results,
            error => assert_error(error, &["out of memory"]),
        }
        drop(ballast.pop().unwrap());
    };
    drop(ballast);
    got.assert_identical(&expected);
    drop(got);
    assert_eq!(memory_stats(CUDA).unwrap().allocated, before);
}

#[expand(on_each_device)]
#[rstest]
fn loading_the_shared_library_beside_the_linked_crate_changes_nothing(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    // Cargo builds it beside this program, and so does a pack.
    let library = std::env::current_exe().unwrap().with_file_name("libtch_ops.so");
    // SAFETY: it is this crate.
    unsafe { tch_ops::load_library(library) }.unwrap();
    let (model, (x, y)) =
        (CModule::load_on_device(fixture("msd_scripted.pt"), device).unwrap(), stored_example("msd"));
    assert_within("output", &model.forward(&x.to(device)), &y, 1e-5);
    let case = cases::msd_conv(&[2, 3, 5, 8], 2, 2, true, true);
    case.check("after loading", &case.tensors(Kind::Float, device, 0));
}
