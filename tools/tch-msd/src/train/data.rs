//! Pairs of stacks: which pixels are labelled, and which of those are held out.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tch::{Kind, Tensor};

use super::Options;
use crate::process;
use crate::stack::Stack;

const MOST_LABELS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Training,
    Validation,
}

/// A slice of one pair.
pub struct Slice {
    pair: usize,
    number: usize,
    /// Its neighbours and itself, as places in [`Data::slices`].
    pub volume: Range<usize>,
    pub size: [i64; 2],
    /// The rows from the first with a label to the last.
    labelled: Range<i64>,
    /// The rows from here on are held out.
    split: i64,
}

impl Slice {
    pub fn rows(&self, part: Part) -> Range<i64> {
        let Range { start, end } = self.labelled;
        if part == Part::Training { start..self.split.min(end) } else { self.split.max(start)..end }
    }
}

pub struct Data {
    pairs: Vec<[Stack; 2]>,
    pub slices: Vec<Slice>,
    /// Of a slice of the input, and of the target.
    pub channels: [i64; 2],
    /// The values that a segmentation's targets have, in order. None for a regression.
    pub labels: Vec<i64>,
    unlabelled: Option<f64>,
    segments: bool,
    /// Tells these targets from others.
    pub target_sum: f64,
}

/// The rows of `[C, H, W]` that have a pixel which is not NaN.
pub fn labelled_rows(target: &Tensor) -> Result<Vec<i64>> {
    Ok(target.get(0).isnan().logical_not().any_dim(1, false).nonzero().flatten(0, 1).try_into()?)
}

impl Data {
    fn pair(paths: &[PathBuf], needs_neighbours: bool) -> Result<[Stack; 2]> {
        let (input, target) =
            (Stack::open(&paths[0], needs_neighbours)?, Stack::open(&paths[1], needs_neighbours)?);
        let [first, second] = [0, 1].map(|side| paths[side].display());
        let counts = [input.slices(), target.slices()];
        ensure!(counts[0] == counts[1], "{first} has {} slices, and {second} has {}", counts[0], counts[1]);
        for slice in 0..input.slices() {
            let ([h, w], [other_h, other_w]) = (input.size(slice), target.size(slice));
            let names = || [&input, &target].map(|stack| stack.name(slice));
            ensure!(
                [h, w] == [other_h, other_w],
                "{} is {w} x {h}, and {} is {other_w} x {other_h}",
                names()[0],
                names()[1]
            );
        }
        Ok([input, target])
    }

    /// Reads every slice once, so that a bad one is found before the training.
    pub fn survey(options: &Options) -> Result<Self> {
        ensure!(options.pairs.len().is_multiple_of(2), "each input needs a target after it");
        let open = |paths| Self::pair(paths, options.is_3d || options.slab > 1);
        let pairs = options.pairs.chunks(2).map(open).collect::<Result<Vec<_>>>()?;
        let channels = [pairs[0][0].channels(), if options.segment { 1 } else { pairs[0][1].channels() }];
        let mut slices = vec![];
        for (pair, [input, _]) in pairs.iter().enumerate() {
            let before = slices.len();
            for Range { start, end } in input.volumes.iter().cloned() {
                let volume = before + start..before + end;
                let slice = |number| Slice {
                    pair,
                    number,
                    volume: volume.clone(),
                    size: input.size(number),
                    labelled: 0..0,
                    split: 0,
                };
                slices.extend((start..end).map(slice));
            }
        }
        let (unlabelled, segments) = (options.unlabelled, options.segment);
        let mut data =
            Self { pairs, slices, channels, labels: vec![], unlabelled, segments, target_sum: 0.0 };

        let mut labels = BTreeSet::new();
        for index in process::progress_bar(data.slices.len())?.wrap_iter(0..data.slices.len()) {
            process::go_on()?;
            let is_finite = data.input(index)?.isfinite().all().int64_value(&[]) == 1;
            ensure!(is_finite, "{} holds NaN or infinity, which only a target may", data.name(index, 0));
            let target = data.target_values(index)?;
            data.target_sum += target.nan_to_num(0.0, None, None).sum(Kind::Double).double_value(&[]).round();
            let rows = labelled_rows(&target)?;
            let (Some(&first), Some(&last)) = (rows.first(), rows.last()) else { continue };
            (data.slices[index].labelled, data.slices[index].split) =
                (first..last + 1, rows[rows.len() * 5 / 6]);
            if segments {
                let values =
                    target.masked_select(&target.isnan().logical_not()).internal_unique(false, false).0;
                for value in Vec::<f32>::try_from(values)? {
                    let is_label = value.fract() == 0.0 && value <= 65535.0;
                    ensure!(
                        is_label,
                        "{} holds {value}, and labels are whole numbers up to 65535",
                        data.name(index, 1)
                    );
                    labels.insert(value as i64);
                }
                ensure!(
                    labels.len() <= MOST_LABELS,
                    "the targets hold over {MOST_LABELS} values, so they are no labels"
                );
            }
        }
        ensure!(
            !segments || labels.len() >= 2,
            "a segmentation needs two labels or more, and the targets hold {labels:?}"
        );
        data.labels = labels.into_iter().collect();
        data.hold_out()?;
        Ok(data)
    }

    /// Every tenth labelled slice. Of a few slices, the last sixth of each one's labelled rows.
    fn hold_out(&mut self) -> Result<()> {
        let mut labelled: Vec<_> =
            self.slices.iter_mut().filter(|slice| !slice.labelled.is_empty()).collect();
        if labelled.len() >= 6 {
            labelled
                .iter_mut()
                .enumerate()
                .for_each(|(index, slice)| slice.split = if index % 10 == 4 { 0 } else { i64::MAX });
        }
        let has = |part| labelled.iter().any(|slice| !slice.rows(part).is_empty());
        ensure!(
            has(Part::Training) && has(Part::Validation),
            "too few pixels are labelled to hold some out for validation"
        );
        Ok(())
    }

    fn name(&self, index: usize, side: usize) -> String {
        self.pairs[self.slices[index].pair][side].name(self.slices[index].number)
    }

    fn read(&self, index: usize, side: usize) -> Result<Tensor> {
        let Slice { pair, number, .. } = self.slices[index];
        self.pairs[pair][side].read(number, self.channels[side], false)
    }

    pub fn input(&self, index: usize) -> Result<Tensor> {
        self.read(index, 0)
    }

    fn target_values(&self, index: usize) -> Result<Tensor> {
        let values = self.read(index, 1).context("the target")?;
        let mut is_unlabelled =
            values.isfinite().logical_not().logical_or(&values.eq(self.unlabelled.unwrap_or(f64::NAN)));
        if self.segments {
            is_unlabelled = is_unlabelled.logical_or(&values.lt(0));
        }
        Ok(values.masked_fill(&is_unlabelled.any_dim(0, true), f64::NAN))
    }

    /// Values, or the numbers of the classes. NaN marks a pixel without a label, or of the other part.
    pub fn target(&self, index: usize, part: Part) -> Result<Tensor> {
        let (mut target, rows) = (self.target_values(index)?, self.slices[index].rows(part));
        if self.segments {
            let classes =
                target.bucketize(&Tensor::from_slice(&self.labels).to_kind(Kind::Float), false, false);
            target = classes.to_kind(Kind::Float).masked_fill(&target.isnan(), f64::NAN);
        }
        let row = Tensor::arange(self.slices[index].size[0], tch::kind::INT64_CPU).unsqueeze(1);
        Ok(target.masked_fill(&row.lt(rows.start).logical_or(&row.ge(rows.end)), f64::NAN))
    }
}
