//! Stands in front of libtorch's kernel for one of its own operators.

use std::ffi::c_void;
use std::sync::Arc;

use tch::Tensor;

use super::handle::stack_of;
use super::{Args, Handle, Stack, Value};
use crate::Result;
use crate::sys::Status;
use crate::sys::ffi::{self, Stage};

/// An operator's outputs, with `None` for those that nobody asked for.
pub(crate) type Outputs = Vec<Option<Tensor>>;

pub(crate) trait Override: Sync {
    /// `None` leaves the call to libtorch.
    fn serve(&'static self, call: &Intercepted) -> Option<Outputs>;
}

struct Registered {
    server: &'static dyn Override,
    argument_names: Arc<[String]>,
}

/// A call on its way to libtorch's kernel.
pub(crate) struct Intercepted<'a> {
    stack: &'a Stack,
    original: *const c_void,
    argument_names: &'a Arc<[String]>,
}

impl Intercepted<'_> {
    /// Words that are equal for calls that differ only in values, addresses and floats. It allocates nothing.
    /// `None` if they do not fit.
    pub fn signature<'a>(&self, room: &'a mut [i64]) -> Option<&'a [i64]> {
        let mut length = room.len();
        // SAFETY: both pointers are those of the running call, and the bridge writes at most `length` words.
        unsafe {
            ffi::tch_ops_override_signature(
                self.original,
                self.stack.as_ptr(),
                room.as_mut_ptr(),
                &mut length,
            )
        }
        .check()
        .ok()?;
        room.get(..length)
    }

    pub fn args(&self) -> Result<Args> {
        Ok(Args {
            values: self.stack.read_last(self.argument_names.len())?,
            names: self.argument_names.clone(),
        })
    }

    /// libtorch's outputs for this call with one argument replaced.
    pub fn run_original(&self, name: &str, value: Value) -> Result<Outputs> {
        let mut args = self.args()?;
        let position = args.position(name)?;
        args.values[position] = value;
        let mut stack = stack_of(&args.values)?;
        // SAFETY: the kernel lives as long as the running call, and the bridge checks the number of arguments.
        unsafe { ffi::tch_ops_override_call_original(self.original, stack.raw()) }.check()?;
        Ok(stack.take_all()?.into_iter().map(|value| value.into_tensors().pop()).collect())
    }
}

extern "C" fn serve(
    state: *const c_void,
    stack: *mut c_void,
    original: *const c_void,
    is_served: &mut bool,
) -> Status {
    // SAFETY: `register_override` gave the bridge a static `Registered`, and the stack is lent for this call.
    let (registered, mut stack) = unsafe { (&*state.cast::<Registered>(), Stack::borrow(stack)) };
    Status::of("tch-ops", || {
        let call = Intercepted { stack: &stack, original, argument_names: &registered.argument_names };
        let Some(outputs) = registered.server.serve(&call) else { return Ok(()) };
        *is_served = true;
        stack.drop_last(registered.argument_names.len());
        outputs.into_iter().try_for_each(|output| stack.push(&output.into()))
    })
}

/// Gives `server` each call of the operator on this device, below autograd and autocast, for good.
pub(crate) fn register_override(operator: &str, device: Stage, server: &'static dyn Override) -> Result<()> {
    let handle = Handle::find(operator)?;
    let state = Box::leak(Box::new(Registered { server, argument_names: handle.argument_names.clone() }));
    // SAFETY: `serve` reads the state as a `Registered`, and this one lives for ever.
    unsafe { ffi::tch_ops_override_register(handle.raw, device, serve, std::ptr::from_ref(state).cast()) }
        .check()
}
