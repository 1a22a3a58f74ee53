//! What is timed.

use Layout::{Nchw, Nhwc};
use tch::Kind::{BFloat16 as BF16, Float as F32};
use tch::{Device, Kind, Tensor};
use tch_ops::Window;

use crate::norms::{self, batch_norm};
use crate::{any_rank, products, reference};

pub type Contender = Box<dyn Fn(&[Tensor]) -> Tensor>;

pub struct Case {
    pub name: String,
    pub inputs: Box<dyn Fn(Device) -> Vec<Tensor>>,
    pub ours: Contender,
    pub builtin: Contender,
    /// Of the forward pass.
    pub flops: f64,
    /// Whether the backward pass must read the inputs.
    pub rereads: bool,
    pub allows_tf32: bool,
    /// The same case at sizes that are multiples of 16, which a sweep compares it with.
    pub rounded: Option<Box<Case>>,
}

impl Case {
    pub fn new(
        name: String,
        inputs: impl Fn(Device) -> Vec<Tensor> + 'static,
        ours: impl Fn(&[Tensor]) -> Tensor + 'static,
        builtin: impl Fn(&[Tensor]) -> Tensor + 'static,
    ) -> Self {
        Self {
            name,
            inputs: Box::new(inputs),
            ours: Box::new(ours),
            builtin: Box::new(builtin),
            flops: 0.0,
            rereads: true,
            allows_tf32: false,
            rounded: None,
        }
    }
}

pub type Shape = &'static [i64];

pub fn name(operator: &str, shape: &[i64], note: &str, kind: Kind) -> String {
    let shape = shape.iter().map(i64::to_string).collect::<Vec<_>>().join("x");
    [operator, &shape, note, if kind == F32 { "f32" } else { "bf16" }].join(" ").replace("  ", " ")
}

pub fn randn(shape: &[i64], deviation: f64, kind: Kind, device: Device) -> Tensor {
    (Tensor::randn(shape, (F32, device)) * deviation).to_kind(kind)
}

pub fn product(sizes: &[i64]) -> f64 {
    sizes.iter().product::<i64>() as f64
}

fn msd_weight(outputs: i64, channels: i64, rank: usize, kind: Kind, device: Device) -> Tensor {
    let shape = &[outputs, channels, 3, 3, 3][..rank];
    randn(shape, product(&shape[1..]).powf(-0.5), kind, device)
}

/// Its dilations cycle from 1 to `reach`.
pub fn msd_block<const RANK: usize>(
    shape: [i64; RANK],
    depth: i64,
    width: i64,
    reach: i64,
    kind: Kind,
) -> Case {
    let channels = move |layer: i64| shape[1] + layer * width;
    let dilations = move || (1..=reach).cycle().take(depth as usize).collect::<Vec<_>>();
    let note = if reach == 10 { String::new() } else { format!(" d{reach}") };
    let case = Case::new(
        name("msd_block", &shape, &format!("depth{depth} width{width}{note}"), kind),
        move |device| {
            let weights =
                (0..depth).map(|layer| msd_weight(width, channels(layer), shape.len(), kind, device));
            [randn(&shape, 1.0, kind, device), randn(&[depth * width], 0.1, kind, device)]
                .into_iter()
                .chain(weights)
                .collect()
        },
        move |t| tch_ops::msd_block(&t[0], &t[2..], &t[1], &dilations()),
        move |t| reference::msd_block(&t[0], &t[2..], &t[1], &dilations(), None),
    );
    let per_pixel = 3i64.pow(shape.len() as u32 - 2) * width * (0..depth).map(channels).sum::<i64>();
    Case { flops: 2.0 * product(&[shape[0], per_pixel]) * product(&shape[2..]), ..case }
}

fn msd_conv(shape: Shape, dilation: i64, kind: Kind) -> Case {
    let case = Case::new(
        name("msd_conv", shape, &format!("d{dilation}"), kind),
        move |device| {
            vec![
                randn(shape, 1.0, kind, device),
                msd_weight(1, shape[1], 4, kind, device),
                randn(&[1], 1.0, kind, device),
            ]
        },
        move |t| tch_ops::msd_conv(&t[0], &t[1], t.get(2), dilation, true),
        move |t| reference::msd_conv(&t[0], &t[1], t.get(2), dilation, true),
    );
    Case { flops: 18.0 * product(shape), ..case }
}

pub fn irnn(shape: [i64; 4], kind: Kind) -> Case {
    let parameter = move |device| randn(&[4, shape[1]], 1.0, kind, device);
    Case::new(
        name("irnn", &shape, "", kind),
        move |device| {
            vec![randn(&shape, 1.0, kind, device), parameter(device).tanh() * 0.8, parameter(device)]
        },
        |t| tch_ops::irnn(&t[0], &t[1], &t[2]),
        |t| reference::irnn(&t[0], &t[1], &t[2]),
    )
}

