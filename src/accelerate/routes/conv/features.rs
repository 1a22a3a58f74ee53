//! A convolution as the rule sees it.

use tch::{Kind, Tensor};

use super::call::Call;
use crate::Result;
use crate::accelerate::routes::{Pass, alignment, family_of, is_plain, needs};
use crate::accelerate::rule::Problem;
use crate::kernels::depthwise::Shape;
use crate::kernels::{self, Machine};
use crate::sys::abi::index::Axis;
use crate::sys::abi::launch::Card;
use crate::tensor::layout::Layout;

/// `channels` and `filters` are those of one group; `stride` is the product of the axes'; `pixels` and `width` are the
/// output's; `inputs` and `outputs` count elements; `alignment` is that of the innermost runs, in bytes; `unrolled` is for
/// the depthwise stencils, `rolling` and `line`. A transposed convolution has the features of the one whose dgrad it is.
pub const FEATURES: [&str; 22] = [
    "bytes",
    "tensor_cores",
    "nhwc",
    "is_plain",
    "alignment",
    "bias",
    "batch",
    "groups",
    "channels",
    "filters",
    "taps",
    "kernel_height",
    "kernel_width",
    "stride",
    "dilation",
    "pixels",
    "width",
    "inputs",
    "outputs",
    "products",
    "rank",
    "unrolled",
];

/// `read` are the images that the pass reads.
pub fn problem(conv: &Call, pass: Pass, card: &Card, has_bias: bool, read: &[&Tensor]) -> Result<Problem> {
    let (shape, is_depthwise, is_transposed, allows_tf32) = match conv {
        Call::Planar(conv) => {
            (Shape::from(conv.geometry()?), conv.is_depthwise, false, conv.allows_tf32 == Some(true))
        }
        Call::Depthwise(conv) => (conv.shape()?, true, conv.is_transposed, false),
    };
    let (geometry, kind, layout, rank) =
        (shape.geometry, conv.kind(), conv.layout(), conv.x().dim() as i64 - 2);
    let axes @ [_, y, x] = [shape.depth, geometry.axes[0], geometry.axes[1]];
    let product =
        |of: fn(Axis) -> i32| axes.into_iter().fold(1, |all: i64, axis| all.saturating_mul(of(axis).into()));
    let (input_pixels, pixels, taps) = (product(|a| a.size), product(|a| a.outputs), product(|a| a.kernel));
    let [inputs, outputs] = [(geometry.channels, input_pixels), (geometry.filters, pixels)]
        .map(|(each, pixels)| (geometry.batch * geometry.groups * each).saturating_mul(pixels));
    needs(inputs > 0, "the batch is empty")?;
    let is_nhwc = layout == Layout::ChannelsLast;
    needs(
        !(is_depthwise && is_nhwc) || inputs.max(outputs) <= i32::MAX.into(),
        "at this size libtorch's layout depends on the release of cuDNN",
    )?;

    let machine =
        Machine { kind, is_tf32: kind == Kind::Float && allows_tf32, has_wgmma: card.has_wgmma != 0 };
    let pass = match (pass, is_transposed) {
        (Pass::Forward, false) | (Pass::Dgrad, true) => kernels::conv::Pass::Forward,
        (Pass::Forward | Pass::Dgrad, _) => kernels::conv::Pass::Dgrad,
        _ => kernels::conv::Pass::Wgrad,
    };
    let config = match is_depthwise {
        true => kernels::depthwise::best_config(&shape, kind, pass)?,
        false => kernels::conv::best_config(&geometry, machine, pass)?,
    };
    let runs = match (is_nhwc, is_depthwise) {
        (true, true) => geometry.groups,
        (true, false) => geometry.channels | geometry.filters,
        (false, _) if taps == 1 => pixels | input_pixels,
        (false, _) => (x.outputs | x.size).into(),
    };
    let values: [i64; FEATURES.len()] = [
        machine.element_bytes(),
        (machine.has_tensor_cores() && !is_depthwise).into(),
        is_nhwc.into(),
        read.iter().try_fold(true, |all, image| is_plain(layout, image).map(|is| all && is))?.into(),
        alignment(runs, machine.element_bytes()),
        has_bias.into(),
        geometry.batch,
        geometry.groups,
        geometry.channels,
        geometry.filters,
        taps,
        y.kernel.into(),
        x.kernel.into(),
        product(|axis| axis.stride),
        axes.into_iter().fold(1, |most, axis| most.max(axis.dilation)).into(),
        pixels,
        x.outputs.into(),
        inputs,
        outputs,
        outputs.saturating_mul(geometry.channels * taps),
        rank,
        ["depthwise stencil", "depthwise rolling", "depthwise line"]
            .iter()
            .any(|name| config.starts_with(name))
            .into(),
    ];
    // A dense convolution's speed follows its kernel, and a depthwise one's rival follows its form.
    let family = match (is_depthwise, is_transposed) {
        (false, _) => family_of(&config),
        (true, false) => format!("depthwise-{rank}d"),
        (true, true) => "depthwise-transposed".into(),
    };
    Ok(Problem { family, features: FEATURES.into_iter().zip(values).collect() })
}
