//! Finds nvcc and the CUDA runtime, and turns `TORCH_CUDA_ARCH_LIST` into flags.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::setting;

const DEFAULT_ARCHITECTURES: &str = "8.0+PTX;9.0a";

pub struct Toolkit {
    nvcc: PathBuf,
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

fn find_nvcc(pip_packages: &[PathBuf]) -> Result<Option<PathBuf>> {
    if let Some(nvcc) = setting("NVCC").map(PathBuf::from) {
        let found = if nvcc.is_file() { Some(nvcc.clone()) } else { on_path(&nvcc) };
        return found.map(Some).with_context(|| format!("NVCC is {}, which does not exist", nvcc.display()));
    }
    let homes = setting("CUDA_HOME").map(PathBuf::from).into_iter().chain(pip_packages.iter().cloned());
    Ok(homes.map(|home| home.join("bin/nvcc")).find(|p| p.is_file()).or_else(|| on_path(Path::new("nvcc"))))
}

fn major_version(nvcc: &Path) -> Result<u32> {
    let output = Command::new(nvcc).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}", nvcc.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let major = text.split("release ").nth(1).and_then(|rest| rest.split('.').next()?.parse().ok());
    major.with_context(|| format!("{} --version names no release", nvcc.display()))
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
        let Some(nvcc) = find_nvcc(&pip_packages)? else {
            return Ok(Err(
                "nvcc was not found; set NVCC or CUDA_HOME, or use scripts/with-torch, and rebuild",
            ));
        };
        let nvcc = fs::canonicalize(nvcc)?;
        let major = major_version(&nvcc)?;
        ensure!(major >= 12, "{} is CUDA {major}; tch-ops needs 12 or later", nvcc.display());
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
        let includes = [home.join("include"), home.join("include/cccl")];
        let includes =
            includes.into_iter().filter(|p| p.is_dir() && p != Path::new("/usr/include")).collect();
        Ok(Ok(Self { nvcc, includes, runtime_folder, runtime_name }))
    }

    pub fn compiler(&self) -> Command {
        let mut command = Command::new(&self.nvcc);
        command.args(["-std=c++17", "-O3", "-Xcompiler=-fPIC", "-Xfatbin=-compress-all", "-Xptxas=-v"]);
        command.arg("--expt-relaxed-constexpr");
        command
    }
}

/// Reads PyTorch's syntax: `8.0 8.6+PTX`, `8.0;9.0a`, or names such as `Hopper`.
pub fn architecture_flags(list: Option<&str>) -> Result<Vec<String>> {
    let mut list = list.unwrap_or(DEFAULT_ARCHITECTURES).to_owned();
    let names = [
        ("Ampere", "8.0;8.6+PTX"),
        ("Ada", "8.9+PTX"),
        ("Hopper", "9.0+PTX"),
        ("Blackwell", "10.0;12.0+PTX"),
    ];
    for (name, versions) in names {
        list = list.replace(name, versions);
    }
    let mut flags = vec![];
    for entry in list.split([';', ' ', ',']).filter(|entry| !entry.is_empty()) {
        let version = entry.trim_end_matches("+PTX");
        let number = version.trim_end_matches(['a', 'f']).split_once('.');
        let major = number.and_then(|(major, minor)| minor.parse::<u32>().and(major.parse::<u32>()).ok());
        let major = major.with_context(|| {
            format!("TORCH_CUDA_ARCH_LIST has {entry:?}; expected entries as in {DEFAULT_ARCHITECTURES:?}")
        })?;
        if major < 8 {
            println!("cargo::warning=skipping architecture {entry}: the kernels need 8.0 or later");
            continue;
        }
        let code = version.replace('.', "");
        flags.push(format!("-gencode=arch=compute_{code},code=sm_{code}"));
        if version != entry {
            flags.push(format!("-gencode=arch=compute_{code},code=compute_{code}"));
        }
    }
    ensure!(!flags.is_empty(), "TORCH_CUDA_ARCH_LIST names no architecture of 8.0 or later");
    Ok(flags)
}
