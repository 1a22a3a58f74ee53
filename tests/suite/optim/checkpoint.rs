use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use rstest::rstest;
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};
use tch_ops::optim::{AdamW, CapturedStep, LossScaling, Optimizer, Sgd};

use super::{batch, loss, network, snapshot};
use crate::support::{CPU, assert_error, expand, fixture, in_own_process, on_each_device, test_name, values};

/// Random batches, dropout, a falling learning rate and a growing loss scale, until `end`.
fn train(device: Device, seed: i64, from: Option<&Path>, end: u64, to: &Path) -> Tensor {
    tch::manual_seed(seed);
    let store = network(Kind::Float, device);
    let mut optimizer = Optimizer::new(&store, AdamW::new(0.05).amsgrad(true)).unwrap();
    optimizer.set_group(1, Sgd::new(0.1).momentum(0.9)).unwrap();
    optimizer.set_loss_scaling(LossScaling::default().growth_interval(4)).unwrap();
    from.inspect(|file| optimizer.load(file).unwrap());
    let mut step = CapturedStep::new(optimizer, |batch| {
        let _ = store.variables()["offset"].detach().g_add_scalar_(0.01);
        Ok(loss(&store, &batch[0].dropout(0.3, true)))
    });
    while step.optimizer().steps() < end {
        let _ = step.run(&[Tensor::randn([4, 3, 5, 5], tch::kind::FLOAT_CPU)]).unwrap();
        let rate = step.optimizer().learning_rate(1).unwrap();
        step.optimizer().set_group_learning_rate(1, rate * 0.9).unwrap();
    }
    step.optimizer().save(to).unwrap();
    snapshot(&store)
}

#[expand(on_each_device)]
#[rstest]
fn a_resumed_run_gives_the_same_bits(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    tch::Cuda::set_user_enabled_cudnn(false);
    let folder = tempfile::tempdir().unwrap();
    let [whole, middle, resumed] = ["whole", "middle", "resumed"].map(|name| folder.path().join(name));
    let expected = train(device, 1, None, 14, &whole);
    assert!(!train(device, 1, None, 6, &middle).equal(&expected));
    assert!(train(device, 2, Some(&middle), 14, &resumed).equal(&expected));
    assert!(fs::read(whole).unwrap() == fs::read(resumed).unwrap());
}

#[test]
fn a_kill_while_saving_leaves_a_checkpoint_to_resume_from() {
    let store = VarStore::new(CPU);
    let variable = store.root().zeros("v", &[1 << 22]);
    let mut optimizer = Optimizer::new(&store, Sgd::new(1.0)).unwrap();
    if let Some(file) = env::var_os("TCH_OPS_TEST_SAVES_TO") {
        loop {
            optimizer.backward_step(&-variable.sum(None)).unwrap();
            optimizer.save(&file).unwrap();
            eprintln!("saved");
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let (file, partial) = (folder.path().join("run"), folder.path().join("run.partial"));
    // Until a kill has come in the midst of a write.
    while !partial.exists() {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--nocapture", "--exact", &test_name()]).env("TCH_OPS_TEST_SAVES_TO", &file);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "saved"));
        while !partial.exists() && child.try_wait().unwrap().is_none() {}
        child.kill().unwrap();
        child.wait().unwrap();
    }
    optimizer.load(&file).unwrap();
    assert!(optimizer.steps() > 0 && variable.eq(optimizer.steps() as i64).all().int64_value(&[]) == 1);
    optimizer.save(&file).unwrap();
    assert!(!partial.exists());
}

fn rewrite(file: &Path, change: impl Fn(&mut (String, Tensor))) {
    let mut tensors = Tensor::read_safetensors(file).unwrap();
    tensors.iter_mut().for_each(change);
    Tensor::write_safetensors(&tensors, file).unwrap();
}

fn save_new(store: &VarStore, file: &Path) {
    Optimizer::new(store, AdamW::new(0.5)).unwrap().save(file).unwrap();
}

#[rstest]
#[case::absent(|file: &Path| fs::remove_file(file).unwrap(), "No such file")]
#[case::empty(|file: &Path| fs::write(file, "").unwrap(), "cut short")]
#[case::cut(|file: &Path| fs::write(file, &fs::read(file).unwrap()[..5000]).unwrap(), "cut short")]
#[case::one_value(|file: &Path| rewrite(file, |(name, t)| if name == "linear" { *t += 1e-6 }), "checksum")]
#[case::renamed(|file: &Path| rewrite(file, |(name, _)| *name = name.replace("conv", "cone")), "checksum")]
#[case::newer(|file: &Path| rewrite(file, |(name, t)| if name == "tch_ops.version" { *t += 1 }), "version 2")]
#[case::plain(|file: &Path| Tensor::write_safetensors(&[("linear", Tensor::from(1))], file).unwrap(), "holds no optimiser")]
#[case::other_type(|file: &Path| save_new(&network(Kind::Double, CPU), file), "another model: `conv` is Double [8, 3, 3, 3]")]
#[case::other_model(|file: &Path| save_new(&VarStore::new(CPU), file), "another model: `conv` is absent in the file")]
#[case::other_rule(
    |file: &Path| Optimizer::new(&network(Kind::Float, CPU), Sgd::new(0.5)).unwrap().save(file).unwrap(),
    "another optimiser"
)]
fn a_bad_file_is_not_resumed_from(#[case] spoil: fn(&Path), #[case] cause: &str) {
    let (folder, store) = (tempfile::tempdir().unwrap(), network(Kind::Float, CPU));
    let file = folder.path().join("run.safetensors");
    save_new(&store, &file);
    spoil(&file);
    let mut optimizer = Optimizer::new(&store, AdamW::new(0.25)).unwrap();
    optimizer.backward_step(&loss(&store, &batch(4, 0, &store))).unwrap();
    let before = snapshot(&store);
    assert_error(optimizer.load(&file), &["cannot load", "run.safetensors", cause]);
    assert!(snapshot(&store).equal(&before));
    assert_eq!((optimizer.steps(), optimizer.learning_rate(0)), (1, Some(0.25)));
    assert_error(optimizer.save(folder.path().join("absent/run")), &["cannot save", "absent/run"]);
}

#[expand(on_each_device)]
#[rstest]
fn version_1_is_resumed_from(device: Device) {
    if !in_own_process(&[]) {
        return;
    }
    let resumed = |device, file: &std::path::Path| {
        let store = VarStore::new(device);
        let variable = store.root().zeros("weight", &[3]);
        let mut optimizer = Optimizer::new(&store, AdamW::new(1.0)).unwrap();
        optimizer.load(file).unwrap();
        (store, variable, optimizer)
    };
    // The stored step is the CPU's: libtorch's CUDA kernel rounds the betas to f32. So the state goes on to there.
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("again.safetensors");
    resumed(device, fixture("optimizer_v1.safetensors").as_ref()).2.save(&file).unwrap();
    let (mut store, variable, mut optimizer) = resumed(CPU, &file);
    let expected: std::collections::HashMap<_, _> =
        Tensor::read_npz(fixture("optimizer_v1.npz")).unwrap().into_iter().collect();
    assert_eq!(values(&Tensor::rand([4], tch::kind::FLOAT_CPU)), values(&expected["random"]));
    optimizer.backward_step(&variable.square().sum(None)).unwrap();
    assert!(optimizer.steps() == 3 && variable.allclose(&expected["next"], 1e-6, 0.0, false));
    store.load(fixture("optimizer_v1.safetensors")).unwrap();
    assert_eq!(values(&variable), values(&expected["weight"]));
}
