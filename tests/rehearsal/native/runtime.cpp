// A GPU that computes nothing. Preloaded, this library answers for the CUDA runtime, the driver, cuBLAS, cuDNN and NCCL,
// so that torch's own CUDA host code runs on a machine without a GPU. Kernels are counted and never executed, and the
// device reads back as zeros. stand_in.py builds it, and documents the STAND_IN_* variables.

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>

#include "order.h"

namespace {

thread_local long waits_of_this_thread;

// A collective that hangs returns at once, as a real one does. It is the next wait for the device that never ends.
bool has_hung() {
  static const int collectives = setting("STAND_IN_HANGS_AFTER", -1);
  return collectives >= 0 && stand_in_collectives > collectives;
}

void wait_for_device() {
  waits_of_this_thread++;
  while (has_hung()) sleep(1);
}

cudaError_t launch(dim3 grid, dim3 block, cudaStream_t stream) {
  order().add_work(stream, stand_in_kernels);
  bool fits = grid.y <= kWidestGrid && grid.z <= kWidestGrid && block.x * block.y * block.z <= kMostThreads;
  return grid.x && grid.y && grid.z && fits ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

// What kernel<<<...>>> passes from the caller to the kernel's host function.
thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
} pending_launch;

int succeed() { return 0; }

}  // namespace

extern "C" {

// The loader's threads may wait for the device, and the training thread may not, so each thread has its own count.
long stand_in_waits() { return waits_of_this_thread; }

// A kernel's arguments are opaque here, so races.py says which memory each one touches.
void stand_in_touch(cudaStream_t stream, const void* address, size_t bytes, bool writes, const char* name) {
  order().touch(stream, address, bytes, writes, name);
}

void stand_in_touch_from_host(const void* address, size_t bytes, bool writes, const char* name) {
  order().touch_from_host(address, bytes, writes, name);
}

// The runtime: devices.

cudaError_t cudaGetDeviceCount(int* count) {
  bool is_too_old = driver_version() / 1000 < CUDART_VERSION / 1000;
  *count = is_too_old ? 0 : setting("STAND_IN_GPUS", 1);
  return is_too_old ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  const char* name = getenv("STAND_IN_NAME");
  snprintf(properties->name, sizeof properties->name, "%s", name ? name : "Stand-in GPU");
  properties->major = architecture() / 10;
  properties->minor = architecture() % 10;
  properties->pciBusID = device + 1;
  properties->totalGlobalMem = device_bytes();
  properties->l2CacheSize = 50 << 20;
  properties->warpSize = 32;
  properties->multiProcessorCount = kMultiprocessors;
  properties->maxThreadsPerBlock = properties->maxThreadsDim[0] = properties->maxThreadsDim[1] = kMostThreads;
  properties->maxThreadsDim[2] = 64;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->maxGridSize[0] = kLongestGrid;
  properties->maxGridSize[1] = properties->maxGridSize[2] = kWidestGrid;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = kSharedMemory;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = architecture() / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = architecture() % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = kMultiprocessors; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxGridDimX: *value = kLongestGrid; break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = kSharedMemory; break;
    default: *value = kMostThreads;
  }
  return cudaSuccess;
}

DOES_NOTHING(cudaPeekAtLastError)

cudaError_t cudaDeviceSynchronize() {
  wait_for_device();
  return order().host_waits_for_all();
}

// The runtime: memory.

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (cudaError_t error = order().allow_unsafe_call()) return error;
  return memory().allocate(address, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (cudaError_t error = order().allow_unsafe_call()) return error;
  return memory().allocate(address, bytes, cudaMemoryTypeHost);
}

