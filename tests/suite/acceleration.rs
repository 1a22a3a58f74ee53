//! Unchanged tch programs under `accelerate`. The mode belongs to the process, so each test has its own.
//! `tests/python/test_acceleration.py` compares single operators with libtorch's.

use rstest::rstest;
use tch::nn::{self, ModuleT, OptimizerConfig, VarStore};
use tch::{CModule, Device, Kind, Tensor, TrainableCModule};
use tch_ops::Acceleration::{self, Always, Auto, Off};
use tch_ops::cuda::Tf32;
use tch_ops::dispatch::Handle;
use tch_ops::inspect::{Gpu, Inspector};

use crate::support::{
    CPU, assert_error, assert_within, expand, in_own_process, on_each_device, output_of_own_process, random,
};

const VARIABLE: &str = "TCH_OPS_ACCELERATION";

/// Sets the mode, with an empty report. On the CPU, the routes run on our CPU paths.
fn start(device: Device, mode: Acceleration) {
    tch_ops::set_acceleration(mode);
    tch_ops::reset_acceleration_report();
    if device == CPU {
        Handle::find("tch_ops::_route_cpu").unwrap().call(&[]).unwrap();
    }
}

fn served() -> Vec<(String, bool, u64)> {
    tch_ops::acceleration_report()
        .rows()
        .iter()
        .map(|row| (row.pass.clone(), row.is_ours, row.calls))
        .collect()
}

fn assert_all_ours(passes: &[&str]) {
    let report = tch_ops::acceleration_report();
    assert!(report.rows().iter().all(|row| row.is_ours), "{report}");
    assert!(passes.iter().all(|pass| report.rows().iter().any(|row| row.pass == *pass)), "{report}");
}

/// The losses of some steps, and how all variables moved in them, running statistics too.
fn train(store: &VarStore, network: &dyn ModuleT, rate: f64) -> [Tensor; 2] {
    let variables: std::collections::BTreeMap<_, _> = store.variables().into_iter().collect();
    let values = || Tensor::cat(&variables.values().map(|v| v.detach().reshape(-1)).collect::<Vec<_>>(), 0);
    let start = values();
    let mut optimiser = nn::Sgd { momentum: 0.9, ..Default::default() }.build(store, rate).unwrap();
    let (x, labels) = (
        random(&[4, 3, 64, 64], 0, start.kind(), store.device()),
        Tensor::arange(4, (Kind::Int64, store.device())),
    );
    let step = |_| {
        let loss = network.forward_t(&x, true).cross_entropy_for_logits(&labels);
        optimiser.backward_step(&loss);
        loss
    };
    [Tensor::stack(&(0..4).map(step).collect::<Vec<_>>(), 0), values() - start]
}

/// Untrained networks amplify rounding, so ResNet runs in f64. tch's MobileNet is always f32.
#[expand(on_each_device)]
#[rstest]
#[case::resnet(|path: &nn::Path| Box::new(tch::vision::resnet::resnet18(path, 4)) as _, Kind::Double, 1e-3, 1e-7)]
#[case::mobilenet(|path: &nn::Path| Box::new(tch::vision::mobilenet::v2(path, 4)) as _, Kind::Float, 1e-6, 2e-2)]
fn a_vision_model_follows_the_same_loss_curve(
    device: Device,
    #[case] build: fn(&nn::Path) -> Box<dyn ModuleT>,
    #[case] kind: Kind,
    #[case] rate: f64,
    #[case] tolerance: f64,
) {
    if !in_own_process(&[]) {
        return;
    }
    let [expected, got] = [Off, Always].map(|mode| {
        start(device, mode);
        tch::manual_seed(0);
        let mut store = VarStore::new(device);
        let network = build(&store.root());
        store.set_kind(kind);
        train(&store, &*network, rate)
    });
    assert_all_ours(&["forward", "dgrad", "wgrad", "backward"]);
    assert_within("losses", &got[0], &expected[0], tolerance);
    assert_within("variables", &got[1], &expected[1], tolerance);
}

fn small_network(path: &nn::Path) -> nn::SequentialT {
    let depthwise = nn::ConvConfig { groups: 8, padding: 1, ..Default::default() };
    nn::seq_t()
        .add(nn::conv2d(path / "stem", 3, 8, 3, nn::ConvConfig { stride: 2, ..Default::default() }))
        .add(nn::batch_norm2d(path / "norm", 8, Default::default()))
        .add_fn(Tensor::relu)
        .add(nn::conv2d(path / "depthwise", 8, 8, 3, depthwise))
        .add_fn(|x| x.mean_dim(&[2, 3][..], false, None))
}

