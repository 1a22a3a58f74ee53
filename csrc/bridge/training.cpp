// What an optimiser and its checkpoint need, and tch lacks: gradients' places and hooks, and the generators.
#include <ATen/Context.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "bridge/bridge.h"

namespace tch_ops {
namespace {

struct GradientHook final : torch::autograd::PostAccumulateGradHook {
  GradientHook(Error (*run)(const void*), void (*drop)(void*), void* state)
      : run(run), drop(drop), state(state) {}
  ~GradientHook() override { drop(state); }

  void operator()(const at::Tensor&) override {
    call_rust([&] { return run(state); });
  }

  Error (*run)(const void*);
  void (*drop)(void*);
  void* state;
};

}  // namespace

extern "C" {

// Null takes the gradient away.
Error tch_ops_gradient_set(const at::Tensor* variable, const at::Tensor* gradient) {
  return guarded([&] { variable->mutable_grad() = gradient ? *gradient : at::Tensor(); });
}

// `run` follows each addition to the gradient, in place of any earlier hook. Owns `state`, even on an error.
Error tch_ops_gradient_hook(const at::Tensor* variable, Error (*run)(const void*), void (*drop)(void*),
                            void* state) {
  return guarded([&] {
    torch::autograd::impl::set_post_acc_grad_hooks(*variable,
                                                   std::make_unique<GradientHook>(run, drop, state));
  });
}

// Gives the state of the default generator of a GPU, or for -1 of the CPU. Then sets `next`, unless it is
// null.
Error tch_ops_generator_swap(int32_t gpu, const at::Tensor* next, at::Tensor** state) {
  return guarded([&] {
    at::Generator generator =
        at::globalContext().defaultGenerator(gpu < 0 ? at::kCPU : at::Device(at::kCUDA, gpu));
    std::lock_guard lock(generator.mutex());
    at::Tensor before = generator.get_state();
    if (next) generator.set_state(*next);
    *state = new at::Tensor(before);
  });
}

}  // extern "C"
}  // namespace tch_ops
