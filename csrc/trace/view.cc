#include "trace/view.h"

#include <algorithm>

#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace torch_tpu::trace {
namespace {

using namespace hlo;  // NOLINT(google-build-using-namespace)

// `count` elements, `stride` apart.
struct Run {
  int64_t count;
  int64_t stride;
};

int64_t Width(DType dtype) { return static_cast<int64_t>(c10::elementSize(dtype)); }

// Crops or pads to `count` elements.
Value Resize(const Value& x, int64_t count) {
  if (x.numel() == count) return x;
  return PadDim(Flatten(x), Constant(0, x.dtype()), 0, 0, count - x.numel());
}

// The same bytes as `count` elements of `dtype`, in some shape.
Value Reinterpret(const Value& x, DType dtype, int64_t count) {
  if (x.dtype() == dtype) return Resize(x, count);
  if (IsBool(x)) return Reinterpret(Convert(x, DType::Byte), dtype, count);
  if (IsComplex(x)) return Reinterpret(hlo::Stack({Real(x), Imag(x)}, -1), dtype, count);
  if (dtype == DType::Bool) return Convert(Reinterpret(x, DType::Byte, count), dtype);
  if (c10::isComplexType(dtype)) {
    Value pairs = Reshape(Reinterpret(x, c10::toRealValueType(dtype), 2 * count), {count, 2});
    return Complex(At(pairs, 1, 0), At(pairs, 1, 1));
  }
  int64_t parts = Width(dtype) / Width(x.dtype());
  if (parts <= 1) return Resize(Bitcast(x, dtype), count);
  return Bitcast(Reshape(Resize(x, count * parts), {count, parts}), dtype);
}

// Regroups the runs so that they begin and end where the stored array's dimensions do, if they
// can. A slice of rows then stays one, instead of flattening the array, which a TPU has to copy.
std::vector<Run> Align(const std::vector<Run>& runs, const Dims& boundaries) {
  std::vector<Run> aligned;
  for (auto [count, stride] : runs) {
    for (int64_t boundary : boundaries) {
      int64_t span = count * stride;
      if (stride < boundary && boundary < span && boundary % stride == 0 && span % boundary == 0) {
        aligned.push_back({span / boundary, boundary});
        count = boundary / stride;
      }
    }
    aligned.push_back({count, stride});
  }
  for (int64_t boundary : boundaries) {
    auto crosses = [&](const Run& run) {
      return run.stride <= boundary && boundary < run.count * run.stride;
    };
    if (std::ranges::none_of(aligned, crosses)) aligned.push_back({1, boundary});
  }
  std::ranges::stable_sort(aligned, std::greater<>(), &Run::stride);
  return aligned;
}

}  // namespace

void RequireFit(const Geometry& geometry) {
  const auto& [sizes, strides, offset, dtype, storage_bytes] = geometry;
  int64_t last = offset;
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  TORCH_CHECK((last + 1) * Width(dtype) <= storage_bytes, "a tensor of sizes ",
              c10::IntArrayRef(sizes), " does not fit in its storage of ", storage_bytes, " bytes");
}

View::View(Geometry geometry, const Type* stored) : geometry_(std::move(geometry)) {
  RequireFit(geometry_);
  const Dims& strides = geometry_.strides;
  DType dtype = geometry_.dtype;
  capacity_ = (geometry_.storage_bytes + Width(dtype) - 1) / Width(dtype);
  for (int64_t dim = 0; dim < std::ssize(strides); ++dim) {
    if (geometry_.sizes[dim] > 1 && strides[dim] > 0) order_.push_back(dim);
  }
  std::ranges::stable_sort(order_, std::greater<>(), [&](int64_t dim) { return strides[dim]; });

  if (stored && stored->dtype == dtype && Product(stored->shape) == capacity_) {
    box_ = FindBox(stored->shape);
    stepped_slice_ = FindSteppedSlice(stored->shape);
  }
  if (!box_) box_ = FindBox({capacity_});
}

std::optional<View::Box> View::FindSteppedSlice(const Dims& stored_shape) const {
  if (stored_shape.size() != geometry_.sizes.size() || !std::ranges::is_sorted(order_))
    return std::nullopt;
  Box box{.grid = stored_shape, .counts = geometry_.sizes};
  Dims units = StridesOf(stored_shape);
  for (size_t dim = 0; dim < units.size(); ++dim) {
    int64_t stride = box.counts[dim] > 1 ? geometry_.strides[dim] : units[dim];
    if (stride == 0 || stride % units[dim] != 0) return std::nullopt;
    int64_t step = stride / units[dim];
    int64_t start = geometry_.offset / units[dim] % box.grid[dim];
    if (start + (box.counts[dim] - 1) * step >= box.grid[dim]) return std::nullopt;
    box.steps.push_back(step);
  }
  return Product(box.steps) > 1 ? std::optional(box) : std::nullopt;
}

std::optional<View::Box> View::FindBox(const Dims& stored_shape) const {
  std::vector<Run> runs;
  for (int64_t dim : order_) {
    Run run{geometry_.sizes[dim], geometry_.strides[dim]};
    if (!runs.empty() && runs.back().stride == run.count * run.stride) {
      run.count *= runs.back().count;
      runs.pop_back();
    }
    runs.push_back(run);
  }

  Box box;
  int64_t outer = capacity_;
  for (auto [count, stride] : Align(runs, Join(StridesOf(stored_shape), {1}))) {
    if (count == 1 && (stride >= outer || outer % stride != 0)) continue;
    int64_t unit = std::gcd(stride, outer);
    int64_t start = geometry_.offset % outer / unit;
    if (start + (count - 1) * (stride / unit) >= outer / unit) return std::nullopt;
    box.grid.push_back(outer / unit);
    box.counts.push_back(count);
    box.steps.push_back(stride / unit);
    outer = unit;
  }
  return box;
}

