// Arithmetic on `lanes` floats at once. Included by decoder.cpp for each instruction set.

constexpr int lanes = LANES;
typedef float Floats __attribute__((vector_size(4 * lanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * lanes)));

constexpr float infinity = std::numeric_limits<float>::infinity();

inline Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// Unlike `memcpy`, this tells the compiler that only floats change.
inline void store(float* to, Floats x) {
  typedef float Unaligned __attribute__((vector_size(4 * lanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

// The same for `count` floats, if that is fewer than a vector. The other lanes are loaded as 0.
inline Floats load(const float* from, Size count) {
  if (count >= lanes) return load(from);
  float part[lanes] = {};
  std::copy_n(from, count, part);
  return load(part);
}

inline void store(float* to, Floats x, Size count) {
  if (count >= lanes) return store(to, x);
  float whole[lanes];
  store(whole, x);
  std::copy_n(whole, count, to);
}

inline std::int32_t load_word(const void* from) {
  std::int32_t x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline Ints load_words(const char* from) {
  Ints x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// The lanes that `chosen` names, where those of b are numbered after those of a.
template <int... chosen>
inline Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, chosen...);
#else
  return __builtin_shuffle(a, b, Ints{chosen...});
#endif
}

inline Floats splat(float x) { return x - Floats{}; }

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline Size round_up(Size n, Size multiple) { return (n + multiple - 1) / multiple * multiple; }

// The sum or the maximum of `width` lanes, by folding the upper half onto the lower.
template <bool maximum, int width = lanes>
inline float fold(const void* vector) {
  if constexpr (width == 1) {
    float x;
    std::memcpy(&x, vector, sizeof x);
    return x;
  } else {
    typedef float Half __attribute__((vector_size(2 * width)));
    Half low, high;
    std::memcpy(&low, vector, sizeof low);
    std::memcpy(&high, static_cast<const char*>(vector) + sizeof low, sizeof high);
    const Half folded = maximum ? (low > high ? low : high) : low + high;
    return fold<maximum, width / 2>(&folded);
  }
}

inline float sum_of(Floats x) { return fold<false>(&x); }

inline float max_of(Floats x) { return fold<true>(&x); }

// The runs of 2 * `half` lanes in a and then in b, each with its upper half added to its lower.
template <int half, int... lane>
inline Floats fold_pair(Floats a, Floats b, std::integer_sequence<int, lane...>) {
  return shuffle<(lane + lane / half * half)...>(a, b) +
         shuffle<(lane + lane / half * half + half)...>(a, b);
}

// Lane i of the result is sum_of(x[i]), for `lanes` vectors. Each round folds the runs of
// 2 * `half` lanes of two vectors into one vector, so no lane is idle. x is overwritten.
template <int half = lanes / 2>
inline Floats sums_of(Floats* x) {
  if constexpr (half == 0) {
    return x[0];
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i)
      x[i] = fold_pair<half>(x[2 * i], x[2 * i + 1], std::make_integer_sequence<int, lanes>());
    return sums_of<half / 2>(x);
  }
}

// The maximum of n floats, where n is a multiple of 4 * lanes.
inline float max_of(const float* x, Size n) {
  Floats top = splat(-infinity);
  for (Size i = 0; i < n; i += 4 * lanes) {
    const Floats low = larger(load(x + i), load(x + i + lanes));
    const Floats high = larger(load(x + i + 2 * lanes), load(x + i + 3 * lanes));
    top = larger(top, larger(low, high));
  }
  return max_of(top);
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2)/2 and Taylor's series for e^r. It is 0 below -80,
// which keeps slow denormal numbers out of the sums that follow.
inline Floats exponential(Floats x) {
  constexpr float rounder = 1.5f * (1 << 23);  // adding it leaves an integer in the low bits
  const Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln(2) in two parts
  Floats series = r * (1.f / 720) + 1.f / 120;
  for (float coefficient : {1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  const Floats power = (Floats)(((Ints)shifted + 127) << 23);
  return x < -80.f ? Floats{} : series * power;
}

// ln(x) for x >= 1, as n ln(2) + 2 atanh((m - 1) / (m + 1)) with x = 2^n m and m near 1.
inline Floats logarithm(Floats x) {
  const Ints n = ((Ints)(x * 1.41421356f) >> 23) - 127;
  const Floats m = (Floats)((Ints)x - (n << 23));
  const Floats s = (m - 1.f) / (m + 1.f), square = s * s;
  Floats series = splat(2.f / 9);
  for (float coefficient : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = series * square + coefficient;
  return __builtin_convertvector(n, Floats) * 0.693147181f + series * s;
}
