#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace gg {
namespace {

// Long enough to bridge the Python between two steps, since waking a thread takes about 50 us.
constexpr std::chrono::microseconds kSpinTime{1000};
constexpr int kSpinsPerYield = 256;

// Returns whether `ready` came true within one burst of spinning.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < kSpinsPerYield; ++i) {
    if (ready()) return true;
    spin_pause();
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

void* Scratch::take_bytes(size_t n_bytes) {
  if (!memory_ || memory_->size() < n_bytes) memory_ = std::make_unique<Memory>(n_bytes);
  return memory_->data();
}

ThreadPool::ThreadPool(int n_threads) : n_threads_(n_threads), scratch_(n_threads) {
  try {
    for (int index = 1; index < n_threads; ++index) {
      threads_.emplace_back([this, index] {
        for (wait_for_job(); !stopping_; wait_for_job()) drain(scratch_[index]);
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
  if (n_items <= 0) return;
  if (n_items == 1 || n_threads_ == 1) return call(context, 0, n_items, scratch_[0]);
  n_items_ = n_items;
  context_ = context;
  call_ = call;
  n_unfinished_.store(n_items, std::memory_order_relaxed);
  // Sequentially consistent, like n_sleeping_: either we see the sleeper, or it sees the job.
  n_unclaimed_ = n_items;
  if (n_sleeping_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(scratch_[0]);
  while (!spin([&] { return n_unfinished_.load(std::memory_order_acquire) == 0; })) continue;
}

void ThreadPool::drain(Scratch& scratch) {
  int n_left = n_unclaimed_.load(std::memory_order_relaxed);
  while (n_left > 0) {
    // Shares shrink: long ones stream memory well, and short ones let the threads finish together.
    const int share = std::max(1, n_left / (2 * n_threads_));
    if (!n_unclaimed_.compare_exchange_weak(n_left, n_left - share, std::memory_order_acquire)) continue;
    const int begin = n_items_ - n_left;
    call_(context_, begin, begin + share, scratch);
    n_unfinished_.fetch_sub(share, std::memory_order_release);
    n_left = n_unclaimed_.load(std::memory_order_relaxed);
  }
}

void ThreadPool::wait_for_job() {
  const auto ready = [&] { return n_unclaimed_ > 0 || stopping_; };
  if (spin(ready)) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin(ready)) return;
  }
  std::unique_lock lock(mutex_);
  ++n_sleeping_;
  // No predicate: once woken it spins again, even if the job that woke it is over.
  if (!ready()) wake_.wait(lock);
  --n_sleeping_;
}

}  // namespace gg
