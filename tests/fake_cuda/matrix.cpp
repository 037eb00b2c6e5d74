// The matrix instructions, by the fragment tables of the PTX manual. There a lane has a groupID of lane / 4,
// and a threadID_in_group of lane % 4.
#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "fibers.h"

namespace {

void unpack(unsigned word, int* out) {
  for (int i = 0; i < 4; ++i) out[i] = int8_t(word >> 8 * i);
}

void unpack(unsigned word, float* out) {
  for (int i = 0; i < 2; ++i) out[i] = _cvtsh_ss(uint16_t(word >> 16 * i));
}

// Along k come the registers of an operand (on the left two to a step if M is 16, for rows below 8 and from 8),
// within them the four lanes of a group, and within those the N elements of a word.
template <class T, int M, int Steps, int N>
void multiply(LaneWords* lanes) {
  typedef T Row __attribute__((vector_size(32)));
  T left[M][Steps * 4 * N];
  Row right[Steps * 4 * N];
  for (int lane = 0; lane < 32; ++lane) {
    for (int step = 0; step < Steps; ++step) {
      const int k = (4 * step + lane % 4) * N;
      for (int half = 0; half < M / 8; ++half)
        unpack(lanes[lane][4 + step * M / 8 + half], &left[lane / 4 + 8 * half][k]);
      T own[N];
      unpack(lanes[lane][8 + step], own);
      for (int i = 0; i < N; ++i) right[k + i][lane / 4] = own[i];
    }
  }
  for (int row = 0; row < M; ++row) {
    Row sums;
    for (int t = 0; t < 4; ++t) std::memcpy((T*)&sums + 2 * t, &lanes[row % 8 * 4 + t][row / 8 * 2], 8);
    for (int k = 0; k < Steps * 4 * N; ++k) sums += left[row][k] * right[k];
    for (int t = 0; t < 4; ++t) std::memcpy(&lanes[row % 8 * 4 + t][row / 8 * 2], (T*)&sums + 2 * t, 8);
  }
}

}  // namespace

void multiply_m16n8k32_s8(LaneWords* lanes) { multiply<int, 16, 2, 4>(lanes); }
void multiply_m8n8k16_s8(LaneWords* lanes) { multiply<int, 8, 1, 4>(lanes); }
void multiply_m16n8k16_f16(LaneWords* lanes) { multiply<float, 16, 2, 2>(lanes); }
void multiply_m16n8k8_f16(LaneWords* lanes) { multiply<float, 16, 1, 2>(lanes); }
