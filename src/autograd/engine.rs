//! Backward passes that start from supplied gradients.

use std::borrow::Borrow;

use tch::Tensor;

use crate::Result;
use crate::dispatch::Stack;
use crate::dispatch::{same_shape, shape};
use crate::error::require;
use crate::sys::ffi;

/// What becomes of the graph in a backward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Retain {
    /// Its saved tensors are freed.
    #[default]
    Nothing,
    /// It is kept for another pass: PyTorch's `retain_graph`.
    Graph,
    /// It is kept, and the pass is itself recorded for higher derivatives: PyTorch's `create_graph`.
    HigherOrder,
}

fn run<O, G, I>(outputs: &[O], grads: &[G], inputs: &[I], retain: Retain) -> Result<Vec<Option<Tensor>>>
where
    O: Borrow<Tensor>,
    G: Borrow<Tensor>,
    I: Borrow<Tensor>,
{
    let count = outputs.len();
    require!(grads.len() == count, "grads", "one per output, {count}", grads.len());
    for (output, grad) in outputs.iter().zip(grads) {
        let (expected, got) = (shape(output.borrow())?, shape(grad.borrow())?);
        require!(
            same_shape(&expected, &got)?,
            "grads",
            "the output's shape {expected:?}",
            format_args!("{got:?}")
        );
    }
    let mut stack = Stack::new();
    stack.push_tensors(outputs.iter().map(|tensor| Some(tensor.borrow())))?;
    stack.push_tensors(grads.iter().map(|tensor| Some(tensor.borrow())))?;
    stack.push_tensors(inputs.iter().map(|tensor| Some(tensor.borrow())))?;
    // SAFETY: the stack is live and holds the three lists that the bridge reads.
    unsafe {
        ffi::tch_ops_run_backward(stack.raw(), retain != Retain::Nothing, retain == Retain::HigherOrder)
    }
    .check()?;
    stack.read_tensors(0)
}

/// Adds to the `grad` of every leaf, starting from one gradient per output.
pub fn backward<O: Borrow<Tensor>, G: Borrow<Tensor>>(
    outputs: &[O],
    grads: &[G],
    retain: Retain,
) -> Result<()> {
    run::<O, G, Tensor>(outputs, grads, &[], retain).map(drop)
}

/// The gradients of `inputs`, starting from one gradient per output. `None` means that no output depends on it.
///
/// ```
/// use tch::Tensor;
/// use tch_ops::autograd::{Retain, grad};
/// let x = Tensor::from_slice(&[1.0, 2.0]).set_requires_grad(true);
/// let grads = grad(&[&x * &x], &[Tensor::from_slice(&[10.0, 100.0])], &[&x], Retain::Nothing)?;
/// assert_eq!(grads[0], Some(Tensor::from_slice(&[20.0, 400.0])));
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn grad<O, G, I>(outputs: &[O], grads: &[G], inputs: &[I], retain: Retain) -> Result<Vec<Option<Tensor>>>
where
    O: Borrow<Tensor>,
    G: Borrow<Tensor>,
    I: Borrow<Tensor>,
{
    require!(!inputs.is_empty(), "inputs", "at least one tensor", "none");
    run(outputs, grads, inputs, retain)
}
