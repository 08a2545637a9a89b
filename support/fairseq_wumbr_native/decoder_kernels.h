// Every kernel of the decoder. The includer defines LANES, the floats in a vector register.

// Each of these builds on those before it.
#include "decoder_vector.h"
#include "decoder_tiles.h"
#include "decoder_linear.h"
#include "decoder_int8.h"
#include "decoder_layers.h"
#include "decoder_attention.h"
#include "decoder_distribution.h"
#include "decoder_tokens.h"

inline void define(pybind11::module_ module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.attr("BLOCK_ROWS") = block_rows;
  module.attr("SPAN") = span;
  module.attr("LANES") = lanes;
  module.attr("PANEL") = panel;
  module.def("make_strips", make_strips<float>, unlocked);
  module.def("make_strips", make_strips<std::int8_t>, unlocked);
  module.def("linear", linear, unlocked);
  module.def("linear_int8", linear_int8, unlocked);
  module.def("round_weights", round_weights, unlocked);
  module.def("finish_bfloat16", finish_bfloat16, unlocked);
  module.def("norm", norm, unlocked);
  module.def("gelu", gelu, unlocked);
  module.def("attend_to_prefix", attend_to_prefix, unlocked);
  module.def("source_size", source_size, unlocked);
  module.def("arrange_source", arrange_source, unlocked);
  module.def("attend_to_source", attend_to_source, unlocked);
  module.def("draw", draw, unlocked);
  module.def("extend", extend, unlocked);
}
