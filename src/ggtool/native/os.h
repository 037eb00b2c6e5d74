// Everything that differs between operating systems and compilers.
#pragma once

#include <cstddef>

namespace gg {

// Zeros, aligned to a cache line. A large buffer takes memory only as its pages are written.
class Memory {
 public:
  explicit Memory(size_t n_bytes);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  void* data() const { return data_; }
  size_t size() const { return n_bytes_; }

 private:
  void* data_;
  size_t n_bytes_;
};

#ifdef GG_X86
bool cpu_has_avx2();  // with FMA and F16C
bool cpu_has_avx_vnni();
bool cpu_has_avx512_vnni();
#endif
#ifdef GG_ARM
bool cpu_has_neon_dot_product();
#endif

void spin_pause();

}  // namespace gg
