//! The cases of `matmul`, `conv2d` and `shift_conv2d`. The convolutions allow TF32, as libtorch does by default.

use std::cell::OnceCell;
use std::rc::Rc;

use tch::Kind::{BFloat16 as BF16, Float as F32};
use tch::{Kind, Tensor};
use tch_ops::{Conv2dOptions, ShiftOptions, Window};

use crate::cases::Layout::{self, Nchw, Nhwc};
use crate::cases::{Case, name, product, randn};

#[derive(Clone, Copy, PartialEq)]
pub struct Convolution {
    pub shape: [i64; 4],
    pub filters: i64,
    pub kernel: i64,
    pub stride: i64,
    pub dilation: i64,
    pub groups: i64,
    /// With a bias and a ReLU.
    pub is_fused: bool,
}

impl Convolution {
    pub fn new(shape: [i64; 4], filters: i64, kernel: i64) -> Self {
        Self { shape, filters, kernel, stride: 1, dilation: 1, groups: 1, is_fused: false }
    }
}

pub fn conv2d(layer: Convolution, kind: Kind, layout: Layout) -> Case {
    let Convolution { shape, filters, kernel, stride, dilation, groups, is_fused } = layer;
    let window = Window { stride: [stride; 2], padding: [kernel / 2 * dilation; 2], dilation: [dilation; 2] };
    let weight = [filters, shape[1] / groups, kernel, kernel];
    let fused = if is_fused { "bias relu " } else { "" };
    let case = Case::new(
        name(
            "conv2d",
            &shape,
            &format!("k{kernel} s{stride} d{dilation} g{groups} out{filters} {fused}{}", layout.name()),
            kind,
        ),
        move |device| {
            let tensors = [
                randn(&shape, 1.0, kind, device),
                randn(&weight, product(&weight[1..]).powf(-0.5), kind, device),
            ];
            let bias = is_fused.then(|| randn(&[filters], 1.0, kind, device));
            tensors.into_iter().map(|tensor| layout.of(tensor)).chain(bias).collect()
        },
        move |t| tch_ops::conv2d(&t[0], &t[1], t.get(2), Conv2dOptions { window, groups, relu: is_fused }),
        move |t| {
            let y = t[0].conv2d(&t[1], t.get(2), window.stride, window.padding, window.dilation, groups);
            if is_fused { y.relu() } else { y }
        },
    );
    let flops = 2.0 * product(&shape) / product(&[shape[1], stride, stride]) * product(&weight);
    Case { flops, allows_tf32: true, ..case }
}

/// The built-in way shifts by a depthwise convolution whose filters each hold a single 1.
pub fn shift_conv2d(shape: [i64; 4], filters: i64, stride: i64, kind: Kind, layout: Layout) -> Case {
    let channels = shape[1];
    let made = Rc::new(OnceCell::new());
    let constants = move |x: &Tensor| {
        let make = || {
            let place = Tensor::arange(channels, (Kind::Int64, x.device())).remainder(9);
            let shifts = Tensor::stack(&[place.floor_divide_scalar(3), place.remainder(3)], 1) - 1i64;
            [shifts, layout.of(place.one_hot(9).view([-1, 1, 3, 3]).to_kind(kind))]
        };
        made.get_or_init(make).each_ref().map(Tensor::shallow_clone)
    };
    let (shared, options) = (constants.clone(), ShiftOptions { stride: [stride; 2], ..Default::default() });
    let note = if stride == 1 { String::new() } else { format!("s{stride}") };
    let case = Case::new(
        name("shift_conv2d", &shape, &format!("out{filters} {note} {}", layout.name()), kind),
        move |device| {
            vec![
                layout.of(randn(&shape, 1.0, kind, device)),
                randn(&[filters, channels], (channels as f64).powf(-0.5), kind, device),
            ]
        },
        move |t| tch_ops::shift_conv2d(&t[0], &t[1], None, &constants(&t[0])[0], options),
        move |t| {
            let shifted = t[0].conv2d(&shared(&t[0])[1], None::<Tensor>, stride, 1, 1, channels);
            shifted.conv2d(&t[1].view([filters, channels, 1, 1]), None::<Tensor>, 1, 0, 1, 1)
        },
    );
    Case { flops: 2.0 * product(&shape) * filters as f64 / product(&[stride; 2]), allows_tf32: true, ..case }
}

