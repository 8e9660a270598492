#include "dispatch/sparse.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_embedding_bag_dense_backward.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_sparse_csr_tensor_unsafe.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding_sparse_backward.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>

#include "device/library.h"
#include "device/tensor.h"
#include "dispatch/fallback.h"
#include "dispatch/op_names.h"
#include "dispatch/record.h"
#include "hlo/shape.h"
#include "trace/call.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::Scalar;

// For the ops in these lists, the CPU's kernels only call other ops, and so suit any device.
constexpr const char* kOfAnySparseLayout =
    "_nnz _to_dense _to_sparse _to_sparse.sparse_dim _to_sparse_csr _to_sparse_csc clone copy_ "
    "dense_dim sparse_dim empty.memory_format empty_like resize_as_sparse_ values zero_ sum "
    "isinf isnan isneginf isposinf is_pinned signbit threshold_backward relu relu_";
constexpr const char* kUnaryOnValues =
    "abs asin asinh atan atanh ceil erf erfinv expm1 floor frac log1p neg round sgn sign sin sinh "
    "sqrt tan tanh trunc deg2rad rad2deg";
constexpr const char* kOfCoordinates =
    "_coalesced_ _dimI _dimV _indices _values indices is_coalesced _sparse_coo_tensor_with_dims "
    "_sparse_coo_tensor_with_dims_and_tensors copy_sparse_to_sparse_ sparse_resize_ "
    "sparse_resize_and_clear_ zeros.out add.Tensor add_.Tensor sub.Tensor sub_.Tensor sub.out "
    "div.Tensor div_.Tensor div.out pow.Tensor_Scalar mul.Tensor mul_.Tensor nan_to_num "
    "nan_to_num_ any native_norm native_norm.ScalarOpt_dim_dtype norm.ScalarOpt_dim "
    "norm.ScalarOpt_dim_dtype sum.dim_IntList cat permute unsqueeze narrow_copy "
    "_sparse_broadcast_to view_as_complex view_as_real";
constexpr const char* kOfCompressedRows =
    "crow_indices col_indices ccol_indices row_indices resize_ mul.Scalar mul_.Scalar "
    "select.int select_copy.int";
constexpr const char* kFromDense = "_to_sparse _to_sparse.sparse_dim _to_sparse_csr _to_sparse_csc";

bool IsDense(const Tensor& x) { return x.layout() == c10::kStrided; }

Tensor SparseLike(const Tensor& like, const Tensor& indices, const Tensor& values,
                  bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, like.sizes(),
                                       values.options().layout(c10::kSparse), is_coalesced);
}

c10::List<std::optional<Tensor>> CoordinatesOf(const Tensor& sparse) {
  c10::List<std::optional<Tensor>> coordinates;
  for (const Tensor& along : sparse._indices().unbind()) coordinates.push_back(along);
  return coordinates;
}

// Numbers the entries in row-major order.
Tensor PlacesOf(const Tensor& sparse) {
  Tensor places = sparse._indices().new_zeros({sparse._nnz()});
  for (int64_t dim = 0; dim < sparse.sparse_dim(); ++dim)
    places = places.mul(sparse.size(dim)).add(sparse._indices()[dim]);
  return places;
}

// Sorts the entries, and sums those with equal indices. The host reads how many are left.
Tensor Coalesce(const Tensor& self) {
  Tensor values = self._values();
  if (self._nnz() < 2) return SparseLike(self, self._indices().clone(), values.clone(), true);
  auto [distinct, targets, counts] =
      at::_unique2(PlacesOf(self), /*sorted=*/true, /*return_inverse=*/true);
  Tensor indices = self._indices().new_zeros({self.sparse_dim(), distinct.numel()});
  Tensor sums = values.new_zeros(hlo::WithSize(values.sizes().vec(), 0, distinct.numel()));
  return SparseLike(self, indices.index_copy(1, targets, self._indices()),
                    sums.index_add(0, targets, values), true);
}

