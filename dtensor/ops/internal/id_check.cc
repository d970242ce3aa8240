#include "dtensor/dtensor/ops/internal/id_check.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::ops {
namespace {

absl::Status OutsideLimit(IdKind kind, int64_t id, int64_t limit) {
  if (kind == IdKind::kIndex) return Invalid("the index ", id, " is outside a dim of size ", limit);
  return Invalid("the id ", id, " is outside the vocabulary of ", limit);
}

// One world's first wrong id, which a kernel writes to the host's memory.
class WrongIdOnGpu {
 public:
  ~WrongIdOnGpu() {
    if (gpu_ != nullptr) gpu_->SetGuard(owner_, nullptr);
  }

  void Check(World& world, const Tensor& ids, IdKind kind, int64_t limit,
             std::optional<int64_t> ignored) {
    if (gpu_ == nullptr) {
      record_ = Gpu::Of(ids.device()).AllocateMapped(3).View({3, 1});
      gpu_ = &Gpu::Of(ids.device());
      owner_ = &world.communicator();
      gpu_->SetGuard(owner_, [this, &world] { return Judge(world); });
    }
    OrThrow(Judge(world));
    math::Launcher(math::Kernel::kCheckIds, ids.shape())
        .AddStack(record_)
        .Add({ids, limit, ignored.value_or(0), ignored.has_value()})
        .WithInteger(NumberOf({std::string(Cause::Current().operation), kind}))
        .Run();
  }

 private:
  using Operation = std::pair<std::string, IdKind>;
  enum Word : uint8_t { kOperation, kId, kLimit };

  int64_t Read(Word word) const { return std::atomic_ref(record_.data<int64_t>()[word]).load(); }

  // From 1.
  int64_t NumberOf(const Operation& operation) {
    const std::lock_guard lock(mutex_);
    if (std::ranges::count(operations_, operation) == 0) operations_.emplace_back(operation);
    return std::ranges::find(operations_, operation) - operations_.begin() + 1;
  }

  absl::Status Judge(World& world) {
    if (Read(kOperation) == 0) return absl::OkStatus();
    const std::lock_guard lock(mutex_);
    const auto& [name, kind] = operations_[Read(kOperation) - 1];
    return world.Poison(WithContext(OutsideLimit(kind, Read(kId), Read(kLimit)), name));
  }

  Gpu* gpu_ = nullptr;
  // Synchronize checks the guard that the communicator owns.
  const Communicator* owner_ = nullptr;
  Tensor record_;
  // Any thread's copy runs the guard.
  std::mutex mutex_;
  std::vector<Operation> operations_;
};

}  // namespace

void CheckIds(const DTensor& ids, const DTensor& other, IdKind kind, int64_t limit,
              std::optional<int64_t> ignored) {
  World& world = ids.world();
  const Tensor own = Reduced(ids).local();
  if (!own.device().is_cpu() && own.device() == world.device())
    return world.Cache<WrongIdOnGpu>().Check(world, own, kind, limit, ignored);
  for (const int64_t id : math::Cast(own, DType::kI64).ToVector<int64_t>()) {
    if ((id >= 0 && id < limit) || id == ignored) continue;
    const absl::Status error = InOperation(OutsideLimit(kind, id, limit));
    const std::vector<int>& ranks = other.layout().ranks();
    const bool is_seen_by_all =
        ranks == ids.layout().ranks() && std::ranges::all_of(ranks, [&](int rank) {
          return ids.bound_layout().LocalShape(rank) == ids.shape();
        });
    throw Error(is_seen_by_all ? FailTogether(world, ranks, error) : world.Poison(error));
  }
}

}  // namespace dtensor::ops
