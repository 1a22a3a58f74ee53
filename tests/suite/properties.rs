//! Seeded random shapes, types and layouts against the reference.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::Window;
use tch_ops::cuda::Tf32;
use tch_ops::inspect::Inspector;

use crate::cases::{self, Case, Results};
use crate::configs::with_each_config;
use crate::generic::{LAYOUTS, arranged};
use crate::reference;
use crate::support::{CPU, CUDA, KINDS, as_f64, expand, on_each_device, own_gpu, random};

fn setting(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

pub fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(setting("TCH_OPS_SEED", 1).into());
    TestRunner::new(Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 30,
        ..Config::default()
    })
}

/// An error counts as a share of a result's largest value. A result of few values can be all cancellation, so
/// this takes the one of three draws whose reference results are the largest.
fn well_scaled_draw(results: impl Fn(u64) -> Results) -> (u64, Results) {
    let size = |results: &Results| -> f64 {
        results.named().map(|(_, result)| result.abs().max().double_value(&[]).max(1e-30).ln()).sum()
    };
    let first = results(0);
    if first.named().all(|(_, result)| result.numel() > 64) {
        return (0, first);
    }
    (0..).zip([first, results(1), results(2)]).max_by(|a, b| size(&a.1).total_cmp(&size(&b.1))).unwrap()
}

/// Whether rounding took a value across the corner of a ReLU, where both slopes are right.
fn meets_a_corner(got: &Tensor, expected: &Tensor) -> bool {
    let (got, expected) = (as_f64(got), expected.detach());
    let crossed = got.eq(0).logical_xor(&expected.eq(0)).logical_and(&(&got - &expected).abs().lt(1e-6));
    crossed.any().int64_value(&[]) != 0
}

/// `TCH_OPS_CASES` sets how many cases each property tries. The inputs and the incoming gradient each get a layout.
/// For TF32 their values are those of bf16, which it holds exactly.
fn check_in<S: Strategy>(device: Device, is_tf32: bool, shapes: S, case: impl Fn(S::Value) -> Case) {
    let property = |(shape, kind, layouts): (S::Value, Kind, [usize; 2])| {
        let (case, [(name, layout), (_, gradient_layout)]) =
            (case(shape), layouts.map(|index| LAYOUTS[index]));
        let round = |tensor: &Tensor| {
            tensor.detach().to_kind(if is_tf32 { Kind::BFloat16 } else { kind }).to_kind(kind)
        };
        let inputs = |device, draw| {
            arranged(&case.tensors(kind, device, draw).iter().map(round).collect::<Vec<_>>(), layout)
        };
        let incoming = |draw: u64, output: &Tensor| {
            gradient_layout(&round(&random(&output.size(), 1000 + draw, kind, output.device())))
        };
        let (mut draw, expected) = well_scaled_draw(|draw| {
            case.expected(&inputs(CPU, draw), None, |_, output| incoming(draw, output))
        });
        if meets_a_corner(&(case.call)(&inputs(device, draw)).unwrap()[0], &expected.outputs[0]) {
            draw += 3;
        }
        let inputs = inputs(device, draw);
        let check = || Ok(case.check_with(name, &inputs, |_, output| incoming(draw, output)));
        // One kernel is the best for nearly all depthwise layers of these sizes.
        let (_, explanation) = tch_ops::explain(check).unwrap();
        if explanation.choices().any(|choice| choice.config() == "depthwise small") {
            with_each_config(&Inspector::new(), check, |_, _, _| ());
        }
        Ok(())
    };
    let kinds = select(if is_tf32 { &KINDS[..1] } else { &KINDS });
    runner(setting("TCH_OPS_CASES", 48))
        .run(&(shapes, kinds, [0..LAYOUTS.len(), 0..LAYOUTS.len()]), property)
        .unwrap();
}

fn check<S: Strategy>(device: Device, shapes: S, case: impl Fn(S::Value) -> Case) {
    check_in(device, false, shapes, case);
}

/// For the operators that may use TF32, beside their tests on each device.
#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn in_tf32(#[values(check_conv2d, check_shifts, check_matmul)] check: fn(Device, bool)) {
    let (_gpu, _tf32) = (own_gpu(), Tf32::ON.enter().unwrap());
    check(CUDA, true);
}

