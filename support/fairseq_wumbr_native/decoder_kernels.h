// Every kernel of the decoder. The includer defines `lanes`, the floats in a vector register.

#include "decoder_vector.h"
// The rest build on decoder_vector.h.
#include "decoder_distribution.h"
#include "decoder_layers.h"
#include "decoder_linear.h"
#include "decoder_quantised.h"
#include "decoder_tokens.h"

inline void define(pybind11::module_ module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.attr("PANEL") = panel;
  module.attr("SPAN") = span;
  module.def("linear", linear, unlocked);
  module.def("quantise", quantise, unlocked);
  module.def("finish_int8", finish_int8, unlocked);
  module.def("finish_bfloat16", finish_bfloat16, unlocked);
  module.def("norm", norm, unlocked);
  module.def("attend", attend, unlocked);
  module.def("draw", draw, unlocked);
  module.def("extend", extend, unlocked);
}
