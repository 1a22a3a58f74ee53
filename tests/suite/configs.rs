//! Every config that can run a row gives the reference's result.

use std::collections::HashSet;

use rstest::rstest;
use rstest_reuse::apply;
use tch::{Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::cuda::Tf32;
use tch_ops::inspect::{Explanation, Inspector};

use crate::cases::table::all_rows;
use crate::cases::{self, Case, Exact, Results, geometry, random_gradient, rows};
use crate::generic::{arranged, channels_last, reversed};
use crate::support::{CUDA, KINDS, as_f64, assert_within, leaf, own_gpu, share_gpu, tolerance};

/// Runs `work` as it is, and then once with each other config of each problem that it poses.
pub fn with_each_config<T>(
    base: &Inspector,
    work: impl Fn() -> tch_ops::Result<T>,
    mut visit: impl FnMut(&[String], T, Explanation),
) {
    let (mut pending, mut tried, mut problems) = (vec![vec![]], HashSet::new(), HashSet::new());
    while let Some(forced) = pending.pop() {
        let inspector = forced.iter().fold(base.clone(), Inspector::force);
        let (value, explanation) = inspector.run(&work).unwrap_or_else(|error| panic!("{forced:?}: {error}"));
        // A forced config may pose new problems, as a convolution poses a GEMM.
        for choice in explanation.choices().filter(|choice| !choice.is_forced()) {
            if problems.insert((choice.problem().to_owned(), choice.configs().collect::<String>())) {
                let others = choice.configs().skip(1).map(|name| [&forced[..], &[name.to_owned()]].concat());
                pending.extend(others.filter(|names| tried.insert(names.clone())));
            }
        }
        visit(&forced, value, explanation);
    }
}

/// With the second axis last in memory, which for a matrix means transposed.
fn transposed(tensor: &Tensor) -> Tensor {
    if tensor.dim() == 2 { reversed(tensor) } else { channels_last(tensor) }
}

/// The layouts that the kernels tell apart.
pub fn layouts(inputs: &[Tensor]) -> Vec<(&'static str, Vec<Tensor>)> {
    let all = arranged(inputs, transposed);
    let first = all[..1].iter().chain(&inputs[1..]).map(leaf).collect();
    let mut layouts = vec![
        ("contiguous", arranged(inputs, Tensor::shallow_clone)),
        ("first transposed", first),
        ("transposed", all),
    ];
    layouts.dedup_by_key(|(_, inputs)| inputs.iter().map(Tensor::stride).collect::<Vec<_>>());
    layouts
}

/// Both passes. The incoming gradient gets the output's layout, as in a network.
pub fn both_passes(case: &Case, inputs: &[Tensor], incoming: &Tensor) -> tch_ops::Result<Results> {
    let outputs = (case.call)(inputs)?;
    let mut laid_out = outputs[0].detach().empty_like();
    laid_out.copy_(incoming);
    let gradients = grad(&outputs[..1], &[laid_out], inputs, Retain::Nothing)?;
    Ok(Results { outputs, gradients: gradients.into_iter().flatten().collect() })
}

/// `round` shapes the values of the incoming gradient.
fn check_each_config(
    case: &Case,
    inputs: &[Tensor],
    round: fn(Tensor) -> Tensor,
    compare: impl Fn(&str, &Results, &Results),
) {
    let incoming = round(random_gradient(0, &(case.call)(inputs).unwrap()[0]));
    let mut known: Option<(Option<Tensor>, Results)> = None;
    for (layout, inputs) in layouts(inputs) {
        with_each_config(
            &Inspector::new(),
            || both_passes(case, &inputs, &incoming),
            |forced, got, explanation| {
                let stored = case.stored(&got);
                if known.as_ref().is_none_or(|known| known.0 != stored) {
                    let expected = case.expected(&inputs, stored.as_ref(), |_, _| incoming.shallow_clone());
                    known = Some((stored, expected.to(CUDA)));
                }
                compare(
                    &format!("{layout}, forcing {forced:?}\n{explanation}"),
                    &got,
                    &known.as_ref().unwrap().1,
                );
            },
        );
    }
}

fn assert_exact(what: &str, got: &Results, expected: &Results) {
    for ((name, got), (_, expected)) in got.named().zip(expected.named()) {
        let kind = got.kind();
        // Sums are kept in f32, which holds every whole number up to 2^24.
        let fits = expected.abs().lt(1 << 23).all().int64_value(&[]) == 1;
        let tolerance = if fits { 0.0 } else { tolerance(kind) };
        assert_within(&format!("{kind:?}, {name}, {what}"), got, &expected.to_kind(kind), tolerance);
    }
}

fn check_rounded(case: &Case, kind: Kind, values: fn(Tensor) -> Tensor) {
    let inputs: Vec<_> =
        case.tensors(kind, CUDA, 0).iter().map(|input| leaf(&values(input.detach()))).collect();
    check_each_config(case, &inputs, values, |what, got, expected| case.compare(what, got, expected));
}

/// A tolerance would hide one lost tap among hundreds, so whole numbers must come out exact.
fn check_whole(case: &Case, kind: Kind) {
    let Some(inputs) = case.whole_tensors(kind, CUDA) else { return };
    check_each_config(case, &inputs, |incoming| incoming.round().clamp(-1, 1), assert_exact);
}

#[apply(all_rows)]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn each_config_matches_the_reference(#[case] case: Case) {
    let shared = share_gpu();
    for kind in KINDS {
        check_rounded(&case, kind, |values| values);
        check_whole(&case, kind);
    }
    drop(shared);
    if matches!(case.operator, "matmul" | "conv2d" | "conv" | "conv_transpose" | "shift_conv2d") {
        let (_gpu, _tf32) = (own_gpu(), Tf32::ON.enter().unwrap());
        check_whole(&case, Kind::Float);
        // Values that bf16 holds are exact in TF32, so the results must have the accuracy of f32. But tensor cores
        // truncate as they add, which shows in a long K that is forced into one split.
        if case.inputs[0].shape.last() < Some(&10_000) && case.exact != Exact::Never {
            check_rounded(&case, Kind::Float, |values| values.to_kind(Kind::BFloat16).to_kind(Kind::Float));
        }
    }
}

