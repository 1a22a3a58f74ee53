//! The GEMM under `matmul` and the convolutions. `plain` takes vectors and small matrices, `wgmma` what TMA can
//! address, and `gather` the rest.

mod gather;
mod index;
mod matmul;
mod plain;
mod problem;
mod split_k;
mod wgmma;

use std::ffi::c_void;
use std::{fmt, ptr};

use gather::GatherConfig;
pub use index::{Digit, Index};
pub use matmul::{best_config, matmul};
use plain::{PlainConfig, PlainProblem};
pub use problem::{GemmProblem, Image, Operand, Output};
pub use split_k::SplitK;
use tch::Tensor;
use wgmma::WgmmaConfig;

use super::choice::{Configs, Problem, choose};
use super::target::Target;
use crate::Result;
use crate::sys::abi::epilogue::Epilogue;

/// The memory of a problem.
#[derive(Clone, Copy)]
pub struct GemmData<'a> {
    pub a: *mut c_void,
    pub b: *mut c_void,
    pub out: *mut c_void,
    /// May be null.
    pub bias: *mut c_void,
    pub relu: bool,
    /// With shifts: dense, as `[channel][y, x]`.
    pub distances: *const i64,
    /// A tensor to allocate beside.
    pub like: &'a Tensor,
    pub target: &'a Target,
}

impl<'a> GemmData<'a> {
    pub fn new(tensors @ [like, ..]: [&'a Tensor; 3], target: &'a Target) -> Self {
        let [a, b, out] = tensors.map(Tensor::data_ptr);
        Self { a, b, out, bias: ptr::null_mut(), relu: false, distances: ptr::null(), like, target }
    }

    fn epilogue(&self, [bias_m, bias_n, bias_batch]: [i32; 3]) -> Epilogue {
        Epilogue { bias: self.bias, bias_m, bias_n, bias_batch, relu: self.relu.into() }
    }

    /// Calls `launch(output, epilogue)`: on the output itself, or with split-K on partial sums, which are then added.
    ///
    /// # Safety
    /// The output and the bias are memory of the target's device, type and stream.
    unsafe fn write(
        &self,
        split_k: Option<&SplitK>,
        bias_strides: [i32; 3],
        launch: impl FnOnce(*mut c_void, Epilogue) -> Result<()>,
    ) -> Result<()> {
        let epilogue = self.epilogue(bias_strides);
        let Some(split_k) = split_k else { return launch(self.out, epilogue) };
        let first_stage = |partials| launch(partials, Epilogue::default());
        // SAFETY: the caller vouches for both.
        unsafe { split_k.run(self.like, self.out, epilogue, self.target, first_stage) }
    }
}

pub enum GemmConfig {
    Wgmma(Box<WgmmaConfig>),
    /// A launch for each index of the first batch axis.
    WgmmaLoop(Box<WgmmaConfig>),
    Gather(Box<GatherConfig>),
    Plain(Box<PlainConfig>),
}

impl fmt::Display for GemmConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wgmma(config) => write!(f, "gemm wgmma {config}"),
            Self::WgmmaLoop(config) => write!(f, "gemm wgmma-loop {config}"),
            Self::Gather(config) => write!(f, "gemm {config}"),
            Self::Plain(config) => write!(f, "gemm {config}"),
        }
    }
}

impl Problem for GemmProblem {
    type Config = GemmConfig;

