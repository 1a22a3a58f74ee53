//! The model under training, and its loss over the labelled pixels.

use anyhow::Result;
use tch::nn::Path;
use tch::{Kind, Tensor};
use tch_ops::nn::{MsdConfig, MsdModel, f_msd_regression, f_msd_segmentation};

pub struct Model {
    model: MsdModel,
}

/// The sums over the labelled pixels of the loss, and of the figure that is shown, and the count of those pixels.
type Sums = [Tensor; 3];

impl Model {
    /// Its scalings are fitted to the `batches`. No `classes` means a regression.
    pub fn new(path: Path, config: MsdConfig, classes: i64, batches: &[[Tensor; 2]]) -> Result<Self> {
        let [inputs, outputs] = batches[0].each_ref().map(|tensor| tensor.size()[1]);
        if classes > 0 {
            let model = f_msd_segmentation(path, inputs, classes, config)?;
            model.f_fit_normalisation(batches.iter().map(|[x, _]| x))?;
            return Ok(Self { model: MsdModel::Segmentation(model) });
        }
        let labelled = |target: &Tensor| {
            let channels = target.transpose(0, 1).flatten(1, -1);
            let values = channels.masked_select(&channels.isnan().logical_not());
            values.view(&[1, outputs, -1, 1, 1][..target.dim()])
        };
        let model = f_msd_regression(path, inputs, outputs, config)?;
        model.f_fit_normalisation(batches.iter().map(|[x, target]| (x.shallow_clone(), labelled(target))))?;
        Ok(Self { model: MsdModel::Regression(model) })
    }

    pub fn segments(&self) -> bool {
        matches!(self.model, MsdModel::Segmentation(_))
    }

    /// In the target's terms.
    pub fn predict(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.model.f_forward(x)?;
        Ok(if self.segments() { y.argmax(1, true).to_kind(Kind::Float) } else { y })
    }

    /// A regression's loss is its squared error over the target's variance, whatever the units, and its figure the
    /// squared error. A segmentation's are the cross-entropy and the hits.
    pub fn sums(&self, x: &Tensor, target: &Tensor, with_figure: bool) -> tch_ops::Result<Sums> {
        let (y, is_unlabelled, known) =
            (self.model.f_forward(x)?, target.isnan(), target.nan_to_num(0.0, None, None));
        let (loss, figure) = if let MsdModel::Regression(model) = &self.model {
            let deviation = model.scale_out.weight.sum_dim_intlist(1, false, None);
            let error = y - known;
            ((&error / deviation).square(), with_figure.then(|| error.square()))
        } else {
            let classes = known.to_kind(Kind::Int64);
            (
                -y.gather(1, &classes, false),
                with_figure.then(|| y.argmax(1, true).eq_tensor(&classes).to_kind(Kind::Float)),
            )
        };
        let sum = |values: Tensor| values.masked_fill(&is_unlabelled, 0).sum(None);
        let count = is_unlabelled.logical_not().sum(Kind::Float);
        Ok([sum(loss), figure.map_or_else(|| count.zeros_like(), sum), count])
    }
}
