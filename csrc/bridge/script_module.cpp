// libtorch's passes over a TorchScript model, which tch does not bind: freezing, and rewriting by patterns.
#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/frozen_conv_folding.h>
#include <torch/csrc/jit/passes/frozen_graph_optimizations.h>
#include <torch/csrc/jit/passes/frozen_linear_folding.h>
#include <torch/csrc/jit/passes/graph_rewrite_helper.h>
#include <torch/csrc/jit/passes/remove_mutation.h>
#include <torch/csrc/jit/serialization/import.h>

#include "bridge/bridge.h"

namespace tch_ops {
namespace {

namespace jit = torch::jit;

std::shared_ptr<jit::Graph> graph_of(const jit::Module& module) {
  return module.get_method("forward").graph();
}

void for_each_node(jit::Block* block, c10::function_ref<void(jit::Node*)> visit) {
  for (jit::Node* node : block->nodes()) {
    visit(node);
    for (jit::Block* inner : node->blocks()) for_each_node(inner, visit);
  }
}

// Freezing makes variables constants. `change` gets each floating tensor among them that is no scalar.
void change_constants(jit::Graph& graph,
                      c10::function_ref<at::Tensor(jit::Node*, const at::Tensor&)> change) {
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->kind() != c10::prim::Constant || !node->output()->type()->cast<c10::TensorType>()) return;
    const at::Tensor& tensor = node->t(c10::attr::value);
    if (!tensor.is_floating_point() || tensor.dim() == 0) return;
    node->t_(c10::attr::value, change(node, tensor));
    node->output()->inferTypeFrom(node->t(c10::attr::value));
  });
}

// The same for the constants that one node reads. Their other readers keep the old ones.
void change_operands(jit::Node* node, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  jit::WithInsertPoint before(node);
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    const auto operand = jit::toIValue(node->input(i));
    if (operand && operand->isTensor() && operand->toTensor().is_floating_point())
      node->replaceInput(i, node->owningGraph()->insertConstant(change(operand->toTensor())));
  }
}

bool is_convolution(const jit::Node* node) {
  return std::string_view(node->kind().toQualString()).rfind("aten::conv", 0) == 0;
}

bool is_weight_of_convolution(const jit::Use& use) { return use.offset == 1 && is_convolution(use.user); }

// Each variable that was converted to another type, and what it held before.
using Conversions = std::vector<std::pair<at::Tensor, at::Tensor>>;

// Folds in f64 from the values before their conversion, so a weight is rounded once, and a variance need not
// fit the new type.
void fold_batch_norms(std::shared_ptr<jit::Graph>& graph, const Conversions& conversions) {
  std::unordered_map<jit::Node*, at::ScalarType> types;
  for_each_node(graph->block(), [&](jit::Node* norm) {
    if (norm->kind() != c10::aten::batch_norm) return;
    jit::Node* layer = norm->input(0)->node();
    if (!is_convolution(layer) && layer->kind() != c10::aten::linear) return;
    for (jit::Node* node : {layer, norm}) {
      change_operands(node, [&](const at::Tensor& tensor) {
        types.emplace(node, tensor.scalar_type());
        for (const auto& [converted, original] : conversions) {
          if (converted.is_alias_of(tensor) && converted.is_set_to(tensor)) return original.to(at::kDouble);
        }
        return tensor.to(at::kDouble);
      });
    }
  });
  jit::FoldFrozenConvBatchnorm(graph);
  jit::FoldFrozenLinearBatchnorm(graph);
  // The folded layers, and the pairs that could not be folded.
  for_each_node(graph->block(), [&](jit::Node* node) {
    if (const auto type = types.find(node); type != types.end())
      change_operands(node, [&](const at::Tensor& tensor) { return tensor.to(type->second); });
  });
  jit::EliminateDeadCode(graph);
}

// A pattern's input must have its declared type, and one named `is_6` or `is_none` must be that constant.
bool fits(const jit::Value& input, jit::Value& matched) {
  if (!matched.type()->isSubtypeOf(*input.type())) return false;
  const std::string name = input.debugName();
  if (name.rfind("is_", 0) != 0) return true;
  const auto constant = jit::toIValue(&matched);
  if (!constant) return false;
  if (constant->isString()) return constant->toStringRef() == name.substr(3);
  return constant->isScalar() && constant->toScalar().toDouble() == std::stod(name.substr(3));
}

