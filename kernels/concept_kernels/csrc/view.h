// The steps of a view, written once for both devices. plain_views.py defines each step. Free of torch.
//
// One crew draws one image, as three planes of floats. A crew is a CPU thread with its vector lanes, or a CUDA block:
//   Value                          a vector of floats, or one float
//   load(from), store(to, value)
//   each(rows, columns, body)      calls body(y, x) for every pixel
//   each_value(size, body)         calls body(y, x) for every Value of a square; the last may overhang its row
//   sum(size, body)                the same, and adds up the Rgb<Value> that body returns, without the overhang
// Each of the last three ends when the whole crew is done.
#pragma once

#include "formulas.h"

#ifdef __CUDACC__
#define CK_CREW __device__ __forceinline__
#else
#define CK_CREW inline
#endif

namespace ck {

// One image's parameters: VIEW_STEPS in view_steps.py. A switch is 0 or 1.
struct ViewSteps {
  float flips;
  float warps, warp[2][3];
  float recolours, gain, matrix[3][3], lift;
  float sigma;
  float restyles, palette[4][3];
  float convolves, kernels[3][3][3][3];
  float erased[2][2];
  float noisy, noise[3 * (4 * 4 + 8 * 8 + 16 * 16)];

  // Whether it takes a step beyond the flip.
  CK_INLINE bool redraws() const {
    return warps != 0.f || recolours != 0.f || sigma > 0.f || restyles != 0.f || convolves != 0.f || noisy != 0.f ||
           erased[0][0] < erased[0][1];
  }
};

constexpr int kNoiseGrids = 3, kCoarsestNoise = 4, kNoiseRows = 4 + 8 + 16;
constexpr int kLargestBlurRadius = 96;
constexpr int kWidestValue = 16;

// A batch of square images, each [size, size, 3].
template <class T>
struct ViewBatch {
  int64_t count;
  int size, blur_radius;  // the radius is at least 1, and no image's blur reaches further
  const uint8_t* crops;
  const ViewSteps* steps;
  T* pixels;

  CK_INLINE int64_t image_values() const { return int64_t(size) * size * 3; }
  // A row has a margin on each side, for the steps that read neighbours.
  CK_INLINE int margin() const { return int(round_up(blur_radius, kWidestValue)); }
  CK_INLINE int stride() const { return int(round_up(size, kWidestValue)) + 2 * margin(); }
  // Floats of working memory for one crew: two images, the stretched noise grids, and the blur's taps.
  CK_INLINE int64_t workspace() const {
    return int64_t(3) * (2 * size + kNoiseRows) * stride() + round_up(kLargestBlurRadius + 1, kWidestValue);
  }
};

template <class V>
struct Rgb {
  V r, g, b;
};

template <class V>
CK_INLINE Rgb<V> operator+(Rgb<V> x, Rgb<V> y) {
  return {x.r + y.r, x.g + y.g, x.b + y.b};
}

template <class V>
CK_INLINE Rgb<V> operator-(Rgb<V> x, Rgb<float> y) {
  return {x.r - y.r, x.g - y.g, x.b - y.b};
}

template <class V>
CK_INLINE Rgb<V> operator*(Rgb<V> x, float y) {
  return {x.r * y, x.g * y, x.b * y};
}

template <class V, class W>
CK_INLINE Rgb<V> operator*(Rgb<V> x, Rgb<W> y) {
  return {x.r * y.r, x.g * y.g, x.b * y.b};
}

// NaN becomes 0, so that no parameter can lead outside an image.
template <class V>
CK_INLINE V within(V x, float highest) {
  const V low = {}, high = low + highest;
  x = x > low ? x : low;
  return x < high ? x : high;
}

template <class V>
CK_INLINE Rgb<V> clip(Rgb<V> x, float lift = 0.f) {
  return {within(x.r + lift, 1.f), within(x.g + lift, 1.f), within(x.b + lift, 1.f)};
}

CK_INLINE int nearest_inside(int at, int size) { return at < 0 ? 0 : at < size ? at : size - 1; }

// Reflects at the first and last pixel, as often as it takes.
CK_INLINE int mirrored(int at, int size) {
  if (size == 1) return 0;
  while (at < 0 || at >= size) at = at < 0 ? -at : 2 * (size - 1) - at;
  return at;
}

// The two neighbours of a place between pixels, and the second one's share.
struct Between {
  int first, second;
  float share;

