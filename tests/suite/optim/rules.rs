use rstest::rstest;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use tch_ops::optim::{Adam, AdamW, LossScaling, Method, Optimizer, Sgd};

use super::{batch, loss, network, snapshot};
use crate::support::{CPU, as_f64, assert_error, assert_within, expand, on_each_device, values};

type Reference = fn(&VarStore) -> nn::Optimizer;

/// CUDA's kernels take this as an f32.
const RATE: f64 = 0.03125;

#[expand(on_each_device)]
#[rstest]
#[case(Sgd::new(RATE).into(), |store: &VarStore| nn::Sgd::default().build(store, RATE).unwrap())]
#[case(
    Sgd::new(RATE).momentum(0.9).nesterov(true).weight_decay(0.1).into(),
    |store: &VarStore| nn::sgd(0.9, 0.0, 0.1, true).build(store, RATE).unwrap()
)]
#[case(Adam::new(RATE).weight_decay(0.1).into(), |store: &VarStore| nn::Adam::default().wd(0.1).build(store, RATE).unwrap())]
#[case(AdamW::new(RATE).into(), |store: &VarStore| nn::AdamW::default().build(store, RATE).unwrap())]
#[case(
    AdamW::new(RATE).betas([0.5, 0.75]).eps(1e-3).amsgrad(true).into(),
    |store: &VarStore| nn::adamw(0.5, 0.75, 0.01).eps(1e-3).amsgrad(true).build(store, RATE).unwrap()
)]
fn each_step_is_pytorchs(
    device: Device,
    #[case] method: Method,
    #[case] reference: Reference,
    #[values(None, Some(0.05))] max_norm: Option<f64>,
    #[values(Kind::Double, Kind::Float, Kind::BFloat16)] kind: Kind,
) {
    let (store, exact) = (network(kind, device), network(Kind::Double, CPU));
    let (mut ours, mut theirs) = (Optimizer::new(&store, method).unwrap(), reference(&exact));
    ours.set_max_gradient_norm(max_norm).unwrap();
    for step in 0..8 {
        // Both get the same variables and gradients, so that only the update's rounding differs.
        let before = snapshot(&store);
        ours.zero_grad().unwrap();
        ours.backward(&loss(&store, &batch(4, step, &store))).unwrap();
        theirs.zero_grad();
        for (exact, own) in exact.trainable_variables().iter().zip(store.trainable_variables()) {
            exact.detach().copy_(&as_f64(&own));
            (exact * as_f64(&own.grad())).sum(None).backward();
        }
        let exact_before = snapshot(&exact);
        if step == 4 {
            ours.set_group_learning_rate(1, RATE * 4.0).unwrap();
            theirs.set_lr_group(1, RATE * 4.0);
        }
        ours.step().unwrap();
        if let Some(max_norm) = max_norm {
            let gradients: Vec<_> = exact.trainable_variables().iter().map(Tensor::grad).collect();
            let norm =
                gradients.iter().map(|g| g.square().sum(None)).sum::<Tensor>().sqrt().double_value(&[]);
            assert!(norm > max_norm);
            gradients.into_iter().for_each(|mut gradient| gradient *= max_norm / (norm + 1e-6));
        }
        theirs.step();
        let expected = as_f64(&before) + snapshot(&exact) - exact_before;
        let tolerance = match kind {
            // Settings such as 0.9 may reach CUDA's kernels as f32.
            Kind::Double if device == CPU => 1e-12,
            Kind::BFloat16 => 8e-3,
            _ => 1e-6,
        };
        assert_within(&format!("step {step}"), &snapshot(&store), &expected, tolerance);
    }
    assert_eq!(
        (ours.steps(), ours.learning_rate(0), ours.learning_rate(1)),
        (8, Some(RATE), Some(RATE * 4.0))
    );
}

#[expand(on_each_device)]
#[rstest]
fn every_element_of_a_long_variable_moves(
    device: Device,
    #[values(Kind::Half, Kind::BFloat16, Kind::Float)] kind: Kind,
    #[values(Sgd::new(0.5).into(), Sgd::new(0.5).momentum(0.5).into(), Adam::new(0.5).betas([0.5; 2]).into())]
    method: Method,
) {
    let store = VarStore::new(device);
    let variable = store.root().add("v", Tensor::ones([1001], (kind, device)), true);
    Optimizer::new(&store, method).unwrap().backward_step(&variable.sum(None)).unwrap();
    assert_eq!(values(&variable), [0.5; 1001]);
}

