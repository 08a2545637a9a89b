// TER's number of edits for all pairs of candidates and references, as in sacreBLEU.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "parallel.h"
#include "ter_search.h"

namespace py = pybind11;

namespace ter {
namespace {

using Texts = std::vector<Words>;

// One reference against all candidates.
struct Column {
    const Texts& candidates;
    const Words& reference;
    size_t vocabulary;
    double* out;
    size_t stride;
};

size_t vocabulary_of(const Texts& texts) {
    size_t size = 0;
    for (const Words& words : texts)
        for (const uint32_t word : words) size = std::max(size, size_t(word) + 1);
    return size;
}

std::vector<py::array_t<double>> edits(const std::vector<std::pair<Texts, Texts>>& batch, int threads) {
    std::vector<py::array_t<double>> results;
    std::vector<Column> columns;
    for (const auto& [candidates, references] : batch) {
        results.emplace_back(std::vector<size_t>{candidates.size(), references.size()});
        const size_t vocabulary = std::max(vocabulary_of(candidates), vocabulary_of(references));
        double* out = results.back().mutable_data();
        for (const Words& reference : references)
            columns.push_back({candidates, reference, vocabulary, out++, references.size()});
    }
    Signals::watching([&](Signals& signals) {
        in_parallel(columns.size(), thread_count(threads), signals, [&](size_t number) {
            const Column& column = columns[number];
            Search search(column.reference, column.vocabulary, signals);
            for (size_t row = 0; row < column.candidates.size(); ++row)
                column.out[row * column.stride] = search.edits(column.candidates[row]);
        });
    });
    return results;
}

}  // namespace
}  // namespace ter

PYBIND11_MODULE(ter, module) { module.def("edits", &ter::edits, py::arg("batch"), py::arg("threads")); }
