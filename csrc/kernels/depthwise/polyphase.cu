// Depthwise convolution of any geometry with many taps, in both layouts. Strides and dilations split the
// results and the taps into *phases*. One of each is a dense correlation at stride 1 over a lattice of
// pixels.
//
// Tile:   A block has some channels and one phase of the results, and takes many *tasks*: boxes of results. A
//         thread has 4 x 4 of them. In wgrad a block has one phase of the taps, and a thread up to 4 x 9 taps
//         and a strip of the box, four columns wide.
// Loads:  All threads stage one window (lattice.cuh) in each *pass* of a task, and prefetch the next into
//         L2. The SM's other blocks compute meanwhile. One thread does a pass's index arithmetic ahead.
// Math:   FFMA. A thread slides down the window, and keeps its last four rows in registers.
// Shared: The window in f32, and the weights or the gradient's box, up to 96 KB.
// Bound:  FFMA from rows of five taps on, and below that the bandwidth of shared memory.
#include "kernels/depthwise/lattice.cuh"
#include "kernels/depthwise/staging.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kPolyphaseThreads, kTile = kPolyphaseTile;
using Tiling = PolyphaseTiling;

// The taps of one phase that meet one phase of the results, along one axis and in the order of their pixels.
struct Taps {
  int first, step, count;
  int origin;  // the first one's pixel, for the phase's first result

  __device__ Taps(const PhaseAxis& axis, int result_phase, int tap_phase) {
    const Reach& reach = axis.reach;
    first = reach.first_tap(result_phase, origin) + tap_phase, step = axis.tap_step.divisor;
    count = axis.tap_step.quotient(reach.kernel - first + step - 1);
    // Dgrad's taps run against the pixels.
    if (reach.source_step < 0) first += (count - 1) * step, step = -step;
    origin += (reach.source_step < 0 ? count - 1 : tap_phase) * reach.source_step;
  }
};

// Calls `body` with the length of a run as a constant.
template <int Most = kMaxRun, class Body>
__device__ __forceinline__ void with_run(int length, Body&& body) {
  if (Most == 1 || length == Most) return body(Int<Most>());
  if constexpr (Most > 1) with_run<Most - 1>(length, body);
}

template <int Count>
__device__ __forceinline__ Vector<float, round_up(Count, 4)> load_row(const float* row) {
  return load<round_up(Count, 4)>(row);
}

// accumulators[r][c] += Σ weights[ky][kx] * window[r + ky][c + kx], over `rows` rows of K taps.
template <int K>
__device__ __forceinline__ void correlate(float (&accumulators)[kTile][kTile], const float* window, int pitch,
                                          const float* weights, int weight_pitch, int rows) {
  // A ring, so each round is unrolled over its four positions.
  decltype(load_row<kTile + K - 1>(window)) values[kTile];
#pragma unroll
  for (int r = 0; r < kTile - 1; ++r, window += pitch) values[r] = load_row<kTile + K - 1>(window);
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int top = 0; top < kTile; ++top, window += pitch, weights += weight_pitch) {
      const auto taps = load_row<K>(weights);
      values[(top + kTile - 1) % kTile] = load_row<kTile + K - 1>(window);
#pragma unroll
      for (int i = 0; i < kTile * K * kTile; ++i) {
        const int r = i / (K * kTile), kx = i / kTile % K, c = i % kTile;
        accumulators[r][c] += taps[kx] * values[(top + r) % kTile][c + kx];
      }
      if (--rows == 0) return;
    }
  }
}

// A thread's plane, and the first cell of its results. What is left of its number is in `rest`.
struct Place {
  int plane, cell[3];
  uint32_t rest;

  __device__ explicit Place(const Tiling& t) {
    Digits thread{threadIdx.x};
    plane = t.plane_digit == 0 ? thread.next(t.planes) : 0;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      cell[axis] = thread.next(t.axes[axis].threads) * t.axes[axis].each;
      if (t.plane_digit == 3 - axis) plane = thread.next(t.planes);
    }
    rest = thread.rest;
  }

  __device__ const float* in(const Lattice& lattice) const {
    return reinterpret_cast<const float*>(dynamic_shared) + lattice.start + plane * lattice.plane_pitch +
           cell[0] * lattice.slice_pitch + cell[1] * lattice.pitch + cell[2];
  }
};

