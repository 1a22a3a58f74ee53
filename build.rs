//! Compiles the C++ bridge and the CUDA kernels into one static library, and links it.

#[path = "build/abi.rs"]
mod abi;
#[path = "build/architectures.rs"]
mod architectures;
#[path = "build/compile.rs"]
mod compile;
#[path = "build/libtorch.rs"]
mod libtorch;
#[path = "build/toolkit.rs"]
mod toolkit;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use architectures::Architectures;
use compile::Job;
use libtorch::Libtorch;
use toolkit::Toolkit;

/// An environment variable whose change reruns this script.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn sources(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = vec![];
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(sources(&path, extension)?);
        } else if path.extension().is_some_and(|e| e == extension) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// Writes `abi.rs`, and the checks of the bridge's header and of the kernels'.
fn derive_abi(out: &Path) -> Result<[PathBuf; 2]> {
    let (mut rust, mut checks) = (String::new(), ["#include <type_traits>\n"; 2].map(String::from));
    for path in sources(Path::new("csrc/abi"), "h")? {
        let header = abi::Header::read(&path)?;
        rust += &header.rust;
        checks[usize::from(!path.ends_with("bridge.h"))] += &header.check;
    }
    let paths = ["abi_check.cpp", "abi_check.cu"].map(|name| out.join(name));
    // An unchanged file keeps its date, and so its object.
    for (path, text) in paths.iter().zip(checks).chain([(&out.join("abi.rs"), rust)]) {
        if fs::read_to_string(path).ok().as_ref() != Some(&text) {
            fs::write(path, text)?;
        }
    }
    Ok(paths)
}

fn bridge_compiler(compiler: &cc::Tool, torch: &Libtorch, toolkit: Option<&Toolkit>) -> Command {
    let abi = setting("LIBTORCH_CXX11_ABI").unwrap_or_else(|| "1".into());

    let mut command = compiler.to_command();
    command.args([torch.standard(), "-DGLOG_USE_GLOG_EXPORT", &format!("-D_GLIBCXX_USE_CXX11_ABI={abi}")]);
    // Without it, some of libtorch's classes have another layout than in the library.
    command.arg("-DNDEBUG");
    // libtorch's thread pool is GNU OpenMP; clang would bring a second runtime.
    if compiler.is_like_gnu() {
        command.arg("-fopenmp");
    }
    command.arg("-isystem").arg(&torch.include);
    command.arg("-isystem").arg(torch.include.join("torch/csrc/api/include"));
    command.arg("-idirafter").arg("csrc/bridge/stand_in");
    if torch.lib.join("libtorch_cuda.so").exists() {
        command.arg("-DTCH_OPS_LIBTORCH_HAS_CUDA");
    }
    for folder in toolkit.iter().flat_map(|t| &t.includes) {
        command.arg("-isystem").arg(folder);
    }
    command
}

/// Cargo puts link folders under `OUT_DIR` on the loader's path, so `cargo run` needs no setting.
fn search_through_link(out: &Path, name: &str, folder: &Path) -> Result<()> {
    let link = out.join(name);
    if fs::read_link(&link).ok().as_deref() != Some(folder) {
        let _ = fs::remove_file(&link);
        // Elsewhere this script must still compile, to say that it needs Linux.
        #[cfg(unix)]
        std::os::unix::fs::symlink(folder, &link)?;
    }
    println!("cargo::rustc-link-search=native={}", link.display());
    Ok(())
}

fn build() -> Result<()> {
    println!("cargo::rustc-check-cfg=cfg(cuda)");
    println!("cargo::rerun-if-changed=csrc");

    println!("cargo::rustc-check-cfg=cfg(has_gpu)");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let [bridge_check, kernels_check] = derive_abi(&out)?;
    // Neither rustdoc nor clippy links, so they are spared the native build.
    if cfg!(feature = "doc-only") || setting("DOCS_RS").is_some() || setting("CLIPPY_ARGS").is_some() {
        println!("cargo::rustc-cfg=cuda");
        return Ok(());
    }

    let system = env::var("CARGO_CFG_TARGET_OS")?;
    ensure!(system == "linux", "tch-ops supports only Linux, not {system}. On Windows, use WSL");

    let torch = Libtorch::find()?;
    println!("cargo::rustc-env=TCH_OPS_LIBTORCH={}.{}", torch.version[0], torch.version[1]);
    let toolkit = match Toolkit::find(&torch.lib)? {
        Ok(toolkit) => Some(toolkit),
        Err(reason) => {
            let is_required = setting("TCH_OPS_REQUIRE_NVCC").is_some_and(|value| value != "0");
            ensure!(!is_required, "TCH_OPS_REQUIRE_NVCC is set, but {reason}");
            println!("cargo::warning=building without CUDA kernels: {reason}");
            println!("cargo::rustc-env=TCH_OPS_NO_CUDA={reason}");
            None
        }
    };

    let host = cc::Build::new().cpp(true).pic(true).opt_level(2).debug(false).try_get_compiler()?;
    let mut jobs = vec![];
    if let Some(toolkit) = &toolkit {
        let architectures = Architectures::parse(setting("TORCH_CUDA_ARCH_LIST").as_deref())?;
        println!("cargo::rustc-env=TCH_OPS_ARCHITECTURES={}", architectures.list());
        println!("cargo::rustc-env=TCH_OPS_NVCC={}", toolkit.release);
        for source in sources(Path::new("csrc"), "cu")?.into_iter().chain([kernels_check]) {
            let mut command = toolkit.compiler(&host);
            command.args(architectures.flags());
            jobs.push(Job::new(command, &source, &out));
        }
    }
    for source in sources(Path::new("csrc/bridge"), "cpp")?.into_iter().chain([bridge_check]) {
        if toolkit.is_some() || !source.starts_with("csrc/bridge/cuda") {
            jobs.push(Job::new(bridge_compiler(&host, &torch, toolkit.as_ref()), &source, &out));
        }
    }
    compile::run_stale(&jobs)?;
    cc::Build::new().cpp(true).objects(jobs.iter().map(|job| &job.object)).try_compile("tch_ops_native")?;

    search_through_link(&out, "torch", &torch.lib)?;
    if let Some(toolkit) = &toolkit {
        println!("cargo::rustc-cfg=cuda");
        // Otherwise the tests that need one are ignored. The second name is WSL's.
        if ["/dev/nvidiactl", "/dev/dxg"].iter().any(|driver| Path::new(driver).exists()) {
            println!("cargo::rustc-cfg=has_gpu");
        }
        search_through_link(&out, "cuda", &toolkit.runtime_folder)?;
        println!("cargo::rustc-link-lib=dylib:+verbatim={}", toolkit.runtime_name);
        println!("cargo::rustc-link-lib=c10_cuda");
    }
    Ok(())
}

fn main() {
    // This fails the build as an exit code would, but without Cargo's dump of all that the script printed.
    if let Err(error) = build() {
        format!("{error:#}").lines().for_each(|line| println!("cargo::error={line}"));
    }
}
