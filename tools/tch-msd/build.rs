//! Notes in the program where libtorch and the CUDA runtime are, so that it runs once installed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for name in ["DEP_TCH_OPS_LIBTORCH_LIB", "DEP_TCH_OPS_CUDA_LIB"] {
        if let Some(folder) = std::env::var(name).ok().filter(|folder| !folder.is_empty()) {
            println!("cargo::rustc-link-arg-bins=-Wl,-rpath,{folder}");
        }
    }
}
