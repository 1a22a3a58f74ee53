//! What a rewritten model calls for a norm. Each call chooses between our operator and what it replaced.

use tch::Tensor;

use super::ending;
use crate::accelerate::routes::sample_norm::is_forward_faster;
use crate::accelerate::{Acceleration, mode};
use crate::dispatch::{Args, Definition, Operator};
use crate::kernels::sample_norm::Over;
use crate::tensor::layout::Layout;
use crate::{Activation, BatchNormActOptions, Error, Result};

pub const NAME: &str = "tch_ops::_routed_norm";

pub static DEFINITION: Definition = Definition::of::<RoutedNorm>().composite();

enum Norm<'a> {
    /// With the running mean and variance.
    Batch([&'a Tensor; 2]),
    Group(i64),
    /// With the sizes of the last axes.
    Layer(Vec<i64>),
}

struct Call<'a> {
    norm: Norm<'a>,
    x: &'a Tensor,
    weight: Option<&'a Tensor>,
    bias: Option<&'a Tensor>,
    eps: f64,
    residual: Option<&'a Tensor>,
    activation: Activation,
}

impl<'a> Call<'a> {
    fn of(args: &'a Args) -> Result<Self> {
        let norm = match (args.has("groups")?, args.has("shape")?) {
            (true, _) => Norm::Group(args.int("groups")?),
            (_, true) => Norm::Layer(args.ints("shape")?.to_vec()),
            _ => Norm::Batch([args.tensor("mean")?, args.tensor("var")?]),
        };
        Ok(Self {
            norm,
            x: args.tensor("x")?,
            weight: args.optional_tensor("weight")?,
            bias: args.optional_tensor("bias")?,
            eps: args.float("eps")?,
            residual: args.optional_tensor("residual")?,
            activation: args.str("activation")?.parse()?,
        })
    }

    fn is_faster(&self) -> Result<bool> {
        if !self.x.device().is_cuda() || mode::is_forced_off() {
            return Ok(false);
        }
        match (&self.norm, self.activation) {
            (Norm::Layer(_), _) => is_forward_faster(self.x, Over::Axis(self.x.dim().saturating_sub(1))),
            (&Norm::Group(groups), Activation::None) => {
                is_forward_faster(self.x, Over::Groups(groups, Activation::None))
            }
            // The ending would take a launch and a pass over memory of its own.
            _ => Ok(true),
        }
    }

    /// In the layout of libtorch's norm, which the model may view. An error means that only libtorch takes the call.
    fn by_us(&self) -> Result<Tensor> {
        let Self { x, weight, bias, eps, activation, .. } = *self;
        match self.norm {
            Norm::Batch([mean, var]) => {
                let options =
                    BatchNormActOptions::default().statistics(mean, var).eps(eps).activation(activation);
                Layout::suggested_by(x)?
                    .dense(&crate::f_batch_norm_act(x, weight, bias, self.residual, options)?.0)
            }
            Norm::Group(groups) => {
                let layout = if x.device().is_cuda() { Layout::Contiguous } else { Layout::suggested_by(x)? };
                layout.dense(&crate::f_group_norm(x, groups, weight, bias, eps, activation)?)
            }
            Norm::Layer(ref shape) if shape.len() == 1 && x.size().ends_with(shape) => {
                Layout::Contiguous.dense(&crate::f_layer_norm(x, weight, bias, eps, -1)?)
            }
            Norm::Layer(_) => Err(Error::new("it normalises several axes")),
        }
    }

    fn by_libtorch(&self) -> Result<Tensor> {
        let Self { x, weight, bias, eps, .. } = *self;
        Ok(match self.norm {
            Norm::Batch([mean, var]) => {
                x.f_batch_norm(weight, bias, Some(mean), Some(var), false, 0.0, eps, true)?
            }
            Norm::Group(groups) => x.f_group_norm(groups, weight, bias, eps, true)?,
            Norm::Layer(ref shape) => x.f_layer_norm(shape, weight, bias, eps, true)?,
        })
    }
}

struct RoutedNorm;

impl Operator for RoutedNorm {
    const SCHEMA: &str = "tch_ops::_routed_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor? mean, \
                          Tensor? var, int? groups, int[]? shape, Tensor? residual, bool is_residual_first, \
                          str activation) -> Tensor";
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = Call::of(args)?;
        let is_wanted = mode::get() == Acceleration::Always || call.is_faster().unwrap_or(false);
        Ok(vec![match is_wanted.then(|| call.by_us()) {
            Some(Ok(y)) => ending::laid_out(args, y)?,
            _ => ending::by_libtorch(args, call.by_libtorch()?)?,
        }])
    }
}
