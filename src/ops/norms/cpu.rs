//! Layer norm and group norm on the CPU. Sums are kept in f64.

use tch::Tensor;

use crate::kernels::sample_norm::{Over, SamplePass};
use crate::sys::parallel_for_each;
use crate::tensor::host::{self, Real, Values, with_real};
use crate::{Activation, Result};

pub fn run(pass: &SamplePass) -> Result<()> {
    match pass.grad {
        None => with_real!(pass.x.f_kind()?, forward(pass)),
        Some(grad) => with_real!(pass.x.f_kind()?, backward(pass, grad)),
    }
}

/// The data as rows that share their statistics. With its axis moved last, layer norm is group norm of one group
/// and one pixel.
struct Rows<F> {
    over: Over,
    groups: usize,
    pixels: usize,
    length: usize,
    /// It follows from the shape alone, so that sums keep their order.
    per_task: usize,
    /// The weight and the bias of each channel.
    parameters: Vec<[F; 2]>,
    activation: Activation,
}

impl<F: Real> Rows<F> {
    fn of(pass: &SamplePass) -> Result<Self> {
        const TASKS: usize = 64;
        let shape = pass.x.size();
        let (channels, groups, pixels, activation) = match pass.over {
            Over::Axis(axis) => (shape[axis], 1, 1, Activation::None),
            Over::Groups(groups, activation) => (shape[1], groups, shape[2..].iter().product(), activation),
        };
        let [channels, groups, pixels] = [channels, groups, pixels].map(|size| size as usize);
        let length = channels / groups * pixels;
        let per_task = (pass.x.numel() / length).div_ceil(TASKS).max((1 << 15) / length);
        let mut parameters = vec![[F::one(), F::zero()]; channels];
        for (index, given) in pass.parameters.into_iter().enumerate() {
            let Some(given) = given.map(Values::<F>::of).transpose()? else { continue };
            parameters.iter_mut().zip(&given[..]).for_each(|(pair, &value)| pair[index] = value);
        }
        Ok(Self { over: pass.over, groups, pixels, length, per_task, parameters, activation })
    }

    /// Of x, or of a statistic.
    fn view(&self, tensor: &Tensor) -> Result<Tensor> {
        let Over::Axis(axis) = self.over else { return Ok(tensor.shallow_clone()) };
        Ok(tensor.f_movedim(axis as i64, -1)?)
    }

    fn read(&self, tensor: &Tensor) -> Result<Values<F>> {
        Values::of(&self.view(tensor)?)
    }

    fn of_row<'a>(&self, row: usize, values: &'a [F]) -> &'a [F] {
        &values[row * self.length..][..self.length]
    }

    /// Calls `visit(place in the row, channel)` for each value.
    #[inline(always)]
    fn each(&self, row: usize, mut visit: impl FnMut(usize, usize)) {
        let channels = self.length / self.pixels;
        let first = row % self.groups * channels;
        if self.pixels == 1 {
            return (0..channels).for_each(|place| visit(place, first + place));
        }
        for channel in 0..channels {
            (channel * self.pixels..(channel + 1) * self.pixels)
                .for_each(|place| visit(place, first + channel));
        }
    }
}

fn mean_of<F: Real>(row: &[F], term: impl Fn(f64) -> f64) -> f64 {
    // Separate sums let the compiler use vectors.
    let mut sums = [0.0; 8];
    for values in row.chunks(sums.len()) {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += term(value.as_f64()));
    }
    sums.iter().sum::<f64>() / row.len() as f64
}

