//! Layer norm and group norm, as the dispatcher sees them. With `GROUPS` a type is group norm's.

use tch::{Kind, Tensor};

use super::cpu;
use crate::dispatch::{Args, Backward, Dims, Operator, Saves, Value};
use crate::error::require;
use crate::kernels::sample_norm::{self, Over, SamplePass};
use crate::ops::Builtin;
use crate::tensor::check::{self, accumulator};
use crate::tensor::layout::Layout;
use crate::tensor::wanted::{self, Wanted};
use crate::{Activation, Error, Result};

fn over_of(args: &Args, has_groups: bool) -> Result<Over> {
    if has_groups {
        return Ok(Over::Groups(args.int("groups")?, Activation::of(args)?));
    }
    let (dim, rank) = (args.int("dim")?, args.tensor("x")?.dim() as i64);
    require!((-rank..rank).contains(&dim), "dim", "one of the {rank} axes of `x`", dim);
    Ok(Over::Axis(dim.rem_euclid(rank) as usize))
}

/// The check of all these operators, for every device.
struct NormCall {
    kind: Kind,
    shape: Dims,
    layout: Layout,
    over: Over,
}

impl NormCall {
    fn of(args: &Args, has_groups: bool) -> Result<Self> {
        let (x, (ranks, expected)) =
            (args.tensor("x")?, if has_groups { (2.., "[N, C, …]") } else { (1.., "of one axis or more") });
        let (kind, shape) = check::floating_shape("x", x, ranks, expected)?;
        let over = over_of(args, has_groups)?;
        let axis = match over {
            Over::Axis(axis) => axis,
            Over::Groups(groups, _) => check::divides_channels(groups, shape[1].get()?).map(|()| 1)?,
        };
        let eps = check::eps(args)?;
        require!(eps.is_finite(), "eps", "a finite number", eps);
        let call = Self { kind, shape, layout: Layout::of(x)?, over };
        for (name, tensor) in args.named_tensors() {
            match name {
                "x" => {}
                "grad" => check::has_kind_and_shape(name, tensor, kind, &call.shape)?,
                "weight" | "bias" => check::per_channel(name, tensor, kind, call.shape[axis].clone())?,
                _ => check::has_kind_and_shape(name, tensor, accumulator(kind), &call.shape_of_statistics())?,
            }
        }
        Ok(call)
    }

    fn shape_of_statistics(&self) -> Dims {
        match self.over {
            Over::Axis(axis) => {
                let mut shape = self.shape.clone();
                shape[axis] = 1.into();
                shape
            }
            Over::Groups(groups, _) => [self.shape[0].clone(), groups.into()].into_iter().collect(),
        }
    }
}

