#pragma once

#include <map>
#include <vector>

#include "dtensor/nn/optimizers.h"

#pragma GCC visibility push(default)

namespace dtensor::nn {

struct MuonOptions {
  double learning_rate = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  int newton_schulz_steps = 5;
  // Scales each step to the size of AdamW's, so that one learning rate suits both.
  bool matches_adamw = false;
  // Of the Newton-Schulz iteration. PyTorch's is bf16, in which meshes agree only to that
  // precision.
  DType dtype = DType::kF32;
};

// torch.optim.Muon, for matrices, and for stacks of them such as experts. Step is collective: each
// whole matrix goes to one rank of its mesh, its owner, which orthogonalises it and sends the parts
// back. Make it after Parallelize.
class Muon final : public Optimizer {
 public:
  explicit Muon(const std::vector<NamedParameter>& parameters, const MuonOptions& options = {});

 private:
  struct Waiting {
    DTensor direction;
    Tensor weight;
    Tensor master;
    double learning_rate;
  };
  // The matrices of one set of ranks.
  struct Bucket {
    std::vector<Waiting> waiting;
    int64_t bytes = 0;
  };

  void Apply(const Update& update) override;
  void FinishStep() override;
  void Finish(const std::vector<Waiting>& waiting) const;

  const MuonOptions options_;
  std::map<std::vector<int>, Bucket> buckets_;
};

}  // namespace dtensor::nn

#pragma GCC visibility pop
