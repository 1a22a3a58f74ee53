//! The GEMM under `matmul` and the convolutions. `plain` takes vectors and small matrices, `skinny` few tiles,
//! `wgmma` what TMA can address, as it is or once `padded`, and `gather` the rest.

mod gather;
mod index;
mod k_major;
mod matmul;
mod padded;
mod plain;
mod problem;
mod skinny;
mod split_k;
mod wgmma;

use std::cell::Cell;
use std::ffi::c_void;
use std::{fmt, ptr};

use gather::GatherConfig;
pub use index::{Digit, Index};
use k_major::KMajorConfig;
pub use matmul::{best_config, matmul};
pub use padded::NARROWEST_PADDED;
use padded::PaddedConfig;
use plain::{PlainConfig, PlainProblem};
pub use problem::{GemmProblem, Image, Operand, Output};
use skinny::SkinnyConfig;
pub use split_k::SplitK;
use tch::Tensor;
pub use wgmma::SHORTEST_RUN;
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
    /// The problem has its strides.
    pub epilogue: Epilogue,
    /// A config that can do so on the way leaves partial sums of each column's results and of their squares here, in f64
    /// as `[split][N][2]`.
    pub sums: Option<&'a Cell<Option<Tensor>>>,
    /// With shifts: dense, as `[channel][y, x]`.
    pub distances: *const i64,
    /// Whether a launch has come since `a` and `b` were written, so that their loads need not wait for the last one to end.
    /// A launch that itself loaded early does not count.
    pub loads_early: bool,
    /// A tensor to allocate beside.
    pub like: &'a Tensor,
    pub target: &'a Target,
}

impl<'a> GemmData<'a> {
    pub fn new(tensors @ [like, ..]: [&'a Tensor; 3], target: &'a Target) -> Self {
        let [a, b, out] = tensors.map(Tensor::data_ptr);
        Self {
            a,
            b,
            out,
            epilogue: Epilogue::default(),
            sums: None,
            distances: ptr::null(),
            loads_early: false,
            like,
            target,
        }
    }

    fn epilogue(&self, [bias_m, bias_n, bias_batch]: [i32; 3]) -> Epilogue {
        Epilogue { bias_m, bias_n, bias_batch, ..self.epilogue }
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
    Skinny(Box<SkinnyConfig>),
    Padded(Box<PaddedConfig>),
    KMajor(Box<KMajorConfig>),
}

impl fmt::Display for GemmConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wgmma(config) => write!(f, "gemm wgmma {config}"),
            Self::WgmmaLoop(config) => write!(f, "gemm wgmma-loop {config}"),
            Self::Gather(config) => write!(f, "gemm {config}"),
            Self::Plain(config) => write!(f, "gemm {config}"),
            Self::Skinny(config) => write!(f, "gemm {config}"),
            Self::Padded(_) => f.write_str("gemm padded"),
            Self::KMajor(_) => f.write_str("gemm k-major"),
        }
    }
}

impl Problem for GemmProblem {
    type Config = GemmConfig;

