// The vectorised passes over one tile of NT-Xent's logits, which are in base 2 here.
#pragma once

#include <algorithm>
#include <cfloat>

#include "product.h"

namespace ck::cpu {

constexpr int kMaxSide = 256;  // a tile and its operands stay in a core's L2 cache

struct Tile {
  float* data;
  int64_t rows, columns, stride;

  float* row(int64_t index) const { return data + index * stride; }
  int64_t padded_columns() const { return round_up(columns, kPanel); }
};

// A running sum of powers of two for each row, worth sum * 2^peak.
struct PowerSums {
  float* peak;
  float* sum;

  void add(int64_t index, float other_peak, float other_sum) const {
    const float top = std::max(peak[index], other_peak);
    sum[index] = sum[index] * exp2f(peak[index] - top) + other_sum * exp2f(other_peak - top);
    peak[index] = top;
  }
};

// Sets to -inf what is not a negative: the padding and, on a diagonal tile, each row's own pair.
inline void hide_non_negatives(Tile tile, bool diagonal) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    std::fill(tile.row(i) + tile.columns, tile.row(i) + tile.padded_columns(), -INFINITY);
    if (diagonal) tile.row(i)[i] = tile.row(i)[i ^ 1] = -INFINITY;
  }
}

// While the logits are small enough to need no shift, one power serves both an entry's row and its column.

// Replaces logits by their powers, and adds those to the rows' sums and, unless null, the columns'.
inline void fold_unshifted(Tile tile, float* row_sums, float* column_sums) {
  alignas(64) float down[kMaxSide] = {};
  const int64_t columns = tile.padded_columns();
  for (int64_t i = 0; i < tile.rows; ++i) {
    float* row = tile.row(i);
    Vec across = {};
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Vec power = exp2(load(row + j));
      store(row + j, power);
      store(down + j, load(down + j) + power);
      across += power;
    }
    row_sums[i] += sum(across);
  }
  if (column_sums == nullptr) return;
  for (int64_t j = 0; j < tile.columns; ++j) column_sums[j] += down[j];
}

// Replaces logits, or their powers, by the entry's softmax share of its row plus its share of its column.
template <bool HoldsPowers>
void weigh_unshifted(Tile tile, const float* row_inverse_totals, const float* column_inverse_totals) {
  const int64_t columns = tile.padded_columns();
  for (int64_t i = 0; i < tile.rows; ++i) {
    float* row = tile.row(i);
    const Vec of_row = splat(row_inverse_totals[i]);
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Vec power = HoldsPowers ? load(row + j) : exp2(load(row + j));
      store(row + j, power * (of_row + load(column_inverse_totals + j)));
    }
  }
}

// At low temperatures each row and each column is shifted by its own maximum, which takes two powers an entry.

inline void fold_rows_shifted(Tile tile, PowerSums sums) {
  const int64_t columns = tile.padded_columns();
  for (int64_t i = 0; i < tile.rows; ++i) {
    const float* row = tile.row(i);
    Vec peaks = splat(-FLT_MAX), across = {};
    for (int64_t j = 0; j < columns; j += kLanes) peaks = larger(load(row + j), peaks);
    const float peak = largest(peaks);
    for (int64_t j = 0; j < columns; j += kLanes) across += exp2(load(row + j) - peak);
    sums.add(i, peak, sum(across));
  }
}

inline void fold_columns_shifted(Tile tile, PowerSums sums) {
  for (int64_t j = 0; j < tile.columns; j += kLanes) {
    Vec peaks = splat(-FLT_MAX), down = {};
    for (int64_t i = 0; i < tile.rows; ++i) peaks = larger(load(tile.row(i) + j), peaks);
    for (int64_t i = 0; i < tile.rows; ++i) down += exp2(load(tile.row(i) + j) - peaks);
    for (int lane = 0; lane < lesser(kLanes, tile.columns - j); ++lane) sums.add(j + lane, peaks[lane], down[lane]);
  }
}

inline void weigh_shifted(Tile tile, const float* row_log_totals, const float* column_log_totals) {
  const int64_t columns = tile.padded_columns();
  for (int64_t i = 0; i < tile.rows; ++i) {
    float* row = tile.row(i);
    const Vec of_row = splat(row_log_totals[i]);
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Vec logits = load(row + j);
      store(row + j, exp2(logits - of_row) + exp2(logits - load(column_log_totals + j)));
    }
  }
}

}  // namespace ck::cpu
