//! Averages gradients in buckets, each as soon as the backward pass has filled it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tch::{Device, Kind, Tensor};

use super::{Collective, Pending};
use crate::optim::fused::aten;
use crate::optim::parameter::Parameter;
use crate::sys::{ffi, lock};
use crate::{Error, Result};

/// PyTorch's sizes: the first bucket is small, so that the exchange starts early.
const FIRST_BUCKET_BYTES: usize = 1 << 20;
const BUCKET_BYTES: usize = 25 << 20;
/// In elements, so that the fused kernels can use vectors.
const ALIGNMENT: usize = 8;

struct Bucket {
    memory: Tensor,
    /// Each variable, and its gradient's place in the memory.
    members: Vec<(Tensor, Tensor)>,
    /// The members whose gradient this pass has not yet given.
    missing: usize,
}

impl Bucket {
    fn new(variables: &[&Tensor]) -> Result<Self> {
        let room = |variable: &Tensor| variable.numel().next_multiple_of(ALIGNMENT) as i64;
        let length: i64 = variables.iter().map(|variable| room(variable)).sum();
        let memory = Tensor::f_zeros([length], (variables[0].kind(), variables[0].device()))?;
        let (mut members, mut offset) = (vec![], 0);
        for variable in variables {
            let place = memory.f_as_strided(variable.size(), variable.stride(), offset)?;
            members.push((variable.shallow_clone(), place));
            offset += room(variable);
        }
        Ok(Self { memory, members, missing: 0 })
    }

    /// Moves the gradients into the memory, for good.
    fn gather(&self) -> Result<()> {
        let (mut places, mut gradients) = (vec![], vec![]);
        for (variable, place) in &self.members {
            let gradient = variable.f_grad()?;
            if !gradient.defined() {
                let _ = place.shallow_clone().f_zero_()?;
            } else if !ffi::is_same_tensor(&gradient, place) {
                places.push(place.shallow_clone());
                gradients.push(if gradient.is_sparse() {
                    gradient.f_to_dense(None, false)?
                } else {
                    gradient
                });
            }
            ffi::set_gradient(variable, Some(place))?;
        }
        if places.is_empty() {
            Ok(())
        } else {
            aten("_foreach_copy_", &[places[..].into(), gradients[..].into()]).map(drop)
        }
    }
}

#[derive(Default)]
struct Exchange {
    buckets: Vec<Bucket>,
    /// Of the buckets that have started. They start in order, so that all ranks agree.
    pending: Vec<Pending>,
    /// Whether the backward pass under way is the optimiser's.
    is_expected: bool,
    /// Whether another one has left gradients that are not averaged.
    is_behind: bool,
}

impl Exchange {
    fn start_full_buckets(&mut self, collective: &dyn Collective) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        while let Some(bucket) = self.buckets.get(self.pending.len()).filter(|bucket| bucket.missing == 0) {
            bucket.gather()?;
            self.pending.push(collective.average(&bucket.memory)?);
        }
        Ok(())
    }
}

pub struct Reducer {
    pub collective: Arc<dyn Collective>,
    /// Shared with the hooks, which run on autograd's threads.
    exchange: Arc<Mutex<Exchange>>,
}

impl std::fmt::Debug for Reducer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.collective.fmt(f)
    }
}

impl Reducer {
    /// Gives every rank the variables of rank 0.
    pub fn new(
        collective: Arc<dyn Collective>,
        variables: &BTreeMap<String, Tensor>,
        device: Device,
    ) -> Result<Self> {
        // Exchanges of different sizes would hang, or mix variables up.
        let mut crc = flate2::Crc::new();
        variables.iter().for_each(|(name, t)| {
            crc.update(format!("{name} {:?} {:?} {:?}", t.kind(), t.size(), t.stride()).as_bytes())
        });
        let own = Tensor::from_slice(&[i64::from(crc.sum())]).f_to_device(device)?;
        let first = own.copy();
        collective.broadcast(&first)?()?;
        let differing = first.f_ne_tensor(&own)?.f_to_kind(Kind::Float)?;
        collective.average(&differing)?()?;
        collective.watch()?;
        let share = differing.f_double_value(&[0])?;
        collective.check()?;
        if share != 0.0 {
            return Err(Error::new(
                "the ranks have different models: their variables differ in name, type, shape or layout",
            ));
        }
        for variable in variables.values() {
            let values = variable.f_contiguous()?;
            collective.broadcast(&values)?()?;
            variable.shallow_clone().f_copy_(&values)?;
        }
        collective.watch()?;
        Ok(Self { collective, exchange: Arc::default() })
    }

    /// In the reverse of the variables' order, which is about that of the backward pass.
    pub fn fill_buckets(&self, parameters: &[Parameter]) -> Result<()> {
        let (mut lists, mut bytes): (Vec<Vec<&Tensor>>, _) = (vec![], 0);
        for variable in
            parameters.iter().rev().map(|p| &p.variable).filter(|v| v.requires_grad() && v.numel() > 0)
        {
            let limit = if lists.len() == 1 { FIRST_BUCKET_BYTES } else { BUCKET_BYTES };
            // Batch norms in f32 between layers in halves would otherwise make many small buckets.
            let same_kind = lists.iter().rposition(|list| list[0].kind() == variable.kind());
            match same_kind.filter(|_| bytes < limit) {
                Some(index) => lists[index].push(variable),
                None => {
                    lists.push(vec![variable]);
                    bytes = 0;
                }
            }
            bytes += variable.numel() * variable.kind().elt_size_in_bytes();
        }
        for (index, variable) in
            lists.iter().enumerate().flat_map(|(i, list)| list.iter().map(move |v| (i, v)))
        {
            // Weak, since the exchange holds the variable that holds the hook.
            let shared = (Arc::downgrade(&self.exchange), Arc::downgrade(&self.collective));
            ffi::after_gradient(variable, move || {
                let (Some(exchange), Some(collective)) = (shared.0.upgrade(), shared.1.upgrade()) else {
                    return Ok(());
                };
                let mut exchange = lock(&exchange);
                if !exchange.is_expected {
                    exchange.is_behind = true;
                    return Ok(());
                }
                let missing =
                    exchange.buckets.get_mut(index).map(|bucket| &mut bucket.missing).filter(|n| **n > 0);
                *missing.ok_or_else(|| Error::new("a variable got two gradients in one backward pass"))? -= 1;
                exchange.start_full_buckets(&*collective)
            })?;
        }
        lock(&self.exchange).buckets = lists.iter().map(|list| Bucket::new(list)).collect::<Result<_>>()?;
        Ok(())
    }

    /// Runs a backward pass, after which the current stream sees averaged gradients.
    pub fn during(&self, backward: impl FnOnce() -> Result<()>) -> Result<()> {
        self.collective.check()?;
        let mut exchange = lock(&self.exchange);
        exchange.buckets.iter_mut().for_each(|bucket| bucket.missing = bucket.members.len());
        exchange.is_expected = true;
        drop(exchange);
        let result = backward();

        let mut exchange = lock(&self.exchange);
        (exchange.is_expected, exchange.is_behind) = (false, false);
        exchange.buckets.iter_mut().for_each(|bucket| bucket.missing = 0);
        let result = result.and_then(|()| exchange.start_full_buckets(&*self.collective));
        let waited = exchange.pending.drain(..).try_for_each(|wait| wait());
        self.collective.watch().and(result).and(waited)
    }

    /// Averages what tch's own `backward` has left.
    pub fn catch_up(&self) -> Result<()> {
        let is_behind = lock(&self.exchange).is_behind;
        if is_behind { self.during(|| Ok(())) } else { self.collective.check() }
    }
}
