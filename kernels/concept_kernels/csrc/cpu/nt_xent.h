// NT-Xent on the CPU: the algorithm of tiling.py, with each tile made and used within one core's cache.
#pragma once

#include <numeric>

#include "scratch.h"
#include "threads.h"
#include "tile_passes.h"

namespace ck::cpu {

// Up to this many rows, calls cost more than memory: tiles are small and are kept for the gradient.
constexpr int64_t kSmallRows = 1024;
constexpr int64_t kSmallSide = 96;  // whole stripes and whole panels at every vector width
constexpr int64_t kMultiplyAddsPerThread = 1 << 19;
// Up to e^60, a sum of e^28 powers and its inverse are still normal floats.
constexpr float kLargestUnshiftedLogit = 60;

// Pairs [first, first + count) are the caller's own; the others are negatives only.
template <class T>
struct Contrast {
  Views<T> views;
  float scale;  // 1 / temperature
  int64_t first, count;
  Team team;
  Multiply vendor_multiply;
};

// One of the G batches, each with its own negatives.
template <class T>
class ContrastBatch {
 public:
  ContrastBatch(const Contrast<T>& problem, int64_t group, Team team, bool with_gradient)
      : problem_(problem),
        team_(team),
        rows_(2 * problem.views.pairs),
        width_(problem.views.width),
        first_row_(group * rows_),
        small_(rows_ <= kSmallRows),
        shifted_(problem.scale > kLargestUnshiftedLogit),
        multiply_(small_ ? multiply_in_cache : problem.vendor_multiply),
        side_(small_ ? kSmallSide : kMaxSide),
        unit_stride_(spread_stride(width_)),
        tile_stride_(spread_stride(lesser(side_, rows_))),
        own_blocks_(ceil_div(2 * problem.count, side_)),
        blocks_(cut_blocks()),
        keeps_tiles_(small_ && with_gradient && problem.count == problem.views.pairs),
        panels_at_(rows_ * unit_stride_),
        pushes_at_(panels_at_ + blocks_.size() * width_ * tile_stride_),
        tiles_at_(pushes_at_ + (with_gradient ? 2 * problem.count * unit_stride_ : 0)),
        memory_(tiles_at_ + (keeps_tiles_ ? own_blocks_ * (own_blocks_ + 1) / 2 * side_ * tile_stride_ : 0)),
        inverse_norms_(rows_),
        totals_(rows_ + kPanel),
        pulls_(rows_) {
    team_.for_each(blocks_.size(), [&](int64_t block) { normalise(block); });
  }

  // Writes each own row's log-sum-exp over its negatives.
  void negative_lse(float* lse) {
    std::vector<float> peaks(rows_, shifted_ ? -FLT_MAX : 0.f), sums(rows_);
    const auto sums_of = [&](int64_t block) {
      return PowerSums{peaks.data() + blocks_[block].start, sums.data() + blocks_[block].start};
    };
    team_.for_block_pairs(own_blocks_, blocks_.size(), [&](int64_t i, int64_t j) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Tile tile = compute_logits(i, j);
      if (shifted_) {
        fold_rows_shifted(tile, sums_of(i));
        if (mirrored(i, j)) fold_columns_shifted(tile, sums_of(j));
      } else {
        fold_unshifted(tile, sums_of(i).sum, mirrored(i, j) ? sums_of(j).sum : nullptr);
      }
    });
    for (int64_t own = 0, row = 2 * problem_.first; own < 2 * problem_.count; ++own, ++row) {
      lse[own] = peaks[row] / kLog2E + logf(sums[row]);
    }
    tiles_are_kept_ = keeps_tiles_;
  }

  // The sum of all rows' losses, given all rows' negative_lse.
  double loss(const float* lse) {
    std::vector<float> losses(rows_);
    team_.for_each(blocks_.size(), [&](int64_t block) {
      for (int64_t pair = blocks_[block].start; pair < blocks_[block].end(); pair += 2) {
        const float positive = problem_.scale * dot(unit(pair), unit(pair + 1));
        for (int64_t row : {pair, pair + 1}) {
          const RowTerms terms = row_terms(lse[row], positive);
          losses[row] = terms.loss;
          pulls_[row] = terms.pull;
          totals_[row] = shifted_ ? terms.total * kLog2E : expf(-terms.total);
        }
      }
    });
    return std::accumulate(losses.begin(), losses.end(), 0.0);
  }

