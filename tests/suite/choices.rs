//! The choice of kernels, on simulated cards. None of this needs a GPU but the last two tests.

use std::collections::BTreeSet;

use rstest::rstest;
use tch::nn::{ModuleT, VarStore};
use tch::{CModule, Kind, Tensor};
use tch_ops::cuda::Tf32;
use tch_ops::inspect::{Choice, Explanation, Gpu, Inspector, compiled_kernels};

use crate::cases::{self, Case, rows};
use crate::configs::{both_passes, layouts, with_each_config};
use crate::generic::{arranged, channels_last};
use crate::ops::depthwise_layer_norm;
use crate::support::{CPU, CUDA, KINDS, assert_error, fixture, in_own_process, leaf, share_gpu};

/// The case's inputs without memory, and its incoming gradient.
fn on_meta(case: &Case, kind: Kind) -> (Vec<Tensor>, Tensor) {
    // tch cannot name the Meta device, but TorchScript can.
    thread_local!(static TO_META: CModule = CModule::load(fixture("to_meta.pt")).unwrap());
    let empty = |shape: &[i64]| {
        let one = TO_META.with(|model| model.forward_ts(&[Tensor::zeros([0i64; 0], (kind, CPU))]).unwrap());
        one.expand(shape, false).contiguous()
    };
    (case.inputs.iter().map(|input| leaf(&empty(&input.shape))).collect(), empty(&[]))
}

/// Visits each config of each row, in each type and layout, and of the operator that has no rows.
fn simulate_all(gpu: Gpu, mut visit: impl FnMut(&[String], Explanation)) {
    for (kind, tf32) in KINDS.map(|kind| (kind, Tf32::OFF)).into_iter().chain([(Kind::Float, Tf32::ON)]) {
        let inspector = Inspector::new().simulate(gpu, tf32);
        for (name, case) in rows() {
            println!("{name}, {kind:?}, {tf32:?}");
            let (inputs, incoming) = on_meta(&case, kind);
            for (_, inputs) in layouts(&inputs) {
                with_each_config(
                    &inspector,
                    || both_passes(&case, &inputs, &incoming),
                    |forced, _, explanation| visit(forced, explanation),
                );
            }
        }
    }
    depthwise_layer_norm::simulate_all(gpu, visit);
}

#[test]
#[cfg_attr(not(cuda), ignore = "needs the kernels")]
fn the_rows_reach_every_kernel() {
    let mut unreached: BTreeSet<_> = compiled_kernels().into_iter().collect();
    assert!(unreached.contains("gemm::wgmma_kernel<float, 128, 256>"), "{unreached:#?}");
    let mut tick_off =
        |explanation: Explanation| explanation.kernels().for_each(|kernel| _ = unreached.remove(kernel));
    simulate_all(Gpu::H100, |_, explanation| tick_off(explanation));
    // Only the layer keeps running statistics. `layers::batch_norm` checks them in each type.
    for kind in KINDS {
        let mut store = VarStore::new(CPU);
        let layer = tch_ops::nn::batch_norm(store.root(), 3, Default::default());
        store.set_kind(kind);
        let train = || Ok(layer.forward_t(&Tensor::ones([2, 3], (kind, CPU)), true));
        tick_off(Inspector::new().simulate(Gpu::H100, Tf32::OFF).run(train).unwrap().1);
    }
    assert!(unreached.is_empty(), "no row reaches {unreached:#?}");
}

