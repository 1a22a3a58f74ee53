//! Reads `TORCH_CUDA_ARCH_LIST`.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const DEFAULT: &str = "8.0+PTX;9.0a";

/// PyTorch's names for families of cards.
const NAMES: [(&str, &str); 14] = [
    ("Kepler+Tesla", "3.7"),
    ("Kepler", "3.5+PTX"),
    ("Maxwell+Tegra", "5.3"),
    ("Maxwell", "5.0;5.2+PTX"),
    ("Pascal", "6.0;6.1+PTX"),
    ("Volta+Tegra", "7.2"),
    ("Volta", "7.0+PTX"),
    ("Turing", "7.5+PTX"),
    ("Ampere+Tegra", "8.7"),
    ("Ampere", "8.0;8.6+PTX"),
    ("Ada", "8.9+PTX"),
    ("Hopper", "9.0+PTX"),
    ("Blackwell+Tegra", "11.0"),
    ("Blackwell", "10.0;10.3;12.0;12.1+PTX"),
];

/// Each version, such as `9.0a`, and whether PTX is wanted too.
pub struct Architectures(BTreeMap<String, bool>);

fn installed_cards() -> Result<String> {
    let output =
        Command::new("nvidia-smi").args(["--query-gpu=compute_cap", "--format=csv,noheader"]).output();
    let output = output.ok().filter(|output| output.status.success());
    let output = output.context(
        "TORCH_CUDA_ARCH_LIST has \"native\", but nvidia-smi finds no card; name yours, as in 9.0",
    )?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Architectures {
    /// Reads PyTorch's syntax: `8.0 8.6+PTX`, `8.0;9.0a`, names such as `Hopper`, or `native`.
    pub fn parse(list: Option<&str>) -> Result<Self> {
        let mut list = NAMES
            .iter()
            .fold(list.unwrap_or(DEFAULT).to_owned(), |list, (name, versions)| list.replace(name, versions));
        if list.contains("native") {
            list = list.replace("native", &installed_cards()?.trim().replace('\n', ";"));
        }
        let mut versions = BTreeMap::new();
        for entry in list.split([';', ' ', ',']).filter(|entry| !entry.is_empty()) {
            let version = entry.trim_end_matches("+PTX");
            let number = version.trim_end_matches(['a', 'f']).split_once('.');
            let major = number.and_then(|(major, minor)| minor.parse::<u32>().and(major.parse::<u32>()).ok());
            let major = major.with_context(|| {
                format!("TORCH_CUDA_ARCH_LIST has {entry:?}; expected entries as in {DEFAULT:?}")
            })?;
            if major < 8 {
                println!("cargo::warning=skipping architecture {entry}: the kernels need 8.0 or later");
                continue;
            }
            // The same cards run both, and only the second has wgmma.
            *versions.entry(if version == "9.0" { "9.0a" } else { version }.into()).or_default() |=
                version != entry;
        }
        ensure!(!versions.is_empty(), "TORCH_CUDA_ARCH_LIST names no architecture of 8.0 or later");
        Ok(Self(versions))
    }

    pub fn flags(&self) -> Vec<String> {
        let mut flags = vec![];
        for (version, &has_ptx) in &self.0 {
            let code = version.replace('.', "");
            flags.push(format!("-gencode=arch=compute_{code},code=sm_{code}"));
            // PTX with the suffix would run on no later card.
            let plain = code.trim_end_matches('a');
            flags.extend(has_ptx.then(|| format!("-gencode=arch=compute_{plain},code=compute_{plain}")));
        }
        flags
    }

    pub fn list(&self) -> String {
        let entry =
            |(version, &has_ptx): (&String, &bool)| version.clone() + if has_ptx { "+PTX" } else { "" };
        self.0.iter().map(entry).collect::<Vec<_>>().join(";")
    }
}
