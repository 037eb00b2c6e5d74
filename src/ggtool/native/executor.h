// Runs step programs with one instruction set, on one pool of threads.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernel_set.h"
#include "profile.h"
#include "repack/repack.h"

namespace gg {

struct Program {
  std::vector<Op> ops;
};

// The instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_sets();

// One call at a time.
class Executor {
 public:
  Executor(int n_threads, const std::string& instruction_set);

  void run(const Program& program);
  void repack(Repack* fill, Type type, const uint8_t* rows, size_t row_bytes, int n_rows, int n_columns,
              uint8_t* panels, size_t panel_bytes);

  // Between these two, every op that runs is timed.
  void start_profile() { profile_.emplace(); }
  Profile stop_profile();
  Roofs measure_roofs() { return gg::measure_roofs(kernels_, pool_); }

 private:
  const KernelSet& kernels_;
  ThreadPool pool_;
  std::optional<Profile> profile_;
};

}  // namespace gg
