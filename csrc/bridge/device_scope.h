// Keeps a GPU current for a scope.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace tch_ops {

// The exchange is needed even if libtorch calls the device current, since it may not have told the runtime
// yet. Unlike c10::DeviceGuard, this skips a restore that would change nothing, which asks the driver several
// times.
class DeviceScope {
 public:
  explicit DeviceScope(c10::Device device) : device(device), before(runtime()->exchangeDevice(device)) {}
  DeviceScope(const DeviceScope&) = delete;

  ~DeviceScope() {
    if (before != device) runtime()->uncheckedSetDevice(before);
  }

 private:
  static const c10::impl::DeviceGuardImplInterface* runtime() {
    return c10::impl::getDeviceGuardImpl(c10::kCUDA);
  }

  const c10::Device device, before;
};

}  // namespace tch_ops