fn ncrelu(shape: Shape, kind: Kind) -> Case {
    let inputs = move |device| vec![randn(shape, 1.0, kind, device)];
    Case::new(
        name("ncrelu", shape, "", kind),
        inputs,
        |t| tch_ops::ncrelu(&t[0]),
        |t| reference::ncrelu(&t[0]),
    )
}

/// Padded so that stride 1 keeps the size.
fn same(kernel: [i64; 2], stride: [i64; 2]) -> Window {
    Window { stride, padding: kernel.map(|side| side / 2), ..Default::default() }
}

fn im2col(shape: Shape, kernel: i64, stride: i64, kind: Kind) -> Case {
    let window = same([kernel; 2], [stride; 2]);
    let case = Case::new(
        name("im2col", shape, &format!("k{kernel} s{stride}"), kind),
        move |device| vec![randn(shape, 1.0, kind, device)],
        move |t| tch_ops::im2col(&t[0], [kernel; 2], window).flatten(1, 3).flatten(2, 3),
        move |t| t[0].im2col([kernel; 2], window.dilation, window.padding, window.stride),
    );
    Case { rereads: false, ..case }
}

fn col2im(shape: Shape, kind: Kind) -> Case {
    let window = same([shape[2], shape[3]], [1; 2]);
    let case = Case::new(
        name("col2im", shape, "", kind),
        move |device| vec![randn(shape, 1.0, kind, device)],
        move |t| tch_ops::col2im(&t[0], None, window),
        move |t| {
            t[0].flatten(1, 3).flatten(2, 3).col2im(
                &shape[4..],
                &shape[2..4],
                window.dilation,
                window.padding,
                window.stride,
            )
        },
    );
    Case { rereads: false, ..case }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Nchw,
    Nhwc,
}

impl Layout {
    pub fn of(self, tensor: Tensor) -> Tensor {
        if self == Nchw { tensor } else { tensor.movedim(1, -1).contiguous().movedim(-1, 1) }
    }

    pub fn name(self) -> &'static str {
        if self == Nchw { "nchw" } else { "nhwc" }
    }
}

pub fn depthwise(
    shape: [i64; 4],
    kernel: [i64; 2],
    stride: [i64; 2],
    kind: Kind,
    layout: Layout,
    bias: bool,
) -> Case {
    let (window, channels) = (same(kernel, stride), shape[1]);
    let note = format!(
        "k{}x{} s{} {}{}",
        kernel[0],
        kernel[1],
        stride[0],
        if bias { "bias " } else { "" },
        layout.name()
    );
    let case = Case::new(
        name("depthwise_conv2d", &shape, &note, kind),
        move |device| {
            let weight =
                randn(&[channels, 1, kernel[0], kernel[1]], product(&kernel).powf(-0.5), kind, device);
            let tensors = [randn(&shape, 1.0, kind, device), weight].map(|tensor| layout.of(tensor));
            tensors.into_iter().chain(bias.then(|| randn(&[channels], 1.0, kind, device))).collect()
        },
        move |t| tch_ops::depthwise_conv2d(&t[0], &t[1], t.get(2), window),
        move |t| t[0].conv2d(&t[1], t.get(2), stride, window.padding, window.dilation, channels),
    );
    Case { flops: 2.0 * product(&shape) * product(&kernel) / product(&stride), ..case }
}

/// An operator on plain random tensors.
fn plain(
    operator: &str,
    note: &str,
    shapes: &[Shape],
    kind: Kind,
    ours: fn(&[Tensor]) -> Tensor,
    builtin: fn(&[Tensor]) -> Tensor,
) -> Case {
    let (name, shapes) = (name(operator, shapes[0], note, kind), shapes.to_vec());
    let case = Case::new(
        name,
        move |device| shapes.iter().map(|shape| randn(shape, 1.0, kind, device)).collect(),
        ours,
        builtin,
    );
    Case { rereads: !matches!(operator, "sum" | "permute" | "slice"), ..case }
}

