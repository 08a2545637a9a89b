// The plain records that Python passes to the decoder's kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

using Size = std::int64_t;

// A NumPy array of shape [members, rows, columns]. The rows of one member are contiguous.
// Missing leading axes have size 1.
template <class T>
struct View {
  T* data;
  Size members, rows, columns, member_stride;

  T* row(Size member, Size index) const { return data + member * member_stride + index * columns; }
};

// For each row of logits: a token to force (or padding for none), then the tokens to ban.
using Limits = std::optional<View<Size>>;

// The constraints and sampling settings of one step that hold for all rows.
struct Rules {
  Size vocabulary, pad, unk, eos;
  float temperature, unk_penalty;
  bool may_end, must_end;
  Size top_k;
  float top_p, epsilon;
  std::vector<float> log_shares;  // of each member in the mixture
};
