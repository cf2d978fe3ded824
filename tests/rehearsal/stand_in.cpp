// A GPU that computes nothing. Preloaded, this library answers for the CUDA runtime, the driver, cuBLAS and NCCL, so
// that torch's own CUDA host code runs on a machine without a GPU. Kernels are counted and never executed, and the
// device reads back as zeros. stand_in.py builds it, and documents the STAND_IN_* variables.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

// Python reads these through ctypes.
extern "C" {
std::atomic<long> stand_in_kernels, stand_in_products, stand_in_copies, stand_in_collectives;
}

namespace {

constexpr int kMultiprocessors = 132, kSharedMemory = 227 << 10, kMostThreads = 1024;
constexpr int kLongestGrid = 2147483647, kWidestGrid = 65535;

int setting(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

int architecture() { return setting("STAND_IN_SM", 90); }
int driver_version() { return setting("STAND_IN_DRIVER", CUDART_VERSION); }
size_t device_bytes() { return size_t(setting("STAND_IN_GB", 80)) << 30; }

thread_local int current_device;
thread_local cudaError_t last_error;
thread_local long waits_of_this_thread;

// Streams, events, modules and communicators only need addresses that differ.
template <typename Handle>
int make_handle(Handle* handle) {
  static std::atomic<long> next{0x1000};
  *handle = reinterpret_cast<Handle>(next += 64);
  return 0;
}

// Memory is mapped and never touched, so 80 GB of it cost nothing.
class Memory {
 public:
  cudaError_t allocate(void** address, size_t bytes, cudaMemoryType type) {
    std::lock_guard lock(mutex_);
    if (type == cudaMemoryTypeDevice && used_ + bytes > device_bytes()) return last_error = cudaErrorMemoryAllocation;
    *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    blocks_[static_cast<char*>(*address)] = {bytes, type};
    if (type == cudaMemoryTypeDevice) used_ += bytes;
    return cudaSuccess;
  }

  cudaError_t release(void* address) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(static_cast<char*>(address));
    if (found == blocks_.end()) return cudaSuccess;
    munmap(address, found->second.bytes + 1);
    if (found->second.type == cudaMemoryTypeDevice) used_ -= found->second.bytes;
    blocks_.erase(found);
    return cudaSuccess;
  }

  cudaMemoryType type_of(const void* pointer) {
    std::lock_guard lock(mutex_);
    char* address = static_cast<char*>(const_cast<void*>(pointer));
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return cudaMemoryTypeUnregistered;
    auto [start, block] = *std::prev(after);
    return address < start + block.bytes ? block.type : cudaMemoryTypeUnregistered;
  }

  size_t used() const { return used_; }

 private:
  struct Block {
    size_t bytes;
    cudaMemoryType type;
  };
  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  size_t used_ = 0;
};

// It is never destroyed, since torch frees memory while the process exits.
Memory& memory() {
  static Memory* instance = new Memory;
  return *instance;
}

// A collective that hangs returns at once, as a real one does. It is the next wait for the device that never ends.
bool has_hung() {
  static const int collectives = setting("STAND_IN_HANGS_AFTER", -1);
  return collectives >= 0 && stand_in_collectives > collectives;
}

cudaError_t wait_for_device() {
  waits_of_this_thread++;
  while (has_hung()) sleep(1);
  return cudaSuccess;
}

cudaError_t launch(dim3 grid, dim3 block) {
  stand_in_kernels++;
  bool fits = grid.y <= kWidestGrid && grid.z <= kWidestGrid && block.x * block.y * block.z <= kMostThreads;
  return grid.x && grid.y && grid.z && fits ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

// What kernel<<<...>>> passes from the caller to the kernel's host function.
thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
} pending_launch;

int succeed() { return 0; }

}  // namespace

// These define an entry point by its symbol alone, since its arguments are ignored.
#define ENTRY_POINT(name, statement)   \
  int stand_in_for_##name() asm(#name); \
  int stand_in_for_##name() {           \
    statement;                          \
    return 0;                           \
  }
#define DOES_NOTHING(name) ENTRY_POINT(name, )
#define COUNTS(name, counter) ENTRY_POINT(name, counter++)
#define WAITS(name) ENTRY_POINT(name, wait_for_device())
#define MAKES_HANDLE(name) \
  int name(void** handle) { return make_handle(handle); }

extern "C" {

// The loader's threads may wait for the device, and the training thread may not, so each thread has its own count.
long stand_in_waits() { return waits_of_this_thread; }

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
WAITS(cudaDeviceSynchronize)

// The runtime: memory.

cudaError_t cudaMalloc(void** address, size_t bytes) { return memory().allocate(address, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaFree(void* address) { return memory().release(address); }
cudaError_t cudaFreeHost(void* address) { return memory().release(address); }

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return memory().allocate(address, bytes, cudaMemoryTypeHost);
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

cudaError_t cudaMemcpyAsync(void* target, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  stand_in_copies++;
  if (kind == cudaMemcpyDeviceToHost) memset(target, setting("STAND_IN_READS", 0), bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  wait_for_device();
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

COUNTS(cudaMemsetAsync, stand_in_copies)
DOES_NOTHING(cudaMemset)

// The runtime: streams and events. All work is done as soon as it is queued, and takes no time.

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

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) {
  *ms = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaHostRegister)
DOES_NOTHING(cudaHostUnregister)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaStreamGetPriority)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaDeviceEnablePeerAccess)
DOES_NOTHING(cudaMemcpyPeerAsync)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
WAITS(cudaEventSynchronize)
WAITS(cudaStreamSynchronize)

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

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t, void*) { return launch(grid, block); }

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t) {
  return launch(grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim);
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
COUNTS(cuLaunchKernel, stand_in_kernels)
COUNTS(cuLaunchKernelEx, stand_in_kernels)

// cuBLAS.

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

MAKES_HANDLE(cublasCreate_v2)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
COUNTS(cublasDgemm_v2, stand_in_products)
COUNTS(cublasGemmEx, stand_in_products)
COUNTS(cublasGemmStridedBatchedEx, stand_in_products)
COUNTS(cublasLtMatmul, stand_in_products)
COUNTS(cublasSdot_v2, stand_in_products)
COUNTS(cublasSgemm_v2, stand_in_products)
COUNTS(cublasSgemmEx, stand_in_products)
COUNTS(cublasSgemmStridedBatched, stand_in_products)
COUNTS(cublasSgemv_v2, stand_in_products)

// NCCL. Nothing is sent, so a rank needs no peers.

int ncclGetUniqueId(char* id) {
  memset(id, 1, 128);
  return 0;
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

MAKES_HANDLE(ncclCommInitRank)
MAKES_HANDLE(ncclCommInitRankConfig)
DOES_NOTHING(ncclCommAbort)
DOES_NOTHING(ncclCommDestroy)
DOES_NOTHING(ncclCommFinalize)
DOES_NOTHING(ncclGroupEnd)
DOES_NOTHING(ncclGroupStart)
COUNTS(ncclAllGather, stand_in_collectives)
COUNTS(ncclAllReduce, stand_in_collectives)
COUNTS(ncclAlltoAll, stand_in_collectives)
COUNTS(ncclBcast, stand_in_collectives)
COUNTS(ncclRecv, stand_in_collectives)
COUNTS(ncclReduceScatter, stand_in_collectives)
COUNTS(ncclSend, stand_in_collectives)

}  // extern "C"