// Calls `run(plan, next)` for each of `count` passes, after all threads have ended the last. `next` is null
// if it is not yet made. `make(index)` gives a plan, which then learns from the one before whether to clear
// its lattices.
template <class Plan, class Make, class Run>
__device__ __forceinline__ void for_passes(uint32_t count, const Tiling& t, Make&& make, Run&& run) {
  // The first is the last of the round before.
  __shared__ Plan plans[1 + kPlannedPasses];
  static_assert(sizeof(plans) <= kPlanBytes && kPlannedPasses <= 32);
#pragma unroll 1
  for (uint32_t index = 0; index < count; ++index) {
    __syncthreads();
    if (index % kPlannedPasses == 0) {
      if (threadIdx.x < 32) {
        if (threadIdx.x == 0) plans[0] = index > 0 ? plans[kPlannedPasses] : Plan::unknown(t);
        __syncwarp();
        if (threadIdx.x < kPlannedPasses) plans[1 + threadIdx.x] = make(min(index + threadIdx.x, count - 1));
        __syncwarp();
        if (threadIdx.x < kPlannedPasses) plans[1 + threadIdx.x].follow(plans[threadIdx.x]);
      }
      __syncthreads();
    }
    const Plan* plan = plans + 1 + index % kPlannedPasses;
    run(*plan, (index + 1) % kPlannedPasses > 0 && index + 1 < count ? plan + 1 : nullptr);
  }
}

// As [plane][pass][kz][ky][kx], with the taps in the order of their pixels. A thread takes a row.
template <class T>
__device__ void stage_weights(const Conv& p, const Tiling& t, const int (&phase)[3], int first, int planes) {
  const PhaseAxis &along_z = t.axes[0], &along_y = t.axes[1], &along_x = t.axes[2];
  const int rows = t.passes * along_z.taps * along_y.taps;
#pragma unroll 1
  for (int index = threadIdx.x; index < planes * rows; index += blockDim.x) {
    const int plane = index / rows;
    Digits row{uint32_t(index % rows)};
    float* to =
        reinterpret_cast<float*>(dynamic_shared) + plane * t.weight_plane_pitch + row.rest * t.weight_pitch;
    const int ky = row.next(along_y.taps), kz = row.next(along_z.taps);
    const Taps x(along_x, phase[2], along_x.tap_phases.divmod(row.rest));
    const Taps y(along_y, phase[1], along_y.tap_phases.divmod(row.rest));
    const Taps z(along_z, phase[0], along_z.tap_phases.divmod(row.rest));
    if (kz >= z.count || ky >= y.count) continue;
    const int64_t filter = (first + plane) * p.per_target.divisor + row.rest;
    const T* from = static_cast<const T*>(p.weight) + filter * p.taps() +
                    ((z.first + kz * z.step) * p.y.kernel + y.first + ky * y.step) * p.x.kernel + x.first;
#pragma unroll 4
    for (int kx = 0; kx < x.count; ++kx) to[kx] = widen(from[kx * x.step]);
  }
}

struct Plan {
  Inside window;
  int64_t offset;  // of the task's first result, in the target's channel 0
  int results[3];  // how many of its phase there are from there on
  int taps[3];
  int pass, copy;  // within the task, and which of the channels that it sums
  int needs_zeros;

  __device__ static Plan unknown(const Tiling& t) { return {Inside::whole(t.window)}; }
  __device__ void follow(const Plan& last) { needs_zeros = !window.covers(last.window); }
};

