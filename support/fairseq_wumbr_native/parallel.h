// A loop over OpenMP's threads that a signal can stop, for the kernels of the lexical utilities.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

// The number of threads to use: `wanted`, or OpenMP's default if that is 0.
inline int thread_count([[maybe_unused]] int wanted) {
#ifdef _OPENMP
    return wanted > 0 ? wanted : omp_get_max_threads();
#else
    return 1;
#endif
}

// Python runs a signal's handler only when its main thread asks. A kernel asks through this, and
// if the handler raises, as Ctrl-C's does, every thread of the kernel stops at its next check.
class Signals {
  public:
    struct Stopped {};
    static constexpr std::chrono::milliseconds INTERVAL{100};

    // Runs work(signals) without the GIL, and raises in Python what a handler has raised.
    template <class Work>
    static void watching(Work work) {
        Signals signals;
        try {
            pybind11::gil_scoped_release release;
            work(signals);
        } catch (...) {
            if (!signals.stopped_) throw;
        }
        if (signals.stopped_) throw pybind11::error_already_set();
    }

    // Throws `Stopped` once a handler has raised. Any thread may call it; it reads the clock.
    [[gnu::noinline]] void check() {
        run_handlers();
        if (stopped_) throw Stopped();
    }

    // Does nothing in other threads than Python's main one, or before the interval has passed.
    void run_handlers() {
        if (std::this_thread::get_id() != main_thread_ || stopped_ || Clock::now() < next_) return;
        pybind11::gil_scoped_acquire acquire;
        stopped_ = PyErr_CheckSignals() != 0;
        next_ = Clock::now() + INTERVAL;
    }

  private:
    using Clock = std::chrono::steady_clock;

    Signals() {
        const auto main = pybind11::module_::import("threading").attr("main_thread")();
        if (main.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident())
            main_thread_ = std::this_thread::get_id();
    }

    std::thread::id main_thread_;  // matches no thread, unless the main one called the kernel
    Clock::time_point next_ = Clock::now() + INTERVAL;
    std::atomic<bool> stopped_{false};
};

// Runs work(0) to work(count - 1). An exception may not leave an OpenMP region, so it is stored
// and thrown again afterwards.
template <class Work>
void in_parallel(size_t count, int threads, Signals& signals, Work work) {
    if (threads == 1 || count <= 1) {
        for (size_t i = 0; i < count; ++i) {
            signals.check();
            work(i);
        }
        return;
    }
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<size_t> next{0}, finished{0};
    std::exception_ptr failure;
    std::mutex mutex;
    std::condition_variable done;
#pragma omp parallel num_threads(threads)
    {
        for (size_t i = next++; i < count; i = next++) {
            try {
                signals.check();
                work(i);
            } catch (...) {
                const std::lock_guard lock(mutex);
                failure = std::current_exception();
                // Nobody takes the remaining items, so they count as finished.
                finished += count - std::min(count, next.exchange(count));
            }
            if (++finished == count) {
                const std::lock_guard lock(mutex);
                done.notify_one();
            }
        }
        // Only the calling thread can handle a signal, so it keeps checking while others finish.
        while (std::this_thread::get_id() == caller && finished < count) {
            signals.run_handlers();
            std::unique_lock lock(mutex);
            done.wait_for(lock, Signals::INTERVAL, [&] { return finished == count; });
        }
    }
    if (failure) std::rethrow_exception(failure);
}
