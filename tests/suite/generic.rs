//! The rules that hold for every operator, over the table of `cases`. `configs.rs` has one more.

use rstest::rstest;
use rstest_reuse::apply;
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::Autocast;
use tch_ops::autograd::{Retain, Tolerance, grad, gradcheck, gradgradcheck};
use tch_ops::cuda::{Graph, Stream};

use crate::cases::table::{all_rows, batched_rows, tiny_and_medium_rows, tiny_rows};
use crate::cases::{self, Case, Results, random_gradient};
use crate::support::{
    CPU, CUDA, KINDS, as_f64, assert_close, assert_error, expand, keep_gpu_busy, leaf, on_each_device,
    own_gpu,
};

#[path = "../../src/testing/layouts.rs"]
mod layouts;
pub use layouts::{LAYOUTS, Layout, channels_last, reversed};

pub fn arranged(inputs: &[Tensor], layout: fn(&Tensor) -> Tensor) -> Vec<Tensor> {
    inputs.iter().map(|input| leaf(&layout(&input.detach()))).collect()
}

/// All of them, but of a deep block's weights only the first, the middle and the last ones.
fn some_inputs(case: &Case) -> Vec<usize> {
    let count = case.inputs.len();
    (0..count).filter(|&index| index < 6 || index == count / 2 || index + 1 == count).collect()
}

