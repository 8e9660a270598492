#include "dispatch/record.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include "base/settings.h"
#include "device/capture.h"
#include "device/generator.h"
#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/call_key.h"
#include "dispatch/collective.h"
#include "dispatch/composites.h"
#include "dispatch/fallback.h"
#include "dispatch/gradient_buckets.h"
#include "dispatch/phase.h"
#include "dispatch/registry.h"
#include "dispatch/segments.h"
#include "dispatch/sharding.h"
#include "dispatch/transfer.h"
#include "trace/signature.h"
#include "trace/trace.h"

namespace torch_tpu::dispatch {
namespace {

using device::Capture;
using device::DeviceState;
using device::StateOf;
using trace::Call;
using trace::Overload;
using trace::Signature;
using Source = Signature::Source;
using SignatureRef = std::shared_ptr<const Signature>;

// A composite op such as one_hot makes its result by writing to a new tensor that Python has yet to
// see. If that write fails, the result must be lost, and not go back to being zeros.
bool IsScratch(const at::Tensor& tensor, const tape::Tape& tape) {
  auto is_in_python = [](const at::TensorBase& one) {
    return one.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
  };
  if (is_in_python(tensor) || (tensor.is_view() && is_in_python(tensor._base()))) return false;
  return tape.IsRecent(StateOf(tensor).birth) || settings().mode != Mode::kFused;
}

// Returns, for each of the kernel's results, the value that a fault should leave in its storage, or
// null.
c10::SmallVector<tape::Data*, 4> PreviousValues(const Call& call, const Signature& signature,
                                                const tape::Tape& tape) {
  c10::SmallVector<tape::Data*, 4> previous;
  // An op that reads no tensor, such as zero_, cannot follow from a fault.
  if (call.overload.written.empty() || !signature.reads_storage) return previous;
  for (size_t i = 0; i < signature.destinations.size(); ++i) {
    auto [is_fresh, index] = signature.destinations[i];
    tape::Data* old = is_fresh ? nullptr : StateOf(*call.operands[index].tensor).data.get();
    bool can_return = old && !old->is_lost() && old->type() == *signature.kernel->results[i].type &&
                      !IsScratch(*call.operands[index].tensor, tape);
    previous.push_back(can_return ? old : nullptr);
  }
  return previous;
}

// The arrays that a call's kernel takes.
struct Operands {
  Operands(const Call& call, const Signature& signature, const DeviceState::Access& state,
           Capture* capture) {
    device::StreamPosition position{};
    std::pair<tape::DataRef, tape::DataRef> captured_position;
    if (signature.draws > 0)
      position = device::Reserve(call.generator, call.device, signature.draws);
    if (signature.draws > 0 && capture) {
      bool is_given = call.generator && call.generator->defined();
      captured_position = capture->Draw(is_given ? *call.generator : state->default_generator(),
                                        position, signature.draws);
    }

    auto scalar_from = [&](const Source& source) -> c10::Scalar {
      if (source.kind == Source::kScalar) return call.scalars[source.index];
      if (source.kind == Source::kOffset)
        return call.operands[source.index].tensor->storage_offset();
      return source.kind == Source::kSeed ? position.seed : position.offset;
    };
    for (const Source& source : signature.sources) {
      if (source.kind == Source::kStorage) {
        const at::Tensor& tensor = *call.operands[source.index].tensor;
        list.push_back({capture ? capture->Read(tensor) : StateOf(tensor).data.get()});
      } else if (source.kind == Source::kSeed && captured_position.first) {
        list.push_back({captured_position.first.get()});
      } else if (source.kind == Source::kCounter && captured_position.second) {
        list.push_back({captured_position.second.get()});
      } else {
        ElementBytes bytes = Encode(scalar_from(source), source.dtype, source.overflow);
        scalars.push_back(state->executor().scalars().Get(bytes, source.dtype));
        list.push_back({scalars.back().get(), /*is_scalar=*/true});
      }
    }
  }

