#include "dtensor/testing/gpu/nccl_kernel.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "dtensor/tensor/scalar.h"

namespace dtensor::testing::gpu {
namespace {

// In the order of ncclDataType_t. Nothing here uses the wide unsigned ones.
constexpr DType kDTypes[] = {DType::kI8,  DType::kU8,   DType::kI32,  DType::kI32,
                             DType::kI64, DType::kI64,  DType::kF16,  DType::kF32,
                             DType::kF64, DType::kBF16, DType::kE4M3, DType::kE5M2};

double Rounded(DType dtype, double value) {
  std::byte element[8];
  Scalar(value).Store(dtype, element);
  return Scalar::Load(dtype, element).ToDouble();
}

// As NCCL does it: max and min drop a NaN, and integers wrap.
Scalar Combine(ncclRedOp_t reduction, DType dtype, Scalar left, Scalar right) {
  if (IsFloating(dtype)) {
    const double a = left.ToDouble();
    const double b = right.ToDouble();
    if (reduction == ncclMax || reduction == ncclMin) {
      return reduction == ncclMax ? std::fmax(a, b) : std::fmin(a, b);
    }
    return Rounded(dtype, reduction == ncclProd ? a * b : a + b);
  }
  const int64_t a = left.ToInteger();
  const int64_t b = right.ToInteger();
  if (reduction == ncclMax || reduction == ncclMin) {
    return reduction == ncclMax ? std::max(a, b) : std::min(a, b);
  }
  return reduction == ncclProd ? static_cast<uint64_t>(a) * b : static_cast<uint64_t>(a) + b;
}

// Round a ring, which starts at another rank for each part, and rounds at every hop.
void ReduceParts(const NcclCall& call, const std::vector<std::byte>& parts, std::byte* to) {
  const DType dtype = kDTypes[call.type];
  const int size = call.comm->size;
  const bool averages = call.reduction == ncclAvg;
  for (int64_t at = 0; at < call.part_bytes(); at += SizeOf(dtype)) {
    const int64_t last =
        call.kind == NcclCall::kAllReduce ? at * size / call.part_bytes() : call.comm->rank;
    const auto addend = [&](int hop) {
      const Scalar value =
          Scalar::Load(dtype, &parts[(last + hop) % size * call.part_bytes() + at]);
      if (!averages || !IsFloating(dtype)) return value;
      return Scalar(Rounded(dtype, value.ToDouble() * Rounded(dtype, 1.0 / size)));
    };
    Scalar total = addend(1);
    for (int hop = 2; hop <= size; ++hop)
      total = Combine(call.reduction, dtype, total, addend(hop));
    (averages && !IsFloating(dtype) ? Scalar(total.ToInteger() / size) : total)
        .Store(dtype, to + at);
  }
}

Wire& WireOf(const ncclComm& comm, int peer, bool is_send, bool is_collective) {
  return is_send ? comm.wires->wire(comm.rank, peer, is_collective)
                 : comm.wires->wire(peer, comm.rank, is_collective);
}

// In a collective every rank sends every other its part, and then works out its own result.
class Kernel {
 public:
  Kernel(Machine& machine, std::vector<NcclCall> calls)
      : machine_(machine),
        comm_(*calls.front().comm),
        wires_(comm_.wires),
        calls_(std::move(calls)),
        number_(comm_.kernels_launched++),
        parts_(calls_.size()) {
    const int64_t grouped = std::ranges::count_if(calls_, &NcclCall::is_collective);
    for (const NcclCall& call : calls_) {
      const auto count = static_cast<int64_t>(call.count);
      if (!call.is_collective()) {
        Add(call.peer, call.kind == NcclCall::kSend, false, {0, count, call.type},
            call.part_bytes());
        continue;
      }
      const Envelope envelope{call.kind, count, call.type, call.reduction, call.peer, grouped};
      for (int peer = 0; peer < comm_.size; ++peer) {
        Add(peer, true, true, envelope, call.part_bytes());
        Add(peer, false, true, envelope, call.part_bytes());
      }
    }
  }

  bool IsWanted() const {
    return !*comm_.is_aborted && std::ranges::any_of(passages_, &Passage::IsWanted);
  }

  bool Run(bool& progressed) {
    if (*comm_.is_aborted) return Abort(), true;
    if (comm_.error != ncclSuccess) return false;
    if (!std::exchange(has_begun_, true) && !Begin()) {
      comm_.error = ncclUnhandledCudaError;
      return false;
    }
    // Messages on one wire go in order.
    std::set<std::pair<const Wire*, bool>> busy;
    for (Passage& passage : passages_) {
      if (passage.is_done() || busy.contains(passage.end())) continue;
      progressed |= passage.Advance();
      if (passage.is_mismatched()) {
        machine_.Violate("two ranks' NCCL calls differ in order, kind, count, type or grouping");
        comm_.error = ncclInvalidUsage;
        return false;
      }
      if (!passage.is_done()) busy.insert(passage.end());
    }
    if (!busy.empty()) return false;
    End();
    return true;
  }