  // Writes the gradient of `weight` times the loss for the own pairs. Follows `loss`.
  void gradient(float weight, float* grad_a, float* grad_b) {
    team_.for_block_pairs(own_blocks_, blocks_.size(), [&](int64_t i, int64_t j) { push(i, j); });
    team_.for_each(own_blocks_, [&](int64_t block) {
      for (int64_t row = blocks_[block].start; row < blocks_[block].end(); ++row) {
        float* out = (row % 2 ? grad_b : grad_a) + (row / 2 - problem_.first) * width_;
        finish_gradient(row, weight * problem_.scale, out);
      }
    });
  }

 private:
  struct Block {
    int64_t start, rows;
    int64_t end() const { return start + rows; }
  };

  // Own blocks come first.
  std::vector<Block> cut_blocks() const {
    std::vector<Block> blocks;
    const auto cut = [&](int64_t start, int64_t end) {
      for (; start < end; start += side_) blocks.push_back({start, lesser(side_, end - start)});
    };
    const int64_t own_start = 2 * problem_.first, own_end = own_start + 2 * problem_.count;
    cut(own_start, own_end);
    cut(0, own_start);
    cut(own_end, rows_);
    return blocks;
  }

  bool mirrored(int64_t i, int64_t j) const { return i != j && j < own_blocks_; }
  int64_t padded_width() const { return round_up(width_, kPanel); }
  float* unit(int64_t row) const { return memory_.data() + row * unit_stride_; }
  float* pushes(int64_t row) const { return unit(row - 2 * problem_.first) + pushes_at_; }
  // A block's unit rows, transposed and scaled to give logits.
  float* panel(int64_t block) const { return memory_.data() + panels_at_ + block * width_ * tile_stride_; }

  float dot(const float* x, const float* y) const {
    Vec total = {};
    for (int64_t k = 0; k < width_; k += kLanes) total += load(x + k) * load(y + k);
    return sum(total);
  }

  void normalise(int64_t index) {
    const Block block = blocks_[index];
    for (int64_t row = block.start; row < block.end(); ++row) {
      const T* raw = problem_.views.row(first_row_ + row);
      float* out = unit(row);
      std::fill(out + padded_width() - kPanel, out + padded_width(), 0.f);
      for_vectors(width_, [&](int64_t k, auto lanes) { store(out + k, lanes.load(raw + k)); });
      const float inverse = inverse_norms_[row] = inverse_norm(dot(out, out));
      for (int64_t k = 0; k < width_; k += kLanes) store(out + k, load(out + k) * inverse);
    }
    const float to_logits = problem_.scale * kLog2E;
    for (int64_t k = 0; k < width_; ++k) {
      float* out = panel(index) + k * tile_stride_;
      const float* column = unit(block.start) + k;
      for (int64_t i = 0; i < block.rows; ++i) out[i] = to_logits * column[i * unit_stride_];
      std::fill(out + block.rows, out + round_up(block.rows, kPanel), 0.f);
    }
  }

  Tile tile_for(int64_t i, int64_t j) const {
    static thread_local const Floats scratch(kMaxSide * spread_stride(kMaxSide));
    const int64_t kept_at = tiles_at_ + (j * (j + 1) / 2 + i) * side_ * tile_stride_;
    float* data = keeps_tiles_ ? memory_.data() + kept_at : scratch.data();
    return {data, blocks_[i].rows, blocks_[j].rows, tile_stride_};
  }

  Tile compute_logits(int64_t i, int64_t j) const {
    const Tile tile = tile_for(i, j);
    multiply_({tile.rows, tile.padded_columns(), width_, unit(blocks_[i].start), unit_stride_, 1, panel(j),
               tile_stride_, tile.data, tile.stride, false});
    hide_non_negatives(tile, i == j);
    return tile;
  }

