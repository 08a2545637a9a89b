// out = x Wᵀ + b on weights that were packed once. Included by decoder.cpp for each instruction set.
//
// A BLAS packs W again at every call, and a JIT library compiles again for every row count, which
// changes at each step of a search. Here each output is also one running sum in a fixed order, so
// a row's result does not depend on the batch around it or on the number of threads.

// A tile of 6 rows by one panel of columns fills the vector registers.
constexpr int tile_rows = 6, tile_vectors = lanes == 16 ? 4 : 2;
constexpr Size panel = tile_vectors * lanes;
// The number of rows that reuse a panel while it is in the L2 cache.
constexpr Size block_rows = 24 * tile_rows;

struct Tile {
  const float *x, *weights, *bias;
  const float* upcoming;  // part of the next panel, to be fetched while this tile computes
  float* out;
  Size depth, stride, columns;
  bool relu, add;
};

template <int rows>
inline void multiply(const Tile& tile) {
  Floats sums[rows][tile_vectors];
#pragma GCC unroll 24
  for (int i = 0; i < rows * tile_vectors; ++i)
    sums[i / tile_vectors][i % tile_vectors] = load(tile.bias + i % tile_vectors * lanes);

  const Size depth = tile.depth;
  for (Size k = 0; k < depth; ++k) {
    __builtin_prefetch(tile.upcoming + k * 16, 0, 2);
#pragma GCC unroll 24
    for (int i = 0; i < rows * tile_vectors; ++i) {
      const int r = i / tile_vectors, v = i % tile_vectors;
      sums[r][v] += tile.x[r * depth + k] * load(tile.weights + k * panel + v * lanes);
    }
  }

  // A last panel that is wider than the rest of `out` is written to `spare` first.
  float spare[rows * panel];
  const bool whole = tile.columns == panel, relu = tile.relu, add = tile.add && whole;
  float* const to = whole ? tile.out : spare;
  const Size stride = whole ? tile.stride : panel;
#pragma GCC unroll 24
  for (int i = 0; i < rows * tile_vectors; ++i) {
    const int r = i / tile_vectors, v = i % tile_vectors;
    float* const cell = to + r * stride + v * lanes;
    Floats y = sums[r][v];
    if (relu) y = larger(Floats{}, y);
    store(cell, add ? y + load(cell) : y);
  }
  for (int r = 0; r < rows && !whole; ++r)
    for (Size c = 0; c < tile.columns; ++c) {
      float& cell = tile.out[r * tile.stride + c];
      cell = spare[r * panel + c] + (tile.add ? cell : 0.f);
    }
}

template <int most = tile_rows>
inline void multiply(const Tile& tile, Size rows) {
  if (rows >= most) return multiply<most>(tile);
  if constexpr (most > 1) multiply<most - 1>(tile, rows);
}

// x [M, R, in]; weights [M, panels, in * panel]; bias [M, 1, panels * panel]; out [M, R, columns].
// With `add`, the result is added to `out`.
void linear(View<float> x, View<float> weights, View<float> bias, View<float> out, bool relu,
            bool add, int threads) {
  if (x.rows == 0) return;
  // With many rows, each thread takes whole blocks of rows, which the previous kernel left in its
  // cache. With few rows, most time goes to reading the weights, so the threads divide those.
  Size blocks = (x.rows + block_rows - 1) / block_rows;
  if (x.members == 1 && x.rows >= block_rows / 3 * threads) blocks = round_up(blocks, threads);
  const Size panels = weights.rows;
  const Size height = round_up((x.rows + blocks - 1) / blocks, tile_rows);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size job = 0; job < x.members * blocks * panels; ++job) {
    const Size member = job / (blocks * panels), p = job % panels;
    const Size first = job / panels % blocks * height, last = std::min(first + height, x.rows);
    for (Size r = first; r < last; r += tile_rows) {
      const Size part = std::min((r - first) / tile_rows, (panel - 1) / 16);
      const Tile tile = {x.row(member, r),
                         weights.row(member, p),
                         bias.row(member, 0) + p * panel,
                         weights.row(member, (p + 1) % panels) + part * x.columns * 16,
                         out.row(member, r) + p * panel,
                         x.columns,
                         out.columns,
                         std::min(panel, out.columns - p * panel),
                         relu,
                         add};
      multiply(tile, last - r);
    }
  }
}
