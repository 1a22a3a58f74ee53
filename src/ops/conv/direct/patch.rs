//! Tiles of outputs and the patches of pixels under them: the structs of `csrc/ops/conv/patch.cuh`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;

use tch::Tensor;

use crate::cuda::launch::{Divisor, PROCESSORS, ceil_div, round_up, small};
use crate::ops::conv::dense::Convolution;
use crate::ops::layout::Layout;
use crate::ops::window::Axis;

pub const WARPS: i64 = 8;
pub const MAX_PIXELS: i64 = 512;
/// Two stages fit every card, and two blocks a multiprocessor of Hopper.
const MAX_STAGE_BYTES: i64 = 44 << 10;
/// The kernels index the samples of a tile with 32 bits.
const MAX_ELEMENTS: i64 = 1 << 29;
pub const RESIDENT_BLOCKS: i64 = 2 * PROCESSORS;

/// Samples, rows and columns.
pub type Tile = [i64; 3];

#[derive(PartialEq, Eq, Hash)]
pub enum Purpose {
    Forward,
    InputGradient,
    WeightGradient,
}

/// The result of `search`, which takes longer than a small convolution, and so runs once for each geometry.
pub fn remembered(
    conv: &Convolution,
    purpose: Purpose,
    search: impl FnOnce() -> Option<(Job, Tile)>,
) -> Option<(Job, Tile)> {
    type Key = (Purpose, [i64; 5], [Axis; 2], Layout);
    const MOST: usize = 4096;
    thread_local!(static CHOICES: RefCell<HashMap<Key, Option<(Job, Tile)>>> = RefCell::default());
    CHOICES.with_borrow_mut(|choices| {
        if choices.len() > MOST {
            choices.clear();
        }
        let sizes = [conv.batch, conv.groups, conv.channels, conv.filters, conv.machine.element_bytes()];
        *choices.entry((purpose, sizes, conv.axes, conv.layout)).or_insert_with(search)
    })
}

/// The least power of two that reaches `count`, up to `most`.
pub fn share(count: i64, most: i64) -> i64 {
    ((count as u64).next_power_of_two() as i64).min(most)
}

pub fn powers_up_to(most: i64) -> impl Iterator<Item = i64> {
    [1, 2, 4, 8].into_iter().filter(move |&power| power <= most)
}

/// The ways to cut a bundle's chunks into even slabs, largest first. A block stages at most 8 chunks of a pixel.
pub fn chunk_counts(all: i64, block_bundles: i64) -> impl Iterator<Item = i64> {
    let largest = share(all, 8 / block_bundles);
    powers_up_to(largest).map(move |fraction| ceil_div(all, ceil_div(all, largest / fraction)))
}

#[repr(C)]
pub struct Image {
    data: *mut c_void,
    strides: [i32; 4],
    sizes: [i32; 4],
}

impl Image {
    pub fn new(tensor: &Tensor, sizes: [i64; 4], layout: Layout) -> Self {
        Self { data: tensor.data_ptr(), strides: small(layout.strides(sizes)), sizes: small(sizes) }
    }
}

#[repr(C)]
pub struct Tiling {
    sides: [Divisor; 2],
    counts: [Divisor; 2],
    samples: i32,
    tiles: i32,
}

#[repr(C)]
pub struct Patch {
    image: Image,
    sides: [Divisor; 2],
    stride_x: Divisor,
    chunks: Divisor,
    stride_y: i32,
    origin: [i32; 2],
    samples: i32,
    planes: i32,
    row_groups: i32,
    plane_bytes: i32,
    bundle_channels: i32,
    is_packed: i32,
}

#[repr(C)]
pub struct Division {
    groups: i32,
    group_sizes: [i32; 2],
    bundle_groups: i32,
    bundles: i32,
    filter_tiles: i32,
    slabs: i32,
    block_bundles: i32,
    block_filter_tiles: i32,
    taps: [i32; 2],
    tap_steps: [i32; 2],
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
    /// As many groups as fill the depth of one tensor-core product.
    pub fn bundle_groups(conv: &Convolution) -> i64 {
        (2 * conv.machine.pack() / conv.channels.max(conv.filters)).clamp(1, conv.groups)
    }

