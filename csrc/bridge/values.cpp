// Values on the dispatcher's stack, symbolic sizes, and what tch cannot do with a tensor.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <cstring>

#include "bridge/bridge.h"
#include "bridge/device_scope.h"

#ifdef TCH_OPS_LIBTORCH_HAS_CUDA
// Declared here because its header needs the CUDA toolkit.
namespace at::cuda {
c10::Allocator* getCUDADeviceAllocator();
}
#endif

namespace tch_ops {

namespace {

c10::SymInt to_size(const RawValue& value) {
  return value.tag == Tag::SymInt ? *static_cast<const c10::SymInt*>(value.pointer)
                                  : c10::SymInt(value.integer);
}

c10::SymDimVector to_sizes(const RawValue* values, size_t count) {
  c10::SymDimVector sizes;
  for (size_t i = 0; i < count; ++i) sizes.push_back(to_size(values[i]));
  return sizes;
}

// Rust owns the result's pointer.
RawValue from_size(const c10::SymInt& size) {
  if (auto known = size.maybe_as_int()) return {Tag::Int, *known};
  return {Tag::SymInt, 0, 0, new c10::SymInt(size)};
}

template <class Element>
c10::IValue to_list(const RawValue& list);

c10::IValue to_ivalue(const RawValue& value) {
  switch (value.tag) {
    case Tag::None:
      return {};
    case Tag::Bool:
      return value.integer != 0;
    case Tag::Int:
      return value.integer;
    case Tag::SymInt:
      return to_size(value);
    case Tag::Float:
      return value.real;
    case Tag::Str:
      return std::string(static_cast<const char*>(value.pointer), value.integer);
    case Tag::Tensor:
      return *static_cast<const at::Tensor*>(value.pointer);
    case Tag::Ints: {
      auto first = static_cast<const RawValue*>(value.pointer);
      bool symbolic = std::any_of(first, first + value.integer, [](auto& v) { return v.tag == Tag::SymInt; });
      return symbolic ? to_list<c10::SymInt>(value) : to_list<int64_t>(value);
    }
    case Tag::Floats:
      return to_list<double>(value);
    case Tag::Bools:
      return to_list<bool>(value);
    case Tag::Tensors:
      return to_list<at::Tensor>(value);
  }
  TORCH_CHECK(false, "unknown value tag");
}

template <class Element>
c10::IValue to_list(const RawValue& list) {
  c10::List<Element> elements;
  elements.reserve(list.integer);
  for (int64_t i = 0; i < list.integer; ++i) {
    const RawValue& element = static_cast<const RawValue*>(list.pointer)[i];
    elements.push_back(element.tag == Tag::None ? Element() : to_ivalue(element).to<Element>());
  }
  return c10::impl::toList(std::move(elements));
}

// Rust owns the result's tensor or symbolic integer; a string stays the stack's.
RawValue from_ivalue(const c10::IValue& value) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? RawValue{Tag::Tensor, 0, 0, new at::Tensor(value.toTensor())}
                                      : RawValue{};
  }
  if (value.isNone()) return {};
  if (value.isInt()) return {Tag::Int, value.toInt()};
  if (value.isBool()) return {Tag::Bool, value.toBool()};
  if (value.isDouble()) return {Tag::Float, 0, value.toDouble()};
  if (value.isSymInt()) return from_size(value.toSymInt());
  if (value.isSymFloat()) return {Tag::Float, 0, value.toSymFloat().guard_float(__FILE__, __LINE__)};
  if (value.isString()) {
    const std::string& text = value.toStringRef();
    return {Tag::Str, static_cast<int64_t>(text.size()), 0, text.data()};
  }
  if (value.isList()) {
    int64_t length = value.toListRef().size();
    if (value.isTensorList()) return {Tag::Tensors, length};
    if (value.isIntList() || value.isSymIntList()) return {Tag::Ints, length};
    if (value.isBoolList()) return {Tag::Bools, length};
    if (value.isDoubleList()) return {Tag::Floats, length};
  }
  TORCH_CHECK(false, "values of type ", value.type()->repr_str(), " are not supported");
}

// Null unless a new tensor beside `like` can skip the dispatcher, which takes longer than the allocation. In
// deterministic mode the dispatcher's way also fills the tensor.
c10::Allocator* direct_allocator([[maybe_unused]] const at::Tensor& like) {
#ifdef TCH_OPS_LIBTORCH_HAS_CUDA
  if (like.is_cuda() && !at::isTensorSubclassLike(like) &&
      !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) &&
      !at::globalContext().deterministicAlgorithms()) {
    return at::cuda::getCUDADeviceAllocator();
  }
