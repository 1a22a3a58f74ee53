//! Moves each channel of an image by its own distance, alone or inside a 1x1 convolution.

pub mod conv;

use std::fmt;

use tch::{Kind, Tensor};

use super::choice::{Configs, Problem, choose};
use super::conv::Shifts;
use super::copy::arranged;
use super::sizes::{Alignment, bytes_of, ceil_div, even_piece, small, type_name};
use super::target::Target;
use crate::Result;
use crate::sys::abi::shift::{Divisor, MoveParams, Sampled};
use crate::tensor::layout::Layout;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ShiftProblem {
    kind: Kind,
    layout: Layout,
    channels: i64,
    /// The target's height and width, and how far its pixels lie apart in the whole image.
    sides: [i64; 2],
    spacing: [i64; 2],
    /// Of the source and the target.
    alignments: [Alignment; 2],
}

impl fmt::Display for ShiftProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, layout, channels, sides: [height, width], spacing, .. } = self;
        write!(f, "shift: {}, {layout} [{channels}, {height}, {width}], stride {spacing:?}", type_name(*kind))
    }
}

struct ShiftConfig {
    /// Rows and columns, of the tiled kernel.
    tile: Option<[i64; 2]>,
    vector: i64,
}

impl fmt::Display for ShiftConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shift {}vector={}", if self.tile.is_some() { "tiles " } else { "" }, self.vector)
    }
}

impl Problem for ShiftProblem {
    type Config = ShiftConfig;

    fn configs(&self, list: &mut Configs<ShiftConfig>) {
        let Self { kind, channels, sides, spacing, alignments: [source, target], .. } = *self;
        let vector = source.min(target).vector(kind, channels);
        if self.layout == Layout::Contiguous {
            let vectors = target.vectors(kind, channels * sides[0] * sides[1]).filter(|&vector| vector > 1);
            list.offer(vectors.map(|vector| ShiftConfig { tile: None, vector }), "a sample is whole vectors");
        } else if list.admits(
            "shift tiles",
            [(
                vector * bytes_of(kind) >= 8 && kind != Kind::Double,
                "aligned channels of whole 8 bytes, and no f64",
            )],
        ) {
            let tile = Some([0, 1].map(|i| even_piece(sides[i], ceil_div(16, spacing[i]))));
            list.offer(
                [ShiftConfig { tile, vector }],
                "a pixel's channels come from different pixels, which a tile holds",
            );
        }
        list.offer([ShiftConfig { tile: None, vector: 1 }], "it takes any size");
    }
}

/// `target` is dense in `layout`, and not empty. The sides and the channels fit 31 bits. With a `stride`, which allows no
/// border, the target has only those pixels of the moved image; or in the adjoint `x` does.
pub fn shift(
    layout: Layout,
    [x, target]: [&Tensor; 2],
    shifts: Shifts,
    stride: [i64; 2],
    is_adjoint: bool,
) -> Result<()> {
    let (source, (batch, channels, height, width)) = (arranged(layout, x)?, target.size4()?);
    let spacings = if is_adjoint { [stride, [1; 2]] } else { [[1; 2], stride] };
    let alignments = [&source, target].map(|tensor| Alignment::of([tensor.data_ptr()]));
    let problem = ShiftProblem {
        kind: x.f_kind()?,
        layout,
        channels,
        sides: [height, width],
        spacing: spacings[1],
        alignments,
    };
    let ShiftConfig { tile, vector } = *choose(&problem)?;
    let sampled = |image: &Tensor, spacing: [i64; 2]| {
        let sizes = image.size();
        let [height, width, spacing_y, spacing_x] =
            [sizes[2], sizes[3], spacing[0], spacing[1]].map(Divisor::new);
        Sampled { data: image.data_ptr(), height, width, spacing_y, spacing_x }
    };
    let whole = if is_adjoint { target } else { x }.size();
    let ([border_y, border_x], [tile_rows, tile_columns]) =
        (small(shifts.border), small(tile.unwrap_or_default()));
    let params = MoveParams {
        source: sampled(&source, spacings[0]),
        target: sampled(target, spacings[1]),
        distances: shifts.distances.data_ptr().cast(),
        batch,
        channels: Divisor::new(channels),
        height: whole[2] as i32,
        width: whole[3] as i32,
        border_y,
        border_x,
        is_nhwc: (layout == Layout::ChannelsLast).into(),
        is_adjoint: is_adjoint.into(),
        tile_rows,
        tile_columns,
        vector: vector as i32,
    };
    // SAFETY: all three are dense, with the checked sizes.
    unsafe { params.launch(&Target::of(x)?) }
}
