//! Batch norm on the CPU. Sums are kept in f64.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::kernels::norm::{Forward, Reverse, Running, Settings};
use crate::sys::parallel_for_each;
use crate::tensor::host::{self, Real, Values, with_real};
use crate::{Activation, Result};

/// Data of the shape `[outer][channels][inner]`, cut into tasks by its shape alone, so that sums keep their order.
#[derive(Clone, Copy)]
struct Data {
    channels: usize,
    inner: usize,
    count: usize,
}

impl Data {
    const TASKS: usize = 64;

    fn of(settings: &Settings) -> Self {
        let [outer, channels, inner] = settings.sizes.map(|size| size as usize);
        Self { channels, inner, count: outer * inner }
    }

    fn task_size(&self) -> usize {
        (self.count * self.channels).div_ceil(Self::TASKS).max(1 << 15).max(16 * self.channels)
    }

    /// Cuts `range` into pieces, and calls `work(first channel, piece)`. A piece has one channel or, if `inner`
    /// is 1, consecutive ones.
    #[inline(always)]
    fn pieces(&self, range: Range<usize>, mut work: impl FnMut(usize, Range<usize>)) {
        let (length, mut start) = (if self.inner == 1 { self.channels } else { self.inner }, range.start);
        while start < range.end {
            let end = range.end.min((start / length + 1) * length);
            work(start / self.inner % self.channels, start..end);
            start = end;
        }
    }

    /// For each channel, the sums of the two `terms(its constants, the inputs at one element)`.
    fn sum<F: Real, C: Copy + Sync>(
        &self,
        inputs: Inputs<F>,
        constants: &[C],
        terms: impl Fn(C, [F; 3]) -> [f64; 2] + Sync,
    ) -> Result<Vec<[f64; 2]>> {
        const LANES: usize = 256;
        let (size, all) = (self.task_size(), self.count * self.channels);
        let mut partials = vec![[(); 2].map(|()| vec![0.0; self.channels]); all.div_ceil(size)];
        let add = |((first, second), terms): ((&mut f64, &mut f64), [f64; 2])| {
            (*first, *second) = (*first + terms[0], *second + terms[1])
        };
        parallel_for_each(partials.iter_mut().enumerate(), |(task, [firsts, seconds])| {
            self.pieces(task * size..all.min((task + 1) * size), |channel, piece| {
                if self.inner == 1 {
                    let terms = elements(inputs, piece)
                        .zip(&constants[channel..])
                        .map(|(values, &own)| terms(own, values));
                    return firsts[channel..]
                        .iter_mut()
                        .zip(&mut seconds[channel..])
                        .zip(terms)
                        .for_each(add);
                }
                // Separate sums let the compiler use vectors.
                let ([mut a, mut b], own, used) =
                    ([[0.0; LANES]; 2], constants[channel], piece.len().min(LANES));
                for start in piece.clone().step_by(LANES) {
                    a.iter_mut()
                        .zip(&mut b)
                        .zip(elements(inputs, start..piece.end).map(|values| terms(own, values)))
                        .for_each(add);
                }
                firsts[channel] += a[..used].iter().sum::<f64>();
                seconds[channel] += b[..used].iter().sum::<f64>();
            })
        })?;
        Ok((0..self.channels)
            .map(|channel| [0, 1].map(|i| partials.iter().map(|sums| sums[i][channel]).sum()))
            .collect())
    }

    /// Sets each element of `output` to `value(its channel's constants, the inputs there)`.
    fn map<F: Real, C: Copy + Sync>(
        &self,
        output: &mut Tensor,
        inputs: Inputs<F>,
        constants: &[C],
        value: impl Fn(C, [F; 3]) -> F + Sync,
    ) -> Result<()> {
        let size = self.task_size();
        host::fill(output, |output: &mut [F]| {
            parallel_for_each(output.chunks_mut(size).enumerate(), |(task, output)| {
                let start = task * size;
                self.pieces(start..start + output.len(), |channel, piece| {
                    let places = output[piece.start - start..].iter_mut().zip(elements(inputs, piece));
                    if self.inner == 1 {
                        places
                            .zip(&constants[channel..])
                            .for_each(|((place, values), &own)| *place = value(own, values));
                    } else {
                        let own = constants[channel];
                        places.for_each(|(place, values)| *place = value(own, values));
                    }
                })
            })
        })
    }
}

