// Between torch's tensors and the kernels' plain arguments, on the stable ABI.
//
// Python has already explained any mistake of the user's. The checks here keep a direct call of an op in bounds.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <tuple>

#include "formulas.h"
#include "view.h"

// Each build has a namespace of its own, so that several can be loaded at once.
#define CK_LIBRARY(name, m) STABLE_TORCH_LIBRARY(name, m)
#define CK_LIBRARY_IMPL(name, key, m) STABLE_TORCH_LIBRARY_IMPL(name, key, m)

namespace ck {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

inline Tensor empty(const Tensor& like, Shape shape, ScalarType dtype = ScalarType::Float) {
  return torch::stable::new_empty(like, shape, dtype);
}

inline void check(const Tensor& tensor, const Tensor& beside, Shape shape, ScalarType dtype) {
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end()), "an argument has a wrong shape");
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, "an argument has a wrong type");
  STD_TORCH_CHECK(tensor.device() == beside.device(), "the arguments are on different devices");
}

// The tensor, checked and contiguous.
inline Tensor input(const Tensor& tensor, const Tensor& beside, Shape shape, ScalarType dtype = ScalarType::Float) {
  check(tensor, beside, shape, dtype);
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

template <class T = float>
const T* in(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T = float>
T* out(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// Calls body(T{}) with the device's own type for the tensor's elements.
template <class Device, class Body>
void with_element_type(const Tensor& tensor, const Body& body) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return body(float{});
    case ScalarType::BFloat16:
      return body(typename Device::BFloat16{});
    case ScalarType::Half:
      return body(typename Device::Float16{});
    default:
      STD_TORCH_CHECK(false, "native kernels take float32, bfloat16 or float16");
  }
}

struct ViewTensors {
  ViewTensors(const Tensor& first, const Tensor& second) {
    STD_TORCH_CHECK(first.dim() == 3 && first.numel() > 0, "a must be [G, N, d] and not empty");
    groups = first.size(0), pairs = first.size(1), width = first.size(2);
    a = input(first, first, {groups, pairs, width}, first.scalar_type());
    b = input(second, first, {groups, pairs, width}, first.scalar_type());
  }

  void check_own(int64_t first, int64_t count) const {
    STD_TORCH_CHECK(first >= 0 && count >= 0 && count <= pairs - first, "the own pairs lie outside the batch");
  }

  template <class T>
  Views<T> as() const {
    return {groups, pairs, width, in<T>(a), in<T>(b)};
  }

  int64_t groups, pairs, width;
  Tensor a, b;
};

struct MixTensors {
  MixTensors(const Tensor& lead, const Tensor& scorers, const OptionalTensor& values, const OptionalTensor& where) {
    STD_TORCH_CHECK(lead.dim() == 3 && lead.numel() > 0, "embeddings must be [B, K, 2m] and not empty");
    STD_TORCH_CHECK(values.has_value() == where.has_value(), "override and mask go together");
    batch = lead.size(0), concepts = lead.size(1), half = lead.size(2) / 2;
    embeddings = input(lead, lead, {batch, concepts, 2 * half}, lead.scalar_type());
    weight = input(scorers, lead, {concepts, 2 * half});
    if (!where) return;
    override = input(*values, lead, {batch, concepts});
    mask = input(*where, lead, {batch, concepts}, ScalarType::Bool);
  }

  template <class T>
  MixInputs<T> as() const {
    return {batch, concepts, half, in<T>(embeddings), in(weight), mask ? in(*override) : nullptr,
            mask ? in<bool>(*mask) : nullptr};
  }

  int64_t batch, concepts, half;
  Tensor embeddings, weight;
  OptionalTensor override, mask;
};

constexpr const char* kMixForwardSchema =
    "mix_forward(Tensor embeddings, Tensor weight, Tensor bias, Tensor? override, Tensor? mask) -> (Tensor, Tensor)";

template <class Device>
std::tuple<Tensor, Tensor> mix_forward_op(Tensor embeddings, Tensor weight, Tensor bias, OptionalTensor override,
                                          OptionalTensor mask) {
  const Device device(embeddings);
  const MixTensors x(embeddings, weight, override, mask);
  bias = input(bias, embeddings, {x.concepts});
  const Tensor mixed = empty(embeddings, {x.batch, x.concepts, x.half}, embeddings.scalar_type());
  const Tensor logits = empty(embeddings, {x.batch, x.concepts});
  with_element_type<Device>(embeddings, [&](auto element) {
    using T = decltype(element);
    device.run(MixForward<T>{x.as<T>(), in(bias), out<T>(mixed), out(logits)});
  });
  return {mixed, logits};
}

constexpr const char* kMixBackwardSchema =
    "mix_backward(Tensor grad_mixed, Tensor grad_logits, Tensor embeddings, Tensor weight, Tensor logits,"
    " Tensor? override, Tensor? mask) -> (Tensor, Tensor, Tensor, Tensor)";

template <class Device>
std::tuple<Tensor, Tensor, Tensor, Tensor> mix_backward_op(Tensor grad_mixed, Tensor grad_logits, Tensor embeddings,
                                                           Tensor weight, Tensor logits, OptionalTensor override,
                                                           OptionalTensor mask) {
  const Device device(embeddings);
  const MixTensors x(embeddings, weight, override, mask);
  grad_mixed = input(grad_mixed, embeddings, {x.batch, x.concepts, x.half}, embeddings.scalar_type());
  grad_logits = input(grad_logits, embeddings, {x.batch, x.concepts});
  logits = input(logits, embeddings, {x.batch, x.concepts});
  const Tensor grad_embeddings = empty(embeddings, {x.batch, x.concepts, 2 * x.half}, embeddings.scalar_type());
  const Tensor grad_weight = empty(embeddings, {x.concepts, 2 * x.half}), grad_bias = empty(embeddings, {x.concepts});
  const Tensor grad_override = mask ? empty(embeddings, {x.batch, x.concepts}) : empty(embeddings, {0});
  with_element_type<Device>(embeddings, [&](auto element) {
    using T = decltype(element);
    device.run(MixBackward<T>{x.as<T>(), in(logits), in<T>(grad_mixed), in(grad_logits), out<T>(grad_embeddings),
                              out(grad_weight), out(grad_bias), mask ? out(grad_override) : nullptr});
  });
  return {grad_embeddings, grad_weight, grad_bias, grad_override};
}

constexpr const char* kRenderViewSchema =
    "render_view(Tensor crops, Tensor table, int blur_radius, ScalarType dtype) -> Tensor";

template <class Device>
Tensor render_view_op(Tensor crops, Tensor table, int64_t blur_radius, ScalarType dtype) {
  constexpr int64_t kLargestSide = 8192;  // keeps an image's offsets within an int
  const Device device(crops);
  STD_TORCH_CHECK(crops.dim() == 4 && crops.numel() > 0, "crops must be [B, S, S, 3] and not empty");
  const int64_t count = crops.size(0), size = crops.size(1);
  STD_TORCH_CHECK(size <= kLargestSide, "the crops are too large");
  STD_TORCH_CHECK(blur_radius >= 1 && blur_radius <= kLargestBlurRadius, "the blur's radius is out of range");
  crops = input(crops, crops, {count, size, size, 3}, ScalarType::Byte);
  table = input(table, crops, {count, sizeof(ViewSteps) / sizeof(float)});
  const Tensor pixels = empty(crops, {count, size, size, 3}, dtype);
  with_element_type<Device>(pixels, [&](auto element) {
    using T = decltype(element);
    device.run(
        ViewBatch<T>{count, int(size), int(blur_radius), in<uint8_t>(crops), in<ViewSteps>(table), out<T>(pixels)});
  });
  return pixels;
}

}  // namespace ck
