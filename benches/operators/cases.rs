//! What is timed.

use tch::Kind::{BFloat16 as BF16, Float as F32};
use tch::{Device, Kind, Tensor};

use crate::reference;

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
}

impl Case {
    fn new(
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
        }
    }
}

type Shape = &'static [i64];

fn name(operator: &str, shape: &[i64], note: &str, kind: Kind) -> String {
    let shape = shape.iter().map(i64::to_string).collect::<Vec<_>>().join("x");
    [operator, &shape, note, if kind == F32 { "f32" } else { "bf16" }].join(" ").replace("  ", " ")
}

fn randn(shape: &[i64], deviation: f64, kind: Kind, device: Device) -> Tensor {
    (Tensor::randn(shape, (F32, device)) * deviation).to_kind(kind)
}

fn product(sizes: &[i64]) -> f64 {
    sizes.iter().product::<i64>() as f64
}

fn msd_weight(outputs: i64, channels: i64, rank: usize, kind: Kind, device: Device) -> Tensor {
    let shape = &[outputs, channels, 3, 3, 3][..rank];
    randn(shape, product(&shape[1..]).powf(-0.5), kind, device)
}

fn msd_block(shape: Shape, depth: i64, width: i64, kind: Kind) -> Case {
    let channels = move |layer: i64| shape[1] + layer * width;
    let dilations = move || (1..=10).cycle().take(depth as usize).collect::<Vec<_>>();
    let case = Case::new(
        name("msd_block", shape, &format!("depth{depth} width{width}"), kind),
        move |device| {
            let weights =
                (0..depth).map(|layer| msd_weight(width, channels(layer), shape.len(), kind, device));
            [randn(shape, 1.0, kind, device), randn(&[depth * width], 0.1, kind, device)]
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

pub fn for_device(device: Device) -> Vec<Case> {
    if !device.is_cuda() {
        return vec![msd_block(&[1, 1, 256, 256], 30, 1, F32), msd_conv(&[1, 32, 256, 256], 5, F32)];
    }
    vec![
        msd_block(&[4, 1, 512, 512], 100, 1, F32),
        msd_block(&[4, 1, 512, 512], 100, 1, BF16),
        msd_block(&[16, 1, 128, 128], 30, 1, F32),
        msd_block(&[4, 5, 256, 256], 50, 2, F32),
        msd_block(&[1, 1, 96, 96, 96], 30, 1, F32),
        msd_conv(&[8, 32, 512, 512], 5, F32),
    ]
}
