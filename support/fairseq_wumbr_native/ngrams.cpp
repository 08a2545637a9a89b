// Sentence BLEU, chrF and chrF++ for all pairs of candidates and references, as in sacreBLEU,
// and the statistics of each candidate from which sacreBLEU makes corpus scores.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>

#include "ngrams_matches.h"
#include "ngrams_tokens.h"
#include "parallel.h"

namespace py = pybind11;

namespace ngrams {
namespace {

enum class Metric { BLEU_13A, BLEU_TOKENIZED, CHRF, CHRF_PLUS_PLUS };

constexpr int BLEU_ORDER = 4, CHRF_CHARACTER_ORDER = 6, CHRF_WORD_ORDER = 2;

// From this many pairs on, the threads share one comparison instead of taking one each.
constexpr size_t LARGE = 400 * 400;

bool is_bleu(Metric metric) { return metric == Metric::BLEU_13A || metric == Metric::BLEU_TOKENIZED; }

// A Python string's code points, readable without the GIL while the string is kept alive.
struct Borrowed {
    int kind;
    const void* data;
    size_t size;

    explicit Borrowed(const py::str& text) {
        if (!PyUnicode_Check(text.ptr())) throw py::type_error("hypotheses must be str");
        size = py::len(text);
        if (size > MOST) throw py::value_error("a text may have at most 65,535 characters");
        kind = PyUnicode_KIND(text.ptr());
        data = PyUnicode_DATA(text.ptr());
    }

    void copy_to(Text& text) const {
        text.resize(size);
        for (size_t i = 0; i < size; ++i) text[i] = PyUnicode_READ(kind, data, i);
    }
};

struct Comparison {
    std::vector<Borrowed> texts;  // the references, then the candidates unless they are the same
    size_t candidates, references;
    double* out;  // a row for each candidate

    size_t text_of(size_t candidate) const { return texts.size() - candidates + candidate; }
    bool large() const { return candidates * references >= LARGE; }
};

std::vector<Order> index(const Comparison& comparison, Metric metric, Signals& signals) {
    Corpus characters, words;
    Vocabulary vocabulary;
    Tokenizer13a tokenize;
    Text text;
    const auto add_word = [&](View word) { words.tokens.push_back(vocabulary.number(word)); };
    for (const Borrowed& borrowed : comparison.texts) {
        check_at(words.texts(), signals);
        borrowed.copy_to(text);
        if (metric == Metric::BLEU_13A) for_each_word(tokenize(text), add_word);
        if (metric == Metric::BLEU_TOKENIZED) for_each_word(text, add_word);
        if (metric == Metric::CHRF_PLUS_PLUS) for_each_chrf_word(text, add_word);
        if (!is_bleu(metric))
            for (char32_t c : text)
                if (!is_space(c)) characters.tokens.push_back(c);
        words.end_text();
        characters.end_text();
    }
    std::vector<Order> orders;
    if (is_bleu(metric)) add_orders(words, BLEU_ORDER, comparison.references, orders, signals);
    else add_orders(characters, CHRF_CHARACTER_ORDER, comparison.references, orders, signals);
    if (metric == Metric::CHRF_PLUS_PLUS)
        add_orders(words, CHRF_WORD_ORDER, comparison.references, orders, signals);
    return orders;
}

// Scores one candidate at a time against all references. Each thread has its own.
class Scorer {
  public:
    Scorer(const std::vector<Order>& orders, size_t references)
        : orders_(orders), references_(references), matches_(padded(references)),
          first_(references), second_(references), third_(references) {
        for (const Order& order : orders)
            for (size_t r = 0; r < references; ++r)
                reciprocals_.push_back(order.total(r) ? 1.0 / order.total(r) : 0.0);
    }

