#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace gg {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps, since waking a thread takes about 50 us.
constexpr std::chrono::microseconds kSleepAfter{1000};
// A yield can give the core to another program for milliseconds, so the waits within a step make none.
constexpr std::chrono::microseconds kYieldAfter{100};
constexpr int kSpinsPerClockReading = 64;

// Returns whether `ready` came true before it was time to sleep.
template <class Ready>
bool spin(const Ready& ready) {
  for (Clock::time_point start;;) {
    for (int i = 0; i < kSpinsPerClockReading; ++i) {
      if (ready()) return true;
      spin_pause();
    }
    const Clock::time_point now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start > kSleepAfter) return false;
    if (now - start > kYieldAfter) std::this_thread::yield();
  }
}

}  // namespace

void* Scratch::take_bytes(size_t n_bytes) {
  if (!memory_ || memory_->size() < n_bytes) memory_ = std::make_unique<Memory>(n_bytes);
  return memory_->data();
}

ThreadPool::ThreadPool(int n_threads) : n_threads_(n_threads), workers_(n_threads) {
  try {
    for (int index = 1; index < n_threads; ++index) {
      threads_.emplace_back([this, index] {
        for (wait_for_items(workers_[index]); !stopping_; wait_for_items(workers_[index])) drain(index);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(int n_items, const void* context, Call call) {
  if (n_items <= 1 || n_threads_ == 1) {
    for (int item = 0; item < n_items; ++item) call(context, item, workers_[0].scratch);
    return;
  }
  context_ = context;
  call_ = call;
  n_unfinished_.store(n_items, std::memory_order_relaxed);
  const auto bound = [&](int64_t index) { return int((index * n_items + n_threads_ - 1) / n_threads_); };
  for (int index = 0; index < n_threads_; ++index) {
    workers_[index].unclaimed.store({bound(index), bound(index + 1)}, std::memory_order_release);
  }
  // Either we see the sleeper, or it sees its items.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (n_sleeping_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin([&] { return n_unfinished_.load(std::memory_order_acquire) == 0; })) continue;
}

void ThreadPool::drain(int index) {
  Scratch& scratch = workers_[index].scratch;
  for (int distance = 0; distance < n_threads_; ++distance) {
    std::atomic<Run>& unclaimed = workers_[(index + distance) % n_threads_].unclaimed;
    int n_done = 0;
    for (Run left = unclaimed.load(std::memory_order_relaxed); left.size() > 0;) {
      const int cut = distance == 0 ? left.begin + 1 : left.end - std::max(1, left.size() / 4);
      const Run front{left.begin, cut}, back{cut, left.end}, taken = distance == 0 ? front : back;
      if (!unclaimed.compare_exchange_weak(left, distance == 0 ? back : front, std::memory_order_acquire)) continue;
      for (int item = taken.begin; item < taken.end; ++item) call_(context_, item, scratch);
      n_done += taken.size();
      left = unclaimed.load(std::memory_order_relaxed);
    }
    if (n_done > 0) n_unfinished_.fetch_sub(n_done, std::memory_order_release);
    if (n_unfinished_.load(std::memory_order_relaxed) == 0) return;
  }
}

void ThreadPool::wait_for_items(const Worker& worker) {
  const auto ready = [&] { return worker.unclaimed.load().size() > 0 || stopping_; };
  if (spin(ready)) return;
  std::unique_lock lock(mutex_);
  ++n_sleeping_;
  // No predicate: once woken it spins again, even if the job that woke it is over.
  if (!ready()) wake_.wait(lock);
  --n_sleeping_;
}

}  // namespace gg