/// Sides that are multiples of the vector widths, and sides that are not.
fn side(most: i64) -> impl Strategy<Value = i64> {
    prop_oneof![1..=most, (1..=most / 8).prop_map(|n| n * 8)]
}

fn image_or_volume() -> impl Strategy<Value = Vec<i64>> {
    prop_oneof![3 => vec(side(72), 2), 1 => vec(side(16), 3)]
}

#[expand(on_each_device)]
#[rstest]
fn msd_conv(device: Device) {
    let shapes = (1..3i64, 1..20i64, image_or_volume(), 1..10i64, 0..20i64, any::<[bool; 2]>());
    check(device, shapes, |(batch, channels, sides, outputs, dilation, [bias, relu])| {
        let dilation = 1 + dilation % sides.iter().min().unwrap();
        cases::msd_conv(&[&[batch, channels], &sides[..]].concat(), outputs, dilation, bias, relu)
    });
}

#[expand(on_each_device)]
#[rstest]
fn msd_block(device: Device) {
    let shapes = (1..3i64, 1..12i64, image_or_volume(), vec((1..3i64, 0..17i64), 1..14));
    check(device, shapes, |(batch, channels, sides, layers)| {
        let smallest = sides.iter().min().unwrap();
        let (widths, dilations): (Vec<_>, Vec<_>) =
            layers.into_iter().map(|(width, d)| (width, 1 + d % smallest)).unzip();
        cases::msd_block(&[&[batch, channels], &sides[..]].concat(), &widths, &dilations)
    });
}

/// A kernel, a window, and an image that holds it.
fn windows(most_kernel: i64, most_side: i64) -> impl Strategy<Value = ([i64; 2], Window, [i64; 2])> {
    let small = || prop_oneof![2 => Just(1i64), 1 => Just(2), 1 => 1..5i64];
    let axis = move || (1..=most_kernel, small(), 0..5i64, small(), side(most_side));
    [axis(), axis()].prop_map(|axes| {
        let window =
            Window { stride: axes.map(|a| a.1), padding: axes.map(|a| a.2), dilation: axes.map(|a| a.3) };
        let sides = axes
            .map(|(kernel, _, padding, dilation, side)| side.max(dilation * (kernel - 1) + 1 - 2 * padding));
        (axes.map(|a| a.0), window, sides)
    })
}

#[expand(on_each_device)]
#[rstest]
fn ncrelu(device: Device) {
    check(device, vec(side(16), 2..5), |shape| cases::ncrelu(&shape));
}

#[expand(on_each_device)]
#[rstest]
fn im2col_and_col2im(device: Device) {
    check(
        device,
        (vec(1..5i64, 1..3), windows(6, 40), any::<bool>()),
        |(planes, (kernel, window, sides), adjoint)| {
            let shape = [&planes[..], &sides].concat();
            let columns =
                reference::im2col(&Tensor::zeros(&shape[..], (Kind::Float, CPU)), kernel, window).size();
            if adjoint {
                cases::col2im(&columns, Some(sides), window)
            } else {
                cases::im2col(&shape, kernel, window)
            }
        },
    );
}

#[expand(on_each_device)]
#[rstest]
fn irnn(device: Device) {
    check(device, [(1..4i64).boxed(), (1..4i64).boxed(), side(100).boxed(), side(150).boxed()], |shape| {
        cases::irnn(&shape)
    });
}

#[expand(on_each_device)]
#[rstest]
fn batch_norm(device: Device) {
    let features = proptest::sample::subsequence(vec!["eval", "affine", "residual", "relu", "six"], 0..=4);
    check(
        device,
        (side(40), side(24), vec(side(16), 0..3), 0..4i64, features),
        |(batch, channels, sides, axis, features)| {
            // With very few values a channel's gradient is all cancellation, and has no scale to compare by.
            let shape = [&[batch + 7, channels + 7], &sides[..]].concat();
            cases::batch_norm(&shape, axis % shape.len() as i64, &features.join(" "))
        },
    );
}

