#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "absl/types/span.h"
#include "dtensor/collectives/exchange.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// Turns one rank's transfers, which speak of the global tensor, into an exchange, which speaks of
// its local tensors. Each round has one phase per stage, shared by all the tensors.
class ExchangeBuilder {
 public:
  // If `round_bytes` is not 0, only as many tensors share a phase as fit in that much staging.
  ExchangeBuilder(int rank, int64_t round_bytes) : rank_(rank), round_bytes_(round_bytes) {}

  // Adds an input and an output for `plan`, and its transfers, from `first_round` on. `collective`
  // is the native one that they amount to.
  void Add(const Plan& plan, int64_t first_round, std::optional<Exchange::Collective> collective);
  // Makes `ranks` meet in the first round's `stage`, even if no data passes between them.
  void Meet(absl::Span<const int> ranks, Stage stage);

  Exchange Build(std::string description, uint64_t fingerprint) &&;

 private:
  struct Current {
    const Plan* plan;
    int slot;
    std::vector<Piece> source_pieces;
    std::vector<Piece> target_pieces;
    // Each with its offset in the scratch slot.
    std::vector<Piece> scratch_pieces;
    std::optional<Transfer> last_received = std::nullopt;
    int64_t elements_written = 0;
    int collective = -1;
  };

  // Those that read scratch memory follow those that write it.
  void AddTransfer(const Transfer& transfer, int64_t round);
  void JoinWave(const Plan& plan);
  Exchange::Region Locate(Place place, const Box& box);
  Exchange::Region AllocateScratch(const Box& box, int64_t round);
  int ScratchSlot();

  const int rank_;
  const int64_t round_bytes_;
  Exchange exchange_;
  // By round, stage and wave.
  std::map<std::tuple<int64_t, Stage, size_t>, Exchange::Phase> phases_;
  // A wave is a run of tensors that share their phases.
  std::vector<int64_t> load_of_wave_ = {0};
  std::map<const Pattern*, int64_t> load_of_pattern_;
  std::optional<Current> current_;
  std::vector<int64_t> scratch_bytes_by_round_;
};

}  // namespace dtensor
