//! The layers of well-known networks, each distinct one once, and random ones.

use tch::Kind::{BFloat16 as BF16, Float as F32};

use crate::cases::{Case, Layout, depthwise};
use crate::products::{Convolution, conv2d};
use crate::random_shapes::{depthwise_layer, irnn_layer, msd_network, shift_layer, sweep};

/// Channels, the input's side, the kernel's side and the stride.
type DepthwiseLayer = [i64; 4];

#[rustfmt::skip]
const MOBILENET_V2: &[DepthwiseLayer] = &[
    [32, 112, 3, 1], [96, 112, 3, 2], [144, 56, 3, 1], [144, 56, 3, 2], [192, 28, 3, 1],
    [192, 28, 3, 2], [384, 14, 3, 1], [576, 14, 3, 1], [576, 14, 3, 2], [960, 7, 3, 1],
];

/// Its first three are MobileNetV2's.
#[rustfmt::skip]
const EFFICIENTNET_B0: &[DepthwiseLayer] = &[
    [144, 56, 5, 2], [240, 28, 5, 1], [240, 28, 3, 2], [480, 14, 3, 1], [480, 14, 5, 1],
    [672, 14, 5, 1], [672, 14, 5, 2], [1152, 7, 5, 1], [1152, 7, 3, 1],
];

const CONVNEXT_T: &[DepthwiseLayer] = &[[96, 56, 7, 1], [192, 28, 7, 1], [384, 14, 7, 1], [768, 7, 7, 1]];

/// The bottleneck networks of depth 50, whose 3x3 convolutions have `groups` and start `width` wide.
fn bottlenecks(groups: i64, width: i64) -> Vec<Convolution> {
    let layer = |channels, side, filters, kernel, stride| Convolution {
        stride,
        ..Convolution::new([128, channels, side, side], filters, kernel)
    };
    let (mut layers, mut channels, mut side) = (vec![layer(3, 224, 64, 7, 2)], 64, 56);
    for (stage, stride) in [1, 2, 2, 2].into_iter().enumerate() {
        let (inner, outer, next) = (width << stage, 256 << stage, side / stride);
        layers.extend([
            layer(channels, side, inner, 1, 1),
            Convolution { groups, ..layer(inner, side, inner, 3, stride) },
            layer(channels, side, outer, 1, stride),
            layer(inner, next, outer, 1, 1),
            layer(outer, next, inner, 1, 1),
            Convolution { groups, ..layer(inner, next, inner, 3, 1) },
        ]);
        (channels, side) = (outer, next);
    }
    layers
        .iter()
        .enumerate()
        .filter(|(i, layer)| !layers[..*i].contains(layer))
        .map(|(_, layer)| *layer)
        .collect()
}

/// Each sweep's name and cases.
pub fn all() -> Vec<(String, Vec<Case>)> {
    let mut sweeps = vec![];
    for (kind, layout, label) in [(F32, Layout::Nchw, "f32 nchw"), (BF16, Layout::Nhwc, "bf16 nhwc")] {
        for batch in [8, 128] {
            let case = |&[channels, side, kernel, stride]: &DepthwiseLayer| {
                depthwise([batch, channels, side, side], [kernel; 2], [stride; 2], kind, layout, kernel == 7)
            };
            let cases = [MOBILENET_V2, EFFICIENTNET_B0, CONVNEXT_T].concat().iter().map(case).collect();
            sweeps.push((format!("depthwise sweep, batch {batch}, {label}"), cases));
        }
    }
    for (name, groups, width) in [("ResNet-50", 1, 64), ("ResNeXt-50", 32, 128)] {
        let cases =
            bottlenecks(groups, width).into_iter().map(|layer| conv2d(layer, BF16, Layout::Nhwc)).collect();
        sweeps.push((format!("convolution sweep, {name}, batch 128, bf16 nhwc"), cases));
    }
    sweeps.extend([
        ("random depthwise".into(), sweep(200, depthwise_layer)),
        ("random MSD".into(), sweep(30, msd_network)),
        ("random IRNN".into(), sweep(30, irnn_layer)),
        ("random shift".into(), sweep(30, shift_layer)),
    ]);
    sweeps
}
