// Attention within one sequence, which the flash and the efficient operators share.
#pragma once

#include "stand_in.h"

namespace stand_in {

// These are the values of custom_mask_type.
enum class Mask { None, UpperLeft, LowerRight };

struct Span {
  int64_t start, length;

  Tensor of(const Tensor& tensor, int64_t dimension = 0) const { return tensor.narrow(dimension, start, length); }
};

/// Reads cumulative offsets, and refuses those that would send a real kernel astray.
std::vector<Span> spans_of(const Tensor& offsets, int64_t rows, int64_t longest, const char* what);

/// The kernels load 16 bytes at a time.
void check_aligned(const Tensor& tensor, const char* what);

/// A contiguous tensor full of NaN.
Tensor unwritten(at::IntArrayRef sizes, at::ScalarType dtype);

double scale_or_default(std::optional<double> scale, const Tensor& query);

// Queries, keys, values and outputs are [rows, heads, d], and the bias is [heads, queries, keys] or undefined.
struct Sequence {
  Tensor query, key, value, bias;
  Mask mask;
  double scale;

  struct Output {
    Tensor output, log_sum_exp;
  };
  struct Gradients {
    Tensor query, key, value, bias;
  };

  /// A query that sees no key gives zeros. The logarithms are [heads, queries].
  Output forward() const;
  Gradients backward(const Tensor& gradient, const Output& saved) const;
};

}  // namespace stand_in
