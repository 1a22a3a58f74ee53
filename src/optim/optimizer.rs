//! The optimiser's state, and its step.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tch::nn::{VarStore, Variables};
use tch::{Device, Kind, Tensor};

use super::fused::Batch;
use super::method::Method;
use super::parallel::{Collective, ProcessGroup, Reducer};
use super::parameter::Parameter;
use super::scaling::{LossScaling, Scaler};
use crate::autograd::{Retain, backward};
use crate::error::require;
use crate::sys::{ffi, lock};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Group {
    pub method: Method,
    /// The kernels read the rate from here, so it can change under a graph. CUDA's take only f32.
    rate: Tensor,
}

impl Group {
    fn new(method: Method, device: Device) -> Result<Self> {
        let kind = if device.is_cuda() { Kind::Float } else { Kind::Double };
        Ok(Self { method, rate: Tensor::f_scalar_tensor(method.learning_rate, (kind, device))? })
    }

    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        self.method = Method { learning_rate, ..self.method }.checked()?;
        Ok(self.rate.f_fill_(learning_rate).map(drop)?)
    }
}

/// Each variable's address, and whether it is trained. tch's `half`, `set_data` and `freeze` change them.
type Placement = Vec<(usize, bool)>;

/// Trains the variables of a [`VarStore`] with libtorch's fused kernels, step for step as PyTorch's optimisers do.
///
/// No method but [`save`](Self::save), [`load`](Self::load) and [`distribute`](Self::distribute) waits for the GPU.
/// Variables that are frozen or have no gradient stay as they are. Those made under tch's `Path::set_group` form a
/// group, which can have settings of its own.
#[derive(Debug)]
pub struct Optimizer {
    store: Arc<Mutex<Variables>>,
    pub(super) device: Device,
    /// For groups that appear later.
    default: Method,
    pub(super) groups: BTreeMap<usize, Group>,
    pub(super) parameters: Vec<Parameter>,
    placement: Placement,
    max_norm: Option<f64>,
    pub(super) scaler: Scaler,
    pub(super) reducer: Option<Reducer>,
    pub(super) steps: u64,
    /// Counts the changes that a captured step would not follow.
    pub(super) revision: u64,
}

impl Optimizer {
    /// `method` is an [`Sgd`](super::Sgd), an [`Adam`](super::Adam) or an [`AdamW`](super::AdamW).
    pub fn new(store: &VarStore, method: impl Into<Method>) -> Result<Self> {
        crate::sys::start()?;
        let mut optimizer = Self {
            store: store.variables_.clone(),
            device: store.device(),
            default: method.into().checked()?,
            groups: BTreeMap::new(),
            parameters: vec![],
            placement: vec![],
            max_norm: None,
            scaler: Scaler::new(None, store.device())?,
            reducer: None,
            steps: 0,
            revision: 0,
        };
        optimizer.follow_store().map(|()| optimizer)
    }

    /// Trained or not.
    pub(super) fn variables(&self) -> BTreeMap<String, Tensor> {
        let store = lock(&self.store);
        store.named_variables.iter().map(|(name, variable)| (name.clone(), variable.detach())).collect()
    }

    /// Catches up with variables that were added, converted or frozen.
    pub(super) fn follow_store(&mut self) -> Result<()> {
        let store = lock(&self.store);
        let place = |variable: &Tensor| (variable.data_ptr() as usize, variable.requires_grad());
        let placement: Placement = store.named_variables.values().map(place).collect();
        if placement == self.placement {
            return Ok(());
        }
        let _no_grad = tch::no_grad_guard();
        for new in store.trainable_variables.iter().skip(self.parameters.len()) {
            let named =
                store.named_variables.iter().find(|(_, tensor)| ffi::is_same_tensor(tensor, &new.tensor));
            let name = named.ok_or_else(|| Error::new("a trainable variable has no name in the store"))?.0;
            self.parameters.push(Parameter::new(name.clone(), &new.tensor, new.group)?);
            if !self.groups.contains_key(&new.group) {
                self.groups.insert(new.group, Group::new(self.default, self.device)?);
            }
        }
        for parameter in &mut self.parameters {
            parameter.prepare(self.groups[&parameter.group].method.moments())?;
        }
        if let Some(reducer) = &self.reducer {
            reducer.fill_buckets(&self.parameters)?;
        }
        (self.placement, self.revision) = (placement, self.revision + 1);
        Ok(())
    }

    fn group(&mut self, group: usize) -> Result<&mut Group> {
        self.follow_store()?;
        let known: Vec<_> = self.groups.keys().copied().collect();
        self.groups
            .get_mut(&group)
            .ok_or_else(|| Error::argument("group", format_args!("one of {known:?}"), group))
    }

    /// Gives a group its own rule, learning rate and settings. Moments that both rules have are kept.
    pub fn set_group(&mut self, group: usize, method: impl Into<Method>) -> Result<()> {
        *self.group(group)? = Group::new(method.into().checked()?, self.device)?;
        self.placement.clear();
        self.follow_store()
    }

