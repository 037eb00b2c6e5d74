#include "os.h"

#include <cstring>
#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#ifdef GG_X86
#include <cpuid.h>
#include <immintrin.h>
#elif defined(GG_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(GG_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace gg {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kSmallestMapping = 1 << 20;  // the sanitizer guards only the heap
#else
// Linux joins neighbouring mappings, so even a small model's matrices come to lie in huge pages.
constexpr size_t kSmallestMapping = 1 << 16;
#endif
constexpr std::align_val_t kCacheLine{64};

#ifdef _WIN32
void* map_pages(size_t n_bytes) { return VirtualAlloc(nullptr, n_bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void unmap_pages(void* data, size_t) { VirtualFree(data, 0, MEM_RELEASE); }
#else
void* map_pages(size_t n_bytes) {
  void* data = mmap(nullptr, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(data, n_bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void unmap_pages(void* data, size_t n_bytes) { munmap(data, n_bytes); }
#endif

}  // namespace

Memory::Memory(size_t n_bytes) : n_bytes_(n_bytes) {
  data_ = n_bytes < kSmallestMapping ? std::memset(operator new(n_bytes, kCacheLine), 0, n_bytes) : map_pages(n_bytes);
  if (!data_) throw std::bad_alloc();
}

Memory::~Memory() {
  if (n_bytes_ < kSmallestMapping) {
    operator delete(data_, kCacheLine);
  } else {
    unmap_pages(data_, n_bytes_);
  }
}

#ifdef GG_X86
bool cpu_has_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool cpu_has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return cpu_has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}

bool cpu_has_avx512_vnni() {
  return cpu_has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vnni");
}

void spin_pause() { _mm_pause(); }
#elif defined(GG_ARM)
bool cpu_has_neon_dot_product() {
#if defined(__APPLE__)
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has;
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

void spin_pause() { asm volatile("yield"); }
#else
void spin_pause() {}
#endif

}  // namespace gg
