//! Compiles the C++ bridge and the CUDA kernels into one static library, and links it.

#[path = "build/libtorch.rs"]
mod libtorch;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use libtorch::Libtorch;
use tch_ops_build::internal::{Header, Native, report, setting, sources, write_if_changed};

/// Writes `abi.rs`, and the checks of the bridge's header and of the kernels'.
fn derive_abi(out: &Path) -> Result<[PathBuf; 2]> {
    let (mut rust, mut checks) = (String::new(), [String::new(), String::new()]);
    for path in sources(Path::new("csrc/abi"), "h")? {
        let mut header = Header::read(&path, Path::new("csrc"))?;
        for launcher in &header.launchers {
            header.items += &format!("crate::sys::launcher!({}, {});\n", launcher.name, launcher.params);
        }
        rust += &header.rust();
        checks[usize::from(!path.ends_with("bridge.h"))] += &header.check;
    }
    let paths = ["abi_check.cpp", "abi_check.cu"].map(|name| out.join(name));
    for (path, text) in paths.iter().zip(checks).chain([(&out.join("abi.rs"), rust)]) {
        write_if_changed(path, &text)?;
    }
    Ok(paths)
}

/// One translation unit for these files of `csrc`, since most of each one's time goes to libtorch's headers.
fn write_unity_file(out: &Path, files: &[PathBuf]) -> Result<PathBuf> {
    let mut text = String::new();
    for file in files {
        text += &format!("#include \"{}\"\n", file.strip_prefix("csrc")?.display());
    }
    let path = out.join("bridge.cpp");
    write_if_changed(&path, &text)?;
    Ok(path)
}

fn bridge_compiler(native: &Native, torch: &Libtorch, source: &Path) -> Command {
    let abi = setting("LIBTORCH_CXX11_ABI").unwrap_or_else(|| "1".into());

    let mut command = native.host.to_command();
    command.args([torch.standard(), "-DGLOG_USE_GLOG_EXPORT", &format!("-D_GLIBCXX_USE_CXX11_ABI={abi}")]);
    // Without it, some of libtorch's classes have another layout than in the library.
    command.arg("-DNDEBUG");
    // libtorch's thread pool is GNU OpenMP; clang would bring a second runtime.
    if native.host.is_like_gnu() {
        command.arg("-fopenmp");
    }
    command.args(["-Icsrc", "-isystem"]).arg(&torch.include);
    command.arg("-isystem").arg(torch.include.join("torch/csrc/api/include"));
    command.arg("-idirafter").arg("csrc/bridge/stand_in");
    if torch.lib.join("libtorch_cuda.so").exists() {
        command.arg("-DTCH_OPS_LIBTORCH_HAS_CUDA");
    }
    // pip's headers of NCCL, cuBLAS and the others need pip's runtime headers, and nvcc's may be older.
    if source.ends_with("collectives.cpp") {
        for folder in torch.pip_includes() {
            command.arg("-isystem").arg(folder);
        }
    }
    for folder in native.cuda.iter().flat_map(|(toolkit, _)| &toolkit.includes) {
        command.arg("-isystem").arg(folder);
    }
    command
}

fn build() -> Result<()> {
    println!("cargo::rustc-check-cfg=cfg(cuda)");
    println!("cargo::rustc-check-cfg=cfg(has_gpu)");
    println!("cargo::rerun-if-changed=csrc");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let [bridge_check, kernels_check] = derive_abi(&out)?;
    // Neither rustdoc nor clippy links, so they are spared the native build.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let is_clippy = env::var_os("CLIPPY_ARGS").is_some();
    if cfg!(feature = "doc-only") || setting("DOCS_RS").is_some() || is_clippy {
        println!("cargo::rustc-cfg=cuda");
        println!("cargo::metadata=libtorch_lib=");
        return Ok(());
    }

    let system = env::var("CARGO_CFG_TARGET_OS")?;
    ensure!(system == "linux", "tch-ops supports only Linux, not {system}. On Windows, use WSL");

    let torch = Libtorch::find()?;
    println!("cargo::rustc-env=TCH_OPS_LIBTORCH={}.{}", torch.version[0], torch.version[1]);
    // For the build scripts of crates that depend on this one.
    println!("cargo::metadata=libtorch_lib={}", torch.lib.display());

    let mut native = Native::new(&out, &torch.lib)?;
    // NCCL's bridge has headers and macros of its own, so it stays out of the unity file.
    let (apart, together): (Vec<_>, Vec<_>) = sources(Path::new("csrc/bridge"), "cpp")?
        .into_iter()
        .filter(|path| native.cuda.is_ok() || !path.starts_with("csrc/bridge/cuda"))
        .partition(|path| path.ends_with("collectives.cpp"));
    for source in [write_unity_file(&out, &together)?, bridge_check].into_iter().chain(apart) {
        native.add(bridge_compiler(&native, &torch, &source), &source);
    }
    for source in sources(Path::new("csrc"), "cu")?.into_iter().chain([kernels_check]) {
        native.add_cuda(&source, &["-Icsrc".into()]);
    }
    native.link("tch_ops_native")?;
    native.search_through_link("torch", &torch.lib)?;

    match &native.cuda {
        Err(reason) => println!("cargo::rustc-env=TCH_OPS_NO_CUDA={reason}"),
        Ok((toolkit, architectures)) => {
            println!("cargo::rustc-cfg=cuda");
            println!("cargo::rustc-env=TCH_OPS_ARCHITECTURES={}", architectures.list());
            println!("cargo::rustc-env=TCH_OPS_NVCC={}", toolkit.release);
            println!("cargo::rustc-link-lib=c10_cuda");
            println!("cargo::metadata=cuda_lib={}", toolkit.runtime_folder.display());
            // Otherwise the tests that need one are ignored. The second name is WSL's.
            if ["/dev/nvidiactl", "/dev/dxg"].iter().any(|driver| Path::new(driver).exists()) {
                println!("cargo::rustc-cfg=has_gpu");
            }
        }
    }
    Ok(())
}

fn main() {
    report(build());
}