#[test]
fn the_manual_lists_each_kind_of_config_and_some_row_chooses_it() {
    let manual = std::fs::read_to_string("docs/kernels.md").unwrap();
    let listed: Vec<_> =
        manual.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0)).collect();
    let kind_of = |config: &str| {
        let kinds = listed.iter().filter(|kind| format!("{config} ").starts_with(&format!("{kind} ")));
        *kinds.max_by_key(|kind| kind.len()).unwrap_or_else(|| panic!("the manual lacks `{config}`"))
    };
    let mut unchosen: BTreeSet<_> = listed.iter().copied().collect();
    simulate_all(Gpu::H100, |forced, explanation| {
        for choice in explanation.choices() {
            let kind = kind_of(choice.config());
            if forced.is_empty() {
                unchosen.remove(kind);
            }
        }
    });
    // Most rows are too small for the kernels that their geometry is made for.
    for (_, mut case) in
        rows().filter(|(name, _)| name.starts_with("depthwise") && !name.ends_with("unbatched"))
    {
        case.inputs.iter_mut().filter(|input| input.batched).for_each(|input| input.shape[0] *= 256);
        for (kind, is_nhwc) in [(F32, false), (BF16, false), (BF16, true)] {
            let (inputs, incoming) = on_meta(&case, kind);
            let inputs = arranged(&inputs, if is_nhwc { channels_last } else { Tensor::shallow_clone });
            let simulation = Inspector::new().simulate(Gpu::H100, Tf32::OFF);
            let explanation = simulation.run(|| both_passes(&case, &inputs, &incoming)).unwrap().1;
            explanation.choices().for_each(|choice| _ = unchosen.remove(kind_of(choice.config())));
        }
    }
    let large = cases::matmul(&[2048, 2048], &[2048, 2048]);
    let simulation = Inspector::new().simulate(Gpu::H100, Tf32::ON);
    let explanation = simulation.run(|| (large.call)(&on_meta(&large, F32).0)).unwrap().1;
    explanation.choices().for_each(|choice| _ = unchosen.remove(kind_of(choice.config())));
    assert!(unchosen.is_empty(), "no row chooses {unchosen:?}");
}

/// A simulated launch fails if it asks for more shared memory than the card has.
#[rstest]
fn other_cards_get_only_what_they_can_run(#[values(Gpu::A100, Gpu::Rtx4090)] gpu: Gpu) {
    simulate_all(gpu, |_, explanation| {
        assert!(
            explanation
                .choices()
                .flat_map(Choice::configs)
                .all(|name| !name.contains("wgmma") && !name.contains("halo")),
            "{explanation}"
        );
    });
}

fn forward_choices(case: &Case, kind: Kind, is_nhwc: bool, gpu: Gpu, tf32: Tf32) -> Explanation {
    let inputs =
        arranged(&on_meta(case, kind).0, if is_nhwc { channels_last } else { Tensor::shallow_clone });
    Inspector::new().simulate(gpu, tf32).run(|| (case.call)(&inputs)).unwrap().1
}

const BF16: Kind = Kind::BFloat16;
const F32: Kind = Kind::Float;

