//! Tiles of outputs, and the patches of pixels under them. `csrc/abi/conv.h` has the words.

use std::fmt;

use tch::Tensor;

use crate::kernels::conv::ConvProblem;
use crate::kernels::sizes::{TUNED_SMS, ceil_div, even_piece, next_power_of_two, round_up, small};
use crate::sys::abi::conv::{Division, Divisor, Image, MAX_STAGE_BYTES, Patch, Tiling, WARPS};
use crate::tensor::layout::Layout;

/// The kernels index the samples of a tile with 32 bits.
const MAX_ELEMENTS: i64 = 1 << 29;
pub const RESIDENT_BLOCKS: i64 = 2 * TUNED_SMS;

/// Samples, rows and columns.
pub type Tile = [i64; 3];

#[derive(Clone, Copy)]
pub struct DirectConfig {
    pub job: Job,
    pub tile: Tile,
}

impl DirectConfig {
    /// The best few of the search, by an estimate. The hundreds of others are only slower forms of these.
    pub fn best(mut all: Vec<Self>, cycles: impl FnMut(&Self) -> i64) -> Vec<Self> {
        all.sort_by_cached_key(cycles);
        all.truncate(4);
        all
    }
}

impl fmt::Display for DirectConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([samples, rows, columns], Job { chunks, block_bundles, block_filter_tiles, .. }) =
            (self.tile, self.job);
        write!(
            f,
            "{samples}x{rows}x{columns} chunks={chunks} bundles={block_bundles} filter-tiles={block_filter_tiles}"
        )
    }
}

/// The least power of two that reaches `count`, up to `most`.
pub fn share(count: i64, most: i64) -> i64 {
    next_power_of_two(count).min(most)
}

pub fn powers_up_to(most: i64) -> impl Iterator<Item = i64> {
    [1, 2, 4, 8].into_iter().filter(move |&power| power <= most)
}

/// The ways to cut a bundle's chunks into even slabs, largest first. A block stages at most 8 chunks of a pixel.
pub fn chunk_counts(all: i64, block_bundles: i64) -> impl Iterator<Item = i64> {
    let largest = share(all, 8 / block_bundles);
    powers_up_to(largest).map(move |fraction| ceil_div(all, ceil_div(all, largest / fraction)))
}

impl Image {
    pub fn new(tensor: &Tensor, sizes: [i64; 4], layout: Layout) -> Self {
        let ([sample, channel, row, column], [samples, channels, height, width]) =
            (small(layout.strides(sizes)), small(sizes));
        Self { data: tensor.data_ptr(), sample, channel, row, column, samples, channels, height, width }
    }
}

/// How a convolution reads its source. Pairs are (y, x).
#[derive(Clone, Copy)]
pub struct Reading {
    pub sizes: [i64; 4],
    pub positions: [i64; 2],
    pub strides: [i64; 2],
    pub origin: [i64; 2],
    pub taps: [i64; 2],
    pub tap_steps: [i64; 2],
}

/// What a block has of the channels and filters.
#[derive(Clone, Copy)]
pub struct Job {
    /// The source's channels and the results' in one group.
    pub group_sizes: [i64; 2],
    pub bundle_groups: i64,
    pub filter_tiles: i64,
    pub block_bundles: i64,
    pub block_filter_tiles: i64,
    /// Of each bundle, staged at once.
    pub chunks: i64,
}

impl Job {
    /// As many groups as fill the K of one mma.
    pub fn bundle_groups(conv: &ConvProblem) -> i64 {
        (2 * conv.machine.vector() / conv.channels.max(conv.filters)).clamp(1, conv.groups)
    }

    pub fn bundles(&self, conv: &ConvProblem) -> i64 {
        ceil_div(conv.groups, self.bundle_groups)
    }

    pub fn slabs(&self, conv: &ConvProblem) -> i64 {
        ceil_div(self.bundle_groups * self.group_sizes[0], self.chunks * conv.machine.vector())
    }

