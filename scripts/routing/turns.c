// Preloaded by turns.py, so that cuDNN waits for its process's turn before it runs a plan.
#include <dlfcn.h>
#include <sys/file.h>

int turns_file = -1;

int cudnnBackendExecute(void* handle, void* plan, void* arguments) {
  static int (*execute)(void*, void*, void*);
  if (!execute) execute = dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), "cudnnBackendExecute");
  flock(turns_file, LOCK_EX);
  return execute(handle, plan, arguments);
}
