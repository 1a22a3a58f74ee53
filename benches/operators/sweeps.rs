//! The layers of well-known networks, each distinct one once.

use tch::Kind::{BFloat16 as BF16, Float as F32};

use crate::cases::{Case, Layout, depthwise};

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
    sweeps
}
