//! Operators that compute no tensor, and read or change the library's state.

use std::ffi::c_void;

use super::handle::c_string;
use super::{Args, Handle, Stack, Value};
use crate::Result;
use crate::sys::Status;
use crate::sys::ffi;

pub(crate) struct Command {
    pub schema: &'static str,
    /// Gives the schema's one result, if it has one.
    pub run: fn(&Args) -> Result<Option<Value>>,
}

impl Command {
    fn name(&self) -> &'static str {
        self.schema.split('(').next().unwrap_or_default()
    }

    /// Changes nothing if the same schema is registered already.
    pub fn register(&'static self) -> Result<()> {
        let schema = c_string(self.schema)?;
        // SAFETY: `run` reads the pointer as a `Command`, and this one lives for ever.
        unsafe { ffi::tch_ops_command_register(schema.as_ptr(), run, std::ptr::from_ref(self).cast()) }
            .check()
    }

    /// Through the dispatcher, so that with several copies of this crate in a process one holds the state.
    pub fn call(&self, arguments: &[Value]) -> Result<Option<Value>> {
        Ok(Handle::find(self.name())?.call(arguments)?.pop())
    }
}

extern "C" fn run(command: *const c_void, stack: *mut c_void) -> Status {
    // SAFETY: `register` gave the bridge a static `Command`, and the stack is lent for this call.
    let (command, mut stack) = unsafe { (&*command.cast::<Command>(), Stack::borrow(stack)) };
    Status::of(command.name(), || {
        let names = Handle::find(command.name())?.argument_names.clone();
        let args = Args { values: stack.take_last(names.len())?, names };
        (command.run)(&args)?.map_or(Ok(()), |result| stack.push(&result))
    })
}
