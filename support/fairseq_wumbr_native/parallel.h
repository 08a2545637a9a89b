// A loop over OpenMP's threads, for the kernels of the lexical utilities.
#pragma once

#include <cstddef>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

// `wanted`, or OpenMP's default for 0.
inline int thread_count([[maybe_unused]] int wanted) {
#ifdef _OPENMP
    return wanted > 0 ? wanted : omp_get_max_threads();
#else
    return 1;
#endif
}

// Runs work(0) to work(count - 1). An exception may not leave an OpenMP region, so it is carried.
template <class Work>
void in_parallel(size_t count, int threads, Work work) {
    std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1)
    for (size_t i = 0; i < count; ++i) {
        try {
            work(i);
        } catch (...) {
#pragma omp critical
            failure = std::current_exception();
        }
    }
    if (failure) std::rethrow_exception(failure);
}
