//! What the build made.

/// What this copy of the crate was built with: see [`build_info`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BuildInfo {
    /// Whether it has the CUDA kernels.
    pub has_cuda: bool,
    /// If it has not, why, and what to change.
    pub why_no_cuda: Option<&'static str>,
    /// The cards that it has kernels for, as in `TORCH_CUDA_ARCH_LIST`: `8.0+PTX`, `9.0a`.
    pub architectures: Vec<&'static str>,
    /// The release of nvcc, such as `13.0`.
    pub nvcc: Option<&'static str>,
    /// The release of libtorch, such as `2.11`.
    pub libtorch: &'static str,
}

/// Says what was built. Cargo hides a dependency's warnings, so nothing else tells of a build without nvcc before
/// the first CUDA tensor does.
///
/// ```
/// if let Some(reason) = tch_ops::build_info().why_no_cuda {
///     eprintln!("tch-ops runs on the CPU only: {reason}");
/// }
/// ```
pub fn build_info() -> BuildInfo {
    BuildInfo {
        has_cuda: cfg!(cuda),
        why_no_cuda: option_env!("TCH_OPS_NO_CUDA"),
        architectures: option_env!("TCH_OPS_ARCHITECTURES")
            .unwrap_or_default()
            .split_terminator(';')
            .collect(),
        nvcc: option_env!("TCH_OPS_NVCC"),
        libtorch: option_env!("TCH_OPS_LIBTORCH").unwrap_or_default(),
    }
}