    /// How many blocks share one slab of one tile.
    pub fn sharers(&self, conv: &ConvProblem) -> i64 {
        ceil_div(self.bundles(conv), self.block_bundles)
            * ceil_div(self.filter_tiles, self.block_filter_tiles)
    }

    pub fn division(&self, conv: &ConvProblem, reading: &Reading) -> Division {
        Division {
            groups: conv.groups as i32,
            group_channels: self.group_sizes[0] as i32,
            group_filters: self.group_sizes[1] as i32,
            bundle_groups: self.bundle_groups as i32,
            bundles: self.bundles(conv) as i32,
            filter_tiles: self.filter_tiles as i32,
            slabs: self.slabs(conv) as i32,
            block_bundles: self.block_bundles as i32,
            block_filter_tiles: self.block_filter_tiles as i32,
            taps: small(reading.taps),
            tap_steps: small(reading.tap_steps),
        }
    }
}

impl Reading {
    pub fn forward(conv: &ConvProblem) -> Self {
        Self {
            sizes: conv.input_sizes(),
            positions: conv.axes.map(|axis| axis.outputs.into()),
            strides: conv.axes.map(|axis| axis.stride.into()),
            origin: conv.axes.map(|axis| (-axis.padding).into()),
            taps: conv.axes.map(|axis| axis.kernel.into()),
            tap_steps: conv.axes.map(|axis| axis.dilation.into()),
        }
    }

    /// Each pixel once.
    pub fn plain(sizes: [i64; 4]) -> Self {
        Self {
            sizes,
            positions: [sizes[2], sizes[3]],
            strides: [1; 2],
            origin: [0; 2],
            taps: [1; 2],
            tap_steps: [1; 2],
        }
    }

    pub fn tap_count(&self) -> i64 {
        self.taps[0] * self.taps[1]
    }

    fn sides(&self, tile: Tile) -> [i64; 2] {
        let side =
            |i: usize| (tile[1 + i] - 1) * self.strides[i] + (self.taps[i] - 1) * self.tap_steps[i] + 1;
        [side(0), round_up(side(1), self.strides[1])]
    }

    /// Rounded up to the K of one mma.
    fn pixels(&self, tile: Tile) -> i64 {
        let [rows, columns] = self.sides(tile);
        round_up(rows.saturating_mul(columns).min(1 << 24) * tile[0], 16)
    }

    /// The padding spreads the chunks of neighbouring pixels over the banks.
    fn plane_bytes(&self, conv: &ConvProblem, tile: Tile, planes: i64) -> i64 {
        let is_word = conv.machine.element_bytes() == 4 && conv.layout == Layout::Contiguous;
        16 * (self.pixels(tile) + if is_word { 4 } else { 8 / share(planes, 8) })
    }

    /// Each thread stages one column of one plane, in this many groups that share the rows.
    fn row_groups(&self, tile: Tile, planes: i64) -> i64 {
        32 * WARPS / (planes * self.sides(tile)[1])
    }

    /// Too many if the threads do not cover a row.
    pub fn stage_bytes(&self, conv: &ConvProblem, tile: Tile, planes: i64) -> i64 {
        if self.row_groups(tile, planes) == 0 {
            MAX_STAGE_BYTES + 1
        } else {
            planes * self.plane_bytes(conv, tile, planes)
        }
    }

    /// An estimate. Short runs waste what else their sectors hold, and each batch of plain loads is waited for.
    pub fn staging_cycles(&self, conv: &ConvProblem, tile: Tile, planes: i64) -> i64 {
        let [rows, columns] = self.sides(tile);
        let (rows, is_planar) = (tile[0] * rows, conv.layout == Layout::Contiguous);
        let own_rows = ceil_div(rows, self.row_groups(tile, planes));
        let sectors = rows * if is_planar { planes * (columns + 8) } else { columns * planes.max(2) };
        let waits = match conv.machine.element_bytes() {
            4 => ceil_div(own_rows, 7),
            _ if is_planar || self.sizes[1] % 8 != 0 => ceil_div(own_rows, 3),
            _ => 0,
        };
        sectors / 3 + 30 * own_rows + 500 * waits
    }

