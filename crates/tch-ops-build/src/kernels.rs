//! A user's folder of kernels, and the code that joins its launchers to Rust.

use std::env;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::abi::{Header, Launcher};
use crate::native::{Native, report, sources, write_if_changed};

/// A folder of CUDA files, with those below it.
///
/// Each `.cu` file is compiled. Each `.h` file declares structs and launchers for both languages, and becomes a Rust
/// module. `.cuh` files are left to C++. All can include `<tch_ops.cuh>`, CUB and libcu++.
#[derive(Debug, Clone)]
#[must_use]
pub struct Kernels {
    folder: PathBuf,
    flags: Vec<String>,
}

/// Exceptions stop in this function. Without CUDA it is never compiled.
fn entry_point(symbol: &str, namespace: &str, Launcher { name, params }: &Launcher) -> String {
    format!(
        r#"extern "C" char* {symbol}(const {namespace}::{params}* params, const tch_ops::Call* call) {{
  cudaGetLastError();  // an earlier error is not this launcher's
  try {{
    {namespace}::{name}(*params, *call);
    tch_ops::check(cudaGetLastError());
    return nullptr;
  }} catch (const std::exception& error) {{
    return strdup(error.what());
  }} catch (...) {{
    return strdup("unknown C++ exception");
  }}
}}
"#
    )
}

/// `symbol` is the entry point, or why there is none.
fn rust_function(symbol: Result<&str, &str>, module: &str, Launcher { name, params }: &Launcher) -> String {
    let body = match symbol {
        Ok(symbol) => format!(
            r#"unsafe extern "C" {{ fn {symbol}(_: &{params}, _: &::tch_ops::cuda::RawCall) -> *mut ::std::ffi::c_char; }}
    unsafe {{ ::tch_ops::cuda::RawCall::run("{module}::{name}", like, |call| {symbol}(params, call)) }}"#
        ),
        Err(reason) => format!(
            "let _ = (like, params); Err(::tch_ops::Error::new({:?}))",
            format!("{module}::{name} was built without CUDA: {reason}")
        ),
    };
    format!(
        "/// Runs the launcher on the device of `like`, and for its type.
///
/// # Safety
/// Each pointer is to memory of that device, with the type and extent that the kernels expect.
pub unsafe fn r#{name}(like: &::tch::Tensor, params: &{params}) -> ::tch_ops::Result<()> {{ {body} }}\n"
    )
}

impl Kernels {
    /// The folder is relative to the crate's.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), flags: vec![] }
    }

    /// Passes a flag to nvcc, such as `--use_fast_math` or `-Ithird_party`.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Compiles the files that changed, and links them. An error fails the build.
    ///
    /// Without nvcc the crate still builds, and each launcher returns an error that says why.
    pub fn compile(self) {
        report(self.try_compile());
    }

    fn try_compile(&self) -> Result<()> {
        println!("cargo::rerun-if-changed={}", self.folder.display());
        let (out, package) =
            (PathBuf::from(env::var("OUT_DIR")?), env::var("CARGO_PKG_NAME")?.replace('-', "_"));
        let torch_lib = env::var("DEP_TCH_OPS_LIBTORCH_LIB").context("add tch-ops to [dependencies]")?;
        // It is empty under rustdoc and clippy, which link nothing.
        let native = (!torch_lib.is_empty()).then(|| Native::new(&out, Path::new(&torch_lib))).transpose()?;
        let why_not =
            native.as_ref().map_or(Some("it was only checked"), |native| native.cuda.as_ref().err().copied());

        let (mut rust, mut cpp) =
            (String::new(), String::from("#include <cstring>\n#include <tch_ops.cuh>\n"));
        for path in sources(&self.folder, "h")? {
            let mut header = Header::read(&path, &self.folder)?;
            cpp += &header.check;
            for launcher in &header.launchers {
                let symbol = format!("{package}_{}_{}", header.module, launcher.name);
                cpp += &entry_point(&symbol, &header.namespace, launcher);
                header.items += &rust_function(why_not.map_or(Ok(&symbol), Err), &header.module, launcher);
            }
            write!(rust, "#[allow(unused, missing_docs, nonstandard_style, clippy::all)] {}", header.rust())?;
        }
        write_if_changed(&out.join("tch_ops_kernels.rs"), &rust)?;

        let Some(mut native) = native.filter(|_| why_not.is_none()) else { return Ok(()) };
        let entry_points = out.join("entry_points.cu");
        write_if_changed(&entry_points, &cpp)?;
        write_if_changed(&out.join("tch_ops.cuh"), include_str!("../include/tch_ops.cuh"))?;
        let own = [
            format!("-I{}", self.folder.display()),
            format!("-I{}", out.display()),
            "--extended-lambda".into(),
        ];
        let flags = [&own[..], &self.flags].concat();
        for source in sources(&self.folder, "cu")?.into_iter().chain([entry_points]) {
            native.add_cuda(&source, &flags);
        }
        native.link(&format!("{package}_kernels"))
    }
}