/// Layers of real networks, with TF32 as libtorch starts.
#[rstest]
#[case(cases::matmul(&[8192, 8192], &[8192, 8192]), BF16, false, Gpu::H100, &["gemm wgmma 128x256 splits=1"])]
#[case(cases::matmul(&[8192, 8192], &[8192, 8192]), BF16, false, Gpu::A100, &["gemm gather mma splits=1"])]
#[case(cases::matmul(&[8192, 8192], &[8192, 8192]), F32, false, Gpu::H100, &["gemm wgmma tf32x3 splits=1"])]
#[case(cases::matmul(&[8192, 64], &[64, 8192]), F32, false, Gpu::H100, &["gemm gather ffma splits=1"])]
#[case(cases::matmul(&[96, 197, 197], &[96, 197, 64]), BF16, false, Gpu::H100, &["gemm padded", "gemm wgmma"])]
#[case(cases::matmul(&[8, 1024], &[1024, 1024]), BF16, false, Gpu::H100, &["gemm skinny"])]
#[case(cases::matmul(&[10_000_000], &[10_000_000]), F32, false, Gpu::H100, &["gemm vector k-major vector=4"])]
#[case(cases::matmul(&[4096], &[4096, 4096]), BF16, false, Gpu::H100, &["gemm vector n-major vector=8"])]
#[case(cases::matmul(&[50_000, 9, 9], &[50_000, 9, 9]), BF16, false, Gpu::H100, &["gemm tiny"])]
#[case(cases::matmul(&[384, 256], &[256, 256]), F32, false, Gpu::H100, &["gemm small slices=8 splits=1"])]
#[case(cases::matmul(&[512, 512], &[512, 512]), Kind::Double, false, Gpu::H100, &["gemm naive"])]
#[case(cases::conv2d_same(&[64, 3, 224, 224], 64, 7, 2, 1), F32, false, Gpu::H100, &["conv direct"])]
#[case(cases::conv2d_same(&[64, 128, 28, 28], 128, 3, 1, 32), BF16, true, Gpu::H100, &["conv direct"])]
#[case(cases::conv2d_same(&[64, 128, 28, 28], 128, 3, 1, 1), BF16, true, Gpu::H100, &["conv implicit-gemm nhwc", "gemm wgmma"])]
#[case(cases::conv2d_same(&[64, 128, 28, 28], 128, 3, 1, 1), BF16, false, Gpu::A100, &["conv implicit-gemm nchw", "copy", "elementwise", "gemm gather mma"])]
#[case(cases::conv2d_same(&[64, 256, 19, 19], 128, 1, 1, 1), BF16, false, Gpu::H100, &["conv implicit-gemm nchw", "gemm padded", "gemm wgmma"])]
#[case(cases::conv2d_same(&[64, 256, 56, 56], 64, 1, 1, 1), F32, false, Gpu::H100, &["conv implicit-gemm nchw", "gemm wgmma"])]
#[case(cases::depthwise_same(&[64, 96, 56, 56], [3, 3], [1, 1]), BF16, true, Gpu::H100, &["depthwise rolling"])]
#[case(cases::depthwise_same(&[64, 96, 112, 112], [3, 3], [2, 2]), BF16, true, Gpu::H100, &["depthwise stencil 4x4 vector=4"])]
#[case(cases::conv2d_same(&[64, 64, 56, 56], 64, 3, 1, 1), BF16, true, Gpu::H100, &["conv halo filters=64"])]
#[case(cases::depthwise_same(&[1, 100, 56, 56], [3, 3], [1, 1]), BF16, true, Gpu::H100, &["depthwise stencil 2x4 vector=2"])]
#[case(cases::depthwise_same(&[64, 96, 28, 28], [11, 1], [1, 1]), BF16, true, Gpu::H100, &["depthwise stencil 1x14"])]
#[case(cases::conv(&[2, 64, 32, 32, 32], 64, cases::geometry(&[[3, 1, 1, 1]; 3], 64), ""), BF16, false, Gpu::H100, &["depthwise volume"])]
#[case(cases::depthwise_same(&[64, 96, 32, 32], [31, 31], [1, 1]), BF16, false, Gpu::H100, &["depthwise toeplitz 32x32"])]
#[case(cases::depthwise_same(&[64, 96, 32, 32], [31, 31], [1, 1]), F32, false, Gpu::H100, &["depthwise polyphase 1x32x32 planes=4"])]
#[case(cases::depthwise_same(&[64, 96, 56, 56], [9, 9], [1, 1]), BF16, true, Gpu::H100, &["depthwise toeplitz-nhwc 16x56"])]
#[case(cases::depthwise_same(&[1, 480, 7, 7], [5, 5], [1, 1]), F32, false, Gpu::H100, &["depthwise small"])]
#[case(cases::depthwise_same(&[64, 100, 32, 32], [31, 31], [1, 1]), BF16, true, Gpu::H100, &["depthwise through-nchw", "copy", "depthwise toeplitz", "copy"])]
#[case(cases::depthwise_same(&[64, 96, 32, 32], [9, 9], [1, 1]), F32, true, Gpu::H100, &["depthwise polyphase"])]
#[case(cases::depthwise_same(&[64, 96, 56, 56], [2, 2], [2, 2]), BF16, true, Gpu::H100, &["depthwise gather vector=8"])]
#[case(cases::depthwise_same(&[64, 96, 56, 56], [3, 3], [1, 1]), Kind::Double, true, Gpu::H100, &["depthwise general"])]
#[case(cases::batch_norm(&[8, 512, 7, 7], 1, "affine"), BF16, true, Gpu::H100, &["batch-norm whole-columns vector=4"])]
#[case(cases::batch_norm(&[64, 512, 7, 7], 1, "affine"), BF16, true, Gpu::H100, &["batch-norm whole-columns vector=8 width=4 cluster=8"])]
#[case(cases::batch_norm(&[64, 512, 7, 7], 1, "affine"), BF16, true, Gpu::A100, &["batch-norm cooperative-columns"])]
#[case(cases::msd_block(&[1, 10, 256, 256], &[1; 5], &[32]), F32, false, Gpu::H100, &["msd rows", "msd block grouped", "msd group", "msd layer", "msd layer", "msd layer", "msd layer", "msd layer"])]
#[case(cases::batch_norm(&[64, 256, 56, 56], 1, "affine"), F32, false, Gpu::H100, &["batch-norm resident vector=4"])]
#[case(cases::batch_norm(&[64, 256, 56, 56], 1, "affine"), BF16, true, Gpu::H100, &["batch-norm cooperative-columns vector=8"])]
#[case(cases::batch_norm(&[64, 256, 56, 56], 1, "affine"), BF16, true, Gpu::A100, &["batch-norm columns vector=8"])]
#[case(cases::shift_conv2d(&[16, 64, 32, 32], 16, 1, [2, 2], None), BF16, true, Gpu::H100, &["shift-conv narrow"])]
#[case(cases::shift_conv2d(&[32, 344, 19, 19], 168, 1, [2, 2], None), BF16, false, Gpu::H100, &["shift-conv narrow"])]
#[case(cases::shift_conv2d(&[128, 252, 19, 19], 20, 1, [1, 1], None), BF16, false, Gpu::H100, &["shift-conv narrow"])]
#[case(cases::shift_conv2d(&[32, 16, 14, 14], 52, 1, [1, 1], None), BF16, false, Gpu::H100, &["shift-conv narrow"])]
#[case(cases::shift_conv2d(&[32, 196, 38, 38], 244, 1, [1, 1], None), BF16, false, Gpu::H100, &["shift-conv moved", "shift", "conv implicit-gemm nchw", "gemm padded", "gemm wgmma"])]
#[case(cases::shift_conv2d(&[128, 340, 38, 38], 96, 1, [1, 1], None), BF16, false, Gpu::H100, &["shift-conv gather", "conv implicit-gemm", "gemm gather"])]
#[case(cases::shift_conv2d(&[64, 200, 14, 14], 320, 1, [1, 1], None), BF16, false, Gpu::H100, &["shift-conv moved", "shift", "conv implicit-gemm nhwc", "copy", "gemm wgmma", "copy"])]
#[case(cases::shift_conv2d(&[64, 256, 56, 56], 256, 1, [1, 1], None), BF16, true, Gpu::H100, &["shift-conv wgmma"])]
fn usual_layers_get_their_kernels(
    #[case] case: Case,
    #[case] kind: Kind,
    #[case] is_nhwc: bool,
    #[case] gpu: Gpu,
    #[case] expected: &[&str],
) {
    let explanation = forward_choices(&case, kind, is_nhwc, gpu, Tf32 { matmul: false, convolution: true });
    assert_eq!(explanation.choices().count(), expected.len(), "{explanation}");
    assert!(
        explanation.choices().zip(expected).all(|(choice, name)| choice.config().starts_with(name)),
        "{explanation}"
    );
}

