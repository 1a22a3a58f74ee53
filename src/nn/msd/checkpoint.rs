//! Builds a model from a checkpoint alone.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use tch::Tensor;
use tch::nn::Path;

use super::models::{MsdRegression, MsdSegmentation, Scaling, f_msd_regression, f_msd_segmentation};
use super::{MsdConfig, MsdNetwork, f_msd_network};
use crate::nn::{build, modules, panicking};
use crate::optim::CHECKPOINT_PREFIX;
use crate::{Error, Result};

/// Whichever model a checkpoint holds.
#[derive(Debug)]
#[non_exhaustive]
pub enum MsdModel {
    /// A bare network.
    Network(MsdNetwork),
    /// A regression model.
    Regression(MsdRegression),
    /// A segmentation model.
    Segmentation(MsdSegmentation),
}

impl MsdModel {
    /// The model's own forward pass.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Network(model) => model.f_forward(x),
            Self::Regression(model) => model.f_forward(x),
            Self::Segmentation(model) => model.f_forward(x),
        }
    }

    /// The network inside it.
    pub fn network(&self) -> &MsdNetwork {
        match self {
            Self::Network(network)
            | Self::Regression(MsdRegression { network, .. })
            | Self::Segmentation(MsdSegmentation { network, .. }) => network,
        }
    }

    fn scalings(&self) -> Vec<&Scaling> {
        match self {
            Self::Network(_) => vec![],
            Self::Regression(model) => vec![&model.scale_in, &model.scale_out],
            Self::Segmentation(model) => vec![&model.scale_in],
        }
    }
}

modules!(MsdModel);

/// A checkpoint's tensors that have not yet been given a place.
struct Stored(BTreeMap<String, Tensor>);

impl Stored {
    fn sizes(&self, name: &str) -> Result<Vec<i64>> {
        self.0
            .get(name)
            .map(Tensor::size)
            .ok_or_else(|| Error::new(format_args!("the tensor `{name}` is missing")))
    }

    /// Axes of size 1 at the end may differ, as they do between 1x1 convolutions of different ranks.
    fn take(&mut self, name: &str, expected: &[i64]) -> Result<Tensor> {
        let sizes = self.sizes(name)?;
        let size = |sizes: &[i64], axis: usize| sizes.get(axis).copied().unwrap_or(1);
        let fits =
            (0..sizes.len().max(expected.len())).all(|axis| size(&sizes, axis) == size(expected, axis));
        match self.0.remove(name) {
            Some(tensor) if fits && tensor.is_floating_point() => Ok(tensor),
            Some(tensor) if fits => {
                Err(Error::new(format_args!("the tensor `{name}` has the type {:?}", tensor.kind())))
            }
            _ => Err(Error::new(format_args!(
                "the tensor `{name}` has the shape {sizes:?}, expected {expected:?}"
            ))),
        }
    }

    /// The configuration, and the input and output channels, of the network under `prefix`.
    fn measure(&self, prefix: &str) -> Result<(MsdConfig, i64, i64)> {
        let name = format!("{prefix}msd_block.weight0");
        let first = self.sizes(&name)?;
        let (&[width @ (1..), inputs @ (1..), ..], 4 | 5) = (&first[..], first.len()) else {
            return Err(Error::new(format_args!(
                "the tensor `{name}` has the shape {first:?}, expected [width, channels, 3, 3(, 3)]"
            )));
        };
        let length = |name: &str, axis: usize| {
            self.sizes(&format!("{prefix}{name}")).map(|sizes| sizes.get(axis).copied().unwrap_or(0))
        };
        let (slots, all_channels) = (length("msd_block.bias", 0)?, length("final_layer.linear.weight", 1)?);
        // Three things tell the depth. Where one disagrees, the error should name that one.
        let weights = self.0.keys().filter(|key| key.starts_with(&name[..name.len() - 1])).count() as i64;
        let depth = if slots > 0 && slots + inputs == all_channels { slots / width } else { weights };
        let config = MsdConfig { depth, width, dimensions: first.len() - 2, ..Default::default() };
        Ok((config, inputs, length("final_layer.linear.weight", 0)?))
    }
}

