//! A CUDA graph for each of the latest input shapes.

use std::sync::{Arc, Mutex};

use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::cuda::{Event, ExclusiveStream, Graph, Stream};
use crate::sys::lock;

/// Ordinary calls on a shape before its capture. In them TorchScript profiles and compiles, and cuDNN picks algorithms.
const WARM_UP: usize = 3;

/// Each input's type and sizes.
type Signature = Vec<(Kind, Vec<i64>)>;

#[derive(Debug)]
struct Captured {
    graph: Graph,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    /// After the last use of those tensors, which may have been on another thread's stream.
    free: Event,
}

impl Captured {
    fn of(
        device: Device,
        inputs: &[Tensor],
        run: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        static ONE_CAPTURE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let (inputs, _turn) = (copies(inputs)?, lock(&ONE_CAPTURE_AT_A_TIME));
        // Other threads may share the caller's stream, and replay this graph beside its work.
        let (graph, outputs) =
            Graph::capture_on(Some(ExclusiveStream::take(device)?), device, || run(&inputs))?;
        Ok(Self { graph, inputs, outputs, free: Event::record(Stream::current(device)?)? })
    }

    fn replay(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let stream = Stream::current(self.graph.device())?;
        stream.wait_event(&self.free)?;
        let mut work = || {
            self.inputs.iter_mut().zip(inputs).try_for_each(|(place, input)| place.f_copy_(input))?;
            self.graph.replay().and_then(|()| copies(&self.outputs))
        };
        let outputs = work();
        self.free = Event::record(stream)?;
        outputs
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        let _ = self.free.synchronize();
    }
}

fn copies(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    tensors.iter().map(|tensor| Ok(tensor.f_to_dtype(tensor.f_kind()?, false, true)?)).collect()
}

#[derive(Debug)]
enum State {
    WarmingUp { calls: usize },
    Captured(Captured),
    Uncapturable,
}

#[derive(Debug)]
pub struct Replays {
    device: Device,
    most: usize,
    /// The latest comes last.
    shapes: Mutex<Vec<(Signature, Arc<Mutex<State>>)>>,
}

impl Replays {
    /// `most` is at least 1.
    pub fn new(device: Device, most: usize) -> Self {
        Self { device, most, shapes: Mutex::default() }
    }

    fn state_of(&self, signature: Signature) -> Arc<Mutex<State>> {
        let mut shapes = lock(&self.shapes);
        let state = match shapes.iter().position(|(known, _)| *known == signature) {
            Some(index) => shapes.remove(index).1,
            None => Arc::new(Mutex::new(State::WarmingUp { calls: 0 })),
        };
        shapes.push((signature, state.clone()));
        let oldest = (shapes.len() > self.most).then(|| shapes.remove(0));
        // Freeing a graph waits for the GPU, and other threads need not.
        drop((shapes, oldest));
        state
    }

    pub fn run(
        &self,
        inputs: &[Tensor],
        run: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let shared = self.state_of(inputs.iter().map(|input| (input.kind(), input.size())).collect());
        let mut state = lock(&shared);
        match &mut *state {
            State::Captured(captured) => return captured.replay(inputs),
            State::WarmingUp { calls: WARM_UP } => {
                // This call is ordinary too: cuBLAS and cuDNN set up each thread, which a capture forbids.
                let outputs = run(inputs)?;
                *state = Captured::of(self.device, inputs, run).map_or(State::Uncapturable, State::Captured);
                return Ok(outputs);
            }
            State::WarmingUp { calls } => *calls += 1,
            State::Uncapturable => {}
        }
        drop(state);
        run(inputs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shape_that_was_used_longest_ago_goes() {
        let replays = Replays::new(Device::Cpu, 2);
        let state = |size| replays.state_of(vec![(Kind::Float, vec![size])]);
        let [first, second, first_again, _third] = [1, 2, 1, 3].map(state);
        assert!(Arc::ptr_eq(&first, &first_again) && Arc::ptr_eq(&first, &state(1)));
        assert!(!Arc::ptr_eq(&second, &state(2)));
    }

    #[test]
    fn work_that_cannot_be_captured_still_runs() {
        let replays = Replays::new(Device::Cpu, 1);
        for value in 0..2 * WARM_UP as i64 {
            let outputs = replays.run(&[Tensor::from(value)], |inputs| Ok(vec![&inputs[0] + 1])).unwrap();
            assert_eq!(outputs[0].int64_value(&[]), value + 1);
        }
        assert!(matches!(*lock(&replays.state_of(vec![(Kind::Int64, vec![])])), State::Uncapturable));
    }
}