    // 100 × brevity penalty × the geometric mean of the precisions of the orders that the
    // candidate is long enough to have. The k-th order with no match counts 1 / 2^k of one.
    NGRAMS_VECTORISED void bleu(size_t text, double* scores) {
        const int length = orders_[0].total(text), orders = std::min(length, BLEU_ORDER);
        std::fill_n(scores, references_, 0.0);
        if (length == 0) return;
        double *product = first_.data(), *smoothed = second_.data(), totals = 1;
        for (int n = 0; n < orders; ++n) {
            orders_[n].match(text, matches_.data(), scratch_);
            totals *= orders_[n].total(text);
            for (size_t r = 0; r < references_; ++r) {
                const double matches = matches_[r];
                // With no word in common the product starts at 0, and stays there.
                smoothed[r] = n == 0 ? 1.0 : smoothed[r] * (matches > 0 ? 1.0 : 0.5);
                product[r] = n == 0 ? matches : product[r] * (matches > 0 ? matches : smoothed[r]);
            }
        }
        if (orders == BLEU_ORDER)
            for (size_t r = 0; r < references_; ++r)
                scores[r] = 100 * std::sqrt(std::sqrt(product[r] / totals));
        else
            for (size_t r = 0; r < references_; ++r)
                scores[r] = 100 * std::pow(product[r] / totals, 1.0 / orders);
        for (size_t r = 0; r < references_; ++r)
            if (const int wanted = orders_[0].total(r); wanted > length)
                scores[r] *= std::exp(1 - double(wanted) / length);
    }

    // 100 × F₂ of precision and recall, each averaged over the orders that both texts have.
    NGRAMS_VECTORISED void chrf(size_t text, double* scores) {
        for (auto* sums : {&first_, &second_, &third_}) std::fill(sums->begin(), sums->end(), 0.0);
        double *precision = first_.data(), *recall = second_.data(), *orders = third_.data();
        for (size_t n = 0; n < orders_.size(); ++n) {
            if (orders_[n].total(text) == 0) continue;
            orders_[n].match(text, matches_.data(), scratch_);
            const double own = 1.0 / orders_[n].total(text);
            const double* theirs = &reciprocals_[n * references_];
            for (size_t r = 0; r < references_; ++r) {
                precision[r] += matches_[r] * own;
                recall[r] += matches_[r] * theirs[r];
                orders[r] += theirs[r] > 0 ? 1.0 : 0.0;
            }
        }
        for (size_t r = 0; r < references_; ++r) {
            const double below = orders[r] * (4 * precision[r] + recall[r]);
            scores[r] = below > 0 ? 500 * precision[r] * recall[r] / below : 0.0;
        }
    }