  // Adds to each block's rows the other block's, weighted by their softmax shares.
  void push(int64_t i, int64_t j) const {
    [[maybe_unused]] const FlushSubnormals flush;
    const int64_t row = blocks_[i].start, column = blocks_[j].start;
    const Tile tile = tiles_are_kept_ ? tile_for(i, j) : compute_logits(i, j);
    const auto weigh = shifted_ ? weigh_shifted : tiles_are_kept_ ? weigh_unshifted<true> : weigh_unshifted<false>;
    weigh(tile, &totals_[row], &totals_[column]);
    const bool accumulate = (i + j) % own_blocks_ != 0 || j >= own_blocks_;  // false in the tournament's first round
    multiply_({tile.rows, padded_width(), tile.columns, tile.data, tile.stride, 1, unit(column), unit_stride_,
               pushes(row), unit_stride_, accumulate});
    if (!mirrored(i, j)) return;
    multiply_({tile.columns, padded_width(), tile.rows, tile.data, 1, tile.stride, unit(row), unit_stride_,
               pushes(column), unit_stride_, accumulate});
  }

  // Adds the pull of the positive and goes back through the normalisation.
  void finish_gradient(int64_t row, float factor, float* out) const {
    const float *self = unit(row), *partner = unit(row ^ 1), pull = pulls_[row] + pulls_[row ^ 1];
    float* grad_unit = pushes(row);
    for (int64_t k = 0; k < width_; k += kLanes) store(grad_unit + k, load(grad_unit + k) - pull * load(partner + k));
    const float along = dot(grad_unit, self), scale = factor * inverse_norms_[row];
    for_vectors(width_, [&](int64_t k, auto lanes) {
      lanes.store(out + k, scale * (load(grad_unit + k) - along * load(self + k)));
    });
  }

  const Contrast<T>& problem_;
  const Team team_;
  const int64_t rows_, width_, first_row_;
  const bool small_, shifted_;
  const Multiply multiply_;
  const int64_t side_, unit_stride_, tile_stride_, own_blocks_;
  const std::vector<Block> blocks_;
  const bool keeps_tiles_;
  bool tiles_are_kept_ = false;
  const int64_t panels_at_, pushes_at_, tiles_at_;  // where these follow the unit rows in memory_
  const Scratch memory_;
  std::vector<float> inverse_norms_;
  std::vector<float> totals_;  // softmax denominators: their log2 if shifted, else their inverse
  std::vector<float> pulls_;
};

// Threads take whole batches when those are small and plenty, and share each batch otherwise.
template <class T, class Work>
void for_batches(const Contrast<T>& problem, bool with_gradient, const Work& work) {
  const Views<T>& views = problem.views;
  const int64_t multiply_adds = 4 * problem.count * views.pairs * round_up(views.width, kPanel);
  const Team within = problem.team.at_most(multiply_adds / kMultiplyAddsPerThread);
  const bool across = 2 * views.pairs <= kSmallRows && views.groups >= within.threads;
  const Team outer = problem.team.at_most(across ? views.groups * multiply_adds / kMultiplyAddsPerThread : 1);
  outer.for_each(views.groups, [&](int64_t group) {
    ContrastBatch<T> batch(problem, group, across ? within.at_most(1) : within, with_gradient);
    work(batch, group);
  });
}

// lse is [groups, 2 * count].
template <class T>
void negative_lse(const Contrast<T>& problem, float* lse) {
  for_batches(problem, false, [&](auto& batch, int64_t group) { batch.negative_lse(lse + group * 2 * problem.count); });
}

// Returns the mean loss. lse is [groups, 2 * pairs], or null if all pairs are the caller's own. gradient is
// [2, groups, count, width], or null.
template <class T>
float nt_xent(const Contrast<T>& problem, const float* lse, float* gradient) {
  const int64_t groups = problem.views.groups, rows = 2 * problem.views.pairs;
  const int64_t gradient_size = problem.count * problem.views.width;
  std::vector<double> losses(groups);
  for_batches(problem, gradient != nullptr, [&](auto& batch, int64_t group) {
    std::vector<float> own_lse(lse == nullptr ? rows : 0);
    if (lse == nullptr) batch.negative_lse(own_lse.data());
    losses[group] = batch.loss(lse == nullptr ? own_lse.data() : lse + group * rows);
    if (gradient == nullptr) return;
    float* grad_a = gradient + group * gradient_size;
    batch.gradient(1.f / (groups * rows), grad_a, grad_a + groups * gradient_size);
  });
  return std::accumulate(losses.begin(), losses.end(), 0.0) / (groups * rows);
}

}  // namespace ck::cpu
