#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/types/span.h"
#include "dtensor/collectives/exchange.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// Turns one rank's transfers, which speak of the global tensor, into an exchange, which speaks of
// its local tensors. Each round has one phase per stage, shared by all the tensors.
class ExchangeBuilder {
 public:
  explicit ExchangeBuilder(int rank) : rank_(rank) {}

  // Adds an input and an output for `plan`, and makes them the current ones.
  void AddTensor(const Plan& plan);
  // Adds transfers of the current tensor. Those that read scratch memory follow those that write
  // it.
  void AddTransfers(absl::Span<const Transfer> transfers, int64_t round);
  // Tags the current tensor if its plan is one textbook collective.
  void TagIfCollective();

  Exchange Build(std::string description, uint64_t fingerprint) &&;

 private:
  struct Current {
    const Plan* plan;
    int slot;
    std::vector<Piece> source_pieces;
    std::vector<Piece> target_pieces;
    // Each with its offset in the scratch slot.
    std::vector<Piece> scratch_pieces;
    int64_t elements_written = 0;
  };

  Exchange::Region Locate(Place place, const Box& box);
  Exchange::Region AllocateScratch(const Box& box, int64_t round);
  int ScratchSlot();
  void FinishTensor();

  const int rank_;
  Exchange exchange_;
  // By round and stage.
  std::map<std::pair<int64_t, Stage>, Exchange::Phase> phases_;
  std::optional<Current> current_;
  std::vector<int64_t> scratch_bytes_by_round_;
};

}  // namespace dtensor