 private:
  void Add(int peer, bool is_send, bool is_collective, const Envelope& envelope, int64_t bytes) {
    passages_.emplace_back(WireOf(comm_, peer, is_send, is_collective), is_send, envelope, bytes);
  }

  // It no longer waits, so it leaves whatever is in its buffers, and sends that. A collective would
  // pass on parts that never came.
  void Abort() {
    if (comm_.error == ncclSuccess && (has_begun_ || Begin())) {
      const bool has_collective = std::ranges::any_of(calls_, &NcclCall::is_collective);
      for (Passage& passage : passages_) passage.Abort(/*sends_zeros=*/has_collective);
    }
    ++comm_.kernels_ended;
  }

  std::byte* Source(const NcclCall& call) const {
    return machine_.Resolve(comm_.device, call.from, 0, call.BytesRead());
  }
  std::byte* Target(const NcclCall& call) const {
    return machine_.Resolve(comm_.device, call.to, 0, call.BytesWritten());
  }

  bool Begin() {
    if (number_ != comm_.kernels_ended) {
      return machine_.Violate("a communicator's kernels run out of order, on unordered streams");
    }
    auto passage = passages_.begin();
    for (size_t index = 0; index < calls_.size(); ++index) {
      const NcclCall& call = calls_[index];
      std::byte* data = call.BytesRead() > 0 ? Source(call) : Target(call);
      if (data == nullptr) return false;
      if (!call.is_collective()) {
        (passage++)->Begin(data);
        continue;
      }
      parts_[index].resize(comm_.size * call.part_bytes());
      for (int peer = 0; peer < comm_.size; ++peer) {
        (passage++)->Begin(data +
                           (call.kind == NcclCall::kReduceScatter ? peer * call.part_bytes() : 0));
        (passage++)->Begin(&parts_[index][peer * call.part_bytes()]);
      }
    }
    return true;
  }

  void End() {
    ++comm_.kernels_ended;
    for (size_t index = 0; index < calls_.size(); ++index) {
      const NcclCall& call = calls_[index];
      // Also a check that the memory has lasted.
      if (call.BytesRead() > 0) Source(call);
      std::byte* to = call.BytesWritten() > 0 ? Target(call) : nullptr;
      if (to == nullptr || !call.is_collective()) continue;
      if (call.kind == NcclCall::kAllGather) {
        std::ranges::copy(parts_[index], to);
      } else if (call.kind == NcclCall::kBroadcast) {
        std::copy_n(&parts_[index][call.peer * call.part_bytes()], call.part_bytes(), to);
      } else {
        ReduceParts(call, parts_[index], to);
      }
    }
  }

  Machine& machine_;
  ncclComm& comm_;
  // An aborted kernel may outlast its communicator.
  const std::shared_ptr<Wires> wires_;
  const std::vector<NcclCall> calls_;
  const uint64_t number_;
  std::vector<Passage> passages_;
  // For each collective, what every rank has sent.
  std::vector<std::vector<std::byte>> parts_;
  bool has_begun_ = false;
};

}  // namespace

int64_t NcclCall::part_bytes() const { return static_cast<int64_t>(count) * SizeOf(kDTypes[type]); }

int64_t NcclCall::BytesRead() const {
  if (kind == kReceive || (kind == kBroadcast && peer != comm->rank)) return 0;
  return part_bytes() * (kind == kReduceScatter ? comm->size : 1);
}

int64_t NcclCall::BytesWritten() const {
  return kind == kSend ? 0 : part_bytes() * (kind == kAllGather ? comm->size : 1);
}

std::function<bool()> Connect(const std::vector<NcclCall>& calls) {
  std::vector<const std::atomic<bool>*> other_ends;
  const auto connect = [&](const NcclCall& call, int peer, bool is_send) {
    Wire& wire = WireOf(*call.comm, peer, is_send, call.is_collective());
    wire.is_connected[is_send] = true;
    other_ends.push_back(&wire.is_connected[!is_send]);
  };
  for (const NcclCall& call : calls) {
    if (!call.is_collective()) connect(call, call.peer, call.kind == NcclCall::kSend);
    for (int peer = 0; peer < call.comm->size && call.is_collective(); ++peer) {
      for (const bool is_send : {true, false}) connect(call, peer, is_send);
    }
  }
  return [wires = calls.front().comm->wires, other_ends = std::move(other_ends)] {
    return std::ranges::all_of(other_ends, [](const auto* end) { return end->load(); });
  };
}

Work MakeNcclKernel(Machine& machine, std::vector<NcclCall> calls) {
  const auto kernel = std::make_shared<Kernel>(machine, std::move(calls));
  return {.run = [kernel](bool& progressed) { return kernel->Run(progressed); },
          .is_wanted = [kernel] { return kernel->IsWanted(); }};
}

}  // namespace dtensor::testing::gpu
