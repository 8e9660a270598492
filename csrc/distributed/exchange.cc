#include "distributed/exchange.h"

#include <ATen/MemoryOverlap.h>

#include <bit>

#include "base/metrics.h"
#include "base/settings.h"
#include "device/runtime.h"
#include "dispatch/record.h"
#include "hlo/shape.h"
#include "pjrt/client.h"

namespace torch_tpu::distributed {
namespace {

using Op = c10d::ReduceOp;

bool AreInOneProcess(const Hosts& hosts) {
  std::vector<std::string> processes = hosts.Processes();
  return std::ranges::count(processes, processes[0]) == hosts.size();
}

bool UsesXla(const Hosts& hosts) {
  bool are_connected = pjrt::client().platform() != "cpu" || AreInOneProcess(hosts);
  // A script may make a group of one rank, which has nothing to exchange.
  if (IsOnMesh()) {
    RequireOneProcess(hosts.size() == 1);
    return false;
  }
  TransportChoice wanted = settings().transport;
  TORCH_CHECK(
      are_connected || wanted != TransportChoice::kXla,
      "TORCH_TPU_TRANSPORT is 'xla', but XLA's CPU plugin cannot connect several processes");
  return are_connected && wanted != TransportChoice::kGloo;
}

// Complex numbers travel as pairs, and booleans as bytes.
Tensor AsVector(const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided,
                              "tpu_dist takes only dense tensors");
  Tensor vector = tensor.detach().resolve_conj().resolve_neg().reshape(-1);
  if (vector.is_complex()) return at::view_as_real(vector).reshape(-1);
  return vector.scalar_type() == DType::Bool ? vector.to(DType::Byte) : vector;
}

int64_t LengthOf(const Tensor& tensor) { return tensor.numel() * (tensor.is_complex() ? 2 : 1); }

void Fill(const Tensor& out, Tensor vector) {
  if (out.is_complex()) vector = at::view_as_complex(vector.contiguous().view({out.numel(), 2}));
  // As on other devices, autograd does not see a collective's writes.
  Tensor target = out.variable_data();
  if (out.is_cpu() || out.dim() <= 1) {
    target.copy_(vector.view(out.sizes()));
  } else {
    // A plain copy would share the vector, and a weight that stays flat is rearranged at every use.
    dispatch::Record("assign_", {target, vector.view(out.sizes())});
  }
}

void RequireAlike(const std::string& name, const Tensors& tensors, const Tensor& like) {
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(tensor.dtype() == like.dtype() && tensor.device() == like.device(), name,
                     " needs one dtype and device, but got ", tensor.toString(), " on ",
                     tensor.device(), " and ", like.toString(), " on ", like.device());
  }
}

// Ranks normally compare only their counts of elements, which a wrong shape may leave the same.
void CompareShapesIfDebugging(const std::string& name, const Tensor& tensor, const Hosts& hosts) {
  if (c10d::debug_level() == c10d::DebugLevel::Detail)
    hosts.Rendezvous(c10::str(name, " on the shape ", tensor.sizes()));
}

// Returns how many elements each rank has in the gathered vector. `own` is this rank's part.
int64_t RoomPerRank(const std::string& name, const Tensors& parts, const Tensor& own,
                    const Hosts& hosts) {
  RequireAlike(name, parts, own);
  if (parts.size() == 1) {
    TORCH_CHECK_VALUE(parts[0].numel() == own.numel() * hosts.size(), name, " among ", hosts.size(),
                      " ranks needs a tensor of ", own.numel() * hosts.size(),
                      " elements, but got ", parts[0].numel());
    return LengthOf(own);
  }
  TORCH_CHECK_VALUE(std::ssize(parts) == hosts.size() && parts[hosts.rank()].numel() == own.numel(),
                    name, " needs a list of ", hosts.size(), " tensors, with ", own.numel(),
                    " elements in this rank's");
  return LengthOf(std::ranges::max(parts, {}, LengthOf));
}

Tensor Padded(const Tensor& vector, int64_t length) {
  return vector.numel() == length ? vector
                                  : at::constant_pad_nd(vector, {0, length - vector.numel()});
}

Tensor Joined(const Tensors& parts, int64_t room) {
  if (parts.size() == 1) return AsVector(parts[0]);
  Tensors vectors;
  for (const Tensor& part : parts) vectors.push_back(Padded(AsVector(part), room));
  return at::cat(vectors);
}

