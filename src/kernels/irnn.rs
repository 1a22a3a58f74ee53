//! The four-direction IRNN.

use std::fmt;

use tch::{Kind, Tensor};

use super::choice::{Configs, Problem, choose};
use super::sizes::{Alignment, bytes_of, ceil_div, partial_sum_sharers, type_name};
use super::target::{Target, address, scratch};
use crate::Result;
pub use crate::sys::abi::irnn::Shape;
use crate::sys::abi::irnn::{
    BACKWARD_STAGES, BackwardParams, FORWARD_STAGES, ForwardParams, Scan, TILE_ROWS, WARPS,
};
use crate::tensor::check::accumulator;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct IrnnProblem {
    kind: Kind,
    sides: [i32; 2],
    /// The widest vector at whose alignment each direction of each sample starts, in all tensors.
    vector: i64,
    is_backward: bool,
}

impl fmt::Display for IrnnProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pass, [height, width]) = (if self.is_backward { "backward" } else { "forward" }, self.sides);
        write!(f, "irnn {pass}: {}, planes of {height}x{width}", type_name(self.kind))
    }
}

struct IrnnConfig {
    vector: i32,
    /// Backward has a launch for each; forward has one for both.
    horizontal: Scan,
    vertical: Scan,
}

impl fmt::Display for IrnnConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "irnn vector={}", self.vector)
    }
}

impl Problem for IrnnProblem {
    type Config = IrnnConfig;

    fn configs(&self, list: &mut Configs<IrnnConfig>) {
        let vector = 16 / bytes_of(self.kind);
        let is_aligned = self.vector == vector;
        let suits_rows = i64::from(self.sides[1]) % vector == 0 || self.sides[1] >= 32;
        if list.admits(
            "irnn vectors",
            [
                (self.kind != Kind::Double, "halves or f32"),
                (is_aligned, "aligned samples of whole 16 bytes"),
                (suits_rows, "rows of whole 16 bytes, or of 32 pixels or more"),
                (self.sides[1] < 1 << 25, "rows of fewer than 2^25 pixels"),
            ],
        ) {
            list.offer([self.config(vector)], "a row lies alike in the vectors of all tensors");
        }
        list.offer([self.config(1)], "it takes any width");
    }
}

impl IrnnProblem {
    fn new(shape: Shape, kind: Kind, alignment: Alignment, is_backward: bool) -> Self {
        let sample = [shape.channels, shape.height, shape.width].map(i64::from).into_iter().product();
        Self { kind, sides: [shape.height, shape.width], vector: alignment.vector(kind, sample), is_backward }
    }

    fn config(&self, vector: i64) -> IrnnConfig {
        let [height, width] = self.sides.map(i64::from);
        let reach = if width % vector == 0 { width } else { width + vector - 1 };
        let (down, across) =
            (ceil_div(height, TILE_ROWS), ceil_div(reach, if vector == 1 { 32 } else { 8 * vector }));
        let tiles = if self.is_backward { [across, down] } else { [across.max(down); 2] };
        let [horizontal, vertical] = tiles.map(|tiles| self.scan(tiles, vector));
        IrnnConfig { vector: vector as i32, horizontal, vertical }
    }

    /// For strips of this many tiles.
    fn scan(&self, tiles: i64, vector: i64) -> Scan {
        let most = if !self.is_backward {
            FORWARD_STAGES
        } else if self.kind == Kind::Double {
            1
        } else {
            BACKWARD_STAGES
        };
        let stages = tiles.min(most);
        let width = i64::from(self.sides[1]);
        let is_skewed = width % vector != 0;
        // With more warps than this on an SM, their strips push each other out of L2. Found by a sweep on an H200.
        let resident_warps = match (self.is_backward, tiles <= 16) {
            _ if vector == 1 => 6,
            // Short rows fill less of their tiles.
            _ if is_skewed => 4 + i32::from(vector == 8) + i32::from(width < 100),
            (false, true) => 7,
            (false, false) => 6,
            (true, true) => 5,
            (true, false) => 8,
        };
        // Single halves load without cp.async, and need more warps to hide that.
        let least_shared_bytes =
            if stages > 1 && vector * bytes_of(self.kind) >= 4 && self.kind != Kind::Double {
                ((228 << 10) / resident_warps - 1024) / 128 * 128
            } else {
                0
            };
        Scan { stages: stages as i32, warps: if stages > 1 { 1 } else { WARPS as i32 }, least_shared_bytes }
    }
}

fn contiguous([a, b, c]: [&Tensor; 3]) -> Result<[Tensor; 3]> {
    Ok([a.f_contiguous()?, b.f_contiguous()?, c.f_contiguous()?])
}

/// The inputs are x, the weight and the bias. The output is contiguous.
pub fn forward(shape: Shape, inputs: [&Tensor; 3], output: &Tensor) -> Result<()> {
    let (inputs, kind, target) = (contiguous(inputs)?, output.f_kind()?, Target::of(output)?);
    let [x, weight, bias, output] = [&inputs[0], &inputs[1], &inputs[2], output].map(Tensor::data_ptr);
    let config = choose(&IrnnProblem::new(shape, kind, Alignment::of([x, output]), false))?;
    // SAFETY: all are contiguous, and their shapes were checked.
    unsafe {
        ForwardParams { shape, x, weight, bias, output, vector: config.vector, scan: config.horizontal }
            .launch(&target)
    }
}

/// The inputs are the output's gradient, the output and the weight. The gradients are contiguous.
pub fn backward(shape: Shape, inputs: [&Tensor; 3], gradients: [Option<Tensor>; 3]) -> Result<()> {
    let (inputs, kind) = (contiguous(inputs)?, inputs[0].f_kind()?);
    let [grad, output, weight] = inputs.each_ref().map(Tensor::data_ptr);
    let [x_gradient, weight_gradient, bias_gradient] =
        gradients.each_ref().map(|gradient| address(gradient.as_ref()));
    let alignment = Alignment::of([grad, output, x_gradient]);
    let IrnnConfig { vector, horizontal, vertical } =
        *choose(&IrnnProblem::new(shape, kind, alignment, true))?;

    // Tiny planes share their partial sums, which would otherwise outgrow the input.
    let [height, width, channels] = [shape.height, shape.width, shape.channels].map(i64::from);
    let samples_per_group = ceil_div(32, height * width);
    let (groups, strips) =
        (ceil_div(shape.batch, samples_per_group), ceil_div(height, 32) + ceil_div(width, 32));
    let new_partials = || scratch(&inputs[0], &[channels, groups, 2 * strips, 2], accumulator(kind));
    let partials = gradients[1..].iter().any(Option::is_some).then(new_partials).transpose()?;
    let params = BackwardParams {
        shape,
        grad,
        output,
        weight,
        x_gradient,
        weight_gradient,
        bias_gradient,
        partials: address(partials.as_ref()),
        samples_per_group,
        vector,
        sharers: partial_sum_sharers(4 * channels, groups * strips / 2),
        horizontal,
        vertical,
    };
    // SAFETY: all are contiguous, their shapes were checked, and the partial sums have room for every strip.
    unsafe { params.launch(&Target::of(&inputs[0])?) }
}