  private:
    const std::vector<Order>& orders_;
    size_t references_;
    std::vector<double> reciprocals_;  // [orders, references]: 1 / n-grams, or 0 for none
    std::vector<uint16_t> matches_;
    std::vector<uint32_t> scratch_;
    std::vector<double> first_, second_, third_;  // running values, one for each reference
};

void compare(const Comparison& comparison, Metric metric, int threads, Signals& signals) {
    if (comparison.candidates == 0 || comparison.references == 0) return;
    const std::vector<Order> orders = index(comparison, metric, signals);
    in_parallel(threads, threads, signals, [&](size_t first) {
        Scorer scorer(orders, comparison.references);
        for (size_t row = first, done = 0; row < comparison.candidates; row += threads) {
            check_at(done++, signals);
            double* scores = comparison.out + row * comparison.references;
            if (is_bleu(metric)) scorer.bleu(comparison.text_of(row), scores);
            else scorer.chrf(comparison.text_of(row), scores);
        }
    });
}

size_t statistics_width(Metric metric) {
    if (is_bleu(metric)) return 2 + 2 * BLEU_ORDER;
    return 3 * (CHRF_CHARACTER_ORDER + (metric == Metric::CHRF ? 0 : CHRF_WORD_ORDER));
}

// BLEU's statistics: the text's length, that of the closest reference (the shorter on a tie), and
// each order's matches and n-grams.
void bleu_statistics(const std::vector<Order>& orders, size_t text, size_t references, double* row) {
    const int length = orders[0].total(text);
    const auto distance = [&](int other) { return std::pair(std::abs(other - length), other); };
    int closest = orders[0].total(0);
    for (size_t r = 1; r < references; ++r)
        if (distance(orders[0].total(r)) < distance(closest)) closest = orders[0].total(r);
    row[0] = length;
    row[1] = closest;
    for (int n = 0; n < BLEU_ORDER; ++n) {
        row[2 + n] = orders[n].match_any(text);
        row[2 + BLEU_ORDER + n] = orders[n].total(text);
    }
}

// chrF's statistics. For each order: the text's n-grams, those of its best-scoring reference, and
// the matches.
void chrf_statistics(const std::vector<Order>& orders, size_t text, size_t references, double* row) {
    std::vector<double> scores(references);
    if (references > 1) Scorer(orders, references).chrf(text, scores.data());
    const size_t best = std::max_element(scores.begin(), scores.end()) - scores.begin();
    std::vector<uint16_t> matches(padded(references));
    std::vector<uint32_t> scratch;
    for (const Order& order : orders) {
        order.match(text, matches.data(), scratch);
        *row++ = order.total(best) ? order.total(text) : 0;
        *row++ = order.total(best);
        *row++ = matches[best];
    }
}

void count(const Comparison& comparison, Metric metric, int /*threads*/, Signals& signals) {
    const std::vector<Order> orders = index(comparison, metric, signals);
    for (size_t row = 0; row < comparison.candidates; ++row) {
        check_at(row, signals);
        (is_bleu(metric) ? bleu_statistics : chrf_statistics)(
            orders, comparison.text_of(row), comparison.references,
            comparison.out + row * statistics_width(metric));
    }
}

using Strings = std::vector<py::str>;
using Batch = std::vector<std::pair<Strings, Strings>>;
using Arrays = std::vector<py::array_t<double>>;

// Lets `fill` write an array for each comparison. It has `width` columns, or if `width` is 0, one
// for each reference.
template <class Fill>
Arrays for_each_comparison(const Batch& batch, Metric metric, int threads, size_t width, Fill fill) {
    threads = thread_count(threads);
    Arrays results;
    std::vector<Comparison> small, large;
    for (const auto& [candidates, references] : batch) {
        if (references.size() > MOST) throw py::value_error("at most 65,535 references");
        results.emplace_back(std::vector<size_t>{candidates.size(), width ? width : references.size()});
        Comparison comparison{{}, candidates.size(), references.size(), results.back().mutable_data()};
        for (const py::str& text : references) comparison.texts.emplace_back(text);
        if (!std::equal(candidates.begin(), candidates.end(), references.begin(), references.end(),
                        [](const py::str& a, const py::str& b) { return a.is(b); }))
            for (const py::str& text : candidates) comparison.texts.emplace_back(text);
        size_t characters = 0;
        for (const Borrowed& text : comparison.texts) characters += text.size;
        // Offsets into an order's rows are 32 bits, and a feature takes up to 2 × LANES bytes.
        if (characters > UINT32_MAX / (2 * LANES)) throw py::value_error("too much text");
        (comparison.large() ? large : small).push_back(std::move(comparison));
    }
    Signals::watching([&](Signals& signals) {
        in_parallel(small.size(), threads, signals, [&](size_t i) { fill(small[i], metric, 1, signals); });
        for (const Comparison& comparison : large) fill(comparison, metric, threads, signals);
    });
    return results;
}

Arrays matrices(const Batch& batch, Metric metric, int threads) {
    return for_each_comparison(batch, metric, threads, 0, compare);
}

Arrays statistics(const Batch& batch, Metric metric, int threads) {
    for (const auto& [candidates, references] : batch)
        if (references.empty()) throw py::value_error("statistics need a reference");
    return for_each_comparison(batch, metric, threads, statistics_width(metric), count);
}

}  // namespace
}  // namespace ngrams

PYBIND11_MODULE(ngrams, module) {
    using ngrams::Metric;
    py::enum_<Metric>(module, "Metric")
        .value("BLEU_13A", Metric::BLEU_13A)
        .value("BLEU_TOKENIZED", Metric::BLEU_TOKENIZED)
        .value("CHRF", Metric::CHRF)
        .value("CHRF_PLUS_PLUS", Metric::CHRF_PLUS_PLUS);
    module.def("matrices", &ngrams::matrices, py::arg("batch"), py::arg("metric"), py::arg("threads"));
    module.def("statistics", &ngrams::statistics, py::arg("batch"), py::arg("metric"), py::arg("threads"));
}
