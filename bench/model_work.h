#pragma once

#include <cmath>
#include <numeric>

#include "dtensor/examples/llama.h"

// What the benchmarks of CPUs and of GPUs both measure. torch_work.py has the same for PyTorch.
namespace dtensor::bench {

// From -scale to scale, by a formula that the peers have too.
inline Tensor Noise(DimsView shape, int64_t seed, double scale) {
  const Tensor noise = Tensor::Empty(shape, DType::kF32);
  float* values = noise.data<float>();
  for (int64_t i = 0, count = noise.num_elements(); i < count; ++i) {
    const auto number = static_cast<double>((i * i + seed * i) % 1'000'003);
    values[i] = static_cast<float>((number / 500'001 - 1) * scale);
  }
  return noise;
}

// Its matrices, each seeded by its name.
inline void FillWithNoise(nn::Module& module) {
  for (const auto& [name, weight] : module.State()) {
    if (weight.shape().size() < 2) continue;
    const Tensor values = Noise(weight.shape(), std::accumulate(name.begin(), name.end(), 0),
                                1 / std::sqrt(weight.shape().back()));
    weight.local().CopyFrom(
        OrThrow(DTensor::FromWhole(module.world(), values.To(weight.dtype()), weight.layout()))
            .local());
  }
}

// A sum of the bytes, weighted by their places.
inline double DigestOf(const DTensor& x) {
  const Tensor on_host = x.local().To(Device::Cpu());
  const auto* bytes = reinterpret_cast<const uint8_t*>(on_host.bytes());
  int64_t sum = 0;
  for (int64_t i = 0, count = on_host.num_bytes(); i < count; ++i) sum += bytes[i] * (1 + i % 64);
  return static_cast<double>(sum);
}

// A Llama block with tensor parallel over the world, and AdamW.
class BlockTrainer {
 public:
  BlockTrainer(World& world, int64_t width, int64_t tokens, DType dtype)
      : block_(
            world,
            {.width = width, .hidden_width = width * 11 / 4, .attention = {.heads = width / 64}}),
        whole_(OrThrow(
            Layout::Create(OrThrow(DeviceMesh::Create({{"tp", world.size()}})), {Replicate{}}))),
        values_(Noise({1, tokens, width}, 1, 1).To(dtype).Clone(world.allocator())),
        x_(OrThrow(DTensor::FromWhole(world, values_, whole_)).RequireGrad()) {
    block_.SetDType(dtype);
    nn::Parallelize(block_, whole_.mesh(), llama::BlockPlan({}));
    FillWithNoise(block_);
    optimizer_.emplace(block_.Parameters(), nn::AdamWOptions{.learning_rate = 1e-3});
  }

  void RewriteInput() {
    x_.SetGrad(std::nullopt);
    x_.local().CopyFrom(values_);
  }

  // Returns the loss.
  DTensor Step() {
    optimizer_->ZeroGrad();
    const DTensor y = Cast(block_(x_), DType::kF32);
    DTensor mean_square = Mean(y * y);
    Backward(mean_square);
    optimizer_->Step();
    return mean_square;
  }

  double Digest(double loss) const { return loss * Item(Norm(Cast(*x_.grad(), DType::kF32))); }

 private:
  llama::Block block_;
  const Layout whole_;
  const Tensor values_;
  const DTensor x_;
  std::optional<nn::AdamW> optimizer_;
};

}  // namespace dtensor::bench
