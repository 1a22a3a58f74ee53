//! A static library of CUDA and C++ files, and its link to the CUDA runtime.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::architectures::Architectures;
use crate::compile::{self, Job};
use crate::toolkit::Toolkit;

/// An environment variable whose change reruns the build script.
pub fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The files with this extension in a folder and below it, but for hidden ones, which editors leave behind.
pub fn sources(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = vec![];
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read the folder {}", folder.display()))?
    {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if name.as_encoded_bytes().starts_with(b".") {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path, extension)?);
        } else if path.extension().is_some_and(|e| e == extension) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// An unchanged file keeps its date, and so its object.
pub fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).ok().as_deref() != Some(text) {
        fs::write(path, text)?;
    }
    Ok(())
}

/// Fails the build as an exit code would, but without Cargo's dump of all that the script printed.
pub fn report(result: Result<()>) {
    if let Err(error) = result {
        format!("{error:#}").lines().for_each(|line| println!("cargo::error={line}"));
    }
}

pub struct Native {
    out: PathBuf,
    pub host: cc::Tool,
    /// The error says why the build goes on without CUDA.
    pub cuda: Result<(Toolkit, Architectures), &'static str>,
    jobs: Vec<Job>,
}

impl Native {
    /// `torch_lib` is the folder of libtorch's libraries.
    pub fn new(out: &Path, torch_lib: &Path) -> Result<Self> {
        let cuda = match Toolkit::find(torch_lib)? {
            Ok(toolkit) => Ok((toolkit, Architectures::parse(setting("TORCH_CUDA_ARCH_LIST").as_deref())?)),
            Err(reason) => {
                let is_required = setting("TCH_OPS_REQUIRE_NVCC").is_some_and(|value| value != "0");
                ensure!(!is_required, "TCH_OPS_REQUIRE_NVCC is set, but {reason}");
                println!("cargo::warning=building without CUDA kernels: {reason}");
                Err(reason)
            }
        };
        let host = cc::Build::new().cpp(true).pic(true).opt_level(2).debug(false).try_get_compiler()?;
        Ok(Self { out: out.into(), host, cuda, jobs: vec![] })
    }

    /// Without CUDA it adds nothing.
    pub fn add_cuda(&mut self, source: &Path, flags: &[String]) {
        if let Ok((toolkit, architectures)) = &self.cuda {
            let mut command = toolkit.compiler(&self.host);
            command.args(architectures.flags()).args(flags);
            self.add(command, source);
        }
    }

    pub fn add(&mut self, compiler: Command, source: &Path) {
        self.jobs.push(Job::new(compiler, source, &self.out));
    }

    /// Cargo puts link folders under `OUT_DIR` on the loader's path, so `cargo run` needs no setting.
    pub fn search_through_link(&self, name: &str, folder: &Path) -> Result<()> {
        let link = self.out.join(name);
        if fs::read_link(&link).ok().as_deref() != Some(folder) {
            let _ = fs::remove_file(&link);
            // Elsewhere a build script must still compile, to say that it needs Linux.
            #[cfg(unix)]
            std::os::unix::fs::symlink(folder, &link)?;
        }
        println!("cargo::rustc-link-search=native={}", link.display());
        Ok(())
    }

    /// Compiles what is stale, and links the library under this name.
    pub fn link(&self, name: &str) -> Result<()> {
        compile::run_stale(&self.jobs)?;
        cc::Build::new().cpp(true).objects(self.jobs.iter().map(|job| &job.object)).try_compile(name)?;
        if let Ok((toolkit, _)) = &self.cuda {
            self.search_through_link("cuda", &toolkit.runtime_folder)?;
            println!("cargo::rustc-link-lib=dylib:+verbatim={}", toolkit.runtime_name);
        }
        Ok(())
    }
}