/// A forward pass without its output, of arguments that have been checked.
fn pass_of<'a>(args: &'a Args, has_groups: bool, statistics: [&'a Tensor; 2]) -> Result<SamplePass<'a>> {
    let x = args.tensor("x")?;
    Ok(SamplePass {
        over: over_of(args, has_groups)?,
        layout: Layout::of(x)?,
        eps: args.float("eps")?,
        x,
        grad: None,
        parameters: [args.optional_tensor("weight")?, args.optional_tensor("bias")?],
        statistics,
        output: None,
        parameter_gradients: [None; 2],
    })
}

/// The public operator's arguments, in the order of all three schemas.
fn shared_arguments(args: &Args, has_groups: bool) -> Result<Vec<Value>> {
    let [weight, bias] = [args.optional_tensor("weight")?, args.optional_tensor("bias")?].map(Value::from);
    let (x, eps) = (args.tensor("x")?.into(), args.float("eps")?.into());
    Ok(match has_groups {
        true => vec![x, args.int("groups")?.into(), weight, bias, eps, args.str("activation")?.into()],
        false => vec![x, weight, bias, eps, args.int("dim")?.into()],
    })
}

pub struct Norm<const GROUPS: bool>;

impl<const GROUPS: bool> Operator for Norm<GROUPS> {
    const SCHEMA: &str = if GROUPS {
        "tch_ops::group_norm(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps=1e-05, \
         str activation=\"none\") -> Tensor"
    } else {
        "tch_ops::layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps=1e-05, int dim=-1) -> Tensor"
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        // Here too, so that an error names the public operator.
        NormCall::of(args, GROUPS)?;
        let call = if GROUPS { WithStatistics::<true>::call } else { WithStatistics::<false>::call };
        let mut outputs = call(&shared_arguments(args, GROUPS)?)?;
        outputs.truncate(1);
        Ok(outputs)
    }
}

/// It also returns the mean and `1 / sqrt(variance + eps)`.
pub struct WithStatistics<const GROUPS: bool>;

impl<const GROUPS: bool> WithStatistics<GROUPS> {
    fn run(args: &Args, outputs: &mut [Tensor], compute: fn(&SamplePass) -> Result<()>) -> Result<()> {
        if outputs[0].numel() == 0 {
            return Ok(outputs.iter_mut().try_for_each(|output| output.f_zero_().map(drop))?);
        }
        let pass = pass_of(args, GROUPS, [&outputs[1], &outputs[2]])?;
        compute(&SamplePass { output: Some(&outputs[0]), ..pass })
    }
}

impl<const GROUPS: bool> Operator for WithStatistics<GROUPS> {
    const SCHEMA: &str = if GROUPS {
        "tch_ops::_group_norm(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, str activation) \
         -> (Tensor, Tensor, Tensor)"
    } else {
        "tch_ops::_layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, int dim) -> (Tensor, Tensor, Tensor)"
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (call, x) = (NormCall::of(args, GROUPS)?, args.tensor("x")?);
        let (layout, shape) = (call.over.layout_of_statistics(call.layout), call.shape_of_statistics());
        let statistic = || layout.empty(x, &shape, accumulator(call.kind));
        Ok(vec![call.layout.empty(x, &call.shape, call.kind)?, statistic()?, statistic()?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::run)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, sample_norm::run)
    }

    fn saves(_: &Args) -> Result<Saves> {
        let saves = Saves::nothing().argument("x").argument("weight").argument("bias");
        Ok(saves.output(1).output(2).non_differentiable(1).non_differentiable(2))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let wanted = Wanted::by(pass, ["x", "weight", "bias"])?;
        let mut arguments = shared_arguments(pass.args(), GROUPS)?;
        arguments.extend([pass.grad(0)?, pass.output(1)?, pass.output(2)?].map(Value::from));
        arguments.push(wanted.flags());
        let call = if GROUPS { Gradients::<true>::call } else { Gradients::<false>::call };
        wanted.deliver(pass, call(&arguments)?)
    }
}

/// `wanted` flags x, the weight and the bias.
pub struct Gradients<const GROUPS: bool>;

impl<const GROUPS: bool> Gradients<GROUPS> {
    fn run(args: &Args, outputs: &[Tensor], compute: fn(&SamplePass) -> Result<()>) -> Result<()> {
        let (grad, mut gradients) = (args.tensor("grad")?, wanted::spread::<3>(args, outputs)?);
        if grad.numel() == 0 {
            return wanted::zero(&mut gradients);
        }
        let pass = pass_of(args, GROUPS, [args.tensor("mean")?, args.tensor("inverse")?])?;
        let [output, parameter_gradients @ ..] = gradients.each_ref().map(Option::as_ref);
        compute(&SamplePass { grad: Some(grad), output, parameter_gradients, ..pass })
    }
}

impl<const GROUPS: bool> Operator for Gradients<GROUPS> {
    const SCHEMA: &str = if GROUPS {
        "tch_ops::_group_norm_backward(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, \
         str activation, Tensor grad, Tensor mean, Tensor inverse, int[] wanted) -> Tensor[]"
    } else {
        "tch_ops::_layer_norm_backward(Tensor x, Tensor? weight, Tensor? bias, float eps, int dim, Tensor grad, \
         Tensor mean, Tensor inverse, int[] wanted) -> Tensor[]"
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (call, x) = (NormCall::of(args, GROUPS)?, args.tensor("x")?);
        wanted::allocate::<3>(args, |index| {
            if index == 0 {
                return call.layout.empty(x, &call.shape, call.kind);
            }
            Layout::Contiguous.empty_like(args.tensor(["weight", "bias"][index - 1])?)
        })
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::run)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, sample_norm::run)
    }

    fn backward(_: &mut Backward) -> Result<()> {
        let name = if GROUPS { "group_norm" } else { "layer_norm" };
        Err(Error::new(format_args!("{name} has no second derivative")))
    }
}
