// The way into and out of a product of 8-bit integers, which torch computes.
// Included by decoder.cpp for each instruction set.

inline std::int32_t bits_of(float x) {
  std::int32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

// Rounds each row of x [R, n] to multiples of its scale [R], which maps its largest entry to 127.
// A row that is not finite gets the scale NaN, so that its results are not finite either.
void quantise(View<float> x, View<std::int8_t> out, View<float> scales, int threads) {
  constexpr float rounder = 1.5f * (1 << 23);  // adding it leaves an integer in the low bits
  const Size n = x.columns;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size r = 0; r < x.rows; ++r) {
    const float* __restrict from = x.row(0, r);
    std::int8_t* __restrict to = out.row(0, r);
    // Without their signs, floats are ordered as their bits are, with infinity and NaN on top.
    std::int32_t highest = 0;
    for (Size i = 0; i < n; ++i) highest = std::max(highest, bits_of(from[i]) & 0x7fffffff);
    float largest;
    std::memcpy(&largest, &highest, sizeof largest);
    const float factor = largest > 1e-30f ? 127 / largest : 0.f;
    for (Size i = 0; i < n; ++i) to[i] = std::int8_t(bits_of(from[i] * factor + rounder));
    scales.data[r] = std::isfinite(largest) ? largest / 127 : NAN;
  }
}

// out [R, columns] = sums [R, n] * row_scales [R] * column_scales [n] + bias [n], with n <= columns.
// With `add`, the result is added to `out`.
void dequantise(View<std::int32_t> sums, View<float> row_scales, View<float> column_scales,
                View<float> bias, View<float> out, bool relu, bool add, int threads) {
  const Size n = sums.columns;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size r = 0; r < sums.rows; ++r) {
    const std::int32_t* from = sums.row(0, r);
    const float scale = row_scales.data[r], *scales = column_scales.data, *offsets = bias.data;
    float* __restrict to = out.row(0, r);
    for (Size i = 0; i < n; ++i) {
      float y = from[i] * (scale * scales[i]) + offsets[i];
      if (relu) y = y < 0 ? 0.f : y;
      to[i] = add ? to[i] + y : y;
    }
  }
}