Dims View::Box::Spans() const {
  Dims spans;
  for (size_t i = 0; i < counts.size(); ++i) spans.push_back((counts[i] - 1) * steps[i] + 1);
  return spans;
}

Values View::Starts(const Box& box, const Value& runtime_offset) const {
  Dims units = StridesOf(box.grid);
  Dims spans = box.Spans();
  Values starts;
  for (size_t i = 0; i < units.size(); ++i) {
    bool is_dynamic = runtime_offset.defined() && spans[i] < box.grid[i];
    starts.push_back(
        is_dynamic ? runtime_offset / units[i] % box.grid[i]
                   : Constant(geometry_.offset / units[i] % box.grid[i], IndexDType(capacity_)));
  }
  return starts;
}

Value View::Addresses(const Value& runtime_offset) const {
  DType dtype = IndexDType(capacity_);
  Dims shape = Pick(geometry_.sizes, order_);
  Value address = runtime_offset.defined() ? runtime_offset : Constant(geometry_.offset, dtype);
  for (int64_t i = 0; i < std::ssize(order_); ++i) {
    address = address + Iota(shape, i, dtype) * geometry_.strides[order_[i]];
  }
  return address;
}

Value View::Read(const Value& stored, const Value& runtime_offset) const {
  if (!stored.defined()) return Constant(0, geometry_.dtype, geometry_.sizes);
  Value all = Reinterpret(stored, geometry_.dtype, capacity_);
  const std::optional<Box>& box = stepped_slice_ ? stepped_slice_ : box_;
  Value part;
  if (!box) {
    part = Gather(Flatten(all), {0}, {Addresses(runtime_offset)});
  } else if (box->counts == box->grid) {
    part = std::move(all);
  } else {
    // XLA turns this into a plain slice when the starts are constants.
    Dims spans = box->Spans();
    Value window = DynamicSlice(Reshape(all, box->grid), Starts(*box, runtime_offset), spans);
    part = Slice(window, Dims(spans.size(), 0), spans, box->steps);
  }

  // Dimensions of size 1 or stride 0 go first, as ones.
  Dims order = Join(OtherDims(order_, std::ssize(geometry_.sizes)), order_);
  Dims shape = Join(Dims(order.size() - order_.size(), 1), Pick(geometry_.sizes, order_));
  if (std::ranges::is_sorted(order_)) {
    part = Reshape(part, Pick(shape, Inverse(order)));
  } else {
    part = Transpose(Reshape(part, shape), Inverse(order));
  }
  return BroadcastTo(part, geometry_.sizes);
}

Value View::Write(const Value& stored, const Value& value, const Value& runtime_offset) const {
  // Along a dimension of stride 0, every element is the same one.
  Dims still = OtherDims(order_, value.rank());
  Value part = value;
  for (int64_t dim : still) part = SliceDim(part, dim, 0, 1);
  if (!std::ranges::is_sorted(order_)) part = Transpose(part, Join(still, order_));

  DType dtype = geometry_.dtype;
  // Keeping the stored shape lets the new value take over the old one's buffer.
  bool same_type = stored.defined() && stored.dtype() == dtype && stored.numel() == capacity_;
  if (box_ && box_->counts == box_->grid) {
    return Reshape(part, same_type ? stored.shape() : DenseType().shape);
  }
  if (!stored.defined()) return WritePart(Constant(0, dtype, {capacity_}), part, runtime_offset);
  if (same_type) return Reshape(WritePart(stored, part, runtime_offset), stored.shape());

  // The rest of the storage holds another dtype, whose bits only integers are sure to preserve.
  bool is_foreign = c10::toRealValueType(stored.dtype()) != c10::toRealValueType(dtype);
  DType carrier = is_foreign && !c10::isComplexType(dtype) ? BitsOf(dtype) : dtype;
  return WritePart(Reinterpret(stored, carrier, capacity_),
                   Reinterpret(part, carrier, part.numel()), runtime_offset);
}

Value View::WritePart(const Value& all, const Value& part, const Value& runtime_offset) const {
  if (!box_) {
    return Scatter(Flatten(all), {0}, {Flatten(Addresses(runtime_offset))}, Flatten(part),
                   Overwrite);
  }
  Value grid = Reshape(all, box_->grid);
  Values starts = Starts(*box_, runtime_offset);
  Value window = Reshape(part, box_->counts);
  if (Dims spans = box_->Spans(); spans != box_->counts) {
    Dims none(spans.size(), 0);
    Dims gaps = box_->steps;
    for (int64_t& gap : gaps) --gap;
    auto spread = [&](const Value& x) { return Pad(x, Constant(0, x.dtype()), none, none, gaps); };
    window = Select(spread(Constant(true, DType::Bool, box_->counts)), spread(window),
                    DynamicSlice(grid, starts, spans));
  }
  return DynamicUpdateSlice(grid, window, starts);
}

Hash View::Solution() const {
  Hash hash = Hash().Add(stepped_slice_.has_value());
  return box_ ? hash.Add(box_->grid).Add(box_->counts).Add(box_->steps) : hash;
}

Type View::DenseType() const {
  bool is_contiguous = std::ranges::is_sorted(order_) && Product(geometry_.sizes) == capacity_;
  return {is_contiguous ? geometry_.sizes : Pick(geometry_.sizes, order_), geometry_.dtype};
}

}  // namespace torch_tpu::trace
