//! Finds nvcc and the CUDA runtime.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::native::setting;

pub struct Toolkit {
    nvcc: PathBuf,
    /// Such as `13.0`.
    pub release: String,
    pub includes: Vec<PathBuf>,
    pub runtime_folder: PathBuf,
    pub runtime_name: String,
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}

fn on_path(program: &Path) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// Every nvcc that may serve, the preferred first.
fn candidates(pip_packages: &[PathBuf]) -> Result<Vec<PathBuf>> {
    if let Some(nvcc) = setting("NVCC").map(PathBuf::from) {
        let found = if nvcc.is_file() { Some(nvcc.clone()) } else { on_path(&nvcc) };
        return Ok(vec![found.with_context(|| format!("NVCC is {}, which does not exist", nvcc.display()))?]);
    }
    let in_home = |home: PathBuf| home.join("bin/nvcc");
    let homes = setting("CUDA_HOME").map(PathBuf::from).into_iter().chain(pip_packages.iter().cloned());
    let mut installed = entries(Path::new("/usr/local"));
    installed.retain(|home| home.to_string_lossy().starts_with("/usr/local/cuda"));
    let all = homes.map(in_home).chain(on_path(Path::new("nvcc"))).chain(installed.into_iter().map(in_home));
    Ok(all.filter(|nvcc| nvcc.is_file()).collect())
}

/// The release, and its major version.
fn release_of(nvcc: &Path) -> Result<(String, u32)> {
    let output = Command::new(nvcc).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}", nvcc.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let release = text.split("release ").nth(1).and_then(|rest| rest.split(',').next());
    let found = release.and_then(|release| Some((release.into(), release.split('.').next()?.parse().ok()?)));
    found.with_context(|| format!("{} --version names no release", nvcc.display()))
}

/// The major version in the name of the runtime that libtorch links to.
fn cuda_of(torch_lib: &Path) -> Option<u32> {
    let library = fs::read(torch_lib.join("libc10_cuda.so")).ok()?;
    let mut names = library.split(|&byte| byte == 0).filter(|name| name.starts_with(b"libcudart"));
    names.find_map(|name| str::from_utf8(name).ok()?.split(".so.").nth(1)?.split('.').next()?.parse().ok())
}

impl Toolkit {
    /// The inner error says why the build goes on without CUDA, and how to fix that.
    pub fn find(torch_lib: &Path) -> Result<Result<Self, &'static str>> {
        if setting("TCH_OPS_CPU_ONLY").is_some_and(|value| value != "0") {
            return Ok(Err("TCH_OPS_CPU_ONLY is set; unset it and rebuild"));
        }
        if !torch_lib.join("libtorch_cuda.so").exists() {
            return Ok(Err("libtorch is a CPU-only build; point LIBTORCH at a CUDA build and rebuild"));
        }
        let pip_packages = entries(&torch_lib.join("../../nvidia"));
        let (candidates, wanted) = (candidates(&pip_packages)?, cuda_of(torch_lib));
        // Another major version would bring a second runtime into the process.
        let matching =
            candidates.iter().find(|nvcc| release_of(nvcc).is_ok_and(|release| Some(release.1) == wanted));
        let Some(nvcc) = matching.or(candidates.first()) else {
            return Ok(Err(
                "nvcc was not found; set NVCC or CUDA_HOME, or use scripts/with-torch, and rebuild",
            ));
        };
        let nvcc = fs::canonicalize(nvcc)?;
        let (release, major) = release_of(&nvcc)?;
        if major < 12 {
            // One that merely lies in /usr/local must not stop the CPU library from building.
            let is_chosen = ["NVCC", "CUDA_HOME"].iter().any(|name| setting(name).is_some());
            ensure!(!is_chosen, "{} is CUDA {major}; tch-ops needs 12 or later", nvcc.display());
            return Ok(Err("nvcc is older than CUDA 12; set NVCC or CUDA_HOME to a later one, and rebuild"));
        }
        if let Some(wanted) = wanted.filter(|&wanted| wanted != major) {
            println!(
                "cargo::warning=nvcc is CUDA {major} and libtorch CUDA {wanted}, so two runtimes will be loaded"
            );
        }
        let home = nvcc.ancestors().nth(2).context("nvcc is not in a bin folder")?;

        // The runtime that libtorch loads anyway comes first. Wheels have no unversioned name.
        let runtime = std::iter::once(torch_lib.to_owned())
            .chain(pip_packages.iter().map(|package| package.join("lib")))
            .chain(["lib64", "lib", "lib/x86_64-linux-gnu"].map(|lib| home.join(lib)))
            .flat_map(|folder| entries(&folder))
            .find_map(|path| {
                let name = path.file_name()?.to_str()?.to_owned();
                let matches = name.starts_with("libcudart") && name.ends_with(&format!(".so.{major}"));
                matches.then_some((fs::canonicalize(path.parent()?).ok()?, name))
            });
        let (runtime_folder, runtime_name) =
            runtime.with_context(|| format!("found no libcudart.so.{major} for {}", nvcc.display()))?;

        // Naming /usr/include again would break the C++ library's #include_next.
        // conda has only the second folder.
        let roots = ["include", "targets/x86_64-linux/include"].map(|folder| home.join(folder));
        let root = roots.iter().find(|root| root.join("cuda_runtime.h").exists()).unwrap_or(&roots[0]);
        let includes = [root.clone(), root.join("cccl")];
        let includes =
            includes.into_iter().filter(|p| p.is_dir() && p != Path::new("/usr/include")).collect();
        Ok(Ok(Self { nvcc, release, includes, runtime_folder, runtime_name }))
    }

    /// `host` compiles the bridge. nvcc gets its wrapper, such as ccache, and its compiler.
    pub fn compiler(&self, host: &cc::Tool) -> Command {
        let mut command = Command::new(&self.nvcc);
        if host.to_command().get_program() != host.path() {
            command = Command::new(host.to_command().get_program());
            command.arg(&self.nvcc);
        }
        if host.path() != Path::new("c++") && setting("NVCC_CCBIN").is_none() {
            command.arg("-ccbin").arg(host.path());
        }
        command.args(["-std=c++17", "-O3", "-Xcompiler=-fPIC", "-Xfatbin=-compress-all", "-Xptxas=-v"]);
        command.arg("--expt-relaxed-constexpr");
        command
    }
}