#[expand(on_each_device)]
#[rstest]
fn a_traced_model_gives_the_same_gradients(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    let mut store = VarStore::new(device);
    let (network, file) =
        (small_network(&store.root()), tempfile::NamedTempFile::with_prefix("model").unwrap());
    store.freeze();
    let example = [random(&[4, 3, 16, 16], 0, Kind::Float, device)];
    let traced =
        CModule::create_by_tracing("Net", "forward", &example, &mut |x| vec![network.forward_t(&x[0], true)]);
    traced.unwrap().save(&file).unwrap();

    let [expected, got] = [Off, Always].map(|mode| {
        start(device, mode);
        let model = TrainableCModule::load(&file, VarStore::new(device).root()).unwrap();
        let x = random(&[4, 3, 20, 20], 1, Kind::Float, device).set_requires_grad(true);
        let y = model.forward_ts(&[&x]).unwrap();
        y.square().sum(None).backward();
        [y, x.grad()]
    });
    assert_all_ours(&["forward", "dgrad", "backward"]);
    assert_within("output", &got[0], &expected[0], 1e-5);
    assert_within("gradient", &got[1], &expected[1], 1e-4);
}

#[expand(on_each_device)]
#[rstest]
fn tchs_layers_launch_our_kernels(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    let store = VarStore::new(device);
    let (network, x) = (small_network(&store.root()), random(&[4, 3, 16, 16], 0, Kind::Float, device));
    let inspector =
        if device == CPU { Inspector::new().simulate(Gpu::H100, Tf32::OFF) } else { Inspector::new() };
    let families = |mode| {
        start(device, mode);
        let ((), explanation) =
            inspector.run(|| Ok(network.forward_t(&x, true).sum(None).f_backward()?)).unwrap();
        let has = |family| explanation.choices().any(|choice| choice.config().starts_with(family));
        ["conv", "batch-norm", "depthwise"].map(has)
    };
    assert_eq!([Always, Off].map(families), [[true; 3], [false; 3]]);
}

#[expand(on_each_device)]
#[rstest]
fn the_report_counts_each_pass_of_each_distinct_layer(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    start(device, Always);
    let weight = random(&[4, 2, 3, 3], 0, Kind::Float, device).set_requires_grad(true);
    let x = random(&[1, 2, 5, 5], 1, Kind::Float, device);
    for _ in 0..3 {
        x.conv2d(&weight, None::<Tensor>, 2, 1, 1, 1).sum(None).backward();
    }
    let _ = x.unsqueeze(2).conv3d(&weight.unsqueeze(2), None::<Tensor>, 1, 0, 1, 1);
    assert_eq!(
        served(),
        [("forward".into(), true, 3), ("wgrad".into(), true, 3), ("forward".into(), false, 1)]
    );
    let text = tch_ops::acceleration_report().to_string();
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(
        lines[..2],
        ["tch-ops served 6 of 7 passes", "conv f32 nchw 1x2x5x5, weight 4x2x3x3, stride 2, padding 1"]
    );
    assert_eq!(
        lines[5],
        "  forward        1x  libtorch  in 1D and 3D, and if transposed, only depthwise ones are routed"
    );

    // No rule takes so small a layer, and a call that was decided before the reset is counted again.
    for (mode, expected) in [(Auto, vec![false]), (Always, vec![true]), (Off, vec![])] {
        start(device, mode);
        let _ = x.conv2d(&weight, None::<Tensor>, 2, 1, 1, 1);
        assert_eq!(
            served(),
            expected.into_iter().map(|is_ours| ("forward".into(), is_ours, 1)).collect::<Vec<_>>()
        );
    }
}

#[test]
fn the_report_stays_bounded_while_sizes_vary() {
    if !in_own_process(&[]) {
        return;
    }
    start(CPU, Auto);
    let one = Tensor::ones([1, 1, 1, 1], (Kind::Float, CPU));
    for width in 1..=9000 {
        let _ = one.expand([1, 1, 1, width], false).conv2d(&one, None::<Tensor>, 1, 0, 1, 1);
    }
    let report = tch_ops::acceleration_report();
    assert_eq!((report.rows().len(), report.rows().iter().map(|row| row.calls).sum::<u64>()), (4097, 9000));
    assert_eq!(report.rows()[4096].layer, "other layers");
}

#[test]
fn the_mode_starts_off_and_changes_without_a_word() {
    let Some(output) = output_of_own_process(&[("RUST_TEST_NOCAPTURE", "1")]) else {
        assert_eq!(tch_ops::acceleration(), Off);
        tch_ops::accelerate();
        assert_eq!(tch_ops::acceleration(), Auto);
        assert_error("on".parse::<Acceleration>(), &["`mode`", "off, auto or always", "\"on\""]);
        return;
    };
    assert!(!output.contains("arning") && !output.contains("tch-ops"), "{output}");
}

#[rstest]
#[case("off", [Off; 2])]
#[case(" OFF", [Off; 2])]
#[case("always", [Always; 2])]
#[case("", [Off, Auto])]
fn the_environment_overrides_the_program(#[case] value: &str, #[case] expected: [Acceleration; 2]) {
    if in_own_process(&[(VARIABLE, value)]) {
        let at_the_start = tch_ops::acceleration();
        tch_ops::accelerate();
        assert_eq!([at_the_start, tch_ops::acceleration()], expected);
    }
}

#[test]
fn an_unknown_mode_in_the_environment_is_an_error() {
    if in_own_process(&[(VARIABLE, "0")]) {
        assert_error(tch_ops::f_accelerate(), &[VARIABLE, "off, auto or always", "\"0\""]);
        assert_eq!(tch_ops::acceleration(), Off);
    }
}
