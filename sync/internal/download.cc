#include "dtensor/sync/internal/download.h"

#include <algorithm>
#include <bit>

#include "dtensor/base/status_util.h"
#include "dtensor/models/internal/quantising.h"
#include "dtensor/sync/internal/results.h"

namespace dtensor::sync {
namespace {

// Requests that are under way at once.
constexpr size_t kWindow = 8;

View FloatsOf(const std::vector<float>& values, const Box& box) {
  return View::Packed(reinterpret_cast<std::byte*>(const_cast<float*>(values.data())), box,
                      sizeof(float));
}

}  // namespace

int64_t Download::ChunkBytes(int64_t memory_budget) {
  return std::clamp<int64_t>(memory_budget / (16 * kWindow), 64, kLargestChunk);
}

Download::Download(Context context, const std::vector<Target>& targets, std::vector<Tensor> into,
                   LinkPlan plan, int turn)
    : context_(std::move(context)),
      targets_(targets),
      into_(std::move(into)),
      plan_(std::move(plan)),
      scales_(plan_.groups.size()),
      amax_chunks_(MakeChunks(plan_.amax_moves, turn)),
      chunks_(MakeChunks(plan_.moves, turn)) {
  for (const Chunk& chunk : chunks_) {
    bytes_ += chunk.bytes;
    if (chunk.rank == Move::kComputed || (chunk.rank >= 0 && chunk.snapshots == nullptr))
      bytes_in_messages_ += chunk.bytes;
  }
}

// The publisher's ranks take turns, so that all of them are busy all the time.
std::vector<Download::Chunk> Download::MakeChunks(std::vector<Move>& moves, int turn) {
  constexpr size_t kMostMoves = 1024;
  std::ranges::stable_sort(moves, {}, &Move::rank);
  std::vector<std::pair<std::pair<int, int64_t>, Chunk>> ordered;
  const int64_t ranks = std::ssize(context_.connection.is_near());
  for (const Move& move : moves) {
    const int64_t bytes = move.read.ResultBytes();
    auto* last =
        !ordered.empty() && ordered.back().second.rank == move.rank ? &ordered.back() : nullptr;
    if (last != nullptr && last->second.moves.size() < kMostMoves &&
        last->second.bytes + bytes <= ChunkBytes(context_.memory_budget)) {
      last->second.moves = {last->second.moves.data(), last->second.moves.size() + 1};
      last->second.bytes += bytes;
      continue;
    }
    const Snapshots* snapshots =
        move.rank >= 0 ? context_.connection.SnapshotsOf(move.rank) : nullptr;
    ordered.push_back({{last != nullptr ? last->first.first + 1 : 0, (move.rank + turn) % ranks},
                       {move.rank, {&move, 1}, bytes, snapshots}});
  }
  std::ranges::stable_sort(ordered, {}, [](const auto& one) { return one.first; });
  std::vector<Chunk> chunks;
  chunks.reserve(ordered.size());
  for (const auto& [order, chunk] : ordered) chunks.push_back(chunk);
  return chunks;
}

// Finding changes reads both versions, which a fast network beats. So the slower way is only tried
// now and then.
bool Download::PrefersChanges() {
  constexpr int64_t kVersionsPerTry = 16;
  return ++versions_ % kVersionsPerTry == 0 || times_[0].count() == 0 || times_[1] <= times_[0];
}

void Download::Begin(const Grant& version, int64_t base) {
  version_ = version;
  base_ = base != 0 && PrefersChanges() ? base : 0;
  has_scales_ = is_received_ = false;
  next_ = 0;
  asked_.clear();
  context_.connection.ForgetAsked();
  uncommitted_.clear();
  began_ = last_reply_ = Clock::now();
  for (size_t group = 0; group < scales_.size(); ++group)
    scales_[group].amax.assign(plan_.groups[group].box.volume(), 0);
  room_ = context_.memory_budget - context_.memory_budget / 8;
  keeps_snapshots_aside_ = version.is_contested != 0 && bytes_ <= room_;
  if (base_ == 0 && bytes_in_messages_ > room_) room_ = 0;
}

absl::StatusOr<bool> Download::Receive(const Deadline& turn, const Deadline& deadline) {
  if (!has_scales_) {
    DT_ASSIGN_OR_RETURN(const bool has_amax, ReceiveAll(amax_chunks_, turn, deadline));
    if (!has_amax) return false;
    DT_RETURN_IF_ERROR(FindScales());
    has_scales_ = true;
    next_ = 0;
  }
  if (is_received_) return true;
  DT_ASSIGN_OR_RETURN(is_received_, ReceiveAll(chunks_, turn, deadline));
  if (!is_received_) return false;
  times_[base_ != 0] = Clock::now() - began_;
  next_ = 0;
  return true;
}

absl::StatusOr<bool> Download::ReceiveAll(const std::vector<Chunk>& chunks, const Deadline& turn,
                                          const Deadline& deadline) {
  Connection& connection = context_.connection;
  while (next_ < chunks.size() || !asked_.empty()) {
    if (turn.has_passed()) return false;
    if (next_ < chunks.size() && asked_.size() < kWindow) {
      DT_RETURN_IF_ERROR(Start(chunks[next_++]));
      continue;
    }
    const size_t before = asked_.size();
    for (auto asked = asked_.begin(); asked != asked_.end();) {
      std::optional<absl::StatusOr<std::string>> reply = connection.Take(asked->first);
      if (!reply) {
        ++asked;
        continue;
      }
      DT_RETURN_IF_ERROR(reply->status());
      DT_RETURN_IF_ERROR(Accept(*asked->second, **std::move(reply)));
      asked = asked_.erase(asked);
      last_reply_ = Clock::now();
    }
    if (asked_.size() < before) continue;
    if (Clock::now() > last_reply_ + (deadline.has_passed() ? kLease : Connection::kLongestSilence))
      return Connection::SilenceOf(asked_.front().second->rank);
    connection.Await(turn.left());
  }
  return true;
}

absl::Status Download::Start(const Chunk& chunk) {
  if (chunk.rank >= 0 && chunk.snapshots == nullptr) {
    if (asked_.empty()) last_reply_ = Clock::now();
    Ask(chunk, has_scales_ ? base_ : 0);
  } else if (chunk.rank == Move::kComputed ||
             (chunk.rank >= 0 && (!has_scales_ || keeps_snapshots_aside_))) {
    absl::StatusOr<std::string> reply = MakeReply(chunk);
    DT_RETURN_IF_ERROR(CheckWhole(chunk, reply.status()));
    return Accept(chunk, *std::move(reply));
  } else {
    uncommitted_.push_back({&chunk, {}});
  }
  return absl::OkStatus();
}

void Download::Ask(const Chunk& chunk, int64_t base) {
  Encoder request = BeginFetch(version_, base, chunk.bytes);
  for (const Move& move : chunk.moves) {
    move.read.Encode(request);
    request.List(ScalesOf(move, &Scales::now));
    request.List(base != 0 ? ScalesOf(move, &Scales::base) : std::vector<float>());
  }
  asked_.emplace_back(context_.connection.Ask(chunk.rank, Request::kFetch, request.Take()), &chunk);
}

absl::StatusOr<std::string> Download::MakeReply(const Chunk& chunk) const {
  Encoder reply;
  for (const Move& move : chunk.moves) {
    if (chunk.rank == Move::kComputed) {
      const Box box{move.offsets, move.read.sizes};
      models::Workspace workspace(0);
      const View to =
          View::Packed(reply.Int(-1).Space(move.read.ResultBytes()), box, SizeOf(move.read.dtype));
      DT_RETURN_IF_ERROR(targets_[move.to.target].item.values->Read(
          box, to, {.workspace = workspace, .version = version_.sequence}));
      continue;
    }
    const std::vector<float> scales = ScalesOf(move, &Scales::now);
    DT_RETURN_IF_ERROR(
        Result::Encode(move.read,
                       {chunk.snapshots->data(version_.slot, move.read.tensor),
                        context_.catalog.manifest().tensors[move.read.tensor].name, scales},
                       nullptr, reply));
  }
  return reply.Take();
}

// A slot that was being written explains any failure to read it.
absl::Status Download::CheckWhole(const Chunk& chunk, const absl::Status& status) const {
  const bool is_whole =
      chunk.snapshots == nullptr || chunk.snapshots->Holds(version_.slot, version_.sequence);
  return is_whole ? status : ReplacedError();
}

absl::Status Download::Accept(const Chunk& chunk, std::string reply) {
  Decoder from(reply);
  bool fits_base = true;
  for (const Move& move : chunk.moves) {
    const Result result = Result::Decode(from);
    Decoder::Expect(result.is_whole() ? std::ssize(result.bytes) == move.read.ResultBytes()
                                      : has_scales_);
    if (chunk.rank >= 0)
      (chunk.snapshots != nullptr ? context_.stats.bytes_copied : context_.stats.bytes_received) +=
          std::ssize(result.bytes);
    if (has_scales_) {
      fits_base = fits_base && FitsBase(result, move, ViewOf(move));
      continue;
    }
    const Box met = move.read.Blocks(), all = plan_.groups[move.group].box;
    for (int64_t at = 0; at < met.volume(); ++at) {
      float& amax = scales_[move.group].amax[models::DistanceTo({met.IndexAt(at), met.sizes}, all,
                                                                ContiguousStrides(all.sizes))];
      amax = std::bit_cast<float>(std::max(
          std::bit_cast<int32_t>(amax), reinterpret_cast<const int32_t*>(result.elements())[at]));
    }
  }
  if (!fits_base) Ask(chunk, 0);
  if (!fits_base || !has_scales_) return absl::OkStatus();
  room_ -= std::ssize(reply);
  Uncommitted one{&chunk, std::move(reply)};
  if (room_ >= 0) {
    uncommitted_.push_back(std::move(one));
    return absl::OkStatus();
  }
  context_.before_writing();
  return Write(one);
}

absl::Status Download::FindScales() {
  for (size_t group = 0; group < scales_.size(); ++group) {
    Scales& scales = scales_[group];
    DT_ASSIGN_OR_RETURN(scales.now, ScalesFor(std::move(scales.amax), *plan_.groups[group].weight));
  }
  return absl::OkStatus();
}

std::vector<float> Download::ScalesOf(const Move& move, std::vector<float> Scales::* which) const {
  if (!move.read.quantising || !move.read.quantising->to) return {};
  const Box met = move.read.Blocks(), all = plan_.groups[move.group].box;
  std::vector<float> scales(met.volume());
  FloatsOf(scales, met)
      .CopyFrom(FloatsOf(scales_[move.group].*which, all).Part(met, all), met.sizes);
  return scales;
}

View Download::ViewOf(const Move& move) const {
  const Tensor& tensor = into_[move.to.target];
  const int64_t size = SizeOf(tensor.dtype());
  return {tensor.bytes() + move.to.start * size, move.to.strides, size};
}

absl::Status Download::Write(const Uncommitted& one) const {
  const bool stream = bytes_ >= kSmallestStreamed;
  const Chunk& chunk = *one.chunk;
  Decoder from(one.reply);
  for (const Move& move : chunk.moves) {
    const std::string& name = targets_[move.to.target].item.name;
    const View to = ViewOf(move);
    if (!one.reply.empty()) {
      DT_RETURN_IF_ERROR(WriteResult(Result::Decode(from), move, name, to, stream));
    } else if (chunk.rank == Move::kZeros) {
      constexpr int64_t kZero = 0;
      DT_RETURN_IF_ERROR(
          CarryOut(move.read, {reinterpret_cast<const std::byte*>(&kZero), name}, to));
    } else if (chunk.rank == Move::kInverseScales) {
      std::vector<float> inverse = scales_[move.group].now;
      for (float& scale : inverse) scale = 1 / scale;
      DT_RETURN_IF_ERROR(
          WriteFrom({reinterpret_cast<const std::byte*>(inverse.data()), name}, move, to, stream));
    } else {
      const std::vector<float> scales = ScalesOf(move, &Scales::now);
      const absl::Status status = WriteFrom(
          {chunk.snapshots->data(version_.slot, move.read.tensor), name, scales}, move, to, stream);
      if (!status.ok()) return CheckWhole(chunk, status);
    }
  }
  return one.reply.empty() ? CheckWhole(chunk, absl::OkStatus()) : absl::OkStatus();
}

absl::StatusOr<bool> Download::Commit(const Deadline& turn) {
  const size_t batch = size_t{8} * context_.threads.size();
  while (next_ < uncommitted_.size()) {
    if (turn.has_passed()) return false;
    context_.before_writing();
    std::vector<absl::Status> statuses(std::min(batch, uncommitted_.size() - next_));
    context_.threads.ParallelFor(std::ssize(statuses), [&](int64_t task) {
      statuses[task] = Caught([&] { return Write(uncommitted_[next_ + task]); });
    });
    for (const absl::Status& status : statuses) {
      DT_RETURN_IF_ERROR(status);
      const Uncommitted one = std::move(uncommitted_[next_++]);
      if (one.reply.empty() && one.chunk->rank >= 0)
        context_.stats.bytes_copied += one.chunk->bytes;
    }
  }
  for (Scales& scales : scales_) scales.base = scales.now;
  return true;
}

}  // namespace dtensor::sync
