//! IRNN on the CPU, plane by plane. Neighbouring lines advance together, so that their recurrences overlap.

use tch::Tensor;

use super::{Gradients, Shape};
use crate::Result;
use crate::sys::parallel_for_each;
use crate::tensor::host::{self, Real, Values};

/// How many lines advance together when they run down the columns, and along the rows.
const COLUMNS: usize = 256;
const ROWS: usize = 8;

/// The lines of one direction in a plane.
#[derive(Clone, Copy)]
struct Lines {
    height: usize,
    width: usize,
    vertical: bool,
    reverse: bool,
}

impl Lines {
    fn of(shape: Shape, direction: usize) -> Self {
        let (height, width) = (shape.height as usize, shape.width as usize);
        Self { height, width, vertical: direction.is_multiple_of(2), reverse: matches!(direction, 0 | 3) }
    }

    /// Runs `step(state, value, a, b)` along each line, where `a` and `b` are the inputs at the value's pixel.
    /// A line's state starts as zeros, and `end` is given it at last.
    #[inline(always)]
    fn scan<F: Real, const K: usize>(
        self,
        values: &mut [F],
        [a, b]: [&[F]; 2],
        step: impl Fn(&mut [F; K], &mut F, F, F),
        mut end: impl FnMut([F; K]),
    ) {
        let ordered = |length: usize| (0..length).map(move |t| if self.reverse { length - 1 - t } else { t });
        let (lines, together) = if self.vertical { (self.width, COLUMNS) } else { (self.height, ROWS) };
        for first in (0..lines).step_by(together) {
            let (mut states, count) = ([[F::zero(); COLUMNS]; K], together.min(lines - first));
            let mut advance = |values: &mut [F], a: &[F], b: &[F]| {
                for (line, ((value, &a), &b)) in (0..COLUMNS).zip(values.iter_mut().zip(a).zip(b)) {
                    let mut state = std::array::from_fn(|k| states[k][line]);
                    step(&mut state, value, a, b);
                    (0..K).for_each(|k| states[k][line] = state[k]);
                }
            };
            if self.vertical {
                for at in ordered(self.height).map(|row| row * self.width + first) {
                    advance(&mut values[at..at + count], &a[at..], &b[at..]);
                }
            } else {
                // Rows past the last repeat it, and write what it writes.
                let starts: [_; ROWS] = std::array::from_fn(|row| (first + row.min(count - 1)) * self.width);
                let [a, b] = [a, b].map(|input| starts.map(|start| &input[start..][..self.width]));
                for column in ordered(self.width) {
                    let mut own = starts.map(|start| values[start + column]);
                    advance(&mut own, &a.map(|row| row[column]), &b.map(|row| row[column]));
                    (0..ROWS).for_each(|row| values[starts[row] + column] = own[row]);
                }
            }
            (0..count).for_each(|line| end(std::array::from_fn(|k| states[k][line])));
        }
    }
}

fn sizes(shape: Shape) -> (usize, usize) {
    (shape.channels as usize, shape.height as usize * shape.width as usize)
}

pub fn forward<F: Real>(shape: Shape, [x, weight, bias]: [&Tensor; 3], output: &mut Tensor) -> Result<()> {
    let (x, weight, bias) = (Values::<F>::of(x)?, Values::<F>::of(weight)?, Values::<F>::of(bias)?);
    let (channels, size) = sizes(shape);
    host::fill(output, |output: &mut [F]| {
        host::for_each_row(output, size, |plane, output| {
            let (sample, parameter) = (plane / (4 * channels), plane % (4 * channels));
            let x = &x[(sample * channels + parameter % channels) * size..][..size];
            let (weight, bias) = (weight[parameter], bias[parameter]);
            let step = |[carried]: &mut [F; 1], value: &mut F, x: F, _| {
                *value = (*carried + x).relu();
                *carried = weight * *value + bias;
            };
            Lines::of(shape, parameter / channels).scan(output, [x, x], step, drop);
        })
    })
}

pub fn backward<F: Real>(
    shape: Shape,
    [grad, output, weight]: [&Tensor; 3],
    gradients: Gradients,
) -> Result<()> {
    let [x_gradient, weight_gradient, bias_gradient] = gradients;
    let (channels, size) = sizes(shape);
    let unwanted = || Tensor::f_empty([(grad.numel() / 4) as i64], (F::KIND, grad.device()));
    let mut x_gradient = x_gradient.map_or_else(unwanted, Ok)?;
    let (grad, output, weight) = (Values::<F>::of(grad)?, Values::<F>::of(output)?, Values::<F>::of(weight)?);

    // A task has one channel in every sample, and so all of that channel's sums.
    let mut sums = vec![[[0.0; 2]; 4]; channels];
    host::fill(&mut x_gradient, |x_gradient: &mut [F]| {
        let mut planes: Vec<Vec<&mut [F]>> = (0..channels).map(|_| vec![]).collect();
        x_gradient
            .chunks_mut(size)
            .enumerate()
            .for_each(|(index, plane)| planes[index % channels].push(plane));
        parallel_for_each(planes.into_iter().zip(&mut sums).enumerate(), |(channel, (planes, sums))| {
            for (sample, plane) in planes.into_iter().enumerate() {
                plane.fill(F::zero());
                for (direction, sums) in sums.iter_mut().enumerate() {
                    let start = ((sample * 4 + direction) * channels + channel) * size;
                    let (weight, lines) =
                        (weight[direction * channels + channel], Lines::of(shape, direction));
                    let step =
                        |[later, by_weight, by_bias]: &mut [F; 3], value: &mut F, grad: F, state: F| {
                            // A step that is masked, or past the end, adds nothing, even beside an infinity.
                            let is_masked = *later == F::zero();
                            *by_weight += (*later * state).unless(is_masked);
                            *by_bias += *later;
                            *later = (grad + (weight * *later).unless(is_masked)).unless(state <= F::zero());
                            *value += *later;
                        };
                    let end = |line: [F; 3]| *sums = [sums[0] + line[1].as_f64(), sums[1] + line[2].as_f64()];
                    let inputs = [&grad[start..start + size], &output[start..start + size]];
                    Lines { reverse: !lines.reverse, ..lines }.scan(plane, inputs, step, end);
                }
            }
        })
    })?;
    for (index, gradient) in [weight_gradient, bias_gradient].iter_mut().enumerate() {
        let values: Vec<_> =
            (0..4).flat_map(|direction| sums.iter().map(move |sums| sums[direction][index])).collect();
        gradient.iter_mut().try_for_each(|gradient| host::assign(gradient, &values))?;
    }
    Ok(())
}
