//! Calls through libtorch's dispatcher.

use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use tch::Tensor;

use super::{Stack, Value};
use crate::sys::ffi;

use crate::{Error, Result};

/// An operator that libtorch's dispatcher knows: ours, a user's, a loaded library's or libtorch's own.
///
/// ```
/// use tch_ops::dispatch::Handle;
/// let x = tch::Tensor::from_slice(&[1.0, 2.0]);
/// let y = Handle::find("aten::add.Tensor")?.call_for_tensor(&[(&x).into(), (&x).into()])?;
/// assert_eq!(y.double_value(&[1]), 4.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct Handle {
    pub(super) raw: ffi::Handle,
    pub(super) argument_names: Arc<[String]>,
}

// SAFETY: an `OperatorHandle` is an unchanging pointer into the dispatcher, which any thread may call.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub(crate) fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::new(format_args!("{text:?} contains a zero byte")))
}

impl Handle {
    /// Looks up `namespace::name` or `namespace::name.overload`.
    pub fn find(name: &str) -> Result<Self> {
        let (name, overload) = name.split_once('.').unwrap_or((name, ""));
        let (name, overload) = (c_string(name)?, c_string(overload)?);
        let (mut raw, mut names) = (ptr::null_mut(), Stack::new());
        // SAFETY: the strings and the stack outlive the call.
        unsafe { ffi::tch_ops_operator_find(name.as_ptr(), overload.as_ptr(), &mut raw, names.raw()) }
            .check()?;
        let text = |value| if let Value::Str(text) = value { Some(text) } else { None };
        Ok(Self { raw, argument_names: names.take_all()?.into_iter().filter_map(text).collect() })
    }

    /// Calls the operator with its arguments in the schema's order. Trailing defaults may be left out.
    pub fn call(&self, arguments: &[Value]) -> Result<Vec<Value>> {
        let mut stack = stack_of(arguments)?;
        // SAFETY: the handle and the stack are live.
        unsafe { ffi::tch_ops_operator_complete(self.raw, stack.raw()) }.check()?;
        self.run(stack)
    }

    /// [`call`](Self::call) for an operator that returns one tensor.
    pub fn call_for_tensor(&self, arguments: &[Value]) -> Result<Tensor> {
        let [tensor] = exactly(flatten(self.call(arguments)?))?;
        Ok(tensor)
    }

    /// The quick call, for arguments that are known to be complete and of the right types.
    pub(crate) fn call_complete(&self, arguments: &[Value]) -> Result<Vec<Tensor>> {
        self.run(stack_of(arguments)?).map(flatten)
    }

    fn run(&self, mut stack: Stack) -> Result<Vec<Value>> {
        // SAFETY: the handle and the stack are live, and the bridge checks the number of arguments.
        unsafe { ffi::tch_ops_operator_call(self.raw, stack.raw()) }.check()?;
        stack.take_all()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: `find` made this object, and it is freed once. The operator stays registered.
        unsafe { ffi::tch_ops_operator_free(self.raw) }
    }
}

pub(super) fn stack_of(values: &[Value]) -> Result<Stack> {
    let mut stack = Stack::new();
    values.iter().try_for_each(|value| stack.push(value))?;
    Ok(stack)
}

fn flatten(values: Vec<Value>) -> Vec<Tensor> {
    let mut tensors = Vec::with_capacity(values.len().max(4));
    for value in values {
        match value {
            Value::Tensor(tensor) => tensors.push(tensor),
            other => tensors.extend(other.into_tensors()),
        }
    }
    tensors
}

pub(crate) fn exactly<const N: usize>(tensors: Vec<Tensor>) -> Result<[Tensor; N]> {
    tensors
        .try_into()
        .map_err(|got: Vec<_>| Error::new(format_args!("expected {N} output tensors, got {}", got.len())))
}
