//! The reducer, between two threads on the CPU. `tests/suite/optim/ranks.rs` has NCCL.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use rstest::rstest;
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};

use super::{Collective, Pending};
use crate::autograd::{Context, Function};
use crate::optim::{Optimizer, Sgd};
use crate::{Error, Result};

#[derive(Debug)]
struct Pair {
    rank: usize,
    to: mpsc::Sender<Tensor>,
    from: Mutex<mpsc::Receiver<Tensor>>,
    exchanges: AtomicUsize,
}

impl Pair {
    /// The result arrives only with the wait, as on a GPU.
    fn exchange(&self, tensor: &Tensor, other_share: f64) -> Result<Pending> {
        self.exchanges.fetch_add(1, Ordering::SeqCst);
        self.to.send(tensor.copy()).map_err(Error::new)?;
        let other = self.from.lock().unwrap().recv().map_err(Error::new)?;
        let result =
            tensor.to_kind(Kind::Double) * (1.0 - other_share) + other.to_kind(Kind::Double) * other_share;
        let mut tensor = tensor.shallow_clone();
        Ok(Box::new(move || Ok(tensor.f_copy_(&result)?)))
    }
}

impl Collective for Pair {
    fn rank(&self) -> usize {
        self.rank
    }

    fn average(&self, tensor: &Tensor) -> Result<Pending> {
        self.exchange(tensor, 0.5)
    }

    fn broadcast(&self, tensor: &Tensor) -> Result<Pending> {
        self.exchange(tensor, self.rank as f64)
    }

    fn watch(&self) -> Result<()> {
        Ok(())
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}

fn on_two_ranks<T: Send>(work: impl Fn(Arc<Pair>) -> T + Sync) -> [T; 2] {
    let [(to_first, first), (to_second, second)] = [mpsc::channel(), mpsc::channel()];
    let pair = |rank, to, from| Arc::new(Pair { rank, to, from: Mutex::new(from), exchanges: 0.into() });
    let pairs = [pair(0, to_second, first), pair(1, to_first, second)];
    std::thread::scope(|scope| {
        pairs.map(|pair| scope.spawn(|| work(pair))).map(|thread| thread.join().unwrap())
    })
}

fn pattern(shape: &[i64], seed: f64) -> Tensor {
    (Tensor::arange(shape.iter().product::<i64>(), tch::kind::DOUBLE_CPU) * 1.3 + seed).sin().view(shape)
}

/// Two buckets, a transposed variable, and `branch`, which only rank 1's samples reach.
fn model(seed: f64) -> (VarStore, Optimizer) {
    let store = VarStore::new(Device::Cpu);
    let _ = store.root().add("branch", pattern(&[3], seed), true);
    let _ = store.root().add("first", pattern(&[500, 3], seed).tr(), true);
    let _ = store.root().add("last", pattern(&[500, 300], seed) / 30, true);
    let optimizer = Optimizer::new(&store, Sgd::new(0.1).momentum(0.9)).unwrap();
    (store, optimizer)
}

fn loss(store: &VarStore, rank: usize, seed: f64, between: impl Fn(Tensor) -> Tensor) -> Tensor {
    let (variables, x) = (store.variables(), pattern(&[4, 3], seed + rank as f64));
    let x = if rank == 1 { x * &variables["branch"] } else { x };
    between(x.matmul(&variables["first"])).tanh().matmul(&variables["last"]).square().mean(None)
}

#[rstest]
fn two_ranks_optimise_like_one_with_both_batches(#[values(false, true)] uses_tchs_backward: bool) {
    let (expected, mut optimizer) = model(0.0);
    for step in 0..3 {
        let parts = [(0, 0), (0, 1), (1, 0), (1, 1)]
            .map(|(rank, part)| loss(&expected, rank, (5 * step + 2 * part).into(), |x| x));
        optimizer.backward_step(&(parts.into_iter().sum::<Tensor>() / 2)).unwrap();
    }
    let stores = on_two_ranks(|pair| {
        let (store, mut optimizer) = model(pair.rank as f64);
        optimizer.distribute_over(pair.clone()).unwrap();
        for step in 0..3 {
            optimizer.zero_grad().unwrap();
            for loss in [0, 1].map(|part| loss(&store, pair.rank, (5 * step + 2 * part).into(), |x| x)) {
                if uses_tchs_backward { loss.backward() } else { optimizer.backward(&loss).unwrap() }
            }
            optimizer.step().unwrap();
        }
        store
    });
    for (name, expected) in expected.variables() {
        let [first, second] = stores.each_ref().map(|store| store.variables()[&name].detach());
        assert!(first.equal(&second) && first.allclose(&expected, 0.0, 1e-12, false), "{name}");
    }
}

/// Notes how many exchanges have started when the backward pass comes by.
struct Probe(Arc<Pair>, Arc<AtomicUsize>);

impl Function for Probe {
    fn forward(&mut self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].copy()])
    }

    fn backward(&mut self, _: &Context, grads: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        self.1.store(self.0.exchanges.load(Ordering::SeqCst), Ordering::SeqCst);
        Ok(vec![Some(grads[0].shallow_clone())])
    }
}

#[test]
fn the_optimiser_starts_a_bucket_during_the_backward_pass() {
    on_two_ranks(|pair| {
        let ((store, mut optimizer), seen) = (model(0.0), Arc::new(AtomicUsize::new(0)));
        optimizer.distribute_over(pair.clone()).unwrap();
        pair.exchanges.store(0, Ordering::SeqCst);
        let probe = |x: Tensor| Probe(pair.clone(), seen.clone()).apply_one(&[x]).unwrap();
        optimizer.backward_step(&loss(&store, pair.rank, 0.0, probe)).unwrap();
        assert_eq!([&*seen, &pair.exchanges].map(|count| count.load(Ordering::SeqCst)), [1, 2]);
    });
}

#[test]
fn optimisers_of_different_models_all_get_an_error() {
    on_two_ranks(|pair| {
        let (store, mut optimizer) = model(0.0);
        let _ = store.root().zeros("extra", &[1 + pair.rank as i64]);
        assert!(optimizer.distribute_over(pair).unwrap_err().to_string().contains("different models"));
    });
}
