// Concept mixing in CUDA.
//
// A crew of up to 32 lanes takes one concept through a slice of the batch. Each lane keeps its first pack of the
// scorer's weights, of their gradient and of the current row in registers. That covers m up to 32 packs (256 in
// 16-bit types), so memory is touched once; longer rows go on through the cache.
#pragma once

#include "device.cuh"

namespace ck::cuda {

struct MixPlan {
  int lanes;        // in a crew
  int64_t samples;  // in a slice
  int64_t slices;

  int64_t threads(int64_t concepts) const { return slices * concepts * lanes; }
};

// Enough slices to fill a large GPU, few enough that their sums are small beside the embeddings.
inline int64_t slice_samples(int64_t batch) {
  constexpr int64_t kMinSamples = 4, kMaxSlices = 256;
  return batch > kMinSamples * kMaxSlices ? ceil_div(batch, kMaxSlices) : kMinSamples;
}

inline MixPlan plan_mix(int64_t batch, int64_t packs) {
  int lanes = 1;
  while (lanes < kWarp && lanes < packs) lanes *= 2;
  return {lanes, slice_samples(batch), ceil_div(batch, slice_samples(batch))};
}

// Floats of working memory for the backward pass: weight sums, then bias sums, for each slice.
inline int64_t mix_workspace(int64_t batch, int64_t concepts, int64_t half) {
  return ceil_div(batch, slice_samples(batch)) * concepts * (2 * half + 1);
}

// A pack of a row's positive half and the matching pack of its negative half.
template <int N>
struct Halves {
  Floats<N> positive, negative;
};

template <int N, class T>
__device__ __forceinline__ Halves<N> load_halves(const T* at, int64_t half) {
  return {load<N>(at), load<N>(at + half)};
}

template <int N, class T>
__device__ __forceinline__ void store_halves(T* at, int64_t half, const Halves<N>& x) {
  store(at, x.positive);
  store(at + half, x.negative);
}

template <int N>
__device__ __forceinline__ float dot(const Halves<N>& x, const Halves<N>& y) {
  return dot(x.positive, y.positive) + dot(x.negative, y.negative);
}

template <int N>
__device__ __forceinline__ Halves<N> add_scaled(const Halves<N>& x, float factor, const Halves<N>& y) {
  return {combine(1.f, x.positive, factor, y.positive), combine(1.f, x.negative, factor, y.negative)};
}

template <int N>
__device__ __forceinline__ float share_gradient(const Floats<N>& grad_mixed, const Halves<N>& x) {
  return dot(grad_mixed, combine(1.f, x.positive, -1.f, x.negative));
}

template <int N>
__device__ __forceinline__ Halves<N> embedding_gradient(Shares shares, const Floats<N>& grad_mixed, float grad_score,
                                                        const Halves<N>& weight) {
  return {combine(shares.share, grad_mixed, grad_score, weight.positive),
          combine(shares.rest, grad_mixed, grad_score, weight.negative)};
}

template <class T>
__device__ __forceinline__ Shares mixture_shares(const MixInputs<T>& p, int64_t row, float logit) {
  return p.overridden(row) ? Shares{p.override[row], 1.f - p.override[row]} : sigmoid_shares(logit);
}

// A thread's place. Those past the last slice or the end of a row stay, idle, for the sake of the reductions.
struct MixPlace {
  int64_t crew, scorer, first_sample;
  int offset, step;  // of the lane's packs in a half row

