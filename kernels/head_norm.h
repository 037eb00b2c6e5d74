// The last step of DeltaNet's norm. Several groups share a head, so none knows its mean square. Each leaves
// the sum of its own 32 columns' squares, as [row][head][strip], and whoever reads the output scales it.

#define STRIPS ((HEAD_SIZE + 31) / 32)

DEVICE float head_factor(HeadNorm heads, int row, int column) {
  GLOBAL const float* squares = heads.squares + (row * heads.n_heads + column / HEAD_SIZE) * STRIPS;
  float sum = 0.0f;
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) sum += squares[strip];
  return norm_factor(sum, HEAD_SIZE, heads.eps);
}
