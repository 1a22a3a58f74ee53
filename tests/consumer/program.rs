//! Someone else's program. `tests/consumer/run` gives it a manifest.

use tch::nn::{Module, OptimizerConfig, Sgd, VarStore};
use tch::{CModule, Cuda, Device, Kind, Reduction, Tensor};

fn main() {
    let fixtures = std::env::args().nth(1).expect("the folder of the fixtures");
    tch_ops::init();
    assert!(tch_ops::build_info().has_cuda, "{:?}", tch_ops::build_info());
    let libraries = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(libraries.contains("libtorch_cuda.so"), "the linker dropped CUDA");
    let wants_gpu = std::env::var("TCH_OPS_REQUIRE_CUDA").is_ok_and(|value| value == "1");
    assert!(Cuda::is_available() || !wants_gpu, "there is no GPU");
    let device = if tch_ops::cuda::Stream::current(Device::Cuda(0)).is_ok() || wants_gpu {
        Device::Cuda(0)
    } else {
        Device::Cpu
    };

    let model = CModule::load_on_device(format!("{fixtures}/msd_scripted.pt"), device).unwrap();
    let example = Tensor::read_npz(format!("{fixtures}/msd_example.npz")).unwrap();
    let [x, y] = ["x", "y"].map(|name| example.iter().find(|entry| entry.0 == name).unwrap().1.to(device));
    assert!(model.forward(&x).to_kind(y.kind()).allclose(&y, 1e-4, 1e-4, false));

    let store = VarStore::new(device);
    let network = tch_ops::nn::msd_network(
        store.root(),
        1,
        1,
        tch_ops::nn::MsdConfig { depth: 5, ..Default::default() },
    );
    let x = Tensor::rand([2, 1, 16, 16], (Kind::Float, device));
    let loss = || network.forward(&x).mse_loss(&x, Reduction::Mean);
    let before = loss().double_value(&[]);
    Sgd::default().build(&store, 0.05).unwrap().backward_step(&loss());
    let after = loss().double_value(&[]);
    assert!(after < before);
    println!(
        "{device:?}: ran the TorchScript model, and a step took the loss from {before:.3} to {after:.3}"
    );
}
