//! Calls of libtorch's operators on lists of tensors, which take a launch or two for a whole network.

use tch::{Kind, Tensor};

use super::method::{Method, Rule};
use super::parameter::{Parameter, flat};
use crate::Result;
use crate::dispatch::{Handle, Value};
use crate::sys::ffi::kind_code;

pub fn aten(name: &str, arguments: &[Value]) -> Result<Vec<Tensor>> {
    let results = Handle::find(&format!("aten::{name}"))?.call(arguments)?;
    Ok(results.into_iter().flat_map(Value::into_tensors).collect())
}

/// The variables of one group and type that have a gradient. A list of mixed types would take a launch for each.
#[derive(Default)]
pub struct Batch {
    variables: Vec<Tensor>,
    pub gradients: Vec<Tensor>,
    moments: [Vec<Tensor>; 3],
    updates: Vec<Tensor>,
}

/// What loss scaling tells an update: the gradients' factor, and 1 if one of them overflowed.
pub struct Scaled {
    pub scale: Tensor,
    pub overflow: Tensor,
}

impl Batch {
    pub fn push(&mut self, parameter: &Parameter, gradient: &Tensor) -> Result<()> {
        self.variables.push(flat(&parameter.variable)?);
        self.gradients.push(flat(gradient)?);
        for (list, (_, moment)) in self.moments.iter_mut().zip(&parameter.moments) {
            list.push(flat(moment)?);
        }
        self.updates.push(parameter.updates.shallow_clone());
        Ok(())
    }

    fn is_half(&self) -> bool {
        matches!(self.gradients[0].kind(), Kind::Half | Kind::BFloat16)
    }

    /// The gradients' squared norm, in f64.
    pub fn squared_norm(&self) -> Result<Tensor> {
        let wide = self.is_half().then(|| kind_code(Kind::Float).map(i64::from)).transpose()?;
        let norms = aten("_foreach_norm.Scalar", &[self.gradients[..].into(), 2.into(), wide.into()])?;
        Ok(Tensor::f_stack(&norms, 0)?.f_to_kind(Kind::Double)?.f_square()?.f_sum(None)?)
    }

    pub fn multiply_gradients(&self, factor: &Tensor) -> Result<()> {
        let factor = factor.f_to_kind(self.gradients[0].kind())?;
        aten("_foreach_mul_.Tensor", &[self.gradients[..].into(), factor.into()]).map(drop)
    }

    pub fn update(self, method: &Method, learning_rate: &Tensor, scaled: Option<&Scaled>) -> Result<()> {
        if !self.is_half() || learning_rate.device().is_cuda() {
            return self.update_in_place(method, learning_rate, scaled);
        }
        // libtorch's SGD for halves on the CPU leaves most elements as they were, so the CPU works on f32 copies.
        let widened =
            |list: &Vec<Tensor>| list.iter().map(|tensor| tensor.to_kind(Kind::Float)).collect::<Vec<_>>();
        let wide = Self {
            variables: widened(&self.variables),
            gradients: widened(&self.gradients),
            moments: self.moments.each_ref().map(widened),
            updates: widened(&self.updates),
        };
        wide.update_in_place(method, learning_rate, scaled)?;
        let written = |batch: Self| batch.variables.into_iter().chain(batch.moments.into_iter().flatten());
        Ok(written(self).zip(written(wide)).try_for_each(|(mut half, wide)| half.f_copy_(&wide))?)
    }

    fn update_in_place(
        &self,
        method: &Method,
        learning_rate: &Tensor,
        scaled: Option<&Scaled>,
    ) -> Result<()> {
        let list = |tensors: &Vec<Tensor>| Value::from(&tensors[..]);
        let (rate, decay, [first, second, third]) =
            (learning_rate.into(), method.weight_decay.into(), self.moments.each_ref().map(list));
        let mut arguments = vec![list(&self.variables), list(&self.gradients), first];
        let name = match method.rule {
            Rule::Sgd { momentum, nesterov } => {
                // Without dampening, a first step equals one from a buffer of zeros.
                let [dampening, maximize, is_first_step] = [0.0.into(), false.into(), false.into()];
                arguments.extend([
                    decay,
                    momentum.into(),
                    rate,
                    dampening,
                    nesterov.into(),
                    maximize,
                    is_first_step,
                ]);
                "_fused_sgd_.tensor_lr"
            }
            Rule::Adam { betas, eps, amsgrad, decouples_decay } => {
                match scaled {
                    Some(scaled) => aten(
                        "_foreach_add_.Tensor",
                        &[list(&self.updates), scaled.overflow.f_neg()?.f_add_scalar(1)?.into()],
                    ),
                    None => aten("_foreach_add_.Scalar", &[list(&self.updates), 1.into()]),
                }?;
                arguments.extend([
                    second,
                    third,
                    list(&self.updates),
                    rate,
                    betas[0].into(),
                    betas[1].into(),
                ]);
                arguments.extend([decay, eps.into(), amsgrad.into(), false.into()]);
                if decouples_decay { "_fused_adamw_.tensor_lr" } else { "_fused_adam_.tensor_lr" }
            }
        };
        arguments.extend([scaled.map(|s| &s.scale).into(), scaled.map(|s| &s.overflow).into()]);
        aten(name, &arguments).map(drop)
    }
}
