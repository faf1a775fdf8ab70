#pragma once

#include <cstddef>

namespace coterie::detail::kernels {

/// A matrix whose rows or whose columns are contiguous.
template <class T>
struct Matrix {
  const T* data;
  /// The distance between rows as they are stored.
  std::size_t leading;
  bool transposed;

  std::size_t row_stride() const noexcept { return transposed ? 1 : leading; }
  std::size_t column_stride() const noexcept { return transposed ? leading : 1; }
};

/// `c = a b`, where `a` is `m` by `k` and `b` is `k` by `n`. None of `m`, `n` and `k` is zero.
template <class T>
struct Product {
  Matrix<T> a, b;
  T* c;
  std::size_t c_leading;
  std::size_t m, n, k;
};

/// The greatest extent or stride that BLAS's `int` holds.
inline constexpr std::size_t blas_limit = 0x7fffffff;

// The first call to any function below loads OpenBLAS, or throws `failed_precondition`.

/// Whether `blas_multiply` should be called from several threads at once. If not, OpenBLAS either is not thread-safe,
/// or was set up by the host to spread each product over threads of its own.
bool blas_wants_callers_threads();
void blas_multiply(const Product<float>& product);
void blas_multiply(const Product<double>& product);

}  // namespace coterie::detail::kernels
