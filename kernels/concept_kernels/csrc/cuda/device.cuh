// What all CUDA kernels here share: 16-byte loads, warp reductions and launching. Free of torch.
//
// No kernel uses atomics, so results have the same bits on every run. Without nvcc, whoever includes this supplies
// the CUDA built-ins and `launch`; the tests do so to run these sources on the CPU.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "../formulas.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#endif

namespace ck::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;

#ifdef __CUDACC__
// From compute capability 9.0 on, the blocks of a cluster run together and share a barrier. A build is for one GPU.
constexpr bool kHasClusters = __CUDA_ARCH_LIST__ >= 900;

__device__ __forceinline__ void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
#else
  __syncthreads();
#endif
}

template <class... Parameters, class... Arguments>
void launch_clusters(void (*kernel)(Parameters...), int64_t clusters, int blocks, int threads, cudaStream_t stream,
                     Arguments... arguments) {
  if (clusters * blocks > INT32_MAX) throw std::length_error("concept_kernels: the input needs too many CUDA blocks");
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(blocks), 1, 1};
  const cudaLaunchConfig_t how{dim3(unsigned(clusters * blocks)), dim3(threads), 0, stream, &cluster, blocks > 1};
  const cudaError_t status = cudaLaunchKernelEx(&how, kernel, arguments...);
  if (status != cudaSuccess) throw std::runtime_error(std::string("concept_kernels: ") + cudaGetErrorString(status));
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, int64_t blocks, int threads, cudaStream_t stream, Arguments... arguments) {
  launch_clusters(kernel, blocks, 1, threads, stream, arguments...);
}
#endif

// Launches at least `threads` threads.
template <class Kernel, class... Arguments>
void launch_threads(Kernel kernel, int64_t threads, cudaStream_t stream, Arguments... arguments) {
  if (threads > 0) launch(kernel, ceil_div(threads, kBlock), kBlock, stream, arguments...);
}

__device__ __forceinline__ int64_t thread_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }

// The whole warp must call these two.
__device__ __forceinline__ float swap_lanes(float x, int distance) { return __shfl_xor_sync(0xffffffffu, x, distance); }

// The sum over each aligned run of `lanes` lanes, a power of two.
__device__ __forceinline__ float sum_lanes(float x, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) x += swap_lanes(x, distance);
  return x;
}

template <int N>
struct Floats {
  float at[N];
};

// N neighbouring elements, which the compiler moves 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, class T>
__device__ __forceinline__ Floats<N> load(const T* from) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
  Floats<N> x;
  for (int i = 0; i < N; ++i) x.at[i] = float(pack.at[i]);
  return x;
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Floats<N>& x) {
  Pack<T, N> pack;
  for (int i = 0; i < N; ++i) pack.at[i] = T(x.at[i]);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

template <int N>
__device__ __forceinline__ float dot(const Floats<N>& x, const Floats<N>& y) {
  float total = 0.f;
  for (int i = 0; i < N; ++i) total += x.at[i] * y.at[i];
  return total;
}

// p x + q y
template <int N>
__device__ __forceinline__ Floats<N> combine(float p, const Floats<N>& x, float q, const Floats<N>& y) {
  Floats<N> z;
  for (int i = 0; i < N; ++i) z.at[i] = p * x.at[i] + q * y.at[i];
  return z;
}

// Calls body(N), with N a compile-time constant: 16 bytes' worth of T if all lengths and addresses allow, else 1.
template <class T, class Body>
void with_pack_size(std::initializer_list<int64_t> lengths, std::initializer_list<const void*> addresses, Body body) {
  constexpr int kWide = 16 / sizeof(T);
  bool wide = true;
  for (int64_t length : lengths) wide = wide && length % kWide == 0;
  for (const void* address : addresses) wide = wide && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  if (wide) {
    body(std::integral_constant<int, kWide>{});
  } else {
    body(std::integral_constant<int, 1>{});
  }
}

}  // namespace ck::cuda
