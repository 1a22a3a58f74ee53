//! The MSD operators on the CPU. Work is split by shape alone, so the thread count does not change a bit.

use std::array;

use multiversion::multiversion;
use multiversion::target::target_cfg_f;
use tch::{Kind, Tensor};

use super::check::MsdCall;
use crate::Result;
use crate::kernels::msd::{Gradients, Layer};
use crate::sys::parallel_for_each;
use crate::tensor::host::{Real, Values, assign, fill};

/// A task takes whole rows of about this many pixels, so that nine shifted copies stay in L1.
const BAND_PIXELS: usize = 512;
const LANES: usize = 8;

/// One layer's geometry. Rows are counted through all slices of a volume.
#[derive(Clone, Copy)]
struct Geometry {
    depth: usize,
    height: usize,
    width: usize,
    z_taps: usize,
    dilation: usize,
    channels: usize,
    slots: usize,
}

impl Geometry {
    fn of(call: &MsdCall, layer: &Layer) -> Result<Self> {
        let volume = call.volume()?;
        let [depth, height, width, z_taps] =
            [volume.depth, volume.height, volume.width, volume.z_taps].map(|n| n as usize);
        let [dilation, channels, slots] = [layer.dilation, layer.channels, layer.width].map(|n| n as usize);
        Ok(Self { depth, height, width, z_taps, dilation, channels, slots })
    }

    fn size(&self) -> usize {
        self.depth * self.height * self.width
    }

    fn band_rows(&self) -> usize {
        (BAND_PIXELS / self.width).max(1)
    }

    fn weights_per_slot(&self) -> usize {
        self.channels * self.z_taps * 9
    }

    /// The index that tap 0, 1 or 2 reads, and whether it was mirrored.
    #[inline(always)]
    fn reach(&self, index: usize, tap: usize, size: usize) -> (usize, bool) {
        match (index + tap * self.dilation).checked_sub(self.dilation) {
            None => (self.dilation - 1 - index, true),
            Some(at) if at >= size => (2 * size - 1 - at, true),
            Some(at) => (at, false),
        }
    }

    /// The indices that read `index` with this tap: one straight, one through the mirror, both or none.
    #[inline(always)]
    fn readers(&self, index: usize, tap: usize, size: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        let (straight, folded) = (self.reach(index, 2 - tap, size), self.reach(index, tap, size));
        [(!straight.1).then_some(straight.0), folded.1.then_some(folded.0)].into_iter().flatten()
    }

    /// An image's only z tap is the middle one.
    fn z_tap(&self, kz: usize) -> usize {
        if self.z_taps == 1 { 1 } else { kz }
    }
}

/// Keeps one sum per column of taps and shifts those at the end, so that the inner loop has no boundary.
#[multiversion(targets("x86_64+avx2+fma"))]
fn convolve_band<F: Real>(g: Geometry, input: &[F], weights: &[F], first_row: usize, output: &mut [F]) {
    let fma = target_cfg_f!(target_feature = "fma");
    let [mut left, mut right] = [(); 2].map(|()| vec![F::zero(); g.width]);
    for (row, centre) in (first_row..).zip(output.chunks_mut(g.width)) {
        [&mut left[..], &mut *centre, &mut right[..]].into_iter().for_each(|sums| sums.fill(F::zero()));
        let slices: [_; 3] = array::from_fn(|kz| g.reach(row / g.height, g.z_tap(kz), g.depth).0);
        let lines: [_; 3] = array::from_fn(|ky| g.reach(row % g.height, ky, g.height).0);
        for (channel, taps) in input.chunks(g.size()).zip(weights.chunks(g.z_taps * 9)) {
            for (&w, z) in taps.as_chunks::<9>().0.iter().zip(slices) {
                let line = |ky: usize| &channel[(z * g.height + lines[ky]) * g.width..][..g.width];
                let pixels = line(0).iter().zip(line(1)).zip(line(2));
                for (((l, m), r), ((&a, &b), &c)) in
                    left.iter_mut().zip(&mut *centre).zip(&mut right).zip(pixels)
                {
                    *l = l.add_product(w[0], a, fma).add_product(w[3], b, fma).add_product(w[6], c, fma);
                    *m = m.add_product(w[1], a, fma).add_product(w[4], b, fma).add_product(w[7], c, fma);
                    *r = r.add_product(w[2], a, fma).add_product(w[5], b, fma).add_product(w[8], c, fma);
                }
            }
        }
        let (d, kept) = (g.dilation, g.width - g.dilation);
        add(&mut centre[..d], left[..d].iter().rev());
        add(&mut centre[d..], &left[..kept]);
        add(&mut centre[..kept], &right[d..]);
        add(&mut centre[kept..], right[kept..].iter().rev());
    }
}

