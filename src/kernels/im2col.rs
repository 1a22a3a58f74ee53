//! im2col and col2im, between contiguous tensors.

use std::fmt;

use tch::{Kind, Tensor};

use super::choice::{Configs, Problem, choose};
use super::sizes::{Alignment, TUNED_SMS, bytes_of, ceil_div, describe_window, type_name};
use super::target::Target;
use crate::Result;
use crate::sys::abi::im2col::{Axis, Col2imParams, Im2colParams, StackParams};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Im2colProblem {
    kind: Kind,
    axes: [Axis; 2],
    /// Of the columns.
    alignment: Alignment,
}

impl fmt::Display for Im2colProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "im2col: {}, {}", type_name(self.kind), describe_window(self.axes))
    }
}

/// Without the tensors.
struct Im2colConfig(Im2colParams);

impl fmt::Display for Im2colConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "im2col vector={}", self.0.vector)
    }
}

impl Problem for Im2colProblem {
    type Config = Im2colConfig;

    fn configs(&self, list: &mut Configs<Im2colConfig>) {
        let [y, x] = self.axes;
        let phases = if y.dilation == 1 { y.stride.min(y.kernel) } else { y.kernel };
        let rows = y.outputs + (y.kernel - 1) / phases;
        // About one and a half waves of threads.
        let plane_bytes =
            [phases, rows, x.outputs].map(i64::from).iter().product::<i64>() * bytes_of(self.kind);
        let planes_ahead = ceil_div(TUNED_SMS * 3072 * 16, plane_bytes) as i32;
        let config = |vector| {
            Im2colConfig(Im2colParams {
                y,
                x,
                phases,
                rows,
                planes_ahead,
                vector: vector as i32,
                ..Default::default()
            })
        };
        list.offer(
            self.alignment.vectors(self.kind, x.outputs.into()).map(config),
            "the widest store that a row of outputs allows",
        );
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Col2imProblem([Axis; 2]);

impl fmt::Display for Col2imProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "col2im: {}", describe_window(self.0))
    }
}

/// The rows and columns of taps that a thread loads at once.
struct Col2imConfig(i32, i32);

impl fmt::Display for Col2imConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "col2im {}x{}", self.0, self.1)
    }
}

impl Problem for Col2imProblem {
    type Config = Col2imConfig;

    fn configs(&self, list: &mut Configs<Col2imConfig>) {
        let [kernel, stride, dilation] =
            [self.0[1].kernel, self.0[1].stride, self.0[1].dilation].map(i64::from);
        // The taps that meet one pixel lie a period apart.
        let is_narrow = (1..ceil_div(kernel, 3)).all(|period| period * dilation % stride != 0);
        list.offer(is_narrow.then_some(Col2imConfig(3, 3)), "at most three taps of a row meet a pixel");
        list.offer([Col2imConfig(1, 4)], "more than three taps of a row meet a pixel");
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StackProblem {
    kind: Kind,
    run: i64,
    alignment: Alignment,
}

impl fmt::Display for StackProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stack: {}, runs of {}", type_name(self.kind), self.run)
    }
}

/// The elements of a vector.
struct StackConfig(i64);

impl fmt::Display for StackConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stack vector={}", self.0)
    }
}

impl Problem for StackProblem {
    type Config = StackConfig;

    fn configs(&self, list: &mut Configs<StackConfig>) {
        list.offer(
            self.alignment.vectors(self.kind, self.run).map(StackConfig),
            "the widest vector that a run allows",
        );
    }
}

/// Fills the stack from the image, or if `is_adjoint` the image from the stack. `csrc/abi/im2col.h` has their axes.
pub fn stack(tensors @ [image, _]: [&Tensor; 2], axis: Axis, is_adjoint: bool) -> Result<()> {
    let ((samples, outer, _, inner, run), addresses) = (image.size5()?, tensors.map(Tensor::data_ptr));
    let problem = StackProblem { kind: image.f_kind()?, run, alignment: Alignment::of(addresses) };
    let params = StackParams {
        image: addresses[0],
        stack: addresses[1],
        samples,
        outer,
        inner,
        run,
        axis,
        vector: choose(&problem)?.0 as i32,
        is_adjoint: is_adjoint.into(),
    };
    // SAFETY: both tensors are contiguous, with the shapes that the axis describes.
    unsafe { params.launch(&Target::of(image)?) }
}

pub fn im2col(image: &Tensor, columns: &Tensor, planes: i64, axes: [Axis; 2]) -> Result<()> {
    let problem =
        Im2colProblem { kind: image.f_kind()?, axes, alignment: Alignment::of([columns.data_ptr()]) };
    let params =
        Im2colParams { image: image.data_ptr(), columns: columns.data_ptr(), planes, ..choose(&problem)?.0 };
    // SAFETY: both tensors are contiguous, with the shapes that the axes describe.
    unsafe { params.launch(&Target::of(image)?) }
}

pub fn col2im(columns: &Tensor, image: &Tensor, planes: i64, axes @ [y, x]: [Axis; 2]) -> Result<()> {
    let Col2imConfig(tap_rows, tap_columns) = *choose(&Col2imProblem(axes))?;
    let params = Col2imParams {
        image: image.data_ptr(),
        columns: columns.data_ptr(),
        planes,
        y,
        x,
        tap_rows,
        tap_columns,
    };
    // SAFETY: both tensors are contiguous, with the shapes that the axes describe.
    unsafe { params.launch(&Target::of(image)?) }
}
