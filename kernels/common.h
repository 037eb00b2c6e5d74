// Arithmetic that several kernels share. A function that takes shared memory holds barriers, so
// every thread of the group must call it. PoCL 3.1 gives wrong results at random where a return or
// an `if` can skip a barrier. So in the shared kernels a dead row, or a step that is not wanted, runs
// over zero elements instead.

#define INFINITE as_float(0x7f800000u)
// Integer sums start from the bits of this float, 1.5 * 2^23. They are then it plus the sum, with no conversion.
#define ORIGIN 12582912.0f
#define ORIGIN_BITS 0x4b400000

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE bool is_finite(float x) { return fabs(x) < INFINITE; }

// One 16-byte load, from an address aligned to that.
DEVICE void load_quad(GLOBAL const u32* p, u32* out) {
  const uint4 quad = *(GLOBAL const uint4*)p;
  out[0] = quad.x;
  out[1] = quad.y;
  out[2] = quad.z;
  out[3] = quad.w;
}

DEVICE void load_floats(GLOBAL const float* p, float* out) {
  u32 words[4];
  load_quad((GLOBAL const u32*)p, words);
  UNROLL for (int i = 0; i < 4; ++i) out[i] = as_float(words[i]);
}

DEVICE int signed_byte(u32 word, int index) { return (int)(word << (24 - 8 * index)) >> 24; }

// Our own, so that two kernels agree on its bits. Exactly 1 at 0 and 0 from -88 down, and NaN for NaN.
DEVICE float exponential(float x) {
  x = x < -88.0f ? -88.0f : x > 88.0f ? 88.0f : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves n + 127 in the low bits.
  const float biased = fma(x, 1.44269504f, 12583039.0f), n = biased - 12583039.0f;
  const float r = fma(n, -1.42860677e-6f, fma(n, -0.693145752f, x));
  float series = fma(r, 1.98412698e-4f, 1.38888889e-3f);
  series = fma(fma(fma(series, r, 8.33333333e-3f), r, 4.16666667e-2f), r, 0.166666667f);
  series = fma(fma(fma(series, r, 0.5f), r, 1.0f), r, 1.0f);
  return series * as_float(as_uint(biased) << 23);
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }
DEVICE float silu(float x) { return x / (1.0f + exponential(-x)); }

// The sum over the group, in an order that is fixed for each device. Takes n_threads + 16 floats.
DEVICE float group_sum(float x, int n_threads, LOCAL float* scratch) {
  float total = 0.0f;
#ifdef SUBGROUPS
  x = subgroup_sum(x);
  if (LEADS_SUBGROUP) scratch[SUBGROUP] = x;
  BARRIER();
  for (int i = 0; i < N_SUBGROUPS; ++i) total += scratch[i];
#else
  scratch[16 + THREAD] = x;
  BARRIER();
  if (THREAD < 16) {
    float part = 0.0f;
    for (int i = THREAD; i < n_threads; i += 16) part += scratch[16 + i];
    scratch[THREAD] = part;
  }
  BARRIER();
  for (int i = 0; i < 16; ++i) total += scratch[i];
#endif
  BARRIER();
  return total;
}

// What the RMS norm multiplies a row by.
DEVICE float norm_factor(float sum_of_squares, int n, float eps) {
  return 1.0f / sqrt(sum_of_squares / (float)n + eps);
}

DEVICE float rms_factor(GLOBAL const float* x, int n, float eps, int n_threads, LOCAL float* scratch) {
  float sum = 0.0f;
  for (int i = THREAD; i < n; i += n_threads) sum = fma(x[i], x[i], sum);
  return norm_factor(group_sum(sum, n_threads, scratch), n, eps);
}

// Two levels of a Hadamard transform, in place and unscaled.
DEVICE void hadamard_of_four(float* x) {
  const float a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
  x[0] = a + c;
  x[1] = b + d;
  x[2] = a - c;
  x[3] = b - d;
}

// The orthonormal Hadamard transform of each `block_size` values; 0 leaves them alone.
// It begins and ends with a barrier, and takes two levels between barriers.
DEVICE void hadamard(LOCAL float* x, int n, int block_size, int n_threads) {
  const float last_scale = 1.0f / sqrt((float)max(block_size, 1));
  for (int stride = 1; stride < block_size; stride *= 4) {
    BARRIER();
    const float scale = 4 * stride >= block_size ? last_scale : 1.0f;
    const bool is_last_alone = 2 * stride == block_size;
    for (int quad = THREAD; quad < (is_last_alone ? 0 : n / 4); quad += n_threads) {
      LOCAL float* first = x + 4 * quad - 3 * (quad & (stride - 1));
      float own[4];
      UNROLL for (int i = 0; i < 4; ++i) own[i] = first[i * stride];
      hadamard_of_four(own);
      UNROLL for (int i = 0; i < 4; ++i) first[i * stride] = own[i] * scale;
    }
    for (int pair = THREAD; pair < (is_last_alone ? n / 2 : 0); pair += n_threads) {
      const int i = 2 * pair - (pair & (stride - 1));
      const float a = x[i], b = x[i + stride];
      x[i] = (a + b) * scale;
      x[i + stride] = (a - b) * scale;
    }
  }
  BARRIER();
}
