//! Operators whose backward pass is a kernel. That pass becomes a private operator, which autograd and
//! `torch.compile` can see.

use std::marker::PhantomData;

use tch::Tensor;

use super::{Args, Backward, Definition, Handle, Operator, Saves, Value, empty, shape};
use crate::error::require;
use crate::{Error, Result};

/// The backward pass of an [`Operator`], as code that autograd cannot follow. Register both with
/// [`register_with_backward`]. A second derivative is then an error.
///
/// All arguments are kept for it, and those outputs that [`Operator::saves`] names.
pub trait BackwardKernel: Operator {
    /// Fills the gradients on the CPU.
    fn backward_cpu(pass: &KernelPass) -> Result<()> {
        let _ = pass;
        Err(Error::new("not implemented on the CPU"))
    }

    /// Fills them on the GPU of the arguments, which is the current device meanwhile.
    fn backward_cuda(pass: &KernelPass) -> Result<()> {
        let _ = pass;
        Err(Error::new("not implemented on CUDA"))
    }
}

/// What a [`BackwardKernel`] reads, and where it writes.
pub struct KernelPass<'a> {
    args: &'a Args,
    gradients: &'a [Tensor],
}

/// The private operator takes these, and then the public one's arguments. `_wanted` numbers the public one's tensors.
const OWN_ARGUMENTS: &str =
    "Tensor[] _grads, int[] _grad_numbers, Tensor[] _outputs, int[] _output_numbers, int[] _wanted";

fn public_tensors(args: &Args) -> impl Iterator<Item = (&str, &Tensor)> {
    args.named_tensors().filter(|(name, _)| !matches!(*name, "_grads" | "_outputs"))
}

impl KernelPass<'_> {
    /// The arguments of the forward call.
    pub fn args(&self) -> &Args {
        self.args
    }

    fn numbered(&self, tensors: &str, numbers: &str, index: usize) -> Result<Option<&Tensor>> {
        let mut pairs = self.args.ints(numbers)?.into_iter().zip(self.args.tensors(tensors)?);
        Ok(pairs.find(|&(number, _)| number == index as i64).map(|(_, tensor)| tensor))
    }

    /// A saved output.
    pub fn output(&self, index: usize) -> Result<&Tensor> {
        let output = self.numbered("_outputs", "_output_numbers", index)?;
        output.ok_or_else(|| Error::new(format_args!("output {index} was not saved")))
    }

    /// The gradient of an output: any strides, and zeros if the output was not used.
    pub fn grad(&self, index: usize) -> Result<&Tensor> {
        let grad = self.numbered("_grads", "_grad_numbers", index)?;
        grad.ok_or_else(|| Error::new(format_args!("output {index} has no gradient")))
    }

    /// The gradient to fill for a `Tensor` argument, if it needs one: contiguous zeros of its shape and type.
    pub fn gradient(&self, name: &str) -> Result<Option<&Tensor>> {
        Ok(self.gradients(name)?.pop().flatten())
    }

    /// As [`gradient`](Self::gradient), for each tensor of a list.
    pub fn gradients(&self, name: &str) -> Result<Vec<Option<&Tensor>>> {
        self.args.position(name)?;
        let wanted = self.args.ints("_wanted")?;
        let own = (0..).zip(public_tensors(self.args)).filter(|(_, tensor)| tensor.0 == name);
        Ok(own
            .map(|(number, _)| wanted.iter().position(|&w| w == number).map(|i| &self.gradients[i]))
            .collect())
    }
}

struct Private<O>(PhantomData<O>);

impl<O> Private<O> {
    fn run(args: &Args, gradients: &mut [Tensor], kernel: fn(&KernelPass) -> Result<()>) -> Result<()> {
        gradients.iter_mut().try_for_each(|gradient| gradient.f_zero_().map(drop))?;
        kernel(&KernelPass { args, gradients })
    }
}

impl<O: BackwardKernel> Operator for Private<O> {
    // It is made at registration.
    const SCHEMA: &str = "";
    const CPU_SCALARS: bool = O::CPU_SCALARS;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let inputs: Vec<_> = public_tensors(args).map(|(_, tensor)| tensor).collect();
        let gradient = |number: i64| {
            require!((0..inputs.len() as i64).contains(&number), "_wanted", "a tensor's number", number);
            let input = inputs[number as usize];
            empty(input, &shape(input)?, input.f_kind()?)
        };
        args.ints("_wanted")?.into_iter().map(gradient).collect()
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, O::backward_cpu)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, O::backward_cuda)
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing())
    }

    fn backward(_: &mut Backward) -> Result<()> {
        Err(Error::new("the operator has no second derivative"))
    }
}

/// `space::_name_backward` for `space::name`, with the same overload.
fn private_name(schema: &str) -> String {
    let full = schema.split('(').next().unwrap_or_default().trim();
    let (name, overload) = full.split_at(full.find('.').unwrap_or(full.len()));
    format!("{}_backward{overload}", name.replacen("::", "::_", 1))
}

fn saves<O: Operator>(args: &Args) -> Result<Saves> {
    Ok(args.named_tensors().fold(O::saves(args)?, |saves, (name, _)| saves.argument(name)))
}

fn backward<O: Operator>(pass: &mut Backward) -> Result<()> {
    fn numbered<'a>(pairs: impl Iterator<Item = (usize, &'a Option<Tensor>)>) -> [Value; 2] {
        let present =
            pairs.filter_map(|(number, tensor)| Some((tensor.as_ref()?.shallow_clone(), number as i64)));
        let (tensors, numbers): (Vec<_>, Vec<_>) = present.unzip();
        [Value::Tensors(tensors), numbers[..].into()]
    }
    let wanted: Vec<_> = (0..pass.needed.len() as i64).filter(|&input| pass.needed[input as usize]).collect();
    let mut arguments = Vec::from(numbered(pass.grads.iter().enumerate()));
    arguments.extend(numbered(pass.call.saves.outputs.iter().copied().zip(pass.outputs)));
    arguments.push(wanted[..].into());
    for (name, value) in pass.args.names.iter().zip(std::mem::take(&mut pass.args.values)) {
        let was_empty_list = matches!(value, Value::None) && pass.call.is_list(name)?;
        arguments.push(if was_empty_list { Value::Tensors(vec![]) } else { value });
    }
    let gradients = Handle::find(&private_name(O::SCHEMA))?.call_complete(&arguments)?;
    for (input, gradient) in wanted.into_iter().zip(gradients) {
        pass.results[input as usize] = Some(gradient);
    }
    Ok(())
}

/// [`register`](super::register) for an operator with a [`BackwardKernel`]. Its own `backward` is not used.
pub fn register_with_backward<O: BackwardKernel>() -> Result<Handle> {
    let mut public = Definition::of::<O>();
    (public.saves, public.backward) = (saves::<O>, backward::<O>);
    let handle = public.register_new()?;
    // libtorch has taken the schema, so it is well formed.
    let signature = O::SCHEMA.rsplit_once("->").unwrap_or_default().0;
    let arguments = signature.split_once('(').unwrap_or_default().1;
    let schema = format!("{}({OWN_ARGUMENTS}, {arguments}-> Tensor[]", private_name(O::SCHEMA));
    Definition::of::<Private<O>>().with_schema(schema.leak()).register_new()?;
    Ok(handle)
}
