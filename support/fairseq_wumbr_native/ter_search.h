// The edits of TER (Snover et al. 2006): a greedy search for block moves, then the edit distance.
// The limits and the order of ties are Tercom's as sacreBLEU has them, since they change scores.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <vector>

#include "parallel.h"

namespace ter {

using Words = std::vector<uint32_t>;  // each word as a small number

constexpr int LONGEST_BLOCK = 10, FARTHEST_MATCH = 50, MOST_TRIALS = 1000, BAND = 25;
// How often to check for a signal. Searching this many words takes a few milliseconds.
constexpr size_t WORDS_BETWEEN_CHECKS = 20000;

// The edit distance to one reference, over paths near the table's diagonal.
class BandedTable {
  public:
    int fill(const Words& text, const Words& reference) {
        const int rows = text.size(), columns = reference.size();
        const double slope = double(columns) / rows;
        const int reach = slope / 2 > BAND ? int(std::ceil(slope / 2 + BAND)) : BAND;
        width_ = std::min(2 * reach, columns) + 1;
        spans_.resize(rows + 1);
        cells_.resize(size_t(rows + 1) * width_);
        for (int i = 1; i <= rows; ++i) {
            const int middle = int(i * slope), first = std::max(0, middle - reach);
            const int end = i == rows ? columns + 1 : std::min(columns + 1, middle + reach);
            spans_[i] = {first, end};
            int left = FAR, corner = at(i - 1, first - 1);
            // Copies, since the compiler must assume that writing a cell changes any other number.
            const auto [first_above, end_above] = spans_[i - 1];
            const int* const row_above = &cells_[size_t(i - 1) * width_];
            int* const row = &cells_[size_t(i) * width_];
            const uint32_t word = text[i - 1];
            for (int j = first; j < end; ++j) {
                const bool in_band = first_above <= j && j < end_above;
                const int above = i == 1 ? j : in_band ? row_above[j - first_above] : FAR;
                const bool equal = j > 0 && word == reference[j - 1];
                left = std::min({corner + !equal, above + 1, left + 1});
                row[j - first] = left;
                corner = above;
            }
        }
        return at(rows, columns);
    }

    // The distance between the first i words of the text and the first j of the reference.
    int at(int i, int j) const {
        if (i == 0) return j < 0 ? FAR : j;
        const auto [first, end] = spans_[i];
        return j < first || j >= end ? FAR : cells_[size_t(i) * width_ + j - first];
    }

  private:
    static constexpr int FAR = 1 << 28;
    int width_ = 0;
    std::vector<std::pair<int, int>> spans_;
    std::vector<int> cells_;
};

// Counts the edits of any number of texts against one reference.
class Search {
  public:
    // Every word's number is below `vocabulary`.
    Search(const Words& reference, size_t vocabulary, Signals& signals)
        : reference_(reference), signals_(signals) {
        if (reference.size() > 64) return;
        places_.resize(vocabulary);
        for (size_t j = 0; j < reference.size(); ++j) places_[reference[j]] |= uint64_t(1) << j;
    }

    int edits(const Words& text) {
        if (text.empty() || reference_.empty()) return text.size() + reference_.size();
        text_ = text;
        trials_ = 0;
        for (int moves = 0;; ++moves) {
            const int distance = fill_table(text_);
            align();
            const Move move = best_move(distance);
            if (move.gain <= 0 || trials_ >= MOST_TRIALS) return moves + distance;
            apply(move, text_);
        }
    }

  private:
    // Takes `length` words from `start` to just before `target`.
    struct Move {
        int gain, length, start, target;

        bool beats(const Move& other) const {
            return std::tie(gain, length, other.start, other.target) >
                   std::tie(other.gain, other.length, start, target);
        }
    };

    static void apply(const Move& move, Words& words) {
        const auto at = [&](int place) { return words.begin() + std::min<size_t>(place, words.size()); };
        const int end = move.start + move.length;
        if (move.target < move.start) std::rotate(at(move.target), at(move.start), at(end));
        else if (move.target > end) std::rotate(at(move.start), at(end), at(move.target));
        else std::rotate(at(move.start), at(end), at(move.target + move.length));
    }

