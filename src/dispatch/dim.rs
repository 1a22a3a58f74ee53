//! Sizes that may be symbolic, and tensors made from them.

use std::ffi::CStr;
use std::sync::Arc;
use std::{fmt, ops, ptr};

use smallvec::{SmallVec, smallvec};
use tch::{Kind, Tensor};

use crate::sys::ffi::{self, RawValue, Tag};
use crate::{Error, Result};

/// A size: a number, or a symbol while `torch.export` or `torch.compile` traces a model.
///
/// Arithmetic is checked. After an overflow the size is invalid, and its first use returns the error.
/// `/` rounds down.
///
/// ```
/// use tch_ops::dispatch::Dim;
/// assert_eq!(((Dim::from(7) - 3) / 2 + 1).get()?, 3);
/// assert!((Dim::from(i64::MAX) * 2).get().is_err());
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[derive(Clone)]
pub struct Dim(Repr);

#[derive(Clone)]
enum Repr {
    Known(i64),
    Symbolic(Arc<Symbol>),
    Invalid(Arc<Error>),
}

struct Symbol(ffi::Handle);

// SAFETY: a `c10::SymInt` is never changed, counts references atomically, and takes Python's lock itself.
unsafe impl Send for Symbol {}
// SAFETY: as above.
unsafe impl Sync for Symbol {}

impl Drop for Symbol {
    fn drop(&mut self) {
        // SAFETY: the bridge gave us this object, and it is freed once.
        unsafe { ffi::tch_ops_size_free(self.0) }
    }
}

impl Dim {
    /// The number. On a symbol this fixes the traced model to the present value, so shape rules avoid it.
    pub fn get(&self) -> Result<i64> {
        match self.0 {
            Repr::Known(value) => Ok(value),
            _ => self.symbolic(b'!', self)?.get(),
        }
    }

    /// Whether the two are equal. On symbols, the answer becomes a condition of the traced model.
    pub fn equals(&self, other: impl Into<Dim>) -> Result<bool> {
        Ok(self.apply(b'=', other.into(), |a, b| Some((a == b).into())).get()? != 0)
    }

    /// Whether `self < other`. On symbols, the answer becomes a condition of the traced model.
    pub fn is_below(&self, other: impl Into<Dim>) -> Result<bool> {
        Ok(self.apply(b'<', other.into(), |a, b| Some((a < b).into())).get()? != 0)
    }

    /// The larger of the two, which stays symbolic.
    pub fn max(&self, other: impl Into<Dim>) -> Dim {
        self.apply(b'M', other.into(), |a, b| Some(a.max(b)))
    }

    fn apply(&self, operation: u8, other: Dim, known: impl FnOnce(i64, i64) -> Option<i64>) -> Dim {
        let result = match (&self.0, &other.0) {
            (&Repr::Known(a), &Repr::Known(b)) => known(a, b).map(Dim::from).ok_or_else(|| {
                Error::new(format_args!("the size {a} {} {b} overflows", char::from(operation)))
            }),
            _ => self.symbolic(operation, &other),
        };
        result.unwrap_or_else(|error| Dim(Repr::Invalid(error.into())))
    }

    fn symbolic(&self, operation: u8, other: &Dim) -> Result<Dim> {
        let mut result = RawValue::default();
        // SAFETY: both operands outlive the call, and the result comes fresh from the bridge.
        unsafe {
            ffi::tch_ops_size_apply(operation, &self.as_raw()?, &other.as_raw()?, &mut result).check()?;
            Ok(Dim::from_raw(result))
        }
    }

    /// The result borrows from `self`.
    pub(crate) fn as_raw(&self) -> Result<RawValue> {
        match &self.0 {
            Repr::Known(value) => Ok(RawValue::of_int(*value)),
            Repr::Symbolic(symbol) => {
                Ok(RawValue { tag: Tag::SymInt, pointer: symbol.0, ..RawValue::default() })
            }
            Repr::Invalid(error) => Err(Error::clone(error)),
        }
    }

    pub(crate) fn all_as_raw(dims: &[Dim]) -> Result<SmallVec<[RawValue; 6]>> {
        dims.iter().map(Dim::as_raw).collect()
    }

    /// # Safety
    /// The bridge wrote `raw` as an integer, and it is converted only once.
    pub(crate) unsafe fn from_raw(raw: RawValue) -> Dim {
        match raw.tag {
            Tag::SymInt => Dim(Repr::Symbolic(Arc::new(Symbol(raw.pointer.cast_mut())))),
            _ => raw.integer.into(),
        }
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Dim(Repr::Known(value))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

fn floor_divide(a: i64, b: i64) -> Option<i64> {
    Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $symbol:literal $known:expr;)*) => {$(
        impl<T: Into<Dim>> ops::$trait<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.apply($symbol, other.into(), $known)
            }
        }
        impl<T: Into<Dim>> ops::$trait<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.apply($symbol, other.into(), $known)
            }
        }
    )*};
}

