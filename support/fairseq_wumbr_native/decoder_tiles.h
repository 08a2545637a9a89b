// The innermost loop of every matrix product. Included by decoder.cpp for each instruction set.
//
// A *tile* is a few rows of the result by a few vectors of its columns, as many as fill the vector
// registers. The right-hand factor is read from *strips*. A strip has `lanes` columns, stored as
// one vector for each step of the sum. Factors are read in words of four bytes: one float, or four
// 8-bit integers.
//
// Each result is one running sum in a fixed order. So a row's result does not depend on the batch
// around it or on the number of threads.

constexpr int tile_vectors = lanes == 16 ? 4 : 2;
constexpr Size word = 4;

// A kind of product takes `parts` words at each step of a sum, from equal parts of the row.
struct Float32 {
  using Sums = Floats;
  static constexpr int tile_rows = 6, parts = 1;

  static Sums add_product(Sums sums, const Ints* x, const Ints* weights) {
    return sums + (Floats)x[0] * (Floats)weights[0];
  }
};

// x has signed bytes, and the weights unsigned ones. Without AVX-512 VNNI, the fastest way adds
// four products in 16 bits: those of two neighbours in each part. `round_input` makes sure that
// they fit.
struct Int8 {
  using Sums = Ints;
  static constexpr int tile_rows = lanes == 16 ? 5 : 4, parts = 2;

  static Sums add_product(Sums sums, const Ints* x, const Ints* weights) {
#ifdef VNNI
    for (int i = 0; i < parts; ++i)
      sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights[i], (__m512i)x[i]);
#elif LANES == 16
    const __m512i four = _mm512_add_epi16(_mm512_maddubs_epi16((__m512i)weights[0], (__m512i)x[0]),
                                          _mm512_maddubs_epi16((__m512i)weights[1], (__m512i)x[1]));
    sums += (Ints)_mm512_madd_epi16(four, _mm512_set1_epi16(1));
#elif LANES == 8
    const __m256i four = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)weights[0], (__m256i)x[0]),
                                          _mm256_maddubs_epi16((__m256i)weights[1], (__m256i)x[1]));
    sums += (Ints)_mm256_madd_epi16(four, _mm256_set1_epi16(1));
#else
    for (int i = 0; i < parts; ++i)
      for (int bit = 0; bit < 32; bit += 8)
        sums += (x[i] << (24 - bit) >> 24) * (weights[i] >> bit & 255);
#endif
#if LANES > 4
    asm("" : "+v"(sums));  // or the compiler reorders the sums, and runs out of registers
#endif
    return sums;
  }
};

struct Tile {
  const char* x;  // the left-hand factor's first row
  Size row_bytes;
  const char* strips;
  Size strip_bytes;
  Size depth;  // the words in each sum
  // Memory that a later tile will need. This one fetches `upcoming_step` bytes of it for each word.
  const char* upcoming;
  Size upcoming_step;
};

// Writes the sums [rows, vectors] of a tile with `wanted` rows, or with `rows` if that is fewer.
template <class Kind, int vectors, int rows = Kind::tile_rows>
[[gnu::noinline]] void multiply(const Tile& tile, Size wanted, typename Kind::Sums* out) {
  if constexpr (rows > 1)
    if (wanted < rows) return multiply<Kind, vectors, rows - 1>(tile, wanted, out);

  typename Kind::Sums sums[rows * vectors] = {};
  const Size steps = tile.depth / Kind::parts;
  for (Size step = 0; step < steps; ++step) {
    __builtin_prefetch(tile.upcoming + step * Kind::parts * tile.upcoming_step, 0, 2);
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      Ints x[Kind::parts], weights[Kind::parts];
      for (int part = 0; part < Kind::parts; ++part) {
        const Size k = part * steps + step;
        x[part] = load_word(tile.x + i / vectors * tile.row_bytes + k * word) - Ints{};
        weights[part] = load_words(tile.strips + i % vectors * tile.strip_bytes + k * sizeof(Ints));
      }
      sums[i] = Kind::add_product(sums[i], x, weights);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < rows * vectors; ++i) out[i] = sums[i];
}

// Four words from every fourth of `rows`, side by side.
inline Floats load_fours(const char* const* rows, Size offset) {
  const auto four = [&](int i) { return reinterpret_cast<const float*>(rows[4 * i] + offset); };
#if LANES == 16
  __m512 x = _mm512_castps128_ps512(_mm_loadu_ps(four(0)));
  x = _mm512_insertf32x4(x, _mm_loadu_ps(four(1)), 1);
  x = _mm512_insertf32x4(x, _mm_loadu_ps(four(2)), 2);
  return _mm512_insertf32x4(x, _mm_loadu_ps(four(3)), 3);
#elif LANES == 8
  const __m256 x = _mm256_castps128_ps256(_mm_loadu_ps(four(0)));
  return _mm256_insertf128_ps(x, _mm_loadu_ps(four(1)), 1);
#else
  return load(four(0));
#endif
}

// In each run of four lanes, takes every second lane of a and then of b, beginning with `first`.
template <int first, int... lane>
inline Floats every_second(Floats a, Floats b, std::integer_sequence<int, lane...>) {
  return shuffle<(lane / 4 * 4 + lane % 2 * 2 + first + (lane & 2 ? lanes : 0))...>(a, b);
}

// Transposes four vectors within each run of four lanes.
[[gnu::always_inline]] inline void transpose_fours(Floats* x) {
  constexpr auto all = std::make_integer_sequence<int, lanes>();
  for (int round = 0; round < 2; ++round) {
    const Floats a = x[0], b = x[1], c = x[2], d = x[3];
    x[0] = every_second<0>(a, b, all), x[1] = every_second<0>(c, d, all);
    x[2] = every_second<1>(a, b, all), x[3] = every_second<1>(c, d, all);
  }
}

// Makes a strip whose columns are `count` rows of a matrix, with `depth` words each. Any further
// columns repeat the last row. `flipped` names the bits of each word to invert.
template <std::int32_t flipped = 0>
inline void make_strip(const char* from, Size row_bytes, Size count, Size depth, char* strip) {
  const char* rows[lanes];
  for (Size i = 0; i < lanes; ++i) rows[i] = from + std::min(i, count - 1) * row_bytes;
  Size k = 0;
  for (; k + 4 <= depth; k += 4) {
    Floats fours[4];
    for (int i = 0; i < 4; ++i) fours[i] = (Floats)((Ints)load_fours(rows + i, k * word) ^ flipped);
    transpose_fours(fours);
    for (int i = 0; i < 4; ++i) store(reinterpret_cast<float*>(strip) + (k + i) * lanes, fours[i]);
  }
  for (; k < depth; ++k)
    for (int i = 0; i < lanes; ++i) {
      const std::int32_t bits = load_word(rows[i] + k * word) ^ flipped;
      std::memcpy(strip + k * sizeof(Ints) + i * word, &bits, word);
    }
}

// At least `bytes` of scratch space that starts on a cache line. It is this thread's own, and is
// valid until the thread asks again.
inline char* scratch(Size bytes) {
  constexpr Size line = 64;
  thread_local std::vector<char> space;
  if (Size(space.size()) < bytes + line) space.resize(bytes + line);
  return space.data() + -reinterpret_cast<std::uintptr_t>(space.data()) % line;
}

template <class T>
inline const char* bytes_of(const T* data) {
  return reinterpret_cast<const char*>(data);
}