Tensor Scaled(const Tensor& values, const Scalar& factor) {
  return factor.equal(1) ? values : values.mul(factor);
}

// Adds to 16-bit floats, and rounds each sum once. An accumulating index_put_ would do that by
// widening the whole table. Here, entries with equal indices get their common total, and write it.
Tensor& AddToNarrowTable(Tensor& table, const Tensor& sparse, const Tensor& values) {
  Tensor places = PlacesOf(sparse);
  Tensor groups = at::searchsorted(std::get<0>(places.sort()), places);
  Tensor wide = values.to(DType::Float);
  Tensor totals = wide.new_zeros(wide.sizes()).index_add(0, groups, wide).index_select(0, groups);
  c10::List<std::optional<Tensor>> coordinates = CoordinatesOf(sparse);
  return table.index_put_(coordinates, totals.add(table.index(coordinates)).to(table.dtype()));
}

// A dense tensor is updated only at the entries, which is what makes a sparse optimizer cheap.
Tensor& AddSparse(const Tensor& self, const Tensor& other, const Scalar& alpha, Tensor& out) {
  TORCH_CHECK(other.is_sparse(), "add(sparse, dense) is not supported. Use add(dense, sparse)");
  TORCH_CHECK(self.sizes() == other.sizes(), "add needs a sparse tensor of the sizes ",
              self.sizes(), ", but got ", other.sizes());
  DType dtype = at::result_type(self, other);
  TORCH_CHECK(c10::canCast(dtype, out.scalar_type()), "Can't convert result type ", dtype,
              " to output ", out.scalar_type(), " in add operation");
  Tensor values = Scaled(other._values().to(dtype), alpha).to(out.scalar_type());
  if (self.is_sparse()) {
    if (other._nnz() == 0) return out.copy_(self);
    if (self._nnz() == 0)
      return out.copy_(SparseLike(other, other._indices(), values, other.is_coalesced()));
    TORCH_CHECK(self.sparse_dim() == other.sparse_dim(),
                "add needs equally many sparse dimensions");
    Tensor both = SparseLike(self, at::cat({self._indices(), other._indices()}, 1),
                             at::cat({self._values().to(values.dtype()), values}), false);
    // A running sum, such as an optimizer's momentum, must not grow without bound.
    bool must_merge =
        both._values().numel() > both.numel() || (self.is_coalesced() && other.is_coalesced());
    return out.copy_(must_merge ? Coalesce(both) : both);
  }
  if (!out.is_same(self)) out.resize_(self.sizes()).copy_(self);
  if (other.sparse_dim() == 0) return out.add_(values.sum(0));
  if (c10::isReducedFloatingType(out.scalar_type())) return AddToNarrowTable(out, other, values);
  return out.index_put_(CoordinatesOf(other), values, /*accumulate=*/true);
}

// Returns the values of a dense or sparse tensor at the entries of `mask`.
Tensor ValuesAt(const Tensor& source, const Tensor& mask) {
  if (IsDense(source)) {
    return mask.sparse_dim() > 0 ? source.index(CoordinatesOf(mask))
                                 : source.expand(mask._values().sizes()).clone();
  }
  TORCH_CHECK(source.sparse_dim() == mask.sparse_dim(),
              "sparse_mask() needs equally many sparse dimensions");
  Tensor sorted = source.coalesce();
  if (sorted._nnz() == 0) return sorted._values().new_zeros(mask._values().sizes());
  Tensor present = PlacesOf(sorted);
  Tensor wanted = PlacesOf(mask);
  Tensor nearest = at::searchsorted(present, wanted).clamp_max(sorted._nnz() - 1);
  Tensor is_absent = present.index_select(0, nearest).ne(wanted);
  Dims column = hlo::WithSize(Dims(1 + mask.dense_dim(), 1), 0, mask._nnz());
  return sorted._values().index_select(0, nearest).masked_fill(is_absent.view(column), 0);
}

