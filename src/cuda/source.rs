//! CUDA source, and what it is specialised on.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::sync::{Arc, LazyLock, Mutex};

use tch::{Device, Kind};

use super::{Kernel, Module, nvrtc, prepare};
use crate::error::require;
use crate::sys::lock;
use crate::{Error, Result};

/// The source of a kernel that is compiled at run time, with its constants and element type.
///
/// The kernel is `extern "C" __global__`. It can use the fixed-width integer types, `float16_t` and
/// `bfloat16_t` without any header. It can include `cuda_fp16.h`, CUB's block and warp headers, and libcu++.
///
/// ```no_run
/// use tch::{Device, Kind, Tensor};
/// use tch_ops::cuda::{Grid, KernelSource};
///
/// const SOURCE: &str = r#"
/// extern "C" __global__ void scale(scalar_t* x, int64_t count) {
///   int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
///   if (i < count) x[i] = acc_t(x[i]) * FACTOR;
/// }"#;
///
/// let x = Tensor::ones([1000], (Kind::BFloat16, Device::Cuda(0)));
/// let kernel = KernelSource::new("scale", SOURCE).element(x.kind()).int("FACTOR", 3).compile(x.device())?;
/// // SAFETY: `x` is contiguous, and has `count` elements of the type `scalar_t`.
/// unsafe { kernel.launch(Grid::covering(1000), &[(&x).into(), 1000i64.into()]) }?;
/// # Ok::<(), tch_ops::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[must_use]
pub struct KernelSource {
    name: String,
    code: Cow<'static, str>,
    element: Option<Kind>,
    /// Each constant's C++ type and value.
    constants: BTreeMap<String, (&'static str, String)>,
    options: Vec<String>,
    parameter_count: Option<usize>,
}

fn element_types(kind: Kind) -> Result<(&'static str, &'static str)> {
    Ok(match kind {
        Kind::Float => ("float", "float"),
        Kind::Double => ("double", "double"),
        Kind::Half => ("float16_t", "float"),
        Kind::BFloat16 => ("bfloat16_t", "float"),
        Kind::Bool => ("bool", "int64_t"),
        Kind::Uint8 => ("uint8_t", "int64_t"),
        Kind::Int8 => ("int8_t", "int64_t"),
        Kind::Int16 => ("int16_t", "int64_t"),
        Kind::Int => ("int32_t", "int64_t"),
        Kind::Int64 => ("int64_t", "int64_t"),
        other => {
            return Err(Error::argument(
                "element",
                "a real, integer or bool type",
                format_args!("{other:?}"),
            ));
        }
    })
}

impl KernelSource {
    /// The kernel called `name` in `code`.
    pub fn new(name: impl Into<String>, code: impl Into<Cow<'static, str>>) -> Self {
        Self {
            name: name.into(),
            code: code.into(),
            element: None,
            constants: BTreeMap::new(),
            options: vec![],
            parameter_count: None,
        }
    }

    /// Defines `scalar_t` as this type, and `acc_t` as the one to compute in: `float` for the halves.
    pub fn element(mut self, kind: Kind) -> Self {
        self.element = Some(kind);
        self
    }

    fn constant(mut self, name: &str, cpp_type: &'static str, value: String) -> Self {
        self.constants.insert(name.into(), (cpp_type, value));
        self
    }

    /// Defines a `constexpr` integer: an `int` if the value fits, else an `int64_t`.
    pub fn int(self, name: &str, value: i64) -> Self {
        let cpp_type = if i32::try_from(value).is_ok() { "int" } else { "int64_t" };
        self.constant(name, cpp_type, format!("int64_t({}ul)", value as u64))
    }

    /// Defines a `constexpr double` of exactly this value. Write `acc_t(NAME)` to keep arithmetic in `float`.
    pub fn float(self, name: &str, value: f64) -> Self {
        self.constant(name, "double", format!("__builtin_bit_cast(double, {}ul)", value.to_bits()))
    }

    /// Defines a `constexpr bool`.
    pub fn bool(self, name: &str, value: bool) -> Self {
        self.constant(name, "bool", value.to_string())
    }

    /// Passes an option to NVRTC, such as `--use_fast_math` or `-I/some/folder`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    fn full_text(&self) -> Result<String> {
        for name in self.constants.keys().chain([&self.name]) {
            let is_identifier = name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            require!(is_identifier, "name", "a C identifier", format_args!("{name:?}"));
        }
        let mut text = String::from(include_str!("prelude.cuh"));
        if let Some((scalar, accumulator)) = self.element.map(element_types).transpose()? {
            let _ = writeln!(text, "using scalar_t = {scalar};\nusing acc_t = {accumulator};");
        }
        for (name, (cpp_type, value)) in &self.constants {
            let _ = writeln!(text, "constexpr {cpp_type} {name} = {value};");
        }
        // The log then counts the lines of the caller's own text.
        Ok(text + "#line 1\n" + &self.code)
    }

    /// Otherwise the driver is asked for parameters until it refuses, which compute-sanitizer reports.
    pub(crate) fn parameter_count(self, count: usize) -> Self {
        Self { parameter_count: Some(count), ..self }
    }

    /// Machine code for a compute capability such as `(9, 0)`. It needs no GPU, so a test can check that a
    /// kernel compiles on any machine. A compile error holds NVRTC's log.
    pub fn cubin(&self, capability: (u32, u32)) -> Result<Vec<u8>> {
        let text = self.full_text()?;
        let compile = |options: &[String]| nvrtc::compile(&text, &self.name, capability, options);
        if !self.code.contains("include") {
            return compile(&self.options);
        }
        // libcu++ declares `int64_t` as `long long`, and a header that was written for `long` still compiles.
        let options =
            [self.options.clone(), nvrtc::include_options(), vec!["-DTCH_OPS_LONG_LONG".into()]].concat();
        compile(&options).or_else(|error| compile(&options[..options.len() - 1]).map_err(|_| error))
    }

    pub(crate) fn load(&self, device: Device) -> Result<Module> {
        Module::load(&self.name, prepare(device)?, self.parameter_count, |capability| self.cubin(capability))
    }

    /// Compiles and loads the kernel, once per source, constants, type and device: later calls are look-ups.
    /// Kernels stay loaded until the process ends.
    pub fn compile(&self, device: Device) -> Result<Kernel> {
        type Entry = Arc<Mutex<HashMap<i32, Kernel>>>;
        static CACHE: LazyLock<Mutex<HashMap<KernelSource, Entry>>> = LazyLock::new(Mutex::default);

        let index = prepare(device)?;
        let mut cache = lock(&CACHE);
        let entry =
            cache.get(self).cloned().unwrap_or_else(|| cache.entry(self.clone()).or_default().clone());
        // Only callers of the same kernel wait while it compiles.
        drop(cache);
        let mut kernels = lock(&entry);
        if let Some(kernel) = kernels.get(&index) {
            return Ok(*kernel);
        }
        let kernel = Kernel(Box::leak(Box::new(self.load(device)?)));
        kernels.insert(index, kernel);
        Ok(kernel)
    }
}
