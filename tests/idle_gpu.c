// The calls of CUDA's driver whose answers Triton reads. Each returns zero for success.

#include <stdlib.h>
#include <unistd.h>

long launches;
int shared_bytes;
enum { kNone, kCrash, kHang } fault;  // Of each launch.

enum { kMostThreadsOfFunction = 0, kMostSharedBytesOfDevice = 97 };

static int give_handle(void** handle) {
  *handle = &launches;
  return 0;
}

int cuCtxGetCurrent(void** context) { return give_handle(context); }
int cuModuleLoadData(void** module) { return give_handle(module); }
int cuModuleGetFunction(void** function) { return give_handle(function); }

int cuFuncGetAttribute(int* answer, int question) {
  *answer = question == kMostThreadsOfFunction ? 1024 : 0;
  return 0;
}

int cuDeviceGetAttribute(int* answer, int question) {
  *answer = question == kMostSharedBytesOfDevice ? shared_bytes : 32;
  return 0;
}

int cuPointerGetAttribute(void** on_device, int question, void* on_host) {
  *on_device = on_host;
  return 0;
}

int cuLaunchKernelEx(void) {
  if (fault == kCrash) abort();
  while (fault == kHang) pause();
  ++launches;
  return 0;
}
