//! One call of an operator, described as data, and the comparison that most tests make.

use tch::{Device, Kind, Tensor};
use tch_ops::Result;
use tch_ops::autograd::{Retain, grad};

use crate::support::{CPU, as_f64, assert_within, leaf, normal, random, tolerance};

/// A floating input. All of them can take a gradient.
#[derive(Clone)]
pub struct Input {
    pub shape: Vec<i64>,
    pub mean: f64,
    pub deviation: f64,
    /// Whether its first axis is the batch.
    pub batched: bool,
}

pub fn data(shape: &[i64]) -> Input {
    Input { shape: shape.into(), mean: 0.0, deviation: 1.0, batched: true }
}

pub fn parameter(shape: &[i64], deviation: f64) -> Input {
    Input { shape: shape.into(), mean: 0.0, deviation, batched: false }
}

type Call = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;
/// Takes f64 tensors and, in half precision, the rounded output, for an operator that reads its own output.
type Reference = Box<dyn Fn(&[Tensor], Option<&Tensor>) -> Vec<Tensor> + Send + Sync>;

/// In which types whole numbers give the reference's very results, rounded once.
#[derive(Clone, Copy, PartialEq)]
pub enum Exact {
    Always,
    /// If the parameters are mostly zeros, so that the values which pass from layer to layer stay small.
    IfSparse,
    /// Values that are stored on the way grow beyond what halves hold.
    InF32AndF64,
    Never,
}

pub struct Case {
    pub operator: &'static str,
    pub inputs: Vec<Input>,
    pub call: Call,
    pub reference: Reference,
    pub twice_differentiable: bool,
    pub autocast: bool,
    /// Whether the batched inputs may have any size along their first axis.
    pub has_free_batch: bool,
    pub exact: Exact,
    /// Whether the reference uses the rounded output.
    pub reads_output: bool,
}

/// Outputs, then the gradient of each input that asked for one.
pub struct Results {
    pub outputs: Vec<Tensor>,
    pub gradients: Vec<Tensor>,
}

impl Results {
    /// Runs the backward pass from `incoming(index, output)`.
    pub fn of(outputs: Vec<Tensor>, inputs: &[Tensor], incoming: impl Fn(usize, &Tensor) -> Tensor) -> Self {
        let differentiable = outputs.iter().enumerate().filter(|(_, output)| output.requires_grad());
        let (roots, grads): (Vec<_>, Vec<_>) =
            differentiable.map(|(i, output)| (output, incoming(i, output))).unzip();
        let leaves: Vec<_> = inputs.iter().filter(|input| input.requires_grad()).collect();
        let gradients = grad(&roots, &grads, &leaves, Retain::Nothing).unwrap();
        Self {
            gradients: gradients.into_iter().map(|gradient| gradient.expect("a gradient")).collect(),
            outputs,
        }
    }

    pub fn named(&self) -> impl Iterator<Item = (String, &Tensor)> {
        let outputs = self.outputs.iter().enumerate().map(|(i, output)| (format!("output {i}"), output));
        outputs
            .chain(self.gradients.iter().enumerate().map(|(i, gradient)| (format!("gradient {i}"), gradient)))
    }

    pub fn to(&self, device: Device) -> Self {
        let moved = |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.detach().to(device)).collect();
        Self { outputs: moved(&self.outputs), gradients: moved(&self.gradients) }
    }

    #[track_caller]
    pub fn assert_identical(&self, other: &Results) {
        assert_eq!(self.named().count(), other.named().count());
        for ((name, a), (_, b)) in self.named().zip(other.named()) {
            assert!(a.kind() == b.kind() && a.equal(b), "{name} differs");
        }
    }
}

pub fn random_gradient(index: usize, output: &Tensor) -> Tensor {
    random(&output.size(), 1000 + index as u64, output.kind(), output.device())
}

impl Case {
    pub fn new(
        operator: &'static str,
        inputs: Vec<Input>,
        call: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
        reference: impl Fn(&[Tensor], Option<&Tensor>) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        Self {
            operator,
            inputs,
            call: Box::new(move |inputs| Ok(vec![call(inputs)?])),
            reference: Box::new(move |inputs, stored| vec![reference(inputs, stored)]),
            twice_differentiable: true,
            autocast: false,
            has_free_batch: true,
            exact: Exact::Always,
            reads_output: false,
        }
    }

