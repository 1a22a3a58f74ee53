// What registering an operator and recording its calls share.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/bridge.h"

namespace tch_ops {

inline c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, Visit&& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isTensorList()) for_each_tensor(value.toListRef(), visit);
  }
}

// Replaces each tensor of an argument with `change(tensor)`.
template <class Change>
void change_tensors(c10::IValue& value, Change&& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isTensorList()) {
    value = c10::fmap(value.toTensorVector(), change);
  }
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool returns_list(const c10::FunctionSchema& schema) {
  return schema.returns().size() == 1 && schema.returns()[0].type()->kind() == c10::TypeKind::ListType;
}

// Runs the call that is on the stack, and enters it into autograd's graph if an argument asks for that.
void run_recorded(const OperatorTable&, const void* definition, const c10::OperatorHandle&,
                  c10::DispatchKeySet, Stack*);

// The kernel of autocast's key for a device.
struct AutocastKernel final : c10::OperatorKernel {
  AutocastKernel(Cast cast, c10::DeviceType device) : cast(cast), device(device) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, Stack*);

  Cast cast;
  c10::DeviceType device;
};

// The kernel of vmap's key.
void run_for_each_sample(const c10::OperatorHandle&, Stack*);

}  // namespace tch_ops