// Returns where each row lies if every rank's rows start `room` after the previous one's.
Tensor Places(const Dims& counts, int64_t room) {
  return at::arange(room).lt(at::tensor(counts).unsqueeze(1)).flatten().nonzero().flatten();
}

Tensor Combine(const Tensor& a, const Tensor& b, const Op& op) {
  switch (op.op_) {
    case Op::PRODUCT:
      return a * b;
    case Op::MIN:
      return a.minimum(b);
    case Op::MAX:
      return a.maximum(b);
    case Op::BAND:
      return a & b;
    case Op::BOR:
      return a | b;
    default:
      return a ^ b;
  }
}

void RequireCounts(Dims& counts, const Tensor& tensor, int64_t ranks) {
  int64_t rows = tensor.size(0);
  if (counts.empty()) counts.assign(ranks, rows / ranks);
  TORCH_CHECK_VALUE(std::ssize(counts) == ranks && std::ranges::min(counts) >= 0 &&
                        c10::sum_integers(counts) == rows,
                    "all_to_all among ", ranks, " ranks cannot divide ", rows, " rows into ",
                    c10::IntArrayRef(counts));
}

}  // namespace

Exchange::Exchange(Hosts hosts, const Membership& membership)
    : hosts_(std::move(hosts)),
      gloo_(hosts_.AreSimulated() ? NewEchoTransport(hosts_.size()) : NewGlooTransport(hosts_)) {
  if (hosts_.AreSimulated() || !UsesXla(hosts_)) return;
  xla_ = std::make_shared<XlaTransport>(hosts_, membership);
  hosts_.MeetFirst(
      [xla = xla_.get()](const std::string& call) { xla->StartMeeting(call).finish(); });
}

Staging Exchange::Stage(bool is_async) const {
  return {is_async, is_async && DefersCalls() && !device::IsPlanning()};
}

Completion Exchange::Call(Staging staging, std::function<void()> run) {
  hosts_.RequireNotAborted();
  if (xla_) return xla_->Call(staging.is_async(), run);
  if (staging.is_async() && DefersCalls()) return backlog_->Add(std::move(run), std::move(staging));
  backlog_->Drain();
  run();
  return {};
}

Completion Exchange::Barrier(bool is_async) {
  hosts_.RequireNotAborted();
  if (xla_) return xla_->StartMeeting("barrier");
  return Call(Stage(is_async), [hosts = hosts_] { hosts.Rendezvous("barrier"); });
}

void Exchange::Abort() {
  hosts_.Abort();
  if (xla_) xla_->Abort();
}

void Exchange::Shutdown() {
  backlog_->Drain();
  if (xla_) xla_->Shutdown();
}

Transport& Exchange::TransportFor(const Tensor& tensor) const {
  TORCH_CHECK(!device::IsPlanning() || hosts_.AreSimulated(),
              "a plan cannot use a real process group. Give it a world_size instead");
  hosts_.RequireNotAborted();
  return xla_ && !tensor.is_cpu() ? *xla_ : *gloo_;
}

Tensor Exchange::Run(const Collective& collective, const Tensor& vector) const {
  ++metrics().collectives;
  return TransportFor(vector).Run(collective, vector);
}

void Exchange::AllReduce(const std::string& name, const Tensor& out, const Tensor& in,
                         const Op& op) {
  CompareShapesIfDebugging(name, in, hosts_);
  Fill(out, Reduce({{Collective::kAllReduce}, name, in.sizes().vec()}, AsVector(in),
                   in.scalar_type(), op));
}

// The hosts have to meet for the numbers of entries, which differ between the ranks.
void Exchange::SumSparse(const Tensor& tensor) {
  Tensor own = tensor.detach().coalesce();
  hosts_.Rendezvous(c10::str("all_reduce on a sparse tensor of ", own.sizes()));
  Tensor counts = at::empty({hosts_.size()}, DType::Long);
  AllGather("all_reduce", {counts}, at::tensor(own._nnz()));
  auto gathered = [&](const Tensor& entries) {
    Tensors parts;
    for (int rank = 0; rank < hosts_.size(); ++rank) {
      parts.push_back(
          entries.new_empty(hlo::WithSize(entries.sizes().vec(), 0, counts[rank].item<int64_t>())));
    }
    AllGather("all_reduce", parts, entries);
    return at::cat(parts);
  };
  Tensor indices = gathered(own._indices().t()).t();
  Tensor all =
      at::_sparse_coo_tensor_unsafe(indices, gathered(own._values()), own.sizes(), own.options());
  at::NoGradGuard unseen;
  tensor.copy_(all.coalesce());
}

