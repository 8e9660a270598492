#pragma once

#include "hlo/matrix.h"
#include "lower/common.h"

// Helpers that the linear algebra ops share. The last two dimensions are the matrix.
namespace torch_tpu::lower {

// The dtypes that LAPACK supports.
constexpr int kSolvable = kWideFloats | kComplexes;

Value Adjoint(const Value& a);
Value Identity(const Dims& shape, DType dtype);
Value Diagonal(const Value& a);
Value LowerTriangle(const Value& a);
Value UpperTriangle(const Value& a);
// Gathers rows: `order` lists the rows to take from each matrix.
Value TakeRows(const Value& a, const Value& order);

// Broadcasts `a` and `b` to the same batch dimensions.
Values BroadcastBatches(const Value& a, const Value& b);

// Multiplies at full precision, whatever matmul precision the user has set.
Value ExactMatmul(const Value& a, const Value& b);

// Returns the first `columns` columns of Q, from the results of Householder.
Value OrthogonalFactor(const Value& vectors, const Value& scales, int64_t columns);

// Raises torch.linalg.LinAlgError unless all of `info` is zero.
void CheckInfo(const Value& info, const std::string& message);

}  // namespace torch_tpu::lower
