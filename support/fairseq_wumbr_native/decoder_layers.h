// Layer normalisation and GELU. Included by decoder.cpp for each instruction set.

inline float dot(const float* a, const float* b, Size n) {
  Floats sums = {};
  const Size whole = n - n % lanes;
  for (Size i = 0; i < whole; i += lanes) sums += load(a + i) * load(b + i);
  float sum = sum_of(sums);
  for (Size i = whole; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

// Layer normalisation. x and out [M, R, D], which may be the same array; gain and bias [M, 1, D].
// A few rows go through each step together, so that the processor can overlap their sums.
void norm(View<float> x, View<float> gain, View<float> bias, View<float> out, float epsilon,
          int threads) {
  constexpr Size together = 8;
  const Size n = x.columns, blocks = (x.rows + together - 1) / together;
  const std::vector<float> ones(n, 1.f);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size job = 0; job < x.members * blocks; ++job) {
    const Size member = job / blocks, first = job % blocks * together;
    const Size count = std::min(together, x.rows - first);
    const float *from = x.row(member, first), *g = gain.row(member, 0), *b = bias.row(member, 0);
    float *to = out.row(member, first), means[together], scales[together];
    for (Size r = 0; r < count; ++r) means[r] = dot(from + r * n, ones.data(), n) / n;
    for (Size r = 0; r < count; ++r)
      for (Size i = 0; i < n; ++i) to[r * n + i] = from[r * n + i] - means[r];
    for (Size r = 0; r < count; ++r)
      scales[r] = 1.f / std::sqrt(dot(to + r * n, to + r * n, n) / n + epsilon);
    for (Size r = 0; r < count; ++r)
      for (Size i = 0; i < n; ++i) to[r * n + i] = to[r * n + i] * scales[r] * g[i] + b[i];
  }
}

// x Φ(x), in place, where Φ is the normal distribution function. Its tail comes from formula
// 7.1.26 of Abramowitz and Stegun, whose error is below that of rounding Φ to a float near 1.
void gelu(View<float> x, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size job = 0; job < x.members * x.rows; ++job) {
    float* const row = x.row(job / x.rows, job % x.rows);
    for (Size i = 0; i < x.columns; i += lanes) {
      const Floats value = load(row + i, x.columns - i), z = larger(value, -value) * 0.70710678f;
      const Floats t = 1.f / (1.f + 0.3275911f * z);
      Floats series = splat(1.061405429f);
      for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
        series = series * t + coefficient;
      const Floats tail = 0.5f * t * series * exponential(-z * z);
      store(row + i, value * (value < 0 ? tail : 1.f - tail), x.columns - i);
    }
  }
}
