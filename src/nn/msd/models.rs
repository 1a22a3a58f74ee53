//! Networks for regression and segmentation, with the normalisation of their data built in.

use std::borrow::Borrow;

use tch::nn::Path;
use tch::{Kind, Reduction, Tensor};

use super::{MsdConfig, MsdNetwork, f_msd_network};
use crate::error::{or_panic, require};
use crate::nn::{build, modules, panicking};
use crate::{Error, Result};

/// A frozen 1x1 convolution that normalises channels, or undoes that. It starts as the identity.
#[derive(Debug)]
#[non_exhaustive]
pub struct Scaling {
    /// `weight`: `[C,C,1,1]`, or `[C,C,1,1,1]` for volumes.
    pub weight: Tensor,
    /// `bias`
    pub bias: Tensor,
}

impl Scaling {
    fn new(path: Path, channels: i64, dimensions: usize) -> Result<Self> {
        let weight =
            crate::nn::buffer(&path, "weight", &[channels, channels, 1, 1, 1][..2 + dimensions], 0.0)?;
        let this = Self { weight, bias: crate::nn::buffer(&path, "bias", &[channels], 0.0)? };
        this.set(&this.bias.f_ones_like()?, &this.bias.f_zeros_like()?)?;
        Ok(this)
    }

    fn set(&self, factors: &Tensor, offsets: &Tensor) -> Result<()> {
        self.weight.f_detach()?.f_copy_(&factors.f_diag(0)?.f_view(&self.weight.size()[..])?)?;
        Ok(self.bias.f_detach()?.f_copy_(offsets)?)
    }

    fn check(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let (channels, rank) = (self.bias.numel() as i64, self.weight.dim());
        require!(tensor.defined(), name, "a tensor", "an undefined one");
        let sizes = tensor.size();
        require!(
            sizes.len() == rank && sizes[1] == channels,
            name,
            "{rank} axes and {channels} channels",
            format_args!("{sizes:?}")
        );
        Ok(())
    }

    /// Not a convolution, which TF32 or autocast would round before a large mean is taken off.
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.check("x", x)?;
        let bias = (2..x.dim()).try_fold(self.bias.shallow_clone(), |bias, _| bias.f_unsqueeze(-1))?;
        Ok(x.f_unsqueeze(1)?.f_mul(&self.weight)?.f_sum_dim_intlist(2, false, None)?.f_add(&bias)?)
    }
}

/// Each channel's count, mean and sum of squared deviations, over the batches so far.
#[derive(Default)]
struct Moments(Option<(f64, Tensor, Tensor)>);

impl Moments {
    fn add(&mut self, name: &str, batch: &Tensor, scaling: &Scaling) -> Result<()> {
        scaling.check(name, batch)?;
        if batch.numel() == 0 {
            return Ok(());
        }
        let rows = batch.f_detach()?.f_transpose(0, 1)?.f_flatten(1, -1)?.f_to_kind(Kind::Double)?;
        let (count, (var, mean)) = (rows.size()[1] as f64, rows.f_var_mean_dim(1, false, false)?);
        let [mean, squares] = [mean, var * count].map(|moment| moment.to(tch::Device::Cpu));
        self.0 = Some(match self.0.take() {
            None => (count, mean, squares),
            Some((before, old_mean, old_squares)) => {
                let (all, step) = (before + count, mean - &old_mean);
                (
                    all,
                    old_mean + &step * (count / all),
                    old_squares + squares + step.square() * (before * count / all),
                )
            }
        });
        Ok(())
    }

    /// The means and deviations. A constant channel is only shifted.
    fn finish(self, name: &str) -> Result<(Tensor, Tensor)> {
        let (count, mean, squares) = self.0.ok_or_else(|| Error::argument("batches", "some data", "none"))?;
        require!(squares.isfinite().all().int64_value(&[]) == 1, name, "finite values", "NaN or infinity");
        let deviation = (squares / count).sqrt();
        Ok((mean, deviation.masked_fill(&deviation.eq(0), 1)))
    }
}

