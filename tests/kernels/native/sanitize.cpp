// Runs every kernel on ragged shapes, in arrays of exactly the promised size, for the sanitizers to watch.
// With an argument it runs a faulty kernel instead, which they must catch.
#include "cuda_emulator.h"

#include <cstdio>
#include <memory>

#include "cpu/concept_mix.h"
#include "cpu/nt_xent.h"
#include "cpu/view.h"
#include "cuda/concept_mix.cuh"
#include "cuda/nt_xent_fused.cuh"
#include "cuda/nt_xent_small.cuh"
#include "cuda/nt_xent_tiles.cuh"
#include "cuda/view.cuh"

using namespace ck;

class Arrays {
 public:
  template <class T = float>
  T* make(int64_t count) {
    const std::shared_ptr<T[]> array(new T[count]);
    for (int64_t i = 0; i < count; ++i) array[i] = T(float(i * 7 % 11) / 8);
    held_.push_back(array);
    return array.get();
  }

 private:
  std::vector<std::shared_ptr<void>> held_;
};

template <class T>
std::pair<MixForward<T>, MixBackward<T>> mix_problems(Arrays& arrays, int64_t batch, int64_t concepts, int64_t half) {
  const int64_t rows = batch * concepts, weights = concepts * 2 * half;
  const MixInputs<T> inputs{batch, concepts, half, arrays.make<T>(batch * weights), arrays.make(weights),
                            arrays.make(rows), arrays.make<bool>(rows)};
  return {{inputs, arrays.make(concepts), arrays.make<T>(rows * half), arrays.make(rows)},
          {inputs, arrays.make(rows), arrays.make<T>(rows * half), arrays.make(rows), arrays.make<T>(batch * weights),
           arrays.make(weights), arrays.make(concepts), arrays.make(rows)}};
}

template <class T>
Views<T> make_views(Arrays& arrays, int64_t groups, int64_t pairs, int64_t width) {
  return {groups, pairs, width, arrays.make<T>(groups * pairs * width), arrays.make<T>(groups * pairs * width)};
}

template <class T>
void cuda_mixing(int64_t batch, int64_t concepts, int64_t half) {
  Arrays arrays;
  const auto [forward, backward] = mix_problems<T>(arrays, batch, concepts, half);
  cuda::mix_forward(forward, nullptr);
  cuda::mix_backward(backward, arrays.make(cuda::mix_workspace(batch, concepts, half)), nullptr);
}

// Takes the last pairs as its own, and the tile of the last rows and columns.
template <class T>
void cuda_contrast(int64_t groups, int64_t pairs, int64_t width, int64_t rows, int64_t columns) {
  Arrays arrays;
  const Views<T> views = make_views<T>(arrays, groups, pairs, width);
  const int64_t total = 2 * pairs, padded = cuda::padded_width(width), count = 2, entries = groups * rows * columns;
  const cuda::Tile tile{arrays.make(entries), groups, rows, columns, total - rows, total - columns, total, 2.f};
  float *lse = arrays.make(groups * total), *totals = arrays.make(groups * total), *pulls = arrays.make(groups * pairs);
  cuda::normalise(views, arrays.make<cuda::Factor<T>>(groups * total * padded), nullptr);
  cuda::fold_tile(tile, true, lse, nullptr);
  cuda::all_row_terms(views, lse, 2.f, {arrays.make(groups * total), totals, pulls}, nullptr);
  cuda::weigh_tile(tile, totals, arrays.make<cuda::Factor<T>>(entries), nullptr);
  float *pushes = arrays.make(groups * 2 * count * padded), *gradient = arrays.make(2 * groups * count * width);
  cuda::input_gradient(views, {pairs - count, count, pushes, pulls, 1.f, gradient}, nullptr);
}

template <class T>
void cuda_small_contrast(int64_t groups, int64_t pairs, int64_t width) {
  Arrays arrays;
  const int64_t rows = 2 * groups * pairs;
  std::vector<cuda::RowFacts> facts(rows);
  cuda::small_nt_xent<T>({make_views<T>(arrays, groups, pairs, width), 2.f, arrays.make(rows * 2 * pairs), facts.data(),
                          arrays.make(1), arrays.make(rows * width)},
                         nullptr);
}

