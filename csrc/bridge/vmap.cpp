// torch.func.vmap, as a loop over the samples. libtorch's own loop takes no lists of tensors.
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/stack.h>

#include "bridge/operators.h"

namespace tch_ops {

void run_for_each_sample(const c10::OperatorHandle& op, Stack* stack) {
  namespace functorch = at::functorch;
  c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
  const c10::FunctionSchema& schema = op.schema();
  const auto layer = functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, op.operator_name(), ": got a tensor that has left its vmap");
  const int64_t level = layer->layerId();

  std::optional<int64_t> count;
  for_each_tensor(arguments_of(op, *stack), [&](const at::Tensor& tensor) {
    const auto [samples, axis] = functorch::unwrapTensorAtLevel(tensor, level);
    if (axis) count = samples.size(*axis);
  });
  if (!count) return op.callBoxed(stack);

  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  std::vector<std::vector<at::Tensor>> outputs;
  // Without samples, one of zeros gives the outputs' shapes.
  for (int64_t sample = 0; sample < std::max<int64_t>(*count, 1); ++sample) {
    Stack call = arguments;
    for (size_t i = 0; i < call.size(); ++i) {
      change_tensors(call[i], [&](const at::Tensor& tensor) {
        const auto [samples, axis] = functorch::unwrapTensorAtLevel(tensor, level);
        TORCH_CHECK(axis || !is_written(schema.arguments()[i]), op.operator_name(), ": argument `",
                    schema.arguments()[i].name(),
                    "`: expected a tensor that vmap maps over, got a shared one");
        if (!axis) return samples;
        return *count > 0 ? samples.select(*axis, sample) : samples.sum(*axis);
      });
    }
    op.callBoxed(&call);
    size_t index = 0;
    for_each_tensor(call, [&](const at::Tensor& output) {
      if (sample == 0) outputs.emplace_back();
      outputs.at(index++).push_back(output);
    });
  }

  const auto batched = c10::fmap(outputs, [&](const std::vector<at::Tensor>& samples) {
    const at::Tensor all = at::stack(samples);
    return functorch::makeBatched(*count > 0 ? all : all.narrow(0, 0, 0), 0, level);
  });
  if (returns_list(schema)) {
    stack->emplace_back(batched);
  } else {
    stack->insert(stack->end(), batched.begin(), batched.end());
  }
}

}  // namespace tch_ops