void Exchange::Broadcast(const std::string& name, const Tensor& tensor, int root) {
  CompareShapesIfDebugging(name, tensor, hosts_);
  Tensor vector = Run({{.kind = Collective::kBroadcast, .root = root}, name, tensor.sizes().vec()},
                      AsVector(tensor));
  // On the tape, the root has to run the same ops as the other ranks.
  bool is_recorded =
      xla_ && !tensor.is_cpu() && at::has_internal_overlap(tensor) != at::MemOverlap::Yes;
  if (root != hosts_.rank() || is_recorded) Fill(tensor, vector);
}

void Exchange::AllGather(const std::string& name, const Tensors& outs, const Tensor& in) {
  if (outs.size() == 1) CompareShapesIfDebugging(name, in, hosts_);
  int64_t room = outs.empty() ? LengthOf(in) : RoomPerRank(name, outs, in, hosts_);
  Tensor all = Run({{Collective::kAllGather}, name, in.sizes().vec()}, Padded(AsVector(in), room));
  for (int64_t i = 0; i < std::ssize(outs); ++i)
    Fill(outs[i], all.narrow(0, i * room, LengthOf(outs[i])));
}

void Exchange::ReduceScatter(const std::string& name, const Tensor& out, const Tensors& ins,
                             const Op& op) {
  if (ins.size() == 1) CompareShapesIfDebugging(name, out, hosts_);
  Tensor all = Joined(ins, RoomPerRank(name, ins, out, hosts_));
  Fill(out, Reduce({{Collective::kReduceScatter}, name, ins[0].sizes().vec()}, all,
                   out.scalar_type(), op)
                .narrow(0, 0, LengthOf(out)));
}

void Exchange::Scatter(const Tensor& out, const Tensors& ins, int root) {
  int64_t room = LengthOf(out);
  Tensor all = root == hosts_.rank() ? Joined(ins, RoomPerRank("scatter", ins, out, hosts_))
                                     : AsVector(out).new_zeros({room * hosts_.size()});
  all = Run({{.kind = Collective::kBroadcast, .root = root}, "scatter", out.sizes().vec()}, all);
  Fill(out, all.narrow(0, hosts_.rank() * room, room));
}

void Exchange::AllToAll(const Tensor& out, const Tensor& in, Dims out_counts, Dims in_counts) {
  RequireAlike("all_to_all", {out}, in);
  // The vote compares the sizes of an even exchange, so the hosts need not meet for it.
  bool is_even =
      xla_ && !in.is_cpu() && in_counts.empty() && out_counts.empty() && in.size(0) == out.size(0);
  RequireCounts(in_counts, in, hosts_.size());
  RequireCounts(out_counts, out, hosts_.size());
  int64_t width = c10::multiply_integers(in.sizes().slice(1)) * (in.is_complex() ? 2 : 1);
  TORCH_CHECK_VALUE(LengthOf(out) == out.size(0) * width,
                    "all_to_all needs rows of one size, but got the shapes ", out.sizes(), " and ",
                    in.sizes());
  int64_t room = is_even ? in_counts[0] : AgreeOnCounts(out_counts, in_counts);
  auto is_full = [&](const Dims& counts) { return std::ranges::min(counts) == room; };

  Tensor rows = AsVector(in).view({in.size(0), width});
  if (!is_full(in_counts)) {
    rows = rows.new_zeros({room * hosts_.size(), width})
               .index_copy_(0, Places(in_counts, room).to(in.device()), rows);
  }
  rows = Run({{Collective::kAllToAll}, "all_to_all", in.sizes().vec()}, rows.flatten())
             .view(rows.sizes());
  if (!is_full(out_counts)) rows = rows.index_select(0, Places(out_counts, room).to(in.device()));
  Fill(out, rows.flatten());
}

