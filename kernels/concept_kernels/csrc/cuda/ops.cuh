// The CUDA kernels as torch ops. `Queue` makes a tensor's device current and holds its stream.
#pragma once

#include "../binding.h"
#include "concept_mix.cuh"
#include "nt_xent_fused.cuh"
#include "nt_xent_small.cuh"
#include "nt_xent_tiles.cuh"
#include "view.cuh"

namespace ck::cuda {

template <class Queue>
struct Device {
  using BFloat16 = __nv_bfloat16;
  using Float16 = __half;

  explicit Device(const Tensor& tensor) : like(tensor), queue(tensor) {}

  template <class T>
  void run(const MixForward<T>& p) const {
    mix_forward(p, queue.stream);
  }

  // Working memory comes from torch's allocator, which knows about streams and graph capture.
  template <class T>
  void run(const MixBackward<T>& p) const {
    const Tensor workspace = empty(like, {mix_workspace(p.batch, p.concepts, p.half)});
    mix_backward(p, out(workspace), queue.stream);
  }

  template <class T>
  void run(const ViewBatch<T>& batch) const {
    const Crews crews(batch.count, batch.size, kHasClusters);
    const Tensor workspace = empty(like, {crews.count, crews.workspace(batch)});
    render_views(batch, crews, out(workspace), queue.stream);
  }

  const Tensor like;
  const Queue queue;
};

// `per_row` is the contiguous [G, 2N] array that goes with the tile.
inline Tile tile_of(const Tensor& cosines, const Tensor& per_row, int64_t row, int64_t column, double scale) {
  STD_TORCH_CHECK(cosines.dim() == 3 && per_row.dim() == 2, "a tile must be [G, rows, columns], beside [G, 2N]");
  STD_TORCH_CHECK(cosines.is_contiguous() && per_row.is_contiguous(), "a tile and its rows must be contiguous");
  const int64_t groups = cosines.size(0), rows = cosines.size(1), columns = cosines.size(2), total = per_row.size(1);
  check(cosines, cosines, {groups, rows, columns}, ScalarType::Float);
  check(per_row, cosines, {groups, total}, ScalarType::Float);
  STD_TORCH_CHECK(row >= 0 && row <= total - rows && column >= 0 && column <= total - columns,
                  "the tile lies outside the matrix");
  return {in(cosines), groups, rows, columns, row, column, total, float(scale)};
}

template <class Queue>
Tensor normalise_op(Tensor a, Tensor b) {
  const Queue queue(a);
  const ViewTensors views(a, b);
  const Tensor units = empty(a, {views.groups, 2 * views.pairs, padded_width(views.width)},
                             a.scalar_type() == ScalarType::Float ? ScalarType::Float : ScalarType::Half);
  with_element_type<Device<Queue>>(a, [&](auto element) {
    using T = decltype(element);
    normalise(views.as<T>(), out<Factor<T>>(units), queue.stream);
  });
  return units;
}

template <class Queue>
void fold_tile_op(Tensor cosines, Tensor lse, int64_t row, int64_t column, bool mirrored, double scale) {
  const Queue queue(cosines);
  fold_tile(tile_of(cosines, lse, row, column, scale), mirrored, out(lse), queue.stream);
}

template <class Queue>
std::tuple<Tensor, Tensor, Tensor> row_terms_op(Tensor a, Tensor b, Tensor lse, double scale) {
  const Queue queue(a);
  const ViewTensors views(a, b);
  const int64_t groups = views.groups, pairs = views.pairs;
  lse = input(lse, a, {groups, 2 * pairs});
  const Tensor losses = empty(a, {groups, 2 * pairs}), totals = empty(a, {groups, 2 * pairs});
  const Tensor pulls = empty(a, {groups, pairs});
  with_element_type<Device<Queue>>(a, [&](auto element) {
    using T = decltype(element);
    all_row_terms(views.as<T>(), in(lse), float(scale), {out(losses), out(totals), out(pulls)}, queue.stream);
  });
  return {losses, totals, pulls};
}

template <class Queue>
Tensor weigh_tile_op(Tensor cosines, Tensor totals, int64_t row, int64_t column, double scale, ScalarType dtype) {
  const Queue queue(cosines);
  STD_TORCH_CHECK(dtype == ScalarType::Float || dtype == ScalarType::Half, "weights are float32 or float16");
  const Tile tile = tile_of(cosines, totals, row, column, scale);
  const Tensor weights = empty(cosines, {tile.groups, tile.rows, tile.columns}, dtype);
  if (dtype == ScalarType::Float) {
    weigh_tile(tile, in(totals), out<float>(weights), queue.stream);
  } else {
    weigh_tile(tile, in(totals), out<__half>(weights), queue.stream);
  }
  return weights;
}

inline Sweep sweep_of(const Tensor& units, int64_t first, int64_t rows, double scale) {
  STD_TORCH_CHECK(units.dim() == 3 && units.is_contiguous(), "the units must be [G, 2N, padded d], contiguous");
  const int64_t groups = units.size(0), total = units.size(1), width = units.size(2);
  check(units, units, {groups, total, width}, ScalarType::Half);
  STD_TORCH_CHECK(width % 8 == 0 && width <= kWidestFused && total % 2 == 0 && total < 1 << 30 && units.numel() > 0 &&
                      reinterpret_cast<uintptr_t>(units.const_data_ptr()) % 16 == 0,
                  "the units do not suit the fused sweep");
  STD_TORCH_CHECK(first >= 0 && first % 2 == 0 && rows > 0 && rows <= total - first, "the own rows are out of range");
  return {in<__half>(units), groups, int(total), int(width), int(first), int(rows), float(scale)};
}

// Both sweeps return the working memory of all stretches, with the result in the first.
template <class Queue>
Tensor fused_lse_op(Tensor units, int64_t first, int64_t rows, double scale) {
  const Queue queue(units);
  const Sweep p = sweep_of(units, first, rows, scale);
  const Tensor lse = empty(units, {p.stretches(), p.groups, rows});
  fused_lse(p, out(lse), queue.stream);
  return lse;
}

template <class Queue>
Tensor fused_pushes_op(Tensor units, Tensor totals, int64_t first, int64_t rows, double scale) {
  const Queue queue(units);
  const Sweep p = sweep_of(units, first, rows, scale);
  totals = input(totals, units, {p.groups, p.total});
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(totals.const_data_ptr()) % 8 == 0, "the totals are not aligned");
  const Tensor pushes = empty(units, {p.stretches(), p.groups, rows, p.width});
  fused_pushes(p, in(totals), out(pushes), queue.stream);
  return pushes;
}

