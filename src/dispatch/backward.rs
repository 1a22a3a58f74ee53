//! What an operator's `saves` and `backward` work with.

use smallvec::SmallVec;
use tch::Tensor;

use super::record::Call;
use super::{Args, Dim, same_shape, sizes};
use crate::{Error, Result};

/// What an operator keeps for its backward pass. Arguments that are not tensors are always kept.
#[derive(Debug, Clone)]
#[must_use]
pub struct Saves {
    /// Each name ends in a zero byte, which no schema holds.
    arguments: String,
    pub(super) outputs: SmallVec<[usize; 4]>,
    pub(super) constant_outputs: SmallVec<[usize; 4]>,
}

impl Saves {
    /// No tensors.
    pub fn nothing() -> Self {
        Self {
            arguments: String::with_capacity(32),
            outputs: SmallVec::new(),
            constant_outputs: SmallVec::new(),
        }
    }

    /// Also keeps this tensor, or list of tensors.
    pub fn argument(mut self, name: &str) -> Self {
        self.arguments.extend([name, "\0"]);
        self
    }

    pub(super) fn arguments(&self) -> impl Iterator<Item = &str> {
        self.arguments.split_terminator('\0')
    }

    /// Also keeps this output.
    pub fn output(mut self, index: usize) -> Self {
        self.outputs.push(index);
        self
    }

    /// Declares that this output has no gradient.
    pub fn non_differentiable(mut self, index: usize) -> Self {
        self.constant_outputs.push(index);
        self
    }
}

/// One backward pass of an operator: what was saved, the outputs' gradients, and the results so far.
pub struct Backward<'a> {
    pub(super) call: &'a Call,
    pub(super) args: Args,
    pub(super) outputs: &'a [Option<Tensor>],
    pub(super) grads: &'a [Option<Tensor>],
    pub(super) needed: &'a [bool],
    pub(super) results: Vec<Option<Tensor>>,
}

impl Backward<'_> {
    /// The arguments. Tensors that were not saved are absent.
    pub fn args(&self) -> &Args {
        &self.args
    }

    /// The shape of a `Tensor` argument, saved or not.
    pub fn shape(&self, name: &str) -> Result<&[Dim]> {
        let input = self.call.inputs_of(name)?.next();
        input.map(|input| self.call.shape(input)).ok_or_else(|| Error::argument(name, "a tensor", "none"))
    }

    /// A saved output.
    pub fn output(&self, index: usize) -> Result<&Tensor> {
        let position = self.call.saves.outputs.iter().position(|&saved| saved == index);
        position
            .and_then(|i| self.outputs[i].as_ref())
            .ok_or_else(|| Error::new(format_args!("output {index} was not saved")))
    }

    /// The gradient of an output: any strides, and zeros if the output was not used. A
    /// [non-differentiable](Saves::non_differentiable) output may have none.
    pub fn grad(&self, index: usize) -> Result<&Tensor> {
        let grad = self.grads.get(index).and_then(Option::as_ref);
        grad.ok_or_else(|| Error::new(format_args!("output {index} has no gradient")))
    }

    /// Whether an argument, or any tensor of a list, needs a gradient.
    pub fn needs(&self, name: &str) -> Result<bool> {
        Ok(self.needs_each(name)?.contains(&true))
    }

    /// Which tensors of a list need a gradient.
    pub fn needs_each(&self, name: &str) -> Result<&[bool]> {
        Ok(&self.needed[self.call.inputs_of(name)?])
    }

    /// Sets the gradient of a `Tensor` argument.
    pub fn set(&mut self, name: &str, gradient: Tensor) -> Result<()> {
        self.place(name, [Some(gradient)].into_iter())
    }

    /// Sets the gradients of a `Tensor[]` argument.
    pub fn set_each(&mut self, name: &str, gradients: Vec<Option<Tensor>>) -> Result<()> {
        self.place(name, gradients.into_iter())
    }

    fn place(&mut self, name: &str, gradients: impl ExactSizeIterator<Item = Option<Tensor>>) -> Result<()> {
        let results = &mut self.results[self.call.inputs_of(name)?];
        if gradients.len() != results.len() {
            return Err(Error::argument(name, format_args!("{} gradients", results.len()), gradients.len()));
        }
        results.iter_mut().zip(gradients).for_each(|(result, gradient)| *result = gradient);
        Ok(())
    }
}

/// libtorch would sum a gradient that broadcasts to the input, and so hide the mistake.
pub(crate) fn check_gradient_shape(input: usize, gradient: Option<&Tensor>, expected: &[Dim]) -> Result<()> {
    let Some(got) = gradient.filter(|gradient| gradient.defined()).map(sizes).transpose()? else {
        return Ok(());
    };
    if same_shape(&got, expected)? {
        return Ok(());
    }
    Err(Error::new(format_args!(
        "backward returned a gradient of shape {got:?} for input {input}, expected {expected:?}"
    )))
}
