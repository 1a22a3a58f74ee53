//! The Rust side of `csrc/bridge/recording.cpp`: what an operator's backward pass knows of its call.

use std::ffi::c_void;
use std::ops::Range;

use smallvec::SmallVec;
use tch::Tensor;

use super::backward::{Backward, Saves};
use super::operator::Definition;
use super::{Args, Dim, Stack, Value, check_gradient_shape, sizes};

use crate::sys::Status;
use crate::sys::ffi::Record;

use crate::{Error, Result};

/// The tensors of an argument, as places among all inputs.
struct Argument {
    inputs: Range<usize>,
    is_list: bool,
    is_saved: bool,
}

/// Everything but the tensors, which libtorch keeps.
pub(super) struct Call {
    definition: &'static Definition,
    plain: Args,
    arguments: SmallVec<[Argument; 8]>,
    /// The inputs' shapes, one after the other, and where each ends.
    sizes: SmallVec<[Dim; 12]>,
    shape_ends: SmallVec<[usize; 6]>,
    saved_inputs: SmallVec<[usize; 6]>,
    pub saves: Saves,
}

impl Call {
    fn new(definition: &'static Definition, args: Args) -> Result<Box<Self>> {
        let saves = (definition.saves)(&args)?;
        let mut call = Box::new(Self {
            definition,
            plain: args,
            arguments: SmallVec::new(),
            sizes: SmallVec::new(),
            shape_ends: SmallVec::new(),
            saved_inputs: SmallVec::new(),
            saves,
        });
        for value in &mut call.plain.values {
            let (start, is_list) = (call.shape_ends.len(), matches!(value, Value::Tensors(_)));
            for tensor in value.tensors() {
                call.sizes.extend(sizes(tensor)?);
                call.shape_ends.push(call.sizes.len());
            }
            call.arguments.push(Argument { inputs: start..call.shape_ends.len(), is_list, is_saved: false });
            if matches!(value, Value::Tensor(_) | Value::Tensors(_)) {
                *value = Value::None;
            }
        }
        for name in call.saves.arguments() {
            call.arguments[call.plain.position(name)?].is_saved = true;
        }
        let saved = call.arguments.iter().filter(|argument| argument.is_saved);
        call.saved_inputs.extend(saved.flat_map(|argument| argument.inputs.clone()));
        Ok(call)
    }

    pub fn inputs_of(&self, name: &str) -> Result<Range<usize>> {
        Ok(self.arguments[self.plain.position(name)?].inputs.clone())
    }

    pub fn is_list(&self, name: &str) -> Result<bool> {
        Ok(self.arguments[self.plain.position(name)?].is_list)
    }

    pub fn shape(&self, input: usize) -> &[Dim] {
        &self.sizes[input.checked_sub(1).map_or(0, |before| self.shape_ends[before])..self.shape_ends[input]]
    }

    fn backward(&self, mut stack: Stack, needed: &[bool]) -> Result<()> {
        let as_tensor = |value| if let Value::Tensor(tensor) = value { Some(tensor) } else { None };
        let mut tensors = stack.take_all()?.into_iter().map(as_tensor);
        let value = |(argument, plain): (&Argument, &Value)| {
            let mut own =
                tensors.by_ref().take(if argument.is_saved { argument.inputs.len() } else { 0 }).flatten();
            if argument.is_saved && argument.is_list {
                Value::Tensors(own.collect())
            } else {
                own.next().map_or_else(|| plain.plain_copy(), Value::Tensor)
            }
        };
        let values = self.arguments.iter().zip(&self.plain.values).map(value).collect();
        let rest: SmallVec<[Option<Tensor>; 6]> = tensors.collect();
        let (outputs, grads) = rest
            .split_at_checked(self.saves.outputs.len())
            .ok_or_else(|| Error::new("lost a saved tensor"))?;

        let (args, results) =
            (Args { names: self.plain.names.clone(), values }, needed.iter().map(|_| None).collect());
        let mut pass = Backward { call: self, args, outputs, grads, needed, results };
        (self.definition.backward)(&mut pass)?;
        pass.results.iter().enumerate().try_for_each(|(input, result)| {
            check_gradient_shape(input, result.as_ref(), self.shape(input))?;
            match result {
                Some(gradient) => stack.push_tensor(gradient),
                None => stack.push(&Value::None),
            }
        })
    }
}

pub(super) extern "C" fn record(
    definition: *const c_void,
    stack: *mut c_void,
    record: *mut Record,
) -> Status {
    // SAFETY: `register` gave the bridge a static `Definition`, and the stack is lent for this call.
    let (definition, stack) = unsafe { (&*definition.cast::<Definition>(), Stack::borrow(stack)) };
    Status::of(definition.name(), || {
        let names = definition.handle()?.argument_names.clone();
        let args = Args { values: stack.read_last(names.len())?, names };
        let raw = Box::into_raw(Call::new(definition, args)?);
        // SAFETY: the box lives until the bridge drops it, and is never changed.
        let call = unsafe { &*raw };
        let [saved_inputs, saved_outputs, constant_outputs] =
            [&call.saved_inputs[..], &call.saves.outputs, &call.saves.constant_outputs].map(Into::into);
        // SAFETY: the bridge lends the record for this call.
        unsafe { record.write(Record { call: raw.cast(), saved_inputs, saved_outputs, constant_outputs }) };
        Ok(())
    })
}

pub(super) extern "C" fn backward(call: *const c_void, stack: *mut c_void, needed: *const bool) -> Status {
    // SAFETY: `call` is the box of `record`; the bridge lends the stack, and a flag for each input.
    let (call, stack, needed) = unsafe {
        let call = &*call.cast::<Call>();
        (call, Stack::borrow(stack), std::slice::from_raw_parts(needed, call.shape_ends.len()))
    };
    Status::of(call.definition.name(), || call.backward(stack, needed))
}

pub(super) extern "C" fn drop_call(call: *mut c_void) {
    // SAFETY: `call` is the box of `record`, which the bridge drops once.
    drop(unsafe { Box::from_raw(call.cast::<Call>()) });
}
