//! What each [`Check`](super::Check) does.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use tch::{CModule, Device, Kind, Tensor};

use super::OperatorTest;
use super::layouts::{LAYOUTS, Layout};
use crate::autograd::{Retain, Tolerance, grad, gradcheck, gradgradcheck};
use crate::cuda::{Graph, Stream};
use crate::sys::{ffi, lock};
use crate::{Error, Result};

/// Tests run side by side, but only one capture can.
static ONE_CAPTURE: Mutex<()> = Mutex::new(());

/// Outputs, then gradients, each with its name.
type Results = Vec<(String, Tensor)>;

/// Irregular values that every type holds exactly. They leave the random generator alone.
fn incoming(index: usize, output: &Tensor) -> Tensor {
    if output.device() == Device::Mps {
        return output.ones_like();
    }
    let ramp =
        Tensor::arange(output.numel() as i64, (Kind::Double, output.device())) * 2.4 + (index + 1) as f64;
    ((ramp.sin() * 32).round() / 32).view(&output.size()[..]).to_kind(output.kind())
}

fn changed(input: &Tensor, change: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    change(&input.detach()).detach().set_requires_grad(input.requires_grad())
}

fn exact(tensor: &Tensor) -> Tensor {
    tensor.detach().to(Device::Cpu).to_kind(Kind::Double)
}

fn results(outputs: Vec<Tensor>, inputs: &[Tensor], layout: Layout) -> Result<Results> {
    let differentiable = outputs.iter().enumerate().filter(|(_, output)| output.requires_grad());
    let (roots, seeds): (Vec<_>, Vec<_>) =
        differentiable.map(|(index, output)| (output, layout.1(&incoming(index, output)))).unzip();
    let (numbers, leaves): (Vec<_>, Vec<_>) =
        inputs.iter().enumerate().filter(|(_, input)| input.requires_grad()).unzip();
    let mut gradients =
        if roots.is_empty() { vec![] } else { grad(&roots, &seeds, &leaves, Retain::Nothing)? };
    gradients.resize_with(leaves.len(), || None);
    let gradients = numbers.iter().zip(gradients).map(|(&index, gradient)| {
        (format!("the gradient of input {index}"), gradient.unwrap_or_else(|| inputs[index].zeros_like()))
    });
    let outputs =
        outputs.iter().enumerate().map(|(index, output)| (format!("output {index}"), output.detach()));
    Ok(outputs.chain(gradients).collect())
}

/// Other values from the same range: those of the differentiable inputs, or else of the first, move on by one place.
fn other_values(inputs: &[Tensor]) -> Vec<Tensor> {
    let has_leaves = inputs.iter().any(Tensor::requires_grad);
    let other = |(index, input): (usize, &Tensor)| {
        let moves = if has_leaves { input.requires_grad() } else { index == 0 };
        changed(input, |input| input.flatten(0, -1).roll(i64::from(moves), 0).view_as(input))
    };
    inputs.iter().enumerate().map(other).collect()
}

fn overwrite(inputs: &[Tensor], values: &[Tensor]) {
    inputs.iter().zip(values).for_each(|(input, values)| input.detach().copy_(&values.detach()));
}

