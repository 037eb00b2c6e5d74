// The dialect that the shared kernels are written in, as OpenCL C 1.2. cuda/prelude.h is its twin.
#pragma OPENCL FP_CONTRACT OFF

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;

#define DEVICE static inline __attribute__((always_inline))
// A structure with pointers cannot be passed to a kernel, so it is put together from its fields.
#define KERNEL(name, threads)                                                                              \
  DEVICE void name##_body(const Arguments args, __local uint4* shared_memory);                             \
  __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void name(FIELDS, __local uint4* memory) { \
    Arguments args;                                                                                        \
    ASSIGN_FIELDS;                                                                                         \
    name##_body(args, memory);                                                                             \
  }                                                                                                        \
  DEVICE void name##_body(const Arguments args, __local uint4* shared_memory)
#define GLOBAL __global
#define LOCAL __local
#ifdef ON_CPU
// Unrolling keeps a GPU's arrays in registers. For a CPU it only makes the compiler ten times slower.
#define UNROLL _Pragma("unroll 1")
#define UNROLL_8
#else
#define UNROLL _Pragma("unroll")
#define UNROLL_8 _Pragma("unroll 8")
#endif
#define NO_UNROLL _Pragma("unroll 1")
#define SHARED(type) ((__local type*)shared_memory)

#define THREAD ((int)get_local_id(0))
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((int)get_group_id(1))
#define GROUP_Z ((int)get_group_id(2))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define INCREMENT(counter) atomic_inc(counter)
#define ATOMIC_ADD atomic_add
#define quick_silu silu

DEVICE float half_to_float(u32 bits) {
  const u16 low = (u16)bits;
  return vload_half(0, (const half*)&low);
}

DEVICE u32 float_to_half(float x) {
  u16 bits;
  vstore_half_rte(x, 0, (half*)&bits);
  return bits;
}

// Bytes 1 and 3 of each word, as even.1, odd.1, even.3, odd.3.
DEVICE u32 interleave_high_bytes(u32 even, u32 odd) { return (even >> 8 & 0x00ff00ffu) | (odd & 0xff00ff00u); }

// sum + the dot product of four signed bytes.
DEVICE int dot4(u32 a, u32 b, int sum) {
#if defined(DOT_KHR)
  return sum + dot_4x8packed_ss_int(a, b);
#elif defined(DOT_NVIDIA)
  __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
#elif defined(DOT_AMD)
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#elif defined(DOT_AMD_RDNA3)
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
  const char4 x = as_char4(a), y = as_char4(b);
  return sum + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
#endif
}

#ifdef SUBGROUPS
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#define SUBGROUP ((int)get_sub_group_id())
#define N_SUBGROUPS ((int)get_num_sub_groups())
#define LEADS_SUBGROUP (get_sub_group_local_id() == 0)
DEVICE float subgroup_sum(float x) { return sub_group_reduce_add(x); }
#endif
