// One autograd node that stands for every `Function` of a user, and the way into libtorch's engine.
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "bridge/bridge.h"

namespace tch_ops {

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

int64_t version_of(const at::Tensor& tensor) {
  return tensor.requires_grad() && !tensor.is_inference() ? tensor._version() : 0;
}

}  // namespace

struct RustState final : torch::CustomClassHolder {
  RustState(void* state, FunctionTable table) : state(state), table(table) {}
  ~RustState() override { table.drop(state); }

  void* state;
  FunctionTable table;
  size_t input_count = 0;
};

struct RustFunction : torch::autograd::Function<RustFunction> {
  // Function<T> tracks the tensors of a TensorList, but not those of a vector.
  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const c10::intrusive_ptr<RustState>& rust) {
    rust->input_count = inputs.size();
    auto versions = c10::fmap(inputs, version_of);
    Stack values;
    call_rust([&] { return rust->table.forward(rust->state, &values); });
    for (size_t i = 0; i < inputs.size(); ++i) {
      TORCH_CHECK(version_of(inputs[i]) == versions[i], "forward edited input ", i,
                  " in place, which would make its gradient wrong; edit a copy");
    }

    variable_list outputs = values.at(0).toTensorVector(), constant;
    for (int64_t index : values.at(2).toIntVector()) constant.push_back(outputs.at(index));
    context->save_for_backward(values.at(1).toTensorVector());
    context->mark_non_differentiable(constant);
    context->saved_data["rust"] = c10::IValue::make_capsule(rust);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    auto rust = c10::static_intrusive_pointer_cast<RustState>(context->saved_data["rust"].toCapsule());
    std::vector<int64_t> needed(rust->input_count);
    for (size_t i = 0; i < needed.size(); ++i) needed[i] = context->needs_input_grad(i);
    Stack values{context->get_saved_variables(), std::move(gradients), std::move(needed)};
    call_rust([&] { return rust->table.backward(rust->state, &values); });
    variable_list results = values.at(0).toTensorVector();
    results.emplace_back();  // for the argument `rust`
    return results;
  }
};

extern "C" {

// Replaces the list of inputs with the list of outputs. Owns `state` from the start, even on an error.
Error tch_ops_function_apply(void* state, const FunctionTable* table, Stack* stack) {
  return guarded([&] {
    auto rust = c10::make_intrusive<RustState>(state, *table);
    variable_list inputs = stack->at(0).toTensorVector();
    *stack = {RustFunction::apply(at::TensorList(inputs), rust)};
  });
}

// Takes lists of outputs, their gradients and inputs. With no inputs it accumulates into the leaves;
// otherwise it leaves the list of the inputs' gradients.
Error tch_ops_run_backward(Stack* stack, bool keep_graph, bool create_graph) {
  return guarded([&] {
    variable_list outputs = stack->at(0).toTensorVector(), gradients = stack->at(1).toTensorVector();
    variable_list inputs = stack->at(2).toTensorVector(), results;
    if (inputs.empty()) {
      torch::autograd::backward(outputs, gradients, keep_graph, create_graph);
    } else {
      results =
          torch::autograd::grad(outputs, inputs, gradients, keep_graph, create_graph, /*allow_unused=*/true);
    }
    *stack = {std::move(results)};
  });
}

// Exchanges whether this thread's backward passes use a thread for each GPU.
bool tch_ops_backward_threads_swap(bool enabled) {
  auto& state = c10::AutogradState::get_tls_state();
  const bool before = state.get_multithreading_enabled();
  state.set_multithreading_enabled(enabled);
  return before;
}

bool tch_ops_is_tracing() { return torch::jit::tracer::isTracing(); }

bool tch_ops_is_grad_enabled() { return c10::GradMode::is_enabled(); }

}  // extern "C"
}  // namespace tch_ops
