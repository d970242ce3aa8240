#include "dtensor/checkpoint/internal/workers.h"

#include <algorithm>

#include "dtensor/base/internal/result_bytes.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/collectives.h"

namespace dtensor::checkpoint {

bool Workers::SpansHosts() const {
  return world_ != nullptr && std::ranges::any_of(world_->ranks(), [&](int rank) {
           return world_->hosts().HostOf(rank) != world_->hosts().HostOf(0);
         });
}

absl::StatusOr<std::vector<std::string>> Workers::Gather(std::string_view own) const try {
  if (size() == 1) return std::vector{std::string(own)};
  DT_ASSIGN_OR_RETURN(const Tensor lengths, AllGather(*world_, world_->ranks(),
                                                      Tensor::Full({1}, own.size(), DType::kI64)));
  const std::vector<int64_t> sizes = lengths.ToVector<int64_t>();
  std::vector<std::string> texts(sizes.size());
  if (std::ranges::max(sizes) == 0) return texts;
  const Tensor bytes = Tensor::Empty({std::ssize(own)}, DType::kU8);
  std::ranges::copy(own, bytes.data<uint8_t>());
  DT_ASSIGN_OR_RETURN(const Tensor joined, AllGather(*world_, world_->ranks(), bytes, 0, sizes));
  const Tensor on_host = joined.To(Device::Cpu());
  const auto* next = reinterpret_cast<const char*>(on_host.bytes());
  for (size_t rank = 0; rank < sizes.size(); next += sizes[rank++])
    texts[rank].assign(next, sizes[rank]);
  return texts;
} catch (const Error& error) {
  return world_->Poison(error.status());
}

absl::Status Workers::Agree(const absl::Status& own) const {
  if (size() == 1) return own;
  const auto all = Gather(own.ok() ? "" : EncodeResult(own));
  if (!all.ok()) return own.ok() ? all.status() : own;
  const auto first = std::ranges::find_if_not(*all, &std::string::empty);
  if (first == all->end()) return absl::OkStatus();
  absl::Status failure = DecodeResult(*first).status();
  if (std::ranges::count(*all, *first) == size()) return failure;
  return WithContext(failure, absl::StrCat("rank ", first - all->begin()));
}

absl::StatusOr<bool> Workers::AreEqual(uint64_t own) const {
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> all, Gather(absl::StrCat(own)));
  return std::ranges::count(all, all.front()) == size();
}

absl::Status Workers::OnFirstRank(
    absl::FunctionRef<absl::Status(absl::FunctionRef<absl::Status()>)> work) const {
  absl::Status own;
  if (rank() == 0) own = work([&] { return Gather("+").status(); });
  for (bool goes_on = true; goes_on;) {
    const auto all = Gather("");
    if (!all.ok()) return own.ok() ? all.status() : own;
    goes_on = !all->front().empty();
  }
  return Agree(own);
}

absl::Status Workers::Combine(Checksums& checksums) const {
  if (size() == 1) return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> all, Gather(checksums.Encode()));
  for (int other = 0; other < size(); ++other) {
    if (other != rank()) checksums.Merge(all[other]);
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
