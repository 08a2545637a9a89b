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

struct Float32 {
  using Sums = Floats;
  static constexpr int tile_rows = 6;

  static Sums add_product(Sums sums, Ints x, Ints weights) {
    return sums + (Floats)x * (Floats)weights;
  }
};

// x has signed bytes, and the weights unsigned ones. The processor adds the products of each two
// neighbours in 16 bits, which `quantise` makes sure is enough.
struct Int8 {
  using Sums = Ints;
  static constexpr int tile_rows = 5;

  static Sums add_product(Sums sums, Ints x, Ints weights) {
#if LANES == 16
    const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
    sums += (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
    asm("" : "+v"(sums));  // or the compiler reorders the sums, and runs out of registers
#elif LANES == 8
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    asm("" : "+x"(sums));
#else
    for (int bit = 0; bit < 32; bit += 8) sums += (x << (24 - bit) >> 24) * (weights >> bit & 255);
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
  // Memory that a later tile will need. This one fetches `upcoming_step` bytes of it at each step.
  const char* upcoming;
  Size upcoming_step;
};

// Writes the sums [rows, vectors] of a tile with `wanted` rows, or with `rows` if that is fewer.
template <class Kind, int vectors, int rows = Kind::tile_rows>
[[gnu::noinline]] void multiply(const Tile& tile, Size wanted, typename Kind::Sums* out) {
  if constexpr (rows > 1)
    if (wanted < rows) return multiply<Kind, vectors, rows - 1>(tile, wanted, out);

  typename Kind::Sums sums[rows * vectors] = {};
  for (Size k = 0; k < tile.depth; ++k) {
    __builtin_prefetch(tile.upcoming + k * tile.upcoming_step, 0, 2);
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      std::int32_t x;
      std::memcpy(&x, tile.x + i / vectors * tile.row_bytes + k * word, word);
      const char* weights = tile.strips + i % vectors * tile.strip_bytes + k * sizeof(Ints);
      sums[i] = Kind::add_product(sums[i], x - Ints{}, load_words(weights));
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < rows * vectors; ++i) out[i] = sums[i];
}

// Exchanges every second run of `half` lanes of a with the run before it in b.
template <int half, int... lane>
inline void exchange(Floats& a, Floats& b, std::integer_sequence<int, lane...>) {
  const Floats first = shuffle<(lane & half ? lanes + lane - half : lane)...>(a, b);
  b = shuffle<(lane & half ? lanes + lane : lane + half)...>(a, b);
  a = first;
}

// Transposes a square of `lanes` vectors.
template <int half = lanes / 2>
[[gnu::always_inline]] inline void transpose(Floats* square) {
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i)
    if (!(i & half))
      exchange<half>(square[i], square[i + half], std::make_integer_sequence<int, lanes>());
  if constexpr (half > 1) transpose<half / 2>(square);
}

// Makes a strip whose columns are `count` rows of a matrix, with `depth` words each. Any further
// columns repeat the last row. `flipped` names the bits of each word to invert. `upcoming` is as in
// a `Tile`.
template <std::int32_t flipped = 0>
inline void make_strip(const char* from, Size row_bytes, Size count, Size depth, char* strip,
                       const char* upcoming = nullptr, Size upcoming_step = 0) {
  const char* rows[lanes];
  for (Size i = 0; i < lanes; ++i) rows[i] = from + std::min(i, count - 1) * row_bytes;
  Size k = 0;
  for (; k + lanes <= depth; k += lanes) {
    for (Size at = k * upcoming_step; at < (k + lanes) * upcoming_step; at += 64)
      __builtin_prefetch(upcoming + at, 0, 2);
    Floats square[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) square[i] = (Floats)(load_words(rows[i] + k * word) ^ flipped);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i)
      std::memcpy(strip + (k + i) * sizeof(Ints), &square[i], sizeof(Ints));
  }
  for (; k < depth; ++k)
    for (int i = 0; i < lanes; ++i) {
      std::int32_t bits;
      std::memcpy(&bits, rows[i] + k * word, word);
      bits ^= flipped;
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
