//! A training step that becomes a CUDA graph.

use std::borrow::Borrow;

use tch::{Kind, Tensor};

use super::Optimizer;
use crate::Result;
use crate::cuda::{ExclusiveStream, Graph, Stream, empty_cache};
use crate::error::require;

/// Ordinary steps in a row on one shape before its capture. In them, libraries set themselves up and pick algorithms.
const WARM_UP: usize = 3;
/// Each graph keeps the memory of a whole step.
const MOST_GRAPHS: usize = 4;

/// Each tensor's type, sizes and strides.
type Signature = Vec<(Kind, Vec<i64>, Vec<i64>)>;

struct Captured {
    signature: Signature,
    graph: Graph,
    batch: Vec<Tensor>,
    loss: Tensor,
}

/// A forward pass, a backward pass and an update, replayed as one CUDA graph.
///
/// The first steps on a shape of batch are ordinary ones, so warming up changes no result. A shape that comes more than
/// three times in a row is captured; others, such as an epoch's last, stay ordinary. On the CPU all do.
///
/// A replay does not call the closure. So that must not wait for the GPU, as reading a value does, and whatever changes
/// between steps must come from the batch, from variables, or from libtorch's generator for the GPU.
pub struct CapturedStep<F> {
    // Before the optimiser: NCCL cannot shut down while a graph holds its work.
    graphs: Vec<Captured>,
    optimizer: Optimizer,
    loss_of: F,
    /// Autograd remembers on which stream a variable was used, so warm-up and capture share this one.
    stream: Option<ExclusiveStream>,
    /// The optimiser's revision that the graphs hold.
    revision: u64,
    last: Signature,
    repeats: usize,
}

impl<F: FnMut(&[Tensor]) -> Result<Tensor>> CapturedStep<F> {
    /// `loss_of` gets a batch on the variables' device, and gives its loss.
    pub fn new(optimizer: Optimizer, loss_of: F) -> Self {
        Self { graphs: vec![], optimizer, loss_of, stream: None, revision: 0, last: vec![], repeats: 0 }
    }

    /// For the learning rate and checkpoints. Another setting that changes leads to a new capture.
    pub fn optimizer(&mut self) -> &mut Optimizer {
        &mut self.optimizer
    }

    /// Frees the graphs.
    pub fn into_optimizer(self) -> Optimizer {
        self.optimizer
    }

    fn ordinary(&mut self, batch: &[Tensor]) -> Result<Tensor> {
        self.optimizer.zero_grad()?;
        let loss = (self.loss_of)(batch)?;
        self.optimizer.backward(&loss)?;
        self.optimizer.step()?;
        Ok(loss.f_detach()?)
    }

    fn capture(&mut self, signature: Signature, batch: Vec<Tensor>) -> Result<()> {
        self.optimizer.zero_grad()?;
        // A graph cannot use what the warm-up left in the cache.
        empty_cache()?;
        let steps = self.optimizer.steps;
        let captured = Graph::capture(self.optimizer.device, || self.ordinary(&batch));
        self.optimizer.steps = steps;
        let (graph, loss) = captured?;
        self.graphs.push(Captured { signature, graph, batch, loss });
        Ok(())
    }

    /// Does `work` on the step's own stream, between what the current one was and will be given.
    fn on_own_stream<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let current = Stream::current(self.optimizer.device)?;
        let own = self.stream.take().map_or_else(|| ExclusiveStream::take(self.optimizer.device), Ok)?;
        let own = self.stream.insert(own).get();
        own.wait_stream(current)?;
        let result = own.enter().and_then(|_guard| work(self));
        current.wait_stream(own).and(result)
    }

    /// Trains on a batch from any device, and gives its loss. It does not wait for the GPU, except to capture.
    pub fn run<T: Borrow<Tensor>>(&mut self, batch: &[T]) -> Result<Tensor> {
        let (batch, device): (Vec<_>, _) = (batch.iter().map(T::borrow).collect(), self.optimizer.device);
        require!(batch.iter().all(|tensor| tensor.defined()), "batch", "tensors", "an undefined one");
        let moved = |must_copy: bool| -> Result<Vec<_>> {
            let one =
                |tensor: &&Tensor| tensor.f_detach()?.f_to_device_(device, tensor.kind(), false, must_copy);
            Ok(batch.iter().map(one).collect::<Result<_, _>>()?)
        };
        if !device.is_cuda() {
            return self.ordinary(&moved(false)?);
        }

        self.optimizer.follow_store()?;
        if self.revision != self.optimizer.revision {
            (self.graphs, self.repeats, self.revision) = (vec![], 0, self.optimizer.revision);
        }
        let signature: Signature = batch.iter().map(|t| (t.kind(), t.size(), t.stride())).collect();
        self.repeats = if signature == self.last { self.repeats + 1 } else { 1 };
        self.last.clone_from(&signature);
        let known = self.graphs.iter().position(|captured| captured.signature == signature);
        if known.is_none() {
            let captures = self.repeats > WARM_UP && self.graphs.len() < MOST_GRAPHS;
            let batch = moved(captures)?;
            if !captures {
                return self.on_own_stream(|step| step.ordinary(&batch)).map(|loss| loss.copy());
            }
            self.on_own_stream(|step| step.capture(signature, batch))?;
        }

        let index = known.unwrap_or(self.graphs.len() - 1);
        let (captured, reducer) = (&mut self.graphs[index], self.optimizer.reducer.as_ref());
        reducer.map_or(Ok(()), |reducer| reducer.collective.check())?;
        for (place, tensor) in captured.batch.iter_mut().zip(&batch) {
            place.f_copy_(&tensor.f_detach()?)?;
        }
        captured.graph.replay()?;
        reducer.map_or(Ok(()), |reducer| reducer.collective.watch())?;
        self.optimizer.steps += 1;
        Ok(captured.loss.copy())
    }
}
