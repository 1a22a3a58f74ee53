use std::cell::Cell;

use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::cuda::{Graph, Stream};
use tch_ops::optim::{AdamW, CapturedStep, LossScaling, Optimizer};

use super::{batch, loss, network, snapshot};
use crate::support::{CPU, CUDA, assert_close, assert_error, keep_gpu_busy, own_gpu, values};

#[rstest]
#[case::cpu(CPU)]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
#[case::cuda(CUDA)]
fn it_equals_ordinary_steps_through_changes_of_shape_rate_and_settings(#[case] device: Device) {
    let _gpu = device.is_cuda().then(own_gpu);
    let stores = [(); 2].map(|()| network(Kind::Float, device));
    let [mut plain, optimizer] =
        stores.each_ref().map(|store| Optimizer::new(store, AdamW::new(0.01)).unwrap());
    let calls = Cell::new(0);
    let mut captured = CapturedStep::new(optimizer, |batch| {
        calls.set(calls.get() + 1);
        Ok(loss(&stores[1], &batch[0]))
    });
    let mut losses = vec![];
    for step in 0..24 {
        for optimizer in [&mut plain, captured.optimizer()] {
            optimizer.set_learning_rate(0.01 / (step + 1) as f64).unwrap();
            if step == 16 {
                optimizer.set_max_gradient_norm(0.05).unwrap();
                optimizer.set_loss_scaling(LossScaling::default()).unwrap();
            }
        }
        let x = batch(if step % 8 == 7 { 3 } else { 4 }, step, &stores[0]);
        let expected = loss(&stores[0], &x);
        plain.backward_step(&expected).unwrap();
        losses.push((captured.run(&[x.to(CPU)]).unwrap(), expected));
    }
    losses.iter().for_each(|(got, expected)| assert_close("loss", got, expected));
    assert_close("variables", &snapshot(&stores[1]), &snapshot(&stores[0]));
    // Twice three warm-ups and a capture, and three short batches.
    assert_eq!((captured.optimizer().steps(), calls.get()), (24, if device == CPU { 24 } else { 11 }));
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_closure_that_waits_is_an_error_and_takes_no_step() {
    let (_gpu, store) = (own_gpu(), network(Kind::Float, CUDA));
    let mut captured = CapturedStep::new(Optimizer::new(&store, AdamW::new(0.01)).unwrap(), |batch| {
        let loss = loss(&store, &batch[0]);
        Ok(loss.f_double_value(&[]).map(|_| loss)?)
    });
    let x = [batch(4, 0, &store)];
    (0..3).for_each(|_| drop(captured.run(&x).unwrap()));
    let before = snapshot(&store);
    assert_error(captured.run(&x), &["captur"]);
    assert!(snapshot(&store).equal(&before) && captured.optimizer().steps() == 3);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn an_optimiser_does_not_wait_for_the_gpu() {
    let (_gpu, store) = (own_gpu(), network(Kind::Float, CUDA));
    let (mut optimizer, x) = (Optimizer::new(&store, AdamW::new(0.01)).unwrap(), batch(4, 0, &store));
    optimizer.set_max_gradient_norm(0.05).unwrap();
    optimizer.set_loss_scaling(LossScaling::default()).unwrap();
    optimizer.backward_step(&loss(&store, &x)).unwrap();
    (0..5).for_each(|_| keep_gpu_busy());
    optimizer.set_learning_rate(0.5).unwrap();
    optimizer.backward_step(&loss(&store, &x)).unwrap();
    assert!(!Stream::current(CUDA).unwrap().is_done().unwrap());
}

#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_replay_after_a_resize_is_an_error(#[values(0, 1)] resized: usize) {
    let (_gpu, x) = (own_gpu(), Tensor::ones([10], (Kind::Float, CUDA)));
    let (mut graph, y) = Graph::capture(CUDA, || Ok(&x * 2)).unwrap();
    graph.replay().unwrap();
    assert_eq!(values(&y), [2.0; 10]);
    let mut tensors = [x, y];
    let _ = tensors[resized].resize_([1 << 20]);
    assert_error(graph.replay(), &["resized in place"]);
}
