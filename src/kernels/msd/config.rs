//! The choice for each kind of MSD launch, and of the slots that are fed in groups.

use std::fmt;

use tch::Kind;

use crate::kernels::choice::{Configs, Problem};
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div, round_up, small, type_name};
use crate::sys::abi::msd::{
    Chains, DGRAD_CHANNELS, GROUP_SLOTS, LAYER_THREADS, Loads, MAX_GROUP_HALO, MAX_MMA_HALO, Volume,
    WGRAD_ROWS, WGRAD_WARPS, WGRAD_WIDTH,
};

/// What every problem here has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Images {
    pub kind: Kind,
    pub volume: Volume,
}

impl Images {
    /// Of 32 x 32 pixels.
    pub fn tiles(&self) -> i64 {
        let Volume { batch, depth, height, width, .. } = self.volume;
        batch * i64::from(depth) * ceil_div(height.into(), 32) * ceil_div(width.into(), 32)
    }

    fn needs_of_tiles(&self) -> [(bool, &'static str); 2] {
        let pixels = i64::from(self.volume.height) * i64::from(self.volume.pitch);
        [
            (self.kind != Kind::Double, "halves or f32"),
            (pixels <= i32::MAX.into(), "slices of fewer than 2^31 pixels"),
        ]
    }
}

impl fmt::Display for Images {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Volume { batch, depth, height, width, .. } = self.volume;
        write!(f, "{}, batch {batch} of {depth}x{height}x{width}", type_name(self.kind))
    }
}

impl fmt::Display for Loads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["scalar", "vector", "mma"][*self as usize])
    }
}

/// Best first, for rows that allow vectors of this width.
fn loads(row_vector: i64) -> impl Iterator<Item = Loads> {
    (row_vector >= 4).then_some(Loads::Vector).into_iter().chain([Loads::Scalar])
}

macro_rules! texts {
    ($($type:ty: |$value:pat_param| ($($text:tt)+);)*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let $value = self;
                write!(f, $($text)+)
            }
        }
    )*};
}

texts! {
    RowsProblem: |p| ("msd rows: {}, {} channels", p.images, p.channels);
    RowsConfig: |c| ("msd rows {}", if c.pitch.is_some() { "padded" } else { "in-place" });
    BlockProblem: |p| ("msd block: {}, {} slots", p.images, p.slots.len());
    BlockConfig: |c| ("msd block {}", if c.groups.is_empty() { "layer-by-layer" } else { "grouped" });
    GroupProblem: |p| ("msd group: {}, halo {}", p.images, p.halo);
    GroupConfig: |c| ("msd group {}", c.0);
    LayerProblem: |p| ("msd layer: {}, slots {}, dilation {}", p.images, p.slots, p.dilation);
    LayerConfig: |c| ("msd layer {}", if c.chains.rows == 0 { "plain".into() } else { format!("chains={} {}", c.chains.rows, c.loads) });
    DgradProblem: |p| ("msd dgrad: {}, channels {}", p.images, p.channels);
    DgradConfig: |c| ("msd dgrad {}", if c.channels == 0 { "plain".into() } else { format!("channels={} {}", c.channels, c.loads) });
    WgradProblem: |p| ("msd wgrad: {}, slices {}, groups of channels {}", p.images, p.slices, p.groups);
    WgradConfig: |c| ("msd wgrad {}", if c.uses_mma { "mma" } else if c.warps_per_slice == 1 { "ffma" } else { "shared-rows" });
}

/// Whether a block works on a copy of its channels whose rows are whole vectors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RowsProblem {
    pub images: Images,
    pub channels: i64,
}

pub struct RowsConfig {
    /// That of the copy, if there is one.
    pub pitch: Option<i32>,
}

impl Problem for RowsProblem {
    type Config = RowsConfig;

