//! The choice for one launch of `csrc/kernels/elementwise/loop.cuh`.

use std::fmt;

use tch::Kind;

use crate::Result;
use crate::error::require;
use crate::kernels::choice::{Configs, Problem};
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div, next_power_of_two, type_name};
use crate::sys::abi::elementwise::{Axes, Divisor, Function, MAX_RANK, Operand, Role, THREADS, Tiling};
use crate::tensor::broadcast::LoopAxis;

const MOST_PARTIALS: i64 = 1 << 22;

pub fn check_rank(rank: usize) -> Result<()> {
    require!(rank as i64 <= MAX_RANK, "x", "at most {MAX_RANK} axes that cannot be merged", rank);
    Ok(())
}

pub fn padded<T: Default>(values: impl IntoIterator<Item = T>) -> [T; MAX_RANK as usize] {
    let mut values = values.into_iter();
    std::array::from_fn(|_| values.next().unwrap_or_default())
}

impl Axes {
    /// Fastest first, and at most `MAX_RANK`.
    pub fn new(sizes: impl ExactSizeIterator<Item = i64> + Clone) -> Self {
        Self {
            rank: sizes.len() as i64,
            count: sizes.clone().product(),
            sizes: padded(sizes.clone()),
            divisors: padded(sizes.map(Divisor::new)),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ElementwiseProblem {
    pub kind: Kind,
    /// `None` for an expression that is compiled at run time.
    pub function: Option<Function>,
    /// With a stride for each operand. If nothing is reduced, all count as reduced.
    pub axes: Vec<LoopAxis>,
    /// Of the inputs and then the outputs.
    pub roles: Vec<Role>,
    pub inputs: usize,
    /// Whether every operand that moves along the fastest axis starts on 16 bytes.
    pub is_aligned: bool,
}

impl fmt::Display for ElementwiseProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = |reduced: bool| -> Vec<_> {
            self.axes.iter().rev().filter(|axis| axis.is_reduced == reduced).map(|axis| axis.size).collect()
        };
        let function = self.function.map_or("expression".into(), |function| format!("{function:?}"));
        write!(f, "elementwise {function}: {}, ", type_name(self.kind))?;
        if self.reduces() {
            write!(f, "keeps {:?}, reduces {:?}", sizes(false), sizes(true))
        } else {
            write!(f, "{:?}", sizes(true))
        }
    }
}

pub struct ElementwiseConfig {
    /// Without its scale.
    pub tiling: Tiling,
    /// Their strides alone.
    pub operands: Vec<Operand>,
    pub vector: i64,
    pub only_first_moves: bool,
    pub splits: i64,
}

impl fmt::Display for ElementwiseConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "elementwise vector={}{}",
            self.vector,
            if self.only_first_moves { " along-rows" } else { "" }
        )
    }
}

impl Problem for ElementwiseProblem {
    type Config = ElementwiseConfig;

    fn configs(&self, list: &mut Configs<ElementwiseConfig>) {
        let vector = 16 / bytes_of(self.kind);
        let is_finish =
            matches!(self.function, Some(Function::FinishSum | Function::FinishMax | Function::FinishMin));
        let moves_in_vectors = |i: usize| match self.axes[0].strides[i] {
            _ if self.roles[i] != Role::Memory => true,
            0 => true,
            stride => stride == 1 && self.axes[1..].iter().all(|axis| axis.strides[i] % vector == 0),
        };
        let has_vectors = self.is_aligned
            && self.axes.first().is_some_and(|axis| axis.size % vector == 0)
            && (0..self.roles.len()).all(moves_in_vectors);
        let needs = [(has_vectors, "a fastest axis of whole, aligned vectors in every operand")];
        if self.kind != Kind::Double && !is_finish && list.admits("elementwise vectors", needs) {
            let is_still = |i: usize| self.axes[0].strides[i] == 0 && self.roles[i] == Role::Memory;
            if matches!(self.function, Some(Function::AmaxTies | Function::AmaxGradient))
                && self.axes[0].strides[0] != 0
                && (1..self.inputs).all(is_still)
            {
                list.offer(
                    [ElementwiseConfig { only_first_moves: true, ..self.config(vector) }],
                    "a maximum along the fastest axis is the same for a whole vector",
                );
            }
            list.offer(
                std::iter::once_with(|| self.config(vector)),
                "every operand moves in vectors of 16 bytes, or not at all",
            );
        }
        list.offer(std::iter::once_with(|| self.config(1)), "it takes any strides");
    }
}