  c10::SmallVector<tape::Op::Operand, 8> list;
  // Keeps the runtime scalars alive.
  c10::SmallVector<tape::DataRef, 4> scalars;
};

Tensors Append(const Call& call, const Signature& signature, const DeviceState::Access& state,
               tape::Phase phase, Capture* capture) {
  Tensors fresh;
  for (const auto& [sizes, strides, dtype] : signature.fresh) {
    fresh.push_back(dtype == DType::Undefined
                        ? at::Tensor()
                        : device::NewTensor(call.device, dtype, sizes, strides));
  }
  Operands operands(call, signature, state, capture);
  if (!signature.kernel) return fresh;

  const tape::Tape& tape = state->recorder().OwnTape();
  c10::SmallVector<const at::Tensor*, 4> destinations;
  for (auto [is_fresh, index] : signature.destinations) {
    destinations.push_back(is_fresh ? &fresh[index] : call.operands[index].tensor);
  }
  auto is_trained_on = [](const Call::Operand& operand) { return IsTrainedOn(*operand.tensor); };
  bool trains = IsOnMesh() && std::ranges::any_of(call.operands, is_trained_on);
  if (capture) {
    for (const at::Tensor& tensor : fresh) {
      if (tensor.defined()) StateOf(tensor).birth = tape.end();
    }
    capture->Append({signature.kernel, operands.list, {}, phase, trains}, destinations);
    return fresh;
  }

  CollectiveMarks& marks = CurrentCollectiveMarks();
  std::optional<int> segment_rows = Segments::OfThisThread().TakeNewRound();
  std::span results = state->recorder().Append({.kernel = signature.kernel,
                                                .operands = operands.list,
                                                .previous = PreviousValues(call, signature, tape),
                                                .phase = phase,
                                                .trains = trains,
                                                .collective = std::move(marks.call),
                                                .is_detached = marks.are_detached,
                                                .segment_rows = segment_rows});
  for (size_t i = 0; i < results.size(); ++i) {
    device::Storage& storage = StateOf(*destinations[i]);
    if (!storage.data) storage.birth = tape.latest();
    results[i]->is_sized_by_values = call.size.has_value();
    storage.Write(tape::DataRef::reclaim_copy(results[i]));
  }
  state->FinishOp();
  return fresh;
}

// The tape could compute a call whose arguments overlap. But the CPU refuses it, so a program that
// relied on that would work nowhere else.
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
    tape::DataRef& data = StateOf(*operand.tensor).data;
    if (!data || !data->is_lost()) continue;
    tape::FaultRef fault = data->FaultFor(tape::CurrentThread());
    if (fault->stops_training && fault->is_reported) data = nullptr;
  }
}

// Whether the call fills in one of many parts of a gradient, such as one expert's weights.
bool WritesOneOfManyParts(const Call& call) {
  constexpr size_t kLeastParts = 8;
  return std::ranges::any_of(call.operands, [](const Call::Operand& operand) {
    return operand.written &&
           kLeastParts * operand.tensor->nbytes() <= operand.tensor->storage().nbytes();
  });
}

// Returns null once the call is on the tape, or else the signature that says what is in the way.
SignatureRef TryAppend(const Call& call, Tensors& fresh) {
  tape::Phase phase = EnterPhase(call.device);
  if (call.overload.overlap != Overload::Overlap::kAny) CheckOverlaps(call);

  Capture* capture = Capture::Current();
  if (capture && call.device != capture->device()) Capture::Forbid("Using a second device");
  bool offsets_move = !capture && (Segments::OfThisThread().OnCall(call, phase) ||
                                   (phase == tape::Phase::kBackward && WritesOneOfManyParts(call)));

  // Retyping and lowering happen without the lock. Another thread may write to an operand
  // meanwhile, so the key is taken anew after either.
  for (;;) {
    std::optional<Hash> key;
    std::vector<trace::OperandState> operands;
    {
      DeviceState::Access state = DeviceState::Lock(call.device);
      const tape::Tape& tape = state->recorder().OwnTape();
      if (phase == tape::Phase::kBackward) ForgetLostGradients(call);
      for (size_t i = 0; capture && i < call.operands.size(); ++i) {
        capture->Touch(*call.operands[i].tensor);
      }
      auto offsets = offsets_move ? RuntimeOffsets::kAll : RuntimeOffsets::kIntoOldStorages;
      key = KeyOf(call, tape, offsets);
      const SignatureRef* found = key ? state->signatures().Find(*key) : nullptr;
      if (key && !found && !offsets_move) {
        offsets = ChooseOffsets(call, state, *key);
        found = state->signatures().Find(*key);
      }
      if (found) {
        const Signature& signature = **found;
        if (signature.refusal || !signature.resizes.empty()) return *found;
        SignatureRef obstacle = signature.reads_size ? *found : nullptr;
        fresh = Append(call, signature, state, phase, capture);
        return obstacle;
      }
      operands = StatesOf(call, tape, offsets);
    }
    if (!key) {
      for (const Call::Operand& operand : call.operands) Retype(*operand.tensor);
      continue;
    }
    auto signature = std::make_shared<const Signature>(trace::Analyze(call, operands));
    size_t text_bytes = signature->kernel ? signature->kernel->definition.size() : 0;
    DeviceState::Lock(call.device)->signatures().Add(*key, signature, text_bytes);
  }
}