fn without_gradients(inputs: &[Tensor]) -> Vec<Tensor> {
    inputs.iter().map(Tensor::detach).collect()
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn every_type_matches_the_reference_and_repeats_its_bits(device: Device, #[case] case: Case) {
    for kind in KINDS {
        let inputs = case.tensors(kind, device, 0);
        case.check("contiguous", &inputs).assert_identical(&case.run(&inputs));
    }
    for kind in [Kind::Float, Kind::BFloat16] {
        case.check("channels-last", &arranged(&case.tensors(kind, device, 0), channels_last));
    }
}

/// In these, dgrad is a matrix times a vector, which MKL rounds by the alignment of its result.
#[rstest]
#[case::one_pixel(cases::conv2d_same(&[1, 1152, 1, 1], 48, 1, 1, 1))]
#[case::one_channel(cases::conv2d_same(&[1, 1, 36, 32], 48, 1, 1, 1))]
#[case::one_pixel_1d(cases::conv(&[1, 384, 3], 48, cases::geometry(&[[3, 1, 0, 1]], 1), ""))]
#[case::one_pixel_3d(cases::conv(&[1, 144, 2, 2, 2], 48, cases::geometry(&[[2, 1, 0, 1]; 3], 1), ""))]
#[case::shift_conv2d(cases::shift_conv2d(&[1, 1, 36, 32], 48, 1, [1, 1], None))]
fn bits_on_the_cpu_do_not_follow_the_heap(#[case] case: Case) {
    let inputs = case.tensors(Kind::Float, CPU, 0);
    let (first, mut held) = (case.run(&inputs), Vec::new());
    for _ in 0..64 {
        // Takes the place of the last call's scratch, which is as large as x.
        held.push(std::hint::black_box(vec![1f32; inputs[0].numel()]));
        case.run(&inputs).assert_identical(&first);
    }
}

#[expand(on_each_device)]
#[apply(tiny_and_medium_rows)]
fn every_type_and_layout_matches_the_reference(device: Device, #[case] case: Case) {
    for kind in KINDS {
        let dense = case.tensors(kind, device, 0);
        for (name, layout) in LAYOUTS {
            let inputs = arranged(&dense, layout);
            let before: Vec<_> = inputs.iter().map(|input| as_f64(input).copy()).collect();
            let results = case.check(name, &inputs);
            assert_eq!((results.outputs[0].kind(), results.outputs[0].device()), (kind, device));
            assert!(
                inputs.iter().zip(&before).all(|(input, before)| as_f64(input).equal(before)),
                "an input changed"
            );
        }
    }
}

#[expand(on_each_device)]
#[apply(tiny_and_medium_rows)]
fn incoming_gradients_may_have_any_layout(device: Device, #[case] case: Case) {
    let of_a_sum: Layout =
        ("of a sum", |tensor| Tensor::ones([0i64; 0], (tensor.kind(), tensor.device())).expand_as(tensor));
    for kind in [Kind::Float, Kind::BFloat16] {
        for (input_name, input_layout) in [LAYOUTS[0], LAYOUTS[2]] {
            let inputs = arranged(&case.tensors(kind, device, 0), input_layout);
            for (name, layout) in LAYOUTS.into_iter().chain([of_a_sum]) {
                let what = format!("{input_name} with a gradient {name}");
                case.check_with(&what, &inputs, |index, output| layout(&random_gradient(index, output)));
            }
        }
    }
}

#[expand(on_each_device)]
#[apply(tiny_rows)]
fn gradients_match_finite_differences(device: Device, #[case] case: Case) {
    gradcheck(&case.call, &case.tensors(Kind::Double, device, 0), Tolerance::default()).unwrap();
}

#[expand(on_each_device)]
#[apply(tiny_rows)]
fn second_derivatives_match_finite_differences(device: Device, #[case] case: Case) {
    let result = gradgradcheck(&case.call, &case.tensors(Kind::Double, device, 0), Tolerance::default());
    if case.twice_differentiable { result.unwrap() } else { assert_error(result, &["no second derivative"]) }
}

/// The derivative of the first gradients, along a random direction, by the inputs and the incoming gradient.
fn second_derivatives(output: &Tensor, inputs: &[Tensor]) -> tch_ops::Result<Vec<Tensor>> {
    let incoming = leaf(&random_gradient(0, output));
    let first = grad(&[output], &[&incoming], inputs, Retain::HigherOrder)?;
    let along = |(i, gradient): (usize, &Tensor)| (gradient * random_gradient(i + 1, gradient)).sum(None);
    let total = first.iter().flatten().enumerate().map(along).sum::<Tensor>();
    let leaves: Vec<_> = inputs.iter().chain([&incoming]).collect();
    let second = grad(&[&total], &[total.ones_like()], &leaves, Retain::Nothing)?;
    Ok(second
        .into_iter()
        .zip(leaves)
        .map(|(gradient, leaf)| gradient.unwrap_or_else(|| leaf.zeros_like()))
        .collect())
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn second_derivatives_are_right_or_an_error(device: Device, #[case] case: Case) {
    let (inputs, exact) = (case.tensors(Kind::Double, device, 0), case.tensors(Kind::Double, CPU, 0));
    let got = second_derivatives(&(case.call)(&inputs).unwrap()[0], &inputs);
    if !case.twice_differentiable {
        return assert_error(got, &[case.operator, "no second derivative"]);
    }
    let expected = second_derivatives(&(case.reference)(&exact, None)[0], &exact).unwrap();
    got.unwrap()
        .iter()
        .zip(&expected)
        .for_each(|(got, expected)| assert_close("second derivative", got, expected));
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn each_input_alone_gets_its_gradient(device: Device, #[case] case: Case) {
    let all = case.tensors(Kind::Float, device, 0);
    let outputs = (case.call)(&all).unwrap();
    let expected = case.expected(&all, None, |index, _| random_gradient(index, &outputs[index]));
    for only in some_inputs(&case) {
        let inputs: Vec<_> =
            all.iter().enumerate().map(|(i, t)| t.detach().set_requires_grad(i == only)).collect();
        let expected = Results { gradients: vec![expected.gradients[only].detach()], ..expected.to(CPU) };
        case.compare(&format!("input {only} alone"), &case.run(&inputs), &expected);
    }
    let constant = (case.call)(&without_gradients(&case.tensors(Kind::Float, device, 0))).unwrap();
    assert!(!constant.iter().any(Tensor::requires_grad));
}

#[expand(on_each_device)]
#[apply(batched_rows)]
fn an_empty_batch_gives_zero_gradients(device: Device, #[case] mut case: Case) {
    let full = case.run(&case.tensors(Kind::Float, device, 0));
    case.inputs.iter_mut().filter(|input| input.batched).for_each(|input| input.shape[0] = 0);
    let results = case.run(&case.tensors(Kind::Float, device, 0));
    assert_eq!(results.outputs[0].size(), [&[0], &full.outputs[0].size()[1..]].concat());
    for (gradient, input) in results.gradients.iter().zip(&case.inputs) {
        assert_close("gradient", gradient, &Tensor::zeros(&input.shape[..], (Kind::Double, CPU)));
    }
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn nan_reaches_what_it_reaches_in_the_reference(device: Device, #[case] case: Case) {
    for kind in KINDS {
        let inputs = without_gradients(&case.tensors(kind, device, 0));
        let count = inputs[0].numel() as i64;
        // Several, since a stride may pass one by.
        let _ = inputs[0].view(-1).slice(0, count / 3, count / 3 + 3, 1).fill_(f64::NAN);
        let expected = (case.reference)(&inputs.iter().map(as_f64).collect::<Vec<_>>(), None);

        for (got, expected) in (case.call)(&inputs).unwrap().iter().zip(&expected) {
            assert!(as_f64(got).isnan().equal(&expected.isnan()), "{kind:?}");
        }
    }
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn an_edit_in_place_is_detected_or_harmless(device: Device, #[case] case: Case) {
    let expected = case.run(&case.tensors(Kind::Float, device, 0));
    for edited in some_inputs(&case).into_iter().chain([case.inputs.len()]) {
        let inputs = case.tensors(Kind::Float, device, 0);
        let output = (case.call)(&inputs).unwrap().remove(0);
        let _ = inputs.get(edited).unwrap_or(&output).detach().fill_(-7.0);
        match grad(&[&output], &[random_gradient(0, &output)], &inputs, Retain::Nothing) {
            Ok(got) => {
                assert!(got.iter().flatten().zip(&expected.gradients).all(|(a, b)| a.equal(b)), "{edited}")
            }
            error => assert_error(error, &["modified by an inplace operation"]),
        }
    }
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn bad_types_and_devices_are_named_and_the_next_call_works(device: Device, #[case] case: Case) {
    let name = format!("tch_ops::{}: argument `", case.operator);
    let dense = case.tensors(Kind::Float, device, 0);
    let changed = |index: usize, change: &dyn Fn(&Tensor) -> Tensor| {
        let mut inputs = without_gradients(&dense);
        inputs[index] = change(&inputs[index]);
        (case.call)(&inputs)
    };
    assert_error(changed(0, &|input| input.to_kind(Kind::Int64)), &[&name, "expected", "got Int64"]);
    assert_error(changed(0, &|_| Tensor::new()), &[case.operator]);
    // A 0-d input is a scalar, which may have any type and lie on the CPU.
    for index in some_inputs(&case).into_iter().skip(1).filter(|&index| dense[index].dim() > 0) {
        assert_error(changed(index, &|input| input.to_kind(Kind::Double)), &[&name, "Float", "got Double"]);
        let larger = |input: &Tensor| {
            input.new_ones(
                input.size().iter().map(|size| 7 * size.max(&1)).collect::<Vec<_>>(),
                (Kind::Float, device),
            )
        };
        assert_error(changed(index, &larger), &[&name, "expected", "got"]);
        if device != CPU {
            assert_error(changed(index, &|input| input.to(CPU)), &[&name, "Cuda(0)", "got Cpu"]);
        }
    }
    case.check("after errors", &case.tensors(Kind::Float, device, 0));
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn meta_gives_the_same_shapes_and_strides(device: Device, #[case] case: Case) {
    // tch cannot name the Meta device, but TorchScript can.
    let to_meta = CModule::load(crate::support::fixture("to_meta.pt")).unwrap();
    let describe = |tensor: &Tensor| (tensor.size(), tensor.stride(), tensor.kind());
    for (name, layout) in &LAYOUTS[..3] {
        let inputs = arranged(&case.tensors(Kind::Half, device, 0), *layout);
        let meta: Vec<_> =
            inputs.iter().map(|input| leaf(&to_meta.forward_ts(&[input.detach()]).unwrap())).collect();
        let run = |inputs: &[Tensor]| {
            Results::of((case.call)(inputs).unwrap(), inputs, |_, output| output.ones_like())
        };
        for ((what, real), (_, meta)) in run(&inputs).named().zip(run(&meta).named()) {
            assert!(meta.data_ptr().is_null());
            assert_eq!(describe(meta), describe(real), "{name}, {what}");
        }
    }
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn a_trace_is_saved_reloaded_and_right_on_new_input(device: Device, #[case] mut case: Case) {
    let example = without_gradients(&case.tensors(Kind::Float, device, 0));
    let mut first_output = |inputs: &[Tensor]| vec![(case.call)(inputs).unwrap().remove(0)];
    let file = tempfile::NamedTempFile::with_prefix("model").unwrap();
    CModule::create_by_tracing("Traced", "forward", &example, &mut first_output)
        .unwrap()
        .save(&file)
        .unwrap();

    // A slice's bounds are constants of the trace.
    let more = i64::from(case.operator != "slice" && case.has_free_batch);
    case.inputs.iter_mut().filter(|input| input.batched && more > 0).for_each(|input| input.shape[0] += more);
    let (model, inputs) = (CModule::load(&file).unwrap(), case.tensors(Kind::Float, device, 1));
    let mut expected = case.run(&inputs);
    expected.outputs.truncate(1);
    // TorchScript optimises a graph after its first runs.
    for _ in 0..3 {
        Results::of(vec![model.forward_ts(&inputs).unwrap()], &inputs, random_gradient)
            .assert_identical(&expected);
    }
}

#[expand(on_each_device)]
#[apply(all_rows)]
fn autocast_picks_the_type_and_keeps_f32_gradients(device: Device, #[case] case: Case) {
    for low in [Kind::Half, Kind::BFloat16] {
        let inputs = case.tensors(Kind::Float, device, 0);
        let guard = Autocast::enable(device, low).unwrap();
        let outputs = (case.call)(&inputs).unwrap();
        drop(guard);
        let got = Results::of(outputs, &inputs, random_gradient);
        let kind = if case.autocast { low } else { Kind::Float };
        let is_affine = |input: &Tensor| case.operator == "conv_batch_norm" && input.dim() == 1;
        let cast = |input: &Tensor| leaf(&input.to_kind(if is_affine(input) { Kind::Float } else { kind }));
        let mut expected = case.run(&inputs.iter().map(cast).collect::<Vec<_>>());
        expected.gradients.iter_mut().for_each(|gradient| *gradient = gradient.to_kind(Kind::Float));
        got.assert_identical(&expected);
    }
}

/// Inputs and incoming gradients on the GPU, a second set of inputs, and what that set should give.
fn gpu_steps(case: &Case) -> (Vec<Tensor>, Vec<Tensor>, Vec<Tensor>, Results) {
    let (inputs, next) = (case.tensors(Kind::Float, CUDA, 0), case.tensors(Kind::Float, CUDA, 1));
    let expected = case.run(&next);
    let incoming =
        expected.outputs.iter().enumerate().map(|(i, output)| random_gradient(i, output)).collect();
    (inputs, incoming, next, expected)
}

fn overwrite(inputs: &[Tensor], next: &[Tensor]) {
    inputs.iter().zip(next).for_each(|(input, next)| input.detach().copy_(&next.detach()));
}

#[apply(all_rows)]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn runs_on_a_side_stream_behind_a_slow_producer(#[case] case: Case) {
    let _gpu = own_gpu();
    let (inputs, incoming, next, expected) = gpu_steps(&case);
    let side = Stream::pooled(CUDA).unwrap();
    Stream::current(CUDA).unwrap().synchronize().unwrap();
    let guard = side.enter().unwrap();
    keep_gpu_busy();
    overwrite(&inputs, &next);
    let got = Results::of((case.call)(&inputs).unwrap(), &inputs, |index, _| {
        keep_gpu_busy();
        incoming[index].copy()
    });
    side.synchronize().unwrap();
    drop(guard);
    got.assert_identical(&expected);
}

#[apply(all_rows)]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_graph_replays_on_changed_input(#[case] case: Case) {
    let _gpu = own_gpu();
    let (inputs, incoming, next, expected) = gpu_steps(&case);
    let step = || Ok(Results::of((case.call)(&inputs)?, &inputs, |index, _| incoming[index].shallow_clone()));
    let (mut graph, got) = Graph::capture(CUDA, step).unwrap();
    graph.replay().unwrap();
    overwrite(&inputs, &next);
    graph.replay().unwrap();
    got.assert_identical(&expected);
}

#[expand(on_each_device)]
#[rstest]
#[case::ncrelu(cases::ncrelu(&[2, 3, 4, 5]))]
#[case::ncrelu_volume(cases::ncrelu(&[2, 3, 2, 1, 5]))]
#[case::batch_norm(cases::batch_norm(&[2, 3, 4, 5], 1, "affine residual relu"))]
#[case::batch_norm_eval(cases::batch_norm(&[1, 3, 4, 5], 1, "eval"))]
#[case::depthwise(cases::depthwise_same(&[2, 3, 4, 5], [3, 3], [2, 1]))]
#[case::conv2d(cases::conv2d_same(&[2, 40, 4, 5], 48, 3, 1, 1))]
#[case::conv_1d(cases::conv(&[2, 4, 9], 6, cases::geometry(&[[3, 1, 1, 1]], 1), "bias silu"))]
#[case::conv_transpose(cases::conv_transpose(&[2, 4, 3, 5], 6, cases::geometry(&[[3, 2, 1, 1]; 2], 1), true))]
#[case::batch_norm_act(cases::batch_norm_act(&[2, 3, 2, 4, 5], 1, "affine residual gelu"))]
#[case::layer_norm(cases::layer_norm(&[2, 3, 4, 5], 1, "affine"))]
#[case::group_norm(cases::group_norm(&[2, 6, 2, 4, 5], 2, "affine relu"))]
#[case::shift_conv2d(cases::shift_conv2d(&[2, 3, 4, 5], 6, 1, [2, 1], None))]
fn the_layout_is_kept(device: Device, #[case] case: Case) {
    for (name, layout) in [LAYOUTS[0], LAYOUTS[2]] {
        let results = case.run(&arranged(&case.tensors(Kind::Float, device, 0), layout));
        for tensor in [&results.outputs[0], &results.gradients[0]] {
            let (got, expected) = (tensor.stride(), layout(&tensor.contiguous()).stride());
            assert!(
                (0..got.len()).all(|axis| tensor.size()[axis] == 1 || got[axis] == expected[axis]),
                "{name}: {got:?}"
            );
        }
    }
}