    fn counts(&self, tile: Tile) -> Tile {
        [
            ceil_div(self.sizes[0], tile[0]),
            ceil_div(self.positions[0], tile[1]),
            ceil_div(self.positions[1], tile[2]),
        ]
    }

    pub fn tiles(&self, tile: Tile) -> i64 {
        self.counts(tile).iter().product()
    }

    /// For several widths, the largest tile of up to `most` pixels that can be staged.
    pub fn candidates(
        &self,
        conv: &ConvProblem,
        most: i64,
        stage_bytes: impl Fn(Tile) -> i64,
    ) -> impl Iterator<Item = Tile> {
        let [height, width] = self.positions;
        // A patch reaches into the padding, and a tile of phases past the image.
        let padded =
            conv.axes.map(|axis| i64::from(axis.size) + 2 * i64::from(axis.padding) + i64::from(axis.stride));
        let elements = (padded[0] * padded[1]).saturating_mul(conv.groups * conv.channels.max(conv.filters));
        let most_samples = self.sizes[0].min(MAX_ELEMENTS / elements);

        let widths = [
            even_piece(width, 128),
            even_piece(width, 64),
            even_piece(width, 32),
            even_piece(width, 16),
            width.min(32),
            width.min(16),
            width.min(8),
        ];
        let is_new = move |&(i, columns): &(usize, i64)| columns <= most && !widths[..i].contains(&columns);
        widths.into_iter().enumerate().filter(is_new).filter_map(move |(_, columns)| {
            let largest = |most: i64, tile: &dyn Fn(i64) -> Tile| {
                let (mut fits, mut fails) = (0, most.min(255) + 1);
                while fails - fits > 1 {
                    let middle = (fits + fails) / 2;
                    *if stage_bytes(tile(middle)) <= MAX_STAGE_BYTES { &mut fits } else { &mut fails } =
                        middle;
                }
                (fits > 0).then_some(fits)
            };
            let rows = even_piece(height, largest(height.min(most / columns), &|rows| [1, rows, columns])?);
            let samples =
                largest(most_samples.min(most / (rows * columns)), &|samples| [samples, rows, columns])?;
            Some([samples, rows, columns]).filter(|&tile| self.sizes[0].max(self.tiles(tile)) < 1 << 30)
        })
    }

    pub fn tiling(&self, tile: Tile) -> Tiling {
        let counts = self.counts(tile);
        Tiling {
            sides: [tile[1], tile[2]].map(Divisor::new),
            counts: [counts[1], counts[2]].map(Divisor::new),
            samples: tile[0] as i32,
            tiles: self.tiles(tile) as i32,
        }
    }

    pub fn patch(
        &self,
        conv: &ConvProblem,
        source: &Tensor,
        is_aligned: bool,
        tile: Tile,
        job: &Job,
    ) -> Patch {
        let (sides, planes) = (self.sides(tile), job.block_bundles * job.chunks);
        let bundle_channels = job.bundle_groups * job.group_sizes[0];
        let is_vectorized = conv.layout == Layout::ChannelsLast
            && is_aligned
            && [bundle_channels, self.sizes[1]].iter().all(|count| count % conv.machine.vector() == 0);
        Patch {
            image: Image::new(source, self.sizes, conv.layout),
            sides: sides.map(Divisor::new),
            stride_x: Divisor::new(self.strides[1]),
            chunks: Divisor::new(job.chunks),
            stride_y: self.strides[0] as i32,
            origin: small(self.origin),
            planes: planes as i32,
            row_groups: self.row_groups(tile, planes) as i32,
            samples: tile[0] as i32,
            plane_bytes: self.plane_bytes(conv, tile, planes) as i32,
            bundle_channels: bundle_channels as i32,
            is_vectorized: is_vectorized.into(),
        }
    }
}