fn forward<F: Real>(pass: &SamplePass) -> Result<()> {
    let (rows, Some(output)) = (Rows::<F>::of(pass)?, pass.output) else { return Ok(()) };
    let (x, eps) = (rows.read(pass.x)?, pass.eps);
    let mut statistics = vec![[0.0; 2]; x.len() / rows.length];
    let normalise = |row: usize, y: &mut [F]| {
        // Distances from the first value give equal values exactly their own mean.
        let x = rows.of_row(row, &x);
        let mean = x[0].as_f64() + mean_of(x, |value| value - x[0].as_f64());
        let inverse = (mean_of(x, |value| (value - mean).powi(2)) + eps).sqrt().recip();
        let [own_mean, own_inverse] = [mean, inverse].map(F::rounded);
        rows.each(row, |place, channel| {
            let [weight, bias] = rows.parameters[channel];
            y[place] = rows.activation.apply((x[place] - own_mean) * own_inverse * weight + bias);
        });
        [mean, inverse]
    };
    host::fill(&mut rows.view(output)?, |y: &mut [F]| {
        let tasks = y.chunks_mut(rows.per_task * rows.length).zip(statistics.chunks_mut(rows.per_task));
        parallel_for_each(tasks.enumerate(), |(task, (y, statistics))| {
            for (index, (y, statistics)) in y.chunks_mut(rows.length).zip(statistics).enumerate() {
                *statistics = normalise(task * rows.per_task + index, y);
            }
        })
    })?;
    for (index, tensor) in pass.statistics.into_iter().enumerate() {
        host::assign(
            &mut rows.view(tensor)?,
            &statistics.iter().map(|pair| pair[index]).collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}

/// With n for the normalised x, and g for the gradient by n: `dx = (g - mean(g) - n * mean(g * n)) / deviation`.
fn backward<F: Real>(pass: &SamplePass, grad: &Tensor) -> Result<()> {
    let rows = Rows::<F>::of(pass)?;
    let [x, grad, means, inverses] = [
        rows.read(pass.x)?,
        rows.read(grad)?,
        rows.read(pass.statistics[0])?,
        rows.read(pass.statistics[1])?,
    ];
    let differentiate = |row: usize, dx: &mut [F], by_parameters: &mut [[f64; 2]]| {
        let ([x, grad], inverse) = ([&x, &grad].map(|values| rows.of_row(row, values)), inverses[row]);
        let (normalised, mut sums) = (|x: F| (x - means[row]) * inverse, [0.0; 2]);
        rows.each(row, |place, channel| {
            let ([weight, bias], n) = (rows.parameters[channel], normalised(x[place]));
            let by_affine = rows.activation.backpropagate(grad[place], n * weight + bias);
            dx[place] = by_affine * weight;
            for (sums, g) in [(&mut by_parameters[channel], by_affine), (&mut sums, dx[place])] {
                *sums = [sums[0] + g.as_f64() * n.as_f64(), sums[1] + g.as_f64()];
            }
        });
        let [slope, offset] = sums.map(|sum| F::rounded(sum / rows.length as f64));
        dx.iter_mut().zip(x).for_each(|(dx, &x)| *dx = (*dx - offset - slope * normalised(x)) * inverse);
    };

    let channels = rows.parameters.len();
    let mut partials = vec![vec![[0.0; 2]; channels]; means.len().div_ceil(rows.per_task)];
    let mut write = |dx: &mut [F]| {
        let tasks = dx.chunks_mut(rows.per_task * rows.length).zip(&mut partials);
        parallel_for_each(tasks.enumerate(), |(task, (dx, by_parameters))| {
            for (index, dx) in dx.chunks_mut(rows.length).enumerate() {
                differentiate(task * rows.per_task + index, dx, by_parameters);
            }
        })
    };
    match pass.output {
        Some(output) => host::fill(&mut rows.view(output)?, write)?,
        None => write(&mut vec![F::zero(); x.len()])?,
    }
    for (index, gradient) in pass.parameter_gradients.into_iter().enumerate() {
        let Some(gradient) = gradient else { continue };
        let sum = |channel: usize| partials.iter().map(|sums| sums[channel][index]).sum();
        host::assign(&mut gradient.shallow_clone(), &(0..channels).map(sum).collect::<Vec<_>>())?;
    }
    Ok(())
}
