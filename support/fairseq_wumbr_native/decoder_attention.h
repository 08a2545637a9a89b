// Attention to a row's own prefix, and to its source. Included by decoder.cpp for each instruction
// set.

// The products of one head's query with `lanes` keys, which start at `keys` plus each of `seen`.
// The usual head sizes are `fixed` at compile time, which unrolls the loops over a head.
template <Size fixed>
inline Floats products(const float* query, const float* keys, const Size* seen, Size size) {
  if constexpr (fixed == 0) {
    Floats result = {};
    for (int t = 0; t < lanes; ++t) result[t] = dot(query, keys + seen[t], size);
    return result;
  } else {
    Floats sums[lanes];
#pragma GCC unroll 16
    for (int t = 0; t < lanes; ++t) {
      sums[t] = Floats{};
#pragma GCC unroll 8
      for (Size i = 0; i < fixed; i += lanes) sums[t] += load(query + i) * load(keys + seen[t] + i);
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

// Attention for one row. `seen` has the offsets of `count` slots in `keys` and `values`, and is
// padded with copies to a multiple of `lanes`. `weights` and `shares` are scratch space: for each
// head, the former has that padded length and the latter one float.
// All heads finish a step before any starts the next, so that the processor can overlap them.
template <Size fixed>
void attend_row(const float* query, const float* keys, const float* values, const Size* seen,
                Size count, Size heads, Size width, float* weights, float* shares, float* out) {
  const Size size = fixed ? fixed : width / heads, room = round_up(count, lanes);
  const float scale = 1.f / std::sqrt(float(size));
  for (Size t = 0; t < count; t += lanes)
    for (Size h = 0; h < heads; ++h)
      store(weights + h * room + t,
            products<fixed>(query + h * size, keys + h * size, seen + t, size) * scale);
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
          sums[v] += own[v * lanes / fixed * room + t] * load(values + seen[t] + i + v * lanes);
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v)
        store(out + i + v * lanes, sums[v] * shares[(i + v * lanes) / fixed]);
    }
  }
  for (Size h = i / size; h < heads; ++h) {
    const Size first = h * size, last = first + size;
    std::fill(out + first, out + last, 0.f);
    for (Size t = 0; t < count; ++t)
      for (Size j = first; j < last; ++j) out[j] += weights[h * room + t] * values[seen[t] + j];
    for (Size j = first; j < last; ++j) out[j] *= shares[h];
  }
}

// Row r of query [M, R, D] attends to the slots of keys and values [M, slots, D] that slots [R, T]
// lists for it. So rows share keys and values, and nothing is copied or reordered.
void attend_to_prefix(View<float> query, View<float> keys, View<float> values,
                      View<std::int32_t> slots, View<float> out, Size heads, int threads) {
  const Size width = query.columns, size = width / heads;
  const auto row = size == 32    ? attend_row<32>
                   : size == 64  ? attend_row<64>
                   : size == 128 ? attend_row<128>
                                 : attend_row<0>;
#pragma omp parallel num_threads(threads)
  {
    std::vector<Size> seen(round_up(slots.columns, lanes));
    std::vector<float> weights(heads * seen.size()), shares(heads);
#pragma omp for schedule(static)
    for (Size job = 0; job < query.members * query.rows; ++job) {
      const Size member = job / query.rows, r = job % query.rows;
      for (Size t = 0; t < Size(seen.size()); ++t)
        seen[t] = width * slots.row(0, r)[std::min(t, slots.columns - 1)];
      row(query.row(member, r), keys.row(member, 0), values.row(member, 0), seen.data(),
          slots.columns, heads, width, weights.data(), shares.data(), out.row(member, r));
    }
  }
}

// All the rows of a sentence attend to the same source, so their attention is two matrix products.
// For those, each head's keys and then its values are kept as strips, one sentence after another.
struct SourceLayout {
  const Size* lengths;
  Size sentences, heads, size, padded_size;
  std::vector<Size> starts;  // of each sentence, in tokens that are padded to whole strips

  SourceLayout(View<Size> given, Size heads, Size width)
      : lengths(given.data), sentences(given.columns), heads(heads), size(width / heads),
        padded_size(round_up(size, lanes)), starts(sentences + 1) {
    for (Size s = 0; s < sentences; ++s) starts[s + 1] = starts[s] + round_up(lengths[s], lanes);
  }

  Size room(Size s) const { return starts[s + 1] - starts[s]; }
  Size keys(Size s, Size head) const { return (starts[s] * heads + head * room(s)) * token(); }
  Size values(Size s, Size head) const { return keys(s, head) + room(s) * size; }
  Size token() const { return size + padded_size; }
};

