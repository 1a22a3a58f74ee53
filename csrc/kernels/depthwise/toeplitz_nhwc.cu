// Depthwise kernels of any size and dilation at stride 1, in NHWC halves, as Toeplitz matrices on the tensor
// cores. The channels become planes on their way into shared memory.
//
// Tile:   A block has 8 to 32 channels, and takes many *tasks*: up to 16 rows and `Across` *octets* of
//         columns of one phase. A warp takes one plane at a time.
// Loads:  All threads, 16 bytes of four pixels at a time. The SM's other blocks compute meanwhile,
//         and the next task is prefetched.
// Math:   mma.sync, for each row of the kernel. An octet of results meets `Reach` octets of the window.
// Shared: The planes, whose windows the f32 results replace; and the weights, or in wgrad their sums.
// Bound:  The bandwidth of L1 and shared memory: about half for ldmatrix, and half for the transpositions.
#include "common/reduce.cuh"
#include "kernels/depthwise/depthwise.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kToeplitzNhwcThreads, kWarps = kThreads / 32;
using Tiling = ToeplitzNhwcTiling;
// The upper and the lower eight rows of an octet, as ldmatrix gives them.
using Octet = Vector<uint32_t, 2>;

struct Task {
  uint32_t sample;
  int top, left;      // of its first result
  int rows, columns;  // that exist

  __device__ Task(const Conv& p, const Tiling& t, uint32_t index) : sample(index) {
    const int down = p.y.dilation, across = p.x.dilation;
    left = t.column_phases.divmod(sample), left += t.tiles_across.divmod(sample) * t.width * across;
    top = t.row_phases.divmod(sample), top += t.tiles_down.divmod(sample) * t.height * down;
    rows = min(t.height, int(t.row_phases.quotient(p.target.height - top + down - 1)));
    columns = min(t.width, int(t.column_phases.quotient(p.target.width - left + across - 1)));
  }

  __device__ bool is_empty() const { return rows == 0 || columns == 0; }
};

// A block's channels. A thread moves one vector of eight. Neighbouring planes belong to neighbouring vectors,
// which spreads the lanes over the banks.
struct Planes {
  const Tiling& t;
  int first, vectors, split;

  __device__ Planes(const Tiling& t) : t(t), vectors(1 << t.vector_bits) {
    uint32_t block = blockIdx.x;
    first = t.groups.divmod(block) * 8 * vectors, split = block;
  }

  __device__ int count() const { return 8 * vectors; }
  __device__ int channel_of(int plane) const {
    return first + (plane & (vectors - 1)) * 8 + (plane >> t.vector_bits);
  }
  __device__ char* at(int plane) const { return dynamic_shared + plane * t.plane_bytes; }
  // What follows the planes.
  __device__ char* table(int plane) const { return at(count()) + plane * t.table_bytes; }

  __device__ int own_vector() const { return threadIdx.x & (vectors - 1); }
  __device__ int own_channel() const { return first + 8 * own_vector(); }
  __device__ char* own_plane(int i) const { return at(i * vectors + own_vector()); }
  // The threads of one vector take its pixels round robin.
  __device__ int sharer() const { return threadIdx.x >> t.vector_bits; }
  __device__ int sharers() const { return kThreads >> t.vector_bits; }
};

