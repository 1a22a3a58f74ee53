//! Chooses the tile, and into how many parts to split the depth, by an estimate of the cycles.

use crate::cuda::launch::{PROCESSORS, ceil_div};

/// Rows and columns, as `csrc/gemm/hopper.cu` instantiates them.
const TILES: [[i64; 2]; 4] = [[128, 256], [256, 128], [128, 128], [256, 64]];

/// What one multiprocessor moves in a cycle from L2 and to memory, and what all move for the partial sums.
const LOADED_BYTES: i64 = 52;
const STORED_BYTES: i64 = 32;
const SUMMED_BYTES: i64 = 1500;

pub struct Problem {
    pub rows: i64,
    pub columns: i64,
    pub batches: i64,
    pub steps: i64,
    pub element_bytes: i64,
    /// Whether the copy engine can write the output. If not, it writes partial sums.
    pub has_direct_output: bool,
    /// Whether the output's neighbours lie in different rows, which makes adding the parts up slower.
    pub is_scattered: bool,
}

#[derive(Clone, Copy)]
pub struct Tiling {
    pub tile: [i64; 2],
    pub parts: i64,
    pub cycles: i64,
}

impl Problem {
    pub fn best_tiling(&self) -> Option<Tiling> {
        let tilings = TILES.into_iter().flat_map(|tile| {
            let tiles = ceil_div(self.rows, tile[0]) * ceil_div(self.columns, tile[1]) * self.batches;
            let most = if self.batches == 1 { (self.steps / 4).max(1) } else { 1 };
            [0, 1, 2].map(|waves| self.tiling(tile, (waves * PROCESSORS / tiles).clamp(1, most)))
        });
        tilings.flatten().min_by_key(|tiling| tiling.cycles)
    }

    fn tiling(&self, tile: [i64; 2], parts: i64) -> Option<Tiling> {
        let (down, steps) = (ceil_div(self.rows, tile[0]), ceil_div(self.steps, parts));
        let tiles = down * ceil_div(self.columns, tile[1]) * self.batches * parts;
        let is_direct = self.has_direct_output && parts == 1;
        let [rows, columns] = [self.rows.min(tile[0]), self.columns.min(tile[1])];

        let loaded = (rows + columns) * 128 / LOADED_BYTES;
        // Each product of 64 rows reads all columns from shared memory again.
        let multiplied = (tile[0] * tile[1] / 32).max(tile[0] * (tile[1] + 64) / 56);
        let step = loaded.max(multiplied) + (loaded + multiplied) / 8;
        let stored = rows * columns * if is_direct { self.element_bytes } else { 4 } / STORED_BYTES;
        // A wide tile's later lines wait for its first ones to leave.
        let stored = stored + stored * tile[1] / 2048;
        let results = self.rows * self.columns * self.batches;
        let summed = if is_direct {
            0
        } else {
            4000 + results * (4 * parts + 32 * i64::from(self.is_scattered)) / SUMMED_BYTES
        };
        let cycles = ceil_div(tiles, PROCESSORS).saturating_mul(steps * step + stored + 300) + summed;
        (tiles < 1 << 27 && (is_direct || self.batches == 1 && results < 1 << 28)).then_some(Tiling {
            tile,
            parts,
            cycles,
        })
    }
}