#[expand(on_each_device)]
#[rstest]
fn depthwise_of_any_rank(device: Device) {
    // The kernel's side, the stride, the dilation, two numbers for the paddings, and the image's side.
    let axis = |kernel: i64, size| {
        (1..=kernel, select(&[1, 1, 2, 3][..]), select(&[1, 1, 2, 6][..]), [0..40i64, 0..6i64], side(size))
    };
    let axes = prop_oneof![vec(axis(51, 200), 1), vec(axis(13, 24), 2), vec(axis(5, 8), 3)];
    let shapes = (1..4i64, select(&[2, 3, 8, 12][..]), select(&[1, 1, 2, 3][..]), axes, any::<[bool; 2]>());
    check(device, shapes, |(batch, channels, multiplier, axes, [is_transposed, bias])| {
        let (mut shape, mut slides) = (vec![batch, channels], vec![]);
        for (kernel, stride, dilation, [padding, extra], side) in axes {
            let reach = dilation * (kernel - 1) + 1;
            let padding = padding.min((reach - 1) / 2 + if is_transposed { 0 } else { extra % 3 });
            shape.push(if is_transposed { side } else { side.max(reach - 2 * padding) });
            slides.push([
                kernel,
                stride,
                padding,
                dilation,
                if is_transposed { extra % stride.max(dilation) } else { 0 },
            ]);
        }
        let (filters, geometry) = (channels * multiplier, cases::geometry(&slides, channels));
        match is_transposed {
            true => cases::conv_transpose(&shape, filters, geometry, bias),
            false => cases::conv(&shape, filters, geometry, if bias { "bias" } else { "" }),
        }
    });
}

/// What the tensor cores take in channels-last.
#[expand(on_each_device)]
#[rstest]
fn depthwise_in_eights(device: Device) {
    let axis = |kernel: i64, size| (1..=kernel, select(&[1, 1, 2, 3][..]), 0..12i64, side(size));
    check(
        device,
        (1..3i64, 1..6i64, axis(13, 40), axis(27, 72), any::<bool>()),
        |(batch, octets, y, x, bias)| {
            let (kernel, dilation, padding) = ([y.0, x.0], [y.1, x.1], [y.2, x.2]);
            let sides = [y, x]
                .map(|(kernel, dilation, padding, side)| side.max(dilation * (kernel - 1) + 1 - 2 * padding));
            let window = cases::window([1, 1], padding, dilation);
            cases::depthwise(&[batch, 8 * octets, sides[0], sides[1]], 1, kernel, window, bias)
        },
    );
}

#[expand(on_each_device)]
#[rstest]
fn depthwise(device: Device) {
    let tuned = select(vec![
        ([3, 3], [1, 1]),
        ([3, 3], [2, 2]),
        ([5, 5], [1, 1]),
        ([5, 5], [2, 2]),
        ([7, 7], [1, 1]),
        ([7, 3], [2, 1]),
    ]);
    let large = ([1..12i64, 1..36i64], Just([1, 1]));
    let plain =
        (prop_oneof![3 => tuned, 1 => large], [0..9i64, 0..9i64], any::<bool>(), [side(40), side(72)])
            .prop_map(|((kernel, stride), padding, usual, sides)| {
                let window =
                    if usual { cases::same(kernel, stride) } else { cases::window(stride, padding, [1, 1]) };
                ((kernel, window, [0, 1].map(|i| sides[i].max(kernel[i] - 2 * window.padding[i]))), 1)
            });
    let geometry = prop_oneof![3 => plain, 1 => (windows(5, 24), 1..4i64)];
    check(
        device,
        (1..7i64, 1..9i64, geometry, any::<bool>()),
        |(batch, channels, ((kernel, window, sides), multiplier), bias)| {
            cases::depthwise(&[batch, channels, sides[0], sides[1]], multiplier, kernel, window, bias)
        },
    );
}

#[expand(on_each_device)]
#[rstest]
fn conv2d(device: Device) {
    check_conv2d(device, false);
}

