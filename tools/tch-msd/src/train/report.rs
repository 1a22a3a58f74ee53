//! Validation, and the table and picture that show how a run goes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::model::Model;
use crate::process::replace;
use crate::stack::save_picture;

pub struct Validation {
    pub loss: f64,
    /// The root mean square error in the target's units, or the share of right labels.
    figure: f64,
    segments: bool,
}

impl Validation {
    pub fn of(model: &Model, batches: &[[Tensor; 2]]) -> Result<Self> {
        let mut totals = [0.0; 3];
        for [x, target] in batches {
            let sums = tch::no_grad(|| model.sums(x, target, true))?;
            totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum.double_value(&[]));
        }
        let ([loss, figure, count], segments) = (totals, model.segments());
        Ok(Self {
            loss: loss / count,
            figure: if segments { figure / count } else { (figure / count).sqrt() },
            segments,
        })
    }
}

impl std::fmt::Display for Validation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "validation loss {:.5}, ", self.loss)?;
        match self.figure {
            share if self.segments => write!(f, "{:.2}% right", 100.0 * share),
            error @ 0.1.. => write!(f, "RMS error {error:.3}"),
            error => write!(f, "RMS error {error:.3e}"),
        }
    }
}

pub struct Table {
    path: PathBuf,
    text: String,
}

impl Table {
    /// Keeps an earlier run's rows up to the step that it resumes from.
    pub fn open(path: PathBuf, segments: bool, step: u64) -> Self {
        let figure = if segments { "accuracy" } else { "rms_error" };
        let mut text = format!("step,training_loss,validation_loss,validation_{figure}\n");
        let is_past = |row: &&str| {
            row.split(',').next().and_then(|own| own.parse().ok()).is_some_and(|own: u64| own <= step)
        };
        text.extend(
            fs::read_to_string(&path).unwrap_or_default().lines().filter(is_past).flat_map(|row| [row, "\n"]),
        );
        Self { path, text }
    }

    pub fn add(&mut self, step: u64, training_loss: f64, validation: &Validation) -> Result<()> {
        self.text +=
            &format!("{step},{training_loss:.6e},{:.6e},{:.6e}\n", validation.loss, validation.figure);
        replace(&self.path, |partial| Ok(fs::write(partial, &self.text)?))
    }
}

/// Up to four patches, a row for each: input, result, target. Each shows its middle channel and slice, and unlabelled
/// pixels as black.
pub fn save_preview(path: &Path, model: &Model, [x, target]: &[Tensor; 2]) -> Result<()> {
    let column = |patches: &Tensor| {
        let planes = patches.slice(0, 0, 4, 1).to(Device::Cpu).flatten(1, -3);
        planes.select(1, planes.size()[1] / 2).flatten(0, 1)
    };
    let [x, y, target] = [column(x), column(&tch::no_grad(|| model.predict(x))?), column(target)];
    let grey = |values: &Tensor, range: &Tensor| {
        let range = range.masked_select(&range.isfinite()).to_kind(Kind::Double);
        let [low, high] = [range.min(), range.max()].map(|end| end.double_value(&[]));
        let low = low - f64::from(model.segments());
        (values - low) / (high - low)
    };
    let both = Tensor::cat(&[&y, &target], 0);
    let picture = Tensor::cat(&[grey(&x, &x), grey(&y, &both), grey(&target, &both)], 1);
    replace(path, |partial| save_picture(partial, &picture.unsqueeze(0)))
}