    fn configs(&self, list: &mut Configs<GemmConfig>) {
        self.offer_plain(list, true);
        let needs = [
            (self.machine.has_wgmma, "Hopper, and a build for sm_90a"),
            (self.machine.has_tensor_cores(), "halves or TF32"),
            (self.shift_border.is_none(), "an image that is not shifted"),
            (!self.is_tiny(), "more than 4,096 multiply-adds"),
        ];
        if list.admits("gemm wgmma", needs) {
            const REASON: &str = "TMA can address it, and this tile has the fewest estimated cycles";
            let mut whole = WgmmaConfig::all(self).peekable();
            if list.admits(
                "gemm wgmma",
                [(whole.peek().is_some(), "addresses and strides that TMA takes, in multiples of 16 bytes")],
            ) {
                list.offer(whole.map(Box::new).map(GemmConfig::Wgmma), REASON);
            } else if let Some(one) = self.one_of_batch() {
                let configs = WgmmaConfig::all(&one).map(Box::new).map(GemmConfig::WgmmaLoop);
                list.offer(configs, "TMA has no axis left for the batch, whose GEMMs are few or long");
            }
        }
        for (math, reason) in gather::maths(self) {
            list.offer(
                std::iter::once_with(|| GemmConfig::Gather(Box::new(GatherConfig::new(self, math)))),
                reason,
            );
        }
        self.offer_plain(list, false);
    }
}

impl GemmProblem {
    /// Offers the configs of `plain` that come before the tiled ones, or else those that come after.
    fn offer_plain(&self, list: &mut Configs<GemmConfig>, are_best: bool) {
        let Some(plain) = PlainProblem::of(self) else { return };
        let (boxed, reason) = (
            |config| GemmConfig::Plain(Box::new(config)),
            |best| if are_best { best } else { "it is made for smaller matrices" },
        );
        if plain.suits_vector() == (true, are_best) {
            list.offer(
                plain.vector_configs().map(boxed),
                reason("one operand has so few rows that the other is only streamed"),
            );
        }
        if plain.suits_small() == (true, are_best) {
            list.offer(
                plain.small_config().map(boxed),
                reason("large tiles would be mostly empty, or too few"),
            );
        }
    }

    /// With the alignment of these addresses of `a`, `b` and `out`.
    fn at(self, addresses: [*mut c_void; 3]) -> Self {
        Self { offsets: addresses.map(|address| address.addr() as i64 % 16), ..self }
    }

    /// # Safety
    /// Every element that the indices reach is memory of the target's device, type and stream.
    pub unsafe fn run(mut self, data: GemmData) -> Result<()> {
        self = self.at([data.a, data.b, data.out]);
        let advanced = |index: i64| {
            let [a, b, out] = [(data.a, self.a.batch), (data.b, self.b.batch), (data.out, self.out.batch)]
                .map(|(address, strides)| self.machine.advance(address, index * strides[0]));
            let by_bias = if data.bias.is_null() { 0 } else { index * i64::from(self.bias_strides[2]) };
            GemmData { a, b, out, bias: self.machine.advance(data.bias, by_bias), ..data }
        };
        // SAFETY: each config reads and writes what the caller vouches for.
        unsafe {
            match &*choose(&self)? {
                GemmConfig::Wgmma(config) => config.launch(data),
                GemmConfig::WgmmaLoop(config) => {
                    (0..self.batch[0]).try_for_each(|index| config.launch(advanced(index)))
                }
                GemmConfig::Gather(config) => config.launch(&self, data),
                GemmConfig::Plain(config) => config.launch(data),
            }
        }
    }

    /// TMA has no axis left for the groups of a convolution, and split-K has none for a batch. A launch for each GEMM
    /// pays if there are few, or if each takes longer than its launches.
    fn one_of_batch(&self) -> Option<Self> {
        let [m, n, k] = self.mnk();
        let pays = self.batch[0] > 1
            && m.min(n) >= 64
            && (self.batch[0] <= 4 || (m * n).saturating_mul(k) >= 1 << 28);
        let is_aligned = |strides: [i64; 2]| strides[0] % self.machine.vector() == 0;
        let mut one = Self { batch: [1, self.batch[1]], ..*self };
        one.bias_strides[2] = 0;
        // Some of the outputs are then unaligned, so none is stored by TMA.
        one.offsets[2] |= i64::from(!is_aligned(self.out.batch));
        (pays && is_aligned(self.a.batch) && is_aligned(self.b.batch)).then_some(one)
    }
}
