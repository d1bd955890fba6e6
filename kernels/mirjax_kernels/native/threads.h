// Shares a loop among the cores. XLA's own pool sleeps between calls, and waking it takes as long as a small matmul.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#ifdef __linux__
#include <sched.h>
#endif

#include "vectors.h"

#ifdef __linux__
inline int this_core() { return sched_getcpu(); }

inline void leave_core(int core) {
  cpu_set_t all, others;
  if (sched_getaffinity(0, sizeof all, &all)) return;
  others = all;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof all, &all);
}
#else
inline int this_core() { return -1; }
inline void leave_core(int) {}
#endif

class Team {
 public:
  // It is never destroyed, as its threads outlive `main`. All libraries are given the same one, or the threads of one
  // would spin while those of another worked.
  static inline Team* shared = nullptr;
  static Team& get() { return *shared; }

  std::atomic<int> size;

  explicit Team(int threads) : size(threads), shares_(new Share[threads]) {}

  // Calls `task(n)` for each n below `count`, in any order and on any thread. Little `work` is not worth sharing.
  // A caller that finds the team busy, as the CPU devices of one process may, works alone.
  //
  // Each thread has a share of consecutive tasks, and then helps with those of the others. So what one task prefetches
  // or leaves in a core's cache mostly serves the next.
  template <class Task>
  void run(Index count, Index work, const Task& task) {
    Job job{[](const void* task, Index n) { (*static_cast<const Task*>(task))(n); }, &task};
    if (count > 1 && work >= kLeastShared && size > 1 && !busy_.exchange(true)) {
      share(job, count);
      busy_ = false;
    } else {
      for (Index n = 0; n < count; n++) job.call(job.task, n);
    }
  }

 private:
  static constexpr Index kLeastShared = 1 << 16;
  // Longer than the gaps between the calls of a step.
  static constexpr std::chrono::microseconds kLinger{300};

  struct Job {
    void (*call)(const void*, Index);
    const void* task;
    std::fenv_t rounding{};
  };

  struct alignas(kLine) Share {
    std::atomic<Index> next;
    Index end;
  };

  void drain(const Job& job, int own) {
    for (int i = 0, threads = size; i < threads; i++) {
      Share& share = shares_[(own + i) % threads];
      for (Index n; share.next < share.end && (n = share.next++) < share.end;) job.call(job.task, n);
    }
  }

  void share(Job& job, Index count) {
    try {
      for (; helpers_ + 1 < size; helpers_++) std::thread([this, own = helpers_ + 1] { help(own); }).detach();
    } catch (const std::exception&) {
      size = helpers_ + 1;
    }
    for (int i = 0, threads = size; i < threads; i++) {
      shares_[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / threads;
    }
    std::fegetenv(&job.rounding);
    core_ = this_core();
    job_ = &job;
    round_++;
    if (asleep_) {
      std::lock_guard<std::mutex> lock(mutex_);
      woken_.notify_all();
    }
    // XLA moves a step between its threads, and so at times onto a helper's core, where the helper would wait for
    // milliseconds beside an idle core. This gives it the turn that it needs to leave.
    if (core_ >= 0 && core_ == helper_core_) std::this_thread::yield();
    drain(job, 0);
    // A helper counts itself in before it reads `job_`. So once the count is zero, none can still reach this job.
    job_ = nullptr;
    while (inside_) std::this_thread::yield();
  }

  void help(int own) {
    for (uint64_t seen = 0;;) {
      auto until = std::chrono::steady_clock::now() + kLinger;
      while (round_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      if (round_ == seen) {
        std::unique_lock<std::mutex> lock(mutex_);
        asleep_++;
        woken_.wait(lock, [&] { return round_ != seen; });
        asleep_--;
      }
      seen = round_;
      if (int core = core_; core >= 0 && core == this_core()) leave_core(core);
      helper_core_ = this_core();
      inside_++;
      if (Job* job = job_) {
        std::fesetenv(&job->rounding);  // XLA flushes denormals, and no bit may depend on the thread.
        drain(*job, own);
      }
      inside_--;
    }
  }

  Share* shares_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> round_{0};
  std::atomic<int> inside_{0}, asleep_{0}, core_{-1}, helper_core_{-1};
  std::atomic<bool> busy_{false};
  int helpers_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
};

EXPORTED Team* new_team(int threads) { return new Team(threads); }

EXPORTED void join_team(Team* team) { Team::shared = team; }

// Room for `count` floats, which the calling thread has until it asks again. The process ends if there is none.
inline float* scratch(Index count) noexcept {
  thread_local struct Room {
    Floats* vectors = nullptr;
    Index size = 0;
    ~Room() { delete[] vectors; }
  } room;
  if (count > room.size) {
    delete[] room.vectors;
    room.vectors = new Floats[divide_up(count, kLanes)]();
    room.size = count;
  }
  return reinterpret_cast<float*>(room.vectors);
}