fn check_conv2d(device: Device, is_tf32: bool) {
    let each = || prop_oneof![3 => 1..10i64, 2 => (1..10i64).prop_map(|n| n * 8)];
    let shapes = (
        1..4i64,
        select(&[1i64, 1, 1, 2, 5][..]),
        each(),
        each(),
        windows(4, 20),
        select(&["", "bias", "bias relu"][..]),
    );
    check_in(
        device,
        is_tf32,
        shapes,
        |(batch, groups, channels, filters, (kernel, window, sides), features)| {
            cases::conv2d(
                &[batch, groups * channels, sides[0], sides[1]],
                groups * filters,
                kernel,
                window,
                groups,
                features,
            )
        },
    );
}

const ACTIVATIONS: &[&str] = &["none", "relu", "relu6", "silu", "gelu", "hardswish"];

/// A shape, a count of filters and a geometry, of any rank. The input holds a window, and outlasts the padding.
fn convolutions() -> impl Strategy<Value = (Vec<i64>, i64, reference::Geometry)> {
    let axis = (1..4i64, 1..4i64, 0..3i64, 1..4i64, 0..3i64, 1..7i64);
    let each = || select(&[1i64, 1, 2, 3, 8][..]);
    (1..3i64, 1..4i64, each(), each(), vec(axis, 1..4)).prop_map(
        |(batch, groups, channels, filters, axes)| {
            let (mut shape, mut settings) = (vec![batch, groups * channels], vec![]);
            for (kernel, stride, padding, dilation, extra, side) in axes {
                shape.push(side.max(dilation * (kernel - 1) + 1).max(2 * padding + 1));
                settings.push([kernel, stride, padding, dilation, extra % stride.max(dilation)]);
            }
            (shape, groups * filters, cases::geometry(&settings, groups))
        },
    )
}

#[expand(on_each_device)]
#[rstest]
fn conv(device: Device) {
    let features = (select(&["", "bias", "residual", "bias residual"][..]), select(ACTIVATIONS));
    check(device, (convolutions(), features), |((shape, filters, geometry), (terms, activation))| {
        cases::conv(&shape, filters, geometry, &format!("{terms} {activation}"))
    });
}

#[expand(on_each_device)]
#[rstest]
fn conv_transpose(device: Device) {
    check(device, (convolutions(), any::<bool>()), |((shape, filters, geometry), bias)| {
        cases::conv_transpose(&shape, filters, geometry, bias)
    });
}

#[expand(on_each_device)]
#[rstest]
fn norms_with_activations(device: Device) {
    let features = proptest::sample::subsequence(vec!["eval", "affine", "residual"], 0..=3);
    let shapes = ((1..5i64, 8..12i64), vec(8..14i64, 0..3), 0..4i64, features, select(ACTIVATIONS), 0..3u8);
    check(device, shapes, |((groups, each), sides, axis, features, activation, norm)| {
        let shape = [&[9, groups * each], &sides[..]].concat();
        let (axis, features) = (axis % shape.len() as i64, format!("{} {activation}", features.join(" ")));
        match norm {
            0 => cases::batch_norm_act(&shape, axis, &features),
            1 => cases::layer_norm(&shape, axis, &features),
            _ => cases::group_norm(&shape, groups, &features),
        }
    });
}

#[expand(on_each_device)]
#[rstest]
fn shift_and_its_convolution(device: Device) {
    check_shifts(device, false);
}

fn check_shifts(device: Device, is_tf32: bool) {
    let stride = prop_oneof![2 => Just([1i64; 2]), 1 => [1..4i64, 1..4i64]];
    let border = proptest::option::weighted(0.3, [0..3i64, 0..3i64]);
    let shapes = (
        (1..4i64, side(72), side(20), side(24)),
        proptest::option::weighted(0.7, side(40)),
        0..7i64,
        stride,
        border,
    );
    check_in(device, is_tf32, shapes, |(shape, filters, reach, stride, border)| {
        let shape = <[i64; 4]>::from(shape);
        filters.map_or_else(
            || cases::shift(&shape, reach, border),
            |filters| cases::shift_conv2d(&shape, filters, reach, stride, border),
        )
    });
}

#[expand(on_each_device)]
#[rstest]
fn matmul(device: Device) {
    check_matmul(device, false);
}

