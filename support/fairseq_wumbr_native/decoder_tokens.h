// From logits to the next tokens. Included by decoder.cpp for each instruction set.
// TorchOps in decoding/torch_ops.py does the same in plain PyTorch, and is easier to read.

// The lowest log-probability that may be sampled. The best token always may.
inline float truncation(Distribution& next, const Rules& rules, std::vector<float>& heap) {
  const float top = next.top(), floor = std::min(top, std::log(rules.epsilon));
  if (rules.top_k <= 0 && rules.top_p <= 0) return floor;
  // The answer is nearly always among the few best tokens, so look there first.
  for (const float lowest : {std::max(floor, top - 8), floor}) {
    heap.clear();
    next.visit_above([&] { return lowest; },
                     [&](Size token, float value) {
                       if (value >= lowest && token < rules.vocabulary) heap.push_back(value);
                     });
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
  const Size *begin = rows.data, *end = begin + rows.columns;
  const bool truncates = rules.top_k > 0 || rules.top_p > 0 || rules.epsilon > 0;
#pragma omp parallel num_threads(threads)
  {
    Distribution next(logits, rules, limits);
    const std::vector<float>& masses = next.span_masses();
    std::vector<float> heap;
#pragma omp for schedule(static)
    for (Size r = 0; r < logits.rows; ++r) {
      next.read(r);
      const float lowest = truncates ? truncation(next, rules, heap) : -infinity;
      if (truncates) next.truncate(lowest);
      const double total = std::accumulate(masses.begin(), masses.end(), 0.0);
      const auto samples = std::equal_range(begin, end, first_row + r);
      for (Size a = samples.first - begin; a < samples.second - begin; ++a) {
        double target = uniform.data[a] * total;
        const Size s = locate(masses.data(), masses.size(), target);
        float within[span];
        next.token_masses(s, lowest, within);
        const Size token = total > 0 ? s * span + locate(within, span, target) : rules.eos;
        tokens.data[a] = token;
        scores.data[a] = next.values(token / span)[token % span];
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
    Distribution next(logits, rules, limits);
    std::vector<Candidate> best(scores.columns, {-infinity, 0});
    for (Size beam = 0; beam < totals.columns; ++beam) {
      const float total = totals.row(0, s)[beam];
      if (total == -infinity) continue;
      next.read(s * totals.columns + beam);
      // Tokens below this cannot enter the heap. The margin allows generously for rounding.
      const auto lowest = [&] {
        const float worst = best.front().score;
        return worst - total - 1e-5f * (std::abs(worst) + std::abs(total));
      };
      next.visit_above(lowest, [&](Size token, float value) {
        if (!(value + total > best.front().score)) return;
        std::pop_heap(best.begin(), best.end());
        best.back() = {value + total, beam * rules.vocabulary + token};
        std::push_heap(best.begin(), best.end());
      });
    }
    std::sort_heap(best.begin(), best.end());
    for (Size c = 0; c < scores.columns; ++c) {
      scores.row(0, s)[c] = best[c].score;
      indices.row(0, s)[c] = best[c].index;
    }
  }
}
