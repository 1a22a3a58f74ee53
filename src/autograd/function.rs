//! Autograd functions written in Rust.

use std::borrow::Borrow;
use std::ffi::c_void;

use tch::Tensor;

use crate::sys::ffi::{self, FunctionTable};

use crate::dispatch::{Dim, Stack, Value, check_gradient_shape, exactly, shape};
use crate::sys::{self, Status};
use crate::{Error, Result};

/// A function with its own backward pass.
///
/// The value itself is the state of one call: it is moved into the graph by [`apply`](Self::apply), and
/// dropped once, with the graph. Keep inputs and outputs in the [`Context`] instead: there an edit in place
/// is detected, and an output does not keep its own graph alive.
///
/// An error or a panic in either pass comes back as an `Err` from the call that ran it.
///
/// ```
/// use tch::Tensor;
/// use tch_ops::Result;
/// use tch_ops::autograd::{Context, Function};
///
/// /// Rounds, but lets the gradient through.
/// struct StraightThrough;
///
/// impl Function for StraightThrough {
///     fn forward(&mut self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
///         Ok(vec![inputs[0].round()])
///     }
///     fn backward(&mut self, _: &Context, grads: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
///         Ok(vec![Some(grads[0].shallow_clone())])
///     }
/// }
///
/// let x = Tensor::from(2.4).set_requires_grad(true);
/// (StraightThrough.apply_one(&[&x])? * 3.0).backward();
/// assert_eq!(x.grad().double_value(&[]), 3.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub trait Function: Send + 'static {
    /// Computes the outputs, with gradients off. It must not edit an input that requires a gradient.
    fn forward(&mut self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Turns one gradient per output (zeros for an unused one) into one per input, of that input's shape.
    /// `None` stands for zero, or for a gradient that is not needed.
    ///
    /// It may run never, several times, and on another thread. Under `create_graph` it runs with gradients on,
    /// and so yields the second derivative.
    fn backward(&mut self, context: &Context, grads: &[Tensor]) -> Result<Vec<Option<Tensor>>>;

    /// The name in error messages.
    fn name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }

    /// Runs the function, and records it for the backward pass.
    ///
    /// It is an error while tracing, since a model file cannot hold Rust code: use an
    /// [`Operator`](crate::dispatch::Operator) there.
    fn apply<T: Borrow<Tensor>>(self, inputs: &[T]) -> Result<Vec<Tensor>>
    where
        Self: Sized,
    {
        if sys::is_tracing() {
            return Err(
                Error::new("an autograd function cannot be traced; register an operator").within(self.name())
            );
        }
        record(self, inputs.iter().map(|input| input.borrow().shallow_clone()).collect())
    }

    /// [`apply`](Self::apply) for a function with one output.
    fn apply_one<T: Borrow<Tensor>>(self, inputs: &[T]) -> Result<Tensor>
    where
        Self: Sized,
    {
        let name = self.name();
        let [output] = exactly(self.apply(inputs)?).map_err(|error| error.within(name))?;
        Ok(output)
    }
}

/// What libtorch keeps between the two passes of a [`Function`].
#[derive(Debug, Default)]
pub struct Context {
    saved: Vec<Tensor>,
    constant_outputs: Vec<usize>,
    once_differentiable: bool,
    needed: Vec<bool>,
}

impl Context {
    /// Keeps a tensor for the backward pass, which fails if the tensor was edited in place meanwhile.
    ///
    /// A floating tensor that is neither an input nor an output has no history, so saving one makes the
    /// function [once differentiable](Self::mark_once_differentiable).
    pub fn save(&mut self, tensor: &Tensor) {
        self.saved.push(tensor.shallow_clone());
    }

    /// The saved tensors, in the order of saving.
    pub fn saved(&self) -> &[Tensor] {
        &self.saved
    }

    /// Whether this input needs a gradient.
    pub fn needs_grad(&self, input: usize) -> bool {
        self.needed.get(input) == Some(&true)
    }

    /// Declares that this output has no gradient.
    pub fn mark_non_differentiable(&mut self, output: usize) {
        self.constant_outputs.push(output);
    }

    /// Makes `create_graph` an error, for a backward pass that autograd cannot follow.
    pub fn mark_once_differentiable(&mut self) {
        self.once_differentiable = true;
    }
}

struct Node {
    function: Box<dyn Function>,
    /// Emptied by the forward pass.
    inputs: Vec<Tensor>,
    input_shapes: Vec<Vec<Dim>>,
    grad_enabled: bool,
    once_differentiable: bool,
}