// Fills `rows` rows of the box in each plane: with `present` pixels of one phase from `corner` on, as (x, y),
// and otherwise with zeros. A thread loads `Ahead` quads at once.
template <class T, int Ahead>
__device__ __forceinline__ void stage(const Conv& p, const Planes& planes, const PlaneBox& box,
                                      const Image& image, uint32_t sample, int2 corner, int2 present,
                                      int rows) {
  const T* source = settled(image.at<T>(sample, planes.own_channel(), corner.y, corner.x));
  // The first cell that lies in the image, and how many do.
  auto inside = [](const Divisor& step, int corner, int size, int present) {
    auto before = [&](int pixel) {
      return min(int(step.quotient(max(pixel - corner, 0) + step.divisor - 1)), present);
    };
    return uint2{uint32_t(before(0)), uint32_t(before(size) - before(0))};
  };
  const uint2 down = inside(planes.t.row_phases, corner.y, image.height, present.y),
              across = inside(planes.t.column_phases, corner.x, image.width, present.x);
  const int64_t row_step = image.row * p.y.dilation, column_step = image.column * p.x.dilation;
  const uint32_t count = planes.own_channel() < p.channels ? rows * box.quads.divisor : 0;
#pragma unroll 1
  for (uint32_t first = planes.sharer(); first < count; first += Ahead * planes.sharers()) {
    Vector<uint32_t, 4> pixels[Ahead][4];
    int places[Ahead];
#pragma unroll
    for (int k = 0; k < Ahead; ++k) {
      uint32_t row = first + k * planes.sharers();
      const uint32_t column = box.quads.divmod(row) * 4, columns = row - down.x < down.y ? across.y : 0;
      const T* pixel = source + row * row_step + column * column_step;
      places[k] = box.start + row * box.pitch + column * sizeof(T);
#pragma unroll
      for (int i = 0; i < 4; ++i, pixel += column_step)
        pixels[k][i] = load_if<4>(column + i - across.x < columns, reinterpret_cast<const uint32_t*>(pixel));
    }
#pragma unroll
    for (int k = 0; k < Ahead; ++k) {
      if (first + k * planes.sharers() >= count) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        auto pair = [&](int x) {
          return __byte_perm(pixels[k][x][i / 2], pixels[k][x + 1][i / 2], i % 2 ? 0x7632 : 0x5410);
        };
        store(reinterpret_cast<uint32_t*>(planes.own_plane(i) + places[k]), Octet{pair(0), pair(2)});
      }
    }
  }
}

template <class T, int Across>
__device__ __forceinline__ void stage_window(const Conv& p, const Tiling& t, const Planes& planes,
                                             const Task& task) {
  const int rows = task.rows + p.y.kernel - 1;
  // The usual windows then take one round.
  stage<T, Across == 7 ? 3 : 2>(p, planes, t.window, p.source, task.sample,
                                {task.left + t.left, task.top + t.top}, {task.columns + p.x.kernel - 1, rows},
                                rows);
}

// Calls a task's own pixels into L2. The blocks whose channels share a line of the cache share that work.
template <class T>
__device__ __forceinline__ void prefetch_task(const Conv& p, const Planes& planes, const Task& task,
                                              const Image& image, int across) {
  const uint32_t sharers = 8 >> planes.t.vector_bits, own = planes.first / planes.count() % sharers;
#pragma unroll 1
  for (uint32_t i = threadIdx.x * sharers + own; i < task.rows * across; i += kThreads * sharers) {
    const int y = task.top + i / across * p.y.dilation, x = task.left + i % across * p.x.dilation;
    if (i % across < task.columns && image.has(y, x)) prefetch(image.at<T>(task.sample, planes.first, y, x));
  }
}

// Calls `work(task, prefetch_next)` for each of the block's tasks.
template <class T, int Across, class Work>
__device__ __forceinline__ void for_tasks(const Conv& p, const Planes& planes, Work&& work) {
  const Share share(planes.t.tasks, planes.split, p.splits);
  Task next(p, planes.t, share.first);
#pragma unroll 1
  for (uint32_t index = share.first; index < share.end; ++index) {
    const Task task = next;
    next = Task(p, planes.t, index + 1);
    if (task.is_empty()) continue;
    work(task, [&](const Image& image) {
      if (index + 1 < share.end) prefetch_task<T>(p, planes, next, image, 8 * Across);
    });
  }
}

// The lane's address for ldmatrix. Those beyond `rows` repeat the last.
__device__ uint32_t own_line(const char* plane, const PlaneBox& box, int rows) {
  const int lane = threadIdx.x % 32;
  return shared_address(plane) + box.start + min(lane % 16, rows - 1) * box.pitch + lane / 16 * 16;
}

