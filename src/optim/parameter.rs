//! A trainable variable, and what the optimiser keeps for it.

use tch::{Kind, Tensor};

use crate::{Error, Result};

#[derive(Debug)]
pub struct Parameter {
    pub name: String,
    pub variable: Tensor,
    pub group: usize,
    /// Named by [`Method::moments`](super::Method::moments), and laid out as the variable is.
    pub moments: Vec<(&'static str, Tensor)>,
    /// Adam's count of this variable's updates, as a 0-d f32 on its device.
    pub updates: Tensor,
}

/// Whether equal places in memory hold equal elements. The stride of an axis of one element means nothing.
fn are_alike(a: &Tensor, b: &Tensor) -> bool {
    let strides =
        |t: &Tensor| t.stride().into_iter().zip(t.size()).map(|(stride, size)| stride * i64::from(size > 1));
    a.kind() == b.kind() && ((a.is_contiguous() && b.is_contiguous()) || strides(a).eq(strides(b)))
}

/// A dense tensor in memory's order, as the fused kernels read it.
pub fn flat(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() {
        return Ok(tensor.shallow_clone());
    }
    Ok(tensor.f_detach()?.f_as_strided([tensor.numel() as i64], [1], None)?)
}

impl Parameter {
    pub fn new(name: String, variable: &Tensor, group: usize) -> Result<Self> {
        let updates = Tensor::f_zeros([0i64; 0], (Kind::Float, variable.device()))?;
        Ok(Self { name, variable: variable.shallow_clone(), group, moments: vec![], updates })
    }

    fn like_variable(&self, tensor: &Tensor) -> Result<Tensor> {
        if are_alike(tensor, &self.variable) {
            return Ok(tensor.shallow_clone());
        }
        let mut copy = self.variable.f_empty_like()?;
        copy.f_copy_(tensor)?;
        Ok(copy)
    }

    /// Gives it these moments, in the type and layout that the variable has by now.
    pub fn prepare(&mut self, names: &[&'static str]) -> Result<()> {
        let fail = |fault: &str| Err(Error::new(format_args!("the variable `{}` {fault}", self.name)));
        if self.variable.device() != self.updates.device() {
            return fail("has moved to another device; make the optimiser afterwards");
        }
        // Only a dense tensor passes its strides on.
        if !are_alike(&self.variable.f_empty_like()?, &self.variable) {
            return fail("has gaps or overlaps in memory");
        }
        let moment = |&name: &&'static str| match self.moments.iter().find(|moment| moment.0 == name) {
            Some((_, kept)) => Ok((name, self.like_variable(kept)?)),
            None => Ok((name, self.variable.f_zeros_like()?)),
        };
        self.moments = names.iter().map(moment).collect::<Result<_>>()?;
        Ok(())
    }

    /// `None` for a variable that is frozen, or that no backward pass has reached.
    pub fn gradient(&self) -> Result<Option<Tensor>> {
        let gradient = self.variable.f_grad()?;
        if !gradient.defined() || !self.variable.requires_grad() {
            return Ok(None);
        }
        let dense = if gradient.is_sparse() { gradient.f_to_dense(None, false)? } else { gradient };
        self.like_variable(&dense).map(Some)
    }
}
