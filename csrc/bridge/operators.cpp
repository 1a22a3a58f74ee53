// Registers operators that Rust defines, and calls any operator by its handle.
#include "bridge/operators.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "bridge/device_scope.h"

namespace tch_ops {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;

struct RecordingKernel final : c10::OperatorKernel {
  RecordingKernel(const OperatorTable& table, const void* definition)
      : table(table), definition(definition) {}

  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    run_recorded(table, definition, op, keys, stack);
  }

  const OperatorTable& table;
  const void* definition;
};

struct RustKernel final : c10::OperatorKernel {
  RustKernel(const OperatorTable& table, const void* definition, Stage stage, bool is_composite)
      : table(table), definition(definition), stage(stage), is_composite(is_composite) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    auto arguments = arguments_of(op, *stack);
    // Until then MKL picks its own number of threads, so a first call would add in another order than later
    // ones.
    if (stage == Stage::Cpu) at::internal::lazy_init_num_threads();
    std::optional<DeviceScope> device;
    if (stage == Stage::Cuda) {
      for_each_tensor(arguments, [&](const at::Tensor& tensor) {
        if (tensor.is_cuda() && !device) device.emplace(tensor.device());
      });
    }

    // The outputs have their type by now, so what computes them must not be cast again.
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

    // Here and not where the call is recorded, since an outer level of torch.func records it again in
    // between.
    c10::AutoGradMode gradients(is_composite && c10::GradMode::is_enabled());

    // TorchScript's stack holds more than this call's arguments.
    const size_t below = stack->size() - arguments.size();
    call_rust([&] { return table.run(definition, stage, stack); });
    const size_t count = stack->size() - below;
    if (returns_list(schema)) {
      c10::List<at::Tensor> list;
      list.reserve(count);
      for (size_t i = below; i < stack->size(); ++i) list.push_back(std::move((*stack)[i]).toTensor());
      stack->resize(below);
      stack->emplace_back(std::move(list));
    } else {
      TORCH_CHECK(count == schema.returns().size(), schema.operator_name(), ": the schema has ",
                  schema.returns().size(), " outputs, but the operator gave ", count);
    }
  }

  const OperatorTable& table;
  const void* definition;
  Stage stage;
  bool is_composite;
};

using RunCommand = Error (*)(const void* command, Stack*);

struct CommandKernel final : c10::OperatorKernel {
  CommandKernel(RunCommand run, const void* command) : run(run), command(command) {}

  void operator()(const OperatorHandle&, DispatchKeySet, Stack* stack) {
    call_rust([&] { return run(command, stack); });
  }

  RunCommand run;
  const void* command;
};

// libtorch's own kernel for negated and conjugated views asserts that a written argument is also returned.
void write_through_view(const OperatorHandle& op, Stack* stack) {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  auto value = stack->end() - op.schema().arguments().size();
  for (const c10::Argument& argument : op.schema().arguments()) {
    change_tensors(*value++, [&](const at::Tensor& view) {
      at::Tensor plain = view.resolve_conj().resolve_neg();
      if (is_written(argument) && !plain.is_same(view)) written.emplace_back(view, plain);
      return plain;
    });
  }
  op.callBoxed(stack);
  for (const auto& [view, plain] : written) view.copy_(plain);
}

// Lets autograd notice that a tensor it saved was overwritten.
void count_writes(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  auto arguments = arguments_of(op, *stack);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(op.schema().arguments()[i])) continue;
    for_each_tensor(arguments.slice(i, 1),
                    [](const at::Tensor& t) { t.unsafeGetTensorImpl()->bump_version(); });
  }
  at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

bool is_supported(c10::TypePtr type) {
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  auto list = type->cast<c10::ListType>();
  switch ((list ? list->getElementType() : type)->kind()) {
    case c10::TypeKind::TensorType:
    case c10::TypeKind::IntType:
    case c10::TypeKind::FloatType:
      return true;
    case c10::TypeKind::BoolType:
    case c10::TypeKind::StringType:
      return !list;
    default:
      return false;
  }
}

void check_schema(const c10::FunctionSchema& schema, bool may_alias) {
  TORCH_CHECK(schema.getNamespace(), "the schema of ", schema.name(),
              " needs a namespace, as in my_ops::name");
  for (const c10::Argument& argument : schema.arguments()) {
    TORCH_CHECK(is_supported(argument.type()), schema.name(), ": argument ", argument.name(),
                " has the type ", argument.type()->repr_str(), ", which is not supported");
  }
  for (const c10::Argument& output : schema.returns()) {
    TORCH_CHECK(((returns_list(schema) && *output.type() == *c10::ListType::ofTensors()) ||
                 *output.type() == *c10::TensorType::get()) &&
                    (may_alias || !output.alias_info()),
                schema.name(), ": must return new tensors, or one list of them");
  }
}

