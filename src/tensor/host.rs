//! Tensors as slices, for the CPU paths. Halves are computed in f32.

use std::iter::Sum;
use std::ops::AddAssign;

use tch::{Device, Kind, Tensor};

use crate::sys::parallel_for_each;
use crate::{Error, Result};

pub trait Real: num_traits::Float + Sum + AddAssign + Send + Sync + 'static {
    const KIND: Kind;
    fn as_f64(self) -> f64;

    fn rounded(value: f64) -> Self {
        num_traits::cast(value).unwrap_or(Self::nan())
    }

    /// The value as it would be read back from a tensor of `kind`.
    fn stored_as(self, kind: Kind) -> Self;

    /// Keeps NaN, which `max` would drop.
    #[inline(always)]
    fn relu(self) -> Self {
        self.unless(self <= Self::zero())
    }

    /// Zero if `blocked`. It takes no branch, which data of random signs would mispredict.
    fn unless(self, blocked: bool) -> Self;

    /// `self + a * b`. Without the instruction, `mul_add` is a slow library call.
    #[inline(always)]
    fn add_product(self, a: Self, b: Self, has_fma: bool) -> Self {
        if has_fma || cfg!(target_arch = "aarch64") { a.mul_add(b, self) } else { self + a * b }
    }
}

impl Real for f32 {
    const KIND: Kind = Kind::Float;
    fn as_f64(self) -> f64 {
        self.into()
    }
    #[inline(always)]
    fn unless(self, blocked: bool) -> Self {
        Self::from_bits(self.to_bits() & u32::from(blocked).wrapping_sub(1))
    }
    fn stored_as(self, kind: Kind) -> Self {
        match kind {
            Kind::Half => half::f16::from_f32(self).into(),
            Kind::BFloat16 => half::bf16::from_f32(self).into(),
            _ => self,
        }
    }
}

impl Real for f64 {
    const KIND: Kind = Kind::Double;
    fn as_f64(self) -> f64 {
        self
    }
    #[inline(always)]
    fn unless(self, blocked: bool) -> Self {
        Self::from_bits(self.to_bits() & u64::from(blocked).wrapping_sub(1))
    }
    fn stored_as(self, _: Kind) -> Self {
        self
    }
}

/// Calls a function that is generic over [`Real`] with the one that serves `kind`.
macro_rules! with_real {
    ($kind:expr, $($function:ident)::+($($argument:expr),*)) => {
        if $kind == tch::Kind::Double { $($function)::+::<f64>($($argument),*) } else { $($function)::+::<f32>($($argument),*) }
    };
}
pub(crate) use with_real;

fn start_of<F: Real>(tensor: &Tensor) -> Result<(*mut F, usize)> {
    let (start, length) = (tensor.data_ptr().cast::<F>(), tensor.numel());
    if length == 0 {
        return Ok((std::ptr::dangling_mut(), 0));
    }
    let usable = tensor.device() == Device::Cpu && !start.is_null() && start.is_aligned();
    if usable { Ok((start, length)) } else { Err(Error::new("a tensor has no aligned data on the CPU")) }
}

/// A tensor's values in row-major order: its own memory if that has the type and order, else a copy.
pub struct Values<F> {
    _owner: Tensor,
    start: *mut F,
    length: usize,
}

impl<F: Real> Values<F> {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let owner = tensor.f_to_kind(F::KIND)?.f_contiguous()?;
        let (start, length) = start_of(&owner)?;
        Ok(Self { _owner: owner, start, length })
    }
}

// SAFETY: a shared reference gives only a slice that nothing writes to.
unsafe impl<F: Sync> Sync for Values<F> {}

impl<F> std::ops::Deref for Values<F> {
    type Target = [F];

    fn deref(&self) -> &[F] {
        // SAFETY: the owner is contiguous and of type `F`, and no operator writes to its inputs.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

/// A large output is fresh from the system, and faulting it in by small pages can cost more than computing it.
fn prefer_huge_pages(address: usize, bytes: usize) {
    const PAGE: usize = 2 << 20;
    let (start, end) = (address.next_multiple_of(PAGE), (address + bytes) / PAGE * PAGE);
    if bytes >= 8 * PAGE {
        // SAFETY: this advice changes no contents, and a refusal changes nothing at all.
        unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_HUGEPAGE) };
    }
}

/// Lets `write` set all of an output's values, in row-major order. The output must overlap no input.
/// If it is contiguous and of type `F`, `write` sees its present values.
pub fn fill<F: Real, T>(output: &mut Tensor, write: impl FnOnce(&mut [F]) -> Result<T>) -> Result<T> {
    let direct = output.f_kind()? == F::KIND && output.is_contiguous();
    let buffer =
        if direct { output.shallow_clone() } else { Tensor::f_empty(output.size(), (F::KIND, Device::Cpu))? };
    let (start, length) = start_of::<F>(&buffer)?;
    prefer_huge_pages(start.addr(), length * size_of::<F>());
    // SAFETY: the buffer is contiguous and of type `F`, for which any bits are valid; nothing else refers to it.
    let result = write(unsafe { std::slice::from_raw_parts_mut(start, length) })?;
    if !direct {
        output.f_copy_(&buffer)?;
    }
    Ok(result)
}

/// Sets an output's values from f64 sums.
pub fn assign(output: &mut Tensor, values: &[f64]) -> Result<()> {
    Ok(output.f_copy_(&Tensor::f_from_slice(values)?.f_view(&output.size()[..])?)?)
}

/// Calls `work(index, row)` for each row of `length` values, on several threads if that is worth their start.
pub fn for_each_row<F: Send>(
    values: &mut [F],
    length: usize,
    work: impl Fn(usize, &mut [F]) + Sync,
) -> Result<()> {
    let rows = (1usize << 15).div_ceil(length);
    parallel_for_each(values.chunks_mut(rows * length).enumerate(), |(task, values)| {
        values.chunks_mut(length).enumerate().for_each(|(i, row)| work(task * rows + i, row))
    })
}
