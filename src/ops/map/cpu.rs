//! Evaluates a program with libtorch, tile by tile and node by node. Halves are computed in f32.

use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::expression::{Op, Reduction};
use crate::kernels::elementwise::Job;
use crate::tensor::broadcast::reduced_axes;
use crate::tensor::check::accumulator;

fn evaluate(op: Op, arguments: &[&Tensor], inputs: &[Tensor], job: &Job) -> Result<Tensor> {
    let wide = accumulator(job.kind);
    let number = |value: f64| Tensor::f_scalar_tensor(value, (wide, Device::Cpu));
    let truth = |mask: Result<Tensor, _>| mask?.f_to_kind(wide);
    Ok(match (op, arguments) {
        (Op::Input(index), _) => inputs[index].f_to_kind(wide),
        (Op::Number(bits), _) => Tensor::from(f64::from_bits(bits)).f_to_kind(wide),
        (Op::Scale, _) => number(job.scale),
        (Op::ToElement, [a]) => a.f_to_kind(job.kind)?.f_to_kind(wide),
        (Op::Neg, [a]) => a.f_neg(),
        (Op::Abs, [a]) => a.f_abs(),
        (Op::Sign, [a]) => a.f_sign(),
        (Op::Sqrt, [a]) => a.f_sqrt(),
        (Op::Rsqrt, [a]) => a.f_rsqrt(),
        (Op::Exp, [a]) => a.f_exp(),
        (Op::Expm1, [a]) => a.f_expm1(),
        (Op::Log, [a]) => a.f_log(),
        (Op::Log1p, [a]) => a.f_log1p(),
        (Op::Sin, [a]) => a.f_sin(),
        (Op::Cos, [a]) => a.f_cos(),
        (Op::Tanh, [a]) => a.f_tanh(),
        (Op::Sigmoid, [a]) => a.f_sigmoid(),
        (Op::Erf, [a]) => a.f_erf(),
        (Op::Relu, [a]) => a.f_relu(),
        (Op::Floor, [a]) => a.f_floor(),
        (Op::Round, [a]) => a.f_round(),
        (Op::Softplus, [a]) => a.f_softplus(),
        (Op::Atan2, [a, b]) => a.f_atan2(b),
        (Op::Clamp, [a, low, high]) => a.f_maximum(low)?.f_minimum(high),
        (Op::Add, [a, b]) => a.f_add(b),
        (Op::Sub, [a, b]) => a.f_sub(b),
        (Op::Mul, [a, b]) => a.f_mul(b),
        (Op::Div, [a, b]) => a.f_div(b),
        (Op::Pow, [a, b]) => a.f_pow(b),
        (Op::Min, [a, b]) => a.f_minimum(b),
        (Op::Max, [a, b]) => a.f_maximum(b),
        (Op::Less, [a, b]) => truth(a.f_lt_tensor(b)),
        (Op::AtMost, [a, b]) => truth(a.f_le_tensor(b)),
        (Op::Equal, [a, b]) => truth(a.f_eq_tensor(b)),
        (Op::Unequal, [a, b]) => truth(a.f_ne_tensor(b)),
        (Op::Where, [test, a, b]) => a.f_where_self(&test.f_to_kind(Kind::Bool)?, b),
        _ => unreachable!("{op:?} has {} arguments", arguments.len()),
    }?)
}

/// The value of each of the program's outputs, before it is broadcast or reduced.
fn results(job: &Job, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (graph, roots) = (&job.program.graph, &job.program.outputs);
    let (last_uses, mut values) = (graph.last_uses(roots), Vec::<Option<Tensor>>::new());
    for (id, (op, arguments)) in graph.nodes.iter().enumerate() {
        let tensors: Vec<_> = arguments.iter().filter_map(|&argument| values[argument].as_ref()).collect();
        values.push(last_uses[id].map(|_| evaluate(*op, &tensors, inputs, job)).transpose()?);
        arguments
            .iter()
            .filter(|&&argument| last_uses[argument] == Some(id))
            .for_each(|&argument| values[argument] = None);
    }
    Ok(roots.iter().filter_map(|&root| values[root].as_ref().map(Tensor::shallow_clone)).collect())
}

/// The start and the length along each axis.
type Tile = Vec<(i64, i64)>;

/// A derivative gets the tiles of its expression: libtorch may round differently at a tile's end, and a maximum must be
/// found again bit for bit.
fn tiles(job: &Job) -> impl Iterator<Item = Tile> {
    let mut room = ((1 << 23) / job.program.recipe.expression.len() as i64).min(1 << 20);
    let mut lengths = job.shape.clone();
    for length in lengths.iter_mut().rev() {
        *length = room.min(*length);
        room /= *length;
    }
    let counts: Vec<_> =
        job.shape.iter().zip(&lengths).map(|(size, length)| (size - 1) / length + 1).collect();
    (0..counts.iter().product()).map(move |mut index: i64| {
        let along = |axis: usize| {
            let start = index % counts[axis] * lengths[axis];
            index /= counts[axis];
            (start, lengths[axis].min(job.shape[axis] - start))
        };
        (0..counts.len()).map(along).collect()
    })
}

/// What a tile covers of a tensor that broadcasts to the job's shape.
fn part(tensor: &Tensor, tile: &Tile) -> Result<Tensor> {
    let mut part = tensor.shallow_clone();
    for (axis, (size, &(start, length))) in
        (0..).zip(tensor.size().into_iter().zip(&tile[tile.len() - tensor.dim()..]))
    {
        if size > length {
            part = part.f_narrow(axis, start, length)?;
        }
    }
    Ok(part)
}

pub fn run(job: &Job) -> Result<()> {
    let start = match job.reduction {
        Reduction::Max => f64::NEG_INFINITY,
        Reduction::Min => f64::INFINITY,
        Reduction::Sum | Reduction::Mean => 0.0,
    };
    // For each output, the axes that it is reduced over, and where its tiles go.
    let target = |output: &Tensor| {
        let axes: Vec<_> =
            (0..).zip(reduced_axes(&job.shape, output)).filter(|axis| axis.1).map(|axis| axis.0).collect();
        let totals = || Tensor::f_full(output.size(), start, tch::kind::DOUBLE_CPU);
        Ok((if axes.is_empty() { output.shallow_clone() } else { totals()? }, axes))
    };
    let targets: Vec<(Tensor, Vec<i64>)> = job.outputs.iter().map(target).collect::<Result<_>>()?;
    for tile in tiles(job) {
        let inputs = job.inputs.iter().map(|input| part(input, &tile)).collect::<Result<Vec<_>>>()?;
        let lengths: Vec<_> = tile.iter().map(|&(_, length)| length).collect();
        for (value, (target, axes)) in results(job, &inputs)?.iter().zip(&targets) {
            let (value, mut place) = (value.f_expand(&lengths[..], false)?, part(target, &tile)?);
            let result = match job.reduction {
                _ if axes.is_empty() => value,
                Reduction::Max => value.f_amax(&axes[..], true)?.f_maximum(&place)?,
                Reduction::Min => value.f_amin(&axes[..], true)?.f_minimum(&place)?,
                Reduction::Sum | Reduction::Mean => {
                    value.f_sum_dim_intlist(&axes[..], true, None)?.f_to_kind(Kind::Double)?.f_add(&place)?
                }
            };
            place.f_copy_(&result.f_reshape(place.size())?)?;
        }
    }
    let mut reduced = job.outputs.iter().zip(&targets).filter(|(_, (_, axes))| !axes.is_empty());
    Ok(reduced.try_for_each(|(output, (totals, _))| output.shallow_clone().f_copy_(totals))?)
}