fn check_matmul(device: Device, is_tf32: bool) {
    check_in(
        device,
        is_tf32,
        (vec((1..4i64, 0..4u8), 0..3), [side(300), side(200), side(300)]),
        |(batch, [rows, depth, columns])| {
            let [a, b] = [0, 1].map(|side| {
                batch.iter().map(|&(size, absent)| if absent == side { 1 } else { size }).collect::<Vec<_>>()
            });
            cases::matmul(&[&a[..], &[rows, depth]].concat(), &[&b[..], &[depth, columns]].concat())
        },
    );
}

/// Sizes, each with three flags.
fn flagged_axes() -> impl Strategy<Value = Vec<(i64, [bool; 3])>> {
    prop_oneof![
        vec((side(200), any::<[bool; 3]>()), 1..3),
        vec((side(16), any::<[bool; 3]>()), 3..5),
        vec((1..4i64, any::<[bool; 3]>()), 0..9)
    ]
}

fn flagged(axes: &[(i64, [bool; 3])], flag: usize) -> Vec<i64> {
    (0..).zip(axes).filter_map(|(axis, (_, flags))| flags[flag].then_some(axis)).collect()
}

fn sizes(axes: &[(i64, [bool; 3])]) -> Vec<i64> {
    axes.iter().map(|axis| axis.0).collect()
}

/// With size 1 along some axes.
fn broadcasting(axes: &[(i64, [bool; 3])], flag: usize) -> Vec<i64> {
    axes.iter().map(|(size, flags)| if flags[flag] && flags[2] { 1 } else { *size }).collect()
}

#[expand(on_each_device)]
#[rstest]
fn functions(device: Device) {
    check(device, (flagged_axes(), select(&["relu", "log", "exp", "reshape"][..])), |(axes, operator)| {
        match operator {
            "reshape" => cases::reshape(&sizes(&axes), &sizes(&axes).into_iter().rev().collect::<Vec<_>>()),
            _ => cases::elementwise(operator, &[&sizes(&axes)]),
        }
    });
}

#[expand(on_each_device)]
#[rstest]
fn broadcasts(device: Device) {
    check(device, (flagged_axes(), select(&["add", "sub", "mul", "pow"][..])), |(axes, operator)| {
        let [a, b] = [0, 1].map(|flag| broadcasting(&axes, flag));
        cases::elementwise(operator, &[&a, &b[flagged(&axes, 2).len() / 4..]])
    });
}

#[expand(on_each_device)]
#[rstest]
fn expressions(device: Device) {
    let reduction = proptest::option::of(select(&["sum", "mean", "max", "min"][..]));
    check(device, (flagged_axes(), reduction), |(axes, reduction)| {
        let shapes = [&sizes(&axes)[..], &broadcasting(&axes, 0), &broadcasting(&axes, 1)];
        match reduction {
            None => cases::map(shapes),
            Some(extreme @ ("max" | "min")) => {
                cases::reduced_distance([shapes[0], shapes[1]], extreme, &flagged(&axes, 0))
            }
            Some("mean") => cases::scaled_mean(shapes, &flagged(&axes, 0)),
            Some(total) => cases::map_reduce(shapes, total, &flagged(&axes, 0)),
        }
    });
}

#[expand(on_each_device)]
#[rstest]
fn reductions(device: Device) {
    check(
        device,
        (flagged_axes(), select(&["sum", "amax"][..]), any::<bool>()),
        |(axes, operator, keepdim)| cases::reduction(operator, &sizes(&axes), &flagged(&axes, 0), keepdim),
    );
}

#[expand(on_each_device)]
#[rstest]
fn permute_and_slice(device: Device) {
    check(device, (flagged_axes(), any::<bool>()), |(axes, permutes)| {
        let (shape, mut order): (Vec<_>, Vec<_>) = axes.iter().map(|axis| axis.0).zip(0..).unzip();
        order.sort_by_key(|&axis: &i64| axes[axis as usize].1);
        let ends = |i: usize| {
            axes.iter()
                .map(|(size, flags)| i64::from(flags[i]) * if flags[2] { size / 3 } else { -1 })
                .collect::<Vec<_>>()
        };
        if permutes {
            cases::permute(&shape, &order)
        } else {
            cases::slice(&shape, &ends(0), &ends(1).iter().map(|end| -end).collect::<Vec<_>>())
        }
    });
}