impl Node {
    fn forward(&mut self, mut stack: Stack) -> Result<()> {
        let inputs = std::mem::take(&mut self.inputs);
        let needed = inputs.iter().map(|input| self.grad_enabled && input.requires_grad()).collect();
        let mut context = Context { needed, ..Context::default() };
        let outputs = self.function.forward(&mut context, &inputs)?;
        if let Some(index) = outputs.iter().position(|output| !output.defined()) {
            return Err(Error::new(format_args!("output {index} is undefined")));
        }
        if let Some(index) = context.constant_outputs.iter().find(|&&index| index >= outputs.len()) {
            return Err(Error::new(format_args!("has no output {index} to mark as non-differentiable")));
        }
        let lacks_history = |saved: &Tensor| {
            let mut own = inputs.iter().chain(&outputs);
            !own.any(|tensor| ffi::is_same_tensor(tensor, saved))
                && saved.defined()
                && saved.is_floating_point()
        };
        self.once_differentiable = context.once_differentiable || context.saved.iter().any(lacks_history);

        stack.push(&Value::Tensors(outputs))?;
        stack.push(&Value::Tensors(context.saved))?;
        stack
            .push(&Value::Ints(context.constant_outputs.iter().map(|&index| (index as i64).into()).collect()))
    }

    fn backward(&mut self, mut stack: Stack) -> Result<()> {
        if self.once_differentiable && sys::is_grad_enabled() {
            return Err(Error::new(
                "has no second derivative: it is marked so, or saved a tensor that is no input or output",
            ));
        }
        let read =
            |index| stack.read_tensors(index).map(|all| all.into_iter().map(Option::unwrap_or_default));
        let (saved, grads): (Vec<_>, Vec<_>) = (read(0)?.collect(), read(1)?.collect());
        let Value::Ints(flags) = stack.read(2)? else { unreachable!("the bridge pushes a list of flags") };
        let needed = flags.iter().map(|flag| flag.equals(1)).collect::<Result<_>>()?;
        stack.drop_last(3);

        let context = Context { saved, needed, ..Context::default() };
        let results = self.function.backward(&context, &grads)?;
        if results.len() != self.input_shapes.len() {
            let (got, expected) = (results.len(), self.input_shapes.len());
            return Err(Error::new(format_args!("backward returned {got} gradients, expected {expected}")));
        }
        for (index, (result, expected)) in results.iter().zip(&self.input_shapes).enumerate() {
            check_gradient_shape(index, result.as_ref(), expected)?;
        }
        stack.push_tensors(results.iter().map(Option::as_ref))
    }
}

fn run_pass(state: *mut c_void, stack: *mut c_void, pass: fn(&mut Node, Stack) -> Result<()>) -> Status {
    // SAFETY: `state` is the box of `record`; libtorch locks a node while it runs, and lends the stack.
    let (node, stack) = unsafe { (&mut *state.cast::<Node>(), Stack::borrow(stack)) };
    Status::of(node.function.name(), || pass(node, stack))
}

extern "C" fn forward(state: *mut c_void, stack: *mut c_void) -> Status {
    run_pass(state, stack, Node::forward)
}

extern "C" fn backward(state: *mut c_void, stack: *mut c_void) -> Status {
    run_pass(state, stack, Node::backward)
}

extern "C" fn drop_node(state: *mut c_void) {
    // SAFETY: `state` is the box of `record`, which the bridge drops once.
    let node = unsafe { Box::from_raw(state.cast::<Node>()) };
    // A destructor has nobody to report to; the panic hook has printed the message.
    let _ = sys::without_panic(|| {
        drop(node);
        Ok(())
    });
}

fn record(function: impl Function, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let input_shapes =
        inputs.iter().map(shape).collect::<Result<_>>().map_err(|e| e.within(function.name()))?;
    let mut stack = Stack::new();
    stack.push_tensors(inputs.iter().map(Some))?;
    let (function, grad_enabled) = (Box::new(function), sys::is_grad_enabled());
    let node = Box::new(Node { function, inputs, input_shapes, grad_enabled, once_differentiable: false });
    let table = FunctionTable { forward: Some(forward), backward: Some(backward), drop: Some(drop_node) };
    // SAFETY: the table's functions read the state as a `Node`, and the bridge takes over the box.
    unsafe { ffi::tch_ops_function_apply(Box::into_raw(node).cast(), &table, stack.raw()) }.check()?;
    Ok(stack.read(0)?.into_tensors())
}