#[inline(always)]
fn add<'a, F: Real>(sums: &mut [F], terms: impl IntoIterator<Item = &'a F>) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}

/// `samples` pairs each sample's input channels with its output channels.
fn forward_layer<'a, F: Real>(
    g: Geometry,
    weights: &[F],
    bias: Option<&[F]>,
    (relu, kind): (bool, Kind),
    samples: impl Iterator<Item = (&'a [F], &'a mut [F])>,
) -> Result<()> {
    let mut tasks = vec![];
    for (input, output) in samples {
        for (slot, plane) in output.chunks_mut(g.size()).enumerate() {
            let bands = plane.chunks_mut(g.band_rows() * g.width).enumerate();
            tasks.extend(bands.map(|(band, output)| (input, slot, band * g.band_rows(), output)));
        }
    }
    parallel_for_each(tasks.into_iter(), |(input, slot, first_row, output)| {
        convolve_band(
            g,
            input,
            &weights[slot * g.weights_per_slot()..][..g.weights_per_slot()],
            first_row,
            output,
        );
        let bias = bias.map_or(F::zero(), |bias| bias[slot]);
        output.iter_mut().for_each(|sum| *sum = if relu { (*sum + bias).relu() } else { *sum + bias });
        if kind != F::KIND {
            // Later layers and the backward pass must see the value that is stored.
            output.iter_mut().for_each(|value| *value = value.stored_as(kind));
        }
    })
}

pub fn conv<F: Real>(
    call: &MsdCall,
    x: &Tensor,
    bias: Option<&Tensor>,
    relu: bool,
    output: &mut Tensor,
) -> Result<()> {
    let g = Geometry::of(call, &call.layers[0])?;
    let (x, weights) = (Values::<F>::of(x)?, Values::of(call.layers[0].weight)?);
    let bias = bias.map(Values::of).transpose()?;
    fill(output, |output| {
        let samples = x.chunks(g.channels * g.size()).zip(output.chunks_mut(g.slots * g.size()));
        forward_layer(g, &weights, bias.as_deref(), (relu, call.kind), samples)
    })
}

pub fn block<F: Real>(call: &MsdCall, x: &Tensor, bias: &Tensor, output: &mut Tensor) -> Result<()> {
    let (x, bias, size) = (Values::<F>::of(x)?, Values::of(bias)?, call.volume()?.size() as usize);
    let sample_size = call.all_channels() as usize * size;
    fill(output, |output| {
        for (input, sample) in
            x.chunks(call.input_channels() as usize * size).zip(output.chunks_mut(sample_size))
        {
            sample[..input.len()].copy_from_slice(input);
        }
        call.layers.iter().try_for_each(|layer| {
            let g = Geometry::of(call, layer)?;
            let samples = output.chunks_mut(sample_size).map(|sample| {
                let (input, rest) = sample.split_at_mut(g.channels * size);
                (&*input, &mut rest[..g.slots * size])
            });
            forward_layer(
                g,
                &Values::of(layer.weight)?,
                Some(&bias[layer.first_slot as usize..]),
                (true, call.kind),
                samples,
            )
        })
    })
}

/// One band of one sample in a layer's backward pass.
struct Band<'a, F> {
    first_row: usize,
    pixels: usize,
    /// The sample's channels, if the weights need a gradient.
    input: Option<&'a [F]>,
    /// The sample's gradients before the ReLU, one plane per slot.
    errors: &'a [F],
    /// This band of each of the last channels' gradients.
    input_gradients: Vec<&'a mut [F]>,
    /// This band's share of the weights' gradient, then of the biases'.
    sums: &'a mut [F],
}

