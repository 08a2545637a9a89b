// The CPU kernels of our Transformer decoder, compiled once for each instruction set.
// They do not check shapes. Their only callers, in fairseq_wumbr/decoding, must get those right.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "decoder_types.h"

namespace pybind11::detail {

// Never converts or copies: the kernels write their results in place.
template <class T>
struct type_caster<View<T>> {
  PYBIND11_TYPE_CASTER(View<T>, const_name("numpy.ndarray"));

  bool load(handle source, bool) {
    if (!isinstance<array_t<T, 0>>(source)) return false;
    auto given = reinterpret_borrow<array>(source);
    const int axes = given.ndim();
    if (axes < 1 || axes > 3) return false;
    Size shape[3] = {1, 1, 1}, strides[3] = {0, 0, 0};
    for (int axis = 0; axis < axes; ++axis) {
      shape[3 - axes + axis] = given.shape(axis);
      strides[3 - axes + axis] = given.strides(axis) / Size(sizeof(T));
    }
    value = {static_cast<T*>(given.mutable_data()), shape[0], shape[1], shape[2], strides[0]};
    return (shape[2] <= 1 || strides[2] == 1) && (shape[1] <= 1 || strides[1] == shape[2]);
  }
};

}  // namespace pybind11::detail

namespace portable {
#define LANES 4
#include "decoder_kernels.h"
#undef LANES
}  // namespace portable

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define WIDE_VECTORS
#include <immintrin.h>

#pragma GCC push_options
#pragma GCC target("avx2,fma")
namespace avx2 {
#define LANES 8
#include "decoder_kernels.h"
#undef LANES
}  // namespace avx2

#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
namespace avx512 {
#define LANES 16
#include "decoder_kernels.h"
}  // namespace avx512

#pragma GCC target("avx512vnni")
namespace vnni {
#define VNNI
#include "decoder_kernels.h"
}  // namespace vnni
#pragma GCC pop_options
#endif

PYBIND11_MODULE(decoder, module) {
  pybind11::class_<Rules>(module, "Rules")
      .def(pybind11::init<Size, Size, Size, Size, float, float, bool, bool, Size, float, float,
                          std::vector<float>>());

  pybind11::list supported;  // slowest first
  const auto offer = [&](const char* name, void (*define)(pybind11::module_)) {
    define(module.def_submodule(name));
    supported.append(module.attr(name));
  };
  offer("portable", portable::define);
#ifdef WIDE_VECTORS
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) offer("avx2", avx2::define);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    offer("avx512", avx512::define);
    if (__builtin_cpu_supports("avx512vnni")) offer("vnni", vnni::define);
  }
#endif
  module.attr("SUPPORTED") = supported;
}
