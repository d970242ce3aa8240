#pragma once

#include <vector>

#include "dtensor/dtensor/ops/mesh_group.h"

namespace dtensor::nn {

// Takes local tokens to the ranks that hold their experts, and the results back. A slot is one of a
// token's choices. One whose expert no member holds is another group's, and gives zeros here.
class TokenRoutes {
 public:
  // Collective. `experts` has each member's, and `choices` the expert of each slot, `per_token` a
  // token.
  TokenRoutes(MeshGroup group, const std::vector<std::vector<int64_t>>& experts,
              int64_t expert_count, const std::vector<int64_t>& choices, int64_t per_token);

  // How many rows each of this rank's experts gets.
  const std::vector<int64_t>& counts() const { return counts_; }

  // Collective, and differentiable. From [token, width] to those rows, in the order of the experts.
  DTensor Dispatch(const DTensor& tokens) const;
  // The way back, to [slot, width].
  DTensor Return(const DTensor& rows) const;

 private:
  // Columns of row numbers, in which the number of rows stands for none.
  struct Order {
    Tensor forward;
    Tensor backward;
  };

  Tensor Column(const std::vector<int64_t>& numbers) const;
  void OrderArrivals(const MeshGroup::Sizes& arriving, int64_t most_experts);

  const MeshGroup group_;
  const int64_t per_token_;
  // From slots to the order in which they are sent, with the token of each of those.
  Order sending_;
  Tensor sent_tokens_;
  MeshGroup::Sizes sent_;
  MeshGroup::Sizes received_;
  // From the order of the senders to that of the experts.
  Order arriving_;
  std::vector<int64_t> counts_;
};

}  // namespace dtensor::nn
