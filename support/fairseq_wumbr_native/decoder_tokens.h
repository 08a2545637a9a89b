// From logits to the next tokens. Included by decoder.cpp for each instruction set.
// `logits` is [members, rows, columns], with columns padded to a multiple of `span`. It is
// overwritten. TorchOps in decoding/torch_ops.py is the plain statement of what happens here.

constexpr Size span = 64;

// Turns x into log-softmax(x / temperature) + offset. False if x holds NaN or infinity.
inline bool log_softmax(float* x, Size columns, float offset, const Rules& rules) {
  std::fill(x + rules.vocabulary, x + columns, -infinity);
  const float top = max_of(x, columns), scale = 1.f / rules.temperature;
  Floats mass = {};
  for (Size i = 0; i < columns; i += lanes) mass += exponential((load(x + i) - top) * scale);
  const float log_mass = std::log(sum_of(mass));
  offset -= log_mass;
  for (Size i = 0; i < columns; i += lanes) store(x + i, (load(x + i) - top) * scale + offset);
  return std::isfinite(log_mass);
}

// Leaves only the token limits[0], unless that is padding, and otherwise bans the other limits.
inline void restrict_row(float* x, Size columns, const Size* limits, Size count, Size pad) {
  if (limits[0] == pad) {
    for (Size i = 1; i < count; ++i) x[limits[i]] = -infinity;
    return;
  }
  const float forced = x[limits[0]];
  std::fill(x, x + columns, -infinity);
  x[limits[0]] = forced;
}

// The log of the members' mean probability, under the rules, in the first member's row.
inline float* log_probabilities(const View<float>& logits, Size row, const Rules& rules,
                                const Limits& limits) {
  float* const x = logits.row(0, row);
  bool finite = true;
  for (Size m = 0; m < logits.members; ++m)
    finite &= log_softmax(logits.row(m, row), logits.columns, rules.log_shares[m], rules);
  if (logits.members > 1) {
    for (Size i = 0; i < logits.columns; i += lanes) {
      Floats top = load(x + i), mass = {};
      for (Size m = 1; m < logits.members; ++m) top = larger(top, load(logits.row(m, row) + i));
      for (Size m = 0; m < logits.members; ++m)
        mass += exponential(load(logits.row(m, row) + i) - top);
      store(x + i, top + logarithm(mass));
    }
    std::fill(x + rules.vocabulary, x + logits.columns, -infinity);
  }
  const float end = finite && rules.may_end ? x[rules.eos] : -infinity;
  if (rules.must_end || !finite) std::fill(x, x + logits.columns, -infinity);
  x[rules.pad] = -infinity;
  x[rules.unk] -= rules.unk_penalty;
  x[rules.eos] = end;
  if (limits) restrict_row(x, logits.columns, limits->row(0, row), limits->columns, rules.pad);
  return x;
}

// The lowest log-probability that may be sampled. The best token, at `top`, always may.
inline float truncation(const float* x, float top, const Rules& rules, std::vector<float>& heap) {
  const float floor = std::min(top, std::log(rules.epsilon));
  if (rules.top_k <= 0 && rules.top_p <= 0) return floor;
  // The answer is nearly always among the few best tokens, so look there first.
  for (const float lowest : {std::max(floor, top - 8), floor}) {
    heap.clear();
    for (Size i = 0; i < rules.vocabulary; ++i)
      if (x[i] >= lowest) heap.push_back(x[i]);
    std::make_heap(heap.begin(), heap.end());
    double mass = 0;
    for (Size taken = 1; !heap.empty(); ++taken) {
      mass += std::exp(heap.front());
      if (rules.top_p > 0 ? mass >= rules.top_p : taken == rules.top_k) return heap.front();
      std::pop_heap(heap.begin(), heap.end());
      heap.pop_back();
    }
  }
  return floor;
}

// The index at which the running sum of `masses` passes `target`, which is reduced by the mass
// before it. If rounding leaves the sum short, the last index that has any mass.
inline Size locate(const float* masses, Size n, double& target) {
  Size last = 0;
  for (Size i = 0; i < n; ++i) {
    if (masses[i] > target) return i;
    if (masses[i] > 0) last = i;
    target -= masses[i];
  }
  target = infinity;
  return last;
}

// Sample a draws its token from row rows[a] - first_row, by inverse CDF at uniform[a]. `rows` is
// sorted, and samples whose row is not in `logits` are left alone.
void draw(View<float> logits, Rules rules, Limits limits, Size first_row, View<Size> rows,
          View<float> uniform, View<Size> tokens, View<float> scores, int threads) {
  const Size *begin = rows.data, *end = begin + rows.columns, spans = logits.columns / span;
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> masses(logits.columns), span_masses(spans), heap;
#pragma omp for schedule(static)
    for (Size r = 0; r < logits.rows; ++r) {
      const float* x = log_probabilities(logits, r, rules, limits);
      const float top = max_of(x, logits.columns), lowest = truncation(x, top, rules, heap);
      double total = 0;
      for (Size s = 0; s < spans; ++s) {
        Floats mass = {};
        for (Size i = s * span; i < (s + 1) * span; i += lanes) {
          const Floats p = load(x + i) >= lowest ? exponential(load(x + i) - top) : Floats{};
          store(masses.data() + i, p);
          mass += p;
        }
        total += span_masses[s] = sum_of(mass);
      }
      const auto samples = std::equal_range(begin, end, first_row + r);
      for (Size a = samples.first - begin; a < samples.second - begin; ++a) {
        double target = uniform.data[a] * total;
        const Size start = locate(span_masses.data(), spans, target) * span;
        const Size token = start + locate(masses.data() + start, span, target);
        tokens.data[a] = top > -infinity ? token : rules.eos;
        scores.data[a] = x[tokens.data[a]];
      }
    }
  }
}

struct Candidate {
  float score;
  Size index;

  // "Less" is better, so a heap has the worst on top and sorting puts the best first.
  bool operator<(const Candidate& other) const {
    return score != other.score ? score > other.score : index < other.index;
  }
};

// The best continuations of each sentence's beams, whose scores so far are totals [S, K].
// scores and indices are [S, C], best first; an index is beam * vocabulary + token.
void extend(View<float> logits, Rules rules, Limits limits, View<float> totals, View<float> scores,
            View<Size> indices, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (Size s = 0; s < totals.rows; ++s) {
    std::vector<Candidate> best(scores.columns, {-infinity, 0});
    for (Size beam = 0; beam < totals.columns; ++beam) {
      const float total = totals.row(0, s)[beam];
      const float* x = log_probabilities(logits, s * totals.columns + beam, rules, limits);
      for (Size start = 0; start < logits.columns; start += span) {
        if (!(max_of(x + start, span) + total > best.front().score)) continue;
        for (Size i = start; i < start + span; ++i) {
          if (!(x[i] + total > best.front().score)) continue;
          std::pop_heap(best.begin(), best.end());
          best.back() = {x[i] + total, beam * rules.vocabulary + i};
          std::push_heap(best.begin(), best.end());
        }
      }
    }
    std::sort_heap(best.begin(), best.end());
    for (Size c = 0; c < scores.columns; ++c) {
      scores.row(0, s)[c] = best[c].score;
      indices.row(0, s)[c] = best[c].index;
    }
  }
}
