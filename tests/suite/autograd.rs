//! Users' own autograd functions, and the gradient checks.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rstest::rstest;
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::autograd::{Context, Function, Retain, Tolerance, backward, grad, gradcheck, gradgradcheck};
use tch_ops::{Error, Result};

use crate::support::{
    CPU, assert_close, assert_error, expand, in_own_process, leaf, on_each_device, random, resident_bytes,
    values,
};

type Gradients = Result<Vec<Option<Tensor>>>;

/// A function made of two closures.
struct Closures<F, B>(F, B);

fn function<F, B>(forward: F, backward: B) -> Closures<F, B>
where
    F: FnMut(&mut Context, &[Tensor]) -> Result<Vec<Tensor>> + Send + 'static,
    B: FnMut(&Context, &[Tensor]) -> Gradients + Send + 'static,
{
    Closures(forward, backward)
}

impl<F, B> Function for Closures<F, B>
where
    F: FnMut(&mut Context, &[Tensor]) -> Result<Vec<Tensor>> + Send + 'static,
    B: FnMut(&Context, &[Tensor]) -> Gradients + Send + 'static,
{
    fn name(&self) -> &'static str {
        "mine"
    }
    fn forward(&mut self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.0(context, inputs)
    }
    fn backward(&mut self, context: &Context, grads: &[Tensor]) -> Gradients {
        self.1(context, grads)
    }
}

fn save_and_cube(context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    context.save(&inputs[0]);
    Ok(vec![inputs[0].pow_tensor_scalar(3)])
}

fn cube_gradient(context: &Context, grads: &[Tensor]) -> Gradients {
    Ok(vec![Some(&grads[0] * context.saved()[0].square() * 3.0)])
}

fn cube(x: &Tensor) -> Result<Tensor> {
    function(save_and_cube, cube_gradient).apply_one(&[x])
}

fn variable(numbers: &[f64], device: Device) -> Tensor {
    leaf(&Tensor::from_slice(numbers).to(device))
}

fn from_ones(output: &Tensor, retain: Retain) -> Result<()> {
    backward(&[output], &[output.ones_like()], retain)
}

#[expand(on_each_device)]
#[rstest]
fn first_and_second_derivatives_pass_the_checks(device: Device) {
    let x = [variable(&[0.5, -2.0, 3.0], device)];
    gradcheck(|t| Ok(vec![cube(&t[0])?]), &x, Tolerance::default()).unwrap();
    gradgradcheck(|t| Ok(vec![cube(&t[0])?]), &x, Tolerance::default()).unwrap();
}

#[expand(on_each_device)]
#[rstest]
fn several_inputs_and_outputs(device: Device) {
    let product_sum_and_mask = function(
        |context, t| {
            assert_eq!([0, 1, 2].map(|i| context.needs_grad(i)), [true, false, true]);
            context.save(&t[1]);
            context.mark_non_differentiable(2);
            Ok(vec![&t[0] * &t[1], &t[0] + &t[2], t[0].sign()])
        },
        |context, grads| {
            assert_eq!([0, 1, 2].map(|i| context.needs_grad(i)), [true, false, false]);
            assert_eq!(values(&grads[1]), [0.0, 0.0]);
            Ok(vec![Some(&grads[0] * &context.saved()[0] + &grads[1]), None, None])
        },
    );
    let (a, b, c) = (
        variable(&[1.0, -2.0], device),
        variable(&[3.0, 4.0], device).detach(),
        variable(&[5.0, 6.0], device),
    );
    let outputs = product_sum_and_mask.apply(&[&a, &b, &c]).unwrap();
    assert_eq!(outputs.iter().map(Tensor::requires_grad).collect::<Vec<_>>(), [true, true, false]);
    let incoming = variable(&[10.0, 100.0], device).detach();
    assert_eq!(
        values(grad(&outputs[..1], &[incoming], &[&a], Retain::Nothing).unwrap()[0].as_ref().unwrap()),
        [30.0, 400.0]
    );
}

#[test]
fn an_input_may_be_returned_as_it_is() {
    let x = variable(&[1.0], CPU);
    let reverse = function(|_, t| Ok(vec![t[0].shallow_clone()]), |_, grads| Ok(vec![Some(-&grads[0])]));
    (reverse.apply_one(&[&x]).unwrap() * 3.0 + &x).backward();
    assert_eq!(values(&x.grad()), [-2.0]);
}

struct CountsDrops(Arc<AtomicUsize>);

