#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dtensor/nn/layers.h"
#include "dtensor/nn/parallelize.h"

namespace dtensor::nn {

struct ExpertProducts;

#pragma GCC visibility push(default)

// Gated MLPs, stacked as transformers holds them: "gate_up_proj" is [expert, 2 * hidden_width,
// width], and "down_proj" [expert, width, hidden_width]. It takes x, [..., width], and each token's
// experts and their weights, both [..., k], and gives the weighted sum of those experts' outputs.
// No token is dropped.
class Experts : public Module {
 public:
  Experts(World& world, int64_t count, int64_t width, int64_t hidden_width,
          const Initializer& initializer = nullptr);

  Parameter& gate_up() const { return *gate_up_; }
  Parameter& down() const { return *down_; }

  // Internal.
  void SetMultiply(std::function<void(const ExpertProducts&)> multiply) {
    multiply_ = std::move(multiply);
  }

 protected:
  Values Forward(const Values& inputs) override;

 private:
  Member<Parameter> gate_up_;
  Member<Parameter> down_;
  std::function<void(const ExpertProducts&)> multiply_;
};

struct MixtureOptions {
  int64_t experts;
  // How many of them take each token.
  int64_t top_k = 2;
  // Scales the chosen experts' probabilities to add up to 1.
  bool normalizes_weights = true;
  // Unless 0, the hidden width of the Mlp "shared_experts", which takes every token.
  int64_t shared_width = 0;
  Initializer initializer = nullptr;
};

// Routes each token by a softmax of its product with "gate.weight", to the Experts "experts". That
// product is the named output "router_logits".
class MixtureOfExperts : public Module {
 public:
  MixtureOfExperts(World& world, int64_t width, int64_t hidden_width,
                   const MixtureOptions& options);

  Experts& experts() const { return *experts_; }
  // Null if it has none.
  Mlp* shared_experts() const { return shared_ ? &*shared_ : nullptr; }

 protected:
  Values Forward(const Values& inputs) override;

 private:
  const MixtureOptions options_;
  Member<Parameter> router_;
  Member<Experts> experts_;
  Member<Mlp> shared_;
};

// The Switch Transformer's loss, over all the tokens of these layers, as transformers computes it.
// It is `top_k` when the experts are used evenly. Tokens whose `padding_mask` is 0 don't count.
DTensor BalancingLoss(const std::vector<DTensor>& router_logits, int64_t top_k,
                      const std::optional<DTensor>& padding_mask = std::nullopt);

// For a MixtureOfExperts. Cuts the experts over the expert axis, along which tokens then travel,
// and each one's hidden width over the tensor axis. Shared experts are cut as an Mlp's usually are.
struct ExpertParallel {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  // On the tensor axis.
  Placement output = Replicate{};
  // Gives the tensor axis whole experts too, which suits many small ones.
  bool keeps_experts_whole = false;
};

#pragma GCC visibility pop

}  // namespace dtensor::nn
