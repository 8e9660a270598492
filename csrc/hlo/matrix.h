#pragma once

#include "hlo/function.h"

// The factorizations and transforms that every XLA backend has. Leading dimensions are a batch.
namespace torch_tpu::hlo {

// Reads and returns the lower triangle. A matrix that is not positive definite gives NaN.
Value Cholesky(const Value& a);

struct Triangle {
  bool lower;
  bool unit_diagonal = false;
  // Stands for the conjugate transpose of what is stored.
  bool adjoint = false;
};
// Solves a x = b. The rest of `a` is not read.
Value TriangularSolve(const Value& a, const Triangle& triangle, const Value& b);

// As LAPACK's geqrf: R with Householder vectors below it, and their scales.
Values Householder(const Value& a);
// As LAPACK's orgqr: the Q that they stand for.
Value HouseholderProduct(const Value& vectors, const Value& scales);

// The eigenvectors and ascending eigenvalues of the Hermitian matrix in the lower triangle.
Values Eigh(const Value& a, double tolerance);

// Along the last dimension. `kind` is FFT, IFFT, RFFT or IRFFT, and the inverses divide by
// `length`.
Value Fft(std::string_view kind, const Value& x, int64_t length);

}  // namespace torch_tpu::hlo
