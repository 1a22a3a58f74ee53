// The autograd node of an operator's call. It is built like those of libtorch's own operators, since
// torch::autograd::Function takes the host longer than a small kernel takes the GPU.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable_info.h>
#include <torch/version.h>

#include "bridge/operators.h"

namespace tch_ops {
namespace {

using torch::autograd::variable_list;
using Tensors = c10::SmallVector<at::Tensor, 6>;

c10::ArrayRef<size_t> list_of(Indices indices) { return {indices.first, indices.count}; }

struct OperatorNode final : torch::autograd::Node {
  OperatorNode(const OperatorTable& table, const c10::OperatorHandle& op) : table(table), op(op) {}

  ~OperatorNode() override {
    if (record.call) table.drop(record.call);
  }

  std::string name() const override { return op.operator_name().name + "_backward"; }

  void release_variables() override {
    std::lock_guard lock(mutex_);
    for (auto& variable : saved) variable.reset_data();
  }

  variable_list apply(variable_list&& gradients) override {
    std::lock_guard lock(mutex_);
    Stack values;
    values.reserve(saved.size() + gradients.size());
    for (const auto& variable : saved) values.emplace_back(variable.unpack(getptr()));
    variable_list results(num_outputs());
    if (std::none_of(gradients.begin(), gradients.end(), std::mem_fn(&at::Tensor::defined))) return results;
    for (size_t i = 0; i < gradients.size(); ++i) {
      c10::OptionalDeviceGuard device;
      const bool gets_zeros = !gradients[i].defined() && !output_infos.empty();
      values.emplace_back(gets_zeros ? output_infos[i].zeros(device) : std::move(gradients[i]));
    }
    c10::SmallVector<bool, 16> needed;
    for (size_t i = 0; i < results.size(); ++i) needed.push_back(task_should_compute_output(i));
    call_rust([&] { return table.backward(record.call, &values, needed.data()); });
    for (size_t i = 0; i < results.size(); ++i) {
      if (values.at(i).isTensor()) results[i] = std::move(values[i]).toTensor();
    }
    return results;
  }

  const OperatorTable& table;
  c10::OperatorHandle op;
  Record record{};
  c10::SmallVector<torch::autograd::SavedVariable, 5> saved;
  // For the zeros of unused outputs. With one differentiable output there are none to make.
  std::vector<torch::autograd::VariableInfo> output_infos;
};

auto new_node(const OperatorTable& table, const c10::OperatorHandle& op) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
  return std::shared_ptr<OperatorNode>(new OperatorNode(table, op), torch::autograd::deleteNode);
#else
  return c10::make_intrusive<OperatorNode>(table, op);
#endif
}

bool is_differentiated(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  bool found = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    TORCH_CHECK(!tensor._fw_grad(0).defined(), op.operator_name(), ": has no forward-mode derivative (jvp)");
    found |= tensor.requires_grad();
  });
  return found && c10::GradMode::is_enabled();
}

// The outputs, which leave the stack. A user's operator may give a tensor that is not new, and whose history
// must not be overwritten.
Tensors take_new_outputs(const c10::OperatorHandle& op, Stack* stack, const Tensors& inputs) {
  const size_t count = op.schema().returns().size();
  Tensors outputs;
  auto take = [&](const c10::IValue& value) {
    TORCH_CHECK(value.isTensor() && value.toTensor().defined(), op.operator_name(), ": output ",
                outputs.size(), " is undefined");
    const at::Tensor& output = value.toTensor();
    auto is_same = [&](const at::Tensor& other) { return other.is_same(output); };
    const bool is_old = output.requires_grad() || std::any_of(inputs.begin(), inputs.end(), is_same) ||
                        std::any_of(outputs.begin(), outputs.end(), is_same);
    outputs.push_back(is_old ? output.clone() : output);
  };
  for (const c10::IValue& value : torch::jit::last(*stack, count)) {
    for (const c10::IValue& element :
         value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(&value, 1))
      take(element);
  }
  torch::jit::drop(*stack, count);
  return outputs;
}

}  // namespace

void run_recorded(const OperatorTable& table, const void* definition, const c10::OperatorHandle& op,
                  c10::DispatchKeySet keys, Stack* stack) {
  if (!is_differentiated(op, arguments_of(op, *stack))) {
    at::AutoDispatchBelowAutograd below;
    return op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  TORCH_CHECK(!op.schema().is_mutable(), op.operator_name(),
              ": writes into an argument, so it has no gradient, but an argument requires one");

  Tensors inputs, outputs;
  for_each_tensor(arguments_of(op, *stack), [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
  auto node = new_node(table, op);
  const Record& record = node->record;
  call_rust([&] { return table.record(definition, stack, &node->record); });
  torch::autograd::edge_list edges;
  edges.reserve(inputs.size());
  for (const at::Tensor& input : inputs) edges.push_back(torch::autograd::impl::gradient_edge(input));
  node->set_next_edges(std::move(edges));
  {
    at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    outputs = take_new_outputs(op, stack, inputs);
  }

  for (Indices indices : {record.saved_outputs, record.constant_outputs}) {
    for (size_t index : list_of(indices))
      TORCH_CHECK(index < outputs.size(), op.operator_name(), ": has no output ", index,
                  " to save or to mark");
  }
  const auto constants = list_of(record.constant_outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool has_gradient = torch::autograd::isDifferentiableType(outputs[i].scalar_type()) &&
                              std::find(constants.begin(), constants.end(), i) == constants.end();
    torch::autograd::set_history(has_gradient ? outputs[i] : at::Tensor(), node);
  }
  for (size_t index : list_of(record.saved_inputs)) node->saved.emplace_back(inputs[index], false);
  for (size_t index : list_of(record.saved_outputs))
    node->saved.emplace_back(outputs[index], outputs[index].requires_grad());
  if (outputs.size() > constants.size() + 1) {
    for (const at::Tensor& output : outputs) node->output_infos.emplace_back(output);
  }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15
  torch::autograd::fire_node_creation_hooks(node);
#endif

  if (returns_list(op.schema())) {
    stack->emplace_back(c10::List<at::Tensor>(at::TensorList(outputs)));
  } else {
    std::move(outputs.begin(), outputs.end(), std::back_inserter(*stack));
  }
}

}  // namespace tch_ops
