#include "dispatch/record.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include "base/lru.h"
#include "base/settings.h"
#include "device/generator.h"
#include "device/tensor.h"
#include "dispatch/composites.h"
#include "dispatch/copy.h"
#include "dispatch/fallback.h"
#include "dispatch/phase.h"
#include "tape/tape.h"
#include "trace/signature.h"
#include "trace/trace.h"

namespace torch_tpu::device {
namespace {

using graph::Tape;
using SignatureRef = std::shared_ptr<const Signature>;

// Guarded by the device's tape.
FunctionLru<SignatureRef>& Signatures(c10::DeviceIndex device) {
  static auto& caches = *new std::vector<FunctionLru<SignatureRef>>(kMaxDevices);
  return caches[device];
}

// Slicing a dataset or writing a cache moves the offset at every step, so there it must stay out
// of the key. Within the results of one tape, offsets are fixed and better left as constants.
bool HasRuntimeOffset(const at::Tensor& tensor, uint64_t epoch) {
  const graph::Storage& state = StateOf(tensor);
  bool is_old = state.data && state.birth_epoch != epoch;
  return is_old && tensor.numel() > 0 && !FillsStorage(tensor);
}

Hash KeyOf(const Call& call, const Tape::Access& tape) {
  Hash key = call.key;
  for (const Call::Operand& operand : call.operands) {
    const at::Tensor& tensor = *operand.tensor;
    graph::Storage& state = StateOf(tensor);
    TORCH_CHECK(!state.traced, "a placeholder has outlived the decomposition that it was made for");
    if (!state.data) {
      key.Add(~tensor.storage_offset());
      continue;
    }
    if (state.data->untyped) Retype(tensor);
    const Type& stored = state.data->type();
    key.Add(static_cast<uint64_t>(stored.dtype)).Add(stored.shape);
    if (HasRuntimeOffset(tensor, tape->epoch())) {
      key.Add(-1).Add(graph::View(GeometryOf(tensor), &stored).Solution());
    } else {
      key.Add(tensor.storage_offset());
    }
  }
  return key;
}

std::vector<OperandState> StatesOf(const Call& call, const Tape::Access& tape) {
  std::vector<OperandState> states;
  for (const Call::Operand& operand : call.operands) {
    const graph::DataRef& data = StateOf(*operand.tensor).data;
    states.push_back({data ? std::optional(data->type()) : std::nullopt,
                      HasRuntimeOffset(*operand.tensor, tape->epoch())});
  }
  return states;
}

// A composite op such as one_hot makes its result by writing to a new tensor that Python has yet to
// see. If that write fails, the result must be lost, and not go back to being zeros.
bool IsScratch(const at::Tensor& tensor, uint64_t epoch) {
  auto is_in_python = [](const at::TensorBase& one) {
    return one.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
  };
  if (is_in_python(tensor) || (tensor.is_view() && is_in_python(tensor._base()))) return false;
  return StateOf(tensor).birth_epoch == epoch || settings().mode != Mode::kFused;
}

// For each of the kernel's results, the value that a fault should leave in its storage, or null.
c10::SmallVector<graph::Data*, 4> PreviousValues(const Call& call, const Signature& signature,
                                                 uint64_t epoch) {
  c10::SmallVector<graph::Data*, 4> previous;
  // An op that reads no tensor, such as zero_, cannot follow from a fault.
  if (call.overload.written.empty() || !signature.reads_storage) return previous;
  for (size_t i = 0; i < signature.destinations.size(); ++i) {
    auto [is_fresh, index] = signature.destinations[i];
    graph::Data* old = is_fresh ? nullptr : StateOf(*call.operands[index].tensor).data.get();
    bool can_return = old && !old->is_lost() && old->type() == *signature.kernel->results[i].type &&
                      !IsScratch(*call.operands[index].tensor, epoch);
    previous.push_back(can_return ? old : nullptr);
  }
  return previous;
}

Tensors Append(const Call& call, const Signature& signature, const Tape::Access& tape,
               graph::Phase phase) {
  Tensors fresh;
  for (const auto& [sizes, strides, dtype] : signature.fresh) {
    fresh.push_back(dtype == DType::Undefined ? at::Tensor()
                                              : NewTensor(call.device, dtype, sizes, strides));
  }
  StreamPosition position{};
  if (signature.draws > 0) position = Reserve(call.generator, call.device, signature.draws);
  if (!signature.kernel) return fresh;

  using Source = Signature::Source;
  auto number_from = [&](const Source& source) -> c10::Scalar {
    if (source.kind == Source::kScalar) return call.scalars[source.index];
    if (source.kind == Source::kOffset) return call.operands[source.index].tensor->storage_offset();
    return source.kind == Source::kSeed ? position.seed : position.offset;
  };
  c10::SmallVector<graph::DataRef, 4> numbers;
  c10::SmallVector<Tape::Operand, 8> operands;
  for (const Source& source : signature.sources) {
    if (source.kind == Source::kStorage) {
      operands.push_back({StateOf(*call.operands[source.index].tensor).data.get()});
    } else {
      numbers.push_back(tape->Number(number_from(source), source.dtype, source.overflow));
      operands.push_back({numbers.back().get(), /*is_scalar=*/true});
    }
  }

  auto results = tape->Append(
      {signature.kernel, operands, PreviousValues(call, signature, tape->epoch()), phase});
  for (size_t i = 0; i < results.size(); ++i) {
    auto [is_fresh, index] = signature.destinations[i];
    graph::Storage& state = StateOf(is_fresh ? fresh[index] : *call.operands[index].tensor);
    if (!state.data) state.birth_epoch = tape->epoch();
    state.data = results[i];
  }
  tape->FinishOp();
  return fresh;
}

// The tape would give an answer, but the CPU refuses these, and so a program that relies on one
// would work nowhere else.
void CheckOverlaps(const Call& call) {
  for (const Call::Operand& output : call.operands) {
    if (!output.written) continue;
    for (const Call::Operand& input : call.operands) {
      if (input.written) continue;
      if (call.overload.overlap == Overload::Overlap::kNone) {
        at::assert_no_overlap(*output.tensor, *input.tensor);
      } else {
        at::assert_no_partial_overlap(*output.tensor, *input.tensor);
      }
    }
  }
}

// A backward pass that has raised leaves lost gradients, where the CPU, which raises earlier,
// leaves none. The next pass accumulates into them as if they were zero.
void ForgetLostGradients(const Call& call) {
  for (const Call::Operand& operand : call.operands) {
    if (!operand.written) continue;
    graph::DataRef& data = StateOf(*operand.tensor).data;
    if (!data || !data->is_lost()) continue;
    graph::FaultRef fault = data->FaultFor(graph::CurrentThread());
    if (fault->stops_training && fault->is_reported) data = nullptr;
  }
}

// Returns null once the call is on the tape, or else the signature that says what is in the way.
SignatureRef TryAppend(const Call& call, Tensors& fresh) {
  graph::Phase phase = EnterPhase(call.device);
  if (call.overload.overlap != Overload::Overlap::kAny) CheckOverlaps(call);

  // Another thread may write to an operand during the analysis, so the key is then taken anew.
  for (;;) {
    Hash key;
    std::vector<OperandState> states;
    {
      Tape::Access tape = Tape::Lock(call.device);
      if (phase == graph::Phase::kBackward) ForgetLostGradients(call);
      key = KeyOf(call, tape);
      if (const SignatureRef* found = Signatures(call.device).Find(key)) {
        const Signature& signature = **found;
        if (signature.refusal || !signature.resizes.empty()) return *found;
        fresh = Append(call, signature, tape, phase);
        return signature.reads_size ? *found : nullptr;
      }
      states = StatesOf(call, tape);
    }
    auto signature = std::make_shared<const Signature>(Analyze(call, states));
    Tape::Access tape = Tape::Lock(call.device);
    Signatures(call.device)
        .Add(key, signature, signature->kernel ? signature->kernel->definition.size() : 0);
  }
}

Tensors FallBack(const Overload& overload, Stack stack, const std::string& reason) {
  if (!overload.handle) throw Refusal(reason);
  RunOnCpu(*overload.handle, stack, reason, overload.written);
  Tensors fresh;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (overload.returned[i]) continue;
    ForEachLeaf(stack[i], [&](const c10::IValue& leaf) { fresh.push_back(leaf.toTensor()); });
  }
  return fresh;
}

// An op on lists of tensors reads them all before it writes any, but the CPU updates a tensor twice
// if it is listed twice.
void RecordOneByOne(const Overload& overload, c10::ArrayRef<c10::IValue> arguments) {
  size_t count = 0;
  for (size_t index : overload.written) {
    if (arguments[index].isList()) count = std::max(count, arguments[index].toListRef().size());
  }
  for (size_t i = 0; i < count; ++i) {
    Stack single = arguments.vec();
    for (c10::IValue& argument : single) {
      if (!argument.isTensorList() || argument.toListRef().size() != count) continue;
      argument = std::vector{argument.toListRef()[i].toTensor()};
    }
    RecordCall(overload, single);
  }
}

}  // namespace