    pub fn bundles(&self, conv: &Convolution) -> i64 {
        ceil_div(conv.groups, self.bundle_groups)
    }

    pub fn slabs(&self, conv: &Convolution) -> i64 {
        ceil_div(self.bundle_groups * self.group_sizes[0], self.chunks * conv.machine.pack())
    }

    /// How many blocks share one slab of one tile.
    pub fn sharers(&self, conv: &Convolution) -> i64 {
        ceil_div(self.bundles(conv), self.block_bundles)
            * ceil_div(self.filter_tiles, self.block_filter_tiles)
    }

    pub fn division(&self, conv: &Convolution, reading: &Reading) -> Division {
        Division {
            groups: conv.groups as i32,
            group_sizes: small(self.group_sizes),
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
    pub fn forward(conv: &Convolution) -> Self {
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

    /// Rounded up to the depth of one product.
    fn pixels(&self, tile: Tile) -> i64 {
        let [rows, columns] = self.sides(tile);
        round_up(rows.saturating_mul(columns).min(1 << 24) * tile[0], 16)
    }

    /// The padding spreads the chunks of neighbouring pixels over the banks.
    fn plane_bytes(&self, conv: &Convolution, tile: Tile, planes: i64) -> i64 {
        let is_word = conv.machine.element_bytes() == 4 && conv.layout == Layout::Contiguous;
        16 * (self.pixels(tile) + if is_word { 4 } else { 8 / share(planes, 8) })
    }

    /// Each thread stages one column of one plane, in this many groups that share the rows.
    fn row_groups(&self, tile: Tile, planes: i64) -> i64 {
        32 * WARPS / (planes * self.sides(tile)[1])
    }

    /// Too many if the threads do not cover a row.
    pub fn stage_bytes(&self, conv: &Convolution, tile: Tile, planes: i64) -> i64 {
        if self.row_groups(tile, planes) == 0 {
            MAX_STAGE_BYTES + 1
        } else {
            planes * self.plane_bytes(conv, tile, planes)
        }
    }

    /// An estimate. Short runs waste what else their sectors hold, and each batch of plain loads is waited for.
    pub fn staging_cycles(&self, conv: &Convolution, tile: Tile, planes: i64) -> i64 {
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
        conv: &Convolution,
        most: i64,
        stage_bytes: impl Fn(Tile) -> i64,
    ) -> impl Iterator<Item = Tile> {
        let [height, width] = self.positions;
        // A patch reaches into the padding, and a tile of phases past the image.
        let padded =
            conv.axes.map(|axis| i64::from(axis.size) + 2 * i64::from(axis.padding) + i64::from(axis.stride));
        let elements = (padded[0] * padded[1]).saturating_mul(conv.groups * conv.channels.max(conv.filters));
        let most_samples = self.sizes[0].min(MAX_ELEMENTS / elements);
        let even = |size: i64, most: i64| ceil_div(size, ceil_div(size, most));
        let widths = [
            even(width, 128),
            even(width, 64),
            even(width, 32),
            even(width, 16),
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
            let rows = even(height, largest(height.min(most / columns), &|rows| [1, rows, columns])?);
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

    pub fn patch(&self, conv: &Convolution, source: &Tensor, tile: Tile, job: &Job) -> Patch {
        let (sides, planes) = (self.sides(tile), job.block_bundles * job.chunks);
        let bundle_channels = job.bundle_groups * job.group_sizes[0];
        let is_packed = conv.layout == Layout::ChannelsLast
            && source.data_ptr().addr().is_multiple_of(16)
            && [bundle_channels, self.sizes[1]].iter().all(|count| count % conv.machine.pack() == 0);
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
            is_packed: is_packed.into(),
        }
    }
}
