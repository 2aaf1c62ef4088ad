// Concept mixing on the CPU. Each direction reads and writes every large array once.
#pragma once

#include "scratch.h"
#include "threads.h"

namespace ck::cpu {

constexpr int64_t kMixElementsPerTask = 1 << 16;

struct VectorShares {
  Vec share, rest;
};

// The mixture's shares for `count` rows from `row` on, one in each lane.
template <class T>
CK_INLINE VectorShares mixture_shares(const MixInputs<T>& p, Vec logits, int64_t row, int64_t count) {
  const Vec odds = exp2(-kLog2E * larger(logits, -logits)), major = 1.f / (1.f + odds), minor = odds * major;
  VectorShares shares{logits > 0.f ? major : minor, logits > 0.f ? minor : major};
  for (int lane = 0; p.mask != nullptr && lane < count; ++lane) {
    if (!p.mask[row + lane]) continue;
    shares.share[lane] = p.override[row + lane];
    shares.rest[lane] = 1.f - p.override[row + lane];
  }
  return shares;
}

// Takes rows a vector's worth at a time, so that one vector sigmoid serves them all while they are in the cache.
template <class T>
void mix_rows_forward(const MixForward<T> p, int64_t begin, int64_t end) {
  const int64_t half = p.half, width = 2 * half;
  int64_t scorer = begin % p.concepts;
  for (int64_t row = begin; row < end; row += kLanes) {
    const int64_t count = lesser(kLanes, end - row);
    float logits[kLanes] = {};
    for (int lane = 0; lane < count; ++lane) {
      const T* embedding = p.embeddings + (row + lane) * width;
      const float* weight = p.weight + scorer * width;
      Vec positive = {}, negative = {};
      for_vectors(half, [&](int64_t k, auto lanes) {
        positive += lanes.load(embedding + k) * lanes.load(weight + k);
        negative += lanes.load(embedding + half + k) * lanes.load(weight + half + k);
      });
      p.logits[row + lane] = logits[lane] = sum(positive + negative) + p.bias[scorer];
      if (++scorer == p.concepts) scorer = 0;
    }
    const VectorShares shares = mixture_shares(p, load(logits), row, count);
    for (int lane = 0; lane < count; ++lane) {
      const T* embedding = p.embeddings + (row + lane) * width;
      T* mixed = p.mixed + (row + lane) * half;
      const float share = shares.share[lane], rest = shares.rest[lane];
      for_vectors(half, [&](int64_t k, auto lanes) {
        __builtin_prefetch(embedding + kLanes * width + 2 * k);  // or memory would idle during this half of the work
        lanes.store(mixed + k, share * lanes.load(embedding + k) + rest * lanes.load(embedding + half + k));
      });
    }
  }
}

// Adds the parameter gradients of rows [begin, end) to the two sums.
template <class T>
void mix_rows_backward(const MixBackward<T> p, int64_t begin, int64_t end, float* weight_sums, float* bias_sums) {
  constexpr int kRowsAhead = 4;
  const int64_t half = p.half, width = 2 * half;
  int64_t scorer = begin % p.concepts;
  for (int64_t first = begin; first < end; first += kLanes) {
    const int64_t count = lesser(kLanes, end - first);
    const Vec logits = count == kLanes ? load(p.logits + first) : Part{count}.load(p.logits + first);
    const VectorShares shares = mixture_shares(p, logits, first, count);
    for (int lane = 0; lane < count; ++lane) {
      const int64_t row = first + lane;
      const T *embedding = p.embeddings + row * width, *grad_mixed = p.grad_mixed + row * half;
      T* grad_embedding = p.grad_embeddings + row * width;
      Vec products = {};
      for_vectors(half, [&](int64_t k, auto lanes) {
        __builtin_prefetch(embedding + kRowsAhead * width + 2 * k);
        __builtin_prefetch(grad_mixed + kRowsAhead * half + k);
        __builtin_prefetch(grad_embedding + kRowsAhead * width + 2 * k, 1);
        products += lanes.load(grad_mixed + k) * (lanes.load(embedding + k) - lanes.load(embedding + half + k));
      });
      const float grad_share = sum(products), share = shares.share[lane], rest = shares.rest[lane];
      const float grad_score = p.grad_logits[row] + (p.overridden(row) ? 0.f : grad_share * share * rest);
      if (p.mask != nullptr) p.grad_override[row] = p.mask[row] ? grad_share : 0.f;

      const float* weight = p.weight + scorer * width;
      float* sums = weight_sums + scorer * width;
      for_vectors(half, [&](int64_t k, auto lanes) {
        const Vec grad = lanes.load(grad_mixed + k);
        const auto backward_half = [&](int64_t at, float portion) {
          lanes.store(sums + at, lanes.load(sums + at) + grad_score * lanes.load(embedding + at));
          lanes.store(grad_embedding + at, portion * grad + grad_score * lanes.load(weight + at));
        };
        backward_half(k, share);
        backward_half(half + k, rest);
      });
      bias_sums[scorer] += grad_score;
      if (++scorer == p.concepts) scorer = 0;
    }
  }
}

template <class T>
void mix_forward(const MixForward<T>& p, Team team) {
  const int64_t rows = p.batch * p.concepts, step = round_up(ceil_div(kMixElementsPerTask, 2 * p.half), kLanes);
  prefer_huge_pages(p.mixed, rows * p.half * sizeof(T));
  team.for_each(ceil_div(rows, step),
                [&](int64_t task) { mix_rows_forward(p, task * step, lesser(rows, (task + 1) * step)); });
}

// The batch is cut into slices by its shape alone, and their parameter gradients are added in order.
template <class T>
void mix_backward(const MixBackward<T>& p, Team team) {
  constexpr int64_t kMinSliceSamples = 16, kMaxSlices = 64;
  const int64_t weights = p.concepts * 2 * p.half, parameters = weights + p.concepts, stride = round_up(parameters, 16);
  const int64_t samples =
      std::max({kMinSliceSamples, ceil_div(kMixElementsPerTask, weights), ceil_div(p.batch, kMaxSlices)});
  const int64_t slices = ceil_div(p.batch, samples);
  const Scratch sums(slices * stride);
  prefer_huge_pages(p.grad_embeddings, p.batch * weights * sizeof(T));
  team.for_each(slices, [&](int64_t slice) {
    float* own = sums.data() + slice * stride;
    std::fill_n(own, parameters, 0.f);
    const int64_t begin = slice * samples, end = lesser(p.batch, begin + samples);
    mix_rows_backward(p, begin * p.concepts, end * p.concepts, own, own + weights);
  });
  const auto add_slices = [&](int64_t offset, int64_t count, float* out) {
    for_vectors(count, [&](int64_t k, auto lanes) {
      Vec total = {};
      for (int64_t slice = 0; slice < slices; ++slice) total += lanes.load(sums.data() + slice * stride + offset + k);
      lanes.store(out + k, total);
    });
  };
  const int64_t step = round_up(kMixElementsPerTask / slices, 16);
  team.for_each(ceil_div(weights, step), [&](int64_t task) {
    add_slices(task * step, lesser(step, weights - task * step), p.grad_weight + task * step);
  });
  add_slices(weights, p.concepts, p.grad_bias);
}

}  // namespace ck::cpu
