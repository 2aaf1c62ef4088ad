// Registers the CUDA ops, on torch's current stream.
#include <torch/csrc/stable/accelerator.h>

#include "ops.cuh"

namespace ck::cuda {

struct CurrentQueue {
  explicit CurrentQueue(const Tensor& tensor) : guard(tensor.get_device_index()) {
    void* handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &handle));
    stream = static_cast<cudaStream_t>(handle);
  }

  torch::stable::accelerator::DeviceGuard guard;
  cudaStream_t stream;
};

CK_LIBRARY(CK_NAMESPACE, m) { define_ops(m); }
CK_LIBRARY_IMPL(CK_NAMESPACE, CUDA, m) { implement_ops<CurrentQueue>(m); }

}  // namespace ck::cuda