impl OperatorTest<'_> {
    fn samples(&self, kind: Kind, device: Device) -> Vec<Tensor> {
        let sample = |(index, input): (usize, &Tensor)| {
            let converts = input.is_floating_point() && !self.fixed_type.contains(&index);
            changed(input, |input| {
                input.to_kind(if converts { kind } else { input.kind() }).to(device).copy()
            })
        };
        self.inputs.iter().enumerate().map(sample).collect()
    }

    fn actual(&self, inputs: &[Tensor], layout: Layout) -> Result<Results> {
        results((self.operator)(inputs)?, inputs, layout)
    }

    fn reference_inputs(inputs: &[Tensor]) -> Vec<Tensor> {
        let widened = |t: &Tensor| if t.is_floating_point() { exact(t) } else { t.to(Device::Cpu) }.copy();
        inputs.iter().map(|input| changed(input, widened)).collect()
    }

    fn expected(&self, inputs: &[Tensor], layout: Layout) -> Result<Results> {
        let inputs = Self::reference_inputs(inputs);
        results((self.reference)(&inputs).map_err(|error| error.within("the reference"))?, &inputs, layout)
    }

    fn compare(&self, got: &Results, expected: &Results, kind: Kind) -> Result<()> {
        let fail = |message: String| Err(Error::new(message));
        if got.len() != expected.len() {
            return fail("the reference has another number of outputs".into());
        }
        for ((name, got), (_, expected)) in got.iter().zip(expected) {
            if got.size() != expected.size() {
                return fail(format!(
                    "{name} has the shape {:?}, expected {:?}",
                    got.size(),
                    expected.size()
                ));
            }
            let of_kind = |kind| match kind {
                Kind::Float => 1e-5,
                Kind::Half => 2e-3,
                Kind::BFloat16 => 1.6e-2,
                _ => 1e-12_f64,
            };
            let tolerance = self.slack * of_kind(kind).max(of_kind(got.kind()));
            let [got, expected] =
                [got, expected].map(|tensor| Vec::<f64>::try_from(exact(tensor).flatten(0, -1)));
            let (got, expected) = (got?, expected?);
            let scale =
                expected.iter().filter(|value| value.is_finite()).fold(0.0, |most, v| v.abs().max(most));
            let agree = |(a, b): (&f64, &f64)| {
                a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * scale
            };
            if let Some(at) = got.iter().zip(&expected).position(|pair| !agree(pair)) {
                return fail(format!("element {at} of {name} is {}, expected {}", got[at], expected[at]));
            }
        }
        Ok(())
    }

    /// `layout` is that of the incoming gradients.
    fn matches_reference(&self, inputs: &[Tensor], layout: Layout, kind: Kind) -> Result<()> {
        let (before, expected) = (Self::reference_inputs(inputs), self.expected(inputs, layout)?);
        self.compare(&self.actual(inputs, layout)?, &expected, kind)?;
        let is_kept =
            |(input, before): (&Tensor, &Tensor)| exact(input).allclose(&exact(before), 0., 0., true);
        let edited = inputs.iter().zip(&before).position(|pair| !is_kept(pair));
        edited.map_or(Ok(()), |index| Err(Error::new(format_args!("input {index} was changed"))))
    }

    pub(super) fn check_types(&self, device: Device) -> Result<()> {
        self.kinds.iter().try_for_each(|&kind| {
            let result = self.matches_reference(&self.samples(kind, device), LAYOUTS[0], kind);
            result.map_err(|error| error.within(&format!("{kind:?}")))
        })
    }

    pub(super) fn check_layouts(&self, device: Device) -> Result<()> {
        for (&kind, layout) in self.kinds.iter().flat_map(|kind| LAYOUTS.map(|layout| (kind, layout))) {
            let dense = self.samples(kind, device);
            let arranged: Vec<_> = dense.iter().map(|input| changed(input, layout.1)).collect();
            self.matches_reference(&arranged, LAYOUTS[0], kind)
                .map_err(|error| error.within(&format!("{kind:?} inputs, {}", layout.0)))?;
            self.matches_reference(&dense, layout, kind)
                .map_err(|error| error.within(&format!("{kind:?} incoming gradients, {}", layout.0)))?;
        }
        Ok(())
    }

    pub(super) fn check_gradients(&self, device: Device) -> Result<()> {
        let leaves: Vec<_> =
            (0..self.inputs.len()).filter(|&index| self.inputs[index].requires_grad()).collect();
        for &only in &leaves {
            let all = self.samples(self.kinds[0], device).into_iter().enumerate();
            let inputs: Vec<_> = all.map(|(index, input)| input.set_requires_grad(index == only)).collect();
            self.matches_reference(&inputs, LAYOUTS[0], self.kinds[0])
                .map_err(|error| error.within(&format!("input {only} alone")))?;
        }
        let in_f64 =
            |input: Tensor| input.set_requires_grad(input.requires_grad() && input.kind() == Kind::Double);
        let inputs: Vec<_> = self.samples(Kind::Double, device).into_iter().map(in_f64).collect();
        if !self.kinds.contains(&Kind::Double) || !inputs.iter().any(Tensor::requires_grad) {
            return Ok(());
        }
        gradcheck(&self.operator, &inputs, Tolerance::default())?;
        match gradgradcheck(&self.operator, &inputs, Tolerance::default()) {
            Err(error) if error.to_string().contains("by finite differences") => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn check_empty_batch(&self, device: Device) -> Result<()> {
        if self.batched.is_empty() {
            return Ok(());
        }
        let mut inputs = self.samples(self.kinds[0], device);
        let full = (self.operator)(&inputs)?;
        for &index in &self.batched {
            inputs[index] = changed(&inputs[index], |input| input.narrow(0, 0, 0));
        }
        let got = self.actual(&inputs, LAYOUTS[0])?;
        // A reduction over the batch keeps its shape.
        let (sizes, before) = (got[0].1.size(), full[0].size());
        if sizes != before && (sizes.first() != Some(&0) || sizes.get(1..) != before.get(1..)) {
            return Err(Error::new(format_args!(
                "output 0 has the shape {sizes:?}, and {before:?} with samples"
            )));
        }
        let nonzero =
            got[full.len()..].iter().find(|(_, gradient)| gradient.ne(0).any().int64_value(&[]) != 0);
        nonzero.map_or(Ok(()), |(name, _)| Err(Error::new(format_args!("{name} is not zero"))))
    }

    pub(super) fn check_meta(&self, device: Device) -> Result<()> {
        // The stride of an axis of one element means nothing.
        let describe = |tensor: &Tensor| {
            let strides = tensor
                .stride()
                .into_iter()
                .zip(tensor.size())
                .map(|(stride, size)| stride * i64::from(size > 1));
            format!(
                "{:?} {:?} with the strides {:?}",
                tensor.kind(),
                tensor.size(),
                strides.collect::<Vec<_>>()
            )
        };
        for (layout, arrange) in &LAYOUTS[..3] {
            let real: Vec<_> =
                self.samples(self.kinds[0], device).iter().map(|t| changed(t, arrange)).collect();
            let on_meta = |input: &Tensor| Ok(ffi::on_meta(input)?.set_requires_grad(input.requires_grad()));
            let meta = real.iter().map(on_meta).collect::<Result<Vec<_>>>()?;
            for ((name, real), (_, meta)) in
                self.actual(&real, LAYOUTS[0])?.iter().zip(self.actual(&meta, LAYOUTS[0])?)
            {
                let (real, meta) = (describe(real), describe(&meta));
                if real != meta {
                    return Err(Error::new(format_args!("{layout}: {name} is {real}, but on Meta {meta}")));
                }
            }
        }
        Ok(())
    }

    /// tch traces one output at a time.
    fn saved_trace(&self, example: &[Tensor], output: usize) -> Result<CModule> {
        static FILES: AtomicUsize = AtomicUsize::new(0);
        let mut failure = None;
        let mut traced = |inputs: &[Tensor]| match (self.operator)(inputs) {
            Ok(mut outputs) => vec![outputs.swap_remove(output)],
            Err(error) => {
                failure = Some(error);
                vec![inputs[0].shallow_clone()]
            }
        };
        let model = CModule::create_by_tracing("Traced", "forward", example, &mut traced)?;
        failure.map_or(Ok(()), Err)?;
        let name = format!("tch-ops-{}-{}.pt", std::process::id(), FILES.fetch_add(1, Ordering::Relaxed));
        let file = std::env::temp_dir().join(name);
        let loaded = model.save(&file).and_then(|()| CModule::load(&file));
        let _ = std::fs::remove_file(file);
        Ok(loaded?)
    }

    pub(super) fn check_tracing(&self, device: Device) -> Result<()> {
        let samples = self.samples(self.kinds[0], device);
        let (example, inputs): (Vec<_>, _) =
            (samples.iter().map(Tensor::detach).collect(), other_values(&samples));
        let output = |index| Ok(self.saved_trace(&example, index)?.forward_ts(&inputs)?);
        let outputs = (0..(self.operator)(&example)?.len()).map(output).collect::<Result<_>>()?;
        self.compare(
            &results(outputs, &inputs, LAYOUTS[0])?,
            &self.expected(&inputs, LAYOUTS[0])?,
            self.kinds[0],
        )
    }

    pub(super) fn check_streams(&self, device: Device) -> Result<()> {
        let inputs = self.samples(self.kinds[0], device);
        let next = other_values(&inputs);
        let expected = self.expected(&next, LAYOUTS[0])?;
        // A first call may load its kernels, which waits for all streams.
        self.actual(&inputs, LAYOUTS[0])?;
        Stream::current(device)?.synchronize()?;
        let _side = Stream::pooled(device)?.enter()?;
        // Work on any other stream overtakes these milliseconds, and reads the old values.
        let mut ballast = Tensor::f_ones([1 << 25], (Kind::Float, device))?;
        (0..100).try_for_each(|_| ballast.f_sin_().map(drop))?;
        overwrite(&inputs, &next);
        self.compare(&self.actual(&inputs, LAYOUTS[0])?, &expected, self.kinds[0])
    }

    pub(super) fn check_graphs(&self, device: Device) -> Result<()> {
        let _alone = lock(&ONE_CAPTURE);
        self.actual(&self.samples(self.kinds[0], device), LAYOUTS[0])?;
        let inputs = self.samples(self.kinds[0], device);
        let next = other_values(&inputs);
        let (mut graph, got) = Graph::capture(device, || self.actual(&inputs, LAYOUTS[0]))?;
        graph.replay()?;
        overwrite(&inputs, &next);
        graph.replay()?;
        self.compare(&got, &self.expected(&next, LAYOUTS[0])?, self.kinds[0])
    }
}
