//! Finds NVRTC, and compiles CUDA source with it.

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use cudarc::nvrtc::{result, sys};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::dispatch::c_string;
use crate::{Error, Result};

const FOLDER_SETTING: &str = "TCH_OPS_NVRTC_DIR";

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Beside the libtorch that is loaded, in pip's packages next to it, and in the CUDA toolkit.
fn usual_folders() -> Vec<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let torch =
        maps.lines().find_map(|line| line[line.find('/')?..].strip_suffix("/libc10.so").map(PathBuf::from));
    let packages =
        torch.iter().flat_map(|lib| entries(&lib.join("../../nvidia"))).map(|package| package.join("lib"));
    let toolkit = PathBuf::from(env::var_os("CUDA_HOME").unwrap_or_else(|| "/usr/local/cuda".into()));
    torch.iter().cloned().chain(packages).chain([toolkit.join("lib64")]).collect()
}

/// cudarc asks the loader for NVRTC by bare name, and NVRTC for its builtins. Once loaded by path, both are found.
fn load_from(folder: &Path) -> bool {
    let paths = entries(folder);
    ["libnvrtc-builtins.so.", "libnvrtc.so."].iter().all(|prefix| {
        let named =
            |path: &&PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix));
        // SAFETY: these are NVIDIA's libraries, from the places where libtorch and the toolkit keep them.
        let open =
            |path| unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.map(std::mem::forget).is_ok();
        paths.iter().filter(named).any(open)
    })
}

/// cudarc panics on a missing library, so this comes before any use of it.
fn load() -> Result<()> {
    static LOADED: OnceLock<Result<()>> = OnceLock::new();
    let load = || {
        let chosen = env::var_os(FOLDER_SETTING).map(PathBuf::from);
        let folders = chosen.clone().map_or_else(usual_folders, |folder| vec![folder]);
        let found = folders.iter().any(|folder| load_from(folder));
        // SAFETY: it only asks the loader for NVRTC.
        if (found || chosen.is_none()) && unsafe { sys::is_culib_present() } {
            return Ok(());
        }
        Err(Error::new(format_args!(
            "NVRTC 12 or 13 was not found; install pip's nvidia-cuda-nvrtc, or set {FOLDER_SETTING} to the folder \
             of libnvrtc. Looked in {folders:?}"
        )))
    };
    LOADED.get_or_init(load).clone()
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and destroyed once.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

/// Machine code for one architecture. A driver may be too old for this NVRTC's PTX, but not for that.
pub(super) fn compile(
    source: &str,
    name: &str,
    (major, minor): (u32, u32),
    options: &[String],
) -> Result<Vec<u8>> {
    load()?;
    let failure = |error: result::NvrtcError| Error::new(format_args!("NVRTC failed: {:?}", error.0));
    let (source, file) = (c_string(source)?, c_string(name)?);
    let options =
        [&[format!("--gpu-architecture=sm_{major}{minor}"), "--std=c++17".into()], options].concat();
    options.iter().try_for_each(|option| c_string(option).map(drop))?;
    let program = Program(result::create_program(&source, Some(&file)).map_err(failure)?);
    // SAFETY: the program and its source are live, and each buffer has the size that NVRTC asked for.
    unsafe {
        if let Err(error) = result::compile_program(program.0, &options) {
            let log = result::get_program_log(program.0).map_err(failure)?;
            let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
            return Err(Error::new(format_args!(
                "{name} does not compile ({:?}):\n{}",
                error.0,
                log.trim_end()
            )));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(failure)?;
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast::<c_char>()).result().map_err(failure)?;
        Ok(cubin)
    }
}
