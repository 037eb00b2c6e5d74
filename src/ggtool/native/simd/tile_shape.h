// What each instruction set tells kernels/tile.h about its registers.
#pragma once

namespace gg {

struct TileShape {
  int max_panels, max_rows;
  int max_sums;  // vectors of 16 lanes that stay in registers, one for each panel and row

  constexpr int panels_at_once(int n_rows) const {
    int n = max_panels;
    while (n * n_rows > max_sums) n /= 2;
    return n;
  }
};

}  // namespace gg
