//! Whole networks on our layers against the same on tch's.

#[path = "../../benches/models/layers.rs"]
mod layers;
#[allow(dead_code, reason = "the benchmark's types and sizes are not used")]
#[path = "../../benches/models/networks.rs"]
mod networks;
#[path = "../../examples/derain/spanet.rs"]
mod spanet;

use layers::{Conv, Layer, Library, chain, identity};
use rstest::rstest;
use tch::nn::{ModuleT, Path, VarStore};
use tch::{Device, Kind};
use tch_ops::Activation;

use crate::generic::channels_last;
use crate::support::{as_f64, assert_within, expand, on_each_device, random};

#[expand(on_each_device)]
#[rstest]
#[case::msd(0, [2, 1, 11, 12])]
#[case::spanet(1, [2, 3, 6, 7])]
#[case::replknet(2, [2, 384, 4, 5])]
#[case::shift_resnet(3, [3, 3, 12, 16])]
#[case::resnet50(4, [3, 3, 64, 64])]
#[case::mobilenet(5, [3, 3, 40, 40])]
#[case::convnext(6, [2, 3, 32, 40])]
fn the_benchmarks_two_sides_agree(device: Device, #[case] index: usize, #[case] shape: [i64; 4]) {
    let (network, mut stores) = (&networks::all()[index], [VarStore::new(device), VarStore::new(device)]);
    let models = [(0, Library::Ours), (1, Library::Tch)]
        .map(|(i, library)| (network.build)(library, stores[i].root()));
    let [ours, theirs] = &mut stores;
    theirs.copy(ours).unwrap();
    stores.iter_mut().for_each(VarStore::double);

    let x = random(&shape, 0, Kind::Double, device);
    let x = if network.is_channels_last { channels_last(&x) } else { x };
    let [got, expected] = models.map(|model| {
        let y = model.forward_t(&x, true);
        (&y * random(&y.size(), 1, Kind::Double, device)).sum(None).backward();
        y
    });
    assert_within("output", &got, &expected, 1e-9);
    // A bias in front of a batch norm has a gradient of rounding errors, so all are measured by the largest.
    let [got, expected] = stores.each_ref().map(|store| {
        let mut variables: Vec<_> =
            store.variables().into_iter().filter(|(_, v)| v.requires_grad()).collect();
        variables.sort_by(|a, b| a.0.cmp(&b.0));
        tch::Tensor::cat(&variables.iter().map(|(_, v)| v.grad().reshape(-1)).collect::<Vec<_>>(), 0)
    });
    assert_within("gradients", &got, &expected, 1e-9);
}

/// On our convolution and batch norm, with torchvision's variable names.
fn resnet18(path: Path) -> Layer {
    let ours = Library::Ours;
    let unit = |path: &Path, conv: Conv| {
        ours.block([path / "conv1", path / "bn1"], identity(), conv, None, Activation::Relu)
    };
    let block = |number: i64| {
        let (path, filters) = (&path / format!("layer{}", number / 2 + 1) / (number % 2), 64 << (number / 2));
        let stride = if number > 0 && number % 2 == 0 { 2 } else { 1 };
        let shortcut = match stride {
            1 => identity(),
            _ => {
                ours.conv_norm(&path / "downsample", Conv::new(filters / 2, filters, 1, 2), Activation::None)
            }
        };
        let first = unit(&path, Conv::new(filters / stride, filters, 3, stride));
        let second = Conv::new(filters, filters, 3, 1);
        ours.block([&path / "conv2", &path / "bn2"], first, second, Some(shortcut), Activation::Relu)
    };
    let stem = unit(&path, Conv::new(3, 64, 7, 2)).add_fn(|x| x.max_pool2d(3, 2, 1, 1, false));
    chain([stem, chain((0..8).map(block)), networks::classifier(&path / "fc", 512, 1000)])
}

/// `TCH_OPS_RESNET18` names `model.safetensors` of `timm/resnet18.a1_in1k`. TF32 is off, as in all tests.
#[expand(on_each_device)]
#[rstest]
#[ignore = "needs the weights"]
fn the_published_resnet18_gives_tchs_logits(device: Device) {
    let weights = std::env::var_os("TCH_OPS_RESNET18").expect("TCH_OPS_RESNET18 names the weights");
    let mut stores = [VarStore::new(device), VarStore::new(device)];
    let _no_grad = tch::no_grad_guard();
    let (ours, theirs) = (resnet18(stores[0].root()), tch::vision::resnet::resnet18(&stores[1].root(), 1000));
    stores.iter_mut().for_each(|store| store.load(&weights).unwrap());

    let photograph = tch::vision::imagenet::load_image_and_resize224("examples/denoise/camera.png").unwrap();
    let x = tch::Tensor::stack(&[photograph.to(device), random(&[3, 224, 224], 0, Kind::Float, device)], 0);
    for x in [channels_last(&x), x] {
        let (got, expected) = (as_f64(&ours.forward_t(&x, false)), as_f64(&theirs.forward_t(&x, false)));
        let distance = (&got - &expected).abs().max().double_value(&[]);
        println!("the logits differ by {distance:.1e}");
        assert!(distance <= 1e-4, "the logits differ by {distance}");
        assert_eq!(tch::vision::imagenet::top(&got.get(0), 1)[0].1, "tripod");
    }
}