Tensor SparseMask(const Tensor& source, const Tensor& mask) {
  TORCH_CHECK(source.sizes() == mask.sizes(), "sparse_mask(): operands have incompatible sizes; ",
              "self has size ", source.sizes(), " but mask has size ", mask.sizes());
  return SparseLike(mask, mask._indices().clone(), ValuesAt(source, mask), mask.is_coalesced());
}

// Takes one sparse and one dense factor, in either order.
Tensor& MultiplyEntries(const Tensor& a, const Tensor& b, Tensor& out) {
  const Tensor& sparse = a.is_sparse() ? a : b;
  const Tensor& dense = a.is_sparse() ? b : a;
  Tensor factors =
      dense.dim() == 0 ? dense : SparseMask(dense.expand(sparse.sizes()), sparse)._values();
  return out.copy_(
      SparseLike(sparse, sparse._indices(), sparse._values().mul(factors), sparse.is_coalesced()));
}

// The entries of a matrix in any sparse layout.
struct Entries {
  explicit Entries(const Tensor& matrix) {
    Tensor coordinates = matrix.is_sparse() ? matrix : matrix.to_sparse();
    rows = coordinates._indices()[0];
    columns = coordinates._indices()[1];
    values = coordinates._values();
  }

  // Returns what each entry adds to its row of the product with `dense`.
  Tensor Terms(const Tensor& dense) const {
    DType wide = at::toOpMathType(values.scalar_type());
    return dense.index_select(0, columns).to(wide).mul(values.unsqueeze(1));
  }

  Tensor rows, columns, values;
};

void RequireProduct(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.size(-1) == b.size(-2), "mat1 and mat2 shapes cannot be multiplied (", a.sizes(),
              " and ", b.sizes(), ")");
  TORCH_CHECK(a.dtype() == b.dtype(), "expected mat1 and mat2 to have the same dtype, but got ",
              a.dtype(), " and ", b.dtype());
}

Tensor SparseProduct(const Tensor& a, const Tensor& b) {
  RequireProduct(a, b);
  if (IsDense(a)) return SparseProduct(b.t(), a.t()).t().contiguous();
  Entries entries(a);
  Tensor terms = entries.Terms(b);
  return terms.new_zeros({a.size(0), b.size(1)}).index_add_(0, entries.rows, terms).to(b.dtype());
}

Tensor ScaleAndAdd(const Tensor& x, const Tensor& product, const Scalar& beta,
                   const Scalar& alpha) {
  return beta.equal(0) ? Scaled(product, alpha) : Scaled(product, alpha).add(x, beta);
}

Tensor AddSparseProduct(const Tensor& x, const Tensor& a, const Tensor& b, const Scalar& beta,
                        const Scalar& alpha) {
  return ScaleAndAdd(x.expand({a.size(0), b.size(1)}), SparseProduct(a, b), beta, alpha);
}

Tensor SparseVectorProduct(const Tensor& matrix, const Tensor& vector) {
  return SparseProduct(matrix, vector.unsqueeze(1)).squeeze(1);
}

// Computes the product of two dense matrices only at the entries of `pattern`.
Tensor SampledProduct(const Tensor& pattern, const Tensor& a, const Tensor& b, const Scalar& beta,
                      const Scalar& alpha) {
  RequireProduct(a, b);
  Dims batch = a.sizes().slice(0, a.dim() - 2).vec();
  Dims sizes = hlo::Join(batch, {a.size(-2), b.size(-1)});
  TORCH_CHECK(pattern.layout() == c10::kSparseCsr && at::is_expandable_to(pattern.sizes(), sizes),
              "sampled_addmm needs a CSR tensor of the sizes ", c10::IntArrayRef(sizes));
  auto batched = [&](const Tensor& x) {
    return x.expand(hlo::Join(batch, {x.size(-1)})).contiguous();
  };
  Tensor starts = batched(pattern.crow_indices());
  Tensor columns = batched(pattern.col_indices());
  Tensor rows = at::searchsorted(starts, batched(at::arange(columns.size(-1), starts.options())),
                                 /*out_int32=*/false, /*right=*/true)
                    .sub(1);
  auto lines = [&](const Tensor& x, const Tensor& which) {
    return x.take_along_dim(which.to(DType::Long).unsqueeze(-1), -2);
  };
  Tensor products = lines(a, rows).mul(lines(b.mT(), columns)).sum(-1);
  return at::_sparse_csr_tensor_unsafe(starts.clone(), columns.clone(),
                                       ScaleAndAdd(pattern.values(), products, beta, alpha), sizes,
                                       pattern.options());
}

