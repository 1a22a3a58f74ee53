//! What a rewritten model calls for a chain of elementwise operators. Each call chooses between `map` and the chain.

use tch::{TchError, Tensor};

use crate::accelerate::{Acceleration, mode};
use crate::dispatch::{Args, Definition, Operator};
use crate::tensor::check;
use crate::tensor::layout::{Layout, is_strided};
use crate::{Error, Result};

pub const NAME: &str = "tch_ops::_routed_map";

pub static DEFINITION: Definition = Definition::of::<RoutedMap>().composite();

/// An inner operator on `b` and perhaps `c`, and an outer one on `a` and that result, in either order.
pub struct Chain {
    pub name: &'static str,
    /// The inner call, and the outer operator, as a graph spells them.
    pub inner: &'static str,
    pub outer: &'static str,
    expression: &'static str,
    run_inner: fn(&[&Tensor]) -> Result<Tensor, TchError>,
    run_outer: fn(&Tensor, &Tensor) -> Result<Tensor, TchError>,
}

/// The gates of squeeze-and-excite, and a layer scale with its residual.
pub const CHAINS: [Chain; 3] = [
    Chain {
        name: "sigmoid gate",
        inner: "aten::sigmoid(%b)",
        outer: "aten::mul",
        expression: "a * sigmoid(b)",
        run_inner: |operands| operands[0].f_sigmoid(),
        run_outer: Tensor::f_mul,
    },
    Chain {
        name: "hardsigmoid gate",
        inner: "aten::hardsigmoid(%b)",
        outer: "aten::mul",
        expression: "a * (clamp(b + 3, 0, 6) / 6)",
        run_inner: |operands| operands[0].f_hardsigmoid(),
        run_outer: Tensor::f_mul,
    },
    Chain {
        name: "scale + residual",
        inner: "aten::mul(%b, %c)",
        outer: "aten::add",
        expression: "a + b * c",
        run_inner: |operands| operands[0].f_mul(operands[operands.len() - 1]),
        run_outer: Tensor::f_add,
    },
];

/// Whether the operand broadcasts to `shape`, and has the axes along which it varies in this order.
fn follows(operand: &Tensor, shape: &[i64], order: &[usize]) -> bool {
    let (sizes, strides) = (operand.size(), operand.stride());
    let Some(missing) = shape.len().checked_sub(sizes.len()) else { return false };
    let own = order.iter().filter_map(|axis| axis.checked_sub(missing)).filter(|&axis| sizes[axis] != 1);
    own.clone().all(|axis| sizes[axis] == shape[axis + missing])
        && own.map(|axis| strides[axis]).is_sorted_by(|outer, inner| outer > inner)
}

/// The layout of libtorch's result, if `map` is to serve. The model may view that result, so it must be kept.
fn own_layout(operands: &[&Tensor]) -> Result<Option<Layout>> {
    let is_wanted =
        mode::get() == Acceleration::Always || operands[0].device().is_cuda() && !mode::is_forced_off();
    if !is_wanted || !operands.iter().all(|operand| is_strided(operand)) {
        return Ok(None);
    }
    let size = |operand: &&&Tensor| (operand.numel(), operand.dim());
    let Some(&largest) = operands.iter().max_by_key(size) else { return Ok(None) };
    let (device, kind) = (largest.device(), largest.f_kind()?);
    let (layout, shape) = (Layout::of(largest)?, largest.size());
    let order = layout.order(shape.len());
    let fits = |operand: &&Tensor| {
        operand.device() == device
            && check::floating("operand", operand).is_ok_and(|own| own == kind)
            && follows(operand, &shape, &order)
    };
    Ok((layout.holds(largest)? && operands.iter().all(fits)).then_some(layout))
}

struct RoutedMap;

impl Operator for RoutedMap {
    const SCHEMA: &str =
        "tch_ops::_routed_map(str chain, Tensor a, Tensor b, Tensor? c, bool is_inner_first) -> Tensor";
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let name = args.str("chain")?;
        let chain = CHAINS.iter().find(|chain| chain.name == name);
        let chain = chain.ok_or_else(|| Error::argument("chain", "a known one", name))?;
        let a = args.tensor("a")?;
        let operands: Vec<_> = [a, args.tensor("b")?].into_iter().chain(args.optional_tensor("c")?).collect();
        if let Some(layout) = own_layout(&operands)? {
            return Ok(vec![layout.dense(&crate::f_map(chain.expression, &operands)?)?]);
        }
        let inner = (chain.run_inner)(&operands[1..])?;
        let (first, second) = if args.bool("is_inner_first")? { (&inner, a) } else { (a, &inner) };
        Ok(vec![(chain.run_outer)(first, second)?])
    }
}
