//! Cases of the operators that are GEMMs, and of `shift`.

use tch::{Kind, Tensor};
use tch_ops::{Conv2dOptions, Result, ShiftOptions, Window};

use super::{Case, data, parameter};
use crate::reference;

/// `features` may name "bias" and "relu".
pub fn conv2d(
    shape: &[i64],
    filters: i64,
    kernel: [i64; 2],
    window: Window,
    groups: i64,
    features: &str,
) -> Case {
    let (channels, relu) = (shape[1] / groups, features.contains("relu"));
    let deviation = ((channels * kernel[0] * kernel[1]) as f64).powf(-0.5);
    let mut inputs = vec![data(shape), parameter(&[filters, channels, kernel[0], kernel[1]], deviation)];
    inputs.extend(features.contains("bias").then(|| parameter(&[filters], 0.5)));
    let case = Case::new(
        "conv2d",
        inputs,
        move |t| tch_ops::f_conv2d(&t[0], &t[1], t.get(2), Conv2dOptions { window, groups, relu }),
        move |t, _| {
            let y = reference::conv2d(&t[0], &t[1], t.get(2), window, groups);
            if relu { y.relu() } else { y }
        },
    );
    Case { autocast: true, ..case }
}

pub fn conv2d_same(shape: &[i64], filters: i64, kernel: i64, stride: i64, groups: i64) -> Case {
    conv2d(shape, filters, [kernel; 2], super::same([kernel; 2], [stride; 2]), groups, "bias")
}

/// Only `a` counts as batched.
pub fn matmul(a: &[i64], b: &[i64]) -> Case {
    let inputs = vec![data(a), parameter(b, (a[a.len() - 1].max(1) as f64).powf(-0.5))];
    let case = Case::new(
        "matmul",
        inputs,
        |t| tch_ops::f_matmul(&t[0], &t[1]),
        |t, _| reference::matmul(&t[0], &t[1]),
    );
    Case { autocast: true, ..case }
}

/// Shifts of up to `reach`, made where `x` is, so that Meta, traces and graphs can all have them.
fn shifts_for(x: &Tensor, reach: i64) -> Result<Tensor> {
    if !x.defined() {
        return Ok(Tensor::from(0));
    }
    let channel =
        x.detach().f_sum_dim_intlist(&[0, 2, 3][..], false, None)?.f_fill_(1)?.f_cumsum(0, Kind::Int64)?;
    let places = 2 * reach + 1;
    let across = channel
        .f_div_scalar(places as f64)?
        .f_floor()?
        .f_to_kind(Kind::Int64)?
        .f_add(&channel.f_mul_scalar(2)?)?;
    Ok(Tensor::f_stack(&[channel, across], 1)?.f_remainder(places)?.f_sub_scalar(reach)?)
}

pub fn shift(shape: &[i64], reach: i64, keep_border: Option<[i64; 2]>) -> Case {
    Case::new(
        "shift",
        vec![data(shape)],
        move |t| tch_ops::f_shift(&t[0], &shifts_for(&t[0], reach)?, keep_border),
        move |t, _| reference::shift(&t[0], &shifts_for(&t[0], reach).unwrap(), keep_border),
    )
}

pub fn shift_conv2d(
    shape: &[i64],
    filters: i64,
    reach: i64,
    stride: [i64; 2],
    keep_border: Option<[i64; 2]>,
) -> Case {
    let inputs = vec![
        data(shape),
        parameter(&[filters, shape[1]], (shape[1] as f64).powf(-0.5)),
        parameter(&[filters], 0.5),
    ];
    let call = move |t: &[Tensor]| -> Result<Tensor> {
        tch_ops::f_shift_conv2d(
            &t[0],
            &t[1],
            Some(&t[2]),
            &shifts_for(&t[0], reach)?,
            ShiftOptions { stride, keep_border },
        )
    };
    let case = Case::new("shift_conv2d", inputs, call, move |t, _| {
        let shifted = reference::shift(&t[0], &shifts_for(&t[0], reach).unwrap(), keep_border);
        reference::conv2d(
            &shifted,
            &t[1].unsqueeze(2).unsqueeze(3),
            Some(&t[2]),
            Window { stride, ..Default::default() },
            1,
        )
    });
    Case { autocast: true, ..case }
}
