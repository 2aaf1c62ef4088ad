// NT-Xent's two sweeps over the similarity matrix on tensor cores. No cosine ever leaves the registers.
//
// A block keeps a band of rows, 16 to a warp, and streams a stretch of the columns past them through shared memory.
// Where there are too few bands to fill a GPU, several blocks share a band's columns and a last kernel joins them.
#pragma once

#include "nt_xent_tiles.cuh"
#include "tensor_cores.cuh"

namespace ck::cuda {

constexpr int kWidestFused = 256;  // WIDEST_FUSED in tiling.py
constexpr int kFusedRows = 16 * kBlock / kWarp, kFusedColumns = 32;  // of a band, and of one product
constexpr int kBlocksThatFill = 256, kShortestStretch = 64;
constexpr float kLog2E = 1.44269504088896341f;

struct Sweep {
  const __half* units;  // [groups, total, width]
  int64_t groups;
  int total, width;
  int first, rows;  // the own rows
  float scale;

  CK_INLINE int bands() const { return int(ceil_div(rows, kFusedRows)); }
  CK_INLINE int stretch() const {
    const int64_t wanted = ceil_div(kBlocksThatFill, groups * bands());
    return int(round_up(ceil_div(total, wanted), kShortestStretch));
  }
  CK_INLINE int stretches() const { return int(ceil_div(total, stretch())); }
  CK_INLINE int64_t blocks() const { return stretches() * groups * bands(); }
};

// One thread's share of a block's work. D is the width that the products run over.
template <int D>
class BandSweep {
 public:
  static constexpr int kStage = D > 128 ? 32 : 64;  // columns that are copied together
  using Stage = __half[kStage][D + 8];              // the margin spreads the rows over the banks
  using Cosines = float[kFusedColumns / 8][4];

  __device__ __forceinline__ BandSweep(const Sweep& p, int stretch) : p_(p), lane_(threadIdx.x % kWarp) {
    const int64_t part = blockIdx.x / p.bands();
    group = part % p.groups, result_start = part * p.rows;
    units_ = p.units + group * p.total * p.width;
    begin_ = int(part / p.groups) * stretch, end_ = int(lesser(begin_ + int64_t(stretch), p.total));
    warp_row_ = p.first + int(blockIdx.x % p.bands()) * kFusedRows + threadIdx.x / kWarp * 16;
#pragma unroll
    for (int k = 0; k < D / 16; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = 16 * k + i / 2 * 8 + across();
        const __half* from = units_ + lesser(row(i % 2), p.total - 1) * p.width + at;
        own_[k][i] = at < p.width ? *reinterpret_cast<const uint32_t*>(from) : 0;
      }
    }
  }

  // A thread has two rows, and two neighbours among each 8 columns.
  __device__ __forceinline__ int row(int half) const { return warp_row_ + 8 * half + lane_ / 4; }
  __device__ __forceinline__ bool owns(int half) const { return row(half) < p_.first + p_.rows; }
  __device__ __forceinline__ int across() const { return lane_ % 4 * 2; }

  // Calls body(cosines, first column, the columns' units). What is no negative has the cosine -inf.
  template <class Body>
  __device__ __forceinline__ void each(Stage (&stages)[2], const Body& body) const {
    fetch(stages[0], begin_);
    for (int start = begin_, turn = 0; start < end_; start += kStage, turn ^= 1) {
      finish_copies();
      __syncthreads();
      if (start + kStage < end_) fetch(stages[turn ^ 1], start + kStage);
      if (warp_row_ >= p_.first + p_.rows) continue;
#pragma unroll
      for (int offset = 0; offset < kStage; offset += kFusedColumns) {
        Cosines cosines = {};
        multiply(cosines, stages[turn] + offset);
        hide(cosines, start + offset);
        body(cosines, start + offset, stages[turn] + offset);
      }
    }
  }

  int64_t group, result_start;

 private:
  __device__ __forceinline__ void fetch(Stage& stage, int start) const {
#pragma unroll
    for (int piece = 0; piece < kStage * D / 8; piece += kBlock) {
      const int column = (piece + threadIdx.x) / (D / 8), at = (piece + threadIdx.x) % (D / 8) * 8;
      const bool outside = start + column >= end_ || at >= p_.width;
      start_copy(&stage[column][at], units_ + (outside ? 0 : int64_t(start + column) * p_.width + at), outside);
    }
  }

  __device__ __forceinline__ void multiply(Cosines& cosines, const __half (*columns)[D + 8]) const {
#pragma unroll
    for (int k = 0; k < D / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kFusedColumns / 8; n += 2) {
        uint32_t parts[4];
        load_parts<false>(parts, &columns[8 * n + lane_ / 16 * 8 + lane_ % 8][16 * k + lane_ / 8 % 2 * 8]);
        multiply_add(cosines[n], own_[k], parts[0], parts[1]);
        multiply_add(cosines[n + 1], own_[k], parts[2], parts[3]);
      }
    }
  }

  __device__ __forceinline__ void hide(Cosines& cosines, int start) const {
    if (start + kFusedColumns <= end_ && (start >= warp_row_ + 16 || start + kFusedColumns <= warp_row_)) return;
#pragma unroll
    for (int n = 0; n < kFusedColumns / 8; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = start + 8 * n + across();
        if (column >= end_ || column / 2 == row(i / 2) / 2) cosines[n][i] = -INFINITY;
      }
    }
  }

  const Sweep& p_;
  const __half* units_;
  int lane_, begin_, end_, warp_row_;
  uint32_t own_[D / 16][4];
};

