//! The cases of the norms.

use tch::Kind::{BFloat16 as BF16, Float as F32};
use tch::{Device, Kind, Tensor};
use tch_ops::{Activation, BatchNormActOptions, BatchNormOptions};

use crate::cases::Layout::{self, Nchw, Nhwc};
use crate::cases::{Case, Shape, name, randn};

/// `fused` adds a residual and a ReLU.
pub fn batch_norm(shape: Shape, kind: Kind, layout: Layout, fused: bool) -> Case {
    Case::new(
        name(
            "batch_norm",
            shape,
            &format!("{}{}", if fused { "add relu " } else { "" }, layout.name()),
            kind,
        ),
        move |device| {
            let (data, parameter) =
                (|| layout.of(randn(shape, 1.0, kind, device)), || randn(&shape[1..2], 1.0, F32, device));
            [data(), parameter(), parameter()].into_iter().chain(fused.then(data)).collect()
        },
        move |t| {
            let options = BatchNormOptions { residual: t.get(3), relu: fused, ..Default::default() };
            tch_ops::batch_norm(&t[0], t.get(1), t.get(2), options).0
        },
        |t| {
            let y = t[0].batch_norm(t.get(1), t.get(2), None, None, true, 0.1, 1e-5, true);
            t.get(3).into_iter().fold(y, |y, residual| (y + residual).relu())
        },
    )
}

/// The data, and a weight and a bias along `axis`, all in bf16.
fn with_parameters(shape: Shape, axis: usize, layout: Layout) -> impl Fn(Device) -> Vec<Tensor> {
    move |device| {
        let parameter = || randn(&shape[axis..=axis], 1.0, BF16, device);
        vec![layout.of(randn(shape, 1.0, BF16, device)), parameter(), parameter()]
    }
}

fn batch_norm_silu(shape: Shape) -> Case {
    let options = BatchNormActOptions::default;
    Case::new(
        name("batch_norm_act", shape, "silu nhwc", BF16),
        with_parameters(shape, 1, Nhwc),
        move |t| {
            tch_ops::batch_norm_act(&t[0], t.get(1), t.get(2), None, options().activation(Activation::Silu)).0
        },
        |t| t[0].batch_norm(t.get(1), t.get(2), None, None, true, 0.1, 1e-5, true).silu(),
    )
}

fn layer_norm(shape: Shape, axis: usize) -> Case {
    let dim = axis as i64;
    Case::new(
        name("layer_norm", shape, &format!("dim{dim}"), BF16),
        with_parameters(shape, axis, Nchw),
        move |t| tch_ops::layer_norm(&t[0], t.get(1), t.get(2), 1e-5, dim),
        move |t| {
            t[0].movedim(dim, -1).layer_norm([shape[axis]], t.get(1), t.get(2), 1e-5, true).movedim(-1, dim)
        },
    )
}

fn group_norm_silu(shape: Shape, groups: i64, layout: Layout) -> Case {
    Case::new(
        name("group_norm", shape, &format!("g{groups} silu {}", layout.name()), BF16),
        with_parameters(shape, 1, layout),
        move |t| tch_ops::group_norm(&t[0], groups, t.get(1), t.get(2), 1e-5, Activation::Silu),
        move |t| t[0].group_norm(groups, t.get(1), t.get(2), 1e-5, true).silu(),
    )
}

pub fn all() -> Vec<Case> {
    vec![
        batch_norm(&[128, 64, 112, 112], F32, Nchw, false),
        batch_norm(&[128, 1024, 14, 14], BF16, Nchw, false),
        batch_norm(&[128, 256, 56, 56], BF16, Nhwc, false),
        batch_norm(&[128, 256, 56, 56], BF16, Nhwc, true),
        batch_norm_silu(&[64, 416, 14, 14]),
        layer_norm(&[200_704, 96], 1),
        layer_norm(&[25_216, 768], 1),
        layer_norm(&[64, 96, 56, 56], 1),
        group_norm_silu(&[16, 320, 64, 64], 32, Nhwc),
        group_norm_silu(&[8, 128, 256, 256], 32, Nchw),
    ]
}
