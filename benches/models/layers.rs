//! Each layer twice, from this crate and from tch's built-ins, with the same variables and start values.

use tch::Tensor;
use tch::nn::{Module, ModuleT, Path};
use tch_ops::{Activation, ConvOptions, Window, nn};

use crate::reference;

/// Its flag says whether it is training.
pub type Layer = tch::nn::SequentialT;

pub fn layer(forward: impl Fn(&Tensor, bool) -> Tensor + Send + 'static) -> Layer {
    tch::nn::seq_t().add_fn_t(forward)
}

pub fn identity() -> Layer {
    layer(|x, _| x.shallow_clone())
}

pub fn chain(layers: impl IntoIterator<Item = Layer>) -> Layer {
    layers.into_iter().fold(tch::nn::seq_t(), Layer::add)
}

#[derive(Clone, Copy)]
pub struct Conv {
    pub channels: i64,
    pub filters: i64,
    pub kernel: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
    pub groups: i64,
    pub bias: bool,
}

impl Conv {
    /// Padded so that stride 1 keeps the size, and without a bias.
    pub fn new(channels: i64, filters: i64, kernel: i64, stride: i64) -> Self {
        Self { channels, filters, kernel, stride, padding: kernel / 2, dilation: 1, groups: 1, bias: false }
    }

    pub fn depthwise(channels: i64, kernel: i64, stride: i64) -> Self {
        Self { groups: channels, ..Self::new(channels, channels, kernel, stride) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Library {
    Ours,
    Tch,
}

impl Library {
    pub fn conv(self, path: Path, conv: Conv) -> Layer {
        let Conv { channels, filters, kernel, stride, padding, dilation, groups, bias } = conv;
        if self == Self::Tch {
            let config =
                tch::nn::ConvConfig { stride, padding, dilation, groups, bias, ..Default::default() };
            return tch::nn::seq_t().add(tch::nn::conv2d(path, channels, filters, kernel, config));
        }
        let window = Window { stride: [stride; 2], padding: [padding; 2], dilation: [dilation; 2] };
        let config = nn::Conv2dConfig { window, groups, bias, ..Default::default() };
        tch::nn::seq_t().add(nn::conv2d(path, channels, filters, [kernel; 2], config))
    }

    pub fn batch_norm_relu(self, path: Path, channels: i64) -> Layer {
        match self {
            Self::Tch => tch::nn::seq_t()
                .add(tch::nn::batch_norm2d(path, channels, Default::default()))
                .add_fn(|x| x.shallow_clone().relu_()),
            Self::Ours => tch::nn::seq_t().add(nn::batch_norm(
                path,
                channels,
                nn::BatchNormConfig { relu: true, ..Default::default() },
            )),
        }
    }

    /// `body`, a convolution and its batch norm; plus `shortcut`; and the activation.
    pub fn block(
        self,
        paths: [Path; 2],
        body: Layer,
        conv: Conv,
        shortcut: Option<Layer>,
        activation: Activation,
    ) -> Layer {
        if self == Self::Tch {
            let body = body.add(self.conv(paths[0].clone(), conv));
            let body = body.add(tch::nn::batch_norm2d(&paths[1], conv.filters, Default::default()));
            return layer(move |x, train| {
                let mut y = body.forward_t(x, train);
                if let Some(shortcut) = &shortcut {
                    y += shortcut.forward_t(x, train);
                }
                match activation {
                    Activation::None => y,
                    Activation::Relu => y.relu_(),
                    Activation::Relu6 => y.relu6(),
                    _ => unreachable!("no network here has {activation} after batch norm"),
                }
            });
        }
        let Conv { channels, filters, kernel, stride, padding, dilation, groups, bias } = conv;
        let options = ConvOptions::default().stride([stride]).padding([padding]).dilation([dilation]);
        let config = nn::ConvConfig::new(options.groups(groups).activation(activation)).bias(bias);
        let fused = nn::conv_batch_norm(paths, channels, filters, &[kernel; 2], config, Default::default());
        layer(move |x, train| match (body.forward_t(x, train), &shortcut) {
            (y, Some(shortcut)) => fused.forward_residual_t(&y, &shortcut.forward_t(x, train), train),
            (y, None) => fused.forward_t(&y, train),
        })
    }

    /// A convolution under the name `0`, and its batch norm under `1`.
    pub fn conv_norm(self, path: Path, conv: Conv, activation: Activation) -> Layer {
        self.block([&path / 0, &path / 1], identity(), conv, None, activation)
    }

    /// Over the last axis.
    pub fn layer_norm(self, path: Path, channels: i64) -> Layer {
        match self {
            Self::Tch => tch::nn::seq_t().add(tch::nn::layer_norm(path, vec![channels], Default::default())),
            Self::Ours => tch::nn::seq_t().add(nn::layer_norm(path, channels, -1, Default::default())),
        }
    }

    /// Over the last axis of `[N,H,W,C]`, and then perhaps a GELU.
    pub fn linear(self, path: Path, inputs: i64, outputs: i64, gelu: bool) -> Layer {
        let linear = tch::nn::linear(path, inputs, outputs, Default::default());
        let options =
            ConvOptions::default().activation(if gelu { Activation::Gelu } else { Activation::None });
        layer(move |x, _| match self {
            Self::Tch if gelu => linear.forward(x).gelu("none"),
            Self::Tch => linear.forward(x),
            Self::Ours => {
                let weight = linear.ws.view([outputs, inputs, 1, 1]);
                tch_ops::conv(&x.movedim(3, 1), &weight, linear.bs.as_ref(), None, &options).movedim(1, 3)
            }
        })
    }

    /// `y * scale + x`
    pub fn scale_and_add(self, y: &Tensor, scale: &Tensor, x: &Tensor) -> Tensor {
        match self {
            Self::Tch => x.addcmul(y, scale),
            Self::Ours => tch_ops::map("a * b + c", &[y, scale, x]),
        }
    }

    /// The built-in way shifts by a depthwise convolution whose 3x3 filters each hold a single 1.
    pub fn shift_conv(self, path: Path, channels: i64, filters: i64, stride: i64) -> Layer {
        let options = tch_ops::ShiftOptions { stride: [stride; 2], ..Default::default() };
        let conv =
            nn::shift_conv2d(&path, channels, filters, 3, nn::ShiftConfig { options, ..Default::default() });
        let places = conv.shifts.select(1, 0) * 3i64 + conv.shifts.select(1, 1) + 4i64;
        let ones = path.add("ones", places.one_hot(9).view([-1, 1, 3, 3]).to_kind(conv.weight.kind()), false);
        layer(move |x, _| match self {
            Self::Tch => {
                let shifted = x.conv2d(&ones, None::<Tensor>, stride, 1, 1, channels);
                shifted.conv2d(&conv.weight.view([filters, channels, 1, 1]), None::<Tensor>, 1, 0, 1, 1)
            }
            Self::Ours => conv.forward(x),
        })
    }
}

/// A loop over the rows and one over the columns.
pub fn builtin_irnn(path: Path, channels: i64) -> Layer {
    let irnn = nn::spatial_irnn(path, channels, nn::SpatialIrnnConfig { alpha: 0.2 });
    layer(move |x, _| {
        let [weight, bias] = [&irnn.weights, &irnn.biases].map(|four| Tensor::stack(four, 0).flatten(1, -1));
        reference::irnn(x, &weight, &bias)
    })
}
