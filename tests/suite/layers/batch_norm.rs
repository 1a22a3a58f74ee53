use rstest::rstest;
use tch::nn::{ModuleT, VarStore};
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::Autocast;
use tch_ops::nn::{self, BatchNormConfig};

use super::shapes;
use crate::support::{
    CPU, as_f64, assert_close, assert_error, assert_within, expand, on_each_device, random, tolerance, values,
};

/// `inputs` is the type of the data, and `variables` that of the store.
#[expand(on_each_device)]
#[rstest]
#[case::f32(Kind::Float, Kind::Float)]
#[case::f64(Kind::Double, Kind::Double)]
#[case::halved_store(Kind::Half, Kind::Half)]
#[case::autocast(Kind::BFloat16, Kind::Float)]
fn it_follows_tchs_layer_through_training_and_evaluation(
    device: Device,
    #[case] inputs: Kind,
    #[case] variables: Kind,
) {
    let (mut store, mut theirs) = (VarStore::new(device), VarStore::new(CPU));
    let layer = nn::batch_norm(
        store.root(),
        4,
        BatchNormConfig { eps: 0.1, momentum: 0.3, relu: true, ..Default::default() },
    );
    let peer = tch::nn::batch_norm2d(
        theirs.root(),
        4,
        tch::nn::BatchNormConfig { eps: 0.1, momentum: 0.3, ..Default::default() },
    );
    assert_eq!((shapes(&store), store.trainable_variables().len()), (shapes(&theirs), 2));
    store.set_kind(variables);
    theirs.double();
    theirs.copy(&store).unwrap();
    let _autocast = (inputs != variables).then(|| Autocast::enable(device, inputs).unwrap());

    for (step, train) in (0..).zip([true, true, true, false]) {
        let [x, residual] = [0, 10].map(|seed| random(&[3, 4, 1, 3], seed + step, inputs, device) * 2 + 1);
        let y = layer.forward_residual_t(&x, &residual, train);
        assert_eq!(y.kind(), inputs);
        assert_close("output", &y, &(peer.forward_t(&as_f64(&x), train) + as_f64(&residual)).relu());
        let y = layer.forward_relu6_t(&residual, train);
        assert_close("with a ReLU6", &y, &peer.forward_t(&as_f64(&residual), train).relu6());
        assert_within("mean", &layer.running_mean, &peer.running_mean, tolerance(variables));
        assert_within("variance", &layer.running_var, &peer.running_var, tolerance(variables));
    }
}

#[expand(on_each_device)]
#[rstest]
fn an_empty_batch_and_an_error_leave_the_statistics_alone(device: Device) {
    let store = VarStore::new(device);
    let layer = nn::batch_norm(store.root(), 2, BatchNormConfig { affine: false, ..Default::default() });
    let ones = |shape: [i64; 2]| Tensor::ones(shape, (Kind::Float, device));
    assert_eq!(layer.forward_t(&ones([0, 2]), true).size(), [0, 2]);
    assert_error(layer.f_forward_t(&ones([1, 2]), true), &["more than one value"]);
    assert_error(layer.f_forward_t(&ones([4, 3]), true), &["`running_mean`", "[3]", "got [2]"]);
    assert_eq!([values(&layer.running_mean), values(&layer.running_var)], [[0.0; 2], [1.0; 2]]);
    let bad = BatchNormConfig { momentum: 2.0, ..Default::default() };
    assert_error(nn::f_batch_norm(store.root(), 2, bad), &["nn::batch_norm", "momentum", "got 2"]);
}

#[test]
fn a_layer_traced_in_training_takes_any_batch_size() {
    let mut store = VarStore::new(CPU);
    let layer =
        nn::batch_norm(store.root(), 1, BatchNormConfig { affine: false, eps: 0.0, ..Default::default() });
    store.freeze();
    let column = |values: &[f32]| Tensor::from_slice(values).view([-1, 1]);
    let mut step = |x: &[Tensor]| vec![layer.forward_t(&x[0], true)];
    let model = CModule::create_by_tracing("Step", "forward", &[column(&[0., 1.])], &mut step).unwrap();
    assert_eq!(values(&model.forward_ts(&[column(&[0., 4., 4., 0.])]).unwrap()), [-1., 1., 1., -1.]);
}
