// out = x Wᵀ + b. Included by decoder.cpp for each instruction set.
//
// W is stored as strips, which `make_strips` writes once. A *panel*, the strips for one tile's
// columns, is fetched from memory while the one before it is being used. A BLAS would prepare all
// of W at every call, and a JIT library would compile again for every row count, which changes at
// each step of a search.

constexpr Size panel = tile_vectors * lanes;
// The number of rows that reuse a panel while it is in the L2 cache.
constexpr Size block_rows = 150;
// Up to this size, a layer's weights stay in each thread's own cache.
constexpr Size small_layer_bytes = 1 << 20;

// Writes `sums` + bias to the first `count` cells of `out`, or with `add` adds them there.
[[gnu::always_inline]] inline void finish(Floats sums, const float* bias, float* out, Size count,
                                          bool relu, bool add) {
  sums += load(bias, count);
  if (relu) sums = larger(Floats{}, sums);
  store(out, add ? sums + load(out, count) : sums, count);
}

// Where a vector of the result belongs. `count` columns are left from there, and `strip` has their
// weights.
struct Place {
  Size member, row, column, count;
  const char* strip;
};

// Writes weights [out, in] as strips [count, in * lanes], whose count makes up whole panels.
template <class T>
void make_strips(View<T> weights, View<T> strips, int threads) {
  // Inverting the top bit of a signed byte adds 128, and makes it unsigned.
  constexpr std::int32_t flipped = sizeof(T) == 1 ? std::int32_t(0x80808080) : 0;
  const Size row_bytes = weights.columns * sizeof(T);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size s = 0; s < strips.rows; ++s) {
    const Size first = std::min(s * lanes, weights.rows - 1);
    make_strip<flipped>(bytes_of(weights.row(0, first)), row_bytes, weights.rows - first,
                        row_bytes / word, reinterpret_cast<char*>(strips.row(0, s)));
  }
}

// Multiplies x [M, R, in] by each member's strips of weights, and calls take(place, sums) for each
// vector of the `outputs` columns. `out` is where those will be written.
template <class Kind, class T, class Take>
void multiply_all(View<T> x, View<T> weights, Size outputs, View<float> out, int threads,
                  Take given_take) {
  if (x.rows == 0) return;
  constexpr Size tile_rows = Kind::tile_rows;
  const Size row_bytes = x.columns * sizeof(T), depth = row_bytes / word;
  const Size panels = weights.rows / tile_vectors, strip_bytes = depth * sizeof(Ints);

  // With a small layer, each thread takes whole blocks of rows, which the previous kernel left in
  // its cache. Otherwise the threads divide the weights, so that those are read only once.
  Size blocks = (x.rows + block_rows - 1) / block_rows;
  const bool small = x.members == 1 && outputs * row_bytes <= small_layer_bytes;
  if (small && x.rows >= block_rows / 3 * threads) blocks = round_up(blocks, threads);
  const Size height = round_up((x.rows + blocks - 1) / blocks, tile_rows);
  // The tiles fetch the next panel at an even pace. For each word of the depth, a tile fetches
  // `step` bytes, up to a cache line for each step of its sum.
  const Size tiles = height / tile_rows;
  const Size step = std::min<Size>(64 / Kind::parts, (panel * word + tiles - 1) / tiles);

#pragma omp parallel num_threads(threads)
  {
    // The compiler knows that no result overwrites this copy, and so keeps it in registers.
    const Take take = given_take;
#pragma omp for schedule(static)
    for (Size job = 0; job < x.members * blocks * panels; ++job) {
      const Size member = job / (blocks * panels), column = job % panels * panel;
      const Size first = job / panels % blocks * height, last = std::min(first + height, x.rows);
      const Size columns = std::min(panel, outputs - column);
      const char* const strips = bytes_of(weights.row(member, column / lanes));
      const char* next = bytes_of(weights.row(member, (job + 1) % panels * tile_vectors));

      for (Size r = first; r < last; r += tile_rows, next += step * depth) {
        // The results' places are often in another thread's cache, or in none.
        for (Size i = r; i < std::min(r + tile_rows, last); ++i)
          for (Size c = 0; c < columns; c += 64 / word)
            __builtin_prefetch(out.row(member, i) + column + c, 1);
        const Tile tile = {bytes_of(x.row(member, r)), row_bytes, strips, strip_bytes, depth, next,
                           step};
        typename Kind::Sums sums[tile_rows * tile_vectors];
        multiply<Kind, tile_vectors>(tile, last - r, sums);
        const auto take_tile = [&](Size rows, Size width) __attribute__((always_inline)) {
          for (Size i = 0; i < rows; ++i)
            for (Size c = 0; c < width; c += lanes)
              take(Place{member, r + i, column + c, width - c, strips + c / lanes * strip_bytes},
                   sums[i * tile_vectors + c / lanes]);
        };
        // With constants for a whole tile, the compiler drops the loops and the tests for edges.
        if (last - r >= tile_rows && columns == panel) take_tile(tile_rows, panel);
        else take_tile(std::min(tile_rows, last - r), columns);
      }
    }
  }
}

// x [M, R, in]; weights from `make_strips`; bias [M, 1, out]; out [M, R, at least out].
// With `add`, the result is added to `out`.
void linear(View<float> x, View<float> weights, View<float> bias, View<float> out, bool relu,
            bool add, int threads) {
  const auto take = [=](const Place& at, Floats sums) {
    finish(sums, bias.row(at.member, 0) + at.column, out.row(at.member, at.row) + at.column,
           at.count, relu, add);
  };
  multiply_all<Float32>(x, weights, bias.columns, out, threads, take);
}

// Makes `out` from the sums [R, n] that torch has computed in bfloat16, the upper halves of floats.
void finish_bfloat16(View<std::int16_t> sums, View<float> bias, View<float> out, bool relu,
                     bool add, int threads) {
  typedef std::int16_t Halves __attribute__((vector_size(2 * lanes)));
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size r = 0; r < sums.rows; ++r)
    for (Size c = 0; c < sums.columns; c += lanes) {
      const Size count = sums.columns - c;
      Halves halves = {};
      if (count >= lanes) std::memcpy(&halves, sums.row(0, r) + c, sizeof halves);
      else std::memcpy(&halves, sums.row(0, r) + c, count * sizeof(std::int16_t));
      const Floats y = (Floats)(__builtin_convertvector(halves, Ints) << 16);
      finish(y, bias.data + c, out.row(0, r) + c, count, relu, add);
    }
}
