// A row's distribution over the next token. Included by decoder.cpp for each instruction set.
//
// Few tokens of a row ever matter. So one pass sums the probability of each `span` of tokens, and
// log-probabilities are computed only in the spans whose sum is large enough to hold such a token.

constexpr Size span = 64;

// The log of the members' mean probability (the paper's token-level combination), after the
// search's constraints in `rules`. `logits` is [members, rows, columns], with columns padded to a
// multiple of `span`, and is overwritten.
class Distribution {
 public:
  Distribution(const View<float>& logits, const Rules& rules, const Limits& limits)
      : logits(logits), rules(rules), limits(limits), spans(logits.columns / span),
        scale(1.f / rules.temperature), tops(logits.members), offsets(logits.members),
        masses(spans), member_masses(spans), ready(spans) {}

  void read(Size index) {
    row = index;
    unit = 0;
    finite = true;
    std::fill(masses.begin(), masses.end(), 0.f);
    std::fill(ready.begin(), ready.end(), false);
    for (Size member = 0; member < logits.members; ++member) add_member(member);
    listed = limits ? limits->row(0, row) : nullptr;
    forced = listed && listed[0] != rules.pad;
    if (rules.must_end || forced || !finite) return weigh_all();

    for (const Size token : {rules.pad, rules.unk, rules.eos}) weigh(token / span);
    for (Size i = 1; listed && i < limits->columns; ++i) weigh(listed[i] / span);
    // The constraints may leave masses too small or too large for a float. Then rescale them.
    const float most = heaviest();
    if (!(most > 1e-10f && most < 2)) weigh_all();
  }

  // The log-probabilities of span s.
  const float* values(Size s) {
    float* const x = logits.row(0, row) + s * span;
    if (ready[s]) return x;
    ready[s] = true;
    for (Size i = 0; i < span; i += lanes) store(x + i, mixed(s * span + i));
    apply_rules(x, s * span);
    return x;
  }

  // Calls visit(token, log-probability), in order, for every token at or above `lowest()`, and
  // perhaps for others. A visit may raise that limit.
  template <class Lowest, class Visit>
  void visit_above(Lowest lowest, Visit visit) {
    float needed = mass_needed(lowest());
    for (Size s = 0; s < spans; ++s) {
      if (masses[s] < needed) continue;
      const float* x = values(s);
      for (Size start = 0; start < span; start += lanes) {
        if (max_of(load(x + start)) < lowest()) continue;
        for (Size i = start; i < start + lanes; ++i) visit(s * span + i, x[i]);
      }
      needed = mass_needed(lowest());
    }
  }

  // The highest log-probability. Its span must have at least 1 / `span` of the largest span mass.
  float top() {
    float best = -infinity;
    const float needed = heaviest() * (0.99f / span);
    for (Size s = 0; s < spans; ++s)
      if (masses[s] >= needed) best = std::max(best, max_of(values(s), span));
    return best;
  }

  // Sets the mass of every token below `lowest` to 0.
  void truncate(float lowest) {
    const float needed = mass_needed(lowest);
    float weights[span];
    for (Size s = 0; s < spans; ++s)
      masses[s] = masses[s] < needed ? 0.f : token_masses(s, lowest, weights);
  }

  // Writes the masses of the tokens of span s, with 0 below `lowest`. Returns their sum.
  float token_masses(Size s, float lowest, float* out) {
    const float* x = values(s);
    Floats sum = {};
    for (Size i = 0; i < span; i += lanes) {
      const Floats mass = load(x + i) >= lowest ? exponential(load(x + i) - unit) : Floats{};
      store(out + i, mass);
      sum += mass;
    }
    return sum_of(sum);
  }

  const std::vector<float>& span_masses() const { return masses; }

 private:
  void add_member(Size member) {
    float* const x = logits.row(member, row);
    std::fill(x + rules.vocabulary, x + logits.columns, -infinity);
    const float top = tops[member] = max_of(x, logits.columns), factor = scale;
    Floats total = {};
    for (Size s = 0; s < spans; ++s) {
      Floats sum = {};
#pragma GCC unroll 16
      for (Size i = 0; i < span; i += lanes) {
        const Floats mass = exponential((load(x + s * span + i) - top) * factor);
        total += mass;
        sum += mass;
      }
      member_masses[s] = sum_of(sum);
    }
    const float log_total = std::log(sum_of(total));
    finite &= std::isfinite(log_total);
    offsets[member] = rules.log_shares[member] - log_total;
    const float share = std::exp(offsets[member]);
    for (Size s = 0; s < spans; ++s) masses[s] += share * member_masses[s];
  }

  // A member's log-probabilities of the tokens from `first` on, plus the log of its weight.
  Floats weighted(Size member, Size first) const {
    return (load(logits.row(member, row) + first) - tops[member]) * scale + offsets[member];
  }

  Floats mixed(Size first) const {
    Floats top = weighted(0, first), mass = {};
    if (logits.members == 1) return top;
    for (Size m = 1; m < logits.members; ++m) top = larger(top, weighted(m, first));
    for (Size m = 0; m < logits.members; ++m) mass += exponential(weighted(m, first) - top);
    return top + logarithm(mass);
  }

  // Applies the search's constraints to the span x, which begins at the token `first`.
  void apply_rules(float* x, Size first) const {
    float elsewhere = 0;
    const auto at = [&](Size token) -> float& {
      return token >= first && token < first + span ? x[token - first] : elsewhere;
    };
    const auto keep_only = [&](Size token) {
      const float kept = at(token);
      std::fill(x, x + span, -infinity);
      at(token) = kept;
    };
    for (Size token = std::max(first, rules.vocabulary); token < first + span; ++token)
      at(token) = -infinity;
    if (rules.must_end || !finite) keep_only(rules.eos);
    if (!rules.may_end || !finite) at(rules.eos) = -infinity;
    at(rules.pad) = -infinity;
    at(rules.unk) -= rules.unk_penalty;
    if (forced) keep_only(listed[0]);
    for (Size i = 1; listed && !forced && i < limits->columns; ++i) at(listed[i]) = -infinity;
  }

  // Sums a span again, after the constraints. If they raised a token above `unit`, it is infinite.
  void weigh(Size s) {
    if (ready[s]) return;
    float weights[span];
    const bool raised = max_of(values(s), span) > unit + 0.5f;
    masses[s] = raised ? infinity : token_masses(s, -infinity, weights);
  }

  // Sums every span again, with the best token as the unit.
  void weigh_all() {
    unit = std::numeric_limits<float>::lowest();
    for (Size s = 0; s < spans; ++s) unit = std::max(unit, max_of(values(s), span));
    float weights[span];
    for (Size s = 0; s < spans; ++s) masses[s] = token_masses(s, -infinity, weights);
  }

  float heaviest() const { return *std::max_element(masses.begin(), masses.end()); }

  // The least mass of a span that holds a token at `lowest`, with margins for rounding
  // and underflow.
  float mass_needed(float lowest) const {
    return lowest - unit > -60 ? 0.99f * std::exp(lowest - unit) : 0.f;
  }

  const View<float>& logits;
  const Rules& rules;
  const Limits& limits;
  const Size spans;
  const float scale;
  // The state of the row that was read last. A mass is a probability divided by e^unit.
  std::vector<float> tops, offsets, masses, member_masses;
  std::vector<char> ready;
  const Size* listed = nullptr;
  Size row = 0;
  float unit = 0;
  bool finite = true, forced = false;
};
