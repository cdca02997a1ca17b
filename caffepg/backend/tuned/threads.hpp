// Shares a large pass among threads.
#pragma once

#include <algorithm>
#include <future>
#include <vector>

// The stock layers get their threads from the BLAS, so the tuned layers take as many.
extern "C" int openblas_get_num_threads() __attribute__((weak));

namespace threads {

constexpr double kWorthOne = 1 << 23;  // A thread pays for itself from so many multiplications.

// Calls work(first, end) for parts of `count` items, which take `multiplications` in all.
template <class Work>
void Share(long count, double multiplications, Work work) {
  const long useful = std::min<double>(multiplications / kWorthOne, count);
  if (useful < 2 || !openblas_get_num_threads) return work(0, count);
  const long runs = std::clamp<long>(openblas_get_num_threads(), 1, useful);
  std::vector<std::future<void>> others;  // They are deferred if the system has no thread.
  for (long run = 1; run < runs; ++run) {
    others.push_back(std::async(work, count * run / runs, count * (run + 1) / runs));
  }
  work(0, count / runs);
  for (auto& other : others) other.get();
}

}  // namespace threads