/// For each tap of one slice, the sum of the errors of all pixels that read each pixel through that tap.
#[inline(always)]
fn gather_errors<F: Real>(g: Geometry, errors: &[F], first_row: usize, kz: usize, taps: &mut [Vec<F>; 9]) {
    let (d, kept) = (g.dilation, g.width - g.dilation);
    for (ky, [first, middle, last]) in taps.as_chunks_mut::<3>().0.iter_mut().enumerate() {
        [&mut *first, &mut *middle, &mut *last].into_iter().for_each(|tap| tap.fill(F::zero()));
        let rows = first.chunks_mut(g.width).zip(middle.chunks_mut(g.width)).zip(last.chunks_mut(g.width));
        for (row, ((first, middle), last)) in (first_row..).zip(rows) {
            for z in g.readers(row / g.height, g.z_tap(kz), g.depth) {
                for y in g.readers(row % g.height, ky, g.height) {
                    let line = &errors[(z * g.height + y) * g.width..][..g.width];
                    add(&mut first[..d], line[..d].iter().rev());
                    add(&mut first[..kept], &line[d..]);
                    add(middle, line);
                    add(&mut last[d..], &line[..kept]);
                    add(&mut last[kept..], line[kept..].iter().rev());
                }
            }
        }
    }
}

#[inline(always)]
fn dot_each<F: Real>(taps: [&[F]; 9], input: &[F], fma: bool) -> [F; 9] {
    let (chunks, rest) = input.as_chunks::<LANES>();
    let tap_chunks = taps.map(|tap| &tap.as_chunks::<LANES>().0[..chunks.len()]);
    let mut sums = [[F::zero(); LANES]; 9];
    for (i, pixels) in chunks.iter().enumerate() {
        for (sums, tap) in sums.iter_mut().zip(tap_chunks) {
            *sums = array::from_fn(|lane| sums[lane].add_product(tap[i][lane], pixels[lane], fma));
        }
    }
    // Keeps the optimiser from vectorising across taps for the sake of the sums below.
    let sums = std::hint::black_box(sums);
    array::from_fn(|t| {
        let tail = rest.iter().zip(&taps[t][chunks.len() * LANES..]).map(|(&pixel, &error)| pixel * error);
        sums[t].into_iter().chain(tail).sum()
    })
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn backward_band<F: Real>(g: Geometry, weights: &[F], mut band: Band<F>) {
    let fma = target_cfg_f!(target_feature = "fma");
    let (start, pixels) = (band.first_row * g.width, band.pixels);
    let mut buffers: [_; 9] = array::from_fn(|_| vec![F::zero(); pixels]);
    let (weight_sums, bias_sums) = band.sums.split_at_mut(band.sums.len() - g.slots);
    let first_channel = g.channels - band.input_gradients.len();
    for (slot, errors) in band.errors.chunks(g.size()).enumerate() {
        bias_sums[slot] = errors[start..][..pixels].iter().copied().sum();
        for kz in 0..g.z_taps {
            gather_errors(g, errors, band.first_row, kz, &mut buffers);
            let taps: [&[F]; 9] = array::from_fn(|t| &buffers[t][..pixels]);
            let offset = |channel: usize| slot * g.weights_per_slot() + (channel * g.z_taps + kz) * 9;
            for (channel, gradient) in (first_channel..).zip(&mut band.input_gradients) {
                let w: [F; 9] = array::from_fn(|t| weights[offset(channel) + t]);
                let gradient = &mut gradient[..pixels];
                for i in 0..pixels {
                    gradient[i] = (0..9).fold(gradient[i], |sum, t| sum.add_product(w[t], taps[t][i], fma));
                }
            }
            for (channel, input) in band.input.unwrap_or_default().chunks(g.size()).enumerate() {
                weight_sums[offset(channel)..][..9].copy_from_slice(&dot_each(
                    taps,
                    &input[start..][..pixels],
                    fma,
                ));
            }
        }
    }
}

/// Each of `samples` is a sample's input channels, its errors, and the gradients of its last input channels,
/// which are added to. Fills `weight_gradient`, and returns the biases' gradient.
fn backward_layer<'a, F: Real>(
    g: Geometry,
    weights: &Tensor,
    weight_gradient: Option<&mut Tensor>,
    samples: impl Iterator<Item = (&'a [F], &'a [F], &'a mut [F])>,
) -> Result<Vec<f64>> {
    let weight_count = if weight_gradient.is_some() { g.slots * g.weights_per_slot() } else { 0 };
    let (band_size, sum_count) = (g.band_rows() * g.width, weight_count + g.slots);
    let weights = Values::<F>::of(weights)?;
    let weights = &*weights;
    let mut totals = vec![0.0; sum_count];
    let mut pending = samples.flat_map(|(input, errors, gradients)| {
        let mut channels: Vec<_> =
            gradients.chunks_mut(g.size()).map(|plane| plane.chunks_mut(band_size)).collect();
        (0..g.size()).step_by(band_size).map(move |start| {
            (start, input, errors, channels.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>())
        })
    });
    // A bounded number of bands at a time bounds the memory for their sums.
    let bands_at_once = ((1 << 22) / sum_count).clamp(16, 1024);
    let mut sums = vec![];
    loop {
        let bands: Vec<_> = pending.by_ref().take(bands_at_once).collect();
        if bands.is_empty() {
            break;
        }
        sums.resize(bands.len() * sum_count, F::zero());
        parallel_for_each(
            bands.into_iter().zip(sums.chunks_mut(sum_count)),
            |((start, input, errors, input_gradients), sums)| {
                let (first_row, pixels) = (start / g.width, band_size.min(g.size() - start));
                let input = (weight_count > 0).then_some(input);
                backward_band(g, weights, Band { first_row, pixels, input, errors, input_gradients, sums });
            },
        )?;
        for band in sums.chunks(sum_count) {
            totals.iter_mut().zip(band).for_each(|(total, sum)| *total += sum.as_f64());
        }
    }
    let bias = totals.split_off(weight_count);
    weight_gradient.map_or(Ok(()), |gradient| assign(gradient, &totals))?;
    Ok(bias)
}

fn mask<F: Real>(gradients: &mut [F], activations: &[F]) {
    for (gradient, &activation) in gradients.iter_mut().zip(activations) {
        *gradient = if activation <= F::zero() { F::zero() } else { *gradient };
    }
}

pub fn conv_backward<F: Real>(
    call: &MsdCall,
    grad: &Tensor,
    x: &Tensor,
    output: Option<&Tensor>,
    mut gradients: Gradients,
) -> Result<()> {
    let g = Geometry::of(call, &call.layers[0])?;
    let (x, mut errors) = (Values::<F>::of(x)?, Values::<F>::of(grad)?.to_vec());
    if let Some(output) = output {
        mask(&mut errors, &Values::of(output)?);
    }
    let mut run = |x_gradient: &mut [F]| {
        x_gradient.fill(F::zero());
        let mut x_gradients = x_gradient.chunks_mut(g.channels * g.size());
        let samples = x.chunks(g.channels * g.size()).zip(errors.chunks(g.slots * g.size()));
        let samples = samples.map(|(input, errors)| (input, errors, x_gradients.next().unwrap_or_default()));
        backward_layer(g, call.layers[0].weight, gradients.weights[0].as_mut(), samples)
    };
    let bias = match &mut gradients.x {
        Some(gradient) => fill(gradient, run)?,
        None => run(&mut [])?,
    };
    gradients.bias.map_or(Ok(()), |mut gradient| assign(&mut gradient, &bias))
}

pub fn block_backward<F: Real>(
    call: &MsdCall,
    grad: &Tensor,
    output: &Tensor,
    mut gradients: Gradients,
) -> Result<()> {
    let (size, lowest) = (call.volume()?.size() as usize, gradients.lowest_channel(call));
    let (activations, sample_size) = (Values::<F>::of(output)?, call.all_channels() as usize * size);
    let mut running = Tensor::f_empty(grad.size(), (F::KIND, grad.device()))?;
    running.f_copy_(grad)?;
    let mut bias = vec![0.0; call.slots() as usize];
    fill(&mut running, |running: &mut [F]| {
        let layers = call.layers.iter().zip(&mut gradients.weights).rev();
        for (layer, weight_gradient) in layers.take_while(|(layer, _)| layer.channels >= lowest) {
            let g = Geometry::of(call, layer)?;
            let samples = activations.chunks(sample_size).zip(running.chunks_mut(sample_size)).map(
                |(sample, running)| {
                    let ((input, own), (earlier, errors)) =
                        (sample.split_at(g.channels * size), running.split_at_mut(g.channels * size));
                    let errors = &mut errors[..g.slots * size];
                    mask(errors, own);
                    (input, &*errors, &mut earlier[lowest as usize * size..])
                },
            );
            let sums = backward_layer(g, layer.weight, weight_gradient.as_mut(), samples)?;
            bias[layer.first_slot as usize..][..g.slots].copy_from_slice(&sums);
        }
        Ok(())
    })?;
    if let Some(mut gradient) = gradients.x {
        gradient.f_copy_(&running.f_narrow(1, 0, call.input_channels())?)?;
    }
    gradients.bias.map_or(Ok(()), |mut gradient| assign(&mut gradient, &bias))
}