/// Each block takes several rounds of tiles, in which an operand may stay in its stages. That is too large for the table.
#[rstest]
#[case::one_k_tile([70_000, 24, 136])]
#[case::three_k_tiles([40_000, 136, 328])]
#[case::few_rows([72, 72, 90_000])]
#[case::long([9_000, 520, 1_032])]
#[case::ragged([30_001, 136, 197])]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn each_config_is_exact_over_many_tiles(#[case] mnk: [i64; 3]) {
    let ([m, k, n], _gpu) = (mnk, own_gpu());
    let [a, b] = [[m, k], [n, k]].map(|shape| Tensor::randint_low(-1, 2, shape, (Kind::Double, CUDA)));
    let expected = a.matmul(&b.tr());
    for (kind, tf32) in [(Kind::Half, Tf32::OFF), (Kind::Float, Tf32::OFF), (Kind::Float, Tf32::ON)] {
        let (a, b, _tf32) = (a.to_kind(kind), b.to_kind(kind).tr(), tf32.enter().unwrap());
        with_each_config(
            &Inspector::new(),
            || tch_ops::f_matmul(&a, &b),
            |_, got, explanation| assert_within(&explanation.to_string(), &got, &expected, 0.0),
        );
    }
}

/// The same for convolutions: the teams and stages of `conv halo`, the strips of `depthwise rolling`, the tasks that a block
/// prefetches, and the GEMMs that load while the one before them still runs.
#[rstest]
#[case::halo(cases::conv2d_same(&[40, 72, 27, 43], 72, 3, 1, 1))]
#[case::halo_few_filters(cases::conv2d_same(&[50, 24, 33, 40], 16, 3, 1, 1))]
#[case::rolling(cases::depthwise_same(&[90, 200, 9, 30], [3, 3], [1, 1]))]
#[case::rolling_phases(cases::depthwise(&[70, 42, 17, 30], 1, [3, 3], cases::window([1, 1], [3, 2], [3, 2]), true))]
#[case::rolling_gated(cases::conv(&[90, 200, 9, 30], 200, geometry(&[[3, 1, 1, 1]; 2], 200), "bias relu6"))]
#[case::rolling_7(cases::depthwise(&[70, 74, 13, 30], 1, [7, 7], cases::window([1, 1], [1, 8], [1, 1]), true))]
#[case::line(cases::conv(&[40, 3, 4104], 3, geometry(&[[5, 1, 2, 1]], 3), "bias"))]
#[case::stride_7(cases::depthwise_same(&[60, 40, 29, 30], [7, 7], [2, 2]))]
#[case::phases(cases::conv2d_same(&[40, 72, 27, 43], 72, 3, 2, 1))]
#[case::odd_planes(cases::conv2d_same(&[70, 100, 19, 19], 140, 1, 1, 1))]
#[case::upsampling(cases::conv_transpose(&[30, 72, 27, 43], 32, geometry(&[[2, 2, 0, 1]; 2], 1), true))]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn each_config_of_a_convolution_is_exact_over_many_tiles(#[case] case: Case) {
    let _gpu = share_gpu();
    check_whole(&case, Kind::Half);
}

/// A thread takes them over several tiles, of which some lie outside the image.
#[rstest]
#[case::rolling([70, 74, 13, 15], 74, [3, 1, 2, 2], 74)]
#[case::rolling_5([70, 74, 13, 15], 74, [5, 1, 0, 1], 74)]
#[case::stencil([150, 132, 37, 41], 132, [3, 2, 1, 1], 132)]
#[case::direct([60, 3, 75, 77], 72, [3, 2, 1, 1], 1)]
#[case::direct_grouped([40, 80, 29, 31], 120, [3, 1, 1, 1], 5)]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn each_config_gives_the_statistics_of_many_tiles(
    #[case] shape: [i64; 4],
    #[case] filters: i64,
    #[case] axis: [i64; 4],
    #[case] groups: i64,
) {
    let (case, _gpu) =
        (cases::conv_batch_norm(&shape, filters, geometry(&[axis; 2], groups), "affine"), share_gpu());
    for kind in [Kind::Half, Kind::Float] {
        check_rounded(&case, kind, |values| values);
    }
}

#[test]
fn whole_numbers_are_exact_on_the_cpu() {
    for ((row, case), kind) in
        [Kind::Float, Kind::BFloat16].into_iter().flat_map(|kind| rows().map(move |row| (row, kind)))
    {
        let Some(inputs) = case.whole_tensors(kind, tch::Device::Cpu) else { continue };
        let incoming = random_gradient(0, &(case.call)(&inputs).unwrap()[0]).round().clamp(-1, 1);
        let got = both_passes(&case, &inputs, &incoming).unwrap();
        let expected = case.expected(&inputs, case.stored(&got).as_ref(), |_, _| as_f64(&incoming));
        assert_exact(row, &got, &expected);
    }
}