  CK_INLINE Between(float place, int size) {
    place = within(place, float(size - 1));
    first = int(place), second = nearest_inside(first + 1, size), share = place - float(first);
  }
};

template <class Crew>
class Canvas {
  using V = typename Crew::Value;

 public:
  template <class T>
  CK_CREW Canvas(const Crew& crew, const ViewBatch<T>& batch, float* workspace)
      : crew_(crew), size_(batch.size), stride_(batch.stride()), plane_(size_ * stride_), reach_(batch.blur_radius) {
    image_ = workspace + batch.margin();
    spare_ = image_ + 3 * plane_;
    stretched_ = workspace + 6 * plane_;
    taps_ = stretched_ + 3 * kNoiseRows * stride_;
  }

  template <class T>
  CK_CREW void draw(const uint8_t* crop, const ViewSteps& steps, T* pixels) {
    const auto original = [&, flips = steps.flips != 0.f](int y, int x) {
      const uint8_t* at = crop + (int64_t(y) * size_ + (flips ? size_ - 1 - x : x)) * 3;
      return Rgb<float>{at[0] / 255.f, at[1] / 255.f, at[2] / 255.f};
    };
    if (!steps.redraws()) return write_pixels(pixels, original);
    redraw_pixels(original);
    if (steps.warps != 0.f) warp(steps.warp);
    if (steps.recolours != 0.f) recolour(steps);
    if (steps.sigma > 0.f) blur(steps.sigma);
    if (steps.restyles != 0.f) restyle(steps.palette);
    if (steps.convolves != 0.f) convolve(steps.kernels);
    if (steps.noisy != 0.f) add_noise(steps.noise);
    if (steps.erased[0][0] < steps.erased[0][1]) erase(steps.erased);
    write_pixels(pixels, [&](int y, int x) { return pixel(y, x); });
  }

 private:
  CK_CREW Rgb<float> pixel(int y, int x) const {
    const float* at = image_ + y * stride_ + x;
    return {at[0], at[plane_], at[2 * plane_]};
  }

  CK_CREW void set_pixel(float* planes, int y, int x, Rgb<float> colour) const {
    float* at = planes + y * stride_ + x;
    at[0] = colour.r, at[plane_] = colour.g, at[2 * plane_] = colour.b;
  }

  CK_CREW Rgb<V> load(const float* at, int plane) const {
    return {crew_.load(at), crew_.load(at + plane), crew_.load(at + 2 * plane)};
  }

  CK_CREW Rgb<V> value(int y, int x) const { return load(image_ + y * stride_ + x, plane_); }

  // Replaces the image by body(y, x), which may read any of its pixels.
  template <class Body>
  CK_CREW void redraw(const Body& body) {
    crew_.each_value(size_, [&](int y, int x) {
      const Rgb<V> colour = body(y, x);
      float* at = spare_ + y * stride_ + x;
      crew_.store(at, colour.r), crew_.store(at + plane_, colour.g), crew_.store(at + 2 * plane_, colour.b);
    });
    swap();
  }

  template <class Body>
  CK_CREW void redraw_pixels(const Body& body) {
    crew_.each(size_, size_, [&](int y, int x) { set_pixel(spare_, y, x, body(y, x)); });
    swap();
  }

  CK_CREW void swap() {
    float* drawn = spare_;
    spare_ = image_, image_ = drawn;
  }

