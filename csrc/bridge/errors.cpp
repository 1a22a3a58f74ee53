// Exceptions become messages on their way into Rust, and exceptions again on their way out.
#include <cstring>
#include <exception>
#include <utility>

#include "bridge/bridge.h"

namespace tch_ops {
namespace {

struct Caught {
  std::exception_ptr exception;
  std::string message;
};

// The last exception that the running Rust callback was told of.
thread_local Caught* caught_in_callback = nullptr;

}  // namespace

Error describe_current_exception() noexcept {
  std::string message = "unknown C++ exception";
  try {
    throw;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
  }
  if (caught_in_callback) *caught_in_callback = {std::current_exception(), message};
  return strdup(message.c_str());
}

void call_rust(c10::function_ref<Error()> callback) {
  Caught caught;
  Caught* outer = std::exchange(caught_in_callback, &caught);
  Error error = callback();
  caught_in_callback = outer;
  if (!error) return;
  std::string message = error;
  free(error);
  // Callers tell out-of-memory and Python's own exceptions by their type, so those keep it.
  if (caught.exception && message.find(caught.message) != std::string::npos) {
    try {
      std::rethrow_exception(caught.exception);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
    }
  }
  TORCH_CHECK(false, message);
}

extern "C" Error tch_ops_error_new(const char* text, size_t length) { return strndup(text, length); }

extern "C" void tch_ops_error_free(Error error) { free(error); }

}  // namespace tch_ops
