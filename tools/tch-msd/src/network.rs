//! A model, and what its checkpoint says about feeding it.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};
use tch_ops::nn::{MsdModel, f_load_msd};

use crate::process;

const VERSION: i64 = 1;

fn key(name: &str) -> String {
    format!("tch_ops.msd.{name}")
}

/// What `train` stores beside the variables. Such a network takes values as their files hold them, and its own first
/// layer scales them.
#[derive(Debug, Clone)]
pub struct Recipe {
    pub dilations: Vec<i64>,
    /// The neighbouring slices that are a 2D network's channels. It is odd.
    pub slab: i64,
    /// The value of each class in a segmentation.
    pub labels: Vec<i64>,
}

impl Recipe {
    pub fn save(&self, variables: impl Iterator<Item = (String, Tensor)>, path: &Path) -> Result<()> {
        let own = [
            ("version", &[VERSION][..]),
            ("dilations", &self.dilations),
            ("slab", &[self.slab]),
            ("labels", &self.labels),
        ];
        let own = own.map(|(name, numbers)| (key(name), Tensor::from_slice(numbers)));
        let tensors: Vec<_> =
            variables.map(|(name, tensor)| (name, tensor.detach().to(Device::Cpu))).chain(own).collect();
        process::replace(path, |partial| Ok(Tensor::write_safetensors(&tensors, partial)?))
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        let tensors: HashMap<_, _> = Tensor::read_safetensors(path)?.into_iter().collect();
        if !tensors.contains_key(&key("version")) {
            return Ok(None);
        }
        let numbers = |name| -> Result<Vec<i64>> {
            Ok(tensors
                .get(&key(name))
                .with_context(|| format!("the tensor `{}` is missing", key(name)))?
                .try_into()?)
        };
        ensure!(numbers("version")? == [VERSION], "it is from a later tch-msd");
        let slab = numbers("slab")?.first().copied().unwrap_or_default();
        Ok(Some(Self { dilations: numbers("dilations")?, slab, labels: numbers("labels")? }))
    }
}

pub struct Network {
    model: MsdModel,
    /// `None` for a checkpoint from elsewhere.
    pub recipe: Option<Recipe>,
    /// Of one slice.
    pub channels: i64,
    /// Each class's value, on the device.
    labels: Option<Tensor>,
}

impl Network {
    pub fn load(path: &Path, dilations: Option<&[i64]>, device: Device) -> Result<Self> {
        let mut store = VarStore::new(device);
        let model = f_load_msd(store.root(), path, dilations)?;
        store.freeze();
        let complete = || {
            let (recipe, network) = (Recipe::read(path)?, model.network());
            let (inputs, outputs) = (network.block.weights[0].size()[1], network.bias.size()[0]);
            let slab = recipe.as_ref().map_or(1, |recipe| recipe.slab);
            let fits =
                slab % 2 == 1 && inputs % slab == 0 && (slab == 1 || network.block.weights[0].dim() == 4);
            ensure!(fits, "its slab of {slab} does not fit its {inputs} channels");
            let values =
                recipe.as_ref().map_or_else(|| (0..outputs).collect(), |recipe| recipe.labels.clone());
            let labels = matches!(model, MsdModel::Segmentation(_)).then(|| Tensor::from_slice(&values));
            let fit = labels.is_none()
                || (values.len() as i64 == outputs && values.iter().all(|v| (0..=65535).contains(v)));
            ensure!(fit, "its labels do not fit its {outputs} classes");
            let labels = labels.map(|labels| labels.to_kind(Kind::Float).to(device));
            Ok(Self { model, recipe, channels: inputs / slab, labels })
        };
        complete().with_context(|| format!("cannot load {}", path.display()))
    }

    pub fn is_3d(&self) -> bool {
        self.model.network().block.weights[0].dim() == 5
    }

    pub fn slab(&self) -> usize {
        self.recipe.as_ref().map_or(1, |recipe| recipe.slab as usize)
    }

    /// How far a pixel's result looks along each axis: every layer reads the one before, one dilation away.
    pub fn reach(&self) -> i64 {
        self.model.network().block.dilations.iter().sum()
    }

    /// `None` for a regression.
    pub fn largest_label(&self) -> Option<f64> {
        self.labels.as_ref().map(|labels| labels.max().double_value(&[]))
    }

    pub fn result_channels(&self) -> i64 {
        if self.labels.is_some() { 1 } else { self.model.network().bias.size()[0] }
    }

    /// A bound on a forward pass: the block's channels, the last layer's copy of them, and the scalings' products.
    pub fn bytes_per_pixel(&self) -> f64 {
        let (network, inputs) = (self.model.network(), self.channels * self.slab() as i64);
        let (outputs, all) = (network.weight.size()[0], network.weight.size()[1]);
        let scaled = if self.labels.is_some() { 0 } else { outputs };
        4.0 * (2 * all + inputs * (inputs + 2) + scaled * scaled + 3 * outputs + 32) as f64
    }

    /// From `[C, (D,) H, W]` on the device to the same with the results' channels, or with the labels.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.model.f_forward(&x.unsqueeze(0))?.squeeze_dim(0);
        Ok(if let Some(labels) = &self.labels { labels.f_take(&y.f_argmax(0, true)?)? } else { y })
    }
}