template <bool Transposed, int Count>
__device__ __forceinline__ void load_octets(Octet (&octets)[Count], uint32_t line) {
#pragma unroll
  for (int i = 0; i + 1 < Count; i += 2) {
    const auto words = ldmatrix<Transposed>(line + 16 * i);
    octets[i] = {words[0], words[1]}, octets[i + 1] = {words[2], words[3]};
  }
  if (Count % 2) octets[Count - 1] = ldmatrix_pair<Transposed>(line + 16 * (Count - 1));
}

// The zeros outside the band turn a pixel that is not finite into NaN for its neighbours too.
template <class T>
__device__ float plain_sum(const T* window, int pitch, const uint32_t* pairs, int kh, int kw) {
  float sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < kh * kw; ++tap) {
    const int ky = tap / kw, kx = tap % kw;
    sum +=
        widen(*reinterpret_cast<const T*>(pairs + ky * (kw + 2) + kx + 1)) * widen(window[ky * pitch + kx]);
  }
  return sum;
}

// A plane's results, in the place of its window.
template <class T, int Across, int Reach>
__device__ __forceinline__ void correlate(const Conv& p, const Tiling& t, const Task& task, char* plane,
                                          const uint32_t* pairs) {
  const int lane = threadIdx.x % 32, kh = p.y.kernel, kw = p.x.kernel;
  float accumulators[Across][4] = {};
#pragma unroll 1
  for (int first_kx = 0; first_kx < kw + 7; first_kx += 8 * Reach) {
    const uint32_t* entries[Reach];
#pragma unroll
    for (int i = 0; i < Reach; ++i)
      entries[i] = pairs + min(unsigned(first_kx + 8 * i + lane % 4 * 2 - lane / 4 + 1), unsigned(kw + 1));
    uint32_t line = own_line(plane, t.window, task.rows) + first_kx * sizeof(T);
#pragma unroll 1
    for (int ky = 0; ky < kh; ++ky, line += t.window.pitch) {
      uint32_t band[Reach];
#pragma unroll
      for (int i = 0; i < Reach; ++i) band[i] = entries[i][ky * (kw + 2)];
      Octet pixels[Across + Reach - 1];
      load_octets<false>(pixels, line);
#pragma unroll
      for (int n = 0; n < Across; ++n) {
        // Of three octets, the two that one ldmatrix gave go together.
        const int low = Reach == 3 ? n % 2 : 0, lone = Reach == 3 ? 2 - 2 * low : 0;
        const Octet &left = pixels[n + low], &right = pixels[n + low + 1];
        mma<T>(accumulators[n], {left[0], left[1], right[0], right[1]}, band[low], band[low + 1]);
        if (Reach == 3) mma_k8<T>(accumulators[n], pixels[n + lone][0], pixels[n + lone][1], band[lone]);
      }
    }
  }

  auto row_of = [&](int i) { return lane / 4 + i % 4 / 2 * 8; };
  auto column_of = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };
  float total = 0;
#pragma unroll
  for (int i = 0; i < 4 * Across; ++i) total += accumulators[i / 4][i % 4];
  if (isnan(total)) {
    const int pitch = t.window.pitch / sizeof(T);
#pragma unroll 1
    for (int i = 0; i < 4 * Across; ++i) {
      const T* window =
          reinterpret_cast<const T*>(plane) + min(row_of(i), task.rows - 1) * pitch + column_of(i);
      const float sum = plain_sum(window, pitch, pairs, kh, kw);
#pragma unroll
      for (int k = 0; k < 4 * Across; ++k)
        accumulators[k / 4][k % 4] = k == i ? sum : accumulators[k / 4][k % 4];
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4 * Across; i += 2) {
    if (row_of(i) >= task.rows) continue;
    store(reinterpret_cast<float*>(plane) + row_of(i) * t.result_pitch + column_of(i),
          Vector<float, 2>{accumulators[i / 4][i % 4], accumulators[i / 4][i % 4 + 1]});
  }
}

