//! Draws patches around labelled pixels. A step's patches depend on its number alone, so a resumed run gets the same.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use tch::Tensor;

use super::data::{Data, Part, labelled_rows};

/// Decoded slices in memory. Of more data, the patches of each [`TURN`] come from a random share that fits.
const CACHE_BYTES: i64 = 1 << 30;
const TURN: u64 = 100;

#[derive(Clone, Copy)]
pub struct Shape {
    /// A 3D patch's slices.
    pub depth: Option<usize>,
    pub slab: usize,
    pub size: [i64; 2],
    pub batch: usize,
    pub flips: bool,
}

pub struct Patches<'a> {
    data: &'a Data,
    part: Part,
    shape: Shape,
    seed: u64,
    /// The slices that this turn's patches lie around, and that turn.
    centres: (Vec<usize>, Option<u64>),
    inputs: HashMap<usize, Tensor>,
    /// Each with its labelled rows.
    targets: HashMap<usize, (Tensor, Vec<i64>)>,
}

impl<'a> Patches<'a> {
    pub fn new(data: &'a Data, part: Part, shape: Shape, seed: u64) -> Self {
        Self {
            data,
            part,
            shape,
            seed,
            centres: (vec![], None),
            inputs: HashMap::new(),
            targets: HashMap::new(),
        }
    }

    fn generator(&self, purpose: u64, number: u64) -> StdRng {
        let mut seed = [0; 32];
        seed.copy_from_slice(
            [self.seed, self.part as u64, purpose, number].map(u64::to_le_bytes).as_flattened(),
        );
        StdRng::from_seed(seed)
    }

    fn start_turn(&mut self, turn: u64) {
        let slices = &self.data.slices;
        let mut centres: Vec<_> =
            (0..slices.len()).filter(|&index| !slices[index].rows(self.part).is_empty()).collect();
        let largest = slices.iter().map(|slice| slice.size[0] * slice.size[1]).max().unwrap_or(1);
        let room = (CACHE_BYTES / (4 * largest * self.data.channels.iter().sum::<i64>())) as usize;
        if slices.len() > room {
            centres.shuffle(&mut self.generator(0, turn));
            centres.truncate((room / self.shape.depth.unwrap_or(self.shape.slab)).max(1));
            self.inputs.clear();
            self.targets.clear();
        }
        self.centres = (centres, Some(turn));
    }

    fn input(&mut self, index: usize) -> Result<&Tensor> {
        Ok(match self.inputs.entry(index) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.data.input(index)?),
        })
    }

    fn target(&mut self, index: usize) -> Result<&(Tensor, Vec<i64>)> {
        Ok(match self.targets.entry(index) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let target = self.data.target(index, self.part)?;
                let rows = labelled_rows(&target)?;
                entry.insert((target, rows))
            }
        })
    }

    fn patch(&mut self, random: &mut StdRng) -> Result<[Tensor; 2]> {
        let (Shape { depth, slab, size, flips, .. }, data) = (self.shape, self.data);
        let centre = self.centres.0[random.gen_range(0..self.centres.0.len())];
        let (slice, (target, rows)) = (&data.slices[centre], self.target(centre)?);
        let row = rows[random.gen_range(0..rows.len())];
        let columns =
            Vec::<i64>::try_from(target.get(0).get(row).isnan().logical_not().nonzero().flatten(0, 1))?;
        let pixel = [row, columns[random.gen_range(0..columns.len())]];
        let [top, left] = [0, 1].map(|axis| {
            (pixel[axis] - random.gen_range(0..size[axis])).clamp(0, slice.size[axis] - size[axis])
        });
        let cut = |slice: &Tensor| slice.narrow(1, top, size[0]).narrow(2, left, size[1]);

        let length = depth.unwrap_or(slab);
        let start = centre as i64 - length as i64 / 2;
        let (first, last) = (slice.volume.start as i64, slice.volume.end as i64 - 1);
        let start = if depth.is_some() { start.clamp(first, last + 1 - length as i64) } else { start };
        // Past the volume's ends a slab repeats the last slice, as it does in `apply`.
        let neighbours = (start..start + length as i64).map(|index| index.clamp(first, last) as usize);
        let inputs =
            neighbours.clone().map(|index| self.input(index).map(cut)).collect::<Result<Vec<_>>>()?;
        let pair = if depth.is_some() {
            let targets = neighbours
                .map(|index| self.target(index).map(|own| cut(&own.0)))
                .collect::<Result<Vec<_>>>()?;
            [Tensor::stack(&inputs, 1), Tensor::stack(&targets, 1)]
        } else {
            [Tensor::cat(&inputs, 0), cut(&self.target(centre)?.0)]
        };
        let axes: Vec<i64> = [-1, -2].into_iter().filter(|_| flips && random.r#gen()).collect();
        Ok(pair.map(|patch| patch.flip(&axes[..])))
    }

    /// Inputs and targets.
    pub fn batch(&mut self, step: u64) -> Result<[Tensor; 2]> {
        if self.centres.1 != Some(step / TURN) {
            self.start_turn(step / TURN);
        }
        let mut random = self.generator(1, step);
        let pairs = (0..self.shape.batch).map(|_| self.patch(&mut random)).collect::<Result<Vec<_>>>()?;
        Ok([0, 1].map(|side| Tensor::stack(&pairs.iter().map(|pair| &pair[side]).collect::<Vec<_>>(), 0)))
    }
}
