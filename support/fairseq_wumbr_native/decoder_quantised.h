// Rounds the factors of products in int8, and makes floats of the sums that torch computes in int8
// or bfloat16. Included by decoder.cpp for each instruction set.

inline std::int32_t bits_of(float x) {
  std::int32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

inline float float_of(std::int32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// Rounds each row of x [R, n] to multiples of its scale [R], which maps its largest entry to 127.
// The rows of `out` end in zeros up to a whole word. With `in_pairs`, the sum of each two neighbours
// is kept within 127 too, so that its product with unsigned bytes cannot overflow 16 bits.
// A row that is not finite gets the scale NaN, so that its results are not finite either.
void quantise(View<float> x, View<std::int8_t> out, View<float> scales, bool in_pairs,
              int threads) {
  constexpr float rounder = 1.5f * (1 << 23);  // adding it leaves an integer in the low bits
  const Size n = x.columns;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size r = 0; r < x.rows; ++r) {
    const float* __restrict from = x.row(0, r);
    std::int8_t* __restrict to = out.row(0, r);
    // Without their signs, floats are ordered as their bits are, with infinity and NaN on top.
    std::int32_t highest = 0;
    for (Size i = 0; i < n; ++i) highest = std::max(highest, bits_of(from[i]) & 0x7fffffff);
    for (Size i = 0; i < (in_pairs ? n / 2 : 0); ++i)
      highest = std::max(highest, bits_of(from[2 * i] + from[2 * i + 1]) & 0x7fffffff);
    const float largest = float_of(highest);
    const float factor = largest > 1e-30f ? 127 / largest : 0.f;
    for (Size i = 0; i < n; ++i) to[i] = std::int8_t(bits_of(from[i] * factor + rounder));
    std::fill(to + n, to + out.columns, 0);
    scales.data[r] = std::isfinite(largest) ? largest / 127 : NAN;
  }
}

// Writes value(r, i) + bias[i] to the first columns of out [R, columns], or with `add` adds it.
template <class Value>
inline void finish_all(Value value, View<float> bias, View<float> out, bool relu, bool add,
                       int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(value, bias, relu, add)
  for (Size r = 0; r < out.rows; ++r) {
    float* const to = out.row(0, r);
#pragma omp simd
    for (Size i = 0; i < bias.columns; ++i) {
      float y = value(r, i) + bias.data[i];
      if (relu) y = y < 0 ? 0.f : y;
      to[i] = add ? to[i] + y : y;
    }
  }
}

// Makes floats from the integer sums [R, n] and the scales of their rows [R] and columns [n].
void finish_int8(View<std::int32_t> sums, View<float> row_scales, View<float> column_scales,
                 View<float> bias, View<float> out, bool relu, bool add, int threads) {
  const auto value = [=](Size r, Size i) {
    return sums.row(0, r)[i] * (row_scales.data[r] * column_scales.data[i]);
  };
  finish_all(value, bias, out, relu, add, threads);
}

// Makes floats from the bfloat16 sums [R, n], whose bits are the upper halves of floats.
void finish_bfloat16(View<std::int16_t> sums, View<float> bias, View<float> out, bool relu,
                     bool add, int threads) {
  const auto value = [=](Size r, Size i) { return float_of(sums.row(0, r)[i] * 65536); };
  finish_all(value, bias, out, relu, add, threads);
}
