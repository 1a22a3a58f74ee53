use rstest::rstest;
use tch::nn::{ModuleT, VarStore};
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::cuda::Tf32;
use tch_ops::inspect::{Gpu, Inspector};
use tch_ops::nn::{self, ConvBatchNorm, ConvConfig};
use tch_ops::{Activation, Autocast, ConvOptions};

use crate::configs::with_each_config;
use crate::generic::channels_last;
use crate::support::{CPU, KINDS, as_f64, assert_within, expand, on_each_device, random, tolerance, values};

#[derive(Clone, Copy)]
struct Unit {
    input: [i64; 4],
    filters: i64,
    kernel: i64,
    stride: i64,
    groups: i64,
}

const DENSE: Unit = Unit { input: [3, 64, 12, 16], filters: 72, kernel: 3, stride: 1, groups: 1 };
const POINTWISE: Unit = Unit { kernel: 1, ..DENSE };
const DEPTHWISE: Unit = Unit { filters: 64, groups: 64, ..DENSE };

impl Unit {
    /// Every variable is between 0.5 and 1.5, but the filters.
    fn layer(self, kind: Kind, device: Device, bias: bool) -> (VarStore, ConvBatchNorm) {
        let Self { input, filters, kernel, stride, groups } = self;
        let mut store = VarStore::new(device);
        store.set_kind(kind);
        let options = ConvOptions::default().stride([stride]).padding([kernel / 2]).groups(groups);
        let config = ConvConfig::new(options.activation(Activation::Silu)).bias(bias);
        let paths = [store.root() / "conv", store.root() / "norm"];
        let layer = nn::conv_batch_norm(paths, input[1], filters, &[kernel; 2], config, Default::default());
        for (seed, name) in (1..).zip(["weight", "bias", "running_mean", "running_var"]) {
            let values = random(&[filters], seed, kind, device).sigmoid() + 0.5;
            store.variables()[&format!("norm.{name}")].detach().copy_(&values);
        }
        (store, layer)
    }

    /// What comes before the residual, by libtorch in f64. Training moves `running`.
    fn expected(self, store: &VarStore, x: &Tensor, running: &[Tensor; 2], train: bool) -> Tensor {
        let variable = |name: &str| store.variables().get(name).map(|variable| as_f64(&variable.detach()));
        let weight = variable("conv.weight").unwrap();
        let y = x.to_kind(Kind::Double).to(CPU).conv2d(
            &weight,
            variable("conv.bias"),
            self.stride,
            self.kernel / 2,
            1,
            self.groups,
        );
        let (scale, offset) = (variable("norm.weight"), variable("norm.bias"));
        y.batch_norm(
            scale.as_ref(),
            offset.as_ref(),
            Some(&running[0]),
            Some(&running[1]),
            train,
            0.1,
            1e-5,
            false,
        )
    }
}

fn running(store: &VarStore) -> [Tensor; 2] {
    ["mean", "var"].map(|name| as_f64(&store.variables()[&format!("norm.running_{name}")]).copy())
}

#[expand(on_each_device)]
#[rstest]
#[case::dense(DENSE)]
#[case::dense_strided(Unit { stride: 2, ..DENSE })]
#[case::pointwise(POINTWISE)]
#[case::pointwise_odd(Unit { input: [2, 13, 5, 7], filters: 19, ..POINTWISE })]
#[case::one_pixel(Unit { input: [1, 256, 1, 1], ..POINTWISE })]
#[case::few_pixels(Unit { input: [8, 512, 1, 1], ..POINTWISE })]
#[case::stem(Unit { input: [2, 3, 32, 32], filters: 32, stride: 2, ..DENSE })]
#[case::grouped(Unit { filters: 64, groups: 16, ..DENSE })]
#[case::depthwise(DEPTHWISE)]
#[case::depthwise_strided(Unit { kernel: 5, stride: 2, ..DEPTHWISE })]
#[case::depthwise_large(Unit { input: [16, 8, 32, 32], filters: 8, groups: 8, kernel: 13, ..DENSE })]
#[case::depthwise_multiplied(Unit { input: [2, 5, 9, 11], filters: 10, groups: 5, ..DENSE })]
fn each_config_evaluates_as_the_layers_apart_do(device: Device, #[case] unit: Unit) {
    let _no_grad = tch::no_grad_guard();
    for (kind, has_bias) in KINDS.into_iter().zip([true, false].into_iter().cycle()) {
        let ((store, layer), x) = (unit.layer(kind, device, has_bias), random(&unit.input, 0, kind, device));
        let normalised = unit.expected(&store, &x, &running(&store), false);
        let residual = random(&normalised.size(), 9, kind, device);
        let expected = [normalised.silu(), (normalised + as_f64(&residual)).silu()];
        for [x, residual] in [[&x, &residual].map(channels_last), [x, residual]] {
            with_each_config(
                &Inspector::new(),
                || Ok([layer.f_forward_t(&x, false)?, layer.f_forward_residual_t(&x, &residual, false)?]),
                |_, got, explanation| {
                    for (got, expected) in got.iter().zip(&expected) {
                        assert_within(&format!("{kind:?}\n{explanation}"), got, expected, tolerance(kind));
                    }
                },
            );
        }
    }
}

