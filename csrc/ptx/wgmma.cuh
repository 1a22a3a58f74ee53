// wgmma: a warpgroup of four warps on Hopper's tensor cores, with operands in shared memory.
#pragma once

#include "abi/tma.h"
#include "ptx/registers.cuh"

namespace tch_ops {

// Operands lie in boxes of 64 swizzled lines. A line runs along K or, if the operand is MN-major, which only
// halves can be, along M or N.
constexpr int kBoxRows = 64, kBoxBytes = kBoxRows * kLineBytes;

template <class T>
constexpr int kLine = kLineBytes / sizeof(T);

// The matrix descriptor of a box in shared memory, with the bytes from eight lines to the next eight, and if
// MN-major to the next box. The swizzle goes by addresses, so it may start on any line of what TMA wrote.
__device__ inline uint64_t box_descriptor(uint32_t address, uint64_t next_lines = 8 * kLineBytes,
                                          uint64_t next_box = kBoxBytes) {
  constexpr uint64_t kSwizzle128 = 1;
  return address % (1 << 18) / 16 | next_box / 16 << 16 | next_lines / 16 << 32 | kSwizzle128 << 62;
}

// Where a byte of a line lies in a box.
__device__ inline int swizzled(uint32_t line, uint32_t byte) {
  return line * kLineBytes + (byte ^ line % 8 * 16);
}

// What a descriptor grows by from one quarter of a box's K to the next.
template <bool MnMajor>
constexpr int kQuarter = (MnMajor ? kBoxBytes : kLineBytes) / 4 / 16;

// Comes before the first wgmma that uses registers which other instructions wrote.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Closes a group of wgmmas.
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` groups are under way.
template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// setmaxnreg: a warpgroup of producers gives registers up, and the consumers take them.
template <int Count>
__device__ void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// bar.sync among one of a block's teams of so many warps. Barrier 0 is that of __syncthreads.
template <int Warps>
__device__ void warps_sync(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(32 * Warps) : "memory");
}

// Keeps nvcc from reading the accumulators before the wait.
template <int N>
__device__ void pin(float (&acc)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

// clang-format off
#define TCH_OPS_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TCH_OPS_NAMES_64 TCH_OPS_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TCH_OPS_NAMES_128 TCH_OPS_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TCH_OPS_NAMES_192 TCH_OPS_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TCH_OPS_NAMES_256 TCH_OPS_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// clang-format on
#define TCH_OPS_ACC_8(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define TCH_OPS_ACC_32(i) TCH_OPS_ACC_8(i), TCH_OPS_ACC_8(i + 4), TCH_OPS_ACC_8(i + 8), TCH_OPS_ACC_8(i + 12)
#define TCH_OPS_ACC_64(i) TCH_OPS_ACC_32(i), TCH_OPS_ACC_32(i + 16)
#define TCH_OPS_ACC_128(i) TCH_OPS_ACC_64(i), TCH_OPS_ACC_64(i + 32)
#define TCH_OPS_ACC_192(i) TCH_OPS_ACC_128(i), TCH_OPS_ACC_64(i + 64)
#define TCH_OPS_ACC_256(i) TCH_OPS_ACC_128(i), TCH_OPS_ACC_128(i + 64)
#define TCH_OPS_WGMMA(n, types, adds_name, rest)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds_name ", 0; wgmma.mma_async.sync.aligned.m64n" #n types \
               " {" TCH_OPS_NAMES_##n "}, " rest "; }"                                                       \
               : TCH_OPS_ACC_##n(0)                                                                          \
               : "l"(a), "l"(b), "r"(adds), "n"(int(MnMajorA)), "n"(int(MnMajorB)))
#define TCH_OPS_WGMMA_OF_TYPE(n, descriptors, adds_name, transposes)                        \
  if constexpr (std::is_same_v<T, float>) {                                                 \
    TCH_OPS_WGMMA(n, "k8.f32.tf32.tf32", adds_name, descriptors ", p, 1, 1");               \
  } else if constexpr (std::is_same_v<T, __half>) {                                         \
    TCH_OPS_WGMMA(n, "k16.f32.f16.f16", adds_name, descriptors ", p, 1, 1, " transposes);   \
  } else {                                                                                  \
    TCH_OPS_WGMMA(n, "k16.f32.bf16.bf16", adds_name, descriptors ", p, 1, 1, " transposes); \
  }

// Starts acc (64 x 2 N) = a * b over a quarter of a box's K, plus acc if `adds`. Each warp has 16
// rows, and each four accumulators are as in `mma`.
template <class T, bool MnMajorA, bool MnMajorB, int N>
__device__ __forceinline__ void wgmma(float (&acc)[N], uint64_t a, uint64_t b, int adds) {
  if constexpr (N == 16) {
    TCH_OPS_WGMMA_OF_TYPE(32, "%16, %17", "%18", "%19, %20")
  } else if constexpr (N == 32) {
    TCH_OPS_WGMMA_OF_TYPE(64, "%32, %33", "%34", "%35, %36")
  } else if constexpr (N == 64) {
    TCH_OPS_WGMMA_OF_TYPE(128, "%64, %65", "%66", "%67, %68")
  } else if constexpr (N == 96) {
    TCH_OPS_WGMMA_OF_TYPE(192, "%96, %97", "%98", "%99, %100")
  } else {
    TCH_OPS_WGMMA_OF_TYPE(256, "%128, %129", "%130", "%131, %132")
  }
}

// The same with each warp's rows of `a` in registers as `mma` takes them.
template <class T, bool MnMajorB>
__device__ __forceinline__ void wgmma(float (&acc)[128], const Vector<uint32_t, 4>& a, uint64_t b, int adds) {
#define TCH_OPS_WGMMA_FROM_REGISTERS(types, rest)                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %133, 0; wgmma.mma_async.sync.aligned.m64n256" types \
               " {" TCH_OPS_NAMES_256 "}, {%128, %129, %130, %131}, %132, p, 1, 1" rest "; }"       \
               : TCH_OPS_ACC_256(0)                                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"(int(MnMajorB)))
  if constexpr (std::is_same_v<T, float>) {
    TCH_OPS_WGMMA_FROM_REGISTERS("k8.f32.tf32.tf32", "");
  } else if constexpr (std::is_same_v<T, __half>) {
    TCH_OPS_WGMMA_FROM_REGISTERS("k16.f32.f16.f16", ", %134");
  } else {
    TCH_OPS_WGMMA_FROM_REGISTERS("k16.f32.bf16.bf16", ", %134");
  }
}

// And for 64 columns of TF32.
__device__ inline void wgmma_tf32(float (&acc)[32], const Vector<uint32_t, 4>& a, uint64_t b, int adds) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 "
      "{" TCH_OPS_NAMES_64 "}, {%32, %33, %34, %35}, %36, p, 1, 1; }"
      : TCH_OPS_ACC_64(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
}

}  // namespace tch_ops
