//! Cases of the primitives and the expressions.

use tch::Tensor;
use tch_ops::Result;

use super::case::Input;
use super::{Case, Exact, data, parameter};
use crate::reference;

/// The first shape is the data's. `positive` keeps it well above zero.
fn inputs(shapes: &[&[i64]], positive: bool) -> Vec<Input> {
    let first =
        if positive { Input { mean: 2.0, deviation: 0.25, ..data(shapes[0]) } } else { data(shapes[0]) };
    [first].into_iter().chain(shapes[1..].iter().map(|shape| parameter(shape, 1.0))).collect()
}

pub fn elementwise(operator: &'static str, shapes: &[&[i64]]) -> Case {
    type Pair = (fn(&[Tensor]) -> Result<Tensor>, fn(&[Tensor]) -> Tensor);
    let (call, reference): Pair = match operator {
        "relu" => (|t| tch_ops::f_relu(&t[0]), |t| t[0].relu()),
        "log" => (|t| tch_ops::f_log(&t[0]), |t| t[0].log()),
        "exp" => (|t| tch_ops::f_exp(&t[0]), |t| t[0].exp()),
        "add" => (|t| tch_ops::f_add(&t[0], &t[1]), |t| &t[0] + &t[1]),
        "sub" => (|t| tch_ops::f_sub(&t[0], &t[1]), |t| &t[0] - &t[1]),
        "mul" => (|t| tch_ops::f_mul(&t[0], &t[1]), |t| &t[0] * &t[1]),
        _ => (|t| tch_ops::f_pow(&t[0], &t[1]), |t| t[0].pow(&t[1])),
    };
    let exact = if matches!(operator, "log" | "exp" | "pow") { Exact::Never } else { Exact::Always };
    let inputs = inputs(shapes, matches!(operator, "log" | "pow"));
    Case { exact, ..Case::new(operator, inputs, call, move |t, _| reference(t)) }
}

pub fn reduction(operator: &'static str, shape: &[i64], dims: &[i64], keepdim: bool) -> Case {
    let (dims, same) = (dims.to_vec(), dims.to_vec());
    let (call, name) = if operator == "sum" {
        (tch_ops::f_sum as fn(&Tensor, &[i64], bool) -> _, "sum")
    } else {
        (tch_ops::f_amax as _, "max")
    };
    let case = Case::new(
        operator,
        vec![data(shape)],
        move |t| call(&t[0], &dims, keepdim),
        move |t, _| reference::reduce(&t[0], name, &same, keepdim),
    );
    // Ties share a gradient by a division.
    Case { exact: if operator == "sum" { Exact::Always } else { Exact::Never }, ..case }
}

pub fn permute(shape: &[i64], order: &[i64]) -> Case {
    let (order, same) = (order.to_vec(), order.to_vec());
    Case::new(
        "permute",
        vec![data(shape)],
        move |t| tch_ops::f_permute(&t[0], &order),
        move |t, _| t[0].permute(&same[..]),
    )
}

pub fn reshape(shape: &[i64], wanted: &[i64]) -> Case {
    let (wanted, same) = (wanted.to_vec(), wanted.to_vec());
    Case::new(
        "reshape",
        vec![data(shape)],
        move |t| tch_ops::f_reshape(&t[0], &wanted),
        move |t, _| t[0].reshape(&same[..]),
    )
}

/// `beyond` is how far past its end each axis stops.
pub fn slice(shape: &[i64], starts: &[i64], beyond: &[i64]) -> Case {
    let (starts, beyond) = (starts.to_vec(), beyond.to_vec());
    let bounds = move |x: &Tensor| {
        (starts.clone(), x.size().iter().zip(&beyond).map(|(size, more)| size + more).collect::<Vec<_>>())
    };
    let same = bounds.clone();
    Case::new(
        "slice",
        vec![data(shape)],
        move |t| tch_ops::f_slice(&t[0], &bounds(&t[0]).0, &bounds(&t[0]).1),
        move |t, _| reference::slice(&t[0], &same(&t[0]).0, &same(&t[0]).1),
    )
}

const GATED: &str = "b * a * sigmoid(a) + c";

fn gated(t: &[Tensor]) -> Tensor {
    &t[1] * &t[0] * t[0].sigmoid() + &t[2]
}

pub fn map(shapes: [&[i64]; 3]) -> Case {
    Case {
        exact: Exact::Never,
        ..Case::new("map", inputs(&shapes, false), |t| tch_ops::f_map(GATED, t), |t, _| gated(t))
    }
}

fn reduced(
    expression: &'static str,
    formula: fn(&[Tensor]) -> Tensor,
    inputs: Vec<Input>,
    reduction: &'static str,
    dims: &[i64],
) -> Case {
    let (dims, same) = (dims.to_vec(), dims.to_vec());
    let reference = move |t: &[Tensor], stored: Option<&Tensor>| {
        let values = formula(t);
        // Ties are those of the values as the type stores them, which in half precision are many.
        let rounded = stored
            .filter(|_| matches!(reduction, "max" | "min"))
            .map(|stored| (values.to_kind(stored.kind()) - &values).detach() + &values);
        reference::reduce(&rounded.unwrap_or(values), reduction, &same, false)
    };
    let call = move |t: &[Tensor]| tch_ops::f_map_reduce(expression, t, reduction, &dims, false);
    Case { exact: Exact::Never, reads_output: true, ..Case::new("map_reduce", inputs, call, reference) }
}

pub fn map_reduce(shapes: [&[i64]; 3], reduction: &'static str, dims: &[i64]) -> Case {
    reduced(GATED, gated, inputs(&shapes, false), reduction, dims)
}

/// The factor keeps the gradient of a long mean above f16's subnormal values, which have few digits.
pub fn scaled_mean(shapes: [&[i64]; 3], dims: &[i64]) -> Case {
    reduced("16 * (b * a * sigmoid(a) + c)", |t| gated(t) * 16, inputs(&shapes, false), "mean", dims)
}

/// With one rounding, so that f64 finds the same ties on any data.
pub fn reduced_distance(shapes: [&[i64]; 2], reduction: &'static str, dims: &[i64]) -> Case {
    reduced("abs(a - b)", |t| (&t[0] - &t[1]).abs(), inputs(&shapes, false), reduction, dims)
}