Tensors RecordCall(const Overload& overload, c10::ArrayRef<c10::IValue> arguments) {
  if (Trace* trace = Trace::Current()) return Tensors(trace->Run(overload, arguments));

  Call call(overload, arguments);
  if (call.host_index) {
    Stack uploaded = arguments.vec();
    c10::IValue& index = uploaded[*call.host_index];
    index = index.toTensor().to(c10::Device(kTpu, call.device));
    return RecordCall(overload, uploaded);
  }
  if (call.repeats_storage_in_list && overload.handle && overload.returned.empty()) {
    RecordOneByOne(overload, arguments);
    return {};
  }
  Tensors fresh;
  SignatureRef obstacle = TryAppend(call, fresh);
  if (obstacle && obstacle->reads_size) {
    auto size = fresh[0].item<int64_t>();
    call.size = size;
    call.key.Add(size);
    obstacle = TryAppend(call, fresh);
  }
  if (!obstacle) return fresh;

  if (const auto& refusal = obstacle->refusal) return FallBack(overload, arguments.vec(), *refusal);
  for (const auto& [index, shape] : obstacle->resizes) {
    const at::Tensor& out = *call.operands[index].tensor;
    at::native::resize_output_check(out, shape.sizes);
    ResizeOutput(out, shape.sizes, shape.strides);
  }
  return RecordCall(overload, arguments);
}

void Record(const Overload& overload, Stack& stack) {
  if (overload.takes_indices) PrepareIndices(overload, stack);
  size_t count = overload.schema.arguments().size();
  Return(overload, stack, RecordCall(overload, torch::jit::last(stack, count)));
}

std::vector<at::Tensor> Record(const std::string& name, Stack arguments) {
  Record(FindOverload(name), arguments);
  std::vector<at::Tensor> results;
  for (const c10::IValue& result : arguments) {
    ForEachLeaf(result, [&](const c10::IValue& leaf) { results.push_back(leaf.toTensor()); });
  }
  return results;
}

}  // namespace torch_tpu::device