    fn configs(&self, list: &mut Configs<RowsConfig>) {
        /// A larger block keeps to the memory of its result.
        const MOST_COPIED_BYTES: i64 = 1 << 30;
        let Images { kind, volume } = self.images;
        let pitch = round_up(volume.width.into(), 16 / bytes_of(kind)) as i32;
        let needs = [
            (kind != Kind::Double, "halves or f32"),
            (
                pitch != volume.width && volume.width >= 32,
                "rows of 32 pixels or more, which are no whole 16 bytes",
            ),
            (self.channels >= 10, "ten channels or more"),
            (
                volume.batch * self.channels * volume.size() <= MOST_COPIED_BYTES / bytes_of(kind),
                "up to 1 GiB of channels",
            ),
        ];
        if list.admits("msd rows padded", needs) {
            list.offer(
                [RowsConfig { pitch: Some(pitch) }],
                "each channel is read so often that vectors repay a copy",
            );
        }
        list.offer([RowsConfig { pitch: None }], "it takes any block");
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BlockProblem {
    pub images: Images,
    /// Each slot's dilation, and how many channels it reads.
    pub slots: Vec<(i32, i32)>,
}

pub struct BlockConfig {
    /// The slots at which a group starts, in order.
    pub groups: Vec<i64>,
}

impl Problem for BlockProblem {
    type Config = BlockConfig;

    fn configs(&self, list: &mut Configs<BlockConfig>) {
        /// With fewer channels before it, a group's stored sums cost more than the reads they save.
        const MIN_GROUP_CHANNELS: i32 = 10;
        // Groups are counted from the end, where they pay most.
        let starts = (self.slots.len() as i64 % GROUP_SLOTS..).step_by(GROUP_SLOTS as usize);
        let suits = |slots: &[(i32, i32)]| {
            slots[0].1 >= MIN_GROUP_CHANNELS && slots.iter().all(|slot| i64::from(slot.0) <= MAX_GROUP_HALO)
        };
        let all = self.slots.rchunks_exact(GROUP_SLOTS as usize).rev().zip(starts);
        let groups: Vec<_> = all.filter(|(slots, _)| suits(slots)).map(|(_, start)| start).collect();
        let [kind, size] = self.images.needs_of_tiles();
        let needs = [
            kind,
            size,
            (self.images.volume.z_taps == 1, "2D images"),
            (!groups.is_empty(), "five slots after ten channels, with dilations up to 64"),
        ];
        if list.admits("msd block grouped", needs) {
            list.offer([BlockConfig { groups }], "five slots share each read of the channels before them");
        }
        list.offer([BlockConfig { groups: vec![] }], "it takes any block");
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupProblem {
    pub images: Images,
    pub halo: i32,
    pub row_vector: i64,
}

pub struct GroupConfig(pub Loads);

impl Problem for GroupProblem {
    type Config = GroupConfig;

    fn configs(&self, list: &mut Configs<GroupConfig>) {
        let needs = [
            (self.row_vector == 8, "halves, in aligned rows of whole 16 bytes"),
            (i64::from(self.halo) <= MAX_MMA_HALO, "dilations up to 15"),
        ];
        if list.admits("msd group mma", needs) {
            list.offer([GroupConfig(Loads::Mma)], "FFMA would bound it");
        }
        list.offer(loads(self.row_vector).map(GroupConfig), "the widest loads that the rows allow");
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LayerProblem {
    pub images: Images,
    pub slots: i32,
    pub dilation: i32,
    pub row_vector: i64,
    /// Whether it starts from a group's column sums.
    pub is_grouped: bool,
}

#[derive(Default)]
pub struct LayerConfig {
    pub chains: Chains,
    pub loads: Loads,
}

/// The pixels that a block's threads cover in one row.
const SPAN: i64 = 4 * LAYER_THREADS;

impl Problem for LayerProblem {
    type Config = LayerConfig;

    fn configs(&self, list: &mut Configs<LayerConfig>) {
        let ([kind, size], volume) = (self.images.needs_of_tiles(), self.images.volume);
        let has_halo = i64::from(volume.width) <= SPAN || i64::from(self.dilation) <= SPAN / 4;
        if list.admits(
            "msd layer chains",
            [kind, size, (has_halo, "rows of up to 1,024 pixels, or a dilation up to 256")],
        ) {
            // Long chains load less, but leave fewer threads.
            let is_large = volume.batch * volume.size() * i64::from(self.slots) >= TUNED_SMS * SPAN * 4;
            if self.row_vector >= 4 {
                let configs =
                    if is_large { [4, 2] } else { [2, 4] }.map(|rows| self.config(rows, Loads::Vector));
                list.offer(configs, "the longest chains that leave the card enough threads");
            }
            list.offer([self.config(2, Loads::Scalar)], "the rows are not aligned to four pixels");
        }
        list.offer((!self.is_grouped).then(LayerConfig::default), "it takes any layer");
    }
}

impl LayerProblem {
    fn config(&self, rows: i64, loads: Loads) -> LayerConfig {
        let [height, width, dilation] =
            [self.images.volume.height, self.images.volume.width, self.dilation].map(i64::from);
        let halo = if width <= SPAN { 0 } else { round_up(dilation, 4) };
        let segments = ceil_div(width, SPAN - 2 * halo);
        let inner = round_up(ceil_div(width, segments), 4);
        let (threads, per_phase) = ((inner + 2 * halo) / 4, ceil_div(ceil_div(height, dilation), rows));
        // Small blocks spread more evenly over the SMs.
        let per_block = (LAYER_THREADS / 2 / threads).clamp(1, per_phase * dilation);
        let [
            rows,
            segments,
            inner,
            halo,
            threads_per_chain,
            chains_per_phase,
            chains_per_block,
            blocks_per_slice,
        ] = small([
            rows,
            segments,
            inner,
            halo,
            threads,
            per_phase,
            per_block,
            ceil_div(per_phase * dilation, per_block),
        ]);
        LayerConfig {
            chains: Chains {
                rows,
                segments,
                inner,
                halo,
                threads_per_chain,
                chains_per_phase,
                chains_per_block,
                blocks_per_slice,
            },
            loads,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DgradProblem {
    pub images: Images,
    pub channels: i32,
    pub fits_halo: bool,
    pub row_vector: i64,
}

#[derive(Default)]
pub struct DgradConfig {
    pub channels: i32,
    pub loads: Loads,
}

impl Problem for DgradProblem {
    type Config = DgradConfig;

    fn configs(&self, list: &mut Configs<DgradConfig>) {
        let [kind, size] = self.images.needs_of_tiles();
        if list.admits(
            "msd dgrad tiles",
            [
                kind,
                size,
                (self.fits_halo || self.images.volume.z_taps == 1, "2D images, or dilations up to 16"),
            ],
        ) {
            let is_small = self.images.tiles() * ceil_div(self.channels.into(), DGRAD_CHANNELS) < TUNED_SMS;
            let counts = match [2, DGRAD_CHANNELS as i32] {
                [few, _] if self.channels <= few => vec![self.channels],
                [few, many] if is_small => vec![few, many],
                [few, many] => vec![many, few],
            };
            let configs = counts.into_iter().flat_map(|channels| {
                loads(self.row_vector).map(move |loads| DgradConfig { channels, loads })
            });
            list.offer(
                configs,
                "a block's channels share each staged slot, as far as that leaves each SM a block",
            );
        }
        list.offer([DgradConfig::default()], "it takes any layer");
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WgradProblem {
    pub images: Images,
    pub slices: i64,
    /// Of 16 channels, that the last layer reads.
    pub groups: i64,
    /// The pairs of a slice and such a group whose gradient is wanted.
    pub records: i64,
}

pub struct WgradConfig {
    pub warps_per_slice: i64,
    pub uses_mma: bool,
    pub splits: i64,
}

impl Problem for WgradProblem {
    type Config = WgradConfig;

    fn configs(&self, list: &mut Configs<WgradConfig>) {
        let (shared, own) =
            (self.config(WGRAD_WARPS), (self.images.kind != Kind::Double).then(|| self.config(1)));
        if self.slices <= 3 || own.is_none() {
            list.offer(
                [shared].into_iter().chain(own),
                "a warp for each slice would leave most of a block idle, or f64 short of registers",
            );
        } else {
            list.offer(own.into_iter().chain([shared]), "eight slices share each staged tile");
        }
    }
}

impl WgradProblem {
    fn config(&self, warps_per_slice: i64) -> WgradConfig {
        let volume = self.images.volume;
        let blocks_per_tile = ceil_div(self.records * warps_per_slice, WGRAD_WARPS).max(self.groups);
        let across = ceil_div(volume.width.into(), WGRAD_WIDTH);
        let down = volume.batch * i64::from(volume.depth) * ceil_div(volume.height.into(), WGRAD_ROWS);
        // One block fits an SM. Several waves even out unequal blocks, if each still has much to do.
        let waves = (across * down * blocks_per_tile / (TUNED_SMS * 16 * warps_per_slice)).clamp(1, 16);
        // Each column of tiles is cut into ranges. A cap on their length keeps the f32 sums accurate.
        let ranges =
            (TUNED_SMS * waves / (blocks_per_tile * across)).clamp(ceil_div(down, 1024), ceil_div(down, 4));
        let uses_mma = warps_per_slice == 1 && bytes_of(self.images.kind) == 2;
        WgradConfig { warps_per_slice, uses_mma, splits: across * ranges * warps_per_slice }
    }
}
