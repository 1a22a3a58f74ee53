//! A run's whole state as one safetensors file. `docs/training.md` gives the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use tch::{Device, Tensor};

use super::Optimizer;
use crate::sys::ffi::{kind_code, swap_generator};
use crate::{Error, Result};

/// Before the name of everything but the variables.
pub const PREFIX: &str = "tch_ops.";
const VERSION: i64 = 1;

type Tensors = BTreeMap<String, Tensor>;

fn own(name: &str) -> String {
    format!("{PREFIX}{name}")
}

/// CRC-32 of each tensor's name, type, sizes and data, in the names' order.
fn checksum(tensors: &Tensors) -> Result<i64> {
    let mut crc = flate2::Crc::new();
    for (name, tensor) in tensors {
        let mut data = vec![0; tensor.numel() * tensor.kind().elt_size_in_bytes()];
        tensor.f_copy_data_u8(&mut data, tensor.numel())?;
        crc.update(name.as_bytes());
        let numbers = [kind_code(tensor.kind())?.into()].into_iter().chain(tensor.size());
        numbers.for_each(|number: i64| crc.update(&number.to_le_bytes()));
        crc.update(&data);
    }
    Ok(crc.sum().into())
}

/// The file's tensors without its version and checksum, which are checked.
fn read(path: &Path) -> Result<Tensors> {
    File::open(path).map_err(Error::new)?;
    let tensors = Tensor::read_safetensors(path).map_err(|cause| {
        Error::new(format_args!("it is damaged, cut short or not a checkpoint ({cause})"))
    })?;
    let mut tensors: Tensors = tensors.into_iter().collect();
    let mut number = |name| tensors.remove(&own(name)).and_then(|tensor| i64::try_from(tensor).ok());
    match (number("version"), number("checksum")) {
        (None, None) => Err(Error::new("it holds no optimiser; `VarStore::load` reads plain variables")),
        (Some(version), _) if version > VERSION => {
            Err(Error::new(format_args!("it has version {version}, and this tch-ops reads up to {VERSION}")))
        }
        (Some(VERSION), Some(sum)) if sum == checksum(&tensors)? => Ok(tensors),
        _ => Err(Error::new("it is damaged: its checksum is wrong")),
    }
}

/// Whoever opens `path`, also after a power cut, finds the old file or the new one.
fn replace(path: &Path, suffix: &str, tensors: Tensors) -> anyhow::Result<()> {
    let mut partial = path.as_os_str().to_owned();
    partial.push(suffix);
    let write = || {
        Tensor::write_safetensors(&Vec::from_iter(tensors), &partial)?;
        File::open(&partial)?.sync_all()?;
        Ok(fs::rename(&partial, path)?)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn describe(tensor: &Tensor) -> String {
    format!("{:?} {:?}", tensor.kind(), tensor.size())
}

impl Optimizer {
    /// What a checkpoint is copied from and to. The step count and the learning rates are copies themselves.
    fn state(&mut self) -> Result<Tensors> {
        self.follow_store()?;
        let mut state = self.variables();
        if let Some(name) = state.keys().find(|name| name.starts_with(PREFIX)) {
            return Err(Error::new(format_args!(
                "the variable `{name}` has a name that checkpoints reserve"
            )));
        }
        for parameter in &self.parameters {
            let moments = parameter.moments.iter().map(|(slot, tensor)| (*slot, tensor));
            for (slot, tensor) in moments.chain([("updates", &parameter.updates)]) {
                state.insert(own(&format!("{slot}.{}", parameter.name)), tensor.shallow_clone());
            }
        }
        for (number, group) in &self.groups {
            state.insert(own(&format!("learning_rate.{number}")), group.method.learning_rate.into());
        }
        state.insert(own("steps"), (self.steps as i64).into());
        state.insert(own("loss_scale"), self.scaler.scale.shallow_clone());
        state.insert(own("loss_scale_streak"), self.scaler.streak.shallow_clone());
        Ok(state)
    }

    fn generators(&self) -> impl Iterator<Item = (String, Device)> + use<> {
        let gpu = self.device.is_cuda().then(|| (own("generator.cuda"), self.device));
        [(own("generator.cpu"), Device::Cpu)].into_iter().chain(gpu)
    }

    /// Writes all variables, the optimiser's state, the step count, the learning rates and libtorch's random
    /// generators. An earlier file stays whole until the new one is.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut save = || {
            let on_cpu =
                |(name, tensor): (_, Tensor)| Ok((name, tensor.f_to_device(Device::Cpu)?.f_contiguous()?));
            let mut tensors: Tensors = self.state()?.into_iter().map(on_cpu).collect::<Result<_>>()?;
            // The copies have waited for the last step. If a rank failed in it, they hold rubbish.
            let collective = self.reducer.as_ref().map(|reducer| &reducer.collective);
            collective.map_or(Ok(()), |collective| collective.check())?;
            for (name, device) in self.generators() {
                tensors.insert(name, swap_generator(device, None)?);
            }
            tensors.extend([(own("checksum"), checksum(&tensors)?.into()), (own("version"), VERSION.into())]);
            let suffix =
                collective.map_or(".partial".into(), |collective| format!(".partial{}", collective.rank()));
            Ok(replace(path, &suffix, tensors)?)
        };
        save().map_err(|error: Error| error.within(&format!("cannot save {}", path.display())))
    }

    fn restore(&mut self, path: &Path) -> Result<()> {
        let (mut stored, state) = (read(path)?, self.state()?);
        let generators: Tensors = ["generator.cpu", "generator.cuda"]
            .into_iter()
            .filter_map(|name| stored.remove_entry(&own(name)))
            .collect();
        // Variables first: with another model, the optimiser's state differs as well.
        let mut names: Vec<_> = state.keys().chain(stored.keys()).collect();
        names.sort_by_key(|name| name.starts_with(PREFIX));
        for name in names {
            let [here, there] =
                [&state, &stored].map(|tensors| tensors.get(name).map_or("absent".into(), describe));
            if here != there {
                let other = if name.starts_with(PREFIX) { "optimiser" } else { "model" };
                return Err(Error::new(format_args!(
                    "it belongs to another {other}: `{name}` is {there} in the file, and {here} here"
                )));
            }
        }

        // libtorch may refuse a generator's state, so these go first.
        let cpu_before = swap_generator(Device::Cpu, None)?;
        for (name, device) in self.generators() {
            let _ = swap_generator(device, generators.get(&name))
                .inspect_err(|_| drop(swap_generator(Device::Cpu, Some(&cpu_before))))?;
        }
        for (name, mut tensor) in state {
            tensor.f_copy_(&stored[&name])?;
        }
        for (number, group) in &mut self.groups {
            group.set_learning_rate(stored[&own(&format!("learning_rate.{number}"))].f_double_value(&[])?)?;
        }
        self.steps = stored[&own("steps")].f_int64_value(&[])? as u64;
        Ok(())
    }

    /// Puts back all that [`save`](Self::save) wrote, in place, on any device. Settings other than the learning rates
    /// stay this optimiser's. A file that is damaged or does not fit is an error, and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.restore(path).map_err(|error| error.within(&format!("cannot load {}", path.display())))
    }
}
