//! What a program learns of its build. `tests/python/test_build.py` tests the build script itself.

use tch::Tensor;
use tch_ops::{build_info, f_relu};

use crate::support::{CUDA, assert_error, output_of_own_process, values};

#[test]
fn the_build_says_what_it_made() {
    let info = build_info();
    let has_kernels = !tch_ops::inspect::compiled_kernels().is_empty();
    let signs =
        [info.has_cuda, info.why_no_cuda.is_none(), info.nvcc.is_some(), !info.architectures.is_empty()];
    assert_eq!(signs, [has_kernels; 4], "{info:?}");
    assert!(info.libtorch.starts_with("2."));
}

/// With this setting the driver passes over all machine code.
#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_card_with_only_ptx_is_told_why_it_waits() {
    let has_ptx = build_info().architectures.contains(&"8.0+PTX");
    if let Some(output) = output_of_own_process(&[("CUDA_FORCE_PTX_JIT", "1")]) {
        assert_eq!(
            output.matches("Build with TORCH_CUDA_ARCH_LIST=").count(),
            usize::from(has_ptx),
            "{output}"
        );
        return;
    }
    let y = f_relu(&Tensor::from_slice(&[-1f32, 2.]).to(CUDA));
    if has_ptx {
        assert_eq!(values(&y.unwrap()), [0., 2.])
    } else {
        assert_error(y, &["TORCH_CUDA_ARCH_LIST"])
    }
}