    // Walks the table back. On a tie, a pair of words goes before a surplus word of the text.
    void align() {
        int i = text_.size(), j = reference_.size();
        text_wrong_.assign(i, true);
        reference_wrong_.assign(j, true);
        after_.assign(j + 1, 0);
        while (i > 0 && j > 0) {
            const bool equal = text_[i - 1] == reference_[j - 1];
            const int here = table_.at(i, j);
            if (here == table_.at(i - 1, j - 1) + !equal) {
                after_[j--] = i--;
                text_wrong_[i] = reference_wrong_[j] = !equal;
            } else if (here == table_.at(i - 1, j) + 1) {
                --i;
            } else {
                after_[j--] = i;
            }
        }
    }

    // Tries each block that the reference has too, if it is misplaced on both sides.
    Move best_move(int distance) {
        Move best{0, LONGEST_BLOCK + 1, 0, 0};  // only a move that gains can beat this
        const int size = text_.size(), wanted = reference_.size();
        for (int i = 0; i < size; ++i) {
            const int last = std::min(wanted - 1, i + FARTHEST_MATCH);
            for (int j = std::max(0, i - FARTHEST_MATCH); j <= last; ++j) {
                if (text_[i] != reference_[j]) continue;
                const int room = std::min({LONGEST_BLOCK, size - i, wanted - j});
                bool wrong_here = false, wrong_there = false;
                for (int n = 0; n < room && text_[i + n] == reference_[j + n]; ++n) {
                    wrong_here |= text_wrong_[i + n];
                    wrong_there |= reference_wrong_[j + n];
                    const bool into_itself = i < after_[j + 1] && after_[j + 1] <= i + n + 1;
                    if (!wrong_here || !wrong_there || into_itself) continue;
                    for (int k = j; k <= j + n + 1; ++k)
                        if (k == j || after_[k] != after_[k - 1])
                            try_move({0, n + 1, i, after_[k]}, distance, best);
                    if (trials_ >= MOST_TRIALS) return best;
                }
            }
        }
        return best;
    }

    void try_move(Move move, int distance, Move& best) {
        ++trials_;
        moved_ = text_;
        apply(move, moved_);
        // The band can only raise a distance, so most moves are ruled out without the table.
        move.gain = distance - least_distance(moved_);
        if (!move.beats(best)) return;
        const bool band_covers_all = reference_.size() < BAND;
        if (!band_covers_all) move.gain = distance - fill_table(moved_);
        if (move.beats(best)) best = move;
    }

    // One pair of long texts may take seconds, nearly all of them here.
    int fill_table(const Words& text) {
        unchecked_words_ += text.size() + reference_.size();
        if (unchecked_words_ >= WORDS_BETWEEN_CHECKS) {
            unchecked_words_ = 0;
            signals_.check();
        }
        return table_.fill(text, reference_);
    }

    // A lower bound: the edit distance without a band, by the bit-parallel method of Myers (1999).
    // It is 0 if the reference is too long for that method.
    int least_distance(const Words& text) const {
        if (places_.empty()) return 0;
        const int top = reference_.size() - 1;
        uint64_t rises = ~uint64_t(0), falls = 0;
        int distance = reference_.size();
        for (const uint32_t word : text) {
            const uint64_t matches = places_[word] | falls;
            const uint64_t level = (((matches & rises) + rises) ^ rises) | matches;
            const uint64_t grows = falls | ~(level | rises), shrinks = level & rises;
            distance += int(grows >> top & 1) - int(shrinks >> top & 1);
            rises = shrinks << 1 | ~(level | grows << 1 | 1);
            falls = level & (grows << 1 | 1);
        }
        return distance;
    }

    const Words& reference_;
    Signals& signals_;
    size_t unchecked_words_ = 0;
    std::vector<uint64_t> places_;  // for each word, a bit for each place in the reference
    BandedTable table_;
    Words text_, moved_;
    std::vector<char> text_wrong_, reference_wrong_;
    std::vector<int> after_;  // [j]: how many text words align with the first j reference words
    int trials_ = 0;
};

}  // namespace ter
