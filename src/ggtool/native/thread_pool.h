// Persistent threads that share out the items of one job at a time.
//
// Each thread is dealt an equal run of items, and takes them from the front, so it reads memory in
// order. One that has finished takes a quarter of what another has left, from the back. So a slow core
// does less of the job, and one that is asleep or descheduled does none of it and delays nobody.
// Results never depend on which thread takes an item.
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

  // Calls body(item, scratch) for each item in [0, n_items), and waits for them.
  template <class Body>
  void for_each(int n_items, const Body& body) {
    run(n_items, &body,
        [](const void* context, int item, Scratch& scratch) { (*static_cast<const Body*>(context))(item, scratch); });
  }

  // Memory that the jobs of one op share.
  Scratch shared;

 private:
  using Call = void (*)(const void*, int, Scratch&);

  struct alignas(8) Run {
    int begin = 0, end = 0;
    int size() const { return end - begin; }
  };

  // Far enough apart that no prefetcher pairs two threads' cache lines.
  struct alignas(128) Worker {
    std::atomic<Run> unclaimed;
    Scratch scratch;
  };

  void run(int n_items, const void* context, Call call);
  void drain(int index);
  void wait_for_items(const Worker& worker);
  void stop();

  const int n_threads_;
  std::vector<Worker> workers_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> n_sleeping_{0};
  std::atomic<bool> stopping_{false};

  // The job. It cannot change while a thread holds unfinished items, so it is read after claiming them.
  alignas(128) const void* context_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> n_unfinished_{0};
};

}  // namespace gg
