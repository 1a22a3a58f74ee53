//! Times each operator beside the same thing written with tch's built-ins, and prints a Markdown table.
//! `docs/performance.md` describes the method.

mod any_rank;
mod cases;
mod norms;
mod products;
mod random_shapes;
#[allow(dead_code, reason = "some built-ins are quicker than the reference")]
#[path = "../../tests/suite/reference.rs"]
mod reference;
mod sweeps;
mod timing;

use anyhow::{Result, ensure};
use cases::{Case, Contender};
use clap::Parser;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::cuda::Tf32;
use tch_ops::inspect::Inspector;
use timing::{Ceilings, Measured, measure, relative_error};

#[derive(Parser)]
struct Options {
    /// Run the cases whose name contains one of these [default: all]
    names: Vec<String>,
    /// Run the CPU's cases even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Leave tch's side out, which is slow for MSD and IRNN
    #[arg(long)]
    ours: bool,
    /// Run our side on this config wherever it fits, as docs/kernels.md names them. It may be repeated
    #[arg(long, value_name = "CONFIG")]
    force: Vec<String>,
    /// Print which kernels our side runs, and why
    #[arg(long)]
    explain: bool,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

/// The seconds that tch and we take, forward and in training.
type Seconds = [[f64; 2]; 2];

/// Prints the case's rows. Without `ceilings`, it only times our side.
fn run(case: &Case, device: Device, ceilings: Option<&Ceilings>, options: &Options) -> Result<Seconds> {
    tch::manual_seed(0);
    let _tf32 = case.allows_tf32.then(|| Tf32::ON.enter()).transpose()?;
    let inputs = (case.inputs)(device);
    let incoming = (case.ours)(&inputs).randn_like();
    let bytes = |tensor: &Tensor| (tensor.numel() * tensor.kind().elt_size_in_bytes()) as f64;
    let (read, written) = (inputs.iter().map(bytes).sum::<f64>(), bytes(&incoming));
    let forward = |contender: &Contender| Ok(vec![contender(&inputs)]);
    let train = |contender: &Contender| {
        let leaves: Vec<_> = inputs.iter().map(|input| input.detach().set_requires_grad(true)).collect();
        let gradients =
            grad(&[contender(&leaves)], &[&incoming], &leaves, Retain::Nothing)?.into_iter().flatten();
        // A gradient that is only a view has yet to be paid for.
        Ok(gradients
            .zip(&inputs)
            .map(|(gradient, input)| if input.is_contiguous() { gradient.contiguous() } else { gradient })
            .collect())
    };
    let train_bytes = (if case.rereads { 3.0 } else { 2.0 }) * read + 2.0 * written;
    type Step<'a> = &'a dyn Fn(&Contender) -> tch_ops::Result<Vec<Tensor>>;
    let modes: [(_, Step, _, _); 2] =
        [("forward", &forward, read + written, 1.0), ("train", &train, train_bytes, 3.0)];
    let (inspector, mut seconds) =
        (options.force.iter().fold(Inspector::new(), Inspector::force), [[f64::NAN; 2]; 2]);
    for ((mode, step, moved, passes), seconds) in modes.into_iter().zip(&mut seconds) {
        let time_ours = || measure(device, || step(&case.ours));
        let Some(ceilings) = ceilings else {
            seconds[1] = time_ours()?.seconds;
            continue;
        };
        let builtin = (!options.ours).then(|| measure(device, || step(&case.builtin))).transpose()?;
        let timed = if options.force.is_empty() {
            time_ours()
        } else {
            inspector.run(time_ours).map(|(timed, _)| timed)
        };
        let Measured { seconds: ours, peak_bytes: our_peak, results } = match timed {
            // A config may be one that only the backward pass has.
            Err(error) if !options.force.is_empty() => {
                eprintln!("{}, {mode}: {error}", case.name);
                continue;
            }
            timed => timed?,
        };
        if options.explain {
            eprint!("{}", inspector.run(|| step(&case.ours))?.1);
        }
        let floor = ceilings.floor(moved, passes * case.flops, inputs[0].kind(), case.allows_tf32);
        let megabytes =
            |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| format!("{:.0}", bytes as f64 / 1e6));
        seconds[1] = ours;
        let Some(Measured { seconds: theirs, peak_bytes: their_peak, results: expected }) = builtin else {
            let (time, share, peak) = (ours * 1e6, 100.0 * floor / ours, megabytes(our_peak));
            println!("| {} | {mode} | - | {time:.0} | - | {share:.0}% | - | {peak} | - |", case.name);
            continue;
        };
        seconds[0] = theirs;
        println!(
            "| {} | {mode} | {:.0} | {:.0} | {:.2}x | {:.0}% | {} | {} | {:.0e} |",
            case.name,
            theirs * 1e6,
            ours * 1e6,
            theirs / ours,
            100.0 * floor / ours,
            megabytes(their_peak),
            megabytes(our_peak),
            relative_error(&results, &expected),
        );
    }
    Ok(seconds)
}

