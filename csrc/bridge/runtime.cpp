// libtorch's thread pool and switches.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

#include "bridge/bridge.h"

#ifdef TCH_OPS_LIBTORCH_HAS_CUDA
// Declared here because its header needs the CUDA toolkit.
namespace at::cuda {
int warp_size();
}
#endif

namespace tch_ops {

extern "C" {

// A linker drops a library that nothing refers to, and without libtorch_cuda tch sees no GPU.
void tch_ops_keep_libtorch_cuda() {
#ifdef TCH_OPS_LIBTORCH_HAS_CUDA
  [[maybe_unused]] auto* volatile symbol = &at::cuda::warp_size;
#endif
}

// The layout of libtorch's classes changes between releases, and the loader compares only names.
Error tch_ops_check_libtorch() {
  return guarded([] {
    const uint64_t major = aoti_torch_abi_version() >> 56, minor = aoti_torch_abi_version() >> 48 & 0xff;
    if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return;
    throw std::runtime_error(c10::str("tch-ops was built for libtorch " TORCH_VERSION ", but ", major, ".",
                                      minor, " is loaded; rebuild it, or load that libtorch"));
  });
}

// Runs `work` once on each of up to `most` threads of the pool.
Error tch_ops_on_threads(int64_t most, Error (*work)(const void*), const void* state) {
  return guarded([&] {
    at::parallel_for(0, most, 1, [&](int64_t, int64_t) { call_rust([&] { return work(state); }); });
  });
}

// Exchanges this thread's setting with `state`.
Error tch_ops_autocast_swap(bool cuda, bool entering, AutocastState* state) {
  return guarded([&] {
    namespace autocast = at::autocast;
    at::DeviceType device = cuda ? at::kCUDA : at::kCPU;
    AutocastState before{autocast::is_autocast_enabled(device),
                         static_cast<int32_t>(autocast::get_autocast_dtype(device))};
    autocast::set_autocast_dtype(device, static_cast<at::ScalarType>(state->kind));
    autocast::set_autocast_enabled(device, state->enabled);
    // The cache of cast weights does not tell types apart, and goes stale once the weights are updated.
    int depth = entering ? autocast::increment_nesting() : autocast::decrement_nesting();
    if (depth == 0 || before.kind != state->kind) autocast::clear_cache();
    *state = before;
  });
}

Error tch_ops_tf32_get(bool* matmul, bool* convolution) {
  return guarded([&] {
    auto allows = [](at::Float32Op op) {
      return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
    };
    *matmul = allows(at::Float32Op::MATMUL);
    *convolution = allows(at::Float32Op::CONV);
  });
}

Error tch_ops_tf32_set(bool matmul, bool convolution) {
  return guarded([&] {
    at::globalContext().setAllowTF32CuBLAS(matmul);
    at::globalContext().setAllowTF32CuDNN(convolution);
  });
}

}  // extern "C"
}  // namespace tch_ops
