// Layer normalisation and attention. Included by decoder.cpp for each instruction set.

inline float dot(const float* a, const float* b, Size n) {
  Floats sums = {};
  const Size whole = n - n % lanes;
  for (Size i = 0; i < whole; i += lanes) sums += load(a + i) * load(b + i);
  float sum = sum_of(sums);
  for (Size i = whole; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

// x and out [M, R, D], which may be the same array; gain and bias [M, 1, D].
void norm(View<float> x, View<float> gain, View<float> bias, View<float> out, float epsilon,
          int threads) {
  const Size n = x.columns;
  const std::vector<float> ones(n, 1.f);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Size job = 0; job < x.members * x.rows; ++job) {
    const Size member = job / x.rows, r = job % x.rows;
    const float *from = x.row(member, r), *g = gain.row(member, 0), *b = bias.row(member, 0);
    float* to = out.row(member, r);
    const float mean = dot(from, ones.data(), n) / n;
    for (Size i = 0; i < n; ++i) to[i] = from[i] - mean;
    const float scale = 1.f / std::sqrt(dot(to, to, n) / n + epsilon);
    for (Size i = 0; i < n; ++i) to[i] = to[i] * scale * g[i] + b[i];
  }
}

// One head of one row: `seen` points at `count` slots, each a key and then a value of `width`.
// The usual head sizes are `fixed` at compile time, which unrolls the loops over a head.
template <Size fixed>
void attend_head(const float* query, const float* const* seen, Size count, Size offset, Size size,
                 Size width, float* weights, float* out) {
  if (fixed) size = fixed;
  const float scale = 1.f / std::sqrt(float(size));
  float top = -infinity;
  store(weights + count / lanes * lanes, splat(-infinity));
  for (Size t = 0; t < count; ++t) {
    weights[t] = dot(query + offset, seen[t] + offset, size) * scale;
    top = weights[t] > top ? weights[t] : top;
  }
  Floats mass = {};
  for (Size t = 0; t < count; t += lanes) {
    const Floats e = exponential(load(weights + t) - top);
    store(weights + t, e);
    mass += e;
  }
  const float share = 1.f / sum_of(mass);

  Size i = offset;
  for (; i + 2 * lanes <= offset + size; i += 2 * lanes) {
    Floats low = {}, high = {};
    for (Size t = 0; t < count; ++t) {
      low += weights[t] * load(seen[t] + width + i);
      high += weights[t] * load(seen[t] + width + i + lanes);
    }
    store(out + i, low * share);
    store(out + i + lanes, high * share);
  }
  for (; i < offset + size; ++i) {
    float sum = 0;
    for (Size t = 0; t < count; ++t) sum += weights[t] * seen[t][width + i];
    out[i] = sum * share;
  }
}

// Row r of query [M, R, D] attends to the slots of memory [M, slots, 2 D] that slots [R, T] lists
// for it; -1 lists nothing. So rows share keys and values, and nothing is copied or reordered.
void attend(View<float> query, View<float> memory, View<std::int32_t> slots, View<float> out,
            Size heads, int threads) {
  const Size width = query.columns, size = width / heads;
  const auto head = size == 32    ? attend_head<32>
                    : size == 64  ? attend_head<64>
                    : size == 128 ? attend_head<128>
                                  : attend_head<0>;
#pragma omp parallel num_threads(threads)
  {
    std::vector<const float*> seen(slots.columns);
    std::vector<float> weights(slots.columns + lanes);
#pragma omp for schedule(static)
    for (Size job = 0; job < query.members * query.rows; ++job) {
      const Size member = job / query.rows, r = job % query.rows;
      Size count = 0;
      for (Size t = 0; t < slots.columns; ++t)
        if (const Size slot = slots.row(0, r)[t]; slot >= 0)
          seen[count++] = memory.row(member, slot);
      for (Size offset = 0; offset < width; offset += size)
        head(query.row(member, r), seen.data(), count, offset, size, width, weights.data(),
             out.row(member, r));
    }
  }
}
