//! Which kernels a call runs, and why; and how to make it run others. `docs/kernels.md` is the guide.
//!
//! The names of problems, configs and kernels are for people and tests. They change between releases.

use std::fmt;

use crate::cuda::Tf32;
pub use crate::kernels::inspection::Choice;
use crate::kernels::inspection::{self, Inspection, Step};
use crate::sys::abi::launch::Card;
use crate::{Error, Result};

/// Runs `work`, and says which kernels this crate's operators launched in it, and why.
///
/// It sees the calls of this thread, and the backward passes that they start.
///
/// ```
/// let x = tch::Tensor::ones([256, 256], (tch::Kind::Float, tch::Device::cuda_if_available()));
/// let (_y, explanation) = tch_ops::explain(|| tch_ops::f_matmul(&x, &x))?;
/// println!("{explanation}");
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn explain<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Explanation)> {
    Inspector::new().run(work)
}

/// Every instantiation of every kernel in this build, as [`Explanation::kernels`] names them.
pub fn compiled_kernels() -> Vec<String> {
    inspection::compiled_kernels()
}

/// A card to [simulate](Inspector::simulate).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gpu {
    /// An H100 SXM or an H200.
    H100,
    /// An A100.
    A100,
    /// An RTX 4090, which has the least shared memory of the supported cards.
    Rtx4090,
}

impl Gpu {
    pub(crate) fn card(self) -> Card {
        let (sms, kilobytes) = match self {
            Self::H100 => (132, 228),
            Self::A100 => (108, 164),
            Self::Rtx4090 => (128, 100),
        };
        let (shared_bytes_per_sm, shared_bytes_per_block) = (kilobytes << 10, (kilobytes - 1) << 10);
        Card { sms, shared_bytes_per_sm, shared_bytes_per_block, has_wgmma: (self == Self::H100).into() }
    }
}

/// [`explain`], with configs forced or a card simulated. One may run inside another.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Inspector {
    forced: Vec<String>,
    simulated: Option<(Gpu, Tf32)>,
}

impl Inspector {
    /// One that only watches.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs every problem that has a config of this name with that config. The first words of a name stand for the
    /// best config that starts with them. Where several names fit, the first one given holds.
    pub fn force(mut self, config: impl Into<String>) -> Self {
        self.forced.push(config.into());
        self
    }

    /// Chooses as that card would with those switches, and launches nothing, so it needs no GPU.
    ///
    /// The tensors must be on the CPU, which then computes the results as usual, or on Meta.
    pub fn simulate(mut self, gpu: Gpu, tf32: Tf32) -> Self {
        self.simulated = Some((gpu, tf32));
        self
    }

    /// Runs `work`. It is an error if a forced name fitted none of its problems.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Explanation)> {
        let mut inspection = Inspection {
            forced: self.forced.iter().map(|name| (name.clone(), false)).collect(),
            simulated: self.simulated.map(|(gpu, tf32)| (gpu.card(), tf32)),
            steps: vec![],
        };
        let value = inspection.during(work)?;
        let explanation = Explanation { steps: inspection.steps };
        let Some((name, _)) = inspection.forced.iter().find(|(_, has_served)| !has_served) else {
            return Ok((value, explanation));
        };
        let known: std::collections::BTreeSet<_> = explanation.choices().flat_map(Choice::configs).collect();
        Err(Error::argument(
            "config",
            format_args!("one that can run these calls, of {known:?}"),
            format_args!("{name:?}"),
        ))
    }
}

/// The choices and launches of some calls, in order. Its text is a report.
#[derive(Debug, Clone)]
pub struct Explanation {
    steps: Vec<Step>,
}

impl Explanation {
    /// Each problem, with its config. One config may pose further problems, as a convolution poses a GEMM.
    pub fn choices(&self) -> impl Iterator<Item = &Choice> {
        self.steps.iter().filter_map(|step| if let Step::Choice(choice) = step { Some(choice) } else { None })
    }

    /// The kernel of each launch. libtorch's own copies and fills are not among them.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        self.steps
            .iter()
            .filter_map(|step| if let Step::Launch(name) = step { Some(name.as_str()) } else { None })
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.steps.is_empty() {
            return writeln!(f, "no CUDA kernel of tch-ops ran");
        }
        self.steps.iter().try_for_each(|step| match step {
            Step::Choice(choice) => writeln!(f, "{choice}"),
            Step::Launch(kernel) => writeln!(f, "  launched {kernel}"),
        })
    }
}
