//! Models that Python scripted, and models traced here. `tests/fixtures/README.md` describes the files.

use rstest::rstest;
use tch::nn::{Module, OptimizerConfig, VarStore};
use tch::{CModule, Device, Kind, Reduction, Tensor, TrainableCModule};
use tch_ops::nn::{MsdConfig, msd_network};

use crate::support::{
    CPU, assert_error, assert_within, expand, fixture, in_own_process, on_each_device, random,
};

/// An input of a stored model, and the output that plain PyTorch gave.
pub fn stored_example(model: &str) -> (Tensor, Tensor) {
    let mut tensors: std::collections::HashMap<_, _> =
        Tensor::read_npz(fixture(&format!("{model}_example.npz"))).unwrap().into_iter().collect();
    (tensors.remove("x").unwrap(), tensors.remove("y").unwrap())
}

#[expand(on_each_device)]
#[rstest]
fn a_model_scripted_in_python_runs_and_trains(device: Device) {
    tch_ops::init();
    let store = VarStore::new(device);
    let model = TrainableCModule::load(fixture("msd_scripted.pt"), store.root()).unwrap();
    let (x, y) = stored_example("msd");
    let x = x.to(device);
    assert_within("output", &model.forward_ts(&[&x]).unwrap(), &y, 1e-5);

    let mut optimiser = tch::nn::Adam::default().build(&store, 2e-2).unwrap();
    let loss = || model.forward_ts(&[&x]).unwrap().mse_loss(&x.repeat([1, 2, 1, 1]), Reduction::Mean);
    let first = loss().double_value(&[]);
    (0..100).for_each(|_| optimiser.backward_step(&loss()));
    assert!(loss().double_value(&[]) < first / 20.0);
    assert!(store.trainable_variables().iter().all(|variable| variable.grad().defined()));
}

#[expand(on_each_device)]
#[rstest]
fn a_stored_model_of_the_products_still_runs(device: Device) {
    tch_ops::init();
    let (model, (x, y)) = (
        CModule::load_on_device(fixture("products_scripted.pt"), device).unwrap(),
        stored_example("products"),
    );
    assert_within("output", &model.forward_ts(&[x.to(device)]).unwrap(), &y, 1e-5);
}

#[expand(on_each_device)]
#[rstest]
fn a_traced_network_takes_other_sizes(device: Device) {
    let mut store = VarStore::new(device);
    let network = msd_network(store.root(), 1, 2, MsdConfig { depth: 4, ..Default::default() });
    store.load(fixture("msd_network.safetensors")).unwrap();
    store.double();
    store.freeze();
    let example = [random(&[1, 1, 5, 5], 0, Kind::Double, device)];
    let file = tempfile::NamedTempFile::with_prefix("model").unwrap();
    CModule::create_by_tracing("Msd", "forward", &example, &mut |x| vec![network.forward(&x[0])])
        .unwrap()
        .save(&file)
        .unwrap();
    let (x, y) = stored_example("msd");
    assert_within(
        "output",
        &CModule::load(&file).unwrap().forward(&x.to_kind(Kind::Double).to(device)),
        &y,
        1e-5,
    );
}

#[test]
fn an_operators_error_comes_back_through_a_model() {
    tch_ops::init();
    let model = CModule::load(fixture("msd_scripted.pt")).unwrap();
    assert_error(
        model.forward_ts(&[random(&[1, 1, 2, 2], 0, Kind::Float, CPU)]),
        &["tch_ops::msd_block", "`dilations[2]`"],
    );
    assert_eq!(model.forward(&stored_example("msd").0).size()[1], 2);
}

#[test]
fn init_may_be_called_by_many_threads_at_once() {
    if in_own_process(&[]) {
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(tch_ops::init))));
        assert!(tch_ops::dispatch::Handle::find("tch_ops::msd_block").is_ok());
    }
}

#[test]
fn errors_convert_with_the_question_mark() {
    let failing = || tch_ops::f_msd_conv(&Tensor::from(1.0), &Tensor::from(1.0), None, 1, true);
    let with_anyhow = || -> anyhow::Result<Tensor> { Ok(failing()?) };
    let with_tch = || -> Result<Tensor, tch::TchError> { Ok(failing()?) };
    assert_error(with_anyhow(), &["`x`"]);
    assert_error(with_tch(), &["`x`"]);
}
