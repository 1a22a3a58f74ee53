//! Runs an operator as an autograd [`Function`].

use std::ops::Range;

use tch::Tensor;

use super::operator::Definition;
use super::{Args, Dim, Value, shape};
use crate::autograd::{self, Context, Function};
use crate::{Error, Result};

/// What an operator keeps for its backward pass. Arguments that are not tensors are always kept.
#[derive(Debug, Clone)]
#[must_use]
pub struct Saves {
    arguments: Vec<String>,
    outputs: Vec<usize>,
    constant_outputs: Vec<usize>,
}

impl Saves {
    /// No tensors.
    pub fn nothing() -> Self {
        Self { arguments: vec![], outputs: vec![], constant_outputs: vec![] }
    }

    /// Also keeps this tensor, or list of tensors.
    pub fn argument(mut self, name: &str) -> Self {
        self.arguments.push(name.into());
        self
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
    call: &'a Call,
    args: Args,
    outputs: &'a [Tensor],
    grads: &'a [Tensor],
    needed: &'a [bool],
    results: Vec<Option<Tensor>>,
}

impl Backward<'_> {
    fn inputs_of(&self, name: &str) -> Result<Range<usize>> {
        Ok(self.call.inputs[self.args.position(name)?].clone())
    }

    /// The arguments. Tensors that were not saved are absent.
    pub fn args(&self) -> &Args {
        &self.args
    }

    /// The shape of a `Tensor` argument, saved or not.
    pub fn shape(&self, name: &str) -> Result<&[Dim]> {
        let shape = self.call.shapes[self.inputs_of(name)?].first();
        shape.map(Vec::as_slice).ok_or_else(|| Error::argument(name, "a tensor", "none"))
    }

    /// A saved output.
    pub fn output(&self, index: usize) -> Result<&Tensor> {
        let position = self.call.saves.outputs.iter().position(|&saved| saved == index);
        position
            .map(|i| &self.outputs[i])
            .ok_or_else(|| Error::new(format_args!("output {index} was not saved")))
    }

    /// The gradient of an output: any strides, and zeros if the output was not used.
    pub fn grad(&self, index: usize) -> Result<&Tensor> {
        let grad = self.grads.get(index).filter(|grad| grad.defined());
        grad.ok_or_else(|| Error::new(format_args!("output {index} has no gradient")))
    }

    /// Whether an argument, or any tensor of a list, needs a gradient.
    pub fn needs(&self, name: &str) -> Result<bool> {
        Ok(self.needs_each(name)?.contains(&true))
    }

    /// Which tensors of a list need a gradient.
    pub fn needs_each(&self, name: &str) -> Result<&[bool]> {
        Ok(&self.needed[self.inputs_of(name)?])
    }

    /// Sets the gradient of a `Tensor` argument.
    pub fn set(&mut self, name: &str, gradient: Tensor) -> Result<()> {
        self.set_each(name, vec![Some(gradient)])
    }

    /// Sets the gradients of a `Tensor[]` argument.
    pub fn set_each(&mut self, name: &str, gradients: Vec<Option<Tensor>>) -> Result<()> {
        let inputs = self.inputs_of(name)?;
        if gradients.len() != inputs.len() {
            return Err(Error::argument(name, format_args!("{} gradients", inputs.len()), gradients.len()));
        }
        self.results.splice(inputs, gradients);
        Ok(())
    }
}

/// What a backward pass knows of its forward pass, tensors apart: libtorch keeps those.
struct Call {
    definition: &'static Definition,
    plain: Args,
    /// For each argument, its place among the function's input tensors, and whether it is a list.
    inputs: Vec<Range<usize>>,
    is_list: Vec<bool>,
    shapes: Vec<Vec<Dim>>,
    saves: Saves,
}

impl Call {
    /// The arguments, with the tensors of those that `keep` selects taken from `tensors` in turn.
    fn arguments<'a>(
        &self,
        tensors: &mut impl Iterator<Item = &'a Tensor>,
        keep: impl Fn(usize) -> bool,
    ) -> Args {
        let values = self.plain.values.iter().enumerate().map(|(i, plain)| {
            let mut own =
                tensors.take(if keep(i) { self.inputs[i].len() } else { 0 }).map(Tensor::shallow_clone);
            if keep(i) && self.is_list[i] {
                Value::Tensors(own.collect())
            } else {
                own.next().map_or_else(|| plain.plain_copy(), Value::Tensor)
            }
        });
        Args { names: self.plain.names.clone(), values: values.collect() }
    }

    fn is_saved(&self, argument: usize) -> bool {
        self.saves.arguments.contains(&self.plain.names[argument])
    }
}

impl Function for Call {
    fn name(&self) -> &'static str {
        self.definition.name()
    }

    fn forward(&mut self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let args = self.arguments(&mut inputs.iter(), |_| true);
        let outputs = self.definition.handle()?.call_complete(&args.values, true)?;
        for (_, range) in self.inputs.iter().enumerate().filter(|&(i, _)| self.is_saved(i)) {
            inputs[range.clone()].iter().for_each(|input| context.save(input));
        }
        for &index in &self.saves.outputs {
            context.save(
                outputs
                    .get(index)
                    .ok_or_else(|| Error::new(format_args!("has no output {index} to save")))?,
            );
        }
        self.saves.constant_outputs.iter().for_each(|&index| context.mark_non_differentiable(index));
        // With one differentiable output, zeros would only be made for the others.
        context.fills_gradients = outputs.len() > self.saves.constant_outputs.len() + 1;
        Ok(outputs)
    }

    fn backward(&mut self, context: &Context, grads: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        let results = self.shapes.iter().map(|_| None).collect();
        if !grads.iter().any(Tensor::defined) {
            return Ok(results);
        }
        let mut saved = context.saved().iter();
        let args = self.arguments(&mut saved, |i| self.is_saved(i));
        let mut pass =
            Backward { call: self, args, outputs: saved.as_slice(), grads, needed: &context.needed, results };
        (self.definition.backward)(&mut pass)?;
        Ok(pass.results)
    }
}

pub(super) fn record(definition: &'static Definition, args: Args) -> Result<Vec<Tensor>> {
    let saves = (definition.saves)(&args)?;
    saves.arguments.iter().try_for_each(|name| args.position(name).map(drop))?;
    let plain = Args { names: args.names, values: args.values.iter().map(Value::plain_copy).collect() };
    let is_list = args.values.iter().map(|value| matches!(value, Value::Tensors(_))).collect();
    let (mut tensors, mut inputs) = (vec![], vec![]);
    for value in args.values {
        let start = tensors.len();
        tensors.extend(value.into_tensors());
        inputs.push(start..tensors.len());
    }
    let shapes = tensors.iter().map(shape).collect::<Result<_>>()?;
    autograd::apply_traced(Call { definition, plain, inputs, is_list, shapes, saves }, tensors)
}
