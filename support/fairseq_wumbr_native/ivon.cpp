// IVON's element-wise passes, each fused into one trip through memory. The noise is never stored:
// a pass that needs it computes it again from its key. No result depends on the thread count.

// Fused multiply-adds would round differently on the machines that have them.
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off", "no-math-errno", "no-trapping-math")
#endif

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <stdexcept>

#include "ivon_noise.h"

#if defined(__x86_64__) && defined(__linux__)
#define CLONED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define CLONED
#endif

namespace py = pybind11;
using noise::kBlock;

namespace {

// Each of these handles the n <= kBlock values at position `start` of a tensor.

CLONED void normal_block(uint64_t key, int64_t start, int n, float* out) {
    float eps[kBlock];
    noise::fill_block(key, start, eps);
    std::copy_n(eps, n, out);
}

CLONED void perturb_block(uint64_t key, int64_t start, int n, float* __restrict weight,
                          float* __restrict stash, const float* hess, float ess, float decay,
                          float sign) {
    float eps[kBlock];
    noise::fill_block(key, start, eps);
    for (int i = 0; i < n; ++i) {
        stash[i] = weight[i];
        weight[i] += sign * eps[i] / __builtin_sqrtf(ess * (hess[i] + decay));
    }
}

CLONED void correlate_block(uint64_t key, int64_t start, int n, float* __restrict total,
                            const float* grad, bool first, float sign) {
    float eps[kBlock];
    noise::fill_block(key, start, eps);
    if (first) {
        for (int i = 0; i < n; ++i) total[i] = sign * grad[i] * eps[i];
    } else {
        for (int i = 0; i < n; ++i) total[i] += sign * grad[i] * eps[i];
    }
}

struct Terms {
    float lr, ess, decay, radius, momentum_rate, hess_rate, debias, correlation_scale;
};

CLONED void update_block(int n, float* __restrict mean, float* __restrict momentum,
                         float* __restrict hess, const float* grad, const float* correlation,
                         const Terms terms) {
    if (terms.hess_rate > 0) {
        for (int i = 0; i < n; ++i) {
            const float precision = hess[i] + terms.decay;
            const float estimate =
                correlation[i] * terms.correlation_scale * __builtin_sqrtf(terms.ess * precision);
            const float change = terms.hess_rate * (estimate - hess[i]);
            hess[i] += change + 0.5f * change * change / precision;
        }
    }
    for (int i = 0; i < n; ++i) {
        momentum[i] += terms.momentum_rate * (grad[i] - momentum[i]);
        float step = (momentum[i] * terms.debias + terms.decay * mean[i]) / (hess[i] + terms.decay);
        step = step < -terms.radius ? -terms.radius : step;
        step = step > terms.radius ? terms.radius : step;
        mean[i] -= terms.lr * step;
    }
}

CLONED void log_sigma_block(int n, float* __restrict out, const float* hess, float ess,
                            float decay) {
    for (int i = 0; i < n; ++i) out[i] = -0.5f * noise::log(ess * (hess[i] + decay));
}

CLONED void draw_block(uint64_t key, int64_t start, int n, float* __restrict out,
                       const float* mean, const float* log_sigma, float scale) {
    float eps[kBlock];
    noise::fill_block(key, start, eps);
    for (int i = 0; i < n; ++i) out[i] = mean[i] + scale * noise::exp(log_sigma[i]) * eps[i];
}

using Array = py::array_t<float, py::array::c_style>;

// Never converts: a silent copy would take the writes that were meant for the caller's tensor.
Array checked(const py::array& array, py::ssize_t size) {
    if (!py::isinstance<Array>(array) || array.size() != size)
        throw std::invalid_argument("expected contiguous float32 arrays of one size");
    return py::reinterpret_borrow<Array>(array);
}

const float* input(const py::array& array, py::ssize_t size) { return checked(array, size).data(); }

float* output(const py::array& array, py::ssize_t size) {
    return checked(array, size).mutable_data();
}

template <class Work>
void for_blocks(int64_t size, [[maybe_unused]] int threads, Work work) {
    py::gil_scoped_release release;
    // Waking threads costs more than a bias vector does.
#pragma omp parallel for schedule(static) num_threads(std::max(threads, 1)) if (size >= 16384)
    for (int64_t start = 0; start < size; start += kBlock)
        work(start, int(std::min<int64_t>(kBlock, size - start)));
}

void normal(py::array out, uint64_t key, int threads) {
    float* o = output(out, out.size());
    for_blocks(out.size(), threads, [=](int64_t i, int n) { normal_block(key, i, n, o + i); });
}

void perturb(py::array weight, py::array stash, py::array hess, float ess, float decay,
             float sign, uint64_t key, int threads) {
    const auto size = weight.size();
    float *w = output(weight, size), *s = output(stash, size);
    const float* h = input(hess, size);
    for_blocks(size, threads, [=](int64_t i, int n) {
        perturb_block(key, i, n, w + i, s + i, h + i, ess, decay, sign);
    });
}

void correlate(py::array total, py::array grad, bool first, float sign, uint64_t key, int threads) {
    const auto size = total.size();
    float* t = output(total, size);
    const float* g = input(grad, size);
    for_blocks(size, threads,
               [=](int64_t i, int n) { correlate_block(key, i, n, t + i, g + i, first, sign); });
}

void update(py::array mean, py::array momentum, py::array hess, py::array grad,
            py::array correlation, float lr, float ess, float decay, float radius,
            float momentum_rate, float hess_rate, float debias, float correlation_scale,
            int threads) {
    const auto size = mean.size();
    float *m = output(mean, size), *v = output(momentum, size), *h = output(hess, size);
    const float *g = input(grad, size), *c = input(correlation, size);
    const Terms terms{lr, ess, decay, radius, momentum_rate, hess_rate, debias, correlation_scale};
    for_blocks(size, threads,
               [=](int64_t i, int n) { update_block(n, m + i, v + i, h + i, g + i, c + i, terms); });
}

void log_sigma(py::array out, py::array hess, float ess, float decay, int threads) {
    float* o = output(out, out.size());
    const float* h = input(hess, out.size());
    for_blocks(out.size(), threads,
               [=](int64_t i, int n) { log_sigma_block(n, o + i, h + i, ess, decay); });
}

void draw(py::array out, py::array mean, py::array log_sigma, float scale, uint64_t key,
          int threads) {
    const auto size = out.size();
    float* o = output(out, size);
    const float *m = input(mean, size), *l = input(log_sigma, size);
    for_blocks(size, threads,
               [=](int64_t i, int n) { draw_block(key, i, n, o + i, m + i, l + i, scale); });
}

}  // namespace

PYBIND11_MODULE(ivon, module) {
    module.def("normal", normal);
    module.def("perturb", perturb);
    module.def("correlate", correlate);
    module.def("update", update);
    module.def("log_sigma", log_sigma);
    module.def("draw", draw);
}
