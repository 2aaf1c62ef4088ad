// NT-Xent's passes over the embeddings, a warp to a row or pair. plain.py defines each pass.
#pragma once

#include "device.cuh"

namespace ck::cuda {

// The type of the matrix products' factors. Unit rows cannot overflow float16, which has 8 times bfloat16's precision.
template <class T>
using Factor = std::conditional_t<std::is_same_v<T, float>, float, __half>;

// Weights lie between 0 and 2, mostly near 1 / rows. This lifts them clear of float16's subnormal range.
template <class F>
CK_INLINE float weight_scale() {
  return std::is_same_v<F, float> ? 1.f : 16384.f;
}

// Unit rows are padded with zeros to a length that tensor cores take at full speed.
CK_INLINE int64_t padded_width(int64_t width) { return round_up(width, 8); }

template <int N, class X, class Y>
__device__ __forceinline__ float warp_dot(const X* x, const Y* y, int64_t width) {
  float total = 0.f;
  for (int64_t k = threadIdx.x % kWarp * N; k < width; k += kWarp * N) total += dot(load<N>(x + k), load<N>(y + k));
  return sum_lanes(total);
}

template <class T, int N>
__global__ void __launch_bounds__(kBlock, 1) normalise_kernel(Views<T> views, Factor<T>* units) {
  const int64_t row = thread_index() / kWarp, padded = padded_width(views.width);
  if (row >= 2 * views.groups * views.pairs) return;
  const T* raw = views.row(row);
  const float inverse = inverse_norm(warp_dot<N>(raw, raw, views.width));
  for (int64_t k = threadIdx.x % kWarp * N; k < padded; k += kWarp * N) {
    Floats<N> x = k < views.width ? load<N>(raw + k) : Floats<N>{};
    for (int i = 0; i < N; ++i) x.at[i] *= inverse;
    store(units + row * padded + k, x);
  }
}

struct RowTermArrays {
  float *losses, *totals;  // for each row
  float* pulls;            // for each pair
};

template <class T, int N>
__global__ void __launch_bounds__(kBlock)
    row_terms_kernel(Views<T> views, const float* lse, float scale, RowTermArrays out) {
  const int64_t pair = thread_index() / kWarp;
  if (pair >= views.groups * views.pairs) return;
  const T *a = views.row(2 * pair), *b = views.row(2 * pair + 1);
  const float inverse_a = inverse_norm(warp_dot<N>(a, a, views.width));
  const float inverse_b = inverse_norm(warp_dot<N>(b, b, views.width));
  const float positive = warp_dot<N>(a, b, views.width) * inverse_a * inverse_b * scale;
  if (threadIdx.x % kWarp != 0) return;
  float pull = 0.f;
  for (int64_t row = 2 * pair; row < 2 * pair + 2; ++row) {
    const RowTerms terms = row_terms(lse[row], positive);
    out.losses[row] = terms.loss;
    out.totals[row] = terms.total;
    pull += terms.pull;
  }
  out.pulls[pair] = pull;
}

struct GradientArrays {
  int64_t first, count;  // the own pairs
  const float* pushes;   // [groups, 2 * count, padded width]
  const float* pulls;    // [groups, pairs]
  float factor;
  float* gradient;  // [2, groups, count, width]
};

template <class T, int N>
__global__ void __launch_bounds__(kBlock) input_gradient_kernel(Views<T> views, GradientArrays p) {
  const int64_t own_row = thread_index() / kWarp, own_pair = own_row / 2, view = own_row % 2, width = views.width;
  if (own_pair >= views.groups * p.count) return;
  const int64_t pair = own_pair / p.count * views.pairs + p.first + own_pair % p.count;
  const T *self = views.row(2 * pair + view), *partner = views.row(2 * pair + 1 - view);
  const float* push = p.pushes + own_row * padded_width(width);

  // The unit row's gradient is of_push * push + of_partner * partner. Its part along the row itself is removed.
  const float inverse = inverse_norm(warp_dot<N>(self, self, width));
  const float of_push = 1.f / weight_scale<Factor<T>>();
  const float of_partner = -p.pulls[pair] * inverse_norm(warp_dot<N>(partner, partner, width));
  const float push_along = warp_dot<N>(push, self, width), partner_along = warp_dot<N>(partner, self, width);
  const float of_self = -(of_push * push_along + of_partner * partner_along) * inverse * inverse;

  float* out = p.gradient + (view * views.groups * p.count + own_pair) * width;
  const float scale = p.factor * inverse;
  for (int64_t k = threadIdx.x % kWarp * N; k < width; k += kWarp * N) {
    const Floats<N> grad_unit = combine(of_push, load<N>(push + k), of_partner, load<N>(partner + k));
    store(out + k, combine(scale, grad_unit, scale * of_self, load<N>(self + k)));
  }
}

template <class T>
void normalise(const Views<T>& views, Factor<T>* units, cudaStream_t stream) {
  with_pack_size<T>({views.width}, {views.a, views.b, units}, [&](auto size) {
    const int64_t threads = 2 * views.groups * views.pairs * kWarp;
    launch_threads(normalise_kernel<T, decltype(size)::value>, threads, stream, views, units);
  });
}

template <class T>
void all_row_terms(const Views<T>& views, const float* lse, float scale, RowTermArrays out, cudaStream_t stream) {
  with_pack_size<T>({views.width}, {views.a, views.b}, [&](auto size) {
    const int64_t threads = views.groups * views.pairs * kWarp;
    launch_threads(row_terms_kernel<T, decltype(size)::value>, threads, stream, views, lse, scale, out);
  });
}

template <class T>
void input_gradient(const Views<T>& views, const GradientArrays& p, cudaStream_t stream) {
  with_pack_size<T>({views.width}, {views.a, views.b, p.pushes, p.gradient}, [&](auto size) {
    const int64_t threads = 2 * views.groups * p.count * kWarp;
    launch_threads(input_gradient_kernel<T, decltype(size)::value>, threads, stream, views, p);
  });
}

}  // namespace ck::cuda
