// Ways to share work among threads whose results do not depend on the threads' number or timing.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "simd.h"

namespace ck::cpu {

// The host's thread pool: calls `worker` up to `threads` times, at once if it can, and waits.
using Pool = void (*)(int64_t threads, const std::function<void()>& worker);

struct Team {
  Pool pool;
  int64_t threads;

  Team at_most(int64_t limit) const { return {pool, std::clamp<int64_t>(limit, 1, threads)}; }

  // Threads take the next task as they come free, so a slow core holds nobody up. Tasks start in order.
  template <class Task>
  void for_each(int64_t count, const Task& task) const {
    std::atomic<int64_t> next{0};
    const auto worker = [&] {
      for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(index);
    };
    if (threads > 1 && count > 1) {
      pool(std::min(threads, count), std::cref(worker));
    } else {
      worker();
    }
  }

  // Calls visit(i, j) for all i <= j < own and all i < own <= j < total. A visit may write to own blocks i and j.
  //
  // It is a round-robin tournament: in round r, block i meets block (r - i) mod own, and later rounds bring the
  // other blocks one by one. A visit waits only for its two blocks to finish the round before. So each block sums
  // its terms in a fixed order, with no barrier and no copy of the sums for each thread.
  template <class Visit>
  void for_block_pairs(int64_t own, int64_t total, const Visit& visit) const {
    std::vector<std::atomic<int64_t>> rounds_done(own);
    at_most(own).for_each(total * own, [&](int64_t index) {
      const int64_t round = index / own, i = index % own, j = round < own ? (round - i + own) % own : round;
      if (j < i) return;
      std::atomic<int64_t>&first = rounds_done[i], &second = rounds_done[j < own ? j : i];
      while (first.load(std::memory_order_acquire) < round || second.load(std::memory_order_acquire) < round) {
        std::this_thread::yield();
      }
      const EndOfVisit end{first, second, round + 1};
      visit(i, j);
    });
  }

 private:
  // A destructor, so that an exception leaves no thread waiting.
  struct EndOfVisit {
    std::atomic<int64_t>&first, &second;
    int64_t rounds;

    ~EndOfVisit() {
      first.store(rounds, std::memory_order_release);
      if (&second != &first) second.store(rounds, std::memory_order_release);
    }
  };
};

// Low temperatures give many subnormal products, on which some x86 cores are a hundred times slower.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(before_ | kFlushResults | kFlushOperands); }
  ~FlushSubnormals() { _mm_setcsr(before_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned before_ = _mm_getcsr();
#endif
};

}  // namespace ck::cpu
