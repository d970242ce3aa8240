#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/nn/manual_sharding.h"
#include "dtensor/nn/parameter.h"

namespace dtensor::math {
class Batch;
}

#pragma GCC visibility push(default)

// The arithmetic is PyTorch's. Methods throw Error.
namespace dtensor::nn {

// Each rank updates its own shards, and only Muon communicates. State is f32, in its parameter's
// layout. A 16-bit parameter has an f32 master copy, so that small steps aren't rounded away. The
// master takes over whatever else is written to the parameter.
class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  // Skips parameters that have no gradient.
  void Step();
  void ZeroGrad();
  // The last that was set, or loaded into State().
  double learning_rate() const;
  void SetLearningRate(double rate);
  // Its own memory, for SaveStateDict and LoadStateDictInto: "optimizer.state.NAME.exp_avg" and so
  // on, with each parameter's "learning_rate", and the world's DefaultRandomStream as
  // "optimizer.random_stream". A checkpoint that lacks those two leaves them as they are.
  StateDict State();

 protected:
  // This rank's tensors for one parameter.
  struct Update {
    Tensor weight;
    // The weight itself, if that is f32.
    Tensor master;
    Tensor gradient;
    // In the order of their names. They start as zeros.
    std::vector<Tensor> moments;
    // From 1.
    int64_t step;
    double learning_rate;
    // Internal. It runs once every parameter has been applied.
    math::Batch& batch;
    // Internal.
    const DTensor& parameter;
  };

  Optimizer(const std::vector<NamedParameter>& parameters, std::vector<std::string> moment_names,
            double learning_rate = 0);
  // Writes the master and the weight.
  virtual void Apply(const Update& update) = 0;
  // For what Apply has put off until it has seen every parameter.
  virtual void FinishStep() {}
  // Whether Apply itself brings the master up to date with the weight, which saves a pass.
  virtual bool takes_over_changes() const { return false; }

 private:
  struct Entry {
    NamedParameter named;
    std::map<std::string, DTensor> state = {};
  };

  void EnsureState(Entry& entry) const;

  const std::vector<std::string> moment_names_;
  std::vector<Entry> entries_;
  // Until a parameter has state.
  double learning_rate_ = 0;
};

struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
};

// torch.optim.SGD, with no dampening and no Nesterov momentum. Make it after Parallelize.
class Sgd final : public Optimizer {
 public:
  explicit Sgd(const std::vector<NamedParameter>& parameters, const SgdOptions& options = {});

 private:
  void Apply(const Update& update) override;
  bool takes_over_changes() const override { return true; }

  const SgdOptions options_;
};

struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

// torch.optim.AdamW, without AMSGrad. Make it after Parallelize.
class AdamW final : public Optimizer {
 public:
  explicit AdamW(const std::vector<NamedParameter>& parameters, const AdamWOptions& options = {});

 private:
  void Apply(const Update& update) override;
  bool takes_over_changes() const override { return true; }

  const AdamWOptions options_;
};

// A rate for each step, for SetLearningRate. It rises from 0 through the warm-up, stays at its
// peak, and decays, as transformers' schedules do.
struct LearningRateSchedule {
  enum class Decay : uint8_t { kCosine, kLinear };

  // Steps count from 0. Throws Error.
  double operator()(int64_t step) const;

  double peak;
  int64_t warmup_steps = 0;
  // Where the decay ends. With 0, there is none.
  int64_t total_steps = 0;
  Decay decay = Decay::kCosine;
  double final_rate = 0;
  // By default, all that follow the warm-up.
  std::optional<int64_t> decay_steps = std::nullopt;
};

struct ClipOptions {
  // The ranks that make the call. By default, those of the parameters' layouts.
  std::vector<int> ranks = {};
  // Counts each local parameter once over the model-parallel axes. If neither option is given, it
  // is what SyncSharedParameters was given; with none, they are counted on this rank alone.
  std::optional<ManualSharding> manual = std::nullopt;
};

// It converts to a double. On a GPU, only that waits for the stream.
class GradientNorm {
 public:
  explicit GradientNorm(Tensor norm) : norm_(std::move(norm)) {}
  // With no copies, printf can't be given one in place of its value.
  GradientNorm(GradientNorm&&) noexcept = default;
  GradientNorm& operator=(GradientNorm&&) noexcept = default;

  operator double() const { return norm_.At({}).ToDouble(); }

 private:
  Tensor norm_;
};

// Collective, with one all-reduce of one number. Scales the gradients down so that together they
// have a 2-norm of at most `max_norm`, and returns the norm that they had.
GradientNorm ClipGradientNorm(const std::vector<NamedParameter>& parameters, double max_norm,
                              const ClipOptions& options = {});

}  // namespace dtensor::nn

#pragma GCC visibility pop
