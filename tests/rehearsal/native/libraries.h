// cuBLAS, cuDNN and NCCL. Each call that would compute is queued as work on its stream.

#pragma once

#include <cstring>

#include "order.h"

namespace {

// This is a handle of cuBLAS or of cuDNN.
struct Handle {
  cudaStream_t stream = nullptr;
};

struct Communicator {
  int ranks;
};

// The sizes follow the order of ncclDataType_t.
size_t nccl_bytes(size_t count, int type) {
  constexpr int kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kSizes[type];
}

int collective(const void* source, size_t source_bytes, void* target, size_t target_bytes, cudaStream_t stream) {
  order().add_work(stream, stand_in_collectives);
  order().touch(stream, source, source_bytes, false, "a collective");
  order().touch(stream, target, target_bytes, true, "a collective");
  return 0;
}

}  // namespace

#define HAS_HANDLES(create, set_stream)                \
  int create(Handle** handle) {                        \
    *handle = new Handle;                              \
    return 0;                                          \
  }                                                    \
  int set_stream(Handle* handle, cudaStream_t stream) { \
    handle->stream = stream;                           \
    return 0;                                          \
  }
#define COMPUTES(name, counter)                \
  int name(Handle* handle) {                   \
    order().add_work(handle->stream, counter); \
    return 0;                                  \
  }

extern "C" {

// cuBLAS.

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, cudaStream_t stream) {
  order().add_work(stream, stand_in_products);
  return 0;
}

HAS_HANDLES(cublasCreate_v2, cublasSetStream_v2)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
COMPUTES(cublasDgemm_v2, stand_in_products)
COMPUTES(cublasGemmEx, stand_in_products)
COMPUTES(cublasGemmStridedBatchedEx, stand_in_products)
COMPUTES(cublasSdot_v2, stand_in_products)
COMPUTES(cublasSgemm_v2, stand_in_products)
COMPUTES(cublasSgemmEx, stand_in_products)
COMPUTES(cublasSgemmStridedBatched, stand_in_products)
COMPUTES(cublasSgemv_v2, stand_in_products)

// cuDNN, for convolutions, batch norm and attention. It has one engine for everything, which needs no workspace.

std::atomic<long> stand_in_cudnn_calls;

int cudnnBackendCreateDescriptor(int, void** descriptor) { return make_handle(descriptor); }

// Numbers read as 0, and lists are empty, except for that of the engines. The types are cudnnBackendAttributeType_t.
int cudnnBackendGetAttribute(void*, int name, int type, long wanted, long* count, void* values) {
  constexpr int kInt64 = 3, kInt32 = 23, kHeuristicResults = 202;
  size_t bytes = type == kInt64 ? 8 : type == kInt32 ? 4 : 0;
  if (count) *count = bytes || name == kHeuristicResults;
  if (values) memset(values, 0, wanted * bytes);
  return 0;
}

int cudnnBackendExecute(Handle* handle) {
  stand_in_cudnn_calls++;
  order().add_work(handle->stream, stand_in_products);
  return 0;
}

int cudnnGetStream(Handle* handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return 0;
}

#define GIVES_NO_BYTES(name, ...)        \
  int name(__VA_ARGS__, size_t* bytes) { \
    *bytes = 0;                          \
    return 0;                            \
  }

GIVES_NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, void*, int, int, void*, void*, void*, void*, void*,
               void*, void*)
GIVES_NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, void*, int, int, void*, void*, void*, void*,
               void*)
GIVES_NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, void*, int, int, void*, void*)
HAS_HANDLES(cudnnCreate, cudnnSetStream)
COMPUTES(cudnnBatchNormalizationBackwardEx, stand_in_kernels)
COMPUTES(cudnnBatchNormalizationForwardInference, stand_in_kernels)
COMPUTES(cudnnBatchNormalizationForwardTrainingEx, stand_in_kernels)
DOES_NOTHING(cudnnBackendDestroyDescriptor)
DOES_NOTHING(cudnnBackendFinalize)
DOES_NOTHING(cudnnBackendSetAttribute)

// NCCL. Nothing is sent, so a rank needs no peers.

int ncclGetUniqueId(char* id) {
  memset(id, 1, 128);
  return 0;
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

int ncclCommInitRank(Communicator** communicator, int ranks) {
  *communicator = new Communicator{ranks};
  return 0;
}

int ncclCommInitRankConfig(Communicator** communicator, int ranks) { return ncclCommInitRank(communicator, ranks); }

int ncclCommCount(Communicator* communicator, int* ranks) {
  *ranks = communicator->ranks;
  return 0;
}

// The real one waits for ever here.
int ncclCommDestroy(Communicator*) {
  if (!graphs_with_collectives) return 0;
  fputs("NCCL would hang: a communicator is being closed while a CUDA graph still holds its collectives.\n", stderr);
  _Exit(1);
}

int ncclAllReduce(void* source, void* target, size_t count, int type, int, Communicator*, cudaStream_t stream) {
  return collective(source, nccl_bytes(count, type), target, nccl_bytes(count, type), stream);
}

int ncclAllGather(void* source, void* target, size_t count, int type, Communicator* all, cudaStream_t stream) {
  return collective(source, nccl_bytes(count, type), target, nccl_bytes(count * all->ranks, type), stream);
}

int ncclReduceScatter(void* source, void* target, size_t count, int type, int, Communicator* all, cudaStream_t stream) {
  return collective(source, nccl_bytes(count * all->ranks, type), target, nccl_bytes(count, type), stream);
}

int ncclAlltoAll(void* source, void* target, size_t count, int type, Communicator* all, cudaStream_t stream) {
  return collective(source, nccl_bytes(count * all->ranks, type), target, nccl_bytes(count * all->ranks, type), stream);
}

int ncclBcast(void* values, size_t count, int type, int, Communicator*, cudaStream_t stream) {
  return collective(nullptr, 0, values, nccl_bytes(count, type), stream);
}

int ncclSend(void* source, size_t count, int type, int, Communicator*, cudaStream_t stream) {
  return collective(source, nccl_bytes(count, type), nullptr, 0, stream);
}

int ncclRecv(void* target, size_t count, int type, int, Communicator*, cudaStream_t stream) {
  return collective(nullptr, 0, target, nccl_bytes(count, type), stream);
}

DOES_NOTHING(ncclCommAbort)
DOES_NOTHING(ncclCommFinalize)
DOES_NOTHING(ncclGroupEnd)
DOES_NOTHING(ncclGroupStart)

}  // extern "C"
