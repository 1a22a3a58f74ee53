//! The private operator that `InferenceModel` calls for ConvNeXt's convolution and norm. It has no gradient, and so no
//! rows in the table.

use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::Result;
use tch_ops::cuda::{Graph, Tf32};
use tch_ops::dispatch::{Handle, Value};
use tch_ops::inspect::{Explanation, Gpu, Inspector};

use crate::cases::geometry;
use crate::configs::with_each_config;
use crate::generic::{LAYOUTS, channels_last};
use crate::reference;
use crate::support::{
    CPU, CUDA, as_f64, assert_close, assert_error, assert_within, expand, on_each_device, own_gpu, random,
};

const KINDS: [Kind; 3] = [Kind::Float, Kind::Half, Kind::BFloat16];
const EPS: f64 = 0.01;

struct Layer {
    x: Tensor,
    weight: Tensor,
    /// The bias, the scale and the offset.
    per_channel: [Option<Tensor>; 3],
    padding: [i64; 2],
}

impl Layer {
    fn new(shape: [i64; 4], kernel: i64, padding: [i64; 2], kind: Kind, device: Device) -> Self {
        Self {
            x: channels_last(&random(&shape, 0, kind, device)),
            weight: random(&[shape[1], 1, kernel, kernel], 1, kind, device) / kernel,
            per_channel: [2, 3, 4].map(|seed| Some(random(&shape[1..2], seed, kind, device))),
            padding,
        }
    }

    fn with_stride(&self, stride: i64) -> Result<Tensor> {
        tch_ops::f_init()?;
        let [bias, scale, offset] = self.per_channel.each_ref().map(|given| Value::from(given.as_ref()));
        let mut arguments = vec![(&self.x).into(), (&self.weight).into(), bias];
        arguments.extend([&[stride][..], &self.padding, &[1]].map(Value::from));
        arguments.extend([self.x.size()[1].into(), scale, offset, EPS.into()]);
        Handle::find("tch_ops::_depthwise_layer_norm")?.call_for_tensor(&arguments)
    }

    fn run(&self) -> Result<Tensor> {
        self.with_stride(1)
    }

    fn expected(&self) -> Tensor {
        let [bias, scale, offset] = self.per_channel.each_ref().map(|given| given.as_ref().map(as_f64));
        let (channels, _, kernel, _) = self.weight.size4().unwrap();
        let geometry = geometry(&self.padding.map(|padding| [kernel, 1, padding, 1]), channels);
        let sums = reference::conv(&as_f64(&self.x), &as_f64(&self.weight), bias.as_ref(), &geometry);
        reference::layer_norm(&sums, scale.as_ref(), offset.as_ref(), EPS, 1)
    }

    #[track_caller]
    fn check_each_config(&self, what: &str) {
        let expected = self.expected();
        with_each_config(
            &Inspector::new(),
            || self.run(),
            |forced, got, _| {
                assert_close(&format!("{what}, {:?}, {forced:?}", got.kind()), &got, &expected);
                assert!(got.movedim(1, -1).is_contiguous());
            },
        );
    }
}

/// Visits each config of each kernel size and type, with the widest pixels that it takes.
pub fn simulate_all(gpu: Gpu, mut visit: impl FnMut(&[String], Explanation)) {
    for (kind, kernel) in KINDS.into_iter().flat_map(|kind| [3, 5, 7].map(|kernel| (kind, kernel))) {
        let layer = Layer::new([1, 2048 / kind.elt_size_in_bytes() as i64, 2, 2], kernel, [3, 3], kind, CPU);
        let inspector = Inspector::new().simulate(gpu, Tf32::OFF);
        with_each_config(&inspector, || layer.run(), |forced, _, explanation| visit(forced, explanation));
    }
}

#[expand(on_each_device)]
#[rstest]
#[case::one_pixel([1, 8, 1, 1], 7, [3, 3])]
#[case::tiles_in_pairs([1, 96, 27, 29], 7, [3, 3])]
#[case::idle_lanes([3, 40, 9, 6], 5, [2, 2])]
#[case::too_wide_for_pairs([2, 264, 5, 7], 7, [3, 3])]
#[case::widest_floats([1, 512, 4, 5], 7, [3, 3])]
#[case::no_padding([2, 16, 8, 11], 7, [0, 0])]
#[case::beyond_the_image([2, 24, 3, 4], 3, [5, 1])]
#[case::several_waves([5, 104, 31, 33], 3, [1, 1])]
#[case::empty([0, 16, 4, 4], 5, [2, 2])]
fn each_config_matches_the_two_layers(
    device: Device,
    #[case] shape: [i64; 4],
    #[case] kernel: i64,
    #[case] padding: [i64; 2],
) {
    for kind in KINDS {
        Layer::new(shape, kernel, padding, kind, device).check_each_config("dense");
    }
}