    fn configs(&self, list: &mut Configs<GemmConfig>) {
        const LARGER: &str = "it is made for smaller matrices";
        const EMPTY: &str = "large tiles would be mostly empty, or too few";
        let (plain, boxed) = (PlainProblem::of(self), |config| GemmConfig::Plain(Box::new(config)));
        let (has_vector, is_vector_best) = plain.map_or((false, false), |plain| plain.suits_vector());
        let (beats_wgmma, beats_gather) = plain.map_or((false, false), |plain| plain.suits_small());
        let vector = || plain.iter().flat_map(PlainProblem::vector_configs).map(boxed);
        let small = || plain.iter().filter_map(PlainProblem::small_config).map(boxed);

        if has_vector && is_vector_best {
            list.offer(
                vector(),
                "one operand has so few rows, or both so few values, that tiles would not pay",
            );
        }
        list.offer(plain.iter().filter_map(PlainProblem::tiny_config).map(boxed), "each matrix fits a warp");
        if beats_wgmma {
            list.offer(small(), EMPTY);
        }
        let is_skinny_best = skinny::is_best(self);
        if is_skinny_best {
            self.offer_skinny(list, EMPTY);
        }
        let k_major = |is_wanted: fn(&Self, usize) -> bool| {
            std::iter::once_with(move || KMajorConfig::new(self, is_wanted))
                .flatten()
                .map(Box::new)
                .map(GemmConfig::KMajor)
        };
        list.offer(
            k_major(k_major::pays),
            "each value is used so often that a transposed copy repays itself",
        );
        let has_tma = self.offer_wgmma(list);
        let [m, n, _] = self.mnk();
        let pads = !has_tma && m.min(n) >= NARROWEST_PADDED;
        // `small` has no tensor cores.
        let is_padded_first =
            pads && self.machine.has_tensor_cores() && m.min(n) >= 64 && self.products() > 1 << 23;
        if beats_gather && !beats_wgmma && !is_padded_first {
            list.offer(small(), EMPTY);
        }
        if pads {
            let padded = std::iter::once_with(|| PaddedConfig::new(self)).flatten();
            list.offer(
                padded.map(Box::new).map(GemmConfig::Padded),
                "wgmma repays copies whose lines are aligned",
            );
        }
        if beats_gather && !beats_wgmma && is_padded_first {
            list.offer(small(), EMPTY);
        }
        for (math, reason) in gather::maths(self) {
            list.offer(
                std::iter::once_with(|| GemmConfig::Gather(Box::new(GatherConfig::new(self, math)))),
                reason,
            );
        }
        if plain.is_some() && !(0..2).any(|operand| k_major::pays(self, operand)) {
            list.offer(k_major(|_, _| true), "it is made for larger matrices");
        }
        if !is_skinny_best {
            self.offer_skinny(list, LARGER);
        }
        if has_vector && !is_vector_best {
            list.offer(vector(), LARGER);
        }
        if !beats_gather && !beats_wgmma {
            list.offer(small(), LARGER);
        }
    }
}

impl GemmProblem {
    fn offer_skinny(&self, list: &mut Configs<GemmConfig>, reason: &'static str) {
        let needs = [
            (self.machine.element_bytes() == 2, "halves"),
            (self.shift_border.is_none(), "an image that is not shifted"),
        ];
        if list.admits("gemm skinny", needs) {
            let configs = SkinnyConfig::all(self);
            list.can_run("gemm skinny", [(!configs.is_empty(), "small operands in aligned vectors")]);
            list.offer(configs.into_iter().map(Box::new).map(GemmConfig::Skinny), reason);
        }
    }

    /// Returns false if TMA was asked for the operands, and cannot address them.
    fn offer_wgmma(&self, list: &mut Configs<GemmConfig>) -> bool {
        let needs = [
            (self.machine.has_wgmma, "Hopper, and a build for sm_90a"),
            (self.suits_wgmma(), "halves, TF32, or f32 with a K of 128 or more"),
            (self.shift_border.is_none(), "an image that is not shifted"),
            (!self.is_tiny(), "more than 4,096 multiply-adds"),
        ];
        if !list.admits("gemm wgmma", needs) {
            return true;
        }
        let mut whole = WgmmaConfig::all(self).peekable();
        let has_tma = whole.peek().is_some();
        if list.admits(
            "gemm wgmma",
            [(has_tma, "addresses and strides that TMA takes, in multiples of 16 bytes")],
        ) {
            let reason = "TMA can address it, and this tile has the fewest estimated cycles";
            list.offer(whole.map(Box::new).map(GemmConfig::Wgmma), reason);
        } else if let Some(one) = self.one_of_batch() {
            let configs = WgmmaConfig::all(&one).map(Box::new).map(GemmConfig::WgmmaLoop);
            list.offer(configs, "TMA has no axis left for the batch, whose GEMMs are few or long");
        }
        has_tma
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
            let (mut epilogue, first_channel) = (data.epilogue, index * i64::from(self.bias_strides[2]));
            epilogue.norm.first_channel = first_channel;
            if !epilogue.bias.is_null() {
                epilogue.bias = self.machine.advance(epilogue.bias.cast_mut(), first_channel);
            }
            GemmData { a, b, out, epilogue, ..data }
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
                GemmConfig::Skinny(config) => config.launch(data),
                GemmConfig::Padded(config) => config.launch(data),
                GemmConfig::KMajor(config) => config.launch(data),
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
        (one.bias_strides[2], one.wants_sums) = (0, false);
        // Some of the outputs are then unaligned, so none is stored by TMA.
        one.offsets[2] |= i64::from(!is_aligned(self.out.batch));
        (pays && is_aligned(self.a.batch) && is_aligned(self.b.batch)).then_some(one)
    }
}
