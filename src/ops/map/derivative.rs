//! The private operators that differentiate an expression.

use tch::Tensor;

use super::check::{Broadcast, Compute, averaging, is_scalar, named_axes, run};
use super::{cpu, list, with_kept_axes};
use crate::Result;
use crate::dispatch::{Args, Backward, Operator, Value, empty, shape};
use crate::error::require;
use crate::expression::{Form, Recipe, Reduction};
use crate::kernels::elementwise;
use crate::ops::Builtin;
use crate::tensor::layout::Layout;
use crate::tensor::{check, wanted};

/// One more derivative: `wanted` has a flag per input at each order so far, one order after the other.
fn next(mut arguments: Vec<Value>, needed: &[bool]) -> Result<Vec<Option<Tensor>>> {
    if let Some(Value::Ints(wanted)) = arguments.last_mut() {
        wanted.extend(needed.iter().map(|&flag| i64::from(flag).into()));
    }
    let mut gradients = Gradient::call(&arguments)?.into_iter();
    Ok(needed.iter().map(|&needed| if needed { gradients.next() } else { None }).collect())
}

/// The gradient of each tensor argument of an expression.
pub fn first(
    pass: &Backward,
    expression: &str,
    reduction: Option<&str>,
    needed: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let args = pass.args();
    let mut inputs: Vec<_> = args.named_tensors().map(|(_, tensor)| tensor.shallow_clone()).collect();
    let (count, mut needed, mut grad) = (inputs.len() as i64, needed.to_vec(), pass.grad(0)?.shallow_clone());
    let mut dims = vec![];
    if let Some(reduction) = reduction {
        let axes = named_axes(args, inputs.iter().map(Tensor::dim).max().unwrap_or(0))?;
        dims = (0..axes.len() as i64).filter(|&axis| axes[axis as usize]).collect();
        grad = with_kept_axes(&grad, &axes, args.bool("keepdim")?)?;
        if Reduction::named(reduction)?.selects() {
            inputs.push(with_kept_axes(&pass.output(0)?.f_detach()?, &axes, args.bool("keepdim")?)?);
            let constants = inputs.iter().map(Tensor::f_detach).collect::<Result<Vec<_>, _>>()?;
            inputs.push(Ties::call_one(&[expression.into(), list(&constants), dims[..].into()])?);
            needed.extend([false; 2]);
        }
    }
    inputs.push(grad);
    let settings = [count.into(), reduction.unwrap_or("sum").into(), dims[..].into(), Value::Ints(vec![])];
    next([expression.into(), list(&inputs)].into_iter().chain(settings).collect(), &needed)
}

/// Takes `grad` back through an expression, to the flagged ones of its inputs.
pub fn gradients_of(
    expression: &str,
    inputs: &[&Tensor],
    grad: &Tensor,
    flags: &[bool],
) -> Result<Vec<Tensor>> {
    let (tensors, count, no_axes) =
        (list(&[inputs, &[grad]].concat()), inputs.len() as i64, Value::Ints(vec![]));
    Gradient::call(&[expression.into(), tensors, count.into(), "sum".into(), no_axes, wanted::flags(flags)])
}

/// Counts the values that equal a maximum or minimum, which is the last input.
pub struct Ties;

impl Ties {
    fn run(args: &Args, outputs: &[Tensor], compute: Compute) -> Result<()> {
        let inputs = Broadcast::of(args, usize::MAX)?;
        let program = Recipe::new(args.str("expression")?, inputs.inputs.len() - 1, Form::Ties).program()?;
        run(inputs.job(program, outputs)?, compute)
    }
}

impl Operator for Ties {
    const SCHEMA: &str = "tch_ops::_map_ties(str expression, Tensor[] inputs, int[] dims) -> Tensor";
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let inputs = Broadcast::of(args, usize::MAX)?;
        Ok(vec![empty(
            inputs.lead,
            &inputs.reduced_shape(&inputs.axes(args)?, true),
            check::accumulator(inputs.kind),
        )?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::run)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, elementwise::run)
    }
}

/// The inputs are the expression's `count`; for a maximum or minimum, that and its ties; and the incoming gradients.
pub struct Gradient;

impl Gradient {
    fn recipe(args: &Args) -> Result<Recipe> {
        let form = match Reduction::named(args.str("reduction")?)? {
            Reduction::Sum => Form::Plain,
            Reduction::Mean => Form::Scaled,
            Reduction::Max | Reduction::Min => Form::Selected,
        };
        let (count, flags, given) = (args.int("count")?, args.ints("wanted")?, args.tensors("inputs")?.len());
        require!((1..given as i64).contains(&count), "count", "fewer than the {given} inputs", count);
        let mut recipe = Recipe::new(args.str("expression")?, count as usize, form);
        let (mut inputs, mut outputs, mut flags) =
            (recipe.inputs + 2 * usize::from(form == Form::Selected), 1, &flags[..]);
        while let Some((own, rest)) = flags.split_at_checked(inputs) {
            let wanted: Vec<_> = (0..inputs).filter(|&input| own[input] != 0).collect();
            (inputs, outputs, flags) = (inputs + outputs, wanted.len(), rest);
            recipe.derivatives.push(wanted);
        }
        let fits = flags.is_empty() && inputs == given && !recipe.derivatives.is_empty();
        require!(fits, "wanted", "flags for {given} inputs", "others");
        Ok(recipe)
    }

    fn run(args: &Args, outputs: &[Tensor], compute: Compute) -> Result<()> {
        let recipe = Self::recipe(args)?;
        let all = Broadcast::of(args, recipe.inputs)?;
        run(averaging(all.job(recipe.program()?, outputs)?, &all.axes(args)?), compute)
    }
}

impl Operator for Gradient {
    const SCHEMA: &str = "tch_ops::_map_gradient(str expression, Tensor[] inputs, int count, str reduction, int[] dims, \
                          int[] wanted) -> Tensor[]";
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let recipe = Self::recipe(args)?;
        let all = Broadcast::of(args, recipe.inputs)?;
        // Autograd moves a scalar's gradient to its device and type.
        let gradient = |&index: &usize| {
            let input = all.inputs[index];
            let kind = if is_scalar(input) { check::accumulator(all.kind) } else { all.kind_of(index)? };
            Layout::of(input)?.empty(all.lead, &shape(input)?, kind)
        };
        recipe.derivatives.last().into_iter().flatten().map(gradient).collect()
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::run)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, elementwise::run)
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let args = pass.args();
        let incoming = (0..).map_while(|index| pass.grad(index).ok());
        let inputs: Vec<_> = args.tensors("inputs")?.iter().chain(incoming).collect();
        let settings =
            ["count", "reduction", "dims", "wanted"].map(|name| args.value(name).map(Value::plain_copy));
        let arguments = [Ok(args.str("expression")?.into()), Ok(list(&inputs))]
            .into_iter()
            .chain(settings)
            .collect::<Result<_>>()?;
        let gradients = next(arguments, pass.needs_each("inputs")?)?;
        pass.set_each("inputs", gradients)
    }
}