// The name being taken by another schema is an error.
bool is_registered(const c10::FunctionSchema& schema) {
  auto existing = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  TORCH_CHECK(!existing || existing->schema() == schema, schema.operator_name(),
              " is already registered, as ", existing->schema());
  return existing.has_value();
}

std::unique_ptr<torch::Library> library_for(const c10::FunctionSchema& schema) {
  return std::make_unique<torch::Library>(torch::Library::FRAGMENT, std::string(*schema.getNamespace()),
                                          std::nullopt, __FILE__, __LINE__);
}

}  // namespace

extern "C" {

// The table lives for ever. `is_new` comes back false, and nothing changes, if the very same schema is
// registered already.
Error tch_ops_operator_register(const char* text, Cast cast, bool composite, const OperatorTable* table,
                                const void* definition, bool* is_new) {
  return guarded([&] {
    c10::FunctionSchema schema = torch::schema(text);
    check_schema(schema, composite);
    const std::string name = c10::toString(schema.operator_name());
    *is_new = !is_registered(schema);
    if (!*is_new) return;

    auto library = library_for(schema);
    auto add = [&](DispatchKey key, torch::CppFunction kernel) {
      library->impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
    };
    library->def(text);
    auto add_stage = [&](DispatchKey key, Stage stage) {
      add(key, torch::CppFunction::makeFromBoxedFunctor(
                   std::make_unique<RustKernel>(*table, definition, stage, composite)));
    };
    if (composite) {
      add_stage(DispatchKey::CompositeImplicitAutograd, Stage::Meta);
      add_stage(DispatchKey::FuncTorchBatched, Stage::Meta);
    } else {
      add_stage(DispatchKey::CPU, Stage::Cpu);
      add_stage(DispatchKey::CUDA, Stage::Cuda);
      add_stage(DispatchKey::Meta, Stage::Meta);
      add(DispatchKey::FuncTorchBatched, torch::CppFunction::makeFromBoxedFunction<run_for_each_sample>());
      add(DispatchKey::Autograd,
          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RecordingKernel>(*table, definition)));
    }
    if (schema.is_mutable()) {
      add(DispatchKey::ADInplaceOrView, torch::CppFunction::makeFromBoxedFunction<count_writes>());
      for (DispatchKey key : {DispatchKey::Negative, DispatchKey::Conjugate})
        add(key, torch::CppFunction::makeFromBoxedFunction<write_through_view>());
    } else if (cast != Cast::Never) {
      auto kernel = [&](c10::DeviceType device) {
        return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>(cast, device));
      };
      add(DispatchKey::AutocastCPU, kernel(at::kCPU));
      add(DispatchKey::AutocastCUDA, kernel(at::kCUDA));
    }
    // Destroying a library would unregister its operators.
    library.release();
  });
}

// An operator without tensors. Nothing changes if the very same schema is registered already.
Error tch_ops_command_register(const char* text, RunCommand run, const void* command) {
  return guarded([&] {
    // Otherwise TorchScript takes it for a pure function, and drops or moves its calls.
    c10::FunctionSchema schema = torch::schema(text, c10::AliasAnalysisKind::CONSERVATIVE);
    if (is_registered(schema)) return;
    auto library = library_for(schema);
    library->def(std::move(schema), torch::dispatch(DispatchKey::CompositeExplicitAutograd,
                                                    torch::CppFunction::makeFromBoxedFunctor(
                                                        std::make_unique<CommandKernel>(run, command))));
    library.release();
  });
}

// Also pushes the names of the operator's arguments.
Error tch_ops_operator_find(const char* name, const char* overload, OperatorHandle** op, Stack* names) {
  return guarded([&] {
    auto found = c10::Dispatcher::singleton().findSchema({name, overload});
    TORCH_CHECK(found, "no operator is registered as ", c10::OperatorName(name, overload));
    for (const c10::Argument& argument : found->schema().arguments()) names->emplace_back(argument.name());
    *op = new OperatorHandle(*found);
  });
}

void tch_ops_operator_free(OperatorHandle* op) { delete op; }

// Checks the arguments' types against the schema, and appends the defaults of those left out.
Error tch_ops_operator_complete(const OperatorHandle* op, Stack* stack) {
  return guarded([&] {
    // libtorch's check does not take symbolic sizes for the integers that they stand for.
    Stack plain = *stack;
    for (c10::IValue& value : plain) {
      if (value.isSymInt()) value = 0;
      if (value.isSymIntList()) value = std::vector<int64_t>();
    }
    op->schema().checkAndNormalizeInputs(plain);
    stack->insert(stack->end(), plain.begin() + stack->size(), plain.end());
  });
}

Error tch_ops_operator_call(const OperatorHandle* op, Stack* stack) {
  return guarded([&] {
    size_t expected = op->schema().arguments().size();
    TORCH_CHECK(stack->size() == expected, op->operator_name(), ": expected ", expected, " arguments, got ",
                stack->size());
    op->callBoxed(stack);
  });
}

}  // extern "C"
}  // namespace tch_ops
