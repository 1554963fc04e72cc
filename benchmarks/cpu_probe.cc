// Prints the best bytes read a second, and the best float operations a second, of a few loops.
// Usage: cpu_probe THREADS BYTES. cpu.py compiles it for the machine.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif
constexpr int kLineBytes = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

volatile float zero = 0;  // The compiler cannot know it.
thread_local volatile float sink;

template <class Work>
double LeastSeconds(int threads, int repeats, Work work) {
  double least = 1e9;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> others;
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
    work(0);
    for (std::thread& other : others) other.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    least = std::min(least, seconds.count());
  }
  return least;
}

// Each thread reads several streams side by side, with and without prefetching.
template <int kStreams>
double Bandwidth(int threads, const char* memory, int64_t bytes) {
  const int64_t part = bytes / threads / kStreams / kLineBytes * kLineBytes;
  double best = 0;
  for (int ahead : {0, 512, 2048}) {
    const double seconds = LeastSeconds(threads, 4, [&](int thread) {
      Words mixed = {};
      for (int64_t offset = 0; offset < part; offset += kLineBytes) {
        for (int stream = 0; stream < kStreams; ++stream) {
          const char* line = memory + (thread * kStreams + stream) * part + offset;
          if (ahead) __builtin_prefetch(line + ahead);
          mixed ^= *reinterpret_cast<const Words*>(line);
        }
      }
      for (int lane = 0; lane < kLanes; ++lane) sink = mixed[lane];
    });
    best = std::max(best, threads * kStreams * part / seconds);
  }
  return best;
}

template <class Step>
double Peak(int threads, int operations_a_lane, Step step) {
  constexpr int kRounds = 1 << 20;
  const double seconds = LeastSeconds(threads, 30, [&](int) {
    Floats sums[kSums];
    for (Floats& sum : sums) sum = Floats{} + zero;
    const Floats factor = Floats{} + zero;
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 32
      for (Floats& sum : sums) sum = step(sum, factor);
    }
    Floats total = {};
    for (const Floats& sum : sums) total += sum;
    for (int lane = 0; lane < kLanes; ++lane) sink = total[lane];
  });
  return 1.0 * threads * kRounds * kSums * kLanes * operations_a_lane / seconds;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return std::fputs("Usage: cpu_probe THREADS BYTES\n", stderr), 2;
  const int threads = std::atoi(arguments[1]);
  const int64_t bytes = std::atoll(arguments[2]), huge_page = 2 << 20;
  const int64_t size = (bytes / huge_page + 2) * huge_page;
  char* const memory = static_cast<char*>(std::aligned_alloc(huge_page, size));
#ifdef MADV_HUGEPAGE
  madvise(memory, size, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, size);

  const double bandwidth =
      std::max({Bandwidth<1>(threads, memory, bytes), Bandwidth<4>(threads, memory, bytes),
                Bandwidth<8>(threads, memory, bytes), Bandwidth<12>(threads, memory, bytes)});
  double peak = Peak(threads, 2, [](Floats sum, Floats factor) { return sum * factor + factor; });
#ifdef __AVX512BF16__
  peak = std::max(peak, Peak(threads, 4, [](Floats sum, Floats factor) -> Floats {
                    return _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)factor);
                  }));
#endif
  std::printf("%.0f %.0f\n", bandwidth, peak);
}