impl ElementwiseProblem {
    pub fn reduces(&self) -> bool {
        self.roles.contains(&Role::Reduced)
    }

    fn config(&self, vector: i64) -> ElementwiseConfig {
        let (mut axes, mut operands, reduces) =
            (self.axes.clone(), vec![Operand::default(); self.roles.len()], self.reduces());
        if let Some(fastest) = axes.first_mut() {
            operands.iter_mut().zip(&fastest.strides).for_each(|(operand, &stride)| operand.lane = stride);
            fastest.size /= vector;
            fastest.strides.iter_mut().for_each(|stride| *stride *= vector);
        }
        let reduces_fastest = axes.first().is_none_or(|axis| axis.is_reduced);
        let (mut reduced, kept): (Vec<_>, Vec<_>) = axes.into_iter().partition(|axis| axis.is_reduced);
        let all_slabs: i64 = reduced.iter().map(|axis| axis.size).product();
        if let Some(slowest) = reduced.last_mut() {
            // `kSlabs` of the kernel.
            let slabs = match self.inputs {
                1 if reduces => 8,
                ..=4 => 4,
                5..=8 => 2,
                _ => 1,
            };
            slowest.size = ceil_div(slowest.size, slabs);
            operands
                .iter_mut()
                .zip(&slowest.strides)
                .for_each(|(operand, stride)| operand.slab = stride * slowest.size);
        }
        for (i, operand) in operands.iter_mut().enumerate() {
            [operand.kept, operand.reduced] =
                [&kept, &reduced].map(|axes| padded(axes.iter().map(|axis| axis.strides[i])));
        }
        let [kept, reduced] = [kept, reduced].map(|axes| Axes::new(axes.iter().map(|axis| axis.size)));

        // Then latency bounds it, so a thread takes few steps. On an H100 four cost as much as a second launch.
        let is_small = kept.count.saturating_mul(reduced.count) <= 1 << 16;
        let (keepers, sharers) = if reduces_fastest {
            let sharers = next_power_of_two(reduced.count).min(THREADS);
            (THREADS / sharers, sharers)
        } else {
            let most = THREADS / reduced.count.min(if is_small { 64 } else { 8 });
            let keepers = ceil_div(kept.count, ceil_div(kept.count, most));
            (keepers, (THREADS / keepers).min(reduced.count))
        };
        let kept_blocks = ceil_div(kept.count, keepers);
        // Short splits fill the card evenly; long ones leave few partial results, and none if there is one.
        let steps = ceil_div(reduced.count, sharers);
        let longest = if !reduces {
            1
        } else if reduces_fastest {
            8
        } else if is_small {
            4
        } else {
            16
        };
        let split_steps = if reduces && steps <= longest {
            steps
        } else {
            (steps * kept_blocks / (8 * TUNED_SMS)).clamp(1, longest)
        };
        // Partial results must not grow with a broadcast shape.
        let results = kept.count * if reduces_fastest { 1 } else { vector };
        let most_splits = if reduces { (MOST_PARTIALS / results).max(1) } else { steps };
        let splits = ceil_div(steps, split_steps).min(most_splits);
        let split_length = ceil_div(steps, splits) * sharers;
        let [kept_blocks, keepers, sharers] =
            [kept_blocks, keepers, sharers].map(|n| n.try_into().unwrap_or(u32::MAX));
        let reduces_fastest = reduces_fastest.into();
        let tiling = Tiling {
            kept,
            reduced,
            split_length,
            all_slabs,
            scale: 1.0,
            kept_blocks,
            keepers,
            sharers,
            reduces_fastest,
        };
        ElementwiseConfig { tiling, operands, vector, only_first_moves: false, splits }
    }
}

impl ElementwiseConfig {
    pub fn blocks(&self) -> i64 {
        i64::from(self.tiling.kept_blocks) * self.splits
    }

    /// The rank of the reduced axes if 32 bits can count them, else 0.
    pub fn small_rank(&self) -> usize {
        if self.tiling.reduced.count >> 31 == 0 { self.tiling.reduced.rank as usize } else { 0 }
    }
}
