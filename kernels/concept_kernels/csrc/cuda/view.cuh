// Views in CUDA, in one launch: a block draws one image at a time, so a barrier is all that its steps need.
#pragma once

#include "../view.h"
#include "device.cuh"

namespace ck::cuda {

constexpr int kLargestCrew = 512;  // more threads would leave each too few registers

struct Block {
  using Value = float;

  int threads;
  Rgb<float>* warp_sums;  // in shared memory

  static __device__ __forceinline__ float load(const float* from) { return *from; }
  static __device__ __forceinline__ void store(float* to, float x) { *to = x; }

  // A warp to a row.
  template <class Body>
  __device__ __forceinline__ void each(int rows, int columns, const Body& body) const {
    for (int y = threadIdx.x / kWarp; y < rows; y += threads / kWarp) {
      for (int x = threadIdx.x % kWarp; x < columns; x += kWarp) body(y, x);
    }
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ void each_value(int size, const Body& body) const {
    each(size, size, body);
  }

  template <class Body>
  __device__ __forceinline__ Rgb<float> sum(int size, const Body& body) const {
    Rgb<float> own = {}, total = {};
    each(size, size, [&](int y, int x) { own = own + body(y, x); });  // its barrier also frees warp_sums
    own = {sum_lanes(own.r), sum_lanes(own.g), sum_lanes(own.b)};
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = own;
    __syncthreads();
    for (int warp = 0; warp < threads / kWarp; ++warp) total = total + warp_sums[warp];
    return total;
  }
};

template <class T>
__global__ void __launch_bounds__(kLargestCrew)
    view_kernel(ViewBatch<T> batch, int blocks, int threads, float* workspace) {
  __shared__ Rgb<float> warp_sums[kLargestCrew / kWarp];
  Canvas<Block> canvas(Block{threads, warp_sums}, batch, workspace + blockIdx.x * batch.workspace());
  for (int64_t index = blockIdx.x; index < batch.count; index += blocks) {
    const int64_t start = index * batch.image_values();
    canvas.draw(batch.crops + start, batch.steps[index], batch.pixels + start);
  }
}

// Each needs working memory, and about this many fill a large GPU.
inline int view_blocks(int64_t count) { return int(lesser(count, 128)); }

template <class T>
void render_views(const ViewBatch<T>& batch, float* workspace, cudaStream_t stream) {
  const int blocks = view_blocks(batch.count), threads = batch.size > 2 * kWarp ? kLargestCrew : kBlock;
  launch(view_kernel<T>, blocks, threads, stream, batch, blocks, threads, workspace);
}

}  // namespace ck::cuda
