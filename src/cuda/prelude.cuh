// Comes before every kernel that is compiled at run time. NVRTC has no headers, so the usual types are here.

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
#ifdef TCH_OPS_LONG_LONG
using int64_t = long long;
using uint64_t = unsigned long long;
#else
using int64_t = long;
using uint64_t = unsigned long;
#endif

// The two 16-bit types only store: arithmetic converts them to float, and assignment rounds to nearest.
struct float16_t {
  uint16_t bits;

  float16_t() = default;
  __device__ float16_t(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat16_t {
  uint16_t bits;

  bfloat16_t() = default;
  __device__ bfloat16_t(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    uint32_t wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};