#[expand(on_each_device)]
#[rstest]
fn an_overflow_skips_its_step_and_halves_the_scale(
    device: Device,
    #[values(Sgd::new(RATE).momentum(0.9).into(), AdamW::new(RATE).into())] method: Method,
) {
    let stores = [(); 2].map(|()| network(Kind::Float, device));
    let [mut scaled, mut plain] = stores.each_ref().map(|store| Optimizer::new(store, method).unwrap());
    scaled.set_loss_scaling(LossScaling::default().initial_scale(1024.0).growth_interval(2)).unwrap();
    for optimizer in [&mut scaled, &mut plain] {
        optimizer.set_max_gradient_norm(0.05).unwrap();
    }
    for (step, (factor, scale)) in
        (0..).zip([(1e38, 512.0), (1.0, 512.0), (1.0, 1024.0), (f64::NAN, 512.0), (1.0, 512.0)])
    {
        let x = batch(4, step, &stores[0]);
        scaled.backward_step(&(loss(&stores[0], &x) * factor)).unwrap();
        if factor == 1.0 {
            plain.backward_step(&loss(&stores[1], &x)).unwrap();
        }
        assert_eq!(values(&scaled.loss_scale().unwrap()), [scale]);
        assert_within("variables", &snapshot(&stores[0]), &snapshot(&stores[1]), 1e-6);
    }
}

#[expand(on_each_device)]
#[rstest]
fn scaling_saves_a_gradient_that_f16_would_lose(device: Device, #[values(false, true)] scales: bool) {
    let store = VarStore::new(device);
    let variable = store.root().zeros("v", &[1]);
    let mut optimizer = Optimizer::new(&store, Sgd::new(1.0)).unwrap();
    optimizer.set_loss_scaling(scales.then(LossScaling::default)).unwrap();
    optimizer.backward_step(&(variable.to_kind(Kind::Half).to_kind(Kind::Float) * 2f64.powi(-30))).unwrap();
    assert_eq!(values(&variable), [if scales { -2f64.powi(-30) } else { 0.0 }]);
}

#[expand(on_each_device)]
#[rstest]
fn it_follows_variables_that_are_added_frozen_or_converted(device: Device) {
    let mut store = VarStore::new(device);
    let [first, frozen, unused] = ["first", "frozen", "unused"].map(|name| store.root().ones(name, &[1]));
    let mut optimizer = Optimizer::new(&store, Sgd::new(0.25).momentum(0.5)).unwrap();
    optimizer.backward_step(&(&first + &frozen)).unwrap();
    let late = store.root().set_group(7).ones("late", &[1]);
    let _ = frozen.set_requires_grad(false);
    store.double();
    optimizer.set_group(7, Sgd::new(1.0).weight_decay(1.0)).unwrap();
    optimizer.backward_step(&(&first + &frozen + &late)).unwrap();
    assert_eq!(values(&Tensor::cat(&[first, frozen, unused, late], 0)), [0.375, 0.75, 1.0, -1.0]);
}

#[test]
fn bad_settings_are_named_and_change_nothing() {
    let store = network(Kind::Float, CPU);
    assert_error(Optimizer::new(&store, Sgd::new(-1.0)), &["`learning_rate`", "got -1"]);
    assert_error(Optimizer::new(&store, Sgd::new(1.0).nesterov(true)), &["`momentum`"]);
    assert_error(Optimizer::new(&store, Adam::new(1.0).betas([0.9, 1.0])), &["`betas`"]);
    let mut optimizer = Optimizer::new(&store, Sgd::new(0.5)).unwrap();
    assert_error(optimizer.set_learning_rate(f64::NAN), &["`learning_rate`"]);
    assert_error(optimizer.set_group(2, Sgd::new(1.0)), &["`group`", "[0, 1]"]);
    assert_error(optimizer.set_max_gradient_norm(0.0), &["`max_norm`"]);
    assert_error(optimizer.set_loss_scaling(LossScaling::default().initial_scale(0.0)), &["`initial_scale`"]);
    assert_error(optimizer.backward_step(&store.variables()["linear"]), &["`loss`", "one value"]);
    assert_eq!((optimizer.learning_rate(0), optimizer.steps()), (Some(0.5), 0));
}
