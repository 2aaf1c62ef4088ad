// NT-Xent's passes over a tile of cosines that the vendor's matrix product made. plain.py defines each pass.
#pragma once

#include <float.h>

#include "nt_xent_rows.cuh"

namespace ck::cuda {

// The same tile of each group's similarity matrix. Arrays with a number for each row are [groups, matrix_rows].
struct Tile {
  const float* cosines;  // [groups, rows, columns]
  int64_t groups, rows, columns;
  int64_t first_row, first_column, matrix_rows;
  float scale;

  // N logits from (row, column) on, with -inf for the row's own pair.
  template <int N>
  __device__ __forceinline__ Floats<N> logits(int64_t group, int64_t row, int64_t column) const {
    Floats<N> x = load<N>(cosines + (group * rows + row) * columns + column);
    const int64_t own_pair_at = ((first_row + row) & ~int64_t(1)) - first_column - column;
    for (int i = 0; i < N; ++i) x.at[i] = (i == own_pair_at || i == own_pair_at + 1) ? -INFINITY : x.at[i] * scale;
    return x;
  }
};

// A running sum of exponentials, worth sum * exp(peak). The peak is never -inf, whose difference from itself is NaN.
struct ExpSum {
  float peak, sum;

  static __device__ __forceinline__ ExpSum zero() { return {-FLT_MAX, 0.f}; }

  template <int N>
  __device__ __forceinline__ void add(const Floats<N>& logits) {
    float top = peak;
    for (int i = 0; i < N; ++i) top = fmaxf(top, logits.at[i]);
    sum *= expf(peak - top);
    for (int i = 0; i < N; ++i) sum += expf(logits.at[i] - top);
    peak = top;
  }

  __device__ __forceinline__ void merge(ExpSum other) {
    const float top = fmaxf(peak, other.peak);
    sum = sum * expf(peak - top) + other.sum * expf(other.peak - top);
    peak = top;
  }

  __device__ __forceinline__ void merge_lanes(int lanes = kWarp) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      merge({swap_lanes(peak, distance), swap_lanes(sum, distance)});
    }
  }

  __device__ __forceinline__ void fold_into(float& lse) {
    add(Floats<1>{{lse}});
    lse = peak + logf(sum);
  }
};

// A warp to a row.
template <int N>
__global__ void __launch_bounds__(kBlock) fold_rows_kernel(Tile tile, float* lse) {
  const int64_t warp = thread_index() / kWarp, group = warp / tile.rows, row = warp % tile.rows;
  if (group >= tile.groups) return;
  ExpSum total = ExpSum::zero();
#pragma unroll 4
  for (int64_t column = threadIdx.x % kWarp * N; column < tile.columns; column += kWarp * N) {
    total.add(tile.logits<N>(group, row, column));
  }
  total.merge_lanes();
  if (threadIdx.x % kWarp == 0) total.fold_into(lse[group * tile.matrix_rows + tile.first_row + row]);
}

constexpr int kBandColumns = 32;  // one 128-byte line of each row

// A block to a band of columns. Its threads share out the rows, then meet in shared memory.
template <int N>
__global__ void __launch_bounds__(kBlock) fold_columns_kernel(Tile tile, float* lse) {
  constexpr int kAcross = kBandColumns / N, kDown = kBlock / kAcross, kRowsInFlight = 4;
  __shared__ ExpSum partial[kDown][kBandColumns];
  const int64_t bands = ceil_div(tile.columns, kBandColumns);
  const int64_t group = blockIdx.x / bands, band_start = blockIdx.x % bands * kBandColumns;
  const int offset = threadIdx.x % kAcross * N, down = threadIdx.x / kAcross;

  ExpSum totals[N];
  for (int i = 0; i < N; ++i) totals[i] = ExpSum::zero();
  for (int64_t row = down; row < tile.rows && band_start + offset < tile.columns; row += kRowsInFlight * kDown) {
    Floats<kRowsInFlight> columns[N];
    for (int r = 0; r < kRowsInFlight; ++r) {
      const int64_t at = row + r * kDown;
      const Floats<N> x = tile.logits<N>(group, lesser(at, tile.rows - 1), band_start + offset);
      for (int i = 0; i < N; ++i) columns[i].at[r] = at < tile.rows ? x.at[i] : -INFINITY;
    }
    for (int i = 0; i < N; ++i) totals[i].add(columns[i]);
  }
  for (int i = 0; i < N; ++i) partial[down][offset + i] = totals[i];
  __syncthreads();

  const int64_t column = band_start + threadIdx.x;
  if (threadIdx.x >= kBandColumns || column >= tile.columns) return;
  ExpSum total = ExpSum::zero();
  for (int other = 0; other < kDown; ++other) total.merge(partial[other][threadIdx.x]);
  total.fold_into(lse[group * tile.matrix_rows + tile.first_column + column]);
}

// A warp to a row.
template <class F, int N>
__global__ void __launch_bounds__(kBlock)
    weigh_kernel(Tile tile, const float* __restrict__ totals, F* __restrict__ weights) {
  const int64_t warp = thread_index() / kWarp, group = warp / tile.rows, row = warp % tile.rows;
  if (group >= tile.groups) return;
  const float of_row = totals[group * tile.matrix_rows + tile.first_row + row];
  const float* of_columns = totals + group * tile.matrix_rows + tile.first_column;
#pragma unroll 4
  for (int64_t column = threadIdx.x % kWarp * N; column < tile.columns; column += kWarp * N) {
    Floats<N> x = tile.logits<N>(group, row, column);
    const Floats<N> of_column = load<N>(of_columns + column);
    for (int i = 0; i < N; ++i) {
      x.at[i] = weight_scale<F>() * (expf(x.at[i] - of_row) + expf(x.at[i] - of_column.at[i]));
    }
    store(weights + warp * tile.columns + column, x);
  }
}

inline void fold_tile(const Tile& tile, bool mirrored, float* lse, cudaStream_t stream) {
  with_pack_size<float>({tile.columns}, {tile.cosines}, [&](auto size) {
    constexpr int N = decltype(size)::value;
    launch_threads(fold_rows_kernel<N>, tile.groups * tile.rows * kWarp, stream, tile, lse);
    if (!mirrored) return;
    const int64_t bands = tile.groups * ceil_div(tile.columns, kBandColumns);
    launch_threads(fold_columns_kernel<N>, bands * kBlock, stream, tile, lse);
  });
}

template <class F>
void weigh_tile(const Tile& tile, const float* totals, F* weights, cudaStream_t stream) {
  with_pack_size<float>({tile.columns, tile.first_column, tile.matrix_rows}, {tile.cosines, totals, weights},
                        [&](auto size) {
                          launch_threads(weigh_kernel<F, decltype(size)::value>, tile.groups * tile.rows * kWarp,
                                         stream, tile, totals, weights);
                        });
}

}  // namespace ck::cuda
