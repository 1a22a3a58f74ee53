// libtorch's process group over NCCL. Its header needs those of NCCL and of CUDA's math libraries.
#include "bridge/bridge.h"

#if __has_include(<nccl.h>) && __has_include(<cublasLt.h>) && __has_include(<cusparse.h>) && \
    __has_include(<cusolverDn.h>)
#define USE_C10D_NCCL
#include <c10/util/env.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace tch_ops {

// Calls go through the base class, whose layout does not depend on NCCL's release.
using Group = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;

extern "C" {

// Returns once all ranks have met.
Error tch_ops_group_join(const Rendezvous* at, Group** group) {
  return guarded([&] {
    const std::chrono::milliseconds timeout(at->timeout_ms);
    c10d::TCPStoreOptions meeting;
    meeting.port = at->port;
    meeting.isServer = at->hosts_store;
    meeting.numWorkers = at->size;
    meeting.timeout = timeout;
    meeting.multiTenant = true;
    auto store = c10::make_intrusive<c10d::PrefixStore>(
        at->prefix, c10::make_intrusive<c10d::TCPStore>(at->address, meeting));
    auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = timeout;
    // Otherwise libtorch's watchdog ends the process. Ours gives an error, and watches graphs too.
    c10::utils::set_env("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2");
    // Its monitor follows a dump with a sleep of minutes, which freeing the group would wait for.
    c10::utils::set_env("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/false);
    // After a failure the watchdog sleeps up to five times this long, dump or not, and holds up the group.
    c10::utils::set_env("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000", /*overwrite=*/false);
    *group = new Group(c10::make_intrusive<c10d::ProcessGroupNCCL>(store, at->rank, at->size, options));
  });
}

// Averages the tensor over the ranks, or else gives all rank 0's. It starts after the current stream's work.
Error tch_ops_group_start(const Group* group, const at::Tensor* tensor, bool averages, Work** work) {
  return guarded([&] {
    std::vector<at::Tensor> tensors{*tensor};
    c10d::AllreduceOptions averaging;
    averaging.reduceOp = c10d::ReduceOp::AVG;
    *work = new Work(averages ? (*group)->allreduce(tensors, averaging) : (*group)->broadcast(tensors));
  });
}

// The current stream waits, not the host.
Error tch_ops_work_wait(const Work* work) {
  return guarded([&] { (*work)->wait(); });
}

Error tch_ops_work_free(Work* work) {
  return guarded([&] { delete work; });
}

Error tch_ops_group_has_failed(const Group* group, bool* has_failed) {
  return guarded([&] { *has_failed = (*group)->getError() != c10d::ErrorType::SUCCESS; });
}

// Ends the kernels that wait for other ranks.
Error tch_ops_group_abort(const Group* group) {
  return guarded([&] { (*group)->abort(); });
}

Error tch_ops_group_free(Group* group) {
  return guarded([&] {
    const std::unique_ptr<Group> owned(group);
    // Shutting down waits for the other ranks.
    (*group)->getError() == c10d::ErrorType::SUCCESS ? (*group)->shutdown() : (*group)->abort();
  });
}

}  // extern "C"
}  // namespace tch_ops

#else

// No group can be made, so only the first of these is ever called.
#define TCH_OPS_WITHOUT_NCCL(name)                                                                \
  extern "C" tch_ops::Error name() {                                                              \
    return strdup(                                                                                \
        "tch-ops was built without the headers of NCCL, cuBLAS, cuSPARSE or cuSOLVER; use pip's " \
        "PyTorch, or add their folders to CPLUS_INCLUDE_PATH, and rebuild");                      \
  }
TCH_OPS_WITHOUT_NCCL(tch_ops_group_join)
TCH_OPS_WITHOUT_NCCL(tch_ops_group_start)
TCH_OPS_WITHOUT_NCCL(tch_ops_work_wait)
TCH_OPS_WITHOUT_NCCL(tch_ops_work_free)
TCH_OPS_WITHOUT_NCCL(tch_ops_group_has_failed)
TCH_OPS_WITHOUT_NCCL(tch_ops_group_abort)
TCH_OPS_WITHOUT_NCCL(tch_ops_group_free)

#endif
