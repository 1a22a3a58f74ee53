//! The networks that are timed.

use tch::Kind::{self, BFloat16, Float};
use tch::Tensor;
use tch::nn::{Module, ModuleT, Path};
use tch_ops::Activation::{self, Relu, Relu6};
use tch_ops::nn::{MsdConfig, msd_network};

use super::layers::{Conv, Layer, Library, builtin_irnn, chain, identity, layer};
use super::spanet::Spanet;
use crate::reference;

pub struct Network {
    pub name: &'static str,
    pub input: [i64; 4],
    pub kind: Kind,
    pub is_channels_last: bool,
    pub build: fn(Library, Path) -> Layer,
}

pub fn all() -> [Network; 7] {
    let network =
        |name, input, kind, is_channels_last, build| Network { name, input, kind, is_channels_last, build };
    [
        network("MSD, depth 100", [4, 1, 512, 512], Float, false, msd as fn(Library, Path) -> Layer),
        network("SPANet", [16, 3, 256, 256], Float, false, spanet),
        network("Four RepLKNet blocks", [64, 384, 32, 32], BFloat16, false, replknet_blocks),
        network("ShiftResNet-56", [512, 3, 32, 32], Float, false, shift_resnet),
        network("ResNet-50", [128, 3, 224, 224], BFloat16, true, resnet50),
        network("MobileNetV2", [128, 3, 224, 224], BFloat16, true, mobilenet),
        network("ConvNeXt-T", [128, 3, 224, 224], BFloat16, true, convnext),
    ]
}

/// tch's own on both sides.
pub fn classifier(path: Path, channels: i64, classes: i64) -> Layer {
    let linear = tch::nn::linear(path, channels, classes, Default::default());
    layer(move |x, _| linear.forward(&x.adaptive_avg_pool2d([1, 1]).flatten(1, -1)))
}

fn msd(library: Library, path: Path) -> Layer {
    let network = msd_network(path, 1, 1, MsdConfig::default());
    // At its start value of zero, all other gradients would be zeros too.
    let _ = network.weight.detach().normal_(0.0, 0.1);
    layer(move |x, _| match library {
        Library::Ours => network.forward(x),
        Library::Tch => {
            let block = &network.block;
            let channels = reference::msd_block(x, &block.weights, &block.bias, &block.dilations, None);
            channels.conv2d(&network.weight.unsqueeze(-1), Some(&network.bias), 1, 0, 1, 1)
        }
    })
}

/// Ours is that of `examples/derain`.
fn spanet(library: Library, path: Path) -> Layer {
    if library == Library::Ours {
        let network = Spanet::new(&path).expect("its sizes are valid");
        return layer(move |x, _| network.forward(x).expect("the input has three channels"));
    }
    let conv = |path, channels, filters, kernel| library.conv(path, Conv::new(channels, filters, kernel, 1));
    let relu = |x: &Tensor| x.shallow_clone().relu_();
    let (first, own) = (conv(&path / "conv_in" / 0, 3, 32, 3).add_fn(relu), &path / "SAM1");
    let attention = chain([
        conv(&own / "conv_in", 32, 32, 3),
        builtin_irnn(&own / "irnn1", 32),
        conv(&own / "conv2", 128, 32, 3),
        builtin_irnn(&own / "irnn2", 32),
        conv(&own / "conv3", 128, 32, 3).add_fn(relu),
        conv(&own / "conv_out", 32, 1, 1).add_fn(Tensor::sigmoid),
    ]);
    let block = |number| {
        let path = &path / format!("res_block{number}") / "group1";
        chain([
            conv(&path / "conv1", 32, 32, 1).add_fn(relu),
            library
                .conv(&path / "conv2", Conv { padding: 2, dilation: 2, ..Conv::new(32, 32, 3, 1) })
                .add_fn(relu),
            conv(&path / "conv3", 32, 32, 1),
        ])
    };
    let blocks: Vec<_> = (1..=17).map(block).collect();
    let body = layer(move |x, train| {
        let (mut z, mut mask) = (x.shallow_clone(), None);
        for (number, block) in (1..).zip(&blocks) {
            if [4, 7, 10, 13, 16].contains(&number) {
                mask = (number < 16).then(|| attention.forward_t(&z, train));
            }
            let change = block.forward_t(&z, train);
            z = mask.as_ref().map_or_else(|| &z + &change, |mask| z.addcmul(&change, mask)).relu_();
        }
        z
    });
    chain([first, body, conv(&path / "conv_out" / 0, 32, 3, 3)])
}

/// Ding et al., 2022.
fn replknet_blocks(library: Library, path: Path) -> Layer {
    chain((0..4).map(|number| {
        let (path, pointwise) = (&path / number, Conv::new(384, 384, 1, 1));
        let body = chain([
            library.conv_norm(&path / "first", pointwise, Relu),
            library.conv_norm(&path / "large", Conv::depthwise(384, 31, 1), Relu),
        ]);
        library.block([&path / "last", &path / "norm"], body, pointwise, Some(identity()), Activation::None)
    }))
}

