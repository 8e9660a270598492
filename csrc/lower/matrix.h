#pragma once

#include "hlo/matrix.h"
#include "lower/common.h"

// Steps that the files of linear algebra share. The last two dimensions are the matrix.
namespace torch_tpu::lower {

// LAPACK's dtypes.
constexpr int kSolvable = kWideFloats | kComplexes;

Value Adjoint(const Value& a);
Value Identity(const Dims& shape, DType dtype);
Value Diagonal(const Value& a);
Value LowerTriangle(const Value& a);
Value UpperTriangle(const Value& a);
// `order` lists the wanted rows of each matrix.
Value TakeRows(const Value& a, const Value& order);

// Gives both the same batch dimensions.
Values BroadcastBatches(const Value& a, const Value& b);

// At full precision, whatever the user has allowed for the products of a model.
Value ExactMatmul(const Value& a, const Value& b);

// The first `columns` columns of Q, from the results of Householder.
Value OrthogonalFactor(const Value& vectors, const Value& scales, int64_t columns);

// Raises torch.linalg.LinAlgError unless all of `info` is zero.
void CheckInfo(const Value& info, const std::string& message);

}  // namespace torch_tpu::lower
