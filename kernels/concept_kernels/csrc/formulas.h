// The arguments and scalar formulas that the CPU and CUDA kernels share. Free of torch.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define CK_INLINE __host__ __device__ __forceinline__
#else
#define CK_INLINE inline __attribute__((always_inline))
#endif

namespace ck {

constexpr float kMinNorm = 1e-12f;  // MIN_NORM in reference.py

CK_INLINE int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
CK_INLINE int64_t round_up(int64_t x, int64_t y) { return ceil_div(x, y) * y; }
CK_INLINE int64_t lesser(int64_t x, int64_t y) { return x < y ? x : y; }

// All arrays are contiguous. A "row" is one concept of one sample: 2 * half numbers.
template <class T>
struct MixInputs {
  int64_t batch, concepts, half;
  const T* embeddings;
  const float* weight;
  const float* override;  // null without a mask
  const bool* mask;

  CK_INLINE bool overridden(int64_t row) const { return mask != nullptr && mask[row]; }
};

template <class T>
struct MixForward : MixInputs<T> {
  const float* bias;
  T* mixed;
  float* logits;
};

template <class T>
struct MixBackward : MixInputs<T> {
  const float* logits;
  const T* grad_mixed;
  const float* grad_logits;
  T* grad_embeddings;
  float* grad_weight;
  float* grad_bias;
  float* grad_override;  // null without a mask
};

// Two views of [groups, pairs, width]. Rows are numbered a0, b0, a1, b1, ... through all groups.
template <class T>
struct Views {
  int64_t groups, pairs, width;
  const T* a;
  const T* b;

  CK_INLINE const T* row(int64_t index) const { return (index % 2 ? b : a) + index / 2 * width; }
};

// Written so that NaN stays NaN.
CK_INLINE float inverse_norm(float squares) { return squares < kMinNorm * kMinNorm ? 0.f : 1.f / sqrtf(squares); }

// sigmoid(x) and 1 - sigmoid(x), each with full relative precision.
struct Shares {
  float share, rest;
};

CK_INLINE Shares sigmoid_shares(float x) {
  const float odds = expf(-fabsf(x)), larger = 1.f / (1.f + odds), smaller = odds * larger;
  return x > 0.f ? Shares{larger, smaller} : Shares{smaller, larger};
}

struct RowTerms {
  float loss;
  float total;  // log-sum-exp over the negatives and the positive
  float pull;   // the negatives' share of the softmax
};

CK_INLINE RowTerms row_terms(float negative_lse, float positive) {
  const float margin = negative_lse - positive, odds = expf(-fabsf(margin));
  const float loss = (margin > 0.f ? margin : 0.f) + log1pf(odds);
  return {loss, positive + loss, (margin > 0.f ? 1.f : odds) / (1.f + odds)};
}

}  // namespace ck
