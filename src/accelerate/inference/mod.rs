//! Inference on a TorchScript file. `docs/torchscript.md` is the guide.

mod ending;
mod patterns;
mod replays;
mod routed_conv;
mod routed_conv_norm;
mod routed_map;
mod routed_mean;
mod routed_norm;

use std::borrow::Borrow;
use std::fmt;
use std::path::Path;
use std::sync::OnceLock;

use replays::Replays;
use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::cuda::Graph;
use crate::dispatch::ScriptModule;
use crate::error::require;
use crate::tensor::layout::Layout;

/// The private operators that a rewritten model calls.
fn register_routed() -> Result<()> {
    static REGISTERED: OnceLock<Result<()>> = OnceLock::new();
    let definitions = [
        &routed_conv::DEFINITION,
        &routed_conv_norm::DEFINITION,
        &routed_map::DEFINITION,
        &routed_mean::DEFINITION,
        &routed_norm::DEFINITION,
    ];
    REGISTERED.get_or_init(|| definitions.into_iter().try_for_each(|own| own.register().map(drop))).clone()
}

/// The settings of an [`InferenceModel`].
#[derive(Debug, Clone)]
pub struct InferenceOptions {
    device: Device,
    kind: Option<Kind>,
    channels_last: bool,
    graphs: usize,
}

impl InferenceOptions {
    /// In the file's types and layout, on this device.
    pub fn new(device: Device) -> Self {
        Self { device, kind: None, channels_last: false, graphs: 8 }
    }

    /// The floating type of the model's variables and inputs.
    #[must_use]
    pub fn kind(self, kind: Kind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Whether images, volumes and the weights of their convolutions are channels-last: not by default.
    #[must_use]
    pub fn channels_last(self, channels_last: bool) -> Self {
        Self { channels_last, ..self }
    }

    /// For how many input shapes a CUDA graph is kept: 8 by default. Each holds the memory of a whole call.
    #[must_use]
    pub fn graphs(self, graphs: usize) -> Self {
        Self { graphs, ..self }
    }
}

/// A scripted or traced model, made ready for inference: frozen, its batch norms folded, its convolutions, norms,
/// means and gates rewritten, and on a GPU replayed as a CUDA graph. Threads may share it. Printing it lists what
/// was rewritten.
///
/// ```no_run
/// use tch::{Device, Kind, Tensor};
/// use tch_ops::{InferenceModel, InferenceOptions};
/// let options = InferenceOptions::new(Device::Cuda(0)).kind(Kind::Half).channels_last(true);
/// let model = InferenceModel::load("resnet18.pt", options)?;
/// let logits = &model.forward(&[Tensor::zeros([1, 3, 224, 224], tch::kind::FLOAT_CPU)])?[0];
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct InferenceModel {
    // Before the module, whose constants the graphs read.
    replays: Option<Replays>,
    module: ScriptModule,
    options: InferenceOptions,
    rewrites: patterns::Found,
}

impl InferenceModel {
    /// Loads a file that `torch.jit.save` or `CModule::save` wrote, and puts it in evaluation mode.
    pub fn load(path: impl AsRef<Path>, options: InferenceOptions) -> Result<Self> {
        let path = path.as_ref();
        Self::prepare(path, options).map_err(|error| error.within(&format!("cannot load {}", path.display())))
    }

    fn prepare(path: &Path, options: InferenceOptions) -> Result<Self> {
        let InferenceOptions { device, kind, channels_last, graphs } = options;
        let is_floating =
            matches!(kind, None | Some(Kind::Float | Kind::Double | Kind::Half | Kind::BFloat16));
        require!(is_floating, "kind", "Float, Double, Half or BFloat16", format_args!("{kind:?}"));
        crate::ops::register_all()?;
        register_routed()?;
        let mut module = ScriptModule::load(path, device, kind, channels_last)?;
        let rewrites = patterns::rewrite(&mut module)?;
        // A replay would not change the model's state on the host.
        let replays =
            (device.is_cuda() && graphs > 0 && !module.has_state).then(|| Replays::new(device, graphs));
        Ok(Self { replays, module, options, rewrites })
    }

    fn converted(&self, input: &Tensor) -> Result<Tensor> {
        require!(input.defined(), "inputs", "tensors", "an undefined one");
        let InferenceOptions { device, kind, channels_last, .. } = self.options;
        let kind = kind.filter(|_| input.is_floating_point()).map_or_else(|| input.f_kind(), Ok)?;
        let layout = if channels_last && matches!(input.dim(), 4 | 5) {
            Layout::ChannelsLast
        } else {
            Layout::Contiguous
        };
        layout.dense(&input.f_detach()?.f_to_device_(device, kind, false, false)?)
    }

    /// Runs the model on tensors from any device, which get the options' device, type and layout.
    ///
    /// It gives every tensor that the model returns, with tuples, lists and dictionaries flattened in order. They have
    /// no gradient, and no later call changes them.
    pub fn forward<T: Borrow<Tensor>>(&self, inputs: &[T]) -> Result<Vec<Tensor>> {
        let inputs = inputs.iter().map(|input| self.converted(input.borrow())).collect::<Result<Vec<_>>>()?;
        match &self.replays {
            Some(replays) if !Graph::is_capturing() => replays.run(&inputs, |inputs| self.module.run(inputs)),
            _ => self.module.run(&inputs),
        }
    }
}

impl fmt::Display for InferenceModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rewrote {} patterns", self.rewrites.iter().map(|(_, count)| count).sum::<usize>())?;
        self.rewrites.iter().try_for_each(|(form, count)| write!(f, "\n{count:5}x  {form}"))
    }
}
