// The CUDA ops, registered for CPU tensors.
#include "cuda_emulator.h"

#include "cuda/ops.cuh"

namespace ck::cuda {

struct NoQueue {
  explicit NoQueue(const Tensor&) {}
  cudaStream_t stream = nullptr;
};

CK_LIBRARY(CK_NAMESPACE, m) { define_ops(m); }
CK_LIBRARY_IMPL(CK_NAMESPACE, CPU, m) { implement_ops<NoQueue>(m); }

}  // namespace ck::cuda
