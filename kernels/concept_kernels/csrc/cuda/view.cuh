// Views in CUDA, in one launch: a cluster of blocks draws one image at a time, so a barrier is all its steps need.
#pragma once

#include "../view.h"
#include "device.cuh"

namespace ck::cuda {

constexpr int kLargestViewBlock = 512;
constexpr int kLargestCluster = 8;

// How a batch is shared out. A crew depends on the images' size alone, since it decides the order of their sums.
struct Crews {
  int count, blocks, block_threads;

  // Without clusters a crew is one block. With them fewer images are under way, and their floats stay in the cache.
  Crews(int64_t images, int size, bool has_clusters) {
    const bool is_large = size > 2 * kWarp;
    blocks = is_large && has_clusters ? kLargestCluster : 1;
    block_threads = is_large ? kLargestViewBlock : kBlock;
    count = int(lesser(images, blocks > 1 ? 32 : 128));  // about this many fill a large GPU
  }

  CK_INLINE int warps() const { return blocks * block_threads / kWarp; }

  // Floats for one crew: the canvas, and then a sum for each warp.
  template <class T>
  CK_INLINE int64_t workspace(const ViewBatch<T>& batch) const {
    return batch.workspace() + round_up(3 * warps(), kWarp);
  }
};

struct Crew {
  using Value = float;

  int warp, warps;
  Rgb<float>* warp_sums;

  static __device__ __forceinline__ float load(const float* from) { return *from; }
  static __device__ __forceinline__ void store(float* to, float x) { *to = x; }

  // The warps take runs of 32 pixels in turn.
  template <class Body>
  __device__ __forceinline__ void each(int rows, int columns, const Body& body) const {
    const int runs = (columns + kWarp - 1) / kWarp;
#pragma unroll 1
    for (int run = warp; run < rows * runs; run += warps) {
      const int y = run / runs, x = (run - y * runs) * kWarp + threadIdx.x % kWarp;
      if (x < columns) body(y, x);
    }
    sync_cluster();
  }

  template <class Body>
  __device__ __forceinline__ void each_value(int size, const Body& body) const {
    each(size, size, body);
  }

  template <class Body>
  __device__ __forceinline__ Rgb<float> sum(int size, const Body& body) const {
    Rgb<float> own = {}, total = {};
    each(size, size, [&](int y, int x) { own = own + body(y, x); });  // its barrier also frees warp_sums
    own = over_lanes(own);
    if (threadIdx.x % kWarp == 0) warp_sums[warp] = own;
    sync_cluster();
    for (int other = threadIdx.x % kWarp; other < warps; other += kWarp) total = total + warp_sums[other];
    return over_lanes(total);
  }

  static __device__ __forceinline__ Rgb<float> over_lanes(Rgb<float> x) {
    return {sum_lanes(x.r), sum_lanes(x.g), sum_lanes(x.b)};
  }
};

// Each pass waits for the cache, so twice the warps are worth a few spilled registers.
template <class T>
__global__ void __launch_bounds__(kLargestViewBlock, kHasClusters ? 2 : 1)
    view_kernel(ViewBatch<T> batch, Crews crews, float* workspace) {
  const int64_t warp = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp, crew = warp / crews.warps();
  workspace += crew * crews.workspace(batch);
  auto* warp_sums = reinterpret_cast<Rgb<float>*>(workspace + batch.workspace());
  Canvas<Crew> canvas(Crew{int(warp % crews.warps()), crews.warps(), warp_sums}, batch, workspace);
  for (int64_t index = crew; index < batch.count; index += crews.count) {
    const int64_t start = index * batch.image_values();
    canvas.draw(batch.crops + start, batch.steps[index], batch.pixels + start);
  }
}

template <class T>
void render_views(const ViewBatch<T>& batch, Crews crews, float* workspace, cudaStream_t stream) {
  launch_clusters(view_kernel<T>, crews.count, crews.blocks, crews.block_threads, stream, batch, crews, workspace);
}

}  // namespace ck::cuda
