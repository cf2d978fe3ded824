// What the stand-in poses as, and its memory.

#pragma once

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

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

cudaError_t fail(cudaError_t error) { return last_error = error; }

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
    if (type == cudaMemoryTypeDevice && used_ + bytes > device_bytes()) return fail(cudaErrorMemoryAllocation);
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

  void lock_pages(void* address, size_t bytes) {
    std::lock_guard lock(mutex_);
    blocks_[static_cast<char*>(address)] = {bytes, cudaMemoryTypeHost};
  }

  void unlock_pages(void* address) {
    std::lock_guard lock(mutex_);
    blocks_.erase(static_cast<char*>(address));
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

}  // namespace

// These define an entry point by its symbol alone, since its arguments are ignored.
#define ENTRY_POINT(name, statement)   \
  int stand_in_for_##name() asm(#name); \
  int stand_in_for_##name() {           \
    statement;                          \
    return 0;                           \
  }
#define DOES_NOTHING(name) ENTRY_POINT(name, )
#define MAKES_HANDLE(name) \
  int name(void** handle) { return make_handle(handle); }