void cuda_fused_contrast(int total, int width, int first, int rows) {
  Arrays arrays;
  const cuda::Sweep p{arrays.make<__half>(total * width), 1, total, width, first, rows, 2.f};
  cuda::fused_lse(p, arrays.make(p.stretches() * rows), nullptr);
  cuda::fused_pushes(p, arrays.make(total), arrays.make(p.stretches() * rows * width), nullptr);
}

void run_on_new_threads(int64_t threads, const std::function<void()>& worker) {
  std::vector<std::jthread> running;
  while (threads-- > 0) running.emplace_back(worker);
}

const cpu::Team kTeam{run_on_new_threads, 3};

void cpu_mixing(int64_t batch, int64_t concepts, int64_t half) {
  Arrays arrays;
  const auto [forward, backward] = mix_problems<float>(arrays, batch, concepts, half);
  cpu::mix_forward(forward, kTeam);
  cpu::mix_backward(backward, kTeam);
}

void cpu_contrast(int64_t groups, int64_t pairs, int64_t width, float scale, int64_t first, int64_t count) {
  Arrays arrays;
  const cpu::Contrast<float> problem{
      make_views<float>(arrays, groups, pairs, width), scale, first, count, kTeam, cpu::multiply_in_cache};
  if (count < pairs) cpu::negative_lse(problem, arrays.make(groups * 2 * count));
  cpu::nt_xent(problem, count < pairs ? arrays.make(groups * 2 * pairs) : nullptr,
               arrays.make(2 * groups * count * width));
}

// Every step, the second time with parameters that lead far outside the image.
void views(int size, float sigma) {
  Arrays arrays;
  std::vector<ViewSteps> steps(2);
  for (ViewSteps& own : steps) {
    std::fill_n(reinterpret_cast<float*>(&own), sizeof own / sizeof(float), 0.5f);
    own.sigma = sigma, own.erased[0][1] = own.erased[1][1] = 3.f;
  }
  steps[1].warp[0][0] = 1e30f, steps[1].warp[1][2] = NAN, steps[1].sigma = 1e30f;
  steps[1].erased[0][0] = -9.f, steps[1].erased[1][1] = INFINITY;
  const int64_t values = 2 * size * size * 3;
  const ViewBatch<float> batch{2, size, int(3 * sigma), arrays.make<uint8_t>(values), steps.data(), arrays.make(values)};
  cpu::render_views(batch, kTeam);
  cuda::Crews crews(2, size, false);
  crews.blocks = 2, crews.block_threads = 96;
  cuda::render_views(batch, crews, arrays.make(2 * crews.workspace(batch)), nullptr);
}

// Lacks a barrier, and its last thread writes past the end.
__global__ void faulty_kernel(float* out) {
  __shared__ float shared[64];
  shared[threadIdx.x] = threadIdx.x;
  out[threadIdx.x + 1] = shared[63 - threadIdx.x];
}

int main(int argument_count, char**) {
  if (argument_count > 1) {
    launch(faulty_kernel, 1, 64, nullptr, Arrays().make(64));
    return 0;
  }
  cuda_mixing<float>(5, 3, 37);
  cuda_mixing<__nv_bfloat16>(6, 2, 264);
  cuda_contrast<float>(2, 3, 5, 6, 2);
  cuda_contrast<__nv_bfloat16>(1, 18, 24, 6, 36);
  cuda_small_contrast<float>(2, 5, 35);
  cuda_small_contrast<__nv_bfloat16>(1, 19, 8);
  cuda_fused_contrast(134, 24, 116, 18);
  views(3, 6);
  views(35, 1);
  cpu_mixing(67, 29, 37);
  cpu_contrast(1, 201, 9, 2, 0, 201);
  cpu_contrast(4, 131, 9, 100, 0, 131);
  cpu_contrast(1, 523, 3, 2, 7, 301);
  std::puts("finished");
}
