//! Finds NVRTC, and compiles CUDA source with it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::dispatch::c_string;
use crate::error::require;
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

/// The CUDA headers beside those libraries, as options. CUDA 13 keeps CUB and libcu++ in `cccl`.
pub(super) fn include_options() -> Vec<String> {
    let libraries = env::var_os(FOLDER_SETTING).map(PathBuf::from).into_iter().chain(usual_folders());
    let folders =
        libraries.flat_map(|folder| ["../include", "../include/cccl"].map(|path| folder.join(path)));
    folders.filter(|folder| folder.is_dir()).map(|folder| format!("-I{}", folder.display())).collect()
}

fn open(path: &Path) -> Option<Library> {
    // SAFETY: these are NVIDIA's libraries, from the places where libtorch, the toolkit and the loader keep them.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.ok()
}

/// In PyTorch's zip of libtorch, a hash follows `libnvrtc`.
fn open_in(folder: &Path) -> Option<Library> {
    let paths = entries(folder);
    let first = |are_builtins: bool| {
        paths.iter().find_map(|path| {
            let name = path.file_name()?.to_str()?;
            let is_nvrtc = name.starts_with("libnvrtc") && name.contains(".so") && !name.contains(".alt");
            (is_nvrtc && name.contains("builtins") == are_builtins).then(|| open(path))?
        })
    };
    // NVRTC asks the loader for its builtins by bare name, which finds them once they are loaded by path.
    first(false).inspect(|_| std::mem::forget(first(true)))
}

type Program = *mut c_void;
type Texts = *const *const c_char;

/// The functions of `nvrtc.h` that are needed. Each gives 0 on success.
struct Nvrtc {
    create: unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    log: Output,
    cubin: Output,
    destroy: unsafe extern "C" fn(&mut Program) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

struct Output {
    size: unsafe extern "C" fn(Program, &mut usize) -> c_int,
    read: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

impl Nvrtc {
    fn of(library: Library) -> Option<Self> {
        // SAFETY: the types are those of `nvrtc.h`, and the library stays loaded beside its functions.
        unsafe {
            let output = |size: &str, read: &str| {
                Some(Output { size: *library.get(size).ok()?, read: *library.get(read).ok()? })
            };
            Some(Self {
                create: *library.get("nvrtcCreateProgram").ok()?,
                compile: *library.get("nvrtcCompileProgram").ok()?,
                log: output("nvrtcGetProgramLogSize", "nvrtcGetProgramLog")?,
                cubin: output("nvrtcGetCUBINSize", "nvrtcGetCUBIN")?,
                destroy: *library.get("nvrtcDestroyProgram").ok()?,
                describe: *library.get("nvrtcGetErrorString").ok()?,
                _library: library,
            })
        }
    }

    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let load = || {
            let chosen = env::var_os(FOLDER_SETTING).map(PathBuf::from);
            let folders = chosen.clone().map_or_else(usual_folders, |folder| vec![folder]);
            let bare_names = ["libnvrtc.so.13", "libnvrtc.so.12"].iter().filter(|_| chosen.is_none());
            let in_folders = folders.iter().filter_map(|folder| open_in(folder));
            in_folders.chain(bare_names.filter_map(|name| open(name.as_ref()))).find_map(Self::of).ok_or_else(|| {
                Error::new(format_args!(
                    "NVRTC 12 or 13 was not found; install pip's nvidia-cuda-nvrtc, or set {FOLDER_SETTING} to the \
                     folder of libnvrtc. Looked in {folders:?}"
                ))
            })
        };
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
    }
}

/// Machine code for one architecture. A driver may be too old for this NVRTC's PTX, but not for that.
pub(super) fn compile(
    source: &str,
    name: &str,
    (major, minor): (u32, u32),
    options: &[String],
) -> Result<Vec<u8>> {
    let (nvrtc, source, file) = (Nvrtc::get()?, c_string(source)?, c_string(name)?);
    let own = [format!("--gpu-architecture=sm_{major}{minor}"), "--std=c++17".into()];
    let options = own.iter().chain(options).map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
    let (options, mut program): (Vec<_>, _) =
        (options.iter().map(|option| option.as_ptr()).collect(), ptr::null_mut());
    // SAFETY: the texts outlive the program, which is destroyed once, and each buffer has the size that NVRTC asked
    // for. NVRTC refuses a program that it could not create.
    unsafe {
        let mut status =
            (nvrtc.create)(&mut program, source.as_ptr(), file.as_ptr(), 0, ptr::null(), ptr::null());
        if status == 0 {
            status = (nvrtc.compile)(program, options.len() as c_int, options.as_ptr());
        }
        let (output, mut size) = (if status == 0 { &nvrtc.cubin } else { &nvrtc.log }, 0);
        (output.size)(program, &mut size);
        let mut bytes = vec![0; size];
        (output.read)(program, bytes.as_mut_ptr());
        (nvrtc.destroy)(&mut program);
        if status == 0 {
            require!(size > 0, "options", "some that give machine code", "others");
            return Ok(bytes);
        }
        let (cause, log) =
            (CStr::from_ptr((nvrtc.describe)(status)).to_string_lossy(), String::from_utf8_lossy(&bytes));
        Err(Error::new(format_args!(
            "{name} does not compile ({cause}):\n{}",
            log.trim_end_matches(['\0', '\n'])
        )))
    }
}
