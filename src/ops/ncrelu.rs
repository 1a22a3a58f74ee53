//! ncrelu. Its gradient joins two halves, and the gradient of that splits them again.

use tch::Tensor;

use super::{Builtin, panicking};
use crate::Result;
use crate::dispatch::{Args, Backward, Operator, Saves};
use crate::kernels::ncrelu as kernels;
use crate::tensor::check;
use crate::tensor::host::{self, Real, Values, with_real};
use crate::tensor::layout::Layout;

/// The positive and the negative part of `x`, concatenated along the channels: `[max(x, 0), min(x, 0)]`.
///
/// The second half keeps its sign, unlike CReLU's. At 0 the gradient is the first half's.
/// `x` is `[N, C, …]`, and channels-last in gives channels-last out.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, -2.0]).view([1, 2]);
/// assert_eq!(Vec::<f64>::try_from(tch_ops::f_ncrelu(&x)?.view(-1))?, [1., 0., 0., -2.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_ncrelu(x: &Tensor) -> Result<Tensor> {
    Ncrelu::call_one(&[x.into()])
}
panicking!(ncrelu = f_ncrelu(x: &Tensor) -> Tensor);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Split,
    Join,
}

impl Way {
    /// `source` names the argument that is split or joined.
    fn outputs(self, args: &Args, source: &str) -> Result<Vec<Tensor>> {
        let x = args.tensor("x")?;
        let (kind, mut shape) = check::floating_shape("x", x, 2.., "[N, C, …]")?;
        let doubled = &shape[1] * 2;
        let channels = if self == Self::Join { std::mem::replace(&mut shape[1], doubled) } else { doubled };
        if source != "x" {
            check::has_kind_and_shape(source, args.tensor(source)?, kind, &shape)?;
        }
        shape[1] = channels;
        Ok(vec![Layout::of(x)?.empty(x, &shape, kind)?])
    }

    fn run(self, args: &Args, source: &str, output: &Tensor, is_cuda: bool) -> Result<()> {
        let x = args.tensor("x")?;
        if x.numel() == 0 {
            return Ok(());
        }
        let layout = Layout::of(x)?;
        let [outer, channels, inside] = layout.around(&x.size(), 1);
        let (inner, reads_x, source) = (channels * inside, source == "x", args.tensor(source)?);
        if !is_cuda {
            let (x, source) = (layout.view(x)?, layout.view(source)?);
            return with_real!(
                x.f_kind()?,
                on_cpu(self, &x, &source, &mut layout.view(output)?, inner as usize)
            );
        }
        kernels::run(layout, [outer, inner], x, (!reads_x).then_some(source), self == Self::Join, output)
    }
}

fn on_cpu<F: Real>(way: Way, x: &Tensor, source: &Tensor, output: &mut Tensor, inner: usize) -> Result<()> {
    let (x, source, zero) = (Values::<F>::of(x)?, Values::<F>::of(source)?, F::zero());
    let first = |x: F, value: F| if x < zero { zero } else { value };
    let second = |x: F, value: F| if x >= zero { zero } else { value };
    let (read, written) = if way == Way::Join { (2 * inner, inner) } else { (inner, 2 * inner) };
    host::fill(output, |output: &mut [F]| {
        host::for_each_row(output, written, |row, output| {
            let (x, source) = (&x[row * inner..][..inner], &source[row * read..][..read]);
            if way == Way::Join {
                (0..inner).for_each(|i| output[i] = first(x[i], source[i]) + second(x[i], source[inner + i]));
            } else {
                (0..inner).for_each(|i| {
                    (output[i], output[inner + i]) = (first(x[i], source[i]), second(x[i], source[i]))
                });
            }
        })
    })
}

macro_rules! operator {
    ($name:ident, $schema:literal, $way:ident, $source:literal, $adjoint:ident) => {
        pub struct $name;

        impl Operator for $name {
            const SCHEMA: &str = $schema;

            fn outputs(args: &Args) -> Result<Vec<Tensor>> {
                Way::$way.outputs(args, $source)
            }

            fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
                Way::$way.run(args, $source, &outputs[0], false)
            }

            fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
                Way::$way.run(args, $source, &outputs[0], true)
            }

            fn saves(_: &Args) -> Result<Saves> {
                Ok(Saves::nothing().argument("x"))
            }

            fn backward(pass: &mut Backward) -> Result<()> {
                let gradient = $adjoint::call_one(&[pass.grad(0)?.into(), pass.args().tensor("x")?.into()])?;
                pass.set($source, gradient)
            }
        }
    };
}

operator!(Ncrelu, "tch_ops::ncrelu(Tensor x) -> Tensor", Split, "x", Join);
operator!(Join, "tch_ops::_ncrelu_join(Tensor halves, Tensor x) -> Tensor", Join, "halves", Split);
operator!(Split, "tch_ops::_ncrelu_split(Tensor values, Tensor x) -> Tensor", Split, "values", Join);
