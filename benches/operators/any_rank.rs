//! The cases of `conv` and `conv_transpose`, in 1D, 2D and 3D.

use tch::Kind::{self, BFloat16 as BF16, Float as F32};

use crate::cases::Layout::{self, Nchw, Nhwc};
use crate::cases::{Case, name, product, randn};
use crate::reference::Geometry;

pub enum Filters {
    /// So many for each channel.
    Depthwise(i64),
    Dense(i64),
}

/// Its padding is half of what the kernel spans.
pub struct Layer {
    pub shape: Vec<i64>,
    pub filters: Filters,
    pub kernel: Vec<i64>,
    pub stride: i64,
    pub dilation: i64,
    pub is_transposed: bool,
}

impl Layer {
    fn new(shape: &[i64], filters: Filters, side: i64) -> Self {
        let kernel = vec![side; shape.len() - 2];
        Self { shape: shape.into(), filters, kernel, stride: 1, dilation: 1, is_transposed: false }
    }

    fn doubling(self) -> Self {
        Self { stride: 2, is_transposed: true, ..self }
    }

    pub fn case(self, kind: Kind, layout: Layout) -> Case {
        let Self { shape, filters, kernel, stride, dilation, is_transposed } = self;
        let (rank, channels) = (kernel.len(), shape[1]);
        let (groups, per_group, label) = match filters {
            Filters::Depthwise(multiplier) => (channels, multiplier, "m"),
            Filters::Dense(count) => (1, count, "out"),
        };
        let counts =
            if is_transposed { [channels, per_group] } else { [groups * per_group, channels / groups] };
        let weight = [&counts[..], &kernel[..]].concat();

        let form = if is_transposed { "conv_transpose" } else { "conv" };
        let note = format!("k{kernel:?} s{stride} d{dilation} {label}{per_group} {}", layout.name());
        let (name, taps) = (name(form, &shape, &note, kind), product(&kernel));
        let windows = product(&shape) * per_group as f64
            / if is_transposed { 1.0 } else { (stride as f64).powi(rank as i32) };
        let deviation = (taps * (channels / groups) as f64).powf(-0.5);
        let geometry = Geometry {
            padding: kernel.iter().map(|side| dilation * (side - 1) / 2).collect(),
            kernel,
            stride: vec![stride; rank],
            dilation: vec![dilation; rank],
            output_padding: vec![0; rank],
            groups,
        };
        let (plain, transposed) = (geometry.options(), geometry.transposed_options());
        let case = Case::new(
            name,
            move |device| {
                [randn(&shape, 1.0, kind, device), randn(&weight, deviation, kind, device)]
                    .map(|t| layout.of(t))
                    .into()
            },
            move |t| match is_transposed {
                true => tch_ops::conv_transpose(&t[0], &t[1], None, &transposed),
                false => tch_ops::conv(&t[0], &t[1], None, None, &plain),
            },
            move |t| {
                let Geometry { stride, padding, dilation, output_padding, .. } = &geometry;
                t[0].convolution(
                    &t[1],
                    t.get(2),
                    stride,
                    padding,
                    dilation,
                    is_transposed,
                    output_padding,
                    groups,
                )
            },
        );
        Case { flops: 2.0 * windows * taps, ..case }
    }
}

pub fn all() -> Vec<Case> {
    let depthwise = |shape: &[i64], side| Layer::new(shape, Filters::Depthwise(1), side);
    vec![
        depthwise(&[32, 512, 1000], 31).case(BF16, Nchw),
        depthwise(&[8, 4096, 2048], 3).case(BF16, Nchw),
        Layer { dilation: 12, ..depthwise(&[8, 2048, 33, 33], 3) }.case(F32, Nchw),
        Layer { stride: 2, ..depthwise(&[64, 96, 56, 56], 7) }.case(BF16, Nhwc),
        depthwise(&[2, 32, 96, 96, 96], 3).case(BF16, Nchw),
        depthwise(&[16, 108, 16, 28, 28], 3).case(BF16, Nhwc),
        depthwise(&[2, 64, 48, 48, 48], 5).case(BF16, Nchw),
        depthwise(&[2, 48, 48, 48, 48], 7).case(F32, Nchw),
        depthwise(&[32, 64, 64, 64], 4).doubling().case(BF16, Nhwc),
        Layer::new(&[32, 128, 64, 64], Filters::Dense(64), 2).doubling().case(BF16, Nhwc),
        Layer::new(&[2, 32, 64, 64, 64], Filters::Dense(32), 3).case(BF16, Nhwc),
    ]
}