void flatten(const c10::IValue& value, Stack& tensors) {
  if (value.isTuple()) {
    for (const c10::IValue& element : value.toTupleRef().elements()) flatten(element, tensors);
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) flatten(element, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) flatten(entry.value(), tensors);
  } else {
    TORCH_CHECK(value.isTensor(), "the model must return tensors, but gave ", value.type()->repr_str());
    tensors.push_back(value);
  }
}

}  // namespace

extern "C" {

// Loads onto a GPU, or for -1 the CPU, converts to `kind` unless that is -1, freezes, and folds batch
// norms. `has_state` says whether a call changes the model.
Error tch_ops_script_load(const char* path, int32_t gpu, int32_t kind, bool channels_last,
                          jit::Module** result, bool* has_state) {
  return guarded([&] {
    c10::AutoGradMode gradients(false);
    jit::Module module = jit::load(path, gpu < 0 ? at::kCPU : at::Device(at::kCUDA, gpu));
    TORCH_CHECK(module.find_method("forward"), "it has no method `forward`");
    const auto type = static_cast<at::ScalarType>(kind);
    // Before freezing, which makes constants of the types that the model's code reads.
    Conversions conversions;
    for (const c10::IValue& attribute : module.attributes()) {
      if (kind < 0 || !attribute.isTensor() || !attribute.toTensor().is_floating_point()) continue;
      const at::Tensor &variable = attribute.toTensor(), original = variable.detach();
      variable.set_data(original.to(type));
      if (variable.has_storage()) conversions.emplace_back(variable, original);
    }
    // Only a frozen model lacks this attribute.
    if (module.hasattr("training")) {
      module.eval();
    } else if (kind >= 0) {
      change_constants(*graph_of(module),
                       [&](jit::Node*, const at::Tensor& tensor) { return tensor.to(type); });
    }
    module = jit::freeze(module, std::nullopt, /*optimize_numerics=*/false);

    auto graph = graph_of(module);
    jit::graph_rewrite_helper::replaceConvolutionWithAtenConv(graph);
    fold_batch_norms(graph, conversions);
    jit::OptimizeFrozenGraph(graph);
    jit::RemoveTensorMutation(graph);
    change_constants(*graph, [&](jit::Node* node, const at::Tensor& tensor) {
      const auto& uses = node->output()->uses();
      if (!channels_last || tensor.dim() < 4 ||
          !std::all_of(uses.begin(), uses.end(), is_weight_of_convolution))
        return tensor;
      return tensor.contiguous(tensor.dim() == 4 ? at::MemoryFormat::ChannelsLast
                                                 : at::MemoryFormat::ChannelsLast3d);
    });
    // Freezing keeps only the attributes that change.
    *has_state = false;
    for_each_node(graph->block(), [&](jit::Node* node) {
      *has_state |= node->kind() == c10::prim::GetAttr || node->kind() == c10::prim::SetAttr;
    });
    *result = new jit::Module(module);
  });
}

// Both are graphs in TorchScript's IR, and `result` is the operator that the replacement calls. Before any
// run.
Error tch_ops_script_rewrite(jit::Module* module, const char* pattern, const char* replacement,
                             const char* result, int64_t* count) {
  return guarded([&] {
    auto graph = graph_of(*module);
    auto add_calls = [&, kind = c10::Symbol::fromQualString(result)](int64_t sign) {
      for_each_node(graph->block(), [&](jit::Node* node) { *count += sign * (node->kind() == kind); });
    };
    *count = 0;
    add_calls(-1);
    std::optional<jit::AliasDb> aliases;
    jit::SubgraphRewriter rewriter;
    rewriter.RegisterRewritePattern(pattern, replacement);
    rewriter.runOnGraph(graph, [&](const jit::Match& match, const auto&) {
      if (!aliases) aliases.emplace(graph);
      // The replacement reads its inputs at another time than the pattern did, so nothing may write to them.
      return std::all_of(match.values_map.begin(), match.values_map.end(), [&](const auto& pair) {
        const auto& [own, matched] = pair;
        return own->node()->kind() != c10::prim::Param ||
               (fits(*own, *matched) && !aliases->hasWriters(matched));
      });
    });
    add_calls(1);
    if (*count > 0) jit::EliminateDeadCode(graph);
  });
}

// Replaces the inputs with every tensor that `forward` returns.
Error tch_ops_script_run(const jit::Module* module, Stack* stack) {
  return guarded([&] {
    c10::AutoGradMode gradients(false);
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    flatten(module->get_method("forward")(std::exchange(*stack, {})), *stack);
  });
}

void tch_ops_script_free(jit::Module* module) { delete module; }

}  // extern "C"
}  // namespace tch_ops