fn matmul(a: &'static [i64], b: &'static [i64], kind: Kind, allows_tf32: bool) -> Case {
    let columns = b[b.len() - 1];
    let case = Case::new(
        name("matmul", a, &format!("n{columns} {}", if allows_tf32 { "tf32" } else { "" }), kind),
        move |device| [a, b].map(|shape| randn(shape, 1.0, kind, device)).into(),
        |t| tch_ops::matmul(&t[0], &t[1]),
        |t| t[0].matmul(&t[1]),
    );
    Case { flops: 2.0 * product(a) * columns as f64, allows_tf32, ..case }
}

/// A vision transformer's scores, whose rows are no multiple of 16 bytes.
fn attention_scores(shape: [i64; 3]) -> Case {
    let case = Case::new(
        name("matmul", &shape, "transposed", BF16),
        move |device| [shape; 2].map(|shape| randn(&shape, 1.0, BF16, device)).into(),
        |t| tch_ops::matmul(&t[0], &t[1].mt()),
        |t| t[0].matmul(&t[1].mt()),
    );
    Case { flops: 2.0 * product(&shape) * shape[1] as f64, ..case }
}

pub fn all() -> Vec<Case> {
    let layer = Convolution::new;
    vec![
        conv2d(layer([128, 64, 56, 56], 64, 3), BF16, Nhwc),
        conv2d(Convolution { is_fused: true, ..layer([128, 64, 56, 56], 64, 3) }, BF16, Nhwc),
        conv2d(layer([64, 128, 56, 56], 32, 3), BF16, Nhwc),
        conv2d(layer([128, 256, 14, 14], 256, 3), BF16, Nhwc),
        conv2d(Convolution { stride: 2, ..layer([128, 128, 56, 56], 128, 3) }, BF16, Nhwc),
        conv2d(layer([128, 256, 56, 56], 64, 1), BF16, Nhwc),
        conv2d(layer([64, 320, 7, 7], 1280, 1), BF16, Nhwc),
        conv2d(Convolution { stride: 2, ..layer([128, 3, 224, 224], 64, 7) }, BF16, Nhwc),
        conv2d(Convolution { groups: 32, ..layer([128, 128, 56, 56], 128, 3) }, BF16, Nhwc),
        conv2d(Convolution { groups: 32, ..layer([128, 256, 28, 28], 256, 3) }, F32, Nchw),
        conv2d(Convolution { dilation: 2, is_fused: true, ..layer([16, 32, 256, 256], 32, 3) }, F32, Nchw),
        conv2d(layer([128, 128, 28, 28], 128, 3), F32, Nchw),
        shift_conv2d([512, 144, 32, 32], 16, 1, F32, Nchw),
        shift_conv2d([256, 256, 16, 16], 256, 1, BF16, Nchw),
        shift_conv2d([128, 256, 56, 56], 256, 1, BF16, Nhwc),
        shift_conv2d([128, 144, 14, 14], 288, 1, F32, Nchw),
        shift_conv2d([128, 128, 28, 28], 128, 1, F32, Nhwc),
        shift_conv2d([128, 96, 56, 56], 96, 2, BF16, Nhwc),
        matmul(&[4096, 4096], &[4096, 4096], BF16, false),
        matmul(&[4096, 4096], &[4096, 4096], F32, true),
        matmul(&[4096, 4096], &[4096, 4096], F32, false),
        matmul(&[12_608, 768], &[768, 3072], BF16, false),
        matmul(&[256, 512, 64], &[256, 64, 512], BF16, false),
        matmul(&[512, 256], &[256, 256], F32, false),
        matmul(&[100_000, 17, 17], &[100_000, 17, 17], BF16, false),
        matmul(&[8192, 768], &[768, 50_257], BF16, false),
        matmul(&[16, 4096], &[4096, 4096], BF16, false),
        matmul(&[1, 4096], &[4096, 11_008], BF16, false),
        attention_scores([384, 197, 64]),
    ]
}
