//! A backward operator takes `int[] wanted`, one flag per gradient, and returns the flagged gradients alone.

use tch::Tensor;

use crate::Result;
use crate::dispatch::{Args, Backward, Value};
use crate::error::require;
use crate::sys::is_grad_enabled;

/// Whether autograd records a call on these tensors.
pub fn by_any<'a>(tensors: impl IntoIterator<Item = Option<&'a Tensor>>) -> bool {
    is_grad_enabled() && tensors.into_iter().flatten().any(Tensor::requires_grad)
}

pub fn flags(wanted: &[bool]) -> Value {
    Value::Ints(wanted.iter().map(|&flag| i64::from(flag).into()).collect())
}

/// The caller's side: which of some arguments need a gradient.
pub struct Wanted<const N: usize> {
    names: [&'static str; N],
    needed: [bool; N],
}

impl<const N: usize> Wanted<N> {
    /// An empty name stands for a gradient that this caller never wants.
    pub fn by(pass: &Backward, names: [&'static str; N]) -> Result<Self> {
        let mut needed = [false; N];
        for (name, needed) in names.iter().zip(&mut needed) {
            *needed = !name.is_empty() && pass.needs(name)?;
        }
        Ok(Self { names, needed })
    }

    pub fn flags(&self) -> Value {
        flags(&self.needed)
    }

    pub fn deliver(self, pass: &mut Backward, gradients: Vec<Tensor>) -> Result<()> {
        let names =
            self.names.into_iter().zip(self.needed).filter_map(|(name, needed)| needed.then_some(name));
        names.zip(gradients).try_for_each(|(name, gradient)| pass.set(name, gradient))
    }
}

fn read<const N: usize>(args: &Args) -> Result<[bool; N]> {
    let wanted = args.dims("wanted")?;
    require!(wanted.len() == N, "wanted", "{N} flags", wanted.len());
    Ok(std::array::from_fn(|i| wanted[i].get().is_ok_and(|flag| flag != 0)))
}

/// The outputs of a backward operator with N gradients: `make(index)` for each wanted one.
pub fn allocate<const N: usize>(
    args: &Args,
    make: impl FnMut(usize) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let wanted = read::<N>(args)?;
    (0..N).filter(|&i| wanted[i]).map(make).collect()
}

/// Those outputs, each in its place.
pub fn spread<const N: usize>(args: &Args, outputs: &[Tensor]) -> Result<[Option<Tensor>; N]> {
    Ok(placed(read(args)?, outputs.iter().map(Tensor::shallow_clone)))
}

/// The gradients that these flags asked for, each in its place.
pub fn placed<const N: usize>(
    flags: [bool; N],
    gradients: impl IntoIterator<Item = Tensor>,
) -> [Option<Tensor>; N] {
    let mut gradients = gradients.into_iter();
    flags.map(|wanted| if wanted { gradients.next() } else { None })
}

pub fn zero<'a>(gradients: impl IntoIterator<Item = &'a mut Option<Tensor>>) -> Result<()> {
    Ok(gradients.into_iter().flatten().try_for_each(|gradient| gradient.f_zero_().map(drop))?)
}
