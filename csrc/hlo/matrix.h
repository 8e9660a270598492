#pragma once

#include "hlo/function.h"

// The factorizations and transforms that every XLA backend has. Leading dimensions are a batch.
namespace torch_tpu::hlo {

// Returns the Cholesky factor in the lower triangle, and reads only the lower triangle of `a`. A
// matrix that is not positive definite gives NaN.
Value Cholesky(const Value& a);

struct Triangle {
  bool lower;
  bool unit_diagonal = false;
  // Solve with the conjugate transpose of the stored matrix.
  bool adjoint = false;
};
// Solves a x = b for x. Only the given triangle of `a` is read.
Value TriangularSolve(const Value& a, const Triangle& triangle, const Value& b);

// QR as in LAPACK's geqrf. Returns R with the Householder vectors below its diagonal, and the
// scales of those vectors.
Values Householder(const Value& a);
// Builds Q from the results of Householder, as LAPACK's orgqr does.
Value HouseholderProduct(const Value& vectors, const Value& scales);

// Returns the eigenvectors and ascending eigenvalues of a Hermitian matrix, of which only the lower
// triangle is read.
Values Eigh(const Value& a, double tolerance);

// Transforms the last dimension. `kind` is FFT, IFFT, RFFT or IRFFT, and the inverse transforms
// divide by `length`.
Value Fft(std::string_view kind, const Value& x, int64_t length);

}  // namespace torch_tpu::hlo