template <class T, int Across, int Reach>
__global__ __launch_bounds__(kThreads, kToeplitzNhwcBlocks) void toeplitz_nhwc_kernel(
    const __grid_constant__ Conv p, const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  const Planes planes(t);
  // Entry kx + 1 of a row holds taps kx and kx + 1, and the last entry zeros.
  auto pairs_of = [&](int plane) { return reinterpret_cast<uint32_t*>(planes.table(plane)); };
  const int kw = p.x.kernel;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < planes.count() * t.entries.divisor; i += kThreads) {
    uint32_t plane = i, ky = t.entries.divmod(plane);
    const int entry = ky, kx = t.row_entries.divmod(ky) - 1,
              channel = min(planes.channel_of(plane), p.channels - 1);
    auto tap = [&](int kx) {
      return unsigned(kx) < unsigned(kw) ? p.flipped_weight<T>(channel, ky * kw + kx) : T(0.f);
    };
    pairs_of(plane)[entry] = pair_of(tap(kx), tap(kx + 1));
  }
  // The bias and the norm in one, for each plane.
  __shared__ Affine<float> affines[32];
  if (threadIdx.x < planes.count()) {
    const int channel = min(planes.channel_of(threadIdx.x), p.channels - 1);
    const auto norm = affine_of<T>(p.norm, channel);
    affines[threadIdx.x] = {norm.scale, norm(bias_of<T>(p, channel))};
  }

  for_tasks<T, Across>(p, planes, [&](const Task& task, auto&& prefetch_next) {
    stage_window<T, Across>(p, t, planes, task);
    prefetch_next(p.source);
    __syncthreads();
#pragma unroll 1
    for (int plane = threadIdx.x / 32; plane < planes.count(); plane += kWarps) {
      if (planes.channel_of(plane) < p.channels)
        correlate<T, Across, Reach>(p, t, task, planes.at(plane), pairs_of(plane));
    }
    __syncthreads();

    Affine<float> own[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = affines[i * planes.vectors + planes.own_vector()];
    T* target = settled(p.target.at<T>(task.sample, planes.own_channel(), task.top, task.left));
    const uint32_t count = planes.own_channel() < p.channels ? task.rows * 8 * Across : 0;
    auto write = [&](const Ending& ending) {
#pragma unroll 1
      for (uint32_t pixel = planes.sharer(); pixel < count; pixel += planes.sharers()) {
        const uint32_t row = pixel / (8 * Across), column = pixel % (8 * Across);
        if (column >= task.columns) continue;
        Vector<float, 8> values;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] =
              own[i](reinterpret_cast<const float*>(planes.own_plane(i))[row * t.result_pitch + column]);
        store_ended(ending, target + p.target.offset(0, 0, 0, row * p.y.dilation, column * p.x.dilation),
                    values);
      }
    };
    p.ending.is_empty() ? write({}) : write(p.ending);
    __syncthreads();
  });
}

// `products` has an octet of the window along n. Along m it has the gradient's octet in the same columns, and
// the one before. Each lane gets the sum of the diagonal (n - m) % 8 = (2 * lane - lane / 4) % 8.
__device__ float sum_diagonal(const float (&products)[4]) {
  const int lane = threadIdx.x % 32, m = lane / 4, n = lane % 4 * 2;
  auto further = [&](float value, int down, int across) {
    return __shfl_sync(kAllLanes, value, (m + down) % 8 * 4 + (n + across) % 8 / 2);
  };
  float sum = (n >= m ? products[0] : products[2]) + further(n + 1 >= m ? products[1] : products[3], 1, 0);
  sum += further(sum, 2, 2);
  return sum + further(sum, 4, 4);
}

