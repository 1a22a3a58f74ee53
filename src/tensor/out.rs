//! What the `.out` overloads ask of their `out` argument.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use super::check;
use super::layout::Layout;
use crate::Result;
use crate::dispatch::{Args, Dim};
use crate::error::require;

/// The shape rule's part. It allocates nothing.
pub fn check(args: &Args, kind: Kind, shape: &[Dim]) -> Result<Vec<Tensor>> {
    check::has_kind_and_shape("out", args.tensor("out")?, kind, shape).map(|()| vec![])
}

/// The part that needs addresses: `out`, once it is known to share memory with no input, nor with itself.
pub fn target(args: &Args) -> Result<Tensor> {
    let out = args.tensor("out")?;
    require!(
        !repeats_itself(out),
        "out",
        "a place for each element",
        format_args!("the strides {:?}", out.stride())
    );
    for (name, input) in args.named_tensors().filter(|&(name, _)| name != "out") {
        require!(!overlap(out, input), "out", "memory apart from `{name}`", "a tensor that overlaps it");
    }
    Ok(out.shallow_clone())
}

/// The step in bytes and the largest index of each axis that has several elements.
fn axes(tensor: &Tensor) -> impl Iterator<Item = (i128, i128)> {
    let bytes = tensor.kind().elt_size_in_bytes() as i128;
    let axes = tensor.stride().into_iter().zip(tensor.size()).filter(|&(_, size)| size > 1);
    axes.map(move |(stride, size)| (i128::from(stride) * bytes, i128::from(size) - 1))
}

fn repeats_itself(tensor: &Tensor) -> bool {
    let mut axes: Vec<_> = axes(tensor).collect();
    axes.sort_unstable();
    let mut reach = 0;
    for (step, last) in axes {
        if step <= reach {
            return tensor.numel() > 0;
        }
        reach += step * last;
    }
    false
}

/// Whether two tensors of one type have an element in common. Channel slices of one buffer interleave,
/// so comparing their ranges of addresses is not enough.
fn overlap(a: &Tensor, b: &Tensor) -> bool {
    // Solves: the sum over all steps of step * (index in a - index in b) = the distance between their starts.
    let mut ranges = BTreeMap::<i128, (i128, i128)>::new();
    axes(a).for_each(|(step, last)| ranges.entry(step).or_default().1 += last);
    axes(b).for_each(|(step, last)| ranges.entry(step).or_default().0 -= last);
    let terms: Vec<_> = ranges.into_iter().rev().filter(|&(step, _)| step > 0).collect();
    let distance = b.data_ptr() as i128 - a.data_ptr() as i128;
    a.numel() > 0 && b.numel() > 0 && has_solution(&terms, distance, &mut 1_000_000)
}

/// Views of one buffer leave a candidate or two per term. Once `budget` is spent, the safe answer is yes.
fn has_solution(terms: &[(i128, (i128, i128))], total: i128, budget: &mut u32) -> bool {
    let Some((&(step, (low, high)), rest)) = terms.split_first() else { return total == 0 };
    let least: i128 = rest.iter().map(|(step, range)| step * range.0).sum();
    let most: i128 = rest.iter().map(|(step, range)| step * range.1).sum();
    let candidates = low.max(-(most - total).div_euclid(step))..=high.min((total - least).div_euclid(step));
    candidates.into_iter().any(|index| {
        *budget = budget.saturating_sub(1);
        *budget == 0 || has_solution(rest, total - index * step, budget)
    })
}

/// Lets `write` fill a contiguous tensor: `out` itself, or one that is then copied into it.
pub fn through_contiguous(out: &mut Tensor, write: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
    if out.is_contiguous() {
        return write(out);
    }
    let staging = Layout::Contiguous.empty_like(out)?;
    write(&staging)?;
    Ok(out.f_copy_(&staging)?)
}
