// What passes between src/sys and csrc/bridge.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tch_ops {

// Null, or a message from malloc that the receiver frees. No exception or panic crosses in its place.
using Error = char*;

enum class Tag : int32_t { None, Bool, Int, SymInt, Float, Str, Tensor, Ints, Floats, Tensors, Bools };

// One value in transit. Tensors and symbolic integers are lent by `pointer`.
struct RawValue {
  Tag tag = Tag::None;
  int64_t integer = 0;  // also the length of a string or list
  double real = 0;
  const void* pointer = nullptr;  // going in, a list's elements as RawValues
};

enum class Stage : int32_t { Cpu, Cuda, Meta };

// Which tensors autocast converts, and to what.
enum class Cast : int32_t {
  Never,
  AllToLow,
  AllButAffineToLow,
  AllToWidest,
  AllLikeFirst,
  ResidualLikeFirst,
};

struct Indices {
  const size_t* first;
  size_t count;
};

// What Rust keeps of a call for its backward pass. The indices live as long as `call`.
struct Record {
  void* call;
  Indices saved_inputs, saved_outputs, constant_outputs;
};

// Here and below, `stack` is one of libtorch's stacks of values.
struct OperatorTable {
  // Replaces the arguments on top of the stack with the output tensors, one entry each.
  Error (*run)(const void* definition, Stage stage, void* stack);
  // Leaves the arguments on the stack.
  Error (*record)(const void* definition, void* stack, Record* record);
  // Replaces the saved tensors and the outputs' gradients with a tensor or None for each input.
  Error (*backward)(const void* call, void* stack, const bool* needed);
  void (*drop)(void* call);
};

struct FunctionTable {
  // Pushes the outputs, the tensors to save, and the indices of the outputs without a gradient.
  Error (*forward)(void* state, void* stack);
  // Replaces the saved tensors, the outputs' gradients and the flags of the inputs that need a gradient
  // with the inputs' gradients.
  Error (*backward)(void* state, void* stack);
  void (*drop)(void* state);
};

struct AutocastState {
  bool enabled;
  int32_t kind;
};

// libtorch's name for a stream. Its streams live as long as the process.
struct StreamId {
  int64_t id;
  int32_t device;
};

// Where the ranks of a process group meet.
struct Rendezvous {
  const char *address, *prefix;  // the prefix sets this group's keys apart in the store
  int64_t timeout_ms;
  int32_t port, rank, size;
  bool hosts_store;
};

struct AllocatorStats {
  uint64_t allocated, peak_allocated, reserved, peak_reserved;
};

}  // namespace tch_ops