/// `conv windows` copies the signal 32 times.
#[rstest]
#[case::filter_bank(80, true)]
#[case::one_filter(1, false)]
fn a_long_filter_copies_its_signal_only_beside_a_large_result(#[case] filters: i64, #[case] copies: bool) {
    let case = cases::conv2d(&[16, 1, 1, 1 << 20], filters, [1, 257], Default::default(), 1, "");
    let explanation = forward_choices(&case, F32, false, Gpu::H100, Tf32::OFF);
    assert_eq!(
        explanation.choices().any(|choice| choice.config() == "conv windows"),
        copies,
        "{explanation}"
    );
}

#[rstest]
#[case::first_layer([64, 3, 224, 224], 32, 1, 4)]
#[case::grouped([64, 192, 56, 56], 192, 8, 4)]
#[case::depthwise([64, 96, 112, 112], 96, 96, 3)]
#[cfg_attr(not(cuda), ignore = "needs the kernels")]
fn a_strided_layer_gives_batch_norm_its_sums(
    #[case] shape: [i64; 4],
    #[case] filters: i64,
    #[case] groups: i64,
    #[case] launches: usize,
) {
    let case = cases::conv_batch_norm(&shape, filters, cases::geometry(&[[3, 2, 1, 1]; 2], groups), "affine");
    let explanation = forward_choices(&case, BF16, true, Gpu::H100, Tf32::OFF);
    let is_norm_without_sums = |choice: &Choice| choice.problem().ends_with(", map");
    assert!(explanation.choices().last().is_some_and(is_norm_without_sums), "{explanation}");
    assert_eq!(explanation.kernels().count(), launches, "{explanation}");
}