  // Continues each row `reach` pixels to both sides, from the pixels that `inside` names.
  template <class Inside>
  CK_CREW void fill_margins(int reach, const Inside& inside) {
    crew_.each(size_, 2 * reach, [&](int y, int place) {
      const int x = place < reach ? -1 - place : size_ + place - reach;
      set_pixel(image_, y, x, pixel(y, inside(x)));
    });
  }

  template <class Body>
  CK_CREW Rgb<float> mean_of(const Body& body) const {
    return crew_.sum(size_, body) * (1.f / float(size_ * size_));
  }

  CK_CREW Rgb<float> mean() const {
    return mean_of([&](int y, int x) { return value(y, x); });
  }

  CK_CREW Rgb<float> variance(Rgb<float> centre) const {
    return mean_of([&](int y, int x) {
      const Rgb<V> away = value(y, x) - centre;
      return away * away;
    });
  }

  template <class T, class Body>
  CK_CREW void write_pixels(T* pixels, const Body& body) const {
    crew_.each(size_, size_, [&](int y, int x) {
      const Rgb<float> colour = body(y, x);
      T* at = pixels + (int64_t(y) * size_ + x) * 3;
      at[0] = T(colour.r), at[1] = T(colour.g), at[2] = T(colour.b);
    });
  }

  CK_CREW void warp(const float (&m)[2][3]) {
    const float middle = 0.5f * float(size_ - 1), half = 0.5f * float(size_);
    const float xx = m[0][0], xy = m[0][1], x0 = m[0][2] * half + middle;
    const float yx = m[1][0], yy = m[1][1], y0 = m[1][2] * half + middle;
    redraw_pixels([&](int y, int x) {
      const float right = float(x) - middle, below = float(y) - middle;
      const Between across(xx * right + xy * below + x0, size_), down(yx * right + yy * below + y0, size_);
      const auto along = [&](int row) {
        return pixel(row, across.first) * (1.f - across.share) + pixel(row, across.second) * across.share;
      };
      return clip(along(down.first) * (1.f - down.share) + along(down.second) * down.share);
    });
  }

  CK_CREW void recolour(const ViewSteps& steps) {
    const float gain = steps.gain;
    const auto bright = [&](int y, int x) { return clip(value(y, x) * gain); };
    const Rgb<float> centre = mean_of(bright);
    const float lift = steps.lift * (0.299f * centre.r + 0.587f * centre.g + 0.114f * centre.b);
    const auto column = [&](int c) { return Rgb<float>{steps.matrix[0][c], steps.matrix[1][c], steps.matrix[2][c]}; };
    const Rgb<float> red = column(0), green = column(1), blue = column(2);
    redraw([&](int y, int x) {
      const Rgb<V> colour = bright(y, x);
      const auto mixed = [&](Rgb<float> of) { return colour.r * of.r + colour.g * of.g + colour.b * of.b; };
      return clip(Rgb<V>{mixed(red), mixed(green), mixed(blue)}, lift);
    });
  }

  CK_CREW void blur(float sigma) {
    const int radius = int(fmin(ceil(3.0 * sigma), double(reach_)));
    crew_.each(1, radius + 1, [&](int, int k) { taps_[k] = expf(-0.5f * (k / sigma) * (k / sigma)); });
    float total = 1.f;
    for (int k = 1; k <= radius; ++k) total += 2.f * taps_[k];
    const auto smoothed = [&](const auto& neighbour) {
      Rgb<V> sum = neighbour(0);
      for (int k = 1; k <= radius; ++k) sum = sum + (neighbour(-k) + neighbour(k)) * taps_[k];
      return clip(sum * (1.f / total));
    };
    redraw([&](int y, int x) { return smoothed([&](int k) { return value(mirrored(y + k, size_), x); }); });
    fill_margins(radius, [&](int x) { return mirrored(x, size_); });
    redraw([&](int y, int x) { return smoothed([&](int k) { return value(y, x + k); }); });
  }

