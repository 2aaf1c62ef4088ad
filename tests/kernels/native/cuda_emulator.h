// Just enough of CUDA to run kernel sources on the CPU: a thread for each CUDA thread, and blocks in turn.
//
// Threads synchronise only where CUDA's do, so ThreadSanitizer sees a missing barrier. Races between blocks, which
// share their threads here, and anything about speed are beyond it.
#pragma once

#include <algorithm>
#include <array>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

using cudaStream_t = void*;
using __half = _Float16;

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) {
    const auto wide = std::bit_cast<uint32_t>(x);
    bits = std::isnan(x) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

inline thread_local struct {
  unsigned x;
} threadIdx, blockIdx, blockDim;

namespace emulator {

struct Warp {
  std::barrier<> barrier{32};
  // These are used in turn, so that one barrier an exchange is enough.
  float lanes[2][32];
  uint32_t factors[2][32][6];
  const __half* rows[2][32];
};

inline thread_local Warp* warp;
inline thread_local unsigned shuffles;
inline thread_local std::barrier<>* block_barrier;

}  // namespace emulator

inline void __syncthreads() { emulator::block_barrier->arrive_and_wait(); }

inline float __shfl_xor_sync(unsigned, float x, int distance) {
  float* lanes = emulator::warp->lanes[emulator::shuffles++ % 2];
  lanes[threadIdx.x % 32] = x;
  emulator::warp->barrier.arrive_and_wait();
  return lanes[(threadIdx.x % 32) ^ distance];
}

// The instructions of tensor_cores.cuh, with the layouts that the PTX manual gives them.
inline uint32_t pack_halves(float first, float second) {
  return std::bit_cast<uint32_t>(std::array{__half(first), __half(second)});
}

inline float quick_exp2(float x) { return std::exp2(x); }

inline void multiply_add(float (&sum)[4], const uint32_t (&left)[4], uint32_t upper, uint32_t lower) {
  auto& factors = emulator::warp->factors[emulator::shuffles++ % 2];
  const int lane = threadIdx.x % 32;
  std::copy_n(left, 4, factors[lane]);
  factors[lane][4] = upper, factors[lane][5] = lower;
  emulator::warp->barrier.arrive_and_wait();
  const auto entry = [&](int part, int row, int k) {
    return float(reinterpret_cast<const __half*>(&factors[4 * row + k % 8 / 2][part])[k % 2]);
  };
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      sum[i] += entry(i / 2 + k / 8 * 2, lane / 4, k) * entry(4 + k / 8, lane % 4 * 2 + i % 2, k);
    }
  }
}

template <bool kTransposed>
void load_parts(uint32_t (&parts)[4], const __half* row) {
  auto& rows = emulator::warp->rows[emulator::shuffles++ % 2];
  const int lane = threadIdx.x % 32, down = lane / 4, across = lane % 4 * 2;
  rows[lane] = row;
  emulator::warp->barrier.arrive_and_wait();
  for (int part = 0; part < 4; ++part) {
    const auto at = [&](int i) { return kTransposed ? rows[8 * part + i][down] : rows[8 * part + down][i]; };
    parts[part] = pack_halves(at(across), at(across + 1));
  }
}

inline void start_copy(__half* to, const __half* from, bool zeros) {
  zeros ? std::memset(to, 0, 16) : std::memcpy(to, from, 16);
}

inline void finish_copies() {}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, cudaStream_t, Arguments... arguments) {
  std::barrier<> within_block(threads), between_blocks(threads);
  std::deque<emulator::Warp> warps(threads / 32);
  std::vector<std::jthread> running;
  for (int thread = 0; thread < threads; ++thread) {
    running.emplace_back([&, thread] {
      threadIdx.x = thread, blockDim.x = threads;
      emulator::warp = &warps[thread / 32];
      emulator::block_barrier = &within_block;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        if (blockIdx.x > 0) between_blocks.arrive_and_wait();
        kernel(arguments...);
      }
    });
  }
}

// A cluster is one large block here. The ops go without, since its threads take long to start.
constexpr bool kHasClusters = false;

inline void sync_cluster() { __syncthreads(); }

template <class Kernel, class... Arguments>
void launch_clusters(Kernel kernel, int64_t clusters, int blocks, int threads, cudaStream_t, Arguments... arguments) {
  launch(kernel, clusters, blocks * threads, nullptr, arguments...);
}
