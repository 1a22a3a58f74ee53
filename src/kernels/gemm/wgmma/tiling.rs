//! Ranks the tiles, and the splits of K, by an estimate of their cycles.

use crate::kernels::sizes::{TUNED_SMS, ceil_div};
use crate::sys::abi::gemm::{TF32X3_TILE_M, TF32X3_TILE_N};

/// M and N, as `csrc/kernels/gemm/wgmma.cu` instantiates them.
const TILES: [[i64; 2]; 6] = [[128, 256], [256, 128], [128, 192], [128, 128], [256, 64], [128, 64]];

/// What one SM moves in a cycle from L2 and to memory, and what all move for the partial sums. They are fitted to an H200's
/// times, as are the constants in `tiling`.
const LOADED_BYTES: i64 = 52;
const STORED_BYTES: i64 = 32;
const SUMMED_BYTES: i64 = 1500;

/// How results leave, where they need no partial sums.
#[derive(Clone, Copy, PartialEq)]
pub enum Stores {
    Tma,
    /// For rows that TMA cannot address.
    Elements,
}

pub struct CostModel {
    pub m: i64,
    pub n: i64,
    pub batches: i64,
    pub k_tiles: i64,
    pub element_bytes: i64,
    pub is_tf32x3: bool,
    /// Whether A and B are MN-major floats, which the kernel transposes.
    pub is_transposed: [bool; 2],
    /// `None` if the results can only be added up from partial sums.
    pub stores: Option<Stores>,
    /// Whether the output's neighbours lie in different rows, which makes adding the splits up slower.
    pub is_scattered: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Tiling {
    pub tile: [i64; 2],
    pub splits: i64,
    pub cycles: i64,
}

impl CostModel {
    /// For each tile: no split, and as many as fill one and two waves.
    pub fn tilings(&self) -> Vec<Tiling> {
        let tiles = if self.is_tf32x3 { &[[TF32X3_TILE_M, TF32X3_TILE_N]][..] } else { &TILES };
        let mut tilings = vec![];
        for &tile in tiles {
            let most = if self.batches == 1 { (self.k_tiles / 4).max(1) } else { 1 };
            let splits = [0, 1, 2].map(|waves| (waves * TUNED_SMS / self.tiles(tile)).clamp(1, most));
            tilings.extend(splits.into_iter().filter_map(|splits| self.tiling(tile, splits)));
        }
        tilings.dedup();
        tilings
    }

    fn tiles(&self, tile: [i64; 2]) -> i64 {
        ceil_div(self.m, tile[0]) * ceil_div(self.n, tile[1]) * self.batches
    }

    fn tiling(&self, tile: [i64; 2], splits: i64) -> Option<Tiling> {
        let stores = self.stores.filter(|_| splits == 1);
        let (tiles, k_tiles, is_direct) =
            (self.tiles(tile) * splits, ceil_div(self.k_tiles, splits), stores.is_some());
        let [m, n] = [self.m.min(tile[0]), self.n.min(tile[1])];

        // The SMs that read the same few filters at once share most of those reads.
        let is_shared = self.n <= tile[1].min(128) && self.batches * splits == 1 && !self.is_transposed[1];
        let loaded = (m + if is_shared { n / 4 } else { n }) * 128 / LOADED_BYTES;
        // Each wgmma of 64 rows reads all of N from shared memory again.
        let multiplied =
            if self.is_tf32x3 { 1000 } else { (tile[0] * tile[1] / 32).max(tile[0] * (tile[1] + 64) / 56) };
        let transposed: i64 = (0..2).filter(|&i| self.is_transposed[i]).map(|i| tile[i] / 2).sum();
        let k_tile = loaded.max(multiplied) + (loaded + multiplied) / 8 + transposed;
        // A then streams from memory, whose latency a tall tile's four stages do not hide.
        let k_tile = if is_shared && tile[0] > 128 { k_tile * 11 / 10 } else { k_tile };
        let stored_bytes = match stores {
            None => 4,
            Some(Stores::Elements) => 6,
            Some(_) => self.element_bytes,
        };
        let stored = m * n * stored_bytes / STORED_BYTES;
        // A tall tile of halves reads more shared memory. Of floats, a wide one waits for its first lines to leave.
        let stored = stored + stored * tile[usize::from(self.element_bytes == 4)] / 2048;
        let results = self.m * self.n * self.batches;
        let summed = if is_direct {
            0
        } else {
            7500 + results * (4 * splits + 32 * i64::from(self.is_scattered)) / SUMMED_BYTES
        };
        let cycles = ceil_div(tiles, TUNED_SMS).saturating_mul(k_tiles * k_tile + stored + 300) + summed;
        (tiles < 1 << 27 && (is_direct || self.batches == 1 && results < 1 << 28)).then_some(Tiling {
            tile,
            splits,
            cycles,
        })
    }
}