template <class T>
__global__ __launch_bounds__(kThreads, 2) void polyphase_kernel(const __grid_constant__ Conv p,
                                                                const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  const Lattice& window = t.window;
  Digits block{blockIdx.x};
  int phase[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) phase[axis] = t.axes[axis].result_phases.divmod(block.rest);
  const int first = block.next(t.groups) * t.planes;
  const int planes = min(t.planes, int(p.per_target.quotient(p.filters())) - first);
  const Place own(t);
  const bool has_plane = own.rest == 0 && own.plane < planes;
  const float bias = has_plane ? bias_of<T>(p, first + own.plane) : 0;
  stage_weights<T>(p, t, phase, first, planes);
  const Share share(t.tasks, block.rest, p.splits);

  auto make = [&](uint32_t index) {
    Plan plan;
    uint32_t sample = share.first + index / t.passes, copy = plan.pass = index % t.passes;
    int origin[3], result[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const PhaseAxis& along = t.axes[axis];
      const int corner = along.tiles.divmod(sample) * along.tile;
      const Taps taps(along, phase[axis], along.tap_phases.divmod(copy));
      origin[axis] = taps.origin + corner * window.steps[axis].divisor, plan.taps[axis] = taps.count;
      result[axis] = phase[axis] + corner * along.period.divisor;
      plan.results[axis] =
          along.period.quotient(p.target.size(axis) - phase[axis] + along.period.divisor - 1) - corner;
    }
    plan.window = Inside::of(window, p.source, sample, origin), plan.copy = copy;
    plan.offset = p.target.at<char>(sample, 0, result[1], result[2], result[0]) - p.target.at<char>(0, 0);
    return plan;
  };

  float accumulators[kTile][kTile];
  auto channels_of = [&](const Plan& plan) {
    return [&, copy = plan.copy](int plane) {
      return p.per_source.quotient((first + plane) * p.per_target.divisor + copy);
    };
  };
  for_passes<Plan>((share.end - share.first) * t.passes, t, make, [&](const Plan& plan, const Plan* next) {
    if (plan.needs_zeros) clear_lattice(window, planes), __syncthreads();
    stage_lattice<T>(window, plan.window, p.source, planes, channels_of(plan));
    if (next) prefetch_lattice<T>(window, next->window, p.source, planes, channels_of(*next));
    await_stage();
    __syncthreads();
    if (!has_plane || own.cell[0] >= plan.results[0] || own.cell[1] >= plan.results[1] ||
        own.cell[2] >= plan.results[2])
      return;
    if (plan.pass == 0) {
#pragma unroll
      for (int i = 0; i < kTile * kTile; ++i) accumulators[i / kTile][i % kTile] = bias;
    }

    // Rows and slices of taps that meet only padding are skipped.
    const int first_ky = max(plan.window.begin[1] - own.cell[1] - (kTile - 1), 0);
    const int rows = min(plan.taps[1], plan.window.end[1] - own.cell[1]) - first_ky, columns = plan.taps[2];
    const int end_kz = rows > 0 ? min(plan.taps[0], plan.window.end[0] - own.cell[0]) : 0;
#pragma unroll 1
    for (int kz = max(plan.window.begin[0] - own.cell[0], 0); kz < end_kz; ++kz) {
      const float* values = own.in(window) + kz * window.slice_pitch + first_ky * window.pitch;
      const float* weights = reinterpret_cast<const float*>(dynamic_shared) +
                             own.plane * t.weight_plane_pitch +
                             ((plan.pass * t.axes[0].taps + kz) * t.axes[1].taps + first_ky) * t.weight_pitch;
#pragma unroll 1
      for (int kx = 0, run; kx < columns; kx += run) {
        run = columns - kx <= kMaxRun ? columns - kx : kLongRun;
        with_run(run, [&](auto k) {
          correlate<k()>(accumulators, values + kx, window.pitch, weights + kx, t.weight_pitch, rows);
        });
      }
    }
    if (plan.pass < t.passes - 1) return;

    T* target = settled(static_cast<T*>(p.target.data) + plan.offset);
    const uint32_t down = p.target.offset(0, 0, 0, t.axes[1].period.divisor, 0),
                   across = p.target.offset(0, 0, 0, 0, t.axes[2].period.divisor);
    const uint32_t corner =
        p.target.offset(0, first + own.plane, own.cell[0] * t.axes[0].period.divisor, 0, 0) +
        own.cell[1] * down + own.cell[2] * across;
    const int height = plan.results[1] - own.cell[1], width = plan.results[2] - own.cell[2];
    auto write = [&](auto n) {
#pragma unroll
      for (int i = 0; i < kTile * kTile; i += n()) {
        const int r = i / kTile, c = i % kTile;
        Vector<float, n()> values;
#pragma unroll
        for (int k = 0; k < n(); ++k) values[k] = accumulators[r][c + k];
        store_if(r < height && c < width, target + (corner + r * down + c * across), narrow<T>(values));
      }
    };
    if (!p.is_ended())
      return t.result_vector == 4   ? write(Int<4>())
             : t.result_vector == 2 ? write(Int<2>())
                                    : write(Int<1>());
    // In a loop, and with no call, which would cost the main loop its registers.
    const auto affine = affine_of<T>(p.norm, first + own.plane);
    float copies[kTile * kTile];
    memcpy(copies, accumulators, sizeof(copies));
#pragma unroll 1
    for (int i = 0; i < kTile * kTile; ++i) {
      const int r = i / kTile, c = i % kTile;
      if (r < height && c < width)
        store_ended<T, 1>(p.ending, target + (corner + r * down + c * across), {affine(copies[i])});
    }
  });
}