// Freeing waits for the whole device.
cudaError_t cudaFree(void* address) {
  if (cudaError_t error = address ? order().host_waits_for_all() : cudaSuccess) return error;
  return memory().release(address);
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  if (!setting("STAND_IN_LOCKS_PAGES", 1)) return fail(cudaErrorInvalidValue);
  memory().lock_pages(address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  memory().unlock_pages(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = device_bytes();
  *free_bytes = device_bytes() - memory().used();
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = memory().type_of(pointer);
  attributes->device = current_device;
  return cudaSuccess;
}

// A copy to pageable memory makes the host wait, and one from it is staged before the call returns.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  order().add_work(stream, stand_in_copies);
  if (memory().type_of(source) != cudaMemoryTypeUnregistered) order().touch(stream, source, bytes, false, "a copy");
  order().touch(stream, target, bytes, true, "a copy");
  if (kind == cudaMemcpyDeviceToHost) memset(target, setting("STAND_IN_READS", 0), bytes);
  return memory().type_of(target) == cudaMemoryTypeUnregistered ? order().host_waits_for(stream, true) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  wait_for_device();
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int, size_t bytes, cudaStream_t stream) {
  order().add_work(stream, stand_in_copies);
  order().touch(stream, target, bytes, true, "a memset");
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

DOES_NOTHING(cudaDeviceEnablePeerAccess)
DOES_NOTHING(cudaMemcpyPeerAsync)
DOES_NOTHING(cudaMemset)

// The runtime: streams and events. Work takes no time.

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  make_handle(stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  make_handle(event);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  order().forget(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  order().record(event, stream, flags & cudaEventRecordExternal);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = 0;
  if (!order().has_time(start) || !order().has_time(end)) return fail(cudaErrorInvalidResourceHandle);
  if (cudaError_t error = cudaEventQuery(start)) return error;
  return cudaEventQuery(end);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  wait_for_device();
  return order().host_waits_for(event, true);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  wait_for_device();
  return order().host_waits_for(stream, true);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return order().host_waits_for(event, false); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return order().host_waits_for(stream, false); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) { return order().wait(stream, event); }

DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaStreamGetPriority)

// The runtime: graphs. A graph is its own executable, and is never freed.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return order().begin_capture(stream, mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return order().end_capture(stream, reinterpret_cast<Graph**>(graph));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* result, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Graph* graph;
  *status = order().capture_status(stream, &graph);
  if (id && graph) *id = graph->id;
  if (result) *result = reinterpret_cast<cudaGraph_t>(graph);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_this_thread);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  graphs_with_collectives += reinterpret_cast<Graph*>(graph)->collectives > 0;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  graphs_with_collectives -= reinterpret_cast<Graph*>(executable)->collectives > 0;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  order().launch(*reinterpret_cast<Graph*>(executable), stream);
  return cudaSuccess;
}

DOES_NOTHING(cudaGraphDestroy)

// The runtime: kernels.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMostThreads;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = architecture();
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pending_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pending_launch.grid;
  *block = pending_launch.block;
  *shared_bytes = pending_launch.shared_bytes;
  *stream = pending_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim, config->stream);
}

DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaKernelSetAttributeForDevice)

// The driver, which Triton calls directly.

// It reports that there is no device, so that NVRTC and the JPEG decoders, which are not imitated, stay away.
int cuInit(unsigned) { return 100; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }

int cuDeviceGet(int* device, int number) {
  *device = number;
  return 0;
}

int cuDeviceGetAttribute(int* value, cudaDeviceAttr name, int gpu) { return cudaDeviceGetAttribute(value, name, gpu); }

int cuGetErrorString(int, const char** text) {
  *text = "an error of the stand-in GPU";
  return 0;
}

// Attribute 0 is the most threads in a block.
int cuFuncGetAttribute(int* value, int attribute, void*) {
  *value = attribute == 0 ? kMostThreads : 0;
  return 0;
}

// This is how Triton refuses a tensor that is not on the device.
int cuPointerGetAttribute(void** on_device, int, void* pointer) {
  *on_device = pointer;
  return memory().type_of(pointer) == cudaMemoryTypeUnregistered;
}

MAKES_HANDLE(cuCtxGetCurrent)
MAKES_HANDLE(cuDevicePrimaryCtxRetain)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cuModuleLoad)
MAKES_HANDLE(cuModuleLoadData)
DOES_NOTHING(cuCtxGetDevice)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuModuleUnload)

int cuStreamBeginCapture_v2(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return order().begin_capture(stream, mode);
}

int cuStreamEndCapture(cudaStream_t stream, Graph** graph) { return order().end_capture(stream, graph); }

int cuLaunchKernel(void*, int, int, int, int, int, int, int, cudaStream_t stream) {
  order().add_work(stream, stand_in_kernels);
  return 0;
}

struct DriverLaunch {
  unsigned grid[3], block[3], shared_bytes;
  cudaStream_t stream;
};

int cuLaunchKernelEx(const DriverLaunch* launch) {
  order().add_work(launch->stream, stand_in_kernels);
  return 0;
}

}  // extern "C"

#include "libraries.h"