/// Wu et al., 2018, with an expansion of 6.
fn shift_resnet(library: Library, path: Path) -> Layer {
    let block = |number: i64| {
        let (path, filters) = (&path / number, 16 << (number / 9));
        let stride = if number == 9 || number == 18 { 2 } else { 1 };
        let (channels, wide) = (filters / stride, 6 * filters);
        let expand = library.conv_norm(&path / "expand", Conv::new(channels, wide, 1, 1), Relu);
        let shift = library.shift_conv(&path / "shift", wide, filters, stride);
        let body = chain([expand, shift, library.batch_norm_relu(&path / "norm", filters)]);
        let shortcut = match stride {
            1 => identity(),
            _ => library.conv_norm(
                &path / "shortcut",
                Conv::new(channels, filters, 1, stride),
                Activation::None,
            ),
        };
        layer(move |x, train| body.forward_t(x, train) + shortcut.forward_t(x, train))
    };
    let stem = library.conv_norm(&path / "stem", Conv::new(3, 16, 3, 1), Relu);
    chain([stem, chain((0..27).map(block)), classifier(&path / "classifier", 64, 10)])
}

/// He et al., 2016, with the stride in the 3x3 convolutions.
fn resnet50(library: Library, path: Path) -> Layer {
    let stem = library.conv_norm(&path / "stem", Conv::new(3, 64, 7, 2), Relu);
    let (mut layers, mut channels) = (vec![stem.add_fn(|x| x.max_pool2d(3, 2, 1, 1, false))], 64);
    for (stage, depth) in [3, 4, 6, 3].into_iter().enumerate() {
        for number in 0..depth {
            let (path, inner, filters) = (&path / layers.len(), 64 << stage, 256 << stage);
            let stride = if number == 0 && stage > 0 { 2 } else { 1 };
            let body = chain([
                library.conv_norm(&path / "reduce", Conv::new(channels, inner, 1, 1), Relu),
                library.conv_norm(&path / "spatial", Conv::new(inner, inner, 3, stride), Relu),
            ]);
            let shortcut = match number {
                0 => library.conv_norm(
                    &path / "shortcut",
                    Conv::new(channels, filters, 1, stride),
                    Activation::None,
                ),
                _ => identity(),
            };
            layers.push(library.block(
                [&path / "expand", &path / "norm"],
                body,
                Conv::new(inner, filters, 1, 1),
                Some(shortcut),
                Relu,
            ));
            channels = filters;
        }
    }
    chain([chain(layers), classifier(&path / "classifier", channels, 1000)])
}

/// Sandler et al., 2018.
fn mobilenet(library: Library, path: Path) -> Layer {
    /// The expansion, the filters, the number of blocks and the first one's stride.
    const STAGES: [[i64; 4]; 7] = [
        [1, 16, 1, 1],
        [6, 24, 2, 2],
        [6, 32, 3, 2],
        [6, 64, 4, 2],
        [6, 96, 3, 1],
        [6, 160, 3, 2],
        [6, 320, 1, 1],
    ];
    let activated = |path, conv| library.conv_norm(path, conv, Relu6);
    let (mut layers, mut channels) = (vec![activated(&path / "stem", Conv::new(3, 32, 3, 2))], 32);
    for [expansion, filters, count, stride] in STAGES {
        for stride in (0..count).map(|number| if number == 0 { stride } else { 1 }) {
            let (path, wide) = (&path / layers.len(), channels * expansion);
            let expand =
                (expansion > 1).then(|| activated(&path / "expand", Conv::new(channels, wide, 1, 1)));
            let body = chain(
                expand.into_iter().chain([activated(&path / "depthwise", Conv::depthwise(wide, 3, stride))]),
            );
            let shortcut = (stride == 1 && channels == filters).then(identity);
            layers.push(library.block(
                [&path / "project", &path / "norm"],
                body,
                Conv::new(wide, filters, 1, 1),
                shortcut,
                Activation::None,
            ));
            channels = filters;
        }
    }
    let last = activated(&path / "last", Conv::new(channels, 1280, 1, 1));
    chain([chain(layers), last, classifier(&path / "classifier", 1280, 1000)])
}

/// Liu et al., 2022.
fn convnext(library: Library, path: Path) -> Layer {
    let channel_norm = |path, channels| {
        layer(|x, _| x.movedim(1, -1)).add(library.layer_norm(path, channels)).add_fn(|x| x.movedim(-1, 1))
    };
    let patches = |path, channels, filters, side| {
        library.conv(path, Conv { padding: 0, bias: true, ..Conv::new(channels, filters, side, side) })
    };
    let block = |path: Path, channels| {
        let body = library
            .conv(&path / "depthwise", Conv { bias: true, ..Conv::depthwise(channels, 7, 1) })
            .add_fn(|x| x.movedim(1, 3))
            .add(library.layer_norm(&path / "norm", channels))
            .add(library.linear(&path / "expand", channels, 4 * channels, true))
            .add(library.linear(&path / "project", 4 * channels, channels, false))
            .add_fn(|x| x.movedim(3, 1));
        let scale = path.var("scale", &[channels, 1, 1], tch::nn::Init::Const(0.1));
        layer(move |x, train| library.scale_and_add(&body.forward_t(x, train), &scale, x))
    };
    let stage = |(number, depth): (usize, i64)| {
        let (path, channels) = (&path / number, 96 << number);
        let entry = match number {
            0 => [patches(&path / "patches", 3, channels, 4), channel_norm(&path / "norm", channels)],
            _ => [
                channel_norm(&path / "norm", channels / 2),
                patches(&path / "patches", channels / 2, channels, 2),
            ],
        };
        chain(entry.into_iter().chain((0..depth).map(|number| block(&path / number, channels))))
    };
    chain([3, 3, 9, 3].into_iter().enumerate().map(stage))
        .add_fn(|x| x.adaptive_avg_pool2d([1, 1]))
        .add(channel_norm(&path / "norm", 768))
        .add(classifier(&path / "classifier", 768, 1000))
}
