// What all parts of the bridge share. src/sys declares the Rust side.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <vector>

#include "abi/bridge.h"

namespace tch_ops {

using Stack = std::vector<c10::IValue>;

Error describe_current_exception() noexcept;

// The body of every function that Rust calls.
template <class Body>
Error guarded(Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return describe_current_exception();
  }
}

// Runs a Rust callback, and throws its error.
void call_rust(c10::function_ref<Error()> callback);

}  // namespace tch_ops
