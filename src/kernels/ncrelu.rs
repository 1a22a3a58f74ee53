//! ncrelu: splits values into two halves by the sign of x, or joins two halves.

use std::fmt;

use tch::{Kind, Tensor};

use super::choice::{Configs, Problem, choose};
use super::copy::arranged;
use super::sizes::{Alignment, type_name};
use super::target::Target;
use crate::Result;
use crate::sys::abi::ncrelu::NcreluParams;
use crate::tensor::layout::Layout;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct NcreluProblem {
    kind: Kind,
    inner: i64,
    alignment: Alignment,
}

impl fmt::Display for NcreluProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ncrelu: {}, halves of {}", type_name(self.kind), self.inner)
    }
}

struct NcreluConfig {
    vector: i64,
}

impl fmt::Display for NcreluConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ncrelu vector={}", self.vector)
    }
}

impl Problem for NcreluProblem {
    type Config = NcreluConfig;

    fn configs(&self, list: &mut Configs<NcreluConfig>) {
        let configs = self.alignment.vectors(self.kind, self.inner).map(|vector| NcreluConfig { vector });
        list.offer(configs, "the widest vector that the halves allow");
    }
}

/// In `layout`, x is `[outer][inner]`. Without a `source`, x itself is split. `output` is dense.
pub fn run(
    layout: Layout,
    [outer, inner]: [i64; 2],
    x: &Tensor,
    source: Option<&Tensor>,
    joins: bool,
    output: &Tensor,
) -> Result<()> {
    let (x, source) = (arranged(layout, x)?, source.map(|source| arranged(layout, source)).transpose()?);
    let source = source.as_ref().unwrap_or(&x);
    let addresses @ [data, single, halves] =
        if joins { [&x, output, source] } else { [&x, source, output] }.map(Tensor::data_ptr);
    let vector = choose(&NcreluProblem { kind: x.f_kind()?, inner, alignment: Alignment::of(addresses) })?
        .vector as i32;
    // SAFETY: all are dense in one layout, and the halves have twice the channels of the others.
    unsafe {
        NcreluParams { x: data, single, halves, outer, inner, joins: joins.into(), vector }
            .launch(&Target::of(&x)?)
    }
}