  CK_CREW void restyle(const float (&palette)[4][3]) {
    redraw([&](int y, int x) {
      const Rgb<V> colour = value(y, x);
      const auto mixed = [&](int c) {
        return colour.r * palette[0][c] + colour.g * palette[1][c] + colour.b * palette[2][c] + palette[3][c];
      };
      return clip(Rgb<V>{mixed(0), mixed(1), mixed(2)});
    });
  }

  CK_CREW void convolve(const float (&kernels)[3][3][3][3]) {
    fill_margins(1, [&](int x) { return nearest_inside(x, size_); });
    redraw([&](int y, int x) {
      Rgb<V> sum = {};
#ifdef __CUDACC__
#pragma unroll 1  // or the 81 weights are kept in registers, which a full block lacks
#endif
      for (int down = 0; down < 3; ++down) {
        for (int across = 0; across < 3; ++across) {
          const Rgb<V> colour = value(nearest_inside(y + down - 1, size_), x + across - 1);
          const auto mixed = [&](const float (&of)[3][3][3]) {
            return colour.r * of[0][down][across] + colour.g * of[1][down][across] + colour.b * of[2][down][across];
          };
          sum = sum + Rgb<V>{mixed(kernels[0]), mixed(kernels[1]), mixed(kernels[2])};
        }
      }
      return sum;
    });
    const Rgb<float> centre = mean(), squares = variance(centre);
    const auto scale = [](float square) { return 0.25f / sqrtf(square + 1e-4f); };
    const Rgb<float> scales{scale(squares.r), scale(squares.g), scale(squares.b)};
    redraw([&](int y, int x) { return clip((value(y, x) - centre) * scales, 0.5f); });
  }

  CK_CREW Between in_grid(int at, int cells) const {
    return Between((float(at) + 0.5f) * (float(cells) / float(size_)) - 0.5f, cells);
  }

  // The grids' rows are first stretched to the image's width. The grid of n cells has the rows from n - 4 on.
  CK_CREW void add_noise(const float* grids) {
    const Rgb<float> squares = variance(mean()), spread{sqrtf(squares.r), sqrtf(squares.g), sqrtf(squares.b)};
    const int plane = kNoiseRows * stride_;
    for (int grid = 0, cells = kCoarsestNoise; grid < kNoiseGrids; ++grid, grids += 3 * cells * cells, cells *= 2) {
      crew_.each(cells, size_, [&](int row, int x) {
        const Between across = in_grid(x, cells);
        for (int channel = 0; channel < 3; ++channel) {
          const float* from = grids + (channel * cells + row) * cells;
          stretched_[channel * plane + (cells - kCoarsestNoise + row) * stride_ + x] =
              from[across.first] * (1.f - across.share) + from[across.second] * across.share;
        }
      });
    }
    redraw([&](int y, int x) {
      Rgb<V> field = {};
      for (int grid = 0, cells = kCoarsestNoise; grid < kNoiseGrids; ++grid, cells *= 2) {
        const Between down = in_grid(y, cells);
        const auto row = [&](int at) { return load(stretched_ + (cells - kCoarsestNoise + at) * stride_ + x, plane); };
        field = field + row(down.first) * (1.f - down.share) + row(down.second) * down.share;
      }
      return clip(value(y, x) + field * spread);
    });
  }

  CK_CREW void erase(const float (&edges)[2][2]) {
    const auto edge = [&](int axis, int end) { return int(within(edges[axis][end], float(size_))); };
    const int left = edge(0, 0), top = edge(1, 0), width = edge(0, 1) - left, height = edge(1, 1) - top;
    if (width <= 0 || height <= 0) return;
    const Rgb<float> colour = mean();
    crew_.each(height, width, [&](int y, int x) { set_pixel(image_, top + y, left + x, colour); });
  }

  const Crew crew_;
  const int size_, stride_, plane_, reach_;
  float *image_, *spare_, *stretched_, *taps_;
};

}  // namespace ck