// Returns the product with another reduction than the sum, and for an extreme, its entry.
std::tuple<Tensor, Tensor> ReducedProduct(const Tensor& a, const Tensor& b, std::string_view kind) {
  RequireProduct(a, b);
  std::string reduction(kind == "max" ? "amax" : kind == "min" ? "amin" : kind);
  Entries entries(a);
  Tensor terms = entries.Terms(b);
  Tensor rows = entries.rows.unsqueeze(1).expand_as(terms);
  Tensor out =
      terms.new_zeros({a.size(0), b.size(1)}).scatter_reduce(0, rows, terms, reduction, false);
  Tensor sources = a.col_indices().new_empty({0});
  if (reduction == "amax" || reduction == "amin") {
    int64_t count = terms.size(0);
    Tensor numbers = at::arange(count, sources.options()).unsqueeze(1);
    Tensor wins = terms.eq(out.gather(0, rows)).logical_or(terms.isnan());
    sources = sources.new_full(out.sizes(), count)
                  .scatter_reduce(0, rows, numbers.where(wins, count), "amin");
  }
  return {out.to(b.dtype()), sources};
}

Tensor RowStarts(const Tensor& rows, int64_t count, bool is_int32) {
  return at::searchsorted(rows.contiguous(), at::arange(count + 1, rows.options()), is_int32);
}

// Returns the coordinates of the entries, with those of the batch first.
Tensor Decompress(const Tensor& starts, const Tensor& columns, bool is_int32, bool transposes) {
  std::vector<Tensor> coordinates;
  for (int64_t dim = 0; dim < columns.dim(); ++dim) {
    Dims shape = hlo::WithSize(Dims(columns.dim(), 1), dim, columns.size(dim));
    coordinates.push_back(at::arange(shape[dim], starts.options()).view(shape).expand_as(columns));
  }
  coordinates.back() = at::searchsorted(starts.contiguous(), coordinates.back().contiguous(),
                                        /*out_int32=*/false, /*right=*/true)
                           .sub(1);
  coordinates.insert(coordinates.end() - transposes, columns);
  return at::stack(coordinates).flatten(1).to(is_int32 ? DType::Int : DType::Long);
}

Tensor EmbeddingBagBackward(const Tensor& grad, const Tensor& indices, const Tensor& /*offsets*/,
                            const Tensor& bags, const Tensor& sizes, const Tensor& sources,
                            int64_t rows, bool scale_by_frequency, int64_t mode, bool is_sparse,
                            const std::optional<Tensor>& weights, int64_t padding_row) {
  if (!is_sparse) {
    return at::_embedding_bag_dense_backward(grad, indices, bags, sizes, sources, rows,
                                             scale_by_frequency, mode, weights, padding_row);
  }
  Tensor of_rows = Record("bag_rows_backward", {grad, bags, sizes, mode, weights})[0];
  return at::embedding_sparse_backward(of_rows.to(grad.dtype()), indices, rows, padding_row,
                                       scale_by_frequency);
}

using CallTensors = std::vector<Tensor>;

bool IsPlainMatrix(const Tensor& x) {
  bool has_blocks = x.layout() == c10::kSparseBsr || x.layout() == c10::kSparseBsc;
  return x.dim() == 2 && (IsDense(x) || (x.dense_dim() == 0 && !has_blocks));
}