/// How a regression's error is measured, as a mean over all values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum MsdLoss {
    /// The absolute error.
    L1,
    /// The squared error.
    L2,
}

/// A network between two scalings, so that it learns on normalised data: `0.*`, `1.*` and `2.*`.
#[derive(Debug)]
#[non_exhaustive]
pub struct MsdRegression {
    /// Normalises the input.
    pub scale_in: Scaling,
    /// The trained part.
    pub network: MsdNetwork,
    /// Gives the output the targets' mean and deviation.
    pub scale_out: Scaling,
}

impl MsdRegression {
    /// The prediction, in the targets' units.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        self.scale_out.apply(&self.network.f_forward(&self.scale_in.apply(x)?)?)
    }

    /// Fits both scalings to pairs of inputs and targets. Call it once, before training. An error changes nothing.
    pub fn f_fit_normalisation<T: Borrow<Tensor>>(
        &self,
        batches: impl IntoIterator<Item = (T, T)>,
    ) -> Result<()> {
        let (mut inputs, mut targets) = (Moments::default(), Moments::default());
        for (x, target) in batches {
            inputs.add("x", x.borrow(), &self.scale_in)?;
            targets.add("target", target.borrow(), &self.scale_out)?;
        }
        let ((mean, deviation), (target_mean, target_deviation)) =
            (inputs.finish("x")?, targets.finish("target")?);
        self.scale_in.set(&deviation.reciprocal(), &(-mean / &deviation))?;
        self.scale_out.set(&target_deviation, &target_mean)
    }

    /// [`f_fit_normalisation`](Self::f_fit_normalisation), panicking on an error.
    #[track_caller]
    pub fn fit_normalisation<T: Borrow<Tensor>>(&self, batches: impl IntoIterator<Item = (T, T)>) {
        or_panic(self.f_fit_normalisation(batches));
    }

    /// The error of the prediction for `x`, in the target's units.
    pub fn f_loss(&self, x: &Tensor, target: &Tensor, loss: MsdLoss) -> Result<Tensor> {
        self.scale_out.check("target", target)?;
        let y = self.f_forward(x)?;
        let expected = y.size();
        // libtorch would broadcast, and train on the wrong pairs.
        require!(
            target.size() == expected,
            "target",
            "the shape {expected:?}",
            format_args!("{:?}", target.size())
        );
        Ok(match loss {
            MsdLoss::L1 => y.f_l1_loss(target, Reduction::Mean)?,
            MsdLoss::L2 => y.f_mse_loss(target, Reduction::Mean)?,
        })
    }

    /// [`f_loss`](Self::f_loss), panicking on an error.
    #[track_caller]
    pub fn loss(&self, x: &Tensor, target: &Tensor, loss: MsdLoss) -> Tensor {
        or_panic(self.f_loss(x, target, loss))
    }
}

/// A model for denoising and other regression.
///
/// ```
/// use tch::{Device, Kind, Tensor, nn::VarStore};
/// use tch_ops::nn::{MsdConfig, MsdLoss, f_msd_regression};
/// let store = VarStore::new(Device::Cpu);
/// let model = f_msd_regression(store.root(), 1, 1, MsdConfig { depth: 5, ..Default::default() })?;
/// let clean = Tensor::rand([2, 1, 16, 16], (Kind::Float, Device::Cpu)) * 1000;
/// let noisy = &clean + clean.randn_like() * 50;
/// model.f_fit_normalisation([(&noisy, &clean)])?;
/// model.f_loss(&noisy, &clean, MsdLoss::L2)?.backward();
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_msd_regression<'a>(
    path: impl Borrow<Path<'a>>,
    in_channels: i64,
    out_channels: i64,
    config: MsdConfig,
) -> Result<MsdRegression> {
    let (path, dimensions) = (path.borrow(), config.dimensions);
    build("nn::msd_regression", || {
        Ok(MsdRegression {
            network: f_msd_network(path / 1, in_channels, out_channels, config)?,
            scale_in: Scaling::new(path / 0, in_channels, dimensions)?,
            scale_out: Scaling::new(path / 2, out_channels, dimensions)?,
        })
    })
}
panicking!(msd_regression = f_msd_regression(in_channels: i64, out_channels: i64, config: MsdConfig) -> MsdRegression);