// Writes each stretch's log-sum-exp over the negatives, [stretches, groups, rows].
template <int D>
__global__ void __launch_bounds__(kBlock, D > 128 ? 1 : 2) fused_lse_kernel(Sweep p, int stretch, float* lse) {
  alignas(16) __shared__ typename BandSweep<D>::Stage stages[2];
  const BandSweep<D> band(p, stretch);
  const float scale = p.scale * kLog2E;
  float peaks[2] = {-FLT_MAX, -FLT_MAX}, sums[2] = {};  // as ExpSum, in powers of two
  band.each(stages, [&](const auto& cosines, int, const auto*) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = -INFINITY;
      for (const auto& part : cosines) top = fmaxf(top, fmaxf(part[2 * half], part[2 * half + 1]));
      top = fmaxf(top * scale, peaks[half]);
      sums[half] *= quick_exp2(peaks[half] - top);
      for (const auto& part : cosines) {
        sums[half] += quick_exp2(part[2 * half] * scale - top) + quick_exp2(part[2 * half + 1] * scale - top);
      }
      peaks[half] = top;
    }
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ExpSum total{peaks[half] / kLog2E, sums[half]};
    total.merge_lanes(4);
    if (band.owns(half) && band.across() == 0) {
      lse[band.result_start + band.row(half) - p.first] = total.peak + logf(total.sum);
    }
  }
}

// Writes each stretch's weighted sum of the negatives, [stretches, groups, rows, width]. `totals` is [groups, total].
template <int D>
__global__ void __launch_bounds__(kBlock, 1)
    fused_push_kernel(Sweep p, int stretch, const float* __restrict__ totals, float* pushes) {
  alignas(16) __shared__ typename BandSweep<D>::Stage stages[2];
  const BandSweep<D> band(p, stretch);
  const int lane = threadIdx.x % kWarp;
  const float scale = p.scale * kLog2E, lift = log2f(weight_scale<__half>());
  totals += band.group * p.total;
  const auto offset = [&](float total) { return lift - total * kLog2E; };
  const float of_rows[2] = {offset(totals[lesser(band.row(0), p.total - 1)]),
                            offset(totals[lesser(band.row(1), p.total - 1)])};
  float sums[D / 8][4] = {};
  band.each(stages, [&](const auto& cosines, int start, const auto* columns) {
#pragma unroll
    for (int k = 0; k < kFusedColumns / 16; ++k) {
      // The cosines lie in the registers just as the next product's left factor must.
      uint32_t weights[4];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int column = start + 16 * k + 8 * n + band.across();
        const Floats<2> of_columns = load<2>(totals + (column < p.total ? column : 0));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto weight = [&](int i) {
            const float cosine = cosines[2 * k + n][2 * half + i];
            return quick_exp2(cosine * scale + of_rows[half]) + quick_exp2(cosine * scale + offset(of_columns.at[i]));
          };
          weights[2 * n + half] = pack_halves(weight(0), weight(1));
        }
      }
#pragma unroll
      for (int n = 0; n < D / 8; n += 2) {
        uint32_t parts[4];
        load_parts<true>(parts, &columns[16 * k + lane % 16][8 * n + lane / 16 * 8]);
        multiply_add(sums[n], weights, parts[0], parts[1]);
        multiply_add(sums[n + 1], weights, parts[2], parts[3]);
      }
    }
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!band.owns(half)) continue;
    float* row = pushes + (band.result_start + band.row(half) - p.first) * p.width + band.across();
#pragma unroll
    for (int n = 0; n < D / 8; ++n) {
      if (8 * n < p.width) store(row + 8 * n, Floats<2>{{sums[n][2 * half], sums[n][2 * half + 1]}});
    }
  }
}

// Folds the later stretches' `count` numbers into the first's: as logarithms of sums, or as they are.
template <bool kLogarithms>
__global__ void __launch_bounds__(kBlock) join_stretches_kernel(float* values, int64_t count, int stretches) {
  const int64_t at = thread_index();
  if (at >= count) return;
  ExpSum total = ExpSum::zero();
  for (int stretch = 0; stretch < stretches; ++stretch) {
    const float value = values[stretch * count + at];
    if (kLogarithms) {
      total.add(Floats<1>{{value}});
    } else {
      total.sum += value;
    }
  }
  values[at] = kLogarithms ? total.peak + logf(total.sum) : total.sum;
}

template <class Body>
void with_product_width(int width, const Body& body) {
  if (width <= 64) return body(std::integral_constant<int, 64>{});
  if (width <= 128) return body(std::integral_constant<int, 128>{});
  body(std::integral_constant<int, kWidestFused>{});
}

inline void fused_lse(const Sweep& p, float* lse, cudaStream_t stream) {
  with_product_width(p.width, [&](auto width) {
    launch(fused_lse_kernel<decltype(width)::value>, p.blocks(), kBlock, stream, p, p.stretch(), lse);
  });
  const int64_t count = p.groups * p.rows;
  if (p.stretches() > 1) launch_threads(join_stretches_kernel<true>, count, stream, lse, count, p.stretches());
}

inline void fused_pushes(const Sweep& p, const float* totals, float* pushes, cudaStream_t stream) {
  with_product_width(p.width, [&](auto width) {
    launch(fused_push_kernel<decltype(width)::value>, p.blocks(), kBlock, stream, p, p.stretch(), totals, pushes);
  });
  const int64_t count = p.groups * p.rows * p.width;
  if (p.stretches() > 1) launch_threads(join_stretches_kernel<false>, count, stream, pushes, count, p.stretches());
}

}  // namespace ck::cuda