#endif
  return nullptr;
}

at::Tensor empty_beside(const at::Tensor& like, at::ScalarType type, c10::SymIntArrayRef sizes,
                        std::optional<c10::SymIntArrayRef> strides) {
  if (c10::Allocator* allocator = direct_allocator(like)) {
    const DeviceScope device(like.device());
    const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
    const auto known = C10_AS_INTARRAYREF_SLOW(sizes);
    return strides ? at::detail::empty_strided_generic(known, C10_AS_INTARRAYREF_SLOW(*strides), allocator,
                                                       keys, type)
                   : at::detail::empty_generic(known, allocator, keys, type, std::nullopt);
  }
  const auto options = at::TensorOptions(like.device()).dtype(type);
  return strides ? at::empty_strided_symint(sizes, *strides, options) : at::empty_symint(sizes, options);
}

}  // namespace

extern "C" {

Stack* tch_ops_stack_new(size_t capacity) {
  auto stack = new Stack;
  stack->reserve(capacity);
  return stack;
}

void tch_ops_stack_free(Stack* stack) { delete stack; }

size_t tch_ops_stack_length(const Stack* stack) { return stack->size(); }

void tch_ops_stack_truncate(Stack* stack, size_t length) { stack->resize(std::min(length, stack->size())); }

Error tch_ops_stack_push(Stack* stack, const RawValue* value) {
  return guarded([&] { stack->push_back(to_ivalue(*value)); });
}

// A negative `element` reads the entry itself, any other an element of that list.
Error tch_ops_stack_read(const Stack* stack, size_t index, int64_t element, RawValue* value) {
  return guarded([&] {
    const c10::IValue& entry = stack->at(index);
    *value = from_ivalue(element < 0 ? entry : entry.toListRef().at(element));
  });
}

void tch_ops_size_free(c10::SymInt* size) { delete size; }

// Arithmetic gives a size. A comparison gives 0 or 1, and records a guard for torch.compile.
Error tch_ops_size_apply(char operation, const RawValue* left, const RawValue* right, RawValue* result) {
  return guarded([&] {
    c10::SymInt a = to_size(*left), b = to_size(*right);
    switch (operation) {
      case '+':
        return void(*result = from_size(a + b));
      case '-':
        return void(*result = from_size(a - b));
      case '*':
        return void(*result = from_size(a * b));
      case '/':
        return void(*result = from_size(a / b));
      case 'M':
        return void(*result = from_size(a.max(b)));
      case '=':
        return void(*result = {Tag::Int, a == b});
      case '<':
        return void(*result = {Tag::Int, a < b});
      case '!':
        return void(*result = {Tag::Int, a.guard_int(__FILE__, __LINE__)});
    }
    TORCH_CHECK(false, "unknown size operation");
  });
}

Error tch_ops_size_describe(const c10::SymInt* size, char** text) {
  return guarded([&] { *text = strdup(c10::str(*size).c_str()); });
}

// Fills `rank` values with the sizes, or with the strides.
Error tch_ops_tensor_extents(const at::Tensor* tensor, bool strides, RawValue* values, size_t rank) {
  return guarded([&] {
    c10::SymIntArrayRef extents = strides ? tensor->sym_strides() : tensor->sym_sizes();
    for (size_t i = 0; i < rank; ++i) values[i] = from_size(extents.at(i));
  });
}

// tch cannot name the Meta device, so the device is taken from a tensor. Null strides mean contiguous.
Error tch_ops_tensor_empty(const at::Tensor* like, int32_t kind, const RawValue* sizes,
                           const RawValue* strides, size_t rank, at::Tensor** result) {
  return guarded([&] {
    const auto shape = to_sizes(sizes, rank), steps = to_sizes(strides, strides ? rank : 0);
    *result =
        new at::Tensor(empty_beside(*like, static_cast<at::ScalarType>(kind), shape,
                                    strides ? std::optional<c10::SymIntArrayRef>(steps) : std::nullopt));
  });
}

// With the same sizes, strides and type.
Error tch_ops_tensor_on_meta(const at::Tensor* like, at::Tensor** result) {
  return guarded([&] {
    *result =
        new at::Tensor(at::empty_strided(like->sizes(), like->strides(), like->options().device(at::kMeta)));
  });
}

bool tch_ops_tensor_is_same(const at::Tensor* a, const at::Tensor* b) { return a->is_same(*b); }

}  // extern "C"
}  // namespace tch_ops
