// The instructions behind a matrix product on tensor cores, from compute capability 8.0 on. Free of torch.
//
// A warp multiplies [16, 16] by [16, 8]. Lane l holds the columns 2 (l % 4) and 2 (l % 4) + 1 of the row l / 4 of each
// 8 by 8 part of the left factor and of the sum, and the same of the right factor's transpose.
// Without nvcc, whoever includes this supplies the instructions.
#pragma once

#include "device.cuh"

namespace ck::cuda {

#ifdef __CUDACC__
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define CK_ASM(...) __trap()  // native.py never comes here on such a GPU
#else
#define CK_ASM(...) asm volatile(__VA_ARGS__)
#endif

// sum += left * right. The left parts go down first, then across; the sum's are the upper and the lower.
__device__ __forceinline__ void multiply_add(float (&sum)[4], const uint32_t (&left)[4], uint32_t upper, uint32_t lower) {
  CK_ASM("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
         : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
         : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower));
}

// Four 8 by 8 parts from shared memory. Lane l names the row l % 8 of the part l / 8.
template <bool kTransposed>
__device__ __forceinline__ void load_parts(uint32_t (&parts)[4], const __half* row) {
  [[maybe_unused]] const auto address = uint32_t(__cvta_generic_to_shared(row));
  if constexpr (kTransposed) {
    CK_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
           : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
           : "r"(address));
  } else {
    CK_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
           : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
           : "r"(address));
  }
}

// Starts to copy 16 bytes into shared memory, or to write zeros there.
__device__ __forceinline__ void start_copy(__half* to, const __half* from, bool zeros) {
  CK_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from),
         "r"(zeros ? 0 : 16)
         : "memory");
}

__device__ __forceinline__ void finish_copies() { CK_ASM("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ uint32_t pack_halves(float first, float second) {
  const __half2 both = __floats2half2_rn(first, second);
  return *reinterpret_cast<const uint32_t*>(&both);
}

__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

}  // namespace ck::cuda