// Adds a plane's share of a task to the `sums` of its taps and its bias. K is the rows.
template <class T, int Across, int Reach>
__device__ __forceinline__ void accumulate_taps(const Conv& p, const Tiling& t, const Task& task,
                                                const char* plane, float* sums) {
  const int lane = threadIdx.x % 32, kw = p.x.kernel;
  Octet octets[Across];
  load_octets<true>(octets, own_line(plane, t.grads, 16));
  Vector<uint32_t, 4> grads[Across + 1];
#pragma unroll
  for (int i = 0; i <= Across; ++i) {
    const Octet level = i < Across ? octets[i] : Octet{}, before = i > 0 ? octets[i - 1] : Octet{};
    grads[i] = {level[0], before[0], level[1], before[1]};
  }
  if (p.bias) {
    float totals[4] = {};
    const uint32_t ones = pair_of(T(1.f), T(1.f));
#pragma unroll
    for (int i = 0; i < Across; ++i) mma<T>(totals, grads[i], ones, ones);
    const float total = warp_sum(lane % 4 == 0 ? totals[0] : 0.f);
    if (lane == 0) sums[p.taps()] += total;
  }

#pragma unroll 1
  for (int first_kx = 0; first_kx < kw; first_kx += 8 * (Reach - 1)) {
    // The lanes of a row of `products` keep different octets of taps.
    const int kx = first_kx + lane % 4 * 8 + (lane % 4 * 2 + 8 - lane / 4) % 8;
    uint32_t line = own_line(plane, t.window, task.rows) + first_kx * sizeof(T);
#pragma unroll 1
    for (int ky = 0; ky < p.y.kernel; ++ky, line += t.window.pitch) {
      Octet pixels[Across + Reach - 1];
      load_octets<true>(pixels, line);
      float own = 0;
#pragma unroll
      for (int octet = 0; octet < Reach - 1; ++octet) {
        float products[4] = {};
#pragma unroll
        for (int i = 0; i <= Across; ++i)
          mma<T>(products, grads[i], pixels[i + octet][0], pixels[i + octet][1]);
        const float sum = sum_diagonal(products);
        if (lane % 4 == octet) own = sum;
      }
      if (lane % 4 < Reach - 1 && kx < kw) sums[ky * kw + kx] += own;
    }
  }
}

template <class T, int Across, int Reach>
__global__ __launch_bounds__(kThreads, kToeplitzNhwcBlocks) void toeplitz_nhwc_wgrad_kernel(
    const __grid_constant__ Conv p, const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  const Planes planes(t);
  auto sums_of = [&](int plane) { return reinterpret_cast<float*>(planes.table(plane)); };
#pragma unroll 1
  for (int i = threadIdx.x; i < planes.count() * t.entries.divisor; i += kThreads) sums_of(0)[i] = 0;

  for_tasks<T, Across>(p, planes, [&](const Task& task, auto&& prefetch_next) {
    stage_window<T, Across>(p, t, planes, task);
    stage<T, 2>(p, planes, t.grads, p.target, task.sample, {task.left, task.top}, {task.columns, task.rows},
                16);
    prefetch_next(p.source), prefetch_next(p.target);
    __syncthreads();
#pragma unroll 1
    for (int plane = threadIdx.x / 32; plane < planes.count(); plane += kWarps) {
      if (planes.channel_of(plane) < p.channels)
        accumulate_taps<T, Across, Reach>(p, t, task, planes.at(plane), sums_of(plane));
    }
    __syncthreads();
  });

  __syncthreads();
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < planes.count() * t.entries.divisor; i += kThreads) {
    uint32_t plane = i;
    const int tap = t.entries.divmod(plane), channel = planes.channel_of(plane);
    if (channel < p.channels) p.partials_of<float>(planes.split, channel)[tap] = sums_of(0)[i];
  }
}

template <class T, int Across, int Reach>
Error launch_tile(const ToeplitzNhwcParams& p, const Target& target) {
  return p.conv.pass == Pass::Wgrad
             ? launch_grid<toeplitz_nhwc_wgrad_kernel<T, Across, Reach>>(target, p.grid, p.conv, p.tiling)
             : launch_grid<toeplitz_nhwc_kernel<T, Across, Reach>>(target, p.grid, p.conv, p.tiling);
}

template <class T>
Error launch_toeplitz_nhwc(const ToeplitzNhwcParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    return with_flag(p.tiling.reach == 3, [&](auto is_far) {
      constexpr int kReach = 2 + is_far();
      if (p.tiling.across == 2) return launch_tile<T, 2, kReach>(p, target);
      if (p.tiling.across == 4) return launch_tile<T, 4, kReach>(p, target);
      return p.tiling.across == 7 ? launch_tile<T, 7, kReach>(p, target) : no_instantiation();
    });
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_toeplitz_nhwc, ToeplitzNhwcParams, launch_toeplitz_nhwc)

}  // namespace tch_ops::depthwise
