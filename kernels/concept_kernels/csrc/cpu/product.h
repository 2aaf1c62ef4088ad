// A matrix product for operands that are already in the cache. It packs nothing and has no cost per call.
#pragma once

#include "simd.h"

namespace ck::cpu {

constexpr int kPanel = 2 * kLanes;  // columns a step
constexpr int kStripe = 6;          // rows a step: 12 sums, 2 operands and 1 factor fit 16 registers

// out[rows, columns] = (or +=) left[rows, depth] right[depth, columns]. Strides count floats.
struct Product {
  int64_t rows, columns, depth;  // columns is a multiple of kPanel
  const float* left;
  int64_t left_row_stride, left_depth_stride;
  const float* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  bool accumulate;
};

using Multiply = void (*)(const Product&);

template <int Rows>
CK_INLINE void multiply_stripe(const Product& p, int64_t row, int64_t column) {
  if constexpr (Rows > 1) {
    if (p.rows - row < Rows) return multiply_stripe<Rows - 1>(p, row, column);
  }
  const float* left = p.left + row * p.left_row_stride;
  const float* right = p.right + column;
  // Another core may hold these lines; they arrive while the sums are made.
  for (int r = 0; r < Rows; ++r) __builtin_prefetch(p.out + (row + r) * p.out_stride + column, 1);
  Vec low[Rows] = {}, high[Rows] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < p.depth; ++k, left += p.left_depth_stride, right += p.right_stride) {
    const Vec right_low = load(right), right_high = load(right + kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(left[r * p.left_row_stride]);
      low[r] += factor * right_low;
      high[r] += factor * right_high;
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    float* out = p.out + (row + r) * p.out_stride + column;
    store(out, p.accumulate ? load(out) + low[r] : low[r]);
    store(out + kLanes, p.accumulate ? load(out + kLanes) + high[r] : high[r]);
  }
}

inline void multiply_in_cache(const Product& product) {
  const Product p = product;  // a copy that no store can alias
  for (int64_t column = 0; column < p.columns; column += kPanel) {
    for (int64_t row = 0; row < p.rows; row += kStripe) multiply_stripe<kStripe>(p, row, column);
  }
}

// A row stride of an odd number of cache lines, so that a column of a matrix spreads over all cache sets.
inline int64_t spread_stride(int64_t columns) { return round_up(columns, kPanel > 16 ? kPanel : 16) | 16; }

}  // namespace ck::cpu
