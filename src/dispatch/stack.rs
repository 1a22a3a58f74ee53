//! Moves [`Value`]s on and off libtorch's argument stack.

use std::ffi::c_void;
use std::ptr;

use tch::Tensor;

use super::{Dim, Value};
use crate::sys::ffi::{self, RawValue, Tag};
use crate::{Error, Result};

impl RawValue {
    pub(super) fn of_int(integer: i64) -> Self {
        Self { tag: Tag::Int, integer, ..Self::default() }
    }

    fn of_bool(flag: bool) -> Self {
        Self { tag: Tag::Bool, ..Self::of_int(flag.into()) }
    }

    fn of_float(real: f64) -> Self {
        Self { tag: Tag::Float, real, ..Self::default() }
    }

    fn of_tensor(tensor: &Tensor) -> Self {
        Self { tag: Tag::Tensor, pointer: tensor.as_ptr().cast(), ..Self::default() }
    }

    fn of_slice<T>(tag: Tag, elements: &[T]) -> Self {
        Self { tag, integer: elements.len() as i64, real: 0.0, pointer: elements.as_ptr().cast() }
    }

    /// # Safety
    /// The bridge wrote `self`, and it is converted only once.
    unsafe fn into_tensor(self) -> Option<Tensor> {
        // SAFETY: a tensor that the bridge wrote is ours to free.
        (self.tag == Tag::Tensor).then(|| unsafe { Tensor::from_ptr(self.pointer.cast_mut().cast()) })
    }
}

pub(crate) struct Stack {
    raw: *mut c_void,
    owned: bool,
}

impl Stack {
    pub fn new() -> Self {
        Self { raw: ffi::tch_ops_stack_new(12), owned: true }
    }

    /// # Safety
    /// `raw` is a live stack that nothing else uses while the result exists.
    pub unsafe fn borrow(raw: *mut c_void) -> Self {
        Self { raw, owned: false }
    }

    pub fn raw(&mut self) -> *mut c_void {
        self.raw
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.raw
    }

    fn push_raw(&mut self, value: RawValue) -> Result<()> {
        // SAFETY: every caller in this file keeps what `value` points to alive for this call.
        unsafe { ffi::tch_ops_stack_push(self.raw, &value) }.check()
    }

    /// `None` becomes an undefined tensor.
    pub fn push_tensors<'a>(&mut self, tensors: impl IntoIterator<Item = Option<&'a Tensor>>) -> Result<()> {
        let elements: Vec<_> =
            tensors.into_iter().map(|t| t.map(RawValue::of_tensor).unwrap_or_default()).collect();
        self.push_raw(RawValue::of_slice(Tag::Tensors, &elements))
    }

    pub fn push_tensor(&mut self, tensor: &Tensor) -> Result<()> {
        self.push_raw(RawValue::of_tensor(tensor))
    }

    pub fn push(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::None => self.push_raw(RawValue::default()),
            Value::Bool(flag) => self.push_raw(RawValue::of_bool(*flag)),
            Value::Bools(flags) => {
                let elements: Vec<_> = flags.iter().copied().map(RawValue::of_bool).collect();
                self.push_raw(RawValue::of_slice(Tag::Bools, &elements))
            }
            Value::Int(dim) => self.push_raw(dim.as_raw()?),
            Value::Float(real) => self.push_raw(RawValue::of_float(*real)),
            Value::Str(text) => self.push_raw(RawValue::of_slice(Tag::Str, text.as_bytes())),
            Value::Tensor(tensor) => self.push_tensor(tensor),
            Value::Ints(dims) => self.push_raw(RawValue::of_slice(Tag::Ints, &Dim::all_as_raw(dims)?)),
            Value::Floats(reals) => {
                let elements: Vec<_> = reals.iter().copied().map(RawValue::of_float).collect();
                self.push_raw(RawValue::of_slice(Tag::Floats, &elements))
            }
            Value::Tensors(tensors) => self.push_tensors(tensors.iter().map(Some)),
        }
    }

    fn read_raw(&self, index: usize, element: i64) -> Result<RawValue> {
        let mut value = RawValue::default();
        // SAFETY: the stack is live, and the bridge checks both indices.
        unsafe { ffi::tch_ops_stack_read(self.raw, index, element, &mut value) }.check()?;
        Ok(value)
    }

    fn read_list<T>(&self, index: usize, length: i64, convert: impl Fn(RawValue) -> T) -> Result<Vec<T>> {
        // Collecting results would grow the vector step by step.
        let mut list = Vec::with_capacity(length as usize);
        for element in 0..length {
            list.push(convert(self.read_raw(index, element)?));
        }
        Ok(list)
    }

    /// Reads a list of tensors in which undefined ones stand for `None`.
    pub fn read_tensors(&self, index: usize) -> Result<Vec<Option<Tensor>>> {
        // SAFETY: each element comes fresh from the bridge.
        self.read_list(index, self.read_raw(index, -1)?.integer, |raw| unsafe { raw.into_tensor() })
    }

    /// An undefined tensor is read as [`Value::None`].
    pub fn read(&self, index: usize) -> Result<Value> {
        let raw = self.read_raw(index, -1)?;
        // SAFETY: each raw value comes fresh from the bridge and is converted once, as its tag says.
        // A string's bytes belong to the stack, which is not changed meanwhile.
        unsafe {
            Ok(match raw.tag {
                Tag::None | Tag::Tensor => raw.into_tensor().map_or(Value::None, Value::Tensor),
                Tag::Bool => Value::Bool(raw.integer != 0),
                Tag::Int | Tag::SymInt => Value::Int(Dim::from_raw(raw)),
                Tag::Float => Value::Float(raw.real),
                Tag::Str => {
                    let bytes = &*ptr::slice_from_raw_parts(raw.pointer.cast::<u8>(), raw.integer as usize);
                    Value::Str(String::from_utf8_lossy(bytes).into_owned())
                }
                Tag::Ints => Value::Ints(self.read_list(index, raw.integer, |raw| Dim::from_raw(raw))?),
                Tag::Bools => Value::Bools(self.read_list(index, raw.integer, |raw| raw.integer != 0)?),
                Tag::Floats => Value::Floats(self.read_list(index, raw.integer, |raw| raw.real)?),
                Tag::Tensors => {
                    let tensors: Option<_> = self.read_tensors(index)?.into_iter().collect();
                    Value::Tensors(tensors.ok_or_else(|| Error::new("a list holds an undefined tensor"))?)
                }
            })
        }
    }

    fn len(&self) -> usize {
        // SAFETY: the stack is live.
        unsafe { ffi::tch_ops_stack_length(self.raw) }
    }

    pub fn read_last(&self, count: usize) -> Result<Vec<Value>> {
        let (mut values, end) = (Vec::with_capacity(count), self.len());
        for index in end.saturating_sub(count)..end {
            values.push(self.read(index)?);
        }
        Ok(values)
    }

    pub fn take_last(&mut self, count: usize) -> Result<Vec<Value>> {
        let values = self.read_last(count);
        self.drop_last(count);
        values
    }

    pub fn take_all(&mut self) -> Result<Vec<Value>> {
        self.take_last(self.len())
    }

    pub fn drop_last(&mut self, count: usize) {
        // SAFETY: the stack is live, and nothing borrows from it.
        unsafe { ffi::tch_ops_stack_truncate(self.raw, self.len().saturating_sub(count)) }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: `new` made this stack, and it is freed once.
            unsafe { ffi::tch_ops_stack_free(self.raw) }
        }
    }
}