/// `inputs` is the type of the data, and `variables` that of the store.
#[expand(on_each_device)]
#[rstest]
#[case::f32(Kind::Float, Kind::Float)]
#[case::halved_store(Kind::Half, Kind::Half)]
#[case::autocast(Kind::BFloat16, Kind::Float)]
fn training_moves_the_running_statistics(device: Device, #[case] inputs: Kind, #[case] variables: Kind) {
    let _autocast = (inputs != variables).then(|| Autocast::enable(device, inputs).unwrap());
    for unit in [DENSE, POINTWISE, DEPTHWISE] {
        let (store, layer) = unit.layer(variables, device, false);
        let expected = running(&store);
        for (step, train) in (0..).zip([true, true, false]) {
            let x = channels_last(&(random(&unit.input, step, inputs, device) + 1));
            let y = tch::no_grad(|| layer.forward_t(&x, train));
            assert_eq!(y.kind(), inputs);
            assert_within(
                "output",
                &y,
                &unit.expected(&store, &x, &expected, train).silu(),
                2.0 * tolerance(inputs),
            );
            for (got, expected) in running(&store).iter().zip(&expected) {
                assert_within("running", got, expected, tolerance(inputs));
            }
        }
        let before = running(&store).map(|statistic| values(&statistic));
        let empty = random(&unit.input, 0, inputs, device).narrow(0, 0, 0);
        assert_eq!(
            [true, false].map(|train| tch::no_grad(|| layer.forward_t(&empty, train)).numel()),
            [0; 2]
        );
        assert_eq!(running(&store).map(|statistic| values(&statistic)), before);
    }
}

#[rstest]
#[cfg_attr(not(cuda), ignore = "needs the kernels")]
fn the_running_statistics_cost_no_launch(#[values(POINTWISE, DEPTHWISE)] unit: Unit) {
    let (store, layer) = unit.layer(Kind::BFloat16, CPU, false);
    let x = channels_last(&random(&unit.input, 0, Kind::BFloat16, CPU));
    let launches = |work: &dyn Fn() -> tch_ops::Result<Tensor>| {
        Inspector::new()
            .simulate(Gpu::H100, Tf32::OFF)
            .run(|| tch::no_grad(work))
            .unwrap()
            .1
            .kernels()
            .count()
    };
    let (weight, options) = (&store.variables()["conv.weight"], ConvOptions::default().groups(unit.groups));
    let plain = || Ok(tch_ops::f_conv_batch_norm(&x, weight, None, None, None, &options, 1e-5)?.0);
    assert_eq!(launches(&|| layer.f_forward_t(&x, true)), launches(&plain));
    assert_eq!(launches(&|| layer.f_forward_t(&x, false)), 1);
}

#[test]
fn evaluation_has_gradients_and_traces_to_public_operators() {
    let (mut store, layer) = POINTWISE.layer(Kind::Double, CPU, true);
    let x = random(&POINTWISE.input, 0, Kind::Double, CPU);
    assert!(layer.forward_t(&x, false).requires_grad());
    store.freeze();
    let mut evaluate = |x: &[Tensor]| vec![layer.forward_t(&x[0], false)];
    let model = CModule::create_by_tracing("Unit", "forward", &[x.narrow(0, 0, 1)], &mut evaluate).unwrap();
    let x = x.set_requires_grad(true);
    let y = model.forward_ts(&[&x]).unwrap();
    let expected = POINTWISE.expected(&store, &x, &running(&store), false).silu();
    assert_within("output", &y, &expected, 1e-12);
    let [got, expected] =
        [y, expected].map(|y| Tensor::run_backward(&[y.sum(None)], &[&x], false, false).remove(0));
    assert_within("gradient", &got, &expected, 1e-12);
}
