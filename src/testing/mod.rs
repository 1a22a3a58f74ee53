//! The rules that this crate's operators keep, as tests for yours. `docs/cuda-files.md` shows them as rstest cases.

mod checks;
mod layouts;

use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::error::require;

/// One rule for an operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// In each type, outputs and gradients match the reference, and no input changes.
    Types,
    /// So they do for permuted, sliced, misaligned and repeated inputs and incoming gradients.
    Layouts,
    /// Gradients match finite differences, also of one input alone. A second derivative does too, or is an error.
    Gradients,
    /// With the [batched](OperatorTest::batched) inputs emptied, outputs lose their samples and gradients are zero.
    EmptyBatch,
    /// On the Meta device, outputs and gradients get the same shapes, strides and types.
    Meta,
    /// A trace can be saved and loaded, and is right on other values.
    Tracing,
    /// On a side stream, it waits for its inputs. The CPU has no streams, and passes.
    Streams,
    /// A graph of the forward and backward pass is right on other values. The CPU has no graphs, and passes.
    Graphs,
}

impl Check {
    /// Every check. Later releases may add some.
    pub const ALL: &[Self] = &[
        Self::Types,
        Self::Layouts,
        Self::Gradients,
        Self::EmptyBatch,
        Self::Meta,
        Self::Tracing,
        Self::Streams,
        Self::Graphs,
    ];
}

type Function<'a> = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'a>;

/// An operator, sample inputs and a reference.
///
/// ```
/// use tch::{Device, Tensor};
/// use tch_ops::testing::{Check, OperatorTest};
///
/// let x = Tensor::from_slice(&[0.5, -1.0, 2.0]).set_requires_grad(true);
/// let test = OperatorTest::new(|t| Ok(vec![tch_ops::f_exp(&t[0])?]), [x], |t| Ok(vec![t[0].exp()]));
/// test.run(Check::Layouts, Device::Cpu)?;
/// test.run_all(Device::cuda_if_available())?;
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[must_use]
pub struct OperatorTest<'a> {
    operator: Function<'a>,
    reference: Function<'a>,
    inputs: Vec<Tensor>,
    batched: Vec<usize>,
    fixed_type: Vec<usize>,
    kinds: Vec<Kind>,
    slack: f64,
}

impl<'a> OperatorTest<'a> {
    /// Floating inputs are converted to each type under test, and those that require a gradient are differentiated.
    /// Keep them small, and away from kinks: finite differences visit every element.
    ///
    /// The reference gets the same values in f64 on the CPU. Write it with tch's operators, so that autograd gives its
    /// gradients.
    pub fn new(
        operator: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'a,
        inputs: impl IntoIterator<Item = Tensor>,
        reference: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'a,
    ) -> Self {
        Self {
            operator: Box::new(operator),
            reference: Box::new(reference),
            inputs: inputs.into_iter().collect(),
            batched: vec![0],
            fixed_type: vec![],
            kinds: vec![Kind::Float, Kind::Double, Kind::Half, Kind::BFloat16],
            slack: 1.0,
        }
    }

    /// The inputs whose first axis is the batch, as it is the first output's. By default, input 0.
    pub fn batched(self, inputs: &[usize]) -> Self {
        Self { batched: inputs.into(), ..self }
    }

    /// The floating inputs that keep their sample's type, such as f32 coordinates beside half features.
    pub fn fixed_type(self, inputs: &[usize]) -> Self {
        Self { fixed_type: inputs.into(), ..self }
    }

    /// The types that the operator takes: by default `Float`, `Double`, `Half` and `BFloat16`. Checks of one type use the
    /// first. Without `Double`, gradients are compared with the reference's and not with finite differences.
    pub fn kinds(self, kinds: &[Kind]) -> Self {
        Self { kinds: kinds.into(), ..self }
    }

    /// Multiplies the tolerances. They are a share of the reference's largest magnitude: 1e-5 for `Float`, 1e-12 for
    /// `Double`, 2e-3 for `Half` and 1.6e-2 for `BFloat16`.
    pub fn tolerance_factor(self, factor: f64) -> Self {
        Self { slack: factor, ..self }
    }

    /// The error names the check, the type or layout, and the element that is off.
    pub fn run(&self, check: Check, device: Device) -> Result<()> {
        let count = self.inputs.len();
        require!(count > 0, "inputs", "a tensor", "none");
        require!(!self.kinds.is_empty(), "kinds", "a type", "none");
        for &index in self.batched.iter().chain(&self.fixed_type) {
            require!(index < count, "inputs", "numbers below {count}", index);
        }
        let run = match check {
            Check::Types => Self::check_types,
            Check::Layouts => Self::check_layouts,
            Check::Gradients => Self::check_gradients,
            Check::EmptyBatch => Self::check_empty_batch,
            Check::Meta => Self::check_meta,
            Check::Tracing => Self::check_tracing,
            Check::Streams | Check::Graphs if !device.is_cuda() => return Ok(()),
            Check::Streams => Self::check_streams,
            Check::Graphs => Self::check_graphs,
        };
        run(self, device).map_err(|error| error.within(&format!("{check:?} on {device:?}")))
    }

    /// Runs [`Check::ALL`], up to the first that fails.
    pub fn run_all(&self, device: Device) -> Result<()> {
        Check::ALL.iter().try_for_each(|&check| self.run(check, device))
    }
}