/// The stencils know no depth, and take a batch of lines for the rows of one image.
#[rstest]
#[case::row(&[2, 4, 1, 64], 1)]
#[case::slice(&[2, 4, 1, 64, 64], 2)]
fn an_axis_of_one_pixel_is_dropped_only_without_padding(
    #[case] shape: &[i64],
    #[case] others: usize,
    #[values(0, 1)] padding: i64,
) {
    let axes = [vec![[1, 3, padding, 1]], vec![[3, 1, 1, 1]; others]].concat();
    let case = cases::conv(shape, 4, cases::geometry(&axes, 4), "");
    let explanation = forward_choices(&case, F32, false, Gpu::H100, Tf32::OFF);
    let has_stencil = explanation.choices().flat_map(Choice::configs).any(|name| name.contains("stencil"));
    assert_eq!(has_stencil, padding == 0, "{explanation}");
}

#[test]
fn the_report_names_the_problem_the_config_and_what_a_faster_one_lacks() {
    let case = cases::depthwise(&[8, 16, 20, 20], 1, [3, 3], cases::window([1, 1], [2, 2], [2, 2]), false);
    let text = forward_choices(&case, F32, false, Gpu::H100, Tf32::OFF).to_string();
    for part in [
        "depthwise forward: f32, nchw [8, 16, 20, 20]",
        "dilation 2x2",
        "chose `depthwise",
        "needs 1D or 2D, with no dilation",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn a_simulation_leaves_the_cpus_results_and_ends_with_its_work() {
    let case = cases::conv2d_same(&[2, 40, 6, 6], 40, 3, 1, 1);
    let inputs = case.tensors(BF16, CPU, 0);
    let simulation = Inspector::new().simulate(Gpu::H100, Tf32::OFF);
    let (results, explanation) = simulation.run(|| Ok(case.run(&inputs))).unwrap();
    results.assert_identical(&case.run(&inputs));
    assert!(explanation.choices().any(|choice| choice.problem().starts_with("conv wgrad")), "{explanation}");

    assert!(
        std::panic::catch_unwind(|| simulation.run::<()>(|| std::panic::resume_unwind(Box::new(()))))
            .is_err()
    );
    let explanation = tch_ops::explain(|| (case.call)(&inputs)).unwrap().1;
    assert_eq!(explanation.to_string(), "no CUDA kernel of tch-ops ran\n");
}

#[test]
fn a_config_is_forced_by_its_first_words_and_an_unknown_one_is_an_error() {
    let case = cases::matmul(&[512, 512], &[512, 512]);
    let (inputs, simulation) = (on_meta(&case, BF16).0, Inspector::new().simulate(Gpu::H100, Tf32::OFF));
    let forcing =
        |name: &str| simulation.clone().force(name).run(|| tch_ops::explain(|| (case.call)(&inputs)));
    let ((_, inner), outer) = forcing("gemm wgmma 256x64").unwrap();
    let choice = outer.choices().next().unwrap();
    assert!(choice.is_forced() && choice.config().starts_with("gemm wgmma 256x64 "), "{outer}");
    assert_eq!(inner.to_string(), outer.to_string());
    assert_error(forcing("gemm wgmma 256x6"), &["`config`", "gemm gather mma", "got \"gemm wgmma 256x6\""]);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_real_call_is_explained_with_its_backward_pass() {
    let _gpu = share_gpu();
    let case = cases::depthwise_same(&[16, 32, 56, 56], [3, 3], [1, 1]);
    let inputs = case.tensors(F32, CUDA, 0);
    let explanation = tch_ops::explain(|| Ok(case.run(&inputs))).unwrap().1;
    let kernels: Vec<_> = explanation.kernels().map(|name| name.split('<').next().unwrap()).collect();
    let stencil = "depthwise::stencil_nchw_kernel";
    assert_eq!(kernels, [stencil, stencil, "depthwise::stencil_nchw_wgrad_kernel", "partial_sums_kernel"]);
    assert_error(
        Inspector::new().simulate(Gpu::H100, Tf32::OFF).run(|| (case.call)(&inputs)),
        &["simulated"],
    );
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn the_portable_setting_rules_out_wgmma() {
    let _gpu = share_gpu();
    if in_own_process(&[("TCH_OPS_PORTABLE", "1")]) {
        let case = cases::matmul(&[1024, 512], &[512, 1024]);
        let explanation =
            tch_ops::explain(|| Ok(case.check("portable", &case.tensors(BF16, CUDA, 0)))).unwrap().1;
        assert!(
            explanation.choices().all(|choice| choice.config().starts_with("gemm gather mma")),
            "{explanation}"
        );
    }
}
