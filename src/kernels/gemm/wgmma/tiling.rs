//! Ranks the tiles, and the splits of K, by an estimate of their cycles.

use crate::kernels::sizes::{TUNED_SMS, ceil_div};

/// M and N, as `csrc/kernels/gemm/wgmma.cu` instantiates them.
const TILES: [[i64; 2]; 4] = [[128, 256], [256, 128], [128, 128], [256, 64]];

/// What one SM moves in a cycle from L2 and to memory, and what all move for the partial sums. They are fitted to an H200's
/// times, as are the constants in `tiling`.
const LOADED_BYTES: i64 = 52;
const STORED_BYTES: i64 = 32;
const SUMMED_BYTES: i64 = 1500;

pub struct CostModel {
    pub m: i64,
    pub n: i64,
    pub batches: i64,
    pub k_tiles: i64,
    pub element_bytes: i64,
    /// Whether TMA can write the output. If not, it writes partial sums.
    pub has_direct_output: bool,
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
        let tilings = TILES.into_iter().flat_map(|tile| {
            let tiles = ceil_div(self.m, tile[0]) * ceil_div(self.n, tile[1]) * self.batches;
            let most = if self.batches == 1 { (self.k_tiles / 4).max(1) } else { 1 };
            [0, 1, 2].map(|waves| self.tiling(tile, (waves * TUNED_SMS / tiles).clamp(1, most)))
        });
        let mut tilings: Vec<_> = tilings.flatten().collect();
        tilings.dedup();
        tilings
    }

    fn tiling(&self, tile: [i64; 2], splits: i64) -> Option<Tiling> {
        let (down, k_tiles) = (ceil_div(self.m, tile[0]), ceil_div(self.k_tiles, splits));
        let tiles = down * ceil_div(self.n, tile[1]) * self.batches * splits;
        let is_direct = self.has_direct_output && splits == 1;
        let [m, n] = [self.m.min(tile[0]), self.n.min(tile[1])];

        let loaded = (m + n) * 128 / LOADED_BYTES;
        // Each wgmma of 64 rows reads all of N from shared memory again.
        let multiplied = (tile[0] * tile[1] / 32).max(tile[0] * (tile[1] + 64) / 56);
        let k_tile = loaded.max(multiplied) + (loaded + multiplied) / 8;
        let stored = m * n * if is_direct { self.element_bytes } else { 4 } / STORED_BYTES;
        // A wide tile's later lines wait for its first ones to leave.
        let stored = stored + stored * tile[1] / 2048;
        let results = self.m * self.n * self.batches;
        let summed = if is_direct {
            0
        } else {
            4000 + results * (4 * splits + 32 * i64::from(self.is_scattered)) / SUMMED_BYTES
        };
        let cycles = ceil_div(tiles, TUNED_SMS).saturating_mul(k_tiles * k_tile + stored + 300) + summed;
        (tiles < 1 << 27 && (is_direct || self.batches == 1 && results < 1 << 28)).then_some(Tiling {
            tile,
            splits,
            cycles,
        })
    }
}