arithmetic! {
    Add add b'+' i64::checked_add;
    Sub sub b'-' i64::checked_sub;
    Mul mul b'*' i64::checked_mul;
    Div div b'/' floor_divide;
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Known(value) => write!(f, "{value}"),
            Repr::Invalid(_) => f.write_str("invalid"),
            Repr::Symbolic(symbol) => {
                let mut text = ptr::null_mut();
                // SAFETY: the symbol is live; on success `text` is a C string that is ours to free.
                unsafe {
                    if ffi::tch_ops_size_describe(symbol.0, &mut text).check().is_err() {
                        return f.write_str("?");
                    }
                    let written = f.write_str(&CStr::from_ptr(text).to_string_lossy());
                    ffi::tch_ops_error_free(text);
                    written
                }
            }
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Every call reads several shapes, so the usual ranks are spared an allocation.
pub(crate) type Dims = SmallVec<[Dim; 6]>;

fn extents(tensor: &Tensor, strides: bool) -> Result<Dims> {
    if !tensor.defined() {
        return Err(Error::new("the tensor is undefined"));
    }
    let mut values: SmallVec<[_; 6]> = smallvec![RawValue::default(); tensor.dim()];
    // SAFETY: the bridge writes as many fresh integers as there is room for, and each is converted once.
    unsafe {
        ffi::tch_ops_tensor_extents(tensor.as_ptr(), strides, values.as_mut_ptr(), values.len()).check()?;
        Ok(values.iter().map(|&raw| Dim::from_raw(raw)).collect())
    }
}

/// [`shape`] as [`Dims`].
pub(crate) fn sizes(tensor: &Tensor) -> Result<Dims> {
    extents(tensor, false)
}

/// [`strides`] as [`Dims`].
pub(crate) fn steps(tensor: &Tensor) -> Result<Dims> {
    extents(tensor, true)
}

/// A tensor's sizes. Unlike `Tensor::size`, this keeps symbolic ones symbolic.
pub fn shape(tensor: &Tensor) -> Result<Vec<Dim>> {
    sizes(tensor).map(Dims::into_vec)
}

/// A tensor's strides, keeping symbolic ones symbolic.
pub fn strides(tensor: &Tensor) -> Result<Vec<Dim>> {
    steps(tensor).map(Dims::into_vec)
}

/// Whether two shapes have the same rank and sizes.
pub fn same_shape(a: &[Dim], b: &[Dim]) -> Result<bool> {
    a.iter().zip(b).try_fold(a.len() == b.len(), |same, (a, b)| Ok(same && a.equals(b)?))
}

fn allocate(like: &Tensor, shape: &[Dim], strides: Option<&[Dim]>, kind: Kind) -> Result<Tensor> {
    let (sizes, strides) = (Dim::all_as_raw(shape)?, strides.map(Dim::all_as_raw).transpose()?);
    let strides = strides.as_ref().map_or(ptr::null(), |strides| strides.as_ptr());
    let (kind, mut result) = (ffi::kind_code(kind)?, ptr::null_mut());
    // SAFETY: callers give as many strides as sizes, and the new tensor is ours.
    unsafe {
        ffi::tch_ops_tensor_empty(like.as_ptr(), kind, sizes.as_ptr(), strides, sizes.len(), &mut result)
            .check()?;
        Ok(Tensor::from_ptr(result))
    }
}

/// A contiguous, uninitialised tensor on the device of `like`, which may be Meta.
pub fn empty(like: &Tensor, shape: &[Dim], kind: Kind) -> Result<Tensor> {
    allocate(like, shape, None, kind)
}

/// Like [`empty`], with the axes laid out in memory in `order`, outermost first.
/// Channels-last is `[0, 2, 3, 1]`.
pub fn empty_in_order(like: &Tensor, shape: &[Dim], order: &[usize], kind: Kind) -> Result<Tensor> {
    let rank = shape.len();
    if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
        return Err(Error::argument(
            "order",
            format_args!("each of {rank} axes once"),
            format_args!("{order:?}"),
        ));
    }
    let mut strides: Dims = smallvec![Dim::from(1); rank];
    for pair in order.windows(2).rev() {
        strides[pair[0]] = &strides[pair[1]] * shape[pair[1]].max(1);
    }
    allocate(like, shape, Some(&strides), kind)
}
