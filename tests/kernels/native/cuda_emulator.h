// Just enough of CUDA to run kernel sources on the CPU: a thread for each CUDA thread, and blocks in turn.
//
// Threads synchronise only where CUDA's do, so ThreadSanitizer sees a missing barrier. Races between blocks, which
// share their threads here, and anything about speed are beyond it.
#pragma once

#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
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
} threadIdx, blockIdx;

namespace emulator {

struct Warp {
  std::barrier<> barrier{32};
  float lanes[2][32];  // used in turn, so that one barrier a shuffle is enough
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

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, cudaStream_t, Arguments... arguments) {
  std::barrier<> within_block(threads), between_blocks(threads);
  std::deque<emulator::Warp> warps(threads / 32);
  std::vector<std::jthread> running;
  for (int thread = 0; thread < threads; ++thread) {
    running.emplace_back([&, thread] {
      threadIdx.x = thread;
      emulator::warp = &warps[thread / 32];
      emulator::block_barrier = &within_block;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        if (blockIdx.x > 0) between_blocks.arrive_and_wait();
        kernel(arguments...);
      }
    });
  }
}
