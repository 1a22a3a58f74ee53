//! From a CUDA string to a trained layer: the Snake activation `x + sin²(a x) / a`, with a learnt `a` per feature.
//! Without a GPU it compiles the kernels, and trains with the same formulas in tch's operators.

use anyhow::ensure;
use tch::nn::{self, Module, OptimizerConfig};
use tch::{Device, Kind, Reduction, Tensor};
use tch_ops::Result;
use tch_ops::autograd::{Context, Function, Tolerance, gradcheck};
use tch_ops::cuda::{Grid, KernelArg, KernelSource, Stream};

const SOURCE: &str = r#"
extern "C" __global__ void forward(int64_t count, int64_t features, const scalar_t* x, const scalar_t* a, scalar_t* y) {
  int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  acc_t value = x[i], rate = a[i % features], sine = sin(rate * value);
  y[i] = value + sine * sine / rate;
}

extern "C" __global__ void backward(int64_t count, int64_t features, const scalar_t* x, const scalar_t* a,
                                    const scalar_t* dy, scalar_t* dx, scalar_t* da) {
  int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  acc_t value = x[i], rate = a[i % features], sine = sin(rate * value), slope = sin(2 * rate * value);
  dx[i] = dy[i] * (1 + slope);
  da[i] = dy[i] * (value * slope - sine * sine / rate) / rate;
}"#;

/// Runs a kernel on `x` of `[samples, features]`, `a` of `[features]` and more inputs like `x`.
fn run<const OUTPUTS: usize>(kernel: &str, inputs: &[&Tensor]) -> Result<[Tensor; OUTPUTS]> {
    let inputs: Vec<_> = inputs.iter().map(|input| input.contiguous()).collect();
    let (x, (_, features)) = (&inputs[0], inputs[0].size2()?);
    if inputs[1].size() != [features] || inputs[1].kind() != x.kind() {
        return Err(tch_ops::Error::argument(
            "a",
            "one value per feature, of the type of x",
            format!("{:?}", inputs[1]),
        ));
    }
    let outputs = std::array::from_fn(|_| x.empty_like());
    let mut arguments: Vec<KernelArg> = vec![x.numel().into(), features.into()];
    arguments.extend(inputs.iter().chain(&outputs).map(KernelArg::from));
    let kernel = KernelSource::new(kernel, SOURCE).element(x.kind()).compile(x.device())?;
    // SAFETY: all tensors are contiguous and of one type; `a` has `features` elements, and the others `count`.
    unsafe { kernel.launch(Grid::covering(x.numel()), &arguments) }?;
    Ok(outputs)
}

struct Snake;

impl Function for Snake {
    fn forward(&mut self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (x, a) = (&inputs[0], &inputs[1]);
        context.save(x);
        context.save(a);
        context.mark_once_differentiable();
        let [y] =
            if x.device().is_cuda() { run("forward", &[x, a])? } else { [x + (a * x).sin().square() / a] };
        Ok(vec![y])
    }

    fn backward(&mut self, context: &Context, grads: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        let (x, a, dy) = (&context.saved()[0], &context.saved()[1], &grads[0]);
        let [dx, da] = if x.device().is_cuda() {
            run("backward", &[x, a, dy])?
        } else {
            let slope = (a * x * 2.0).sin();
            [dy * (&slope + 1.0), dy * (x * &slope - (a * x).sin().square() / a) / a]
        };
        Ok(vec![Some(dx), Some(da.sum_dim_intlist(0, false, None))])
    }
}

#[derive(Debug)]
struct SnakeLayer(Tensor);

impl Module for SnakeLayer {
    fn forward(&self, x: &Tensor) -> Tensor {
        Snake.apply_one(&[x, &self.0]).expect("x is [samples, features]")
    }
}

fn main() -> anyhow::Result<()> {
    tch::manual_seed(0);
    let device = if Stream::current(Device::Cuda(0)).is_ok() { Device::Cuda(0) } else { Device::Cpu };
    println!("device: {device:?}");
    if device == Device::Cpu {
        let cubin = KernelSource::new("forward", SOURCE).element(Kind::BFloat16).cubin((9, 0));
        println!("the kernels are not run; compiling them gives {:?} bytes", cubin.map(|cubin| cubin.len()));
    }

    let random = |shape: &[i64]| (Tensor::rand(shape, (Kind::Double, device)) + 0.5).set_requires_grad(true);
    gradcheck(|inputs| Snake.apply(inputs), &[random(&[4, 3]), random(&[3])], Tolerance::default())?;
    println!("gradcheck passed");

    let store = nn::VarStore::new(device);
    let model = nn::seq()
        .add(nn::linear(store.root() / "in", 1, 32, Default::default()))
        .add(SnakeLayer(store.root().var("a", &[32], nn::Init::Const(2.0))))
        .add(nn::linear(store.root() / "out", 32, 1, Default::default()));
    let x = Tensor::linspace(-3.0, 3.0, 256, (Kind::Float, device)).unsqueeze(1);
    let loss = || model.forward(&x).mse_loss(&(&x * 4.0).sin(), Reduction::Mean);
    let mut optimiser = nn::Adam::default().build(&store, 1e-2)?;
    let first = loss().double_value(&[]);
    (0..500).for_each(|_| optimiser.backward_step(&loss()));
    let last = loss().double_value(&[]);
    println!("fitting sin(4x): the loss went from {first:.3} to {last:.5}");
    ensure!(last < first / 50.0, "the layer did not learn");
    Ok(())
}