/// Tensors of the data's shape. One stands in for another that is absent.
type Inputs<'a, F> = [&'a [F]; 3];

#[inline(always)]
fn elements<F: Copy>([a, b, c]: Inputs<F>, range: Range<usize>) -> impl Iterator<Item = [F; 3]> {
    a[range.clone()].iter().zip(&b[range.clone()]).zip(&c[range]).map(|((&a, &b), &c)| [a, b, c])
}

/// `y = (x - mean) * scale + bias`
#[derive(Clone, Copy)]
struct Line<F> {
    mean: F,
    scale: F,
    bias: F,
    inverse_deviation: F,
}

impl<F: Real> Line<F> {
    fn all(per_channel: [Option<&Tensor>; 4], settings: &Settings) -> Result<Vec<Self>> {
        let values = per_channel
            .iter()
            .map(|tensor| tensor.map(Values::<F>::of).transpose())
            .collect::<Result<Vec<_>>>()?;
        let line = |channel: usize| {
            let get =
                |index: usize, fallback: F| values[index].as_ref().map_or(fallback, |values| values[channel]);
            let stored = get(3, F::one());
            let inverse_deviation = if settings.is_inverted {
                stored
            } else {
                (stored + F::rounded(settings.eps)).sqrt().recip()
            };
            Self {
                mean: get(2, F::zero()),
                scale: get(0, F::one()) * inverse_deviation,
                bias: get(1, F::zero()),
                inverse_deviation,
            }
        };
        Ok((0..settings.sizes[1] as usize).map(line).collect())
    }

    #[inline(always)]
    fn at(&self, x: F) -> F {
        (x - self.mean) * self.scale + self.bias
    }
}

/// Whether there is a ReLU, and where it levels off: if it never does, NaN, which no value reaches. Loops over these
/// use vectors, which those over any activation do not.
fn clamp_of<F: Real>(activation: Activation) -> (bool, F) {
    (activation != Activation::None, if activation == Activation::Relu6 { F::rounded(6.0) } else { F::nan() })
}

pub fn forward(settings: &Settings, pass: &Forward) -> Result<()> {
    with_real!(pass.x.f_kind()?, forward_in(settings, pass))
}

pub fn backward(settings: &Settings, pass: Reverse) -> Result<()> {
    with_real!(pass.x.f_kind()?, backward_in(settings, pass))
}

fn forward_in<F: Real>(settings: &Settings, pass: &Forward) -> Result<()> {
    let (data, read) = (Data::of(settings), |tensor| Values::<F>::of(&settings.layout.view(tensor)?));
    let (x, residual) = (read(pass.x)?, pass.residual.map(read).transpose()?);
    let (inputs, adds) = ([&x[..], &x, residual.as_ref().unwrap_or(&x)], residual.is_some());
    if let ([.., Some(mean), Some(var)], true) = (pass.per_channel, pass.training) {
        // Distances from the channel's first value keep their digits beside a large mean.
        let origins: Vec<_> = (0..data.channels).map(|channel| x[channel * data.inner].as_f64()).collect();
        let sums = data
            .sum(inputs, &origins, |origin, [x, ..]| [x.as_f64() - origin, (x.as_f64() - origin).powi(2)])?;
        let moments = sums.iter().map(|sums| sums.map(|sum| sum / data.count as f64)).zip(&origins);
        let (means, vars): (Vec<_>, Vec<_>) = moments
            .map(|([first, second], origin)| (origin + first, (second - first * first).relu()))
            .unzip();
        host::assign(&mut mean.shallow_clone(), &means)?;
        host::assign(&mut var.shallow_clone(), &vars)?;
        if let Some(running) = pass.running {
            update(running, [mean, var], pass.x)?;
        }
        if settings.is_inverted {
            let _ = var.shallow_clone().f_add_scalar_(settings.eps)?.f_rsqrt_()?;
        }
    }
    let lines = Line::<F>::all(pass.per_channel, settings)?;
    if let Some(saved) = pass.saved[2] {
        let inverses: Vec<_> = lines.iter().map(|line| line.inverse_deviation.as_f64()).collect();
        host::assign(&mut saved.shallow_clone(), &inverses)?;
    }
    for (saved, given) in pass.saved.iter().zip(&pass.per_channel[2..]) {
        saved.zip(*given).map(|(saved, given)| saved.shallow_clone().f_copy_(given)).transpose()?;
    }

    let (mut output, activation) = (settings.layout.view(pass.output)?, settings.activation);
    let sum = move |line: Line<F>, [x, _, residual]: [F; 3]| line.at(x) + residual.unless(!adds);
    if !activation.clamps() {
        return data
            .map(&mut output, inputs, &lines, move |line, values| activation.apply(sum(line, values)));
    }
    let (relu, ceiling) = clamp_of::<F>(activation);
    data.map(&mut output, inputs, &lines, move |line, values| {
        let y = sum(line, values);
        if y > ceiling { ceiling } else { y.unless(relu & (y <= F::zero())) }
    })
}