    /// The inputs, each requiring a gradient.
    pub fn tensors(&self, kind: Kind, device: Device, seed: u64) -> Vec<Tensor> {
        let tensor = |(index, input): (usize, &Input)| {
            leaf(
                &(normal(&input.shape, seed * 10_000 + index as u64) * input.deviation + input.mean)
                    .to_kind(kind)
                    .to(device),
            )
        };
        self.inputs.iter().enumerate().map(tensor).collect()
    }

    /// Inputs of -1, 0 and 1, if the results of such are exact in this type.
    pub fn whole_tensors(&self, kind: Kind, device: Device) -> Option<Vec<Tensor>> {
        let tensor = |(index, input): (usize, &Input)| {
            let is_sparse = self.exact == Exact::IfSparse && !input.batched;
            // A normal value passes this about once in each filter.
            let threshold = if is_sparse { (-2.5 * input.deviation.ln()).max(1.0).sqrt() } else { 0.4 };
            let values = normal(&input.shape, 77 + index as u64);
            leaf(&(values.sign() * values.abs().gt(threshold)).to_kind(kind).to(device))
        };
        let is_exact =
            self.exact != Exact::Never && (self.exact != Exact::InF32AndF64 || kind.elt_size_in_bytes() > 2);
        is_exact.then(|| self.inputs.iter().enumerate().map(tensor).collect())
    }

    pub fn run(&self, inputs: &[Tensor]) -> Results {
        Results::of((self.call)(inputs).unwrap(), inputs, random_gradient)
    }

    /// The reference's results, from the same numbers in f64.
    pub fn expected(
        &self,
        inputs: &[Tensor],
        stored: Option<&Tensor>,
        incoming: impl Fn(usize, &Tensor) -> Tensor,
    ) -> Results {
        let exact: Vec<_> = inputs
            .iter()
            .map(|input| as_f64(input).contiguous().set_requires_grad(input.requires_grad()))
            .collect();
        Results::of((self.reference)(&exact, stored), &exact, |index, output| {
            as_f64(&incoming(index, output))
        })
    }

    /// Compares values and gradients with the reference.
    #[track_caller]
    pub fn check_with(
        &self,
        what: &str,
        inputs: &[Tensor],
        incoming: impl Fn(usize, &Tensor) -> Tensor,
    ) -> Results {
        let got = Results::of((self.call)(inputs).unwrap(), inputs, &incoming);
        let expected = self
            .expected(inputs, self.stored(&got).as_ref(), |index, _| incoming(index, &got.outputs[index]));
        self.compare(what, &got, &expected);
        got
    }

    /// What the reference takes besides the inputs.
    pub fn stored(&self, got: &Results) -> Option<Tensor> {
        (self.reads_output && got.outputs[0].kind().elt_size_in_bytes() == 2)
            .then(|| got.outputs[0].detach().to(CPU))
    }

    #[track_caller]
    pub fn compare(&self, what: &str, got: &Results, expected: &Results) {
        assert_eq!(got.named().count(), expected.named().count());
        let output_kind = got.outputs[0].kind();
        for ((name, got), (_, expected)) in got.named().zip(expected.named()) {
            let what = format!("{}, {what}, {:?}, {name}", self.operator, got.kind());
            // The convolution is stored in the type of the output, so its f32 statistics are no finer than that.
            let tolerance =
                tolerance(if self.operator == "conv_batch_norm" { output_kind } else { got.kind() });
            // A norm turns equal values into zeros. Rounding is then measured by the inputs, which are near 1.
            let normalises = self.operator.contains("_norm") && !self.operator.contains("eval");
            if normalises && expected.abs().max().double_value(&[]) < 1e-12 {
                assert_within(&what, &(as_f64(got) + 1), &(expected + 1), tolerance);
            } else {
                assert_within(&what, got, expected, tolerance);
            }
        }
    }

    #[track_caller]
    pub fn check(&self, what: &str, inputs: &[Tensor]) -> Results {
        self.check_with(what, inputs, random_gradient)
    }
}
