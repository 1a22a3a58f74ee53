//! Bilinear sampling is separable, so a box's bins are `rows · image · columnsᵀ`, with a matrix of shares for each axis.

use tch::{Kind, Tensor};
use tch_ops::Result;
use tch_ops::dispatch::Args;

use crate::{Pooling, accumulator};

/// `[bins, pixels]`, for the side of a box that runs between `ends`.
fn shares(ends: [f64; 2], bins: i64, pixels: i64, pooling: Pooling) -> Tensor {
    let [start, end] = ends.map(|end| end * pooling.scale - if pooling.aligned { 0.5 } else { 0.0 });
    let bin = if pooling.aligned { end - start } else { (end - start).max(1.0) } / bins as f64;
    let samples = if pooling.samples > 0 { pooling.samples } else { (bin.ceil() as i64).clamp(0, 4096) };
    let mut shares = vec![0.0; (bins * pixels) as usize];
    for (index, row) in shares.chunks_mut(pixels as usize).enumerate() {
        let positions =
            (0..samples).map(|s| start + index as f64 * bin + (s as f64 + 0.5) * bin / samples as f64);
        for at in positions.filter(|at| (-1.0..=pixels as f64).contains(at)) {
            let at = at.clamp(0.0, (pixels - 1) as f64);
            row[at as usize] += (1.0 - at.fract()) / samples as f64;
            row[at.ceil() as usize] += at.fract() / samples as f64;
        }
    }
    Tensor::from_slice(&shares).view([bins, pixels])
}

/// Calls `visit(box, image, rows, columns)` for each box whose image is there.
fn for_each_box(args: &Args, visit: impl Fn(i64, i64, Tensor, Tensor)) -> Result<()> {
    let (x, pooling) = (args.tensor("x")?, Pooling::of(args)?);
    let (images, _, height, width) = x.size4()?;
    let boxes = Vec::<f64>::try_from(args.tensor("boxes")?.f_to_kind(Kind::Double)?.f_flatten(0, 1)?)?;
    for (number, &[image, left, top, right, bottom]) in (0..).zip(boxes.as_chunks().0) {
        if (0.0..images as f64).contains(&image) {
            let rows = shares([top, bottom], pooling.size[0], height, pooling).to_kind(accumulator(x));
            let columns = shares([left, right], pooling.size[1], width, pooling).to_kind(accumulator(x));
            visit(number, image as i64, rows, columns);
        }
    }
    Ok(())
}

pub fn forward(args: &Args, bins: &Tensor) -> Result<()> {
    let x = args.tensor("x")?.f_to_kind(accumulator(bins))?;
    let _ = bins.shallow_clone().f_zero_()?;
    for_each_box(args, |number, image, rows, columns| {
        bins.get(number).copy_(&rows.matmul(&x.get(image)).matmul(&columns.tr()));
    })
}

pub fn backward(args: &Args, grad: &Tensor, dx: &Tensor) -> Result<()> {
    let (grad, sums) = (grad.f_to_kind(accumulator(dx))?, dx.f_to_kind(accumulator(dx))?);
    for_each_box(args, |number, image, rows, columns| {
        let mut sum = sums.get(image);
        sum += rows.tr().matmul(&grad.get(number)).matmul(&columns);
    })?;
    Ok(dx.shallow_clone().f_copy_(&sums)?)
}