fn backward_in<F: Real>(settings: &Settings, pass: Reverse) -> Result<()> {
    let (activation, is_stored, adds) = (settings.activation, pass.output.is_some(), pass.residual.is_some());
    if adds || !activation.clamps() {
        return backward_through(settings, pass, move |line: Line<F>, [x, grad, residual]| {
            activation.backpropagate(grad, line.at(x) + residual.unless(!adds))
        });
    }
    let (relu, ceiling) = clamp_of::<F>(activation);
    backward_through(settings, pass, move |line: Line<F>, [x, grad, output]| {
        let y = line.at(x);
        grad.unless(
            relu & (is_stored & (output <= F::zero()) | !is_stored & ((y <= F::zero()) | (y >= ceiling))),
        )
    })
}

/// `masked` gives the gradient before the activation, from x, the incoming gradient, and the output or the residual.
fn backward_through<F: Real>(
    settings: &Settings,
    mut pass: Reverse,
    masked: impl Fn(Line<F>, [F; 3]) -> F + Copy + Sync,
) -> Result<()> {
    let (data, read) = (Data::of(settings), |tensor| Values::<F>::of(&settings.layout.view(tensor)?));
    let (x, grad, third) =
        (read(pass.x)?, read(pass.grad)?, pass.output.or(pass.residual).map(read).transpose()?);
    let inputs = [&x[..], &grad, third.as_ref().unwrap_or(&x)];
    let lines = Line::<F>::all(pass.per_channel, settings)?;

    let sums = data.sum(inputs, &lines, move |line, values| {
        let grad = masked(line, values).as_f64();
        [grad, grad * (values[0] - line.mean).as_f64()]
    })?;
    let channels = || {
        lines
            .iter()
            .zip(&sums)
            .map(|(line, &sums)| (line.scale.as_f64(), line.inverse_deviation.as_f64(), sums))
    };
    for (index, gradient) in pass.per_channel_gradients.iter_mut().enumerate() {
        let value = |(scale, inverse, [plain, centred]): (f64, f64, [f64; 2])| {
            [centred * inverse, plain, -scale * plain, -0.5 * scale * inverse * inverse * centred][index]
        };
        gradient
            .iter_mut()
            .try_for_each(|gradient| host::assign(gradient, &channels().map(value).collect::<Vec<_>>()))?;
    }
    if let Some(gradient) = &pass.masked_grad {
        data.map(&mut settings.layout.view(gradient)?, inputs, &lines, masked)?;
    }
    let Some(gradient) = &pass.x_gradient else { return Ok(()) };
    let corrections = channels().map(|(_, inverse, [plain, centred])| {
        [plain, centred * inverse * inverse].map(|sum| F::rounded(sum / data.count as f64))
    });
    let (constants, training): (Vec<_>, _) =
        (lines.iter().copied().zip(corrections).collect(), pass.training);
    data.map(
        &mut settings.layout.view(gradient)?,
        inputs,
        &constants,
        move |(line, [offset, slope]), values| {
            (masked(line, values) - (offset + slope * (values[0] - line.mean)).unless(!training)) * line.scale
        },
    )
}

pub fn update(running: Running, batch: [&Tensor; 2], _: &Tensor) -> Result<()> {
    let (momentum, factors) = (running.momentum, [1.0, running.unbiasing()]);
    for ((running, batch), factor) in [running.mean, running.var].into_iter().zip(batch).zip(factors) {
        let moved = running.f_to_kind(Kind::Double)? * (1.0 - momentum)
            + batch.f_to_kind(Kind::Double)? * (momentum * factor);
        running.shallow_clone().f_copy_(&moved)?;
    }
    Ok(())
}