int64_t Exchange::AgreeOnCounts(const Dims& out_counts, const Dims& in_counts) const {
  if (hosts_.AreSimulated())
    return std::max(std::ranges::max(in_counts), std::ranges::max(out_counts));
  hosts_.Rendezvous("all_to_all");
  // Each rank tells every other how many rows it sends there, and the most and the fewest that it
  // sends to any rank.
  auto [fewest, most] = std::ranges::minmax(in_counts);
  Tensor sent = at::tensor({int64_t{0}, fewest, most}).repeat({hosts_.size(), 1});
  sent.select(1, 0).copy_(at::tensor(in_counts));
  Tensor told = at::empty_like(sent);
  Dims even;
  hosts_.Await("all_to_all", [&] { return hosts_.gloo->alltoall_base(told, sent, even, even); });

  bool is_wrong = !told.select(1, 0).equal(at::tensor(out_counts));
  int64_t culprit = hosts_.Rendezvous("all_to_all", is_wrong ? hosts_.rank() : -1);
  TORCH_CHECK_WITH(DistBackendError, culprit < 0, "all_to_all: rank ", culprit,
                   " expects other numbers of rows than the ranks send it");
  most = told.select(1, 2).max().item<int64_t>();
  // Uneven counts tend to change at every step, so they are rounded up to share a few programs.
  bool is_even = told.select(1, 1).min().item<int64_t>() == most;
  return is_even ? most : static_cast<int64_t>(std::bit_ceil<uint64_t>(most));
}

Completion Exchange::Send(const Tensor& tensor, int to, int tag) {
  ++metrics().collectives;
  return TransportFor(tensor).Send(AsVector(tensor), to, tag);
}

Completion Exchange::Receive(const Tensor& tensor, int from, int tag) {
  ++metrics().collectives;
  return TransportFor(tensor).Receive(AsVector(tensor), from, tag,
                                      [tensor](const Tensor& vector) { Fill(tensor, vector); });
}

// `dtype` is the dtype of the user's tensor, which may differ from the vector's.
Tensor Exchange::Reduce(Collective collective, Tensor vector, DType dtype, const Op& op) {
  bool is_linear = op.op_ == Op::SUM || op.op_ == Op::AVG || op.op_ == Op::PREMUL_SUM;
  TORCH_CHECK_TYPE(is_linear || !c10::isComplexType(dtype), collective.name,
                   " can only sum or average complex numbers");
  TORCH_CHECK_TYPE(dtype != DType::Bool || !is_linear || op.op_ == Op::SUM, collective.name,
                   " cannot average or scale booleans");
  bool is_bitwise = op.op_ == Op::BAND || op.op_ == Op::BOR || op.op_ == Op::BXOR;
  TORCH_CHECK_TYPE(!is_bitwise || !vector.is_floating_point(), collective.name,
                   " needs integers or booleans for a bitwise op");
  // XLA's CPU plugin has no bitwise reduction, and a TPU only sums numbers of 64 bits.
  if (is_bitwise || (!is_linear && vector.element_size() == 8))
    return ReduceOnEachRank(collective, vector, op);

  if (op.op_ == Op::PRODUCT) collective.reduction = Collective::kProduct;
  if (op.op_ == Op::MIN) collective.reduction = Collective::kMin;
  // A sum of bytes could wrap around to false.
  if (op.op_ == Op::MAX || (is_linear && dtype == DType::Bool))
    collective.reduction = Collective::kMax;
  if (op.op_ == Op::PREMUL_SUM) {
    // This uses the call's older name, which every supported release of PyTorch has.
    const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
    Tensor scaled = factor.tensor_factor.defined()
                        ? vector * factor.tensor_factor.reshape({}).to(vector.device())
                        : vector * factor.double_factor;
    vector = scaled.to(vector.scalar_type());
  }
  vector = Run(collective, vector);
  if (op.op_ != Op::AVG) return vector;
  return vector.is_floating_point() ? vector / hosts_.size() : vector.div(hosts_.size(), "trunc");
}

Tensor Exchange::ReduceOnEachRank(const Collective& collective, const Tensor& vector,
                                  const Op& op) {
  Collective::Kind kind =
      collective.kind == Collective::kAllReduce ? Collective::kAllGather : Collective::kAllToAll;
  Tensor all = Run({{kind}, collective.name, collective.shape}, vector);
  Tensors parts = all.view({hosts_.size(), all.numel() / hosts_.size()}).unbind();
  return std::accumulate(parts.begin() + 1, parts.end(), parts[0],
                         [&](const Tensor& a, const Tensor& b) { return Combine(a, b, op); });
}

}  // namespace torch_tpu::distributed
