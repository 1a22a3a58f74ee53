//! The rules that hold for every operator, over the table of `cases`.

use rstest::rstest;
use rstest_reuse::apply;
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::Autocast;
use tch_ops::autograd::{Retain, Tolerance, grad, gradcheck, gradgradcheck};
use tch_ops::cuda::{Graph, Stream};

use crate::cases::{self, Case, Results, random_gradient, shape_cases, small_cases};
use crate::support::{CPU, CUDA, KINDS, as_f64, assert_close, assert_error, keep_gpu_busy, leaf, needs};

/// The same values with the axes laid out in memory in this order.
fn laid_out(tensor: &Tensor, order: &[i64]) -> Tensor {
    let back: Vec<_> =
        (0..order.len() as i64).map(|axis| order.iter().position(|&o| o == axis).unwrap() as i64).collect();
    tensor.permute(order).contiguous().permute(back)
}

fn reversed(tensor: &Tensor) -> Tensor {
    laid_out(tensor, &(0..tensor.dim() as i64).rev().collect::<Vec<_>>())
}

pub fn channels_last(tensor: &Tensor) -> Tensor {
    let rank = tensor.dim() as i64;
    if rank < 3 {
        tensor.shallow_clone()
    } else {
        laid_out(tensor, &[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())
    }
}

fn offset_by_one(tensor: &Tensor) -> Tensor {
    Tensor::cat(&[tensor.new_zeros([1], (tensor.kind(), tensor.device())), tensor.reshape(-1)], 0)
        .narrow(0, 1, tensor.numel() as i64)
        .view(&tensor.size()[..])
}

fn channels_last_offset_by_one(tensor: &Tensor) -> Tensor {
    let mut view = offset_by_one(tensor).as_strided(tensor.size(), channels_last(tensor).stride(), 1);
    view.copy_(tensor);
    view
}

/// A view with gaps along one axis, filled with NaN.
fn sliced(tensor: &Tensor, axis: i64) -> Tensor {
    if tensor.dim() == 0 {
        return tensor.shallow_clone();
    }
    let axis = axis.rem_euclid(tensor.dim() as i64);
    let gap = tensor.narrow(axis, 0, 1).full_like(f64::NAN);
    Tensor::cat(&[&gap, tensor, &gap], axis).narrow(axis, 1, tensor.size()[axis as usize])
}

/// The first sample, channel or column repeated by a stride of 0.
fn repeated(tensor: &Tensor, axis: i64) -> Tensor {
    if tensor.dim() == 0 { tensor.shallow_clone() } else { tensor.narrow(axis, 0, 1).expand_as(tensor) }
}

pub type Layout = (&'static str, fn(&Tensor) -> Tensor);

pub const LAYOUTS: [Layout; 8] = [
    ("contiguous", Tensor::shallow_clone),
    ("reversed", reversed),
    ("channels-last", channels_last),
    ("offset by one", offset_by_one),
    ("channels-last, offset by one", channels_last_offset_by_one),
    ("channel slice", |tensor| sliced(tensor, 1)),
    ("column slice", |tensor| sliced(tensor, -1)),
    ("stride 0", |tensor| repeated(tensor, 0)),
];

pub fn arranged(inputs: &[Tensor], layout: fn(&Tensor) -> Tensor) -> Vec<Tensor> {
    inputs.iter().map(|input| leaf(&layout(&input.detach()))).collect()
}

fn without_gradients(inputs: &[Tensor]) -> Vec<Tensor> {
    inputs.iter().map(Tensor::detach).collect()
}

#[apply(shape_cases)]
fn shapes_match_the_reference(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    for kind in KINDS {
        let inputs = case.tensors(kind, device, 0);
        case.check("contiguous", &inputs).assert_identical(&case.run(&inputs));
    }
    for kind in [Kind::Float, Kind::BFloat16] {
        case.check("channels-last", &arranged(&case.tensors(kind, device, 0), channels_last));
    }
}

#[apply(small_cases)]
fn every_type_and_layout_matches_the_reference(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    for kind in KINDS {
        for (name, layout) in LAYOUTS {
            let inputs = arranged(&case.tensors(kind, device, 0), layout);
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

#[apply(small_cases)]
fn incoming_gradients_may_have_any_layout(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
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

#[apply(small_cases)]
fn gradients_match_finite_differences(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    gradcheck(&case.call, &case.tensors(Kind::Double, device, 0), Tolerance::default()).unwrap();
}

#[apply(small_cases)]
fn second_derivative_is_right_or_an_error(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    let result = gradgradcheck(&case.call, &case.tensors(Kind::Double, device, 0), Tolerance::default());
    if case.twice_differentiable {
        result.unwrap()
    } else {
        assert_error(result, &[case.operator, "no second derivative"])
    }
}

#[apply(small_cases)]
fn each_input_alone_gets_its_gradient(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    for only in 0..case.inputs.len() {
        let inputs = case.tensors(Kind::Float, device, 0);
        let inputs: Vec<_> =
            inputs.iter().enumerate().map(|(i, t)| t.detach().set_requires_grad(i == only)).collect();
        case.check(&format!("input {only} alone"), &inputs);
    }
    let constant = (case.call)(&without_gradients(&case.tensors(Kind::Float, device, 0))).unwrap();
    assert!(!constant.iter().any(Tensor::requires_grad));
}

#[apply(small_cases)]
fn an_empty_batch_gives_zero_gradients(#[case] mut case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    let full = case.run(&case.tensors(Kind::Float, device, 0));
    case.inputs.iter_mut().filter(|input| input.batched).for_each(|input| input.shape[0] = 0);
    let results = case.run(&case.tensors(Kind::Float, device, 0));
    assert_eq!(results.outputs[0].size(), [&[0], &full.outputs[0].size()[1..]].concat());
    for (gradient, input) in results.gradients.iter().zip(&case.inputs) {
        assert_close("gradient", gradient, &Tensor::zeros(&input.shape[..], (Kind::Double, CPU)));
    }
}

#[apply(small_cases)]
fn nan_reaches_what_it_reaches_in_the_reference(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    for kind in KINDS {
        let inputs = without_gradients(&case.tensors(kind, device, 0));
        let _ = inputs[0].view(-1).get(inputs[0].numel() as i64 / 3).fill_(f64::NAN);
        let expected = (case.reference)(&inputs.iter().map(as_f64).collect::<Vec<_>>(), None);
        assert!(expected[0].isnan().any().int64_value(&[]) == 1, "the NaN is never read");
        for (got, expected) in (case.call)(&inputs).unwrap().iter().zip(&expected) {
            assert!(as_f64(got).isnan().equal(&expected.isnan()), "{kind:?}");
        }
    }
}

#[apply(small_cases)]
fn an_edit_in_place_is_detected_or_harmless(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    let expected = case.run(&case.tensors(Kind::Float, device, 0));
    for edited in 0..=case.inputs.len() {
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

#[apply(small_cases)]
fn bad_types_and_devices_are_named_and_the_next_call_works(
    #[case] case: Case,
    #[values(CPU, CUDA)] device: Device,
) {
    needs!(device);
    let name = format!("tch_ops::{}: argument `", case.operator);
    let changed = |index: usize, change: &dyn Fn(&Tensor) -> Tensor| {
        let mut inputs = without_gradients(&case.tensors(Kind::Float, device, 0));
        inputs[index] = change(&inputs[index]);
        (case.call)(&inputs)
    };
    assert_error(changed(0, &|input| input.to_kind(Kind::Int64)), &[&name, "expected", "got Int64"]);
    assert_error(changed(0, &|_| Tensor::new()), &[case.operator]);
    for index in 1..case.inputs.len() {
        assert_error(changed(index, &|input| input.to_kind(Kind::Double)), &[&name, "Float", "got Double"]);
        assert_error(
            changed(index, &|input| input.repeat(vec![7; input.dim()])),
            &[&name, "expected", "got"],
        );
        if device != CPU {
            assert_error(changed(index, &|input| input.to(CPU)), &[&name, "Cuda(0)", "got Cpu"]);
        }
    }
    case.check("after errors", &case.tensors(Kind::Float, device, 0));
}

#[apply(small_cases)]
fn meta_gives_the_same_shapes_and_strides(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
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

#[apply(small_cases)]
fn a_trace_is_saved_reloaded_and_right_on_new_input(
    #[case] mut case: Case,
    #[values(CPU, CUDA)] device: Device,
) {
    needs!(device);
    let example = without_gradients(&case.tensors(Kind::Float, device, 0));
    let mut first_output = |inputs: &[Tensor]| vec![(case.call)(inputs).unwrap().remove(0)];
    let file = tempfile::NamedTempFile::with_prefix("model").unwrap();
    CModule::create_by_tracing("Traced", "forward", &example, &mut first_output)
        .unwrap()
        .save(&file)
        .unwrap();

    // A slice's bounds are constants of the trace.
    let more = i64::from(case.operator != "slice");
    case.inputs.iter_mut().filter(|input| input.batched).for_each(|input| input.shape[0] += more);
    let (model, inputs) = (CModule::load(&file).unwrap(), case.tensors(Kind::Float, device, 1));
    let mut expected = case.run(&inputs);
    expected.outputs.truncate(1);
    // TorchScript optimises a graph after its first runs.
    for _ in 0..3 {
        Results::of(vec![model.forward_ts(&inputs).unwrap()], &inputs, random_gradient)
            .assert_identical(&expected);
    }
}

#[apply(small_cases)]
fn autocast_picks_the_type_and_keeps_f32_gradients(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
    for low in [Kind::Half, Kind::BFloat16] {
        let inputs = case.tensors(Kind::Float, device, 0);
        let guard = Autocast::enable(device, low).unwrap();
        let outputs = (case.call)(&inputs).unwrap();
        drop(guard);
        let got = Results::of(outputs, &inputs, random_gradient);
        let kind = if case.autocast { low } else { Kind::Float };
        let mut expected =
            case.run(&inputs.iter().map(|input| leaf(&input.to_kind(kind))).collect::<Vec<_>>());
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

#[apply(small_cases)]
fn runs_on_a_side_stream_behind_a_slow_producer(#[case] case: Case) {
    needs!(alone);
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

#[apply(small_cases)]
fn a_graph_replays_on_changed_input(#[case] case: Case) {
    needs!(alone);
    let (inputs, incoming, next, expected) = gpu_steps(&case);
    let step = || Ok(Results::of((case.call)(&inputs)?, &inputs, |index, _| incoming[index].shallow_clone()));
    let (mut graph, got) = Graph::capture(CUDA, step).unwrap();
    graph.replay().unwrap();
    overwrite(&inputs, &next);
    graph.replay().unwrap();
    got.assert_identical(&expected);
}

#[rstest]
#[case::ncrelu(cases::ncrelu(&[2, 3, 4, 5]))]
#[case::ncrelu_volume(cases::ncrelu(&[2, 3, 2, 1, 5]))]
#[case::batch_norm(cases::batch_norm(&[2, 3, 4, 5], 1, "affine residual relu"))]
#[case::batch_norm_eval(cases::batch_norm(&[1, 3, 4, 5], 1, "eval"))]
#[case::depthwise(cases::depthwise_same(&[2, 3, 4, 5], [3, 3], [2, 1]))]
#[case::conv2d(cases::conv2d_same(&[2, 40, 4, 5], 48, 3, 1, 1))]
#[case::shift_conv2d(cases::shift_conv2d(&[2, 3, 4, 5], 6, 1, [2, 1], None))]
fn the_layout_is_kept(#[case] case: Case, #[values(CPU, CUDA)] device: Device) {
    needs!(device);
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
