// Text to token numbers, split exactly as sacreBLEU splits it.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ngrams_table.h"

namespace ngrams {

using Text = std::u32string;
using View = std::u32string_view;

// The tokens of many texts, end to end. Text t is tokens[starts[t]] up to tokens[starts[t + 1]].
struct Corpus {
    std::vector<uint32_t> tokens;
    std::vector<uint32_t> starts{0};

    size_t texts() const { return starts.size() - 1; }
    int length(size_t text) const { return int(starts[text + 1] - starts[text]); }
    void end_text() { starts.push_back(uint32_t(tokens.size())); }
};

// Numbers the distinct words.
class Vocabulary {
  public:
    uint32_t number(View word) {
        uint64_t key = word.size();
        for (char32_t c : word) key = (key ^ c) * 0x100000001b3ULL;
        // Two words may share a hash; the later one then moves on to the next key.
        for (;; ++key) {
            const uint32_t fresh = uint32_t(starts_.size() - 1);
            const uint32_t found = table_.find_or_add(key, fresh);
            if (found == fresh) {
                spellings_ += word;
                starts_.push_back(spellings_.size());
                return found;
            }
            if (View(spellings_).substr(starts_[found], starts_[found + 1] - starts_[found]) == word)
                return found;
        }
    }

  private:
    Table table_;
    Text spellings_;
    std::vector<size_t> starts_{0};
};

// What Python's str.split() splits at. It only reads a constant table, so it needs no GIL.
inline bool is_space(char32_t c) { return Py_UNICODE_ISSPACE(c); }
inline bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
inline bool is_stop(char32_t c) { return c == '.' || c == ','; }

inline bool is_punctuation(char32_t c) {
    return (c >= '!' && c <= '/') || (c >= ':' && c <= '@') || (c >= '[' && c <= '`') ||
           (c >= '{' && c <= '~');
}

template <class Visit>
void for_each_word(View text, Visit visit) {
    for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
        for (end = start; end < text.size() && !is_space(text[end]);) ++end;
        if (end > start) visit(text.substr(start, end - start));
    }
}

// chrF++ splits off one punctuation mark: the last character, or else the first.
template <class Visit>
void for_each_chrf_word(View text, Visit visit) {
    for_each_word(text, [&](View word) {
        size_t cut = 0;
        if (is_punctuation(word.back())) cut = word.size() - 1;
        else if (is_punctuation(word.front())) cut = 1;
        if (cut > 0) visit(word.substr(0, cut));
        visit(word.substr(cut));
    });
}

// The mteval-v13a tokenizer. It is defined by substitutions made one after another, and each
// pass here is one of them.
class Tokenizer13a {
  public:
    // The text with spaces between its tokens, valid until the next call.
    View operator()(View text) {
        while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
        text_.assign(1, ' ').append(text).push_back(' ');
        replace(U"<skipped>", U"");
        replace(U"-\n", U"");
        if (text_.find('&') != Text::npos) {
            replace(U"&quot;", U"\"");
            replace(U"&amp;", U"&");
            replace(U"&lt;", U"<");
            replace(U"&gt;", U">");
        }
        isolate_symbols();
        isolate(1, [](char32_t a, char32_t b) { return is_stop(b) && !is_digit(a); });
        isolate(0, [](char32_t a, char32_t b) { return is_stop(a) && !is_digit(b); });
        isolate(1, [](char32_t a, char32_t b) { return b == '-' && is_digit(a); });
        return text_;
    }

  private:
    void replace(View from, View to) {
        size_t at = text_.find(from), done = 0;
        if (at == Text::npos) return;
        next_.clear();
        for (; at != Text::npos; done = at + from.size(), at = text_.find(from, done))
            next_.append(text_, done, at - done).append(to);
        text_.swap(next_.append(text_, done));
    }

    void isolate_symbols() {
        next_.clear();
        size_t done = 0;
        for (size_t i = 0; i < text_.size(); ++i) {
            const char32_t c = text_[i];
            if (is_punctuation(c) && !is_stop(c) && c != '-' && c != '\'') done = pad(done, i);
        }
        text_.swap(next_.append(text_, done));
    }

    // Puts spaces around character `which` of each matching pair. As in a regular expression,
    // pairs do not overlap.
    template <class Matches>
    void isolate(size_t which, Matches matches) {
        next_.clear();
        size_t done = 0;
        for (size_t i = 0; i + 1 < text_.size(); ++i)
            if (matches(text_[i], text_[i + 1])) done = pad(done, i++ + which);
        text_.swap(next_.append(text_, done));
    }

    // Copies from `done` through character `at`, which gets a space on each side.
    size_t pad(size_t done, size_t at) {
        next_.append(text_, done, at - done).append({U' ', text_[at], U' '});
        return at + 1;
    }

    Text text_, next_;
};

}  // namespace ngrams
