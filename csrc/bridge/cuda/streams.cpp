// libtorch's streams, events and caching allocator.
#include "bridge/cuda/streams.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>

#include "bridge/bridge.h"

namespace tch_ops {

namespace allocator = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAEvent;

extern "C" {

// Comes before any other use of a device by its index.
Error tch_ops_device_prepare(int64_t device) {
  return guarded([&] {
    int count = c10::cuda::device_count();
    TORCH_CHECK(count > 0, "no CUDA device is available");
    TORCH_CHECK(0 <= device && device < count, "there is no CUDA device ", device, "; this machine has ",
                count);
    at::globalContext().lazyInitDevice(c10::kCUDA);
  });
}

// Exchanges the current device with `device`.
Error tch_ops_device_enter(int32_t* device) {
  return guarded([&] { *device = c10::cuda::ExchangeDevice(*device); });
}

// Makes no context on a device that has none, as libtorch's own guards make none.
Error tch_ops_device_restore(int32_t device) {
  return guarded([&] { C10_CUDA_CHECK(c10::cuda::MaybeSetDevice(device)); });
}

Error tch_ops_stream_current(int32_t device, StreamId* stream) {
  return guarded([&] { *stream = id_of(c10::cuda::getCurrentCUDAStream(device)); });
}

Error tch_ops_stream_pooled(int32_t device, bool high_priority, StreamId* stream) {
  return guarded([&] { *stream = id_of(c10::cuda::getStreamFromPool(high_priority, device)); });
}

// It is never destroyed, since the allocator's blocks keep naming it.
Error tch_ops_stream_create(int32_t device, StreamId* stream) {
  return guarded([&] {
    const c10::cuda::CUDAGuard on_device(device);
    cudaStream_t handle;
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
    *stream = id_of(c10::cuda::getStreamFromExternal(handle, device));
  });
}

Error tch_ops_stream_make_current(StreamId stream) {
  return guarded([&] { c10::cuda::setCurrentCUDAStream(stream_of(stream)); });
}

Error tch_ops_stream_handle(StreamId stream, cudaStream_t* handle) {
  return guarded([&] { *handle = stream_of(stream).stream(); });
}

Error tch_ops_stream_synchronize(StreamId stream) {
  return guarded([&] { stream_of(stream).synchronize(); });
}

Error tch_ops_stream_is_done(StreamId stream, bool* done) {
  return guarded([&] { *done = stream_of(stream).query(); });
}

Error tch_ops_stream_record_tensor(StreamId stream, const at::Tensor* tensor) {
  return guarded([&] { tensor->record_stream(stream_of(stream).unwrap()); });
}

Error tch_ops_event_record(StreamId stream, bool timed, CUDAEvent** result) {
  return guarded([&] {
    auto event = std::make_unique<CUDAEvent>(timed ? cudaEventDefault : cudaEventDisableTiming);
    event->record(stream_of(stream));
    *result = event.release();
  });
}

Error tch_ops_event_free(CUDAEvent* event) {
  return guarded([&] { delete event; });
}

Error tch_ops_event_block(CUDAEvent* event, StreamId stream) {
  return guarded([&] { event->block(stream_of(stream)); });
}

Error tch_ops_event_synchronize(CUDAEvent* event) {
  return guarded([&] { event->synchronize(); });
}

Error tch_ops_event_is_done(CUDAEvent* event, bool* done) {
  return guarded([&] { *done = event->query(); });
}

Error tch_ops_event_milliseconds(CUDAEvent* start, CUDAEvent* end, float* milliseconds) {
  return guarded([&] { *milliseconds = start->elapsed_time(*end); });
}

// Of the current device.
Error tch_ops_memory_free(size_t* bytes) {
  return guarded([&] {
    size_t total;
    C10_CUDA_CHECK(cudaMemGetInfo(bytes, &total));
  });
}

Error tch_ops_memory_stats(int32_t device, AllocatorStats* result) {
  return guarded([&] {
    auto stats = allocator::getDeviceStats(device);
    auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    auto &allocated = stats.allocated_bytes[all], &reserved = stats.reserved_bytes[all];
    *result = {uint64_t(allocated.current), uint64_t(allocated.peak), uint64_t(reserved.current),
               uint64_t(reserved.peak)};
  });
}

Error tch_ops_memory_reset_peak(int32_t device) {
  return guarded([&] { allocator::resetPeakStats(device); });
}

Error tch_ops_memory_empty_cache() {
  return guarded([&] { allocator::emptyCache(); });
}

}  // extern "C"
}  // namespace tch_ops