  __device__ MixPlace(MixPlan plan, int64_t concepts, int pack_size)
      : crew(thread_index() / plan.lanes),
        scorer(crew % concepts),
        first_sample(crew / concepts * plan.samples),
        offset(threadIdx.x % plan.lanes * pack_size),
        step(plan.lanes * pack_size) {}
};

template <class T, int N>
__global__ void __launch_bounds__(kBlock) mix_forward_kernel(MixForward<T> p, MixPlan plan) {
  const MixPlace me(plan, p.concepts, N);
  const int64_t half = p.half;
  const float* weight = p.weight + me.scorer * 2 * half;
  const Halves<N> held_weight = me.offset < half ? load_halves<N>(weight + me.offset, half) : Halves<N>{};
  const float bias = p.bias[me.scorer];

  for (int64_t sample = me.first_sample; sample < me.first_sample + plan.samples; ++sample) {
    const bool busy = sample < p.batch && me.offset < half;
    const int64_t row = busy ? sample * p.concepts + me.scorer : 0;
    const T* embedding = p.embeddings + row * 2 * half;
    const Halves<N> held = busy ? load_halves<N>(embedding + me.offset, half) : Halves<N>{};
    float score = dot(held, held_weight);
    for (int64_t k = me.offset + me.step; busy && k < half; k += me.step) {
      score += dot(load_halves<N>(embedding + k, half), load_halves<N>(weight + k, half));
    }
    const float logit = sum_lanes(score, plan.lanes) + bias;
    if (!busy) continue;

    if (me.offset == 0) p.logits[row] = logit;
    const Shares shares = mixture_shares(p, row, logit);
    T* mixed = p.mixed + row * half;
    store(mixed + me.offset, combine(shares.share, held.positive, shares.rest, held.negative));
    for (int64_t k = me.offset + me.step; k < half; k += me.step) {
      const Halves<N> x = load_halves<N>(embedding + k, half);
      store(mixed + k, combine(shares.share, x.positive, shares.rest, x.negative));
    }
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kBlock)
    mix_backward_kernel(MixBackward<T> p, MixPlan plan, float* weight_sums, float* bias_sums) {
  const MixPlace me(plan, p.concepts, N);
  const int64_t half = p.half;
  const bool has_pack = me.first_sample < p.batch && me.offset < half;
  const float* weight = p.weight + me.scorer * 2 * half;
  const Halves<N> held_weight = has_pack ? load_halves<N>(weight + me.offset, half) : Halves<N>{};
  float* sums = weight_sums + (has_pack ? me.crew * 2 * half : 0);
  Halves<N> held_sums = {};
  float bias_sum = 0.f;

  for (int64_t sample = me.first_sample; sample < me.first_sample + plan.samples; ++sample) {
    const bool busy = has_pack && sample < p.batch;
    const int64_t row = busy ? sample * p.concepts + me.scorer : 0;
    const T *embedding = p.embeddings + row * 2 * half, *grad_mixed = p.grad_mixed + row * half;
    const Halves<N> held = busy ? load_halves<N>(embedding + me.offset, half) : Halves<N>{};
    const Floats<N> held_grad = busy ? load<N>(grad_mixed + me.offset) : Floats<N>{};
    const float logit = p.logits[row], grad_logit = p.grad_logits[row];  // asked for before the reduction waits
    float grad_share = share_gradient(held_grad, held);
    for (int64_t k = me.offset + me.step; busy && k < half; k += me.step) {
      grad_share += share_gradient(load<N>(grad_mixed + k), load_halves<N>(embedding + k, half));
    }
    grad_share = sum_lanes(grad_share, plan.lanes);
    if (!busy) continue;

    const Shares shares = mixture_shares(p, row, logit);
    const float grad_score = grad_logit + (p.overridden(row) ? 0.f : grad_share * shares.share * shares.rest);
    if (me.offset == 0 && p.mask != nullptr) p.grad_override[row] = p.mask[row] ? grad_share : 0.f;
    T* grad_embedding = p.grad_embeddings + row * 2 * half;
    store_halves(grad_embedding + me.offset, half, embedding_gradient(shares, held_grad, grad_score, held_weight));
    held_sums = add_scaled(held_sums, grad_score, held);
    bias_sum += grad_score;
    for (int64_t k = me.offset + me.step; k < half; k += me.step) {
      store_halves(grad_embedding + k, half,
                   embedding_gradient(shares, load<N>(grad_mixed + k), grad_score, load_halves<N>(weight + k, half)));
      const Halves<N> before = sample == me.first_sample ? Halves<N>{} : load_halves<N>(sums + k, half);
      store_halves(sums + k, half, add_scaled(before, grad_score, load_halves<N>(embedding + k, half)));
    }
  }
  if (!has_pack) return;
  store_halves(sums + me.offset, half, held_sums);
  if (me.offset == 0) bias_sums[me.crew] = bias_sum;
}

// Adds up the slices' sums. A block takes 32 parameters, and each of its warps a share of the slices.
static __global__ void __launch_bounds__(kBlock)
    add_slices_kernel(const float* weight_sums, const float* bias_sums, int64_t slices, int64_t weights,
                      int64_t concepts, float* grad_weight, float* grad_bias) {
  constexpr int kWarps = kBlock / kWarp;
  __shared__ float partial[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t parameter = int64_t(blockIdx.x) * kWarp + lane;
  const bool is_weight = parameter < weights;
  const int64_t index = is_weight ? parameter : parameter - weights, count = is_weight ? weights : concepts;
  const float* sums = is_weight ? weight_sums : bias_sums;

  float total = 0.f;
  for (int64_t slice = warp; index < count && slice < slices; slice += kWarps) total += sums[slice * count + index];
  partial[warp][lane] = total;
  __syncthreads();
  if (warp != 0 || index >= count) return;
  for (int other = 1; other < kWarps; ++other) total += partial[other][lane];
  (is_weight ? grad_weight : grad_bias)[index] = total;
}

template <class T>
void mix_forward(const MixForward<T>& p, cudaStream_t stream) {
  with_pack_size<T>({p.half}, {p.embeddings, p.weight, p.mixed}, [&](auto size) {
    constexpr int N = decltype(size)::value;
    const MixPlan plan = plan_mix(p.batch, p.half / N);
    launch_threads(mix_forward_kernel<T, N>, plan.threads(p.concepts), stream, p, plan);
  });
}

template <class T>
void mix_backward(const MixBackward<T>& p, float* workspace, cudaStream_t stream) {
  with_pack_size<T>({p.half}, {p.embeddings, p.weight, p.grad_mixed, p.grad_embeddings, workspace}, [&](auto size) {
    constexpr int N = decltype(size)::value;
    const MixPlan plan = plan_mix(p.batch, p.half / N);
    const int64_t weights = p.concepts * 2 * p.half;
    float* bias_sums = workspace + plan.slices * weights;
    launch_threads(mix_backward_kernel<T, N>, plan.threads(p.concepts), stream, p, plan, workspace, bias_sums);
    launch_threads(add_slices_kernel, ceil_div(weights + p.concepts, kWarp) * kBlock, stream, workspace, bias_sums,
                   plan.slices, weights, p.concepts, p.grad_weight, p.grad_bias);
  });
}

}  // namespace ck::cuda