// The number of floats that `arrange_source` writes for each member.
Size source_size(View<Size> lengths, Size heads, Size width) {
  const SourceLayout layout(lengths, heads, width);
  return layout.starts.back() * heads * layout.token();
}

// Makes strips of keys and values [M, tokens, D], for sentences with these lengths [B].
void arrange_source(View<float> keys, View<float> values, View<Size> lengths, View<float> out,
                    Size heads, int threads) {
  const SourceLayout layout(lengths, heads, keys.columns);
  const Size size = layout.size;
  std::vector<Size> firsts(layout.sentences);
  std::exclusive_scan(lengths.data, lengths.data + layout.sentences, firsts.begin(), Size(0));
#pragma omp parallel for collapse(3) schedule(static) num_threads(threads)
  for (Size member = 0; member < keys.members; ++member)
    for (Size s = 0; s < layout.sentences; ++s)
      for (Size h = 0; h < heads; ++h) {
        const Size length = lengths.data[s];
        float* to = out.row(member, 0) + layout.keys(s, h);
        for (Size t = 0; t < length; t += lanes)
          make_strip(bytes_of(keys.row(member, firsts[s] + t) + h * size), keys.columns * word,
                     length - t, size, reinterpret_cast<char*>(to + t * size));
        to = out.row(member, 0) + layout.values(s, h);
        for (Size t = 0; t < length; ++t)
          for (Size i = 0; i < size; i += lanes)
            store(to + i * length + t * lanes,
                  load(values.row(member, firsts[s] + t) + h * size + i, size - i));
      }
}

// Multiplies `rows` rows by strips for `columns` columns, and calls take(row, column, sums).
template <class Take>
inline void multiply_strips(Tile tile, Size rows, Size columns, Take take) {
  Floats sums[Float32::tile_rows * tile_vectors];
  for (Size column = 0; column < columns;) {
    const Size vectors = columns - column > (tile_vectors - 1) * lanes ? tile_vectors : 1;
    // Strips are read in the order in which they are stored, so fetch those that come next.
    tile.upcoming = tile.strips + 2 * vectors * tile.strip_bytes;
    tile.upcoming_step = vectors * sizeof(Floats);
    if (vectors == 1) multiply<Float32, 1>(tile, rows, sums);
    else multiply<Float32, tile_vectors>(tile, rows, sums);
    for (Size r = 0; r < rows; ++r)
      for (Size v = 0; v < vectors; ++v) take(r, column + v * lanes, sums[r * vectors + v]);
    tile.strips += vectors * tile.strip_bytes;
    column += vectors * lanes;
  }
}

// Row r of query [M, R, D] attends to the source that sentences [R] names, which is sorted.
// `source` is from `arrange_source`.
void attend_to_source(View<float> query, View<float> source, View<Size> lengths,
                      View<Size> sentences, View<float> out, Size heads, int threads) {
  const SourceLayout layout(lengths, heads, query.columns);
  const Size size = layout.size, *const begin = sentences.data, *const end = begin + query.rows;
  const float scale = 1.f / std::sqrt(float(size));
#pragma omp parallel for collapse(3) schedule(dynamic, 4) num_threads(threads)
  for (Size member = 0; member < query.members; ++member)
    for (Size s = 0; s < layout.sentences; ++s)
      for (Size h = 0; h < heads; ++h) {
        const Size length = lengths.data[s], room = layout.room(s);
        const float* const keys = source.row(member, 0) + layout.keys(s, h);
        const float* const values = source.row(member, 0) + layout.values(s, h);
        float* const weights = reinterpret_cast<float*>(scratch(Float32::tile_rows * room * word));
        const auto [first, last] = std::equal_range(begin, end, s);

        for (Size top = first - begin; top < last - begin; top += Float32::tile_rows) {
          const Size rows = std::min<Size>(Float32::tile_rows, last - begin - top);
          const Tile scores = {bytes_of(query.row(member, top) + h * size), query.columns * word,
                               bytes_of(keys), size * lanes * word, size};
          multiply_strips(scores, rows, length, [&](Size r, Size t, Floats sums) {
            store(weights + r * room + t, sums * scale);
          });
          float shares[Float32::tile_rows];
          for (Size r = 0; r < rows; ++r) shares[r] = soften(weights + r * room, length);
          const Tile context = {bytes_of(weights), room * word, bytes_of(values),
                                length * lanes * word, length};
          multiply_strips(context, rows, size, [&](Size r, Size i, Floats sums) {
            store(out.row(member, top + r) + h * size + i, sums * shares[r], size - i);
          });
        }
      }
}