// Replaces the arguments on `stack` by what the overload returns, given its new tensors.
void Return(const Overload& overload, trace::Stack& stack, c10::ArrayRef<at::Tensor> fresh) {
  size_t first = stack.size() - overload.schema.arguments().size();
  c10::SmallVector<c10::IValue, 4> returns;
  const auto* next = fresh.begin();
  for (size_t i = 0; i < overload.returned.size(); ++i) {
    if (const std::optional<size_t>& argument = overload.returned[i]) {
      returns.push_back(stack[first + *argument]);
    } else if (overload.schema.returns()[i].type()->kind() == c10::TypeKind::ListType) {
      returns.emplace_back(fresh);
    } else {
      TORCH_INTERNAL_ASSERT(next != fresh.end(), overload.schema.name(), " lacks a result");
      returns.emplace_back(*next++);
    }
  }
  stack.resize(first);
  std::ranges::move(returns, std::back_inserter(stack));
}

Tensors FallBack(const Overload& overload, trace::Stack stack, const std::string& reason) {
  if (!overload.handle) throw trace::Refusal(reason);
  RunOnCpu(*overload.handle, stack, reason, overload.written);
  Tensors fresh;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (overload.returned[i]) continue;
    trace::ForEachLeaf(stack[i],
                       [&](const c10::IValue& leaf) { fresh.push_back(leaf.toTensor()); });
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
    trace::Stack single = arguments.vec();
    for (c10::IValue& argument : single) {
      if (!argument.isTensorList() || argument.toListRef().size() != count) continue;
      argument = std::vector{argument.toListRef()[i].toTensor()};
    }
    RecordCall(overload, single);
  }
}

}  // namespace

Tensors RecordCall(const Overload& overload, c10::ArrayRef<c10::IValue> arguments) {
  if (trace::Trace* trace = trace::Trace::Current())
    return Tensors(trace->Run(overload, arguments));

  Call call(overload, arguments);
  if (call.host_index) {
    trace::Stack uploaded = arguments.vec();
    c10::IValue& index = uploaded[*call.host_index];
    index = index.toTensor().to(c10::Device(device::kTpu, call.device));
    return RecordCall(overload, uploaded);
  }
  if (call.repeats_storage_in_list && overload.handle && overload.returned.empty()) {
    RecordOneByOne(overload, arguments);
    return {};
  }
  if (RecordIntoGradientBucket(call)) return {};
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
    device::ResizeOutput(out, shape.sizes, shape.strides);
  }
  return RecordCall(overload, arguments);
}

void Record(const Overload& overload, trace::Stack& stack) {
  if (overload.takes_indices) PrepareIndices(overload, stack);
  size_t count = overload.schema.arguments().size();
  Return(overload, stack, RecordCall(overload, torch::jit::last(stack, count)));
}

std::vector<at::Tensor> Record(const std::string& name, trace::Stack arguments) {
  Record(FindOverload(name), arguments);
  std::vector<at::Tensor> results;
  for (const c10::IValue& result : arguments) {
    trace::ForEachLeaf(result,
                       [&](const c10::IValue& leaf) { results.push_back(leaf.toTensor()); });
  }
  return results;
}

}  // namespace torch_tpu::dispatch