// accumulators[ky][kx] += Σ grads[y][c] * window[y + ky][c + kx], over a strip of `height` rows, for `rows`
// rows of K taps. Returns the sum of the strip.
template <int K>
__device__ __forceinline__ float accumulate_taps(float (&accumulators)[kTile][kMaxRun], const float* window,
                                                 int pitch, const float* grads, int grad_pitch, int height,
                                                 int rows) {
  using Row = Vector<float, kTile>;
  float sum = 0;
  int y = 0;
  // Takes the gradient's last four rows, newest first, and loads that one. Returns whether more are to come.
  auto step = [&](Row& newest, const Row& second, const Row& third, const Row& fourth) {
    const auto values = load_row<kTile + K - 1>(window);
    newest = y < height ? load<kTile>(grads) : Row{};
    auto add = [&](int ky, const Row& row) {
      if (ky >= rows || unsigned(y - ky) >= height) return;
#pragma unroll
      for (int i = 0; i < kTile * K; ++i) accumulators[ky][i % K] += row[i / K] * values[i / K + i % K];
    };
    add(3, fourth), add(2, third), add(1, second), add(0, newest);
    sum += (newest[0] + newest[1]) + (newest[2] + newest[3]);
    window += pitch, grads += grad_pitch;
    return ++y < height + rows - 1;
  };
  Row a{}, b{}, c{}, d{};
#pragma unroll 1
  while (step(a, d, c, b) && step(b, a, d, c) && step(c, b, a, d) && step(d, c, b, a)) continue;
  return sum;
}

struct WgradPlan {
  Inside window, grads;
  int needs_zeros;

  __device__ static WgradPlan unknown(const Tiling& t) {
    return {Inside::whole(t.window), Inside::whole(t.grads)};
  }
  __device__ void follow(const WgradPlan& last) {
    needs_zeros = !window.covers(last.window) | !grads.covers(last.grads) << 1;
  }
};

