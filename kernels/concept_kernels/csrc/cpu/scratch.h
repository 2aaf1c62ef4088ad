// Working memory for the CPU kernels.
#pragma once

#include <memory>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "../formulas.h"

namespace ck::cpu {

// Faulting in fresh memory 4 KiB at a time costs several times what a kernel takes to fill it.
inline void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t address = reinterpret_cast<intptr_t>(start);
  const int64_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised floats that start on a cache line.
class Floats {
 public:
  Floats() = default;
  explicit Floats(int64_t count) : memory_(new float[count + kLine / sizeof(float)]), size_(count) {
    prefer_huge_pages(data(), count * sizeof(float));
  }

  float* data() const { return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), kLine)); }
  int64_t size() const { return memory_ ? size_ : 0; }

 private:
  static constexpr int kLine = 64;
  std::unique_ptr<float[]> memory_;
  int64_t size_ = 0;
};

// Floats that, if few, the thread keeps for its next call: malloc may hand them back to the system in between.
class Scratch {
 public:
  explicit Scratch(int64_t count) : floats_(count <= spare().size() ? std::move(spare()) : Floats(count)) {}
  ~Scratch() {
    if (floats_.size() <= kLargestKept && floats_.size() > spare().size()) spare() = std::move(floats_);
  }

  float* data() const { return floats_.data(); }

 private:
  static constexpr int64_t kLargestKept = 2 << 20;

  static Floats& spare() {
    static thread_local Floats floats;
    return floats;
  }

  Floats floats_;
};

}  // namespace ck::cpu
