#include "dtensor/sync/internal/job.h"

#include <algorithm>
#include <new>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/result_bytes.h"
#include "dtensor/base/interrupt.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/workers.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/sync/internal/manifest.h"

namespace dtensor::sync {

absl::Status Caught(absl::FunctionRef<absl::Status()> work) try {
  return work();
} catch (const Error& error) {
  return error.status();
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("out of memory");
}

absl::Status Job::Together(absl::FunctionRef<absl::Status()> work,
                           std::initializer_list<int64_t*> votes) const {
  absl::Status own = Caught(work);
  if (const absl::Status interrupted = InterruptScope::Check(); !interrupted.ok())
    own = interrupted;
  if (size() == 1) return own.ok() ? world_->status() : own;
  std::vector<int64_t> values = {own.ok() ? 0 : 1};
  for (const int64_t* vote : votes) values.push_back(*vote);
  DT_RETURN_IF_ERROR(Caught([&] {
    values = OrThrow(AllReduce(*world_, world_->ranks(),
                               Tensor::FromVector({std::ssize(values)}, values), Reduction::kMax))
                 .ToVector<int64_t>();
    return absl::OkStatus();
  }));
  auto value = values.begin();
  for (int64_t* vote : votes) *vote = *++value;
  return values.front() == 0 ? absl::OkStatus() : GravestOf(own);
}

absl::Status Job::CheckEqual(std::string_view own, std::string_view what) const {
  int64_t highest = static_cast<int64_t>(Hasher().AddBytes(own).value()),
          lowest_inverted = ~highest;
  DT_RETURN_IF_ERROR(Vote({&highest, &lowest_inverted}));
  if (highest == ~lowest_inverted) return absl::OkStatus();
  return Invalid("the ranks of this job give different ", what, "; all must give the same");
}

absl::Status Job::GravestOf(const absl::Status& own) const {
  DT_ASSIGN_OR_RETURN(const auto all, Gather(EncodeResult(own)));
  const auto gravest = std::ranges::max_element(all, {}, [](const std::string& encoded) {
    const absl::Status status = DecodeResult(encoded).status();
    return status.ok() ? 0 : absl::IsAborted(status) ? 1 : IsPassing(status) ? 2 : 3;
  });
  absl::Status failure = DecodeResult(*gravest).status();
  if (!absl::IsInvalidArgument(failure) || std::ranges::count(all, *gravest) == size())
    return failure;
  return WithContext(failure, absl::StrCat("rank ", gravest - all.begin()));
}

absl::StatusOr<std::vector<std::string>> Job::Gather(std::string_view own) const {
  return checkpoint::Workers(world_).Gather(own);
}

absl::StatusOr<SyncTensors> TensorsOf(const StateDict& state) {
  SyncTensors tensors;
  for (const auto& [name, tensor] : state) {
    if (tensor.has_scale()) {
      return Invalid("tensor ", Quoted(name),
                     " has a scale; give its payload and its scale as two tensors");
    }
    tensors.emplace(name, SyncTensor{tensor.local(), tensor.bound_layout()});
  }
  return tensors;
}

const models::StoredType& TypeOf(const SyncTensor& tensor) {
  if (tensor.stored_type.empty()) return models::StoredType::Of(tensor.local.dtype());
  const models::StoredType& type = TypeNamed(tensor.stored_type);
  if (type.dtype == tensor.local.dtype()) return type;
  throw Error(Invalid(type.name, " is carried as ", ToString(type.dtype), ", not as ",
                      ToString(tensor.local.dtype())));
}

void CheckTensors(const SyncTensors& tensors, const Job& job) {
  for (const auto& [name, tensor] : tensors) {
    TypeOf(tensor);
    if (!tensor.layout) continue;
    const auto refuse = [&](const auto&... words) {
      throw Error(Invalid("tensor ", Quoted(name), words...));
    };
    const Layout& layout = tensor.layout->layout();
    if (layout.reduction()) refuse(" is Partial; give one that is not");
    if (std::ranges::max(layout.ranks()) >= job.size()) refuse(" has ranks outside the job");
    const Shape share = tensor.layout->LocalShape(job.rank());
    if (share != tensor.local.shape() && NumElements(share) + tensor.local.num_elements() > 0) {
      refuse(" is ", ShapeToString(tensor.local.shape()), " here, but its layout gives this rank ",
             ShapeToString(share));
    }
  }
}

bool AreOneView(const Tensor& a, const Tensor& b) {
  return a.bytes() == b.bytes() && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.strides() == b.strides();
}

}  // namespace dtensor::sync
