#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/sync/internal/connection.h"
#include "dtensor/sync/internal/link_plan.h"
#include "dtensor/sync/subscriber.h"

namespace dtensor::sync {

// Carries out one rank's plan, for one version after another.
//
// First it receives all that a dead publisher could no longer give, and keeps that aside while the
// memory allows. Then it commits: it writes what it kept, and what it reads from snapshots in
// place. Both work for a turn at a time, and return whether they are done.
class Download {
 public:
  struct Context {
    const Catalog& catalog;
    Connection& connection;
    ThreadPool& threads;
    SubscriberStats& stats;
    int64_t memory_budget;
    // Runs before the first write of a version.
    std::function<void()> before_writing;
  };

  static int64_t ChunkBytes(int64_t memory_budget);

  // `into` has the host memory of each target, with its strides. `turn` spreads ranks' requests.
  Download(Context context, const std::vector<Target>& targets, std::vector<Tensor> into,
           LinkPlan plan, int turn);

  // `base` is the sequence number of the last commit, if `into` still holds that, or 0.
  void Begin(const Grant& version, int64_t base);
  absl::StatusOr<bool> Receive(const Deadline& turn, const Deadline& deadline);
  absl::StatusOr<bool> Commit(const Deadline& turn);

 private:
  using Move = LinkPlan::Move;
  using Clock = std::chrono::steady_clock;

  // Moves with one source, which one request asks for.
  struct Chunk {
    int rank;
    absl::Span<const Move> moves;
    int64_t bytes;
    // Null unless they can be read in place.
    const Snapshots* snapshots;
  };
  struct Uncommitted {
    const Chunk* chunk;
    // Empty if the chunk can be made at any time.
    std::string reply;
  };
  struct Scales {
    std::vector<float> amax, now, base;
  };

  std::vector<Chunk> MakeChunks(std::vector<Move>& moves, int turn);
  bool PrefersChanges();
  absl::StatusOr<bool> ReceiveAll(const std::vector<Chunk>& chunks, const Deadline& turn,
                                  const Deadline& deadline);
  absl::Status Start(const Chunk& chunk);
  void Ask(const Chunk& chunk, int64_t base);
  absl::StatusOr<std::string> MakeReply(const Chunk& chunk) const;
  absl::Status Accept(const Chunk& chunk, std::string reply);
  absl::Status FindScales();
  std::vector<float> ScalesOf(const Move& move, std::vector<float> Scales::* which) const;
  absl::Status CheckWhole(const Chunk& chunk, const absl::Status& status) const;
  absl::Status Write(const Uncommitted& one) const;
  View ViewOf(const Move& move) const;

  const Context context_;
  const std::vector<Target>& targets_;
  const std::vector<Tensor> into_;
  LinkPlan plan_;
  std::vector<Scales> scales_;
  const std::vector<Chunk> amax_chunks_;
  const std::vector<Chunk> chunks_;
  int64_t bytes_ = 0;
  int64_t bytes_in_messages_ = 0;
  // The latest time that receiving took, for whole elements and for changes.
  Clock::duration times_[2] = {};
  int64_t versions_ = 0;

  Grant version_;
  int64_t base_ = 0;
  bool has_scales_ = false;
  bool is_received_ = false;
  size_t next_ = 0;
  std::list<std::pair<int64_t, const Chunk*>> asked_;
  Clock::time_point began_, last_reply_;
  std::vector<Uncommitted> uncommitted_;
  // What more replies may take before they are written as they come.
  int64_t room_ = 0;
  bool keeps_snapshots_aside_ = false;
};

}  // namespace dtensor::sync
