// CUDA graphs that keep alive the memory they refer to.
#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "bridge/bridge.h"
#include "bridge/cuda/streams.h"

namespace tch_ops {

namespace allocator = c10::cuda::CUDACachingAllocator;

// Tensors made during a capture live in the graph's own pool. Older ones return to the common pool when
// dropped, where a replay would overwrite their successors, so the graph holds each one an operator saw.
struct Graph {
  at::cuda::CUDAGraph graph;
  c10::MempoolId_t pool = at::cuda::graph_pool_handle();
  std::vector<std::pair<size_t, size_t>> older_segments;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> held;
  // Each storage that the capture saw, and where its data lay at the end. Resizing moves that.
  std::unordered_map<const c10::StorageImpl*,
                     std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, const void*>>
      seen;
  at::CallbackHandle observer = 0;

  void hold(const c10::IValue& value) {
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) hold(element);
    }
    if (!value.isTensor()) return;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || !tensor.has_storage() || !(tensor.is_cuda() || tensor.is_cpu())) return;
    const c10::Storage& storage = tensor.storage();
    seen.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl(), nullptr);
    auto address = reinterpret_cast<size_t>(storage.data());
    auto contains = [&](auto segment) { return address - segment.first < segment.second; };
    // A copy from pinned host memory reads it again at each replay.
    if (tensor.is_cpu() || std::any_of(older_segments.begin(), older_segments.end(), contains)) {
      held.emplace(storage.unsafeGetStorageImpl(), storage);
    }
  }

  // Forgets the storages that are gone, and those of the host that no replay reads.
  void note_addresses() {
    for (auto entry = seen.begin(); entry != seen.end();) {
      auto& [weak, data] = entry->second;
      const auto storage = weak.lock();
      data = storage ? storage->data() : nullptr;
      const bool is_used = data && (storage->device().is_cuda() || at::globalContext().isPinnedPtr(data));
      entry = is_used ? std::next(entry) : seen.erase(entry);
    }
  }

  void check_addresses() const {
    for (const auto& entry : seen) {
      const auto storage = entry.second.first.lock();
      TORCH_CHECK(!storage || storage->data() == entry.second.second,
                  "a tensor that the graph uses was resized in place; capture the work again");
    }
  }
};

namespace {

// Backward passes report from other threads. libtorch allows one capture at a time.
std::mutex capture_mutex;
Graph* capturing = nullptr;
// libtorch 2.11 adds a graph to the generator's set as its capture begins, and removes it when it is freed,
// both without a lock.
std::mutex registry_mutex;

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  std::lock_guard lock(capture_mutex);
  if (capturing) {
    for (const c10::IValue& input : call.inputs()) capturing->hold(input);
  }
  return nullptr;
}

void observe_outputs(const at::RecordFunction& call, at::ObserverContext*) {
  std::lock_guard lock(capture_mutex);
  if (capturing) {
    for (const c10::IValue& output : call.outputs()) capturing->hold(output);
  }
}

void stop_observing(Graph& graph) {
  if (graph.observer) at::removeCallback(graph.observer);
  std::lock_guard lock(capture_mutex);
  capturing = nullptr;
}

// When CUDA rejects a capture, libtorch leaves its allocators and its random generator capturing.
void recover_from_rejected_capture(const Graph& graph) {
  cudaGetLastError();
  c10::DeviceIndex device = c10::cuda::current_device();
  free(guarded([&] {
    allocator::endAllocateToPool(device, graph.pool);
    allocator::releasePool(device, graph.pool);
  }));
  free(guarded([&] {
    at::getHostAllocator(at::kCUDA)->end_allocate_to_pool(graph.pool);
    at::getHostAllocator(at::kCUDA)->release_pool(graph.pool);
  }));
  free(guarded([&] {
    std::lock_guard registry(registry_mutex);
    at::cuda::CUDAGraph harmless;
    harmless.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
    // An empty graph would print a warning. This one is never launched.
    cudaLaunchHostFunc(c10::cuda::getCurrentCUDAStream(), [](void*) {}, nullptr);
    harmless.capture_end();
  }));
}

}  // namespace

extern "C" {

// Starts to capture the current stream.
Error tch_ops_graph_begin(Graph** result) {
  return guarded([&] {
    std::lock_guard registry(registry_mutex);
    auto graph = std::make_unique<Graph>();
    if (allocator::name() == "native" && allocator::isEnabled()) {
      for (const auto& segment : allocator::snapshot().segments) {
        graph->older_segments.emplace_back(segment.address, segment.total_size);
      }
    } else {
      graph->older_segments.emplace_back(0, SIZE_MAX);
    }
    {
      std::lock_guard lock(capture_mutex);
      TORCH_CHECK(!capturing, "another graph is being captured");
      capturing = graph.get();
    }
    try {
      graph->observer = at::addThreadLocalCallback(
          at::RecordFunctionCallback(observe, observe_outputs).needsInputs(true).needsOutputs(true));
      // In this mode, what other threads do meanwhile neither fails nor spoils the capture.
      graph->graph.capture_begin(graph->pool, cudaStreamCaptureModeThreadLocal);
    } catch (...) {
      stop_observing(*graph);
      throw;
    }
    *result = graph.release();
  });
}

Error tch_ops_graph_end(Graph* graph) {
  Error error = guarded([&] { graph->graph.capture_end(); });
  if (error) recover_from_rejected_capture(*graph);
  stop_observing(*graph);
  return error ? error : guarded([&] { graph->note_addresses(); });
}

Error tch_ops_graph_replay(Graph* graph) {
  return guarded([&] {
    graph->check_addresses();
    graph->graph.replay();
  });
}

Error tch_ops_graph_free(Graph* graph) {
  std::lock_guard registry(registry_mutex);
  return guarded([&] { delete graph; });
}

// Tells observers, a capture or a profiler, of a launch that bypasses the dispatcher.
Error tch_ops_report_launch(const char* name, const Stack* tensors) {
  return guarded(
      [&] { RECORD_FUNCTION(name, c10::ArrayRef<const c10::IValue>(tensors->data(), tensors->size())); });
}

}  // extern "C"
}  // namespace tch_ops