// Whether the last two operands are a sparse and a dense matrix, and any other is dense.
bool IsMixedProduct(const CallTensors& all) {
  return IsPlainMatrix(all.back()) && IsPlainMatrix(all[all.size() - 2]) &&
         std::ranges::count_if(all, IsDense) + 1 == std::ssize(all) &&
         (all.size() == 2 || IsDense(all[0]));
}

bool IsMixedMultiplication(const CallTensors& all) {
  const Tensor& sparse = all[0].is_sparse() ? all[0] : all[1];
  const Tensor& other = all[0].is_sparse() ? all[1] : all[0];
  return IsDense(other) && all[2].is_sparse() &&
         at::is_expandable_to(other.sizes(), sparse.sizes());
}

// A kernel for the calls that `covers` accepts. The others go to the CPU.
class PartialKernel final : public c10::OperatorKernel {
 public:
  PartialKernel(c10::KernelFunction kernel, bool (*covers)(const CallTensors&))
      : kernel_(std::move(kernel)), covers_(covers) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, trace::Stack* stack) {
    if (covers_(trace::TensorsIn(torch::jit::last(*stack, op.schema().arguments().size()))))
      return kernel_.callBoxed(op, keys, stack);
    RunOnCpu(op, *stack, "the tpu device has no kernel for these sparse operands");
  }

 private:
  c10::KernelFunction kernel_;
  bool (*covers_)(const CallTensors&);
};

template <typename Function>
torch::CppFunction Partly(Function* function, bool (*covers)(const CallTensors&)) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<PartialKernel>(
      c10::KernelFunction::makeFromUnboxedRuntimeFunction(function), covers));
}

}  // namespace

void RegisterSparseOps() {
  auto& dense = device::NewLibrary();
  BorrowKernels(dense, kFromDense, DispatchKey::CPU);
  dense.impl("_convert_indices_from_coo_to_csr", RowStarts);
  dense.impl("_convert_indices_from_csr_to_coo", Decompress);
  dense.impl("_embedding_bag_backward", EmbeddingBagBackward);

  auto& coordinates = device::NewLibrary("aten", DispatchKey::SparsePrivateUse1);
  auto& compressed = device::NewLibrary("aten", DispatchKey::SparseCsrPrivateUse1);
  std::string common = WithInPlaceForms(kUnaryOnValues) + kOfAnySparseLayout + " ";
  BorrowKernels(coordinates, common + kOfCoordinates, DispatchKey::SparseCPU);
  BorrowKernels(compressed, common + kOfCompressedRows, DispatchKey::SparseCsrCPU);
  for (torch::Library* layout : {&coordinates, &compressed}) {
    layout->impl("mm", Partly(SparseProduct, IsMixedProduct));
    layout->impl("addmm", Partly(AddSparseProduct, IsMixedProduct));
    layout->impl("mv", Partly(SparseVectorProduct, [](const CallTensors& all) {
                   return IsPlainMatrix(all[0]) && IsDense(all[1]) && all[1].dim() == 1;
                 }));
  }
  coordinates.impl("_coalesce", Coalesce);
  coordinates.impl("add.out", AddSparse);
  coordinates.impl("mul.out", Partly(MultiplyEntries, IsMixedMultiplication));
  coordinates.impl("sparse_mask", SparseMask);
  compressed.impl("sparse_sampled_addmm", SampledProduct);
  compressed.impl("_sparse_mm_reduce_impl", Partly(ReducedProduct, [](const CallTensors& all) {
                    return all[0].layout() == c10::kSparseCsr && IsMixedProduct(all);
                  }));
  BorrowKernels(device::NewLibrary("c10d", DispatchKey::SparsePrivateUse1), "allreduce_",
                DispatchKey::PrivateUse1);
}

}  // namespace torch_tpu::dispatch