#[expand(on_each_device)]
#[rstest]
fn halves_may_have_1024_channels(device: Device, #[values(520, 1024)] channels: i64) {
    Layer::new([2, channels, 7, 7], 7, [3, 3], Kind::Half, device).check_each_config("dense");
}

/// A tolerance could hide one tap among 49, so each is the only one in some channel.
#[expand(on_each_device)]
#[rstest]
fn each_tap_reads_its_own_pixel(device: Device, #[values(3, 5, 7)] kernel: i64) {
    for kind in KINDS {
        let mut layer = Layer::new([1, 56, 9, 8], kernel, [kernel / 2; 2], kind, device);
        let taps = Tensor::arange(56, (Kind::Int64, device)).remainder(kernel * kernel);
        layer.weight = taps.one_hot(kernel * kernel).to_kind(kind).view_as(&layer.weight);
        layer.check_each_config("single taps");
    }
}

#[expand(on_each_device)]
#[rstest]
fn each_parameter_may_be_absent(device: Device, #[values(0, 1, 2)] absent: usize) {
    let mut layer = Layer::new([2, 24, 5, 6], 3, [1, 1], Kind::Half, device);
    layer.per_channel[absent] = None;
    layer.check_each_config("one absent");
    layer.per_channel = [const { None }; 3];
    layer.check_each_config("all absent");
}

#[expand(on_each_device)]
#[rstest]
fn any_layout_is_taken(device: Device) {
    let Layer { x, weight, per_channel, padding } = Layer::new([2, 24, 5, 6], 5, [2, 1], Kind::Half, device);
    for (name, layout) in LAYOUTS {
        let per_channel = per_channel.each_ref().map(|given| given.as_ref().map(layout));
        Layer { x: layout(&x), weight: layout(&weight), per_channel, padding }.check_each_config(name);
    }
}

/// f32 holds values near 1000 to 3e-5.
#[expand(on_each_device)]
#[rstest]
fn a_large_mean_costs_only_its_rounding(device: Device) {
    let mut layer = Layer::new([2, 96, 5, 6], 3, [1, 1], Kind::Float, device);
    layer.per_channel[0] = layer.per_channel[0].take().map(|bias| bias + 1000);
    assert_within("output", &layer.run().unwrap(), &layer.expected(), 2e-4);
}

#[expand(on_each_device)]
#[rstest]
fn nan_reaches_only_the_pixels_that_read_it(device: Device) {
    for kind in KINDS {
        let layer = Layer::new([2, 40, 9, 11], 5, [2, 2], kind, device);
        let _ = layer.x.get(1).get(0).get(0).get(7).fill_(f64::NAN);
        assert!(as_f64(&layer.run().unwrap()).isnan().equal(&layer.expected().isnan()), "{kind:?}");
    }
}

/// The kernel starts while the one before it still runs.
#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_graph_reads_what_an_expression_just_wrote() {
    let (_gpu, layer) = (own_gpu(), Layer::new([1, 384, 14, 14], 7, [3, 3], Kind::Half, CUDA));
    let negated = || {
        let [x, weight] = [&layer.x, &layer.weight].map(|tensor| tch_ops::f_map("-a", &[tensor]));
        let per_channel = layer.per_channel.each_ref().map(|given| given.as_ref().map(Tensor::shallow_clone));
        Layer { x: x?, weight: weight?, per_channel, padding: layer.padding }.run()
    };
    drop(negated().unwrap());
    let (mut graph, got) = Graph::capture(CUDA, negated).unwrap();
    for seed in 10..14 {
        layer.weight.detach().copy_(&(random(&layer.weight.size(), seed, Kind::Half, CUDA) / 7));
        graph.replay().unwrap();
        assert_close("replay", &got, &layer.expected());
    }
}

#[rstest]
#[case(8, 3, 1, Kind::Double, "f32 or halves")]
#[case(8, 9, 1, Kind::Half, "3x3, 5x5 or 7x7")]
#[case(8, 3, 2, Kind::Half, "a stride")]
#[case(12, 3, 1, Kind::Half, "whole 16 bytes")]
#[case(516, 3, 1, Kind::Float, "at most 2 KB")]
fn what_the_kernel_lacks_is_named(
    #[case] channels: i64,
    #[case] kernel: i64,
    #[case] stride: i64,
    #[case] kind: Kind,
    #[case] need: &str,
) {
    assert_error(Layer::new([1, channels, 4, 4], kernel, [4, 4], kind, CPU).with_stride(stride), &[need]);
}
