// Converts an operator's arguments while autocast is on.
#include <ATen/autocast_mode.h>

#include <set>

#include "bridge/operators.h"

namespace tch_ops {
namespace {

// Empty if nothing is to be converted.
std::optional<at::ScalarType> type_for(Cast cast, c10::DeviceType device,
                                       c10::ArrayRef<c10::IValue> arguments) {
  if (cast == Cast::AllToLow || cast == Cast::AllButAffineToLow)
    return at::autocast::get_autocast_dtype(device);
  std::optional<at::ScalarType> type;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    // As in PyTorch, a 0-d tensor does not widen the others.
    if (!tensor.is_floating_point() || tensor.dim() == 0) return;
    if (!type) type = tensor.scalar_type();
    if (cast == Cast::AllToWidest) type = c10::promoteTypes(*type, tensor.scalar_type());
  });
  return type;
}

bool converts(Cast cast, const std::string& argument) {
  if (cast == Cast::ResidualLikeFirst) return argument == "residual";
  static const std::set<std::string> of_norms{"scale", "offset",       "mean",
                                              "var",   "running_mean", "running_var"};
  return cast != Cast::AllButAffineToLow || !of_norms.count(argument);
}

}  // namespace

void AutocastKernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  if (const auto type = type_for(cast, device, arguments_of(op, *stack))) {
    auto value = stack->end() - op.schema().arguments().size();
    for (const c10::Argument& argument : op.schema().arguments()) {
      if (converts(cast, argument.name())) {
        change_tensors(*value, [&](const at::Tensor& tensor) {
          const bool is_scalar = cast == Cast::AllToWidest && tensor.dim() == 0 && tensor.is_cpu();
          return is_scalar ? tensor : at::autocast::cached_cast(*type, tensor, device);
        });
      }
      ++value;
    }
  }
  op.callBoxed(stack);
}

}  // namespace tch_ops
