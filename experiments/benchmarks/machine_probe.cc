// Measures what this processor can do on all its cores: `machine_probe THREADS BYTES`.
// Prints the bytes read, the float32 operations and the int8 operations in a second. A multiply-add counts as two.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#include <immintrin.h>
constexpr int kBytes = 64;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int kBytes = 32;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int kBytes = 16;
#else
#error "the processor has neither AVX2 nor NEON"
#endif

typedef float Floats __attribute__((vector_size(kBytes)));
typedef int32_t Ints __attribute__((vector_size(kBytes)));

// The compiler must assume that this changes the value, so it can neither merge sums nor lift work out of a loop.
#ifdef __aarch64__
#define OPAQUE(value) asm volatile("" : "+w"(value))
#else
#define OPAQUE(value) asm volatile("" : "+v"(value))
#endif
#define UNROLLED _Pragma("GCC unroll 32")

// Enough independent sums to hide the latency of each, and few enough to stay in registers.
constexpr int kSums = kBytes == 32 ? 12 : 20;
constexpr int64_t kTrips = 2'000'000;
constexpr int kLine = 64;

// Adds the products of four neighbouring bytes to each lane, by the processor's fastest exact way. AMX is not used.
inline Ints dot(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
  return sum + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), _mm512_set1_epi16(1));
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(__AVX2__)
  return sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
  return (Ints)vpadalq_s16((int32x4_t)sum, vmlal_high_s8(low, (int8x16_t)a, (int8x16_t)b));
#endif
}

inline Floats dot(Floats sum, Floats a, Floats b) { return sum + a * b; }

template <class Vector>
void multiply() {
  Vector sums[kSums] = {}, a = Vector{} + 1, b = a;
  OPAQUE(b);
  for (int64_t trip = 0; trip < kTrips; ++trip) {
    UNROLLED for (int n = 0; n < kSums; ++n) {
      OPAQUE(a);
      sums[n] = dot(sums[n], a, b);
    }
  }
  Vector total = {};
  UNROLLED for (int n = 0; n < kSums; ++n) total += sums[n];
  OPAQUE(total);
}

// Reads several parts of the range side by side, since one stream may not keep the memory busy.
void read(const char* from, int64_t bytes, int streams, int ahead) {
  const int64_t part = bytes / streams / kLine * kLine;
  Ints total = {};
  for (int64_t at = 0; at < part; at += kLine) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* line = from + stream * part + at;
      if (ahead) __builtin_prefetch(line + ahead);
      UNROLLED for (int n = 0; n < kLine; n += kBytes) total ^= *reinterpret_cast<const Ints*>(line + n);
    }
  }
  OPAQUE(total);
}

// Moves this thread to the n-th usable core. Linux may leave two short-lived threads on the same one.
void pin(int n) {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores)) return;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && n-- != 0) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof cores, &cores);
#endif
}

// The least time in which all threads do their work, since noise only ever adds time.
template <class Work>
double fastest(int threads, int tries, Work work) {
  double best = 1e9;
  while (tries--) {
    std::chrono::steady_clock::time_point start;
    std::atomic<int> ready = 0;
    const auto together = [&](int thread) {
      pin(thread);
      if (++ready == threads) start = std::chrono::steady_clock::now(), ++ready;
      while (ready <= threads) std::this_thread::yield();
      work(thread);
    };
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(together, thread);
    for (auto& thread : pool) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const int64_t share = std::max<int64_t>(std::atoll(arguments[2]) / threads / 4096, 1) * 4096, bytes = share * threads;
  char* buffer = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (buffer == MAP_FAILED) return std::perror("mmap"), 1;
#ifdef MADV_HUGEPAGE
  madvise(buffer, bytes, MADV_HUGEPAGE);
#endif
  std::memset(buffer, 1, bytes);

  // A small buffer is read many times, so that starting the threads does not count.
  const int64_t passes = std::max<int64_t>(500'000'000 / bytes, 1);
  double reading = 1e9;
  for (int streams : {1, 4, 8}) {
    for (int ahead : {0, 1024}) {
      const auto work = [&](int thread) {
        for (int64_t pass = 0; pass < passes; ++pass) read(buffer + thread * share, share, streams, ahead);
      };
      reading = std::min(reading, fastest(threads, 3, work));
    }
  }
  const double instructions = double(threads) * kTrips * kSums;
  const double floats = fastest(threads, 20, [](int) { multiply<Floats>(); });
  const double integers = fastest(threads, 20, [](int) { multiply<Ints>(); });
  std::printf("%g %g %g\n", passes * bytes / reading, instructions * 2 * (kBytes / 4) / floats,
              instructions * 2 * kBytes / integers);
}
