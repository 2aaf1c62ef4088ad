// Views on the CPU: a thread draws one image at a time, a vector of pixels at once.
#pragma once

#include <type_traits>

#include "../view.h"
#include "scratch.h"
#include "threads.h"

namespace ck::cpu {

struct Lanes {
  using Value = Vec;

  static Vec load(const float* from) { return cpu::load(from); }
  static void store(float* to, Vec x) { cpu::store(to, x); }

  template <class Body>
  static void each(int rows, int columns, const Body& body) {
    for (int y = 0; y < rows; ++y) {
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC ivdep
#endif
      for (int x = 0; x < columns; ++x) body(y, x);
    }
  }

  template <class Body>
  static void each_value(int size, const Body& body) {
    for (int y = 0; y < size; ++y) {
      for (int x = 0; x < size; x += kLanes) body(y, x);
    }
  }

  template <class Body>
  static Rgb<float> sum(int size, const Body& body) {
    Vec places;
    for (int i = 0; i < kLanes; ++i) places[i] = float(i);
    Rgb<double> total = {};
    for (int y = 0; y < size; ++y) {
      Rgb<Vec> row = {};
      for (int x = 0; x < size; x += kLanes) {
        const Rgb<Vec> part = body(y, x);
        const auto inside = places < float(size - x);
        row = row + Rgb<Vec>{inside ? part.r : Vec{}, inside ? part.g : Vec{}, inside ? part.b : Vec{}};
      }
      total = total + Rgb<double>{cpu::sum(row.r), cpu::sum(row.g), cpu::sum(row.b)};
    }
    return {float(total.r), float(total.g), float(total.b)};
  }
};

// Flattened, so that the canvas's members stay in registers.
__attribute__((flatten)) inline void draw_image(const ViewBatch<float>& image, float* workspace) {
  Canvas<Lanes>(Lanes{}, image, workspace).draw(image.crops, *image.steps, image.pixels);
}

template <class T>
void render_views(const ViewBatch<T>& batch, const Team& team) {
  constexpr int64_t kValuesPerThread = 1 << 16;
  const int64_t values = batch.image_values();
  prefer_huge_pages(batch.pixels, batch.count * values * sizeof(T));
  team.at_most(batch.count * values / kValuesPerThread).for_each(batch.count, [&](int64_t index) {
    [[maybe_unused]] const FlushSubnormals flush;  // what overhangs a row is whatever the memory held
    const Scratch scratch(batch.workspace() + (std::is_same_v<T, float> ? 0 : values));
    ViewBatch<float> image{1, batch.size, batch.blur_radius, batch.crops + index * values, batch.steps + index,
                           scratch.data() + batch.workspace()};
    T* pixels = batch.pixels + index * values;
    if constexpr (std::is_same_v<T, float>) image.pixels = pixels;
    draw_image(image, scratch.data());
    if constexpr (!std::is_same_v<T, float>) {
      for_vectors(values, [&](int64_t at, auto lanes) { lanes.store(pixels + at, lanes.load(image.pixels + at)); });
    }
  });
}

}  // namespace ck::cpu
