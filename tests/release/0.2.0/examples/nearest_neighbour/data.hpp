#pragma once

#include <coterie/tensor/tensor.hpp>

#include <cstdint>
#include <span>

#include "options.hpp"

/// Two matrices of finite numbers with as many columns, and an `i64` label for each row. `test_labels` may be absent.
struct Data {
  coterie::Tensor train, train_labels, test, test_labels;

  /// The dtype to compute in: `f32`, unless the training or the test rows are wider than it can hold.
  coterie::DType precision() const noexcept;
};

/// Reads or makes the data that `options` ask for, and says on standard output which it is. Throws if it is unusable.
Data load_data(const Options& options);

/// A copy of the rows from `begin` up to `end`.
coterie::Tensor slice_rows(const coterie::Tensor& tensor, std::int64_t begin, std::int64_t end);

/// Prints how many predictions are right, if that is known, and writes them out, if that was asked for.
void report(std::span<const std::int64_t> predictions, const Data& data, const Options& options);
