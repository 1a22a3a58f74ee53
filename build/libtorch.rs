//! The libtorch that torch-sys found, and whether the bridge supports its version.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use tch_ops_build::internal::setting;

/// Each tch of the range in `Cargo.toml`, and the libtorch that it takes.
const PAIRS: [(&str, [u32; 2]); 3] = [("0.24", [2, 11]), ("0.26", [2, 13]), ("0.27", [2, 15])];

pub struct Libtorch {
    pub lib: PathBuf,
    pub include: PathBuf,
    pub version: [u32; 2],
}

impl Libtorch {
    pub fn find() -> Result<Self> {
        let lib = env::var("DEP_TCH_LIBTORCH_LIB").context("torch-sys found no libtorch; set LIBTORCH")?;
        let lib = fs::canonicalize(&lib).with_context(|| format!("no libtorch at {lib}"))?;
        let include =
            setting("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from).join("include");
        let headers = ["torch/headeronly/version.h", "torch/csrc/api/include/torch/version.h"]
            .map(|header| fs::read_to_string(include.join(header)).unwrap_or_default())
            .concat();
        let number = |name: &str| {
            let rest = headers.split(&format!("#define TORCH_VERSION_{name} ")).nth(1);
            rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok())
                .with_context(|| format!("{} has no version header of libtorch", include.display()))
        };
        let version @ [major, minor] = [number("MAJOR")?, number("MINOR")?];
        ensure!(
            PAIRS.iter().any(|pair| pair.1 == version) || setting("LIBTORCH_BYPASS_VERSION_CHECK").is_some(),
            "{} is libtorch {major}.{minor}, but {}. Set LIBTORCH to the one for your tch, or \
             LIBTORCH_BYPASS_VERSION_CHECK=1 to try this one",
            lib.display(),
            PAIRS.map(|(tch, [major, minor])| format!("tch {tch} needs {major}.{minor}")).join(", "),
        );
        Ok(Self { lib, include, version })
    }

    /// Those of NVIDIA's packages beside pip's torch.
    pub fn pip_includes(&self) -> Vec<PathBuf> {
        let packages = fs::read_dir(self.lib.join("../../nvidia")).into_iter().flatten().flatten();
        let mut folders: Vec<_> = packages.map(|package| package.path().join("include")).collect();
        folders.sort();
        folders
    }

    /// The C++ that its headers are written in.
    pub fn standard(&self) -> &'static str {
        if self.version <= [2, 11] { "-std=c++17" } else { "-std=c++20" }
    }
}