fn load(path: &Path, file: &std::path::Path, dilations: Option<&[i64]>) -> Result<MsdModel> {
    let mut stored = Stored(Tensor::read_safetensors(file)?.into_iter().collect());
    let own =
        stored.0.get(&format!("{CHECKPOINT_PREFIX}msd.dilations")).map(Vec::<i64>::try_from).transpose()?;
    stored.0.retain(|name, _| !name.starts_with(CHECKPOINT_PREFIX));
    let has_block =
        |prefix: &&str| stored.0.keys().any(|name| name.starts_with(&format!("{prefix}msd_block.")));
    let prefix = ["1.0.", "1.", ""]
        .into_iter()
        .find(has_block)
        .ok_or_else(|| Error::new("no tensor is named `msd_block.*`"))?;
    let (mut config, inputs, outputs) = stored.measure(prefix)?;
    if let (Some(own), Some(given)) = (&own, dilations) {
        let of_layers = |dilations: &[i64]| {
            dilations.iter().copied().cycle().take(config.depth as usize).collect::<Vec<_>>()
        };
        if of_layers(own) != of_layers(given) {
            return Err(Error::new(format_args!("it was trained with the dilations {own:?}, not {given:?}")));
        }
    }
    config.dilations = own.or(dilations.map(<[i64]>::to_vec)).unwrap_or(config.dilations);

    // Everything is checked before the first variable is made.
    let (MsdConfig { depth, width, dimensions, .. }, mut values) = (config.clone(), vec![]);
    for layer in 0..depth {
        let shape = [width, inputs + layer * width, 3, 3, 3];
        values.push(stored.take(&format!("{prefix}msd_block.weight{layer}"), &shape[..2 + dimensions])?);
    }
    values.push(stored.take(&format!("{prefix}msd_block.bias"), &[depth * width])?);
    values.push(
        stored.take(&format!("{prefix}final_layer.linear.weight"), &[outputs, inputs + depth * width, 1])?,
    );
    values.push(stored.take(&format!("{prefix}final_layer.linear.bias"), &[outputs])?);
    let scalings = match prefix {
        "" => 0,
        "1.0." => 1,
        _ => 2,
    };
    for (name, channels) in &[("0", inputs), ("2", outputs)][..scalings] {
        values.push(
            stored.take(&format!("{name}.weight"), &[*channels, *channels, 1, 1, 1][..2 + dimensions])?,
        );
        values.push(stored.take(&format!("{name}.bias"), &[*channels])?);
    }
    if let Some(name) = stored.0.keys().next() {
        return Err(Error::new(format_args!("the tensor `{name}` belongs to no part of the model")));
    }

    let model = match scalings {
        0 => MsdModel::Network(f_msd_network(path, inputs, outputs, config)?),
        1 => MsdModel::Segmentation(f_msd_segmentation(path, inputs, outputs, config)?),
        _ => MsdModel::Regression(f_msd_regression(path, inputs, outputs, config)?),
    };
    let network = model.network();
    let variables = network.block.weights.iter().chain([&network.block.bias, &network.weight, &network.bias]);
    let scalings = model.scalings().into_iter().flat_map(|scaling| [&scaling.weight, &scaling.bias]);
    for (variable, value) in variables.chain(scalings).zip(values) {
        variable.f_detach()?.f_copy_(&value.f_reshape(variable.size())?)?;
    }
    Ok(model)
}

/// Builds the model that a safetensors file holds, with its values. `scripts/convert_checkpoint.py` makes such a
/// file from a PyTorch checkpoint.
///
/// Depth, width, channels and dimensions come from the tensors. Only the checkpoints of `tch-msd train` store their
/// dilations, and refuse others. For the rest `None` means 1 to 10, and other ones than in training give wrong results
/// without any error.
pub fn f_load_msd<'a>(
    path: impl Borrow<Path<'a>>,
    file: &std::path::Path,
    dilations: Option<&[i64]>,
) -> Result<MsdModel> {
    build(&format!("cannot load {}", file.display()), || load(path.borrow(), file, dilations))
}
panicking!(load_msd = f_load_msd(file: &std::path::Path, dilations: Option<&[i64]>) -> MsdModel);
