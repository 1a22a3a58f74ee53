//! `inference_peer MODEL INPUTS OUTPUTS [cuda] [double | half] [channels-last] [once]` serves `test_inference.py`.
//!
//! It writes the results of an `InferenceModel`'s first call. Before that, unless `once`, four threads call the model six
//! times each, on the inputs and on their halves in turn. On a GPU they share one pooled stream.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};
use tch_ops::cuda::{Stream, Tf32};
use tch_ops::{InferenceModel, InferenceOptions};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let has = |word: &str| arguments[3..].iter().any(|argument| argument == word);
    if has("cuda") {
        Tf32::OFF.set()?;
    }
    let options = InferenceOptions::new(if has("cuda") { Device::Cuda(0) } else { Device::Cpu });
    let options = if has("double") { options.kind(Kind::Double) } else { options };
    let options = if has("half") { options.kind(Kind::Half) } else { options };
    let model = InferenceModel::load(&arguments[0], options.channels_last(has("channels-last")))?;
    println!("{model}");

    let call = |divisor: i64| -> Result<_> {
        let mut inputs = Tensor::read_safetensors(&arguments[1])?;
        inputs.sort_by(|a, b| a.0.cmp(&b.0));
        let scaled =
            |(_, input): (_, Tensor)| if input.is_floating_point() { input / divisor } else { input };
        Ok(model.forward(&inputs.into_iter().map(scaled).collect::<Vec<_>>())?)
    };
    let outputs = call(1)?;
    let shared = has("cuda").then(|| Stream::pooled(Device::Cuda(0))).transpose()?;
    let repeat = || -> Result<()> {
        let _on_shared = shared.map(Stream::enter).transpose()?;
        let results = (0..6).map(|number| call(1 + number % 2)).collect::<Result<Vec<_>>>()?;
        let agree =
            |a: &[Tensor], b: &[Tensor]| a.iter().zip(b).all(|(a, b)| a.allclose(b, 1e-4, 1e-5, false));
        ensure!(results.iter().zip(&results[2..]).all(|(a, b)| agree(a, b)), "repeated calls differ");
        ensure!(!agree(&results[4], &results[5]), "other inputs gave the same results");
        Ok(())
    };
    if let Some(shared) = shared {
        shared.wait_stream(Stream::current(shared.device())?)?;
    }
    if !has("once") {
        std::thread::scope(|scope| {
            [0; 4]
                .map(|_| scope.spawn(repeat))
                .into_iter()
                .try_for_each(|thread| thread.join().expect("no panic"))
        })?;
    }
    let named =
        outputs.iter().enumerate().map(|(i, output)| (i.to_string(), output.to(Device::Cpu).contiguous()));
    Ok(Tensor::write_safetensors(&named.collect::<Vec<_>>(), &arguments[2])?)
}
