// Layer normalisation and attention. Included by decoder.cpp for each instruction set.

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

// The products of one head's query with `lanes` keys, each at `offset` in a slot of `seen`.
// The usual head sizes are `fixed` at compile time, which unrolls the loops over a head.
template <Size fixed>
inline Floats products(const float* query, const float* const* seen, Size offset, Size size) {
  if constexpr (fixed == 0) {
    Floats result = {};
    for (int t = 0; t < lanes; ++t) result[t] = dot(query + offset, seen[t] + offset, size);
    return result;
  } else {
    Floats sums[lanes];
#pragma GCC unroll 16
    for (int t = 0; t < lanes; ++t) {
      sums[t] = Floats{};
#pragma GCC unroll 8
      for (Size i = 0; i < fixed; i += lanes)
        sums[t] += load(query + offset + i) * load(seen[t] + offset + i);
    }
    return sums_of(sums);
  }
}

// Turns a head's `count` scores into e^(score - their maximum). Returns 1 over their sum.
inline float soften(float* weights, Size count) {
  Ints lane = {};
  for (int i = 0; i < lanes; ++i) lane[i] = i;
  Floats tops = splat(-infinity), mass = {};
  for (Size t = 0; t < count; t += lanes) {
    const Floats scores = lane < std::int32_t(count - t) ? load(weights + t) : splat(-infinity);
    store(weights + t, scores);
    tops = larger(scores, tops);
  }
  const float top = max_of(tops);
  for (Size t = 0; t < count; t += lanes) {
    const Floats e = exponential(load(weights + t) - top);
    store(weights + t, e);
    mass += e;
  }
  return 1.f / sum_of(mass);
}

// Attention for one row. `seen` points at `count` slots, each a key and then a value of `width`
// floats, and is padded with copies to a multiple of `lanes`. `weights` and `shares` are scratch
// space: for each head, the former has that padded length and the latter one float.
// All heads finish a step before any starts the next, so that the processor can overlap them.
template <Size fixed>
void attend_row(const float* query, const float* const* seen, Size count, Size heads, Size width,
                float* weights, float* shares, float* out) {
  const Size size = fixed ? fixed : width / heads, room = round_up(count, lanes);
  const float scale = 1.f / std::sqrt(float(size));
  for (Size t = 0; t < count; t += lanes)
    for (Size h = 0; h < heads; ++h)
      store(weights + h * room + t, products<fixed>(query, seen + t, h * size, size) * scale);
  for (Size h = 0; h < heads; ++h) shares[h] = soften(weights + h * room, count);

  // Eight running sums at a time keep the processor busy. They may belong to several heads.
  constexpr int vectors = 8;
  Size i = 0;
  if constexpr (fixed > 0) {
    for (; i + vectors * lanes <= width; i += vectors * lanes) {
      Floats sums[vectors] = {};
      const float* own = weights + i / fixed * room;
      for (Size t = 0; t < count; ++t)
#pragma GCC unroll 8
        for (int v = 0; v < vectors; ++v)
          sums[v] += own[v * lanes / fixed * room + t] * load(seen[t] + width + i + v * lanes);
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v)
        store(out + i + v * lanes, sums[v] * shares[(i + v * lanes) / fixed]);
    }
  }
  for (Size h = i / size; h < heads; ++h) {
    const Size first = h * size, last = first + size;
    std::fill(out + first, out + last, 0.f);
    for (Size t = 0; t < count; ++t)
      for (Size j = first; j < last; ++j) out[j] += weights[h * room + t] * seen[t][width + j];
    for (Size j = first; j < last; ++j) out[j] *= shares[h];
  }
}

// Row r of query [M, R, D] attends to the slots of memory [M, slots, 2 D] that slots [R, T] lists
// for it; -1 lists nothing. So rows share keys and values, and nothing is copied or reordered.
void attend(View<float> query, View<float> memory, View<std::int32_t> slots, View<float> out,
            Size heads, int threads) {
  const Size width = query.columns, size = width / heads;
  const auto row = size == 32    ? attend_row<32>
                   : size == 64  ? attend_row<64>
                   : size == 128 ? attend_row<128>
                                 : attend_row<0>;
#pragma omp parallel num_threads(threads)
  {
    std::vector<const float*> seen(slots.columns + lanes);
    std::vector<float> weights(heads * seen.size()), shares(heads);
#pragma omp for schedule(static)
    for (Size job = 0; job < query.members * query.rows; ++job) {
      const Size member = job / query.rows, r = job % query.rows;
      Size count = 0;
      for (Size t = 0; t < slots.columns; ++t)
        if (const Size slot = slots.row(0, r)[t]; slot >= 0)
          seen[count++] = memory.row(member, slot);
      std::fill_n(seen.begin() + count, lanes, seen[0]);
      row(query.row(member, r), seen.data(), count, heads, width, weights.data(), shares.data(),
          out.row(member, r));
    }
  }
}