/// A scaling, `0.*`, a network, `1.0.*`, and a log-softmax over the labels.
#[derive(Debug)]
#[non_exhaustive]
pub struct MsdSegmentation {
    /// Normalises the input.
    pub scale_in: Scaling,
    /// The trained part.
    pub network: MsdNetwork,
}

impl MsdSegmentation {
    /// Each label's log-probability at each pixel.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.network.f_forward(&self.scale_in.apply(x)?)?.f_log_softmax(1, None)?)
    }

    /// Fits the scaling to inputs. Call it once, before training. An error changes nothing.
    pub fn f_fit_normalisation<T: Borrow<Tensor>>(&self, batches: impl IntoIterator<Item = T>) -> Result<()> {
        let mut inputs = Moments::default();
        batches.into_iter().try_for_each(|x| inputs.add("x", x.borrow(), &self.scale_in))?;
        let (mean, deviation) = inputs.finish("x")?;
        self.scale_in.set(&deviation.reciprocal(), &(-mean / &deviation))
    }

    /// [`f_fit_normalisation`](Self::f_fit_normalisation), panicking on an error.
    #[track_caller]
    pub fn fit_normalisation<T: Borrow<Tensor>>(&self, batches: impl IntoIterator<Item = T>) {
        or_panic(self.f_fit_normalisation(batches));
    }

    /// The mean negative log-likelihood of `labels`: whole numbers of any type, shaped like `x` with one channel
    /// or none.
    ///
    /// It waits for the labels' device to check them, because a bad label would take a GPU down for the rest
    /// of the process.
    pub fn f_loss(&self, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let scores = self.f_forward(x)?;
        let mut expected = scores.size();
        let count = expected.remove(1);
        require!(labels.defined(), "labels", "a tensor", "an undefined one");
        let plain = if labels.dim() == x.dim() { labels.f_squeeze_dim(1)? } else { labels.shallow_clone() };
        require!(
            plain.size() == expected,
            "labels",
            "the shape {expected:?}",
            format_args!("{:?}", labels.size())
        );

        let whole = plain.f_to_kind(Kind::Int64)?;
        let wrong = whole.f_clamp(0, count - 1)?.f_ne_tensor(&plain)?.f_nonzero()?;
        if wrong.size()[0] > 0 {
            let place = Vec::<i64>::try_from(wrong.f_get(0)?)?;
            let got = format!("{} at {place:?}", plain.f_double_value(&place)?);
            return Err(Error::argument(
                "labels",
                format_args!("whole numbers from 0 to {}", count - 1),
                got,
            ));
        }
        Ok(scores
            .f_gather(1, &whole.f_to_device(scores.device())?.f_unsqueeze(1)?, false)?
            .f_mean(None)?
            .f_neg()?)
    }

    /// [`f_loss`](Self::f_loss), panicking on an error.
    #[track_caller]
    pub fn loss(&self, x: &Tensor, labels: &Tensor) -> Tensor {
        or_panic(self.f_loss(x, labels))
    }
}

/// A model that gives each pixel one of `labels` labels.
pub fn f_msd_segmentation<'a>(
    path: impl Borrow<Path<'a>>,
    in_channels: i64,
    labels: i64,
    config: MsdConfig,
) -> Result<MsdSegmentation> {
    let (path, dimensions) = (path.borrow(), config.dimensions);
    build("nn::msd_segmentation", || {
        require!(labels >= 2, "labels", "at least 2", labels);
        Ok(MsdSegmentation {
            network: f_msd_network(path / 1 / 0, in_channels, labels, config)?,
            scale_in: Scaling::new(path / 0, in_channels, dimensions)?,
        })
    })
}
panicking!(msd_segmentation = f_msd_segmentation(in_channels: i64, labels: i64, config: MsdConfig) -> MsdSegmentation);

modules!(MsdRegression, MsdSegmentation);