impl Drop for CountsDrops {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[rstest]
fn state_is_dropped_once(#[values(0, 1, 2)] passes: usize, #[values(false, true)] requires_grad: bool) {
    let drops = Arc::new(AtomicUsize::new(0));
    let state = CountsDrops(drops.clone());
    let x = variable(&[0.0], CPU).set_requires_grad(requires_grad);
    let exp = function(
        |context, t| {
            let y = t[0].exp();
            context.save(&y);
            Ok(vec![y])
        },
        move |context, grads| {
            assert_eq!(state.0.load(SeqCst), 0);
            Ok(vec![Some(&grads[0] * &context.saved()[0])])
        },
    );
    let y = exp.apply_one(&[&x]).unwrap();
    if requires_grad && passes > 0 {
        (0..passes).for_each(|_| from_ones(&y, Retain::Graph).unwrap());
        assert_eq!(values(&x.grad()), [passes as f64]);
    }
    assert_eq!(drops.load(SeqCst), usize::from(!requires_grad));
    drop(y);
    assert_eq!(drops.load(SeqCst), 1);
}

#[test]
fn a_freed_graph_cannot_run_again() {
    let y = cube(&variable(&[2.0], CPU)).unwrap();
    from_ones(&y, Retain::Nothing).unwrap();
    assert_error(from_ones(&y, Retain::Nothing), &["a second time"]);
}

#[test]
fn backward_may_run_on_another_thread() {
    let x = variable(&[2.0], CPU);
    let y = cube(&x).unwrap();
    std::thread::spawn(move || y.backward()).join().unwrap();
    assert_eq!(values(&x.grad()), [12.0]);
}

#[expand(on_each_device)]
#[rstest]
fn errors_and_panics_come_back_and_later_calls_work(device: Device) {
    let x = variable(&[2.0, 1.0], device);
    let drops = Arc::new(AtomicUsize::new(0));
    let state = CountsDrops(drops.clone());
    let refuses =
        function(move |_, _| Err(Error::new(format!("no way {}", state.0.load(SeqCst)))), cube_gradient);
    assert_error(refuses.apply(&[&x]), &["mine: no way 0"]);
    assert_eq!(drops.load(SeqCst), 1);
    assert_error(
        function(|_, _| panic!("oh {}", 1 + 1), cube_gradient).apply(&[&x]),
        &["mine", "panicked: oh 2"],
    );
    assert_error(
        function(|_, t| Ok(vec![t[0].view([5])]), cube_gradient).apply(&[&x]),
        &["mine", "invalid for input of size 2"],
    );
    assert_error(
        function(|_, _| Ok(vec![Tensor::new()]), cube_gradient).apply(&[&x]),
        &["output 0 is undefined"],
    );
    assert_error(function(save_and_cube, cube_gradient).apply(&[Tensor::new()]), &["mine", "undefined"]);

    let with_backward = |backward: fn(&Context, &[Tensor]) -> Gradients| {
        function(save_and_cube, backward).apply_one(&[&x]).unwrap()
    };
    let failure = |backward| from_ones(&with_backward(backward), Retain::Nothing);
    assert_error(
        failure(|_, _| Err(anyhow::anyhow!("inner").context("outer").into())),
        &["mine: outer: inner"],
    );
    assert_error(failure(|_, _| panic!("in backward")), &["mine", "panicked: in backward"]);
    assert_error(with_backward(|_, _| panic!("through tch")).sum(None).f_backward(), &["through tch"]);
    assert_error(failure(|_, _| Ok(vec![])), &["0 gradients, expected 1"]);
    assert_error(failure(|_, _| Ok(vec![None, None])), &["2 gradients, expected 1"]);
    assert_error(
        failure(|_, g| Ok(vec![Some(g[0].repeat([3, 1]))])),
        &["shape [3, 2] for input 0, expected [2]"],
    );

    assert!(!x.grad().defined());
    from_ones(&cube(&x).unwrap(), Retain::Nothing).unwrap();
    assert_eq!(values(&x.grad()), [12.0, 3.0]);
}

#[test]
fn edits_in_place_are_errors() {
    let x = variable(&[2.0], CPU);
    let y = cube(&x).unwrap();
    let _ = x.detach().fill_(5.0);
    assert_error(from_ones(&y, Retain::Nothing), &["modified by an inplace operation"]);
    let edits = function(|_, t| Ok(vec![t[0].shallow_clone().exp_()]), cube_gradient);
    assert_error(edits.apply(&[&x * 1.0]), &["edited input 0 in place"]);
}

#[rstest]
fn a_second_derivative_that_would_be_wrong_is_an_error(#[values(false, true)] marked: bool) {
    let sine = function(
        move |context, t| {
            if marked {
                context.mark_once_differentiable()
            } else {
                context.save(&t[0].cos())
            }
            Ok(vec![t[0].sin()])
        },
        |context, grads| {
            Ok(vec![Some(context.saved().iter().fold(grads[0].shallow_clone(), |g, slope| g * slope))])
        },
    );
    let y = sine.apply_one(&[variable(&[0.0], CPU)]).unwrap();
    assert_error(from_ones(&y, Retain::HigherOrder), &["mine", "no second derivative"]);
    from_ones(&y, Retain::Nothing).unwrap();
}

#[test]
fn tracing_a_function_is_an_error() {
    let mut traced = |inputs: &[Tensor]| {
        assert_error(cube(&inputs[0]), &["mine", "cannot be traced"]);
        vec![inputs[0].neg()]
    };
    CModule::create_by_tracing("M", "forward", &[Tensor::from(1.0)], &mut traced).unwrap();
    assert_eq!(values(&cube(&Tensor::from(2.0)).unwrap()), [8.0]);
}

#[test]
fn the_checks_name_the_input_and_element() {
    let (a, b) = (leaf(&random(&[2], 0, Kind::Double, CPU)), leaf(&random(&[2, 3], 1, Kind::Double, CPU)));
    let wrong_at_one_element = |t: &[Tensor]| {
        let backward = |_: &Context, grads: &[Tensor]| {
            let gradient = grads[0].copy();
            let _ = gradient.get(1).get(2).fill_(0.0);
            Ok(vec![Some(gradient)])
        };
        Ok(vec![t[0].sin(), function(|_, t| Ok(vec![t[0].copy()]), backward).apply_one(&t[1..])?])
    };
    let report = gradcheck(wrong_at_one_element, &[&a, &b], Tolerance::default());
    assert_error(report, &["gradcheck", "output 1 at [1, 2] by input 1 at [1, 2] is 0 by"]);

    let hides_curvature = |t: &[Tensor]| {
        function(save_and_cube, |c, g| Ok(vec![Some(&g[0] * c.saved()[0].detach().square() * 3.0)])).apply(t)
    };
    gradcheck(hides_curvature, &[&a], Tolerance::default()).unwrap();
    assert_error(
        gradgradcheck(hides_curvature, &[&a], Tolerance::default()),
        &["gradgradcheck", "input 0 at [0]"],
    );

    let gives_nan = |t: &[Tensor]| function(save_and_cube, |_, g| Ok(vec![Some(&g[0] * f64::NAN)])).apply(t);
    assert_error(gradcheck(gives_nan, &[&a], Tolerance::default()), &["NaN"]);
    let sine = |t: &[Tensor]| Ok(vec![t[0].sin()]);
    assert_error(
        gradcheck(sine, &[a.to_kind(Kind::Float)], Tolerance::default()),
        &["`inputs[0]`", "Double", "got Float"],
    );
    assert_error(gradcheck(sine, &[a.detach()], Tolerance::default()), &["requires a gradient"]);
    assert_error(gradcheck(|t| Ok(vec![t[0].detach()]), &[&a], Tolerance::default()), &["no output"]);
}

#[test]
fn supplied_gradients_must_fit_the_outputs() {
    let x = variable(&[1.0, 2.0], CPU);
    assert_error(backward(&[x.sin()], &[Tensor::from(1.0)], Retain::Nothing), &["`grads`", "[2]", "got []"]);
    assert_error(backward::<_, Tensor>(&[x.sin()], &[], Retain::Nothing), &["`grads`", "got 0"]);
    assert!(grad(&[x.sin()], &[x.detach()], &[variable(&[1.0], CPU)], Retain::Nothing).unwrap()[0].is_none());
}

#[expand(on_each_device)]
#[rstest]
fn eight_threads_at_once_get_right_results(device: Device) {
    let work = |seed| {
        let case = crate::cases::msd_block(&[1, 1, 9, 12], &[1, 2], &[1, 2]);
        for round in 0..25 {
            let x = leaf(&random(&[50], seed * 100 + round, Kind::Double, device));
            from_ones(&cube(&x).unwrap(), Retain::Nothing).unwrap();
            assert_close("gradient", &x.grad(), &(x.square() * 3.0));
            case.check("threads", &case.tensors(Kind::Double, device, seed));
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || work(seed)))));
}

#[expand(on_each_device)]
#[rstest]
fn memory_stays_flat_over_100_000_passes(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    let x = variable(&[1.0; 16], device);
    let after = |passes| {
        (0..passes).for_each(|_| from_ones(&cube(&x).unwrap(), Retain::Nothing).unwrap());
        (resident_bytes(), tch_ops::cuda::memory_stats(device).ok().map(|stats| stats.allocated))
    };
    let (warm, end) = (after(5_000), after(100_000));
    // The smallest possible leak, one 32-byte chunk per pass, would add 3.2 MB.
    assert!(end.0 - warm.0 < 1_500_000 && end.1 == warm.1, "{warm:?} grew to {end:?}");
    assert_eq!(values(&x.grad())[0], 3.0 * 105_000.0);
}
