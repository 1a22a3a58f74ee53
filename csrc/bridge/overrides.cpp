// Puts a Rust callback in front of libtorch's kernel for an operator.
#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "bridge/operators.h"

#ifdef TCH_OPS_LIBTORCH_HAS_CUDA
// Declared here because its header needs cuDNN's.
namespace at::native {
size_t _get_cudnn_batch_norm_reserve_space_size(const Tensor& input, bool training);
}
#endif

namespace tch_ops {
namespace {

// libtorch's kernel, as one call would reach it.
struct Original {
  const c10::SafeKernelFunction& kernel;
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;

  void operator()(Stack* stack) const { kernel.callBoxed(op, keys, stack); }
};

// Either replaces the arguments on the stack with the outputs and sets `is_served`, or leaves them.
using Serve = Error (*)(const void* state, Stack*, const Original*, bool* is_served);

struct OverridingKernel final : c10::OperatorKernel {
  OverridingKernel(c10::SafeKernelFunction kernel, Serve serve, const void* state)
      : kernel(std::move(kernel)), serve(serve), state(state) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const Original original{kernel, op, keys};
    bool is_served = false;
    call_rust([&] { return serve(state, stack, &original, &is_served); });
    if (!is_served) return original(stack);
    // An output that nobody asked for is an undefined tensor.
    for (auto output = stack->end() - op.schema().returns().size(); output != stack->end(); ++output) {
      if (output->isNone()) *output = at::Tensor();
    }
  }

  const c10::SafeKernelFunction kernel;
  const Serve serve;
  const void* const state;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Not every release of libtorch has named tensors.
template <class Tensor>
auto has_names(const Tensor& tensor, int) -> decltype(tensor.has_names()) {
  return tensor.has_names();
}
template <class Tensor>
bool has_names(const Tensor&, long) {
  return false;
}

// Words that tell calls apart. Those beyond the room are only counted.
struct Signature {
  int64_t* words;
  size_t room, length = 0;
  std::optional<c10::Device> gpu = std::nullopt;

  void add(int64_t word) {
    if (length < room) words[length] = word;
    ++length;
  }

  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return add(-1);
    // Only libtorch's kernels pass names on, and a call that does not fit goes to them.
    if (has_names(tensor, 0)) length += room;
    const auto address = tensor.has_storage() ? reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) : 0;
    add(tensor.dim() << 32 | int64_t(tensor.scalar_type()) << 24 | int64_t(tensor.device().type()) << 16 |
        uint8_t(tensor.device().index()) << 8 | address % 16);
    for (int64_t size : tensor.sizes()) add(size);
    for (int64_t stride : tensor.strides()) add(stride);
    if (tensor.is_cuda()) gpu = tensor.device();
  }

  // Floats are left out, since a momentum may change with every step.
  void add_value(const c10::IValue& value) {
    if (value.isTensor()) return add(value.toTensor());
    if (value.isInt()) return add(value.toInt());
    if (value.isBool()) return add(value.toBool());
    if (!value.isList()) return add(-1);
    add(value.toListRef().size());
    for (const c10::IValue& element : value.toListRef()) add_value(element);
  }
};

}  // namespace

extern "C" {

// For good, since calls read the dispatcher's table without a lock. An operator that libtorch has no kernel
// for on this device is left alone.
Error tch_ops_override_register(const c10::OperatorHandle* op, Stage device, Serve serve, const void* state) {
  return guarded([&] {
    const auto key = device == Stage::Cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    if (!op->hasComputedKernelForDispatchKey(key)) return;
    auto kernel = std::make_unique<OverridingKernel>(op->getComputedKernelForDispatchKey(key), serve, state);
    auto library = std::make_unique<torch::Library>(
        torch::Library::IMPL, std::string(*op->schema().getNamespace()), key, __FILE__, __LINE__);
    // libtorch warns of every override.
    Silence silence;
    const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
    library->impl(c10::toString(op->operator_name()).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    library.release();
  });
}

Error tch_ops_override_call_original(const Original* original, Stack* stack) {
  return guarded([&] {
    TORCH_CHECK(stack->size() == original->op.schema().arguments().size(), "wrong number of arguments");
    (*original)(stack);
  });
}

// All that can decide who serves the call: its arguments but for values and addresses, libtorch's switches,
// and the stream, which stands for the share of the card. `length` comes in as the room in `words`.
Error tch_ops_override_signature(const Original* original, const Stack* stack, int64_t* words,
                                 size_t* length) {
  return guarded([&] {
    Signature signature{words, *length};
    for (const c10::IValue& value : arguments_of(original->op, *stack)) signature.add_value(value);
    const at::Context& context = at::globalContext();
    signature.add(context.userEnabledCuDNN());
    for (const auto op : {at::Float32Op::CONV, at::Float32Op::MATMUL})
      signature.add(int64_t(context.float32Precision(at::Float32Backend::CUDA, op)));
    if (signature.gpu)
      signature.add(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(*signature.gpu).id());
    *length = signature.length;
  });
}

// libtorch's guess, from which its kernels choose their outputs' strides.
Error tch_ops_tensor_suggests_channels_last(const at::Tensor* tensor, bool* suggests) {
  return guarded([&] { *suggests = tensor->suggest_memory_format() != at::MemoryFormat::Contiguous; });
}

// What cuDNN's batch norm keeps for its backward pass, besides the statistics.
Error tch_ops_cudnn_reserve_bytes([[maybe_unused]] const at::Tensor* x, size_t* bytes) {
  return guarded([&] {
    *bytes = 0;
#ifdef TCH_OPS_LIBTORCH_HAS_CUDA
    if (x->is_cuda()) *bytes = at::native::_get_cudnn_batch_norm_reserve_space_size(*x, true);
#endif
  });
}

}  // extern "C"
}  // namespace tch_ops