fn primitives() -> Vec<Case> {
    const IMAGE: Shape = &[128, 256, 56, 56];
    const SQUARE: Shape = &[16384, 16384];
    vec![
        plain("exp", "", &[IMAGE], F32, |t| tch_ops::exp(&t[0]), |t| t[0].exp()),
        plain(
            "mul",
            "per-channel",
            &[IMAGE, &[256, 1, 1]],
            BF16,
            |t| tch_ops::mul(&t[0], &t[1]),
            |t| &t[0] * &t[1],
        ),
        plain(
            "sum",
            "per-channel",
            &[IMAGE],
            F32,
            |t| tch_ops::sum(&t[0], &[0, 2, 3], false),
            |t| t[0].sum_dim_intlist(&[0, 2, 3][..], false, None),
        ),
        plain("amax", "rows", &[SQUARE], F32, |t| tch_ops::amax(&t[0], &[1], false), |t| t[0].amax(1, false)),
        plain(
            "permute",
            "to-nhwc",
            &[IMAGE],
            BF16,
            |t| tch_ops::permute(&t[0], &[0, 2, 3, 1]),
            |t| t[0].permute([0, 2, 3, 1]).contiguous(),
        ),
        plain(
            "slice",
            "pad",
            &[IMAGE],
            F32,
            |t| tch_ops::slice(&t[0], &[0, 0, -1, -1], &[128, 256, 57, 57]),
            |t| t[0].constant_pad_nd([1; 4]),
        ),
        plain(
            "map",
            "scaled mish",
            &[IMAGE, &[256, 1, 1]],
            F32,
            |t| tch_ops::map("b * a * tanh(log(1 + exp(a)))", t),
            |t| &t[1] * &t[0] * (t[0].exp() + 1).log().tanh(),
        ),
        plain(
            "map_reduce",
            "charbonnier",
            &[IMAGE, IMAGE],
            F32,
            |t| tch_ops::map_reduce("sqrt((a - b) * (a - b) + 1e-3)", t, "sum", &[1, 2, 3], false),
            |t| ((&t[0] - &t[1]).square() + 1e-3).sqrt().sum_dim_intlist(&[1, 2, 3][..], false, None),
        ),
    ]
}

pub fn for_device(device: Device) -> Vec<Case> {
    if !device.is_cuda() {
        return vec![
            msd_block([1, 1, 256, 256], 30, 1, 10, F32),
            msd_conv(&[1, 32, 256, 256], 5, F32),
            irnn([4, 32, 128, 128], F32),
            ncrelu(&[8, 64, 56, 56], F32),
            batch_norm(&[8, 64, 56, 56], F32, Nchw, true),
        ];
    }
    let layers = [
        msd_block([4, 1, 512, 512], 100, 1, 10, F32),
        msd_block([4, 1, 512, 512], 100, 1, 10, BF16),
        msd_block([16, 1, 128, 128], 30, 1, 10, F32),
        msd_block([4, 5, 256, 256], 50, 2, 10, F32),
        msd_block([1, 1, 96, 96, 96], 30, 1, 10, F32),
        msd_block([1, 3, 256, 256], 30, 4, 10, F32),
        msd_block([2, 1, 501, 397], 40, 1, 10, F32),
        msd_conv(&[8, 32, 512, 512], 5, F32),
        irnn([16, 32, 256, 256], F32),
        irnn([16, 32, 256, 256], BF16),
        irnn([4, 512, 13, 13], F32),
        irnn([8, 32, 321, 181], F32),
        ncrelu(&[64, 128, 112, 112], F32),
        im2col(&[32, 64, 56, 56], 3, 1, F32),
        im2col(&[64, 3, 224, 224], 7, 2, BF16),
        col2im(&[32, 64, 3, 3, 56, 56], F32),
        depthwise([128, 144, 56, 56], [3, 3], [1, 1], F32, Nchw, false),
        depthwise([128, 144, 56, 56], [3, 3], [1, 1], BF16, Nhwc, false),
        depthwise([128, 96, 56, 56], [7, 7], [1, 1], F32, Nchw, false),
        depthwise([128, 96, 56, 56], [7, 7], [1, 1], BF16, Nhwc, true),
        depthwise([128, 384, 14, 14], [7, 7], [1, 1], BF16, Nhwc, false),
        depthwise([256, 32, 40, 400], [7, 3], [2, 1], F32, Nchw, false),
        depthwise([64, 384, 32, 32], [13, 13], [1, 1], BF16, Nchw, false),
        depthwise([64, 512, 14, 14], [13, 13], [1, 1], BF16, Nhwc, false),
        depthwise([64, 384, 32, 32], [31, 31], [1, 1], F32, Nchw, false),
        depthwise([64, 384, 32, 32], [31, 31], [1, 1], BF16, Nchw, false),
        depthwise([64, 128, 56, 56], [31, 31], [1, 1], BF16, Nhwc, false),
        depthwise([64, 128, 56, 56], [51, 5], [1, 1], BF16, Nchw, false),
    ];
    layers
        .into_iter()
        .chain([any_rank::all(), norms::all(), products::all()].into_iter().flatten())
        .chain(primitives())
        .collect()
}
