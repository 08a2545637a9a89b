// out = x Wᵀ + b with both factors rounded to 8 bits.
// Included by decoder.cpp for each instruction set.
//
// Each row of W and of x has a scale of its own, so a batch changes no result. In a large model a
// few entries of each row of x are tens of times the size of the others, and a scale that holds
// them would round the others away. So a row's largest entries, its *outliers*, stay floats.

constexpr int outliers = 4;

// Without their signs, floats are ordered as their bits are, with infinity and NaN on top.
inline std::int32_t size_of(float x) { return load_word(&x) & 0x7fffffff; }

inline std::int32_t largest_size(const float* x, Size n) {
  std::int32_t largest = 0;
  for (Size i = 0; i < n; ++i) largest = std::max(largest, size_of(x[i]));
  return largest;
}

// Rounds n floats to multiples of `scale`. Returns the sum of those integers.
inline std::int32_t round_row(const float* __restrict x, Size n, float scale,
                              std::int8_t* __restrict out) {
  constexpr float rounder = 1.5f * (1 << 23);  // adding it leaves an integer in the low bits
  const float factor = scale > 1e-32f ? 1 / scale : 0.f;
  std::int32_t sum = 0;
  for (Size i = 0; i < n; ++i) {
    const float shifted = x[i] * factor + rounder;
    const std::int32_t integer = load_word(&shifted) - load_word(&rounder);
    out[i] = std::int8_t(integer);
    sum += integer;
  }
  return sum;
}

// Rounds weights [R, n] into `out`, whose rows end in zeros up to a multiple of 8, and scales [R].
// A row that is not finite gets the scale NaN, so that its results are not finite either.
void round_weights(View<float> weights, View<std::int8_t> out, View<float> scales, int threads) {
  const Size n = weights.columns;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size r = 0; r < weights.rows; ++r) {
    const float* row = weights.row(0, r);
    const std::int32_t size = largest_size(row, n);
    float largest;
    std::memcpy(&largest, &size, sizeof largest);
    scales.data[r] = std::isfinite(largest) ? largest / 127 : NAN;
    round_row(row, n, scales.data[r], out.row(0, r));
    std::fill(out.row(0, r) + n, out.row(0, r + 1), 0);
  }
}

// What a product needs to know of a rounded row of x, besides its integers.
struct RoundedRow {
  float scale;
  // What the 128 that is added to each weight adds to the integers' sums, and to the outliers'.
  std::int32_t excess;
  float outlier_excess;
  float values[outliers];
  // Where each outlier's weights are in a strip: the offset of their words, and their bit there.
  std::int32_t offsets[outliers], shifts[outliers];
};

// The sum of each lane and its neighbour.
template <int... lane>
inline Floats add_neighbours(Floats x, std::integer_sequence<int, lane...>) {
  return x + shuffle<(lane ^ 1)...>(x, x);
}

// Of the four entries whose products `Int8` adds in 16 bits, the largest total of the positive ones
// or of the negative ones. x has two parts of `half` entries, and then a vector of zeros.
inline float largest_of_four(const float* x, Size half) {
  Floats top = {};
  for (Size i = 0; i < half; i += lanes)
    for (const float sign : {1.f, -1.f}) {
      const Floats first = sign * load(x + i), second = sign * load(x + half + i);
      const Floats two = larger(first, Floats{}) + larger(second, Floats{});
      top = larger(top, add_neighbours(two, std::make_integer_sequence<int, lanes>()));
    }
  return max_of(top);
}

// Rounds n floats into `out`, but for their outliers. Of equal entries, the first is the outlier.
inline RoundedRow round_input(const float* given, Size n, std::int8_t* out) {
  constexpr Size run = 64;
  const Size runs = (n + run - 1) / run + 1;  // the last has only zeros
  float* const x = reinterpret_cast<float*>(scratch((run + 1) * runs * word));
  std::int32_t* const sizes = reinterpret_cast<std::int32_t*>(x + run * runs);  // of each run
  std::fill(std::copy_n(given, n, x), x + run * runs, 0.f);
  for (Size i = 0; i < runs; ++i) sizes[i] = largest_size(x + i * run, run);

  RoundedRow row = {};
  for (int o = 0; o < outliers; ++o) {
    const Size best = std::max_element(sizes, sizes + runs) - sizes;
    Size at = best * run;
    while (size_of(x[at]) != sizes[best]) ++at;
    row.values[o] = std::exchange(x[at], 0.f);
    row.outlier_excess += 128 * row.values[o];
    row.offsets[o] = at / word * sizeof(Ints), row.shifts[o] = at % word * 8;
    sizes[best] = largest_size(x + best * run, run);
  }

  // Rounding four entries adds at most 2 to their total, and 128 times 255 fits in 16 bits.
  row.scale = largest_of_four(x, round_up(n, 8) / 2) / 126;
  if (!std::isfinite(row.values[0])) row.scale = NAN;
  row.excess = 128 * round_row(x, n, row.scale, out);
  return row;
}

// As `linear` for one member, with the strips and the `scales` of what `round_weights` wrote.
void linear_int8(View<float> x, View<std::int8_t> weights, View<float> scales, View<float> bias,
                 View<float> out, bool relu, bool add, int threads) {
  const Size inputs = weights.columns / lanes;
  std::vector<std::int8_t> bytes(x.rows * inputs);
  const View<std::int8_t> integers = {bytes.data(), 1, x.rows, inputs, 0};
  std::vector<RoundedRow> rows(x.rows);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size r = 0; r < x.rows; ++r)
    rows[r] = round_input(x.row(0, r), x.columns, integers.row(0, r));

  const auto take = [=, rows = rows.data()](const Place& at, Ints sums) {
    const RoundedRow& row = rows[at.row];
    Floats y = __builtin_convertvector(sums - row.excess, Floats) * row.scale - row.outlier_excess;
    for (int o = 0; o < outliers; ++o) {
      const Ints own = load_words(at.strip + row.offsets[o]) >> row.shifts[o] & 255;
      y += row.values[o] * __builtin_convertvector(own, Floats);
    }
    y *= load(scales.data + at.column, at.count);
    finish(y, bias.data + at.column, out.row(0, at.row) + at.column, at.count, relu, add);
  };
  multiply_all<Int8>(integers, weights, bias.columns, out, threads, take);
}
