#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {
namespace {

// Gives `write(row, column, values)` matrix * read * matrix^T, where the matrix is [To, From].
template <int To, int From, class Read, class Write>
FASTDET_INLINE void transform(const float* matrix, Read read, Write write) {
  const auto mix = [&](int to, const Floats(&values)[From]) __attribute__((always_inline)) {
    Floats sum = values[0] * matrix[to * From];
#pragma GCC unroll 8
    for (int i = 1; i < From; ++i) sum = fma(values[i], Floats(matrix[to * From + i]), sum);
    return sum;
  };
  Floats halfway[To][From];
  for (int column = 0; column < From; ++column) {
    Floats values[From];
#pragma GCC unroll 8
    for (int row = 0; row < From; ++row) values[row] = read(row, column);
#pragma GCC unroll 8
    for (int row = 0; row < To; ++row) halfway[row][column] = mix(row, values);
  }
  for (int row = 0; row < To; ++row) {
#pragma GCC unroll 8
    for (int column = 0; column < To; ++column) write(row, column, mix(column, halfway[row]));
  }
}

// Calls `visit(pixels, channel, offset)` for each batch of channels of each tile. `pixels` points into the map, or
// is null beyond it, and `offset` is into a plane.
template <int Side, class Visit>
FASTDET_INLINE void for_each_batch(const Context& context, const WinogradTiles& op, Visit visit) {
  constexpr int kMargin = (Side - kWinogradTile) / 2;
  const int64_t rows = divide_up(op.height, kWinogradTile), columns = divide_up(op.width, kWinogradTile);
  parallel_ranges(context.threads, op.count, 8, [&](int64_t begin, int64_t end, int) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t number = op.first + tile, image = number / (rows * columns);
      const int64_t top = number / columns % rows * kWinogradTile - kMargin;
      const int64_t left = number % columns * kWinogradTile - kMargin;
      float* pixels[Side][Side];
      for (int i = 0; i < Side; ++i) {
        for (int j = 0; j < Side; ++j) {
          const int64_t y = top + i, x = left + j;
          const bool is_inside = y >= 0 && y < op.height && x >= 0 && x < op.width;
          pixels[i][j] = is_inside ? op.map + ((image * op.height + y) * op.width + x) * op.channels : nullptr;
        }
      }
      for (int64_t next = 0; next < op.channels; next += kLanes) {
        const int64_t channel = min(next, op.channels - kLanes);  // the last batch may repeat some
        visit(pixels, channel, tile * op.channels + channel);
      }
    }
  });
}

template <int Side> void gather_tiles(const Context& context, const ToTiles& op) {
  for_each_batch<Side>(context, op, [&](const auto& pixels, int64_t channel, int64_t offset) {
    transform<kWinogradPatch, Side>(
        op.matrix, [&](int y, int x) { return pixels[y][x] ? load(pixels[y][x] + channel) : Floats(0); },
        [&](int y, int x, const Floats& values) {
          values.store_unaligned(op.planes[y * kWinogradPatch + x] + offset);
        });
  });
}

}  // namespace

void to_tiles(const Context& context, const ToTiles& op) {
  (op.side == kWinogradPatch ? gather_tiles<kWinogradPatch> : gather_tiles<kWinogradTile>)(context, op);
}

void from_tiles(const Context& context, const FromTiles& op) {
  for_each_batch<kWinogradTile>(context, op, [&](const auto& pixels, int64_t channel, int64_t offset) {
    transform<kWinogradTile, kWinogradPatch>(
        op.matrix, [&](int y, int x) { return load(op.planes[y * kWinogradPatch + x] + offset); },
        [&](int y, int x, const Floats& values) {
          if (pixels[y][x]) (values + load(op.bias + channel)).store_unaligned(pixels[y][x] + channel);
        });
  });
}

}  // namespace fastdet::FASTDET_ISA
