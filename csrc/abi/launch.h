// What every launcher is told besides its parameters.
#pragma once

#include <cstdint>

namespace tch_ops {

// Null, or a message from malloc that the receiver frees.
using Error = char*;

// libtorch's numbers for the types.
enum class ElementType : int32_t { Half = 5, Float = 6, Double = 7, BFloat16 = 15 };

// The share of a GPU that a stream runs on.
struct Card {
  int32_t sms;
  int32_t shared_bytes_per_sm, shared_bytes_per_block;
  int32_t has_wgmma;  // whether the code that it runs was built for sm_90a
};

struct Target {
  void* stream;
  void (*observe)(const char* kernel);  // may be null; else it is told of each launch
  Card card;
  int32_t device;
  int32_t context;  // counts the contexts that this library has met
  ElementType element;
  int32_t is_simulated;  // then there is no GPU to ask or to launch on
};

// For a launch whose shape was chosen with its tiling.
struct Grid {
  int64_t blocks;
  uint32_t threads[2], shared_bytes;
};

// Of a block of common/partial_sums.cuh.
constexpr int kPartialSumThreads = 256;

// A kernel that was compiled at run time. Its handles belong to no context.
struct Module {
  void *library, *kernel;
};

// The device is the current one.
struct ModuleLaunch {
  void* stream;
  void* arguments;  // a pointer to each
  int32_t device;
  uint32_t blocks[3], threads[3], shared_bytes;
};

// Gives `Params` the method `launch` in Rust. A .cu file defines it with TCH_OPS_DEFINE_LAUNCHER.
#define TCH_OPS_LAUNCHER(name, Params) extern "C" Error tch_ops_launch_##name(const Params*, const Target*)

}  // namespace tch_ops