template <class Queue>
Tensor input_gradient_op(Tensor a, Tensor b, Tensor pushes, Tensor pulls, int64_t first, double factor) {
  const Queue queue(a);
  const ViewTensors views(a, b);
  STD_TORCH_CHECK(pushes.dim() == 3, "pushes must be [G, 2 count, padded d]");
  const int64_t count = pushes.size(1) / 2;
  views.check_own(first, count);
  pushes = input(pushes, a, {views.groups, 2 * count, padded_width(views.width)});
  pulls = input(pulls, a, {views.groups, views.pairs});
  const Tensor gradient = empty(a, {2, views.groups, count, views.width});
  with_element_type<Device<Queue>>(a, [&](auto element) {
    using T = decltype(element);
    input_gradient(views.as<T>(), {first, count, in(pushes), in(pulls), float(factor), out(gradient)}, queue.stream);
  });
  return gradient;
}

template <class Queue>
std::tuple<Tensor, Tensor> small_nt_xent_op(Tensor a, Tensor b, double temperature, bool with_gradient) {
  const Queue queue(a);
  const ViewTensors views(a, b);
  const int64_t groups = views.groups, rows = 2 * views.pairs;
  STD_TORCH_CHECK(rows <= kSmallRows && views.width <= INT32_MAX, "the batch is not a small one");
  const Tensor cosines = empty(a, {groups, rows, rows}), loss = empty(a, {});
  const Tensor facts = empty(a, {groups, rows, sizeof(RowFacts) / sizeof(float)});
  const Tensor gradient = with_gradient ? empty(a, {2, groups, views.pairs, views.width}) : empty(a, {0});
  with_element_type<Device<Queue>>(a, [&](auto element) {
    using T = decltype(element);
    small_nt_xent(SmallContrast<T>{views.as<T>(), float(1 / temperature), out(cosines), out<RowFacts>(facts), out(loss),
                                   with_gradient ? out(gradient) : nullptr},
                  queue.stream);
  });
  return {loss, gradient};
}

template <class Library>
void define_ops(Library& m) {
  m.def(kMixForwardSchema);
  m.def(kMixBackwardSchema);
  m.def(kRenderViewSchema);
  m.def("small_nt_xent(Tensor a, Tensor b, float temperature, bool with_gradient) -> (Tensor, Tensor)");
  m.def("normalise(Tensor a, Tensor b) -> Tensor");
  m.def("fold_tile(Tensor cosines, Tensor(a!) lse, int row, int column, bool mirrored, float scale) -> ()");
  m.def("row_terms(Tensor a, Tensor b, Tensor lse, float scale) -> (Tensor, Tensor, Tensor)");
  m.def("weigh_tile(Tensor cosines, Tensor totals, int row, int column, float scale, ScalarType dtype) -> Tensor");
  m.def("fused_lse(Tensor units, int first, int rows, float scale) -> Tensor");
  m.def("fused_pushes(Tensor units, Tensor totals, int first, int rows, float scale) -> Tensor");
  m.def("input_gradient(Tensor a, Tensor b, Tensor pushes, Tensor pulls, int first, float factor) -> Tensor");
}

template <class Queue, class Library>
void implement_ops(Library& m) {
  m.impl("mix_forward", TORCH_BOX(&mix_forward_op<Device<Queue>>));
  m.impl("mix_backward", TORCH_BOX(&mix_backward_op<Device<Queue>>));
  m.impl("render_view", TORCH_BOX(&render_view_op<Device<Queue>>));
  m.impl("small_nt_xent", TORCH_BOX(&small_nt_xent_op<Queue>));
  m.impl("normalise", TORCH_BOX(&normalise_op<Queue>));
  m.impl("fold_tile", TORCH_BOX(&fold_tile_op<Queue>));
  m.impl("row_terms", TORCH_BOX(&row_terms_op<Queue>));
  m.impl("weigh_tile", TORCH_BOX(&weigh_tile_op<Queue>));
  m.impl("fused_lse", TORCH_BOX(&fused_lse_op<Queue>));
  m.impl("fused_pushes", TORCH_BOX(&fused_pushes_op<Queue>));
  m.impl("input_gradient", TORCH_BOX(&input_gradient_op<Queue>));
}

}  // namespace ck::cuda
