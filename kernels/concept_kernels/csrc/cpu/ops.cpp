// Registers the CPU kernels, and lends them torch's threads and matrix product.
#include "../binding.h"
#include "concept_mix.h"
#include "nt_xent.h"
#include "view.h"

namespace ck::cpu {
namespace {

void run_on_torch_threads(int64_t threads, const std::function<void()>& worker) {
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) { worker(); });
}

Team torch_team() { return {run_on_torch_threads, torch::stable::get_num_threads()}; }

Tensor matrix_at(const float* data, Shape shape, Shape strides) {
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(const_cast<float*>(data), shape, strides, cpu, ScalarType::Float);
}

// Called from within torch's threads, where the BLAS library keeps to the calling thread.
void multiply_by_vendor(const Product& p) {
  const Tensor left = matrix_at(p.left, {p.rows, p.depth}, {p.left_row_stride, p.left_depth_stride});
  const Tensor right = matrix_at(p.right, {p.depth, p.columns}, {p.right_stride, 1});
  const Tensor out = matrix_at(p.out, {p.rows, p.columns}, {p.out_stride, 1});
  TORCH_ERROR_CODE_CHECK(aoti_torch_addmm_out(out.get(), out.get(), left.get(), right.get(), p.accumulate ? 1 : 0, 1));
}

struct Device {
  using BFloat16 = cpu::BFloat16;
  using Float16 = cpu::Float16;

  explicit Device(const Tensor&) {}

  template <class T>
  void run(const MixForward<T>& problem) const {
    mix_forward(problem, torch_team());
  }
  template <class T>
  void run(const MixBackward<T>& problem) const {
    mix_backward(problem, torch_team());
  }
  template <class T>
  void run(const ViewBatch<T>& batch) const {
    render_views(batch, torch_team());
  }
};

template <class Body>
void with_contrast(const ViewTensors& views, double temperature, int64_t first, int64_t count, const Body& body) {
  views.check_own(first, count);
  with_element_type<Device>(views.a, [&](auto element) {
    using T = decltype(element);
    body(Contrast<T>{views.as<T>(), float(1 / temperature), first, count, torch_team(), multiply_by_vendor});
  });
}

Tensor negative_lse_op(Tensor a, Tensor b, double temperature, int64_t first, int64_t count) {
  const ViewTensors views(a, b);
  const Tensor lse = empty(a, {views.groups, 2 * count});
  with_contrast(views, temperature, first, count, [&](const auto& problem) { negative_lse(problem, out(lse)); });
  return lse;
}

std::tuple<Tensor, Tensor> nt_xent_op(Tensor a, Tensor b, double temperature, int64_t first, int64_t count,
                                      OptionalTensor lse, bool with_gradient) {
  const ViewTensors views(a, b);
  STD_TORCH_CHECK(lse || count == views.pairs, "a part of the batch needs the log-sum-exp of all rows");
  if (lse) lse = input(*lse, a, {views.groups, 2 * views.pairs});
  const Tensor loss = empty(a, {});
  const Tensor gradient = with_gradient ? empty(a, {2, views.groups, count, views.width}) : empty(a, {0});
  with_contrast(views, temperature, first, count, [&](const auto& problem) {
    *out(loss) = nt_xent(problem, lse ? in(*lse) : nullptr, gradient.numel() > 0 ? out(gradient) : nullptr);
  });
  return {loss, gradient};
}

}  // namespace

CK_LIBRARY(CK_NAMESPACE, m) {
  m.def(kMixForwardSchema);
  m.def(kMixBackwardSchema);
  m.def(kRenderViewSchema);
  m.def("negative_lse(Tensor a, Tensor b, float temperature, int first, int count) -> Tensor");
  m.def(
      "nt_xent(Tensor a, Tensor b, float temperature, int first, int count, Tensor? lse, bool with_gradient)"
      " -> (Tensor, Tensor)");
}

CK_LIBRARY_IMPL(CK_NAMESPACE, CPU, m) {
  m.impl("mix_forward", TORCH_BOX(&mix_forward_op<Device>));
  m.impl("mix_backward", TORCH_BOX(&mix_backward_op<Device>));
  m.impl("render_view", TORCH_BOX(&render_view_op<Device>));
  m.impl("negative_lse", TORCH_BOX(&negative_lse_op));
  m.impl("nt_xent", TORCH_BOX(&nt_xent_op));
}

}  // namespace ck::cpu