    /// Of all groups. A captured step follows it.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        self.default = Method { learning_rate, ..self.default }.checked()?;
        self.groups.values_mut().try_for_each(|group| group.set_learning_rate(learning_rate))
    }

    /// Of one group. A captured step follows it.
    pub fn set_group_learning_rate(&mut self, group: usize, learning_rate: f64) -> Result<()> {
        match self.groups.get_mut(&group) {
            Some(group) => group.set_learning_rate(learning_rate),
            None => self.group(group)?.set_learning_rate(learning_rate),
        }
    }

    /// `None` for a group without variables. Variables are in group 0 unless they were put elsewhere.
    pub fn learning_rate(&self, group: usize) -> Option<f64> {
        self.groups.get(&group).map(|group| group.method.learning_rate)
    }

    /// Each step then scales all gradients down, if their common L2 norm is above this.
    pub fn set_max_gradient_norm(&mut self, max_norm: impl Into<Option<f64>>) -> Result<()> {
        let max_norm = max_norm.into();
        require!(
            max_norm.is_none_or(|norm| norm > 0.0),
            "max_norm",
            "more than 0",
            max_norm.unwrap_or_default()
        );
        (self.max_norm, self.revision) = (max_norm, self.revision + 1);
        Ok(())
    }

    /// Turns loss scaling on, from its initial scale, or off. Backward passes must then be this optimiser's.
    pub fn set_loss_scaling(&mut self, scaling: impl Into<Option<LossScaling>>) -> Result<()> {
        (self.scaler, self.revision) = (Scaler::new(scaling.into(), self.device)?, self.revision + 1);
        Ok(())
    }

    /// The present scale, on the device, if loss scaling is on.
    pub fn loss_scale(&self) -> Option<Tensor> {
        self.scaler.current().map(Tensor::copy)
    }

    /// The steps so far, also those that loss scaling skipped and those before a checkpoint. A replay counts only if it
    /// is a [`CapturedStep`](super::CapturedStep)'s.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Gives all ranks the variables of rank 0, and from then on averages the gradients over the ranks. Each rank calls
    /// it, with the same model. A variable that a rank's loss does not reach has the gradient zero there.
    pub fn distribute(&mut self, group: &ProcessGroup) -> Result<()> {
        let Some(collective) = group.collective() else { return Ok(()) };
        let (expected, got) = (group.device(), self.device);
        require!(got == expected, "group", "variables on its {expected:?}", format_args!("some on {got:?}"));
        self.distribute_over(collective)
    }

    pub(super) fn distribute_over(&mut self, collective: Arc<dyn Collective>) -> Result<()> {
        self.reducer = Some(Reducer::new(collective, &self.variables(), self.device)?);
        self.placement.clear();
        self.follow_store()
    }

    /// Takes the gradients away, which also frees their memory.
    pub fn zero_grad(&mut self) -> Result<()> {
        self.follow_store()?;
        self.parameters.iter().try_for_each(|parameter| ffi::set_gradient(&parameter.variable, None))
    }

    /// Adds the gradients of a loss of one value, scaled and averaged over the ranks where that is on.
    pub fn backward(&mut self, loss: &Tensor) -> Result<()> {
        require!(loss.defined() && loss.numel() == 1, "loss", "one value", "another number of them");
        self.follow_store()?;
        let scaled = match self.scaler.current() {
            Some(scale) => loss.f_reshape([0i64; 0])?.f_mul(scale)?,
            None => loss.shallow_clone(),
        };
        let pass = || backward(&[&scaled], &[scaled.f_ones_like()?], Retain::Nothing);
        self.reducer.as_ref().map_or_else(pass, |reducer| reducer.during(pass))
    }

    /// Clips the gradients if that is on, and updates the variables.
    pub fn step(&mut self) -> Result<()> {
        self.follow_store()?;
        let _no_grad = tch::no_grad_guard();
        self.reducer.as_ref().map_or(Ok(()), Reducer::catch_up)?;
        let mut batches = BTreeMap::<_, Batch>::new();
        for parameter in &self.parameters {
            if let Some(gradient) = parameter.gradient()?.filter(|gradient| gradient.numel() > 0) {
                let key = (parameter.group, ffi::kind_code(gradient.kind())?);
                batches.entry(key).or_default().push(parameter, &gradient)?;
            }
        }
        let scaled = self.scaler.inspect(batches.values())?;
        if let Some(max_norm) = self.max_norm.filter(|_| !batches.is_empty()) {
            let squares = batches.values().map(Batch::squared_norm).collect::<Result<Vec<_>>>()?;
            let norm = Tensor::f_stack(&squares, 0)?.f_sum(None)?.f_sqrt()?;
            let norm = if let Some(scaled) = &scaled { norm.f_div(&scaled.scale)? } else { norm };
            let factor = norm.f_add_scalar(1e-6)?.f_reciprocal()?.f_mul_scalar(max_norm)?.f_clamp_max(1.0)?;
            batches.values().try_for_each(|batch| batch.multiply_gradients(&factor))?;
        }
        for ((group, _), batch) in batches {
            let Group { method, rate } = &self.groups[&group];
            batch.update(method, rate, scaled.as_ref())?;
        }
        scaled.map_or(Ok(()), |scaled| self.scaler.adapt(&scaled))?;
        self.steps += 1;
        Ok(())
    }

    /// [`zero_grad`](Self::zero_grad), [`backward`](Self::backward) and [`step`](Self::step).
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.zero_grad()?;
        self.backward(loss)?;
        self.step()
    }
}
