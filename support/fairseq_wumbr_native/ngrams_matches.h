// Clipped n-gram matches of one text against every reference at once.
//
// Call "the k-th occurrence of this n-gram" a feature. The clipped count min(a, b), summed over
// n-grams, is then the number of features that two texts share. So a text's matches are the sum,
// over its features, of the 0/1 vector that says which references have the feature.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ngrams_table.h"
#include "ngrams_tokens.h"
#include "parallel.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define NGRAMS_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define NGRAMS_VECTORISED
#endif

namespace ngrams {

// References and counts are 16 bits wide, which bounds their number and a text's length.
constexpr size_t MOST = UINT16_MAX;

// Rows are padded to a multiple of this, so that they are added in whole vectors.
constexpr size_t LANES = 32;

// Checks for a signal once in 64 texts, since one text may take less time than a check does.
inline void check_at(size_t text, Signals& signals) {
    if (text % 64 == 63) signals.check();
}

inline size_t padded(size_t references) { return (references + LANES - 1) / LANES * LANES; }

// Adds the 0/1 rows that start at `starts` to counts[0..width).
NGRAMS_VECTORISED
inline void add_rows(const uint8_t* rows, const std::vector<uint32_t>& starts, size_t width,
                     uint16_t* __restrict counts) {
    typedef uint8_t Bytes __attribute__((vector_size(LANES), aligned(1)));
    for (size_t first = 0; first < starts.size(); first += UINT8_MAX) {
        const size_t last = std::min(first + UINT8_MAX, starts.size());
        for (size_t column = 0; column < width; column += LANES) {
            Bytes sum{};
            for (size_t i = first; i < last; ++i)
                sum += *reinterpret_cast<const Bytes*>(rows + starts[i] + column);
            for (size_t lane = 0; lane < LANES; ++lane) counts[column + lane] += sum[lane];
        }
    }
}

// The matches of one n-gram order.
class Order {
  public:
    // `features` lists each text's features, numbered below `distinct`. The first `references`
    // texts are the references.
    Order(Corpus features, size_t distinct, size_t references)
        : features_(std::move(features)), width_(padded(references)), holders_(distinct) {
        for (uint32_t i = 0; i < features_.starts[references]; ++i)
            ++holders_[features_.tokens[i]].count;

        size_t row_bytes = 0, listed = 0;
        for (Holders& holders : holders_) {
            // Choose the cheaper form. A row costs one vector addition for every LANES references,
            // and a list costs one step for each reference that has the feature.
            holders.dense = holders.count * size_t(LANES) >= references;
            size_t& end = holders.dense ? row_bytes : listed;
            holders.start = uint32_t(end);
            end += holders.dense ? width_ : holders.count;
            holders.count = 0;
        }
        rows_.resize(row_bytes);
        lists_.resize(listed);

        for (size_t text = 0; text < references; ++text)
            for (uint32_t i = features_.starts[text]; i < features_.starts[text + 1]; ++i) {
                Holders& holders = holders_[features_.tokens[i]];
                if (holders.dense) rows_[holders.start + text] = 1;
                else lists_[holders.start + holders.count++] = uint16_t(text);
            }
    }

    // The number of n-grams in a text.
    int total(size_t text) const { return features_.length(text); }

    // Writes the matches of `text` with each reference to counts[0..padded(references)).
    void match(size_t text, uint16_t* counts, std::vector<uint32_t>& scratch) const {
        std::fill_n(counts, width_, 0);
        scratch.clear();
        for (uint32_t i = features_.starts[text]; i < features_.starts[text + 1]; ++i) {
            const Holders holders = holders_[features_.tokens[i]];
            if (holders.dense) scratch.push_back(holders.start);
            else
                for (uint32_t k = 0; k < holders.count; ++k) ++counts[lists_[holders.start + k]];
        }
        add_rows(rows_.data(), scratch, width_, counts);
    }

    // The matches of `text` with all references as one: BLEU clips at the highest count in any.
    int match_any(size_t text) const {
        int matches = 0;
        for (uint32_t i = features_.starts[text]; i < features_.starts[text + 1]; ++i) {
            const Holders holders = holders_[features_.tokens[i]];
            matches += holders.dense || holders.count > 0;
        }
        return matches;
    }

  private:
    // The references that have a feature: a 0/1 row if they are many, else a list.
    struct Holders {
        uint32_t start = 0;
        uint16_t count = 0;
        bool dense = false;
    };

    Corpus features_;
    size_t width_;
    std::vector<Holders> holders_;
    std::vector<uint8_t> rows_;
    std::vector<uint16_t> lists_;
};

// Appends orders 1 to `highest` of `corpus`, whose first `references` texts are the references.
inline void add_orders(const Corpus& corpus, int highest, size_t references,
                       std::vector<Order>& orders, Signals& signals) {
    constexpr uint32_t NONE = UINT32_MAX;
    // An n-gram's number is that of the feature for its first occurrence. That feature also records
    // the last text that had the n-gram, and the feature for its last occurrence there.
    struct Feature {
        uint32_t next_occurrence = NONE, last_text = NONE, last_occurrence = NONE;
    };
    std::vector<Feature> features;
    std::vector<uint32_t> grams(corpus.tokens.size());  // the n-gram that starts at each token
    Table table;

    for (int n = 1; n <= highest; ++n) {
        table.clear();
        features.clear();
        Corpus found;
        found.tokens.reserve(corpus.tokens.size());
        for (uint32_t text = 0; text < corpus.texts(); ++text) {
            check_at(text, signals);
            for (uint32_t i = corpus.starts[text]; i + n <= corpus.starts[text + 1]; ++i) {
                // An n-gram is an (n - 1)-gram and one more token.
                const uint64_t key = uint64_t(grams[i]) << 32 | corpus.tokens[i + n - 1];
                const uint32_t gram = grams[i] = table.find_or_add(key, uint32_t(features.size()));
                uint32_t feature = gram;
                if (gram < features.size() && features[gram].last_text == text) {
                    uint32_t& next = features[features[gram].last_occurrence].next_occurrence;
                    if (next == NONE) next = uint32_t(features.size());
                    feature = next;
                }
                if (feature == features.size()) features.emplace_back();
                features[gram].last_text = text;
                features[gram].last_occurrence = feature;
                found.tokens.push_back(feature);
            }
            found.end_text();
        }
        orders.emplace_back(std::move(found), features.size(), references);
    }
}

}  // namespace ngrams
