//! Moves each channel of an image by its own distance, alone or inside a 1x1 convolution.

pub mod conv;

use std::fmt;

use tch::{Kind, Tensor};

use super::choice::{Configs, Problem, choose};
use super::conv::Shifts;
use super::copy::arranged;
use super::sizes::{Alignment, bytes_of, even_piece, small, type_name};
use super::target::Target;
use crate::Result;
use crate::sys::abi::shift::{Divisor, MoveParams};
use crate::tensor::layout::Layout;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ShiftProblem {
    kind: Kind,
    layout: Layout,
    /// Channels, height and width.
    sizes: [i64; 3],
    /// Of the source and the target.
    alignments: [Alignment; 2],
}

impl fmt::Display for ShiftProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shift: {}, {} {:?}", type_name(self.kind), self.layout, self.sizes)
    }
}

/// With the sizes and the tiling alone.
struct ShiftConfig(MoveParams);

impl fmt::Display for ShiftConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.tile_rows > 0 {
            f.write_str("shift tiles")
        } else {
            write!(f, "shift vector={}", self.0.vector)
        }
    }
}

impl Problem for ShiftProblem {
    type Config = ShiftConfig;

    fn configs(&self, list: &mut Configs<ShiftConfig>) {
        let ([channels, height, width], [source, target]) = (self.sizes, self.alignments);
        let run = if height * width <= i32::MAX.into() { height * width } else { width };
        let config = |[tile_rows, tile_columns]: [i64; 2], vector| {
            let [by_channels, by_vectors, by_runs, by_columns] =
                [channels, run / vector, height * width / run, width].map(Divisor::new);
            let [channels, height, width, tile_rows, tile_columns, vector] =
                small([channels, height, width, tile_rows, tile_columns, vector]);
            let is_nhwc = (self.layout == Layout::ChannelsLast).into();
            ShiftConfig(MoveParams {
                channels,
                height,
                width,
                is_nhwc,
                tile_rows,
                tile_columns,
                vector,
                by_channels,
                by_vectors,
                by_runs,
                by_columns,
                ..Default::default()
            })
        };
        let has_vectors = source.min(target).vector(self.kind, channels) * bytes_of(self.kind) == 16;
        if self.layout == Layout::Contiguous {
            let vectors = target.vectors(self.kind, run).filter(|&vector| vector > 1);
            list.offer(vectors.map(|vector| config([0; 2], vector)), "the planes are whole vectors");
        } else if list.admits(
            "shift tiles",
            [(has_vectors && self.kind != Kind::Double, "aligned channels of whole 16 bytes, and no f64")],
        ) {
            list.offer(
                [config([height, width].map(|side| even_piece(side, 16)), 1)],
                "a pixel's channels come from different pixels, which a tile holds",
            );
        }
        list.offer([config([0; 2], 1)], "it takes any size");
    }
}

/// `target` is dense in `layout`, and not empty. The sides and the channels fit 31 bits.
pub fn shift(layout: Layout, x: &Tensor, shifts: Shifts, is_adjoint: bool, target: &Tensor) -> Result<()> {
    let (source, (batch, channels, height, width)) = (arranged(layout, x)?, x.size4()?);
    let alignments = [&source, target].map(|tensor| Alignment::of([tensor.data_ptr()]));
    let config =
        choose(&ShiftProblem { kind: x.f_kind()?, layout, sizes: [channels, height, width], alignments })?;
    let [border_y, border_x] = small(shifts.border);
    let params = MoveParams {
        source: source.data_ptr(),
        target: target.data_ptr(),
        distances: shifts.distances.data_ptr().cast(),
        batch,
        border_y,
        border_x,
        is_adjoint: is_adjoint.into(),
        ..config.0
    };
    // SAFETY: all three are dense, with the checked sizes.
    unsafe { params.launch(&Target::of(x)?) }
}
