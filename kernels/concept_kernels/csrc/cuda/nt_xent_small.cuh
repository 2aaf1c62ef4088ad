// NT-Xent of a training batch in two launches, with no call to the vendor's matrix product.
//
// The whole matrix of cosines is kept, in float32. A block takes a band of rows, with a warp for each.
#pragma once

#include "nt_xent_tiles.cuh"

namespace ck::cuda {

constexpr int kSmallRows = 1024;  // twice SMALL_PAIRS in tiling.py
constexpr int kBand = kBlock / kWarp;

struct RowFacts {
  RowTerms terms;
  float inverse_norm;
};

template <class T>
struct SmallContrast {
  Views<T> views;
  float scale;
  float* cosines;   // [groups, rows, rows]
  RowFacts* facts;  // [groups, rows]
  float* loss;
  float* gradient;  // [2, groups, pairs, width], or null

  CK_INLINE int rows() const { return int(2 * views.pairs); }
  CK_INLINE int bands() const { return (rows() + kBand - 1) / kBand; }
};

// A band's place. Warps past the last row repeat it, and write nothing.
struct Band {
  int64_t group_start;  // the group's first row among those of all groups
  int first, rows, warp, lane;

  template <class T>
  __device__ Band(const SmallContrast<T>& p, int64_t number)
      : group_start(number / p.bands() * p.rows()),
        first(int(number % p.bands()) * kBand),
        rows(p.rows()),
        warp(threadIdx.x / kWarp),
        lane(threadIdx.x % kWarp) {}

  __device__ __forceinline__ bool has(int place) const { return first + place < rows; }
  __device__ __forceinline__ int row(int place) const { return has(place) ? first + place : rows - 1; }
};

// A thread takes the band's cosines with one column at a time. Then each warp sums up its row.
template <class T, int N>
__global__ void __launch_bounds__(kBlock, 1) small_cosines_kernel(SmallContrast<T> p) {
  __shared__ float inverse_norms[kBand], cosines[kBand][kSmallRows];
  const Band band(p, blockIdx.x);
  const int row = band.row(band.warp), width = int(p.views.width);
  const T* own[kBand];
  for (int place = 0; place < kBand; ++place) own[place] = p.views.row(band.group_start + band.row(place));
  const T* mine = p.views.row(band.group_start + row);
  const float inverse = inverse_norm(warp_dot<N>(mine, mine, width));
  if (band.lane == 0) inverse_norms[band.warp] = inverse;
  __syncthreads();

  for (int column = threadIdx.x; column < band.rows; column += kBlock) {
    const T* other = p.views.row(band.group_start + column);
    float products[kBand] = {}, squares = 0.f;
#pragma unroll 2
    for (int k = 0; k < width; k += N) {
      const Floats<N> x = load<N>(other + k);
      squares += dot(x, x);
      for (int place = 0; place < kBand; ++place) products[place] += dot(x, load<N>(own[place] + k));
    }
    const float of_column = inverse_norm(squares);
    for (int place = 0; place < kBand; ++place) {
      cosines[place][column] = products[place] * of_column * inverse_norms[place];
    }
  }
  __syncthreads();
  if (!band.has(band.warp)) return;

  ExpSum negatives = ExpSum::zero();
  for (int column = band.lane; column < band.rows; column += kWarp) {
    const float cosine = cosines[band.warp][column];
    p.cosines[(band.group_start + row) * band.rows + column] = cosine;
    if (column / 2 != row / 2) negatives.add(Floats<1>{{cosine * p.scale}});
  }
  negatives.merge_lanes();
  if (band.lane != 0) return;
  const float lse = negatives.peak + logf(negatives.sum);
  p.facts[band.group_start + row] = {row_terms(lse, cosines[band.warp][row ^ 1] * p.scale), inverse};
}

template <class T>
__device__ __forceinline__ void write_mean_loss(const SmallContrast<T>& p) {
  const int64_t count = p.views.groups * p.rows();
  float total = 0.f;
  for (int64_t row = threadIdx.x; row < count; row += kWarp) total += p.facts[row].terms.loss;
  total = sum_lanes(total);
  if (threadIdx.x == 0) *p.loss = total / float(count);
}

// The first block writes the loss. Each other writes 32 numbers of the gradient of each row of a band.
//
// A unit row's gradient is a weighted sum of the other unit rows. Its part along the row itself, which the
// normalisation removes, is the same weighted sum of their cosines, so no block needs another's numbers.
template <class T>
__global__ void __launch_bounds__(kBlock) small_gradient_kernel(SmallContrast<T> p) {
  __shared__ float weights[kBand][kSmallRows], partial[kBand][kBand][kWarp];
  if (blockIdx.x == 0) {
    if (threadIdx.x < kWarp) write_mean_loss(p);
    return;
  }
  const int64_t width = p.views.width, stripes = ceil_div(width, kWarp);
  const Band band(p, (blockIdx.x - 1) / stripes);
  const int64_t k = (blockIdx.x - 1) % stripes * kWarp + band.lane;
  const int row = band.row(band.warp);
  const RowFacts own = p.facts[band.group_start + row];

  float along = 0.f;
#pragma unroll 4
  for (int column = band.lane; column < band.rows; column += kWarp) {
    const RowFacts other = p.facts[band.group_start + column];
    const float cosine = p.cosines[(band.group_start + row) * band.rows + column], logit = cosine * p.scale;
    const float push = expf(logit - own.terms.total) + expf(logit - other.terms.total);
    const float weight = column == row ? 0.f : column == (row ^ 1) ? -(own.terms.pull + other.terms.pull) : push;
    along += weight * cosine;
    weights[band.warp][column] = weight * other.inverse_norm;
  }
  along = sum_lanes(along);
  __syncthreads();

  // Here the warps share out the other rows, so that each is read once.
  float sums[kBand] = {};
#pragma unroll 8
  for (int column = band.warp; column < band.rows; column += kBand) {
    const float x = float(p.views.row(band.group_start + column)[lesser(k, width - 1)]);
    for (int place = 0; place < kBand; ++place) sums[place] += weights[place][column] * x;
  }
  for (int place = 0; place < kBand; ++place) partial[place][band.warp][band.lane] = sums[place];
  __syncthreads();
  if (!band.has(band.warp) || k >= width) return;

  float total = -along * own.inverse_norm * float(p.views.row(band.group_start + row)[k]);
  for (int other = 0; other < kBand; ++other) total += partial[band.warp][other][band.lane];
  const int64_t all_pairs = p.views.groups * p.views.pairs, pair = (band.group_start + row) / 2;
  p.gradient[(row % 2 * all_pairs + pair) * width + k] = total * own.inverse_norm * p.scale / float(2 * all_pairs);
}

template <class T>
void small_nt_xent(const SmallContrast<T>& p, cudaStream_t stream) {
  const int64_t bands = p.views.groups * p.bands();
  with_pack_size<T>({p.views.width}, {p.views.a, p.views.b}, [&](auto size) {
    launch(small_cosines_kernel<T, decltype(size)::value>, bands, kBlock, stream, p);
  });
  launch(small_gradient_kernel<T>, 1 + (p.gradient ? bands * ceil_div(p.views.width, kWarp) : 0), kBlock, stream, p);
}

}  // namespace ck::cuda
