#include "dtensor/sync/internal/gpu_download.h"

#include <algorithm>
#include <set>

#include "dtensor/base/status_util.h"
#include "dtensor/sync/internal/gpu_reads.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::sync {

absl::StatusOr<bool> GpuDownload::IsPossible(const Job& job, const Manifest& manifest, Device gpu) {
  if (std::ranges::any_of(manifest.ranks, &std::string::empty, &Manifest::Rank::gpu)) return false;
  DT_ASSIGN_OR_RETURN(const auto own, job.Gather(IdentityOf(gpu)));
  std::set<std::string_view> all(own.begin(), own.end());
  for (const Manifest::Rank& rank : manifest.ranks) all.insert(rank.gpu);
  return !all.contains("") && all.size() == own.size() + manifest.ranks.size();
}

GpuDownload::GpuDownload(Download::Context context, const Job& job, Device gpu,
                         std::vector<Target>& targets)
    : context_(std::move(context)), job_(job), gpu_(gpu), targets_(std::exchange(targets, {})) {
  const int64_t most_bytes =
      std::clamp<int64_t>(context_.memory_budget / 16, 64, kLargestGpuMessage);
  LinkPlan plan = OrThrow(LinkPlan::Create(context_.catalog, targets_, job.rank(),
                                           context_.connection.is_near(), most_bytes));
  std::set<int> on_host;
  for (const Move& move : plan.moves) {
    if (move.group >= 0 || move.rank == Move::kComputed ||
        targets_[move.to.target].local.device() != gpu)
      on_host.insert(move.to.target);
  }
  for (const int target : on_host) targets.push_back(targets_[target]);
  for (Move& move : plan.moves) {
    if (!on_host.contains(move.to.target))
      (move.rank == Move::kZeros ? zeros_ : moves_).push_back(std::move(move));
  }
  MakeBatches(most_bytes);
}

void GpuDownload::MakeBatches(int64_t most_bytes) {
  // Each of the subscriber's ranks starts with another of the publisher's.
  const int64_t ranks = std::ssize(context_.connection.is_near());
  std::ranges::stable_sort(moves_, {},
                           [&](const Move& move) { return (move.rank + job_.rank()) % ranks; });
  std::set<int> senders;
  int64_t total = 0;
  for (int64_t at = 0; at < std::ssize(moves_); ++at) {
    const int64_t bytes = PackedBytes(moves_[at].read);
    if (senders.insert(moves_[at].rank).second || batches_.back().bytes + bytes > most_bytes)
      batches_.push_back({moves_[at].rank, {at, at}});
    ++batches_.back().moves.end;
    batches_.back().bytes += bytes;
    total += bytes;
  }
  for (const int rank : senders) batches_.push_back({rank});
  keeps_aside_ = total <= context_.memory_budget - context_.memory_budget / 8;
}

absl::Status GpuDownload::Begin(const Grant& version) {
  version_ = version;
  next_ = 0;
  kept_.clear();
  return nccl_ != nullptr ? absl::OkStatus() : Join();
}

absl::Status GpuDownload::Join() {
  std::string reply;
  DT_RETURN_IF_ERROR(job_.Together([&] {
    if (job_.rank() != 0) return absl::OkStatus();
    reply = OrThrow(context_.connection.Call(
        0, Request::kJoinGpus, Encoder().Int(version_.sequence).Int(job_.size()).Take(),
        Connection::kLongestSilence));
    return absl::OkStatus();
  }));
  DT_ASSIGN_OR_RETURN(const auto replies, job_.Gather(reply));
  const int first = static_cast<int>(context_.connection.is_near().size());
  absl::Status status = job_.Together([&] {
    Decoder from(replies.front());
    number_ = from.Int();
    nccl_ = GpuLink::driver.open(gpu_, from.Text(), first + job_.rank(), first + job_.size(),
                                 kLongestGpuJoin);
    return absl::OkStatus();
  });
  if (status.ok()) return status;
  nccl_.reset();
  return absl::IsCancelled(status) ? status : absl::UnavailableError(status.message());
}

absl::Status GpuDownload::Ask(const Batch& batch) {
  Encoder request;
  request.Int(version_.sequence).Int(number_).Int(job_.rank()).Int(batch.bytes);
  for (int64_t at = batch.moves.begin; at < batch.moves.end; ++at) moves_[at].read.Encode(request);
  return context_.connection
      .Call(batch.rank, Request::kSendFromGpu, request.Take(), Connection::kLongestSilence)
      .status();
}

absl::StatusOr<bool> GpuDownload::Receive(const Deadline& turn) {
  for (; next_ < batches_.size(); ++next_) {
    if (turn.has_passed()) return false;
    const Batch& batch = batches_[next_];
    const Tensor message = Tensor::Empty({batch.bytes}, DType::kU8, Gpu::Of(gpu_).allocator());
    DT_RETURN_IF_ERROR(Ask(batch));
    if (batch.bytes == 0) continue;
    nccl_->Receive(message, batch.rank, kLongestGpuMessage);
    if (keeps_aside_) {
      kept_.push_back(message);
    } else {
      Write(batch, message);
    }
  }
  return true;
}

Tensor GpuDownload::PlaceOf(const Move& move) const {
  const Tensor& local = targets_[move.to.target].local;
  context_.before_writing();
  return ElementsIn(local, local.dtype(), move.to.start, move.read.sizes, move.to.strides);
}

void GpuDownload::Write(const Batch& batch, const Tensor& message) const {
  for (int64_t at = batch.moves.begin, offset = 0; at < batch.moves.end; ++at) {
    const Move& move = moves_[at];
    CastOnGpu(ResultIn(message, offset, move.read), move.casts, targets_[move.to.target].item.name,
              PlaceOf(move));
    offset += PackedBytes(move.read);
    context_.stats.bytes_through_nccl += move.read.ResultBytes();
  }
}

void GpuDownload::Commit() {
  const std::vector<Tensor> kept = std::exchange(kept_, {});
  for (size_t at = 0; at < kept.size(); ++at) Write(batches_[at], kept[at]);
  for (const Move& move : zeros_) PlaceOf(move).Fill(0);
}

}  // namespace dtensor::sync
