// Persistent threads that share out the items of one job at a time.
//
// A job ends when its items are done, not when every thread has seen it, so a thread that is
// asleep or descheduled delays nobody. Results never depend on which thread takes an item.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "os.h"

namespace gg {

// Reusable memory. Its contents last until the next call of `take`.
class Scratch {
 public:
  template <class T>
  T* take(size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  void* take_bytes(size_t n_bytes);
  std::unique_ptr<Memory> memory_;
};

class ThreadPool {
 public:
  // `n_threads` counts the caller, which works too.
  explicit ThreadPool(int n_threads);
  ~ThreadPool();

  int n_threads() const { return n_threads_; }

  // Calls body(begin, end, scratch) on ranges that cover [0, n_items), and waits for them.
  template <class Body>
  void for_ranges(int n_items, const Body& body) {
    run(n_items, &body, [](const void* context, int begin, int end, Scratch& scratch) {
      (*static_cast<const Body*>(context))(begin, end, scratch);
    });
  }

  template <class Body>
  void for_each(int n_items, const Body& body) {
    for_ranges(n_items, [&](int begin, int end, Scratch& scratch) {
      for (int item = begin; item < end; ++item) body(item, scratch);
    });
  }

  // Memory that the jobs of one op share.
  Scratch shared;

 private:
  using Call = void (*)(const void*, int, int, Scratch&);

  void run(int n_items, const void* context, Call call);
  void drain(Scratch& scratch);
  void wait_for_job();
  void stop();

  const int n_threads_;
  std::vector<Scratch> scratch_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> n_sleeping_{0};
  std::atomic<bool> stopping_{false};

  // The job. It cannot change while a thread holds unfinished items, so it is read after claiming them.
  alignas(64) std::atomic<int> n_unclaimed_{0};
  int n_items_ = 0;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> n_unfinished_{0};
};

}  // namespace gg