/// Its row of the summary.
fn run_sweep(
    name: &str,
    cases: &[Case],
    device: Device,
    ceilings: &Ceilings,
    options: &Options,
) -> Result<String> {
    let (mut against_tch, mut against_rounded) = ([vec![], vec![]], [vec![], vec![]]);
    for case in cases {
        let seconds = run(case, device, Some(ceilings), options)?;
        against_tch.iter_mut().zip(seconds).for_each(|(ratios, [theirs, ours])| ratios.push(theirs / ours));
        if let Some(rounded) = &case.rounded {
            let times = run(rounded, device, None, options)?;
            let ratios = [0, 1].map(|mode| times[mode][1] / seconds[mode][1]);
            println!("| The same with rounded sizes | | | | {:.2}x, {:.2}x | | | | |", ratios[0], ratios[1]);
            against_rounded.iter_mut().zip(ratios).for_each(|(all, ratio)| all.push(ratio));
        }
    }
    let worst = |ratios: Vec<f64>| {
        ratios.into_iter().reduce(f64::min).map_or("-".into(), |ratio| format!("{ratio:.2}x"))
    };
    let [forward, train] = against_tch.map(|ratios| {
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / cases.len() as f64).exp();
        if options.ours { "- | -".into() } else { format!("{mean:.2}x | {}", worst(ratios)) }
    });
    Ok(format!(
        "| {name} | {} | {forward} | {train} | {} |\n",
        cases.len(),
        against_rounded.map(worst).join(", ")
    ))
}

/// The host's cost of one call, which is all that matters for a tiny tensor.
fn tiny_calls(device: Device) {
    let ones = |shape: &[i64]| Tensor::ones(shape, (Kind::Float, device));
    let (x, weight) = (ones(&[1, 1, 4, 4]), ones(&[1, 1, 3, 3]));
    let calls: [(&str, &dyn Fn() -> Tensor); _] = [
        ("tch's relu", &|| x.relu()),
        ("relu", &|| tch_ops::relu(&x)),
        ("ncrelu", &|| tch_ops::ncrelu(&x)),
        ("msd_conv", &|| tch_ops::msd_conv(&x, &weight, None, 1, true)),
    ];
    let seconds = timing::per_call(device, &calls.map(|(_, call)| call));
    println!("\n| Call on a 1x1x4x4 tensor | µs | Against relu |\n|---|--:|--:|");
    for ((name, _), time) in calls.iter().zip(&seconds) {
        println!("| {name} | {:.2} | {:.2}x |", time * 1e6, time / seconds[0]);
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let chosen =
        |name: &str| options.names.is_empty() || options.names.iter().any(|part| name.contains(part));
    let device = if options.cpu { Device::Cpu } else { timing::gpu_or_cpu() };
    let cases: Vec<_> = cases::for_device(device).into_iter().filter(|case| chosen(&case.name)).collect();
    let sweeps: Vec<_> =
        sweeps::all().into_iter().filter(|(name, _)| device.is_cuda() && chosen(name)).collect();
    ensure!(cases.len() + sweeps.len() > 0 || chosen("tiny calls"), "no case on {device:?} has such a name");
    if device.is_cuda() {
        tch::Cuda::cudnn_set_benchmark(true);
        Tf32::OFF.set()?;
    }
    let ceilings = Ceilings::measure(device)?;
    println!("{device:?}: {ceilings}\n");
    println!("| Case | Mode | tch µs | Ours µs | Ratio | Of floor | tch MB | Ours MB | Error |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|");
    cases.iter().try_for_each(|case| run(case, device, Some(&ceilings), &options).map(drop))?;
    let summary = sweeps
        .iter()
        .map(|(name, cases)| run_sweep(name, cases, device, &ceilings, &options))
        .collect::<Result<String>>()?;
    if !summary.is_empty() {
        println!(
            "\n| Sweep | Layers | Forward, geometric mean | Worst | Training | Worst | Worst against rounded sizes, forward and training |"
        );
        print!("|---|--:|--:|--:|--:|--:|--:|\n{summary}");
    }
    if chosen("tiny calls") {
        tiny_calls(device);
    }
    Ok(())
}