// The last chunk of an axis may reach beyond the taps, and then reads beyond the window. Those sums are
// dropped.
template <class T>
__global__ __launch_bounds__(kThreads, 2) void polyphase_wgrad_kernel(const __grid_constant__ Conv p,
                                                                      const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  const PhaseAxis &along_z = t.axes[0], &along_y = t.axes[1], &along_x = t.axes[2];
  Digits block{blockIdx.x};
  int tap_phase[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) tap_phase[axis] = t.axes[axis].tap_phases.divmod(block.rest);
  const int first = block.next(t.groups) * t.planes, planes = min(t.planes, p.filters() - first);
  const Place own(t);
  Digits chunk{own.rest};
  const int first_kx = chunk.next(along_x.chunks) * along_x.chunk;
  const int first_ky = chunk.next(along_y.chunks) * along_y.chunk, kz = chunk.rest;
  const Share share(t.tasks, block.rest, p.splits);

  auto make = [&](uint32_t index) {
    uint32_t sample = share.first + index;
    int origin[3], result[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) result[axis] = t.axes[axis].result_phases.divmod(sample);
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const PhaseAxis& along = t.axes[axis];
      result[axis] += along.tiles.divmod(sample) * along.tile * along.period.divisor;
      origin[axis] =
          result[axis] * along.reach.scale + along.reach.offset + tap_phase[axis] * along.reach.source_step;
    }
    return WgradPlan{Inside::of(t.window, p.source, sample, origin),
                     Inside::of(t.grads, p.target, sample, result)};
  };

  float accumulators[kTile][kMaxRun] = {}, bias = 0;
  auto source_channel = [&](int plane) { return p.per_source.quotient(first + plane); };
  auto target_channel = [&](int plane) { return p.per_target.quotient(first + plane); };
  for_passes<WgradPlan>(share.end - share.first, t, make, [&](const WgradPlan& plan, const WgradPlan* next) {
    if (plan.needs_zeros & 1) clear_lattice(t.window, planes);
    if (plan.needs_zeros & 2) clear_lattice(t.grads, planes);
    if (plan.needs_zeros) __syncthreads();
    stage_lattice<T>(t.window, plan.window, p.source, planes, source_channel);
    stage_lattice<T>(t.grads, plan.grads, p.target, planes, target_channel);
    if (next) prefetch_lattice<T>(t.window, next->window, p.source, planes, source_channel);
    if (next) prefetch_lattice<T>(t.grads, next->grads, p.target, planes, target_channel);
    await_stage();
    __syncthreads();

    // A chunk that meets only padding is skipped, but for the first, which sums the bias.
    const int first_tap[3] = {kz, first_ky, first_kx};
    bool is_active = own.plane < planes && kz < along_z.chunks, meets_pixels = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int cell = own.cell[axis] + first_tap[axis], cells = t.axes[axis].each + t.axes[axis].chunk - 1;
      is_active &= own.cell[axis] < plan.grads.end[axis];
      meets_pixels &= cell < plan.window.end[axis] && cell + cells > plan.window.begin[axis];
    }
    if (!is_active || (!meets_pixels && own.rest > 0)) return;
    const float* values = own.in(t.window) + kz * t.window.slice_pitch + first_ky * t.window.pitch + first_kx;
    with_run(along_x.chunk, [&](auto k) {
      bias += accumulate_taps<k()>(accumulators, values, t.window.pitch, own.in(t.grads), t.grads.pitch,
                                   along_y.each, along_y.chunk);
    });
  });

  // Each thread leaves its accumulators as [tap of its chunk, then the bias][thread], and then adds those of
  // a tap.
  float* all = reinterpret_cast<float*>(dynamic_shared);
  const int chunk_taps = along_y.chunk * along_x.chunk, pitch = blockDim.x + 1;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTile * kMaxRun; ++i) {
    const int ky = i / kMaxRun, kx = i % kMaxRun;
    if (ky < along_y.chunk && kx < along_x.chunk)
      all[(ky * along_x.chunk + kx) * pitch + threadIdx.x] = accumulators[ky][kx];
  }
  all[chunk_taps * pitch + threadIdx.x] = bias;
  __syncthreads();
  const Taps z(along_z, 0, tap_phase[0]), y(along_y, 0, tap_phase[1]), x(along_x, 0, tap_phase[2]);
  const int taps = z.count * y.count * x.count, sums = taps + (z.first + y.first + x.first == 0);
  const int sharers = along_z.threads * along_y.threads * along_x.threads;
#pragma unroll 1
  for (int index = threadIdx.x; index < planes * sums; index += blockDim.x) {
    const int plane = index / sums;
    const bool is_bias = index % sums == taps;
    Digits tap{is_bias ? 0u : index % sums};
    const int kx = tap.next(x.count), ky = tap.next(y.count), kz = tap.rest;
    const int its_chunk = (kz * along_y.chunks + ky / along_y.chunk) * along_x.chunks + kx / along_x.chunk;
    const float* terms =
        all + its_chunk * t.planes * sharers + (t.plane_digit == 0 ? plane : plane * sharers) +
        (is_bias ? chunk_taps : ky % along_y.chunk * along_x.chunk + kx % along_x.chunk) * pitch;
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < sharers; ++i) sum += terms[t.plane_digit == 0 ? i * t.planes : i];
    const int place =
        ((z.first + kz * z.step) * p.y.kernel + y.first + ky * y.step) * p.x.kernel + x.first + kx * x.step;
    p.partials_of<float>(block.rest, first + plane)[is_bias ? p.taps() : place] = sum;
  }
}

template <class T>
Error launch_polyphase(const PolyphaseParams& p, const Target& target) {
  if constexpr (is_double<T>) {
    return no_instantiation();
  } else {
    return p.conv.pass == Pass::Wgrad
               ? launch_grid<polyphase_wgrad_kernel<T>>(target, p.grid, p.conv, p.tiling)
               : launch_grid<polyphase_kernel<T>>(target, p.grid, p.conv, p.tiling);
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_polyphase, PolyphaseParams, launch_polyphase)

}  // namespace tch_ops::depthwise
