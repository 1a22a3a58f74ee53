//! Batches of strided matrices as one GEMM.

use tch::Tensor;

use super::{Digit, GemmData, GemmProblem, Index, Operand, Output};
use crate::kernels::choice::best;
use crate::kernels::target::scratch;
use crate::kernels::{Fusion, Machine};
use crate::tensor::broadcast::{as_one_batch, broadcast_strides, merged_axes};
use crate::{Error, Result};

/// The batch axes of `a`, `b` and `y`, fastest first, merged where all three allow it.
fn batch_axes(tensors: &[Tensor; 3]) -> Vec<(i64, [i64; 3])> {
    let (sizes, rank) = (tensors[2].size(), tensors[2].dim());
    let strides = tensors.each_ref().map(|tensor| broadcast_strides(tensor, rank));
    let axes = merged_axes(&sizes[..rank - 2], &vec![false; rank], &strides, 2);
    axes.iter().map(|axis| (axis.size, [0, 1, 2].map(|i| axis.strides[i]))).collect()
}

/// The last two axes.
fn digits(matrix: &Tensor) -> [Digit; 2] {
    let (sizes, strides) = (matrix.size(), matrix.stride());
    [2, 1].map(|back| Digit::new(sizes[sizes.len() - back], strides[sizes.len() - back]))
}

/// Adds a batch axis to the index of an operand and of the result, if both keep one stride, as TMA needs.
fn lengthen(indices: [&mut Index; 2], size: i64, strides: [i64; 2]) -> bool {
    let longer = [0, 1].map(|i| Index([indices[i].0[0], Digit::new(size, strides[i]), Digit::ONE]).single());
    let [Some(operand), Some(result)] = longer else { return false };
    (indices[0].0[0], indices[1].0[0]) = (operand, result);
    true
}

/// `None` if the batch has more axes than a GEMM takes.
fn problem_of(tensors: &[Tensor; 3], machine: Machine) -> Option<GemmProblem> {
    let mut axes = batch_axes(tensors);
    let index = |digit: Digit| Index([digit, Digit::ONE, Digit::ONE]);
    let [[mut a_m, a_k], [b_k, mut b_n], [mut m, mut n]] =
        tensors.each_ref().map(|matrix| digits(matrix).map(index));
    // A batch that shares `b`, as in a linear layer, is only more of M; one that shares `a`, more of N.
    if let [(size, [a, 0, y])] = axes[..] {
        (a_m.0[1], m.0[1]) = (Digit::new(size, a), Digit::new(size, y));
        axes.clear();
    }
    axes.retain(|&(size, [a, b, y])| {
        !(b == 0 && lengthen([&mut a_m, &mut m], size, [a, y])
            || a == 0 && lengthen([&mut b_n, &mut n], size, [b, y]))
    });
    if axes.len() > 2 {
        return None;
    }
    axes.resize(2, (1, [0; 3]));
    let batch = |i: usize| [axes[0].1[i], axes[1].1[i]];
    let a = Operand { mn: a_m, k: a_k, batch: batch(0), image: None };
    let b = Operand { mn: b_n, k: b_k, batch: batch(1), image: None };
    Some(GemmProblem::new(machine, a, b, Output { m, n, batch: batch(2) }, [axes[0].0, axes[1].0]))
}

/// `y = a * b + bias` for `[a, b, y]`: matrices, none of them empty, whose batches broadcast to that of `y`. Only
/// single matrices may have a bias, which is contiguous and has a value for each column.
pub fn matmul(tensors: [Tensor; 3], bias: Option<&Tensor>) -> Result<()> {
    let (machine, target) = Machine::of(&tensors[2], |tf32| tf32.matmul)?;
    let Some(problem) = problem_of(&tensors, machine) else {
        return as_one_batch(&tensors, |a, b| {
            let y = scratch(&a, &[a.size()[0], a.size()[1], b.size()[2]], a.f_kind()?)?;
            matmul([a, b, y.shallow_clone()], None).map(|()| y)
        });
    };
    // SAFETY: the sizes and strides are the tensors' own.
    unsafe {
        problem.run(GemmData {
            epilogue: Fusion::of_bias(bias).epilogue(&tensors[2]),
            ..GemmData::new(tensors.each_ref(), &target)
        })
    }
}

/// The name of the config that [`matmul`] would take, for matrices with at most one batch axis.
pub fn best_config(tensors: &[Tensor; 3], machine: Machine) -> Result<String> {
    let problem = problem_of(tensors, machine).ok_or_else(|| Error::new("the batch has too many axes"))?;
    Ok(best(&problem.at(tensors.each_ref().map(Tensor::data_ptr)))?.to_string())
}
