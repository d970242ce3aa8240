// What the attention kernels compute, in plain loops. Their own code needs tensor cores, so only a
// GPU runs it.

#include <bit>
#include <cmath>
#include <numeric>

#include "dtensor/tensor/internal/cuda/attention_kernels.h"
#include "dtensor/tensor/internal/math/row.h"
#include "dtensor/testing/gpu/machine.h"

namespace dtensor::cuda {
namespace {

using math::AttentionLaunch;
using testing::gpu::Machine;

class HostAttention {
 public:
  HostAttention(Machine& machine, int device, const AttentionLaunch& launch)
      : machine_(machine), device_(device), launch_(launch) {}

  void Run() {
    for (batch_ = 0; batch_ < launch_.batch; ++batch_) {
      for (int head = 0; head < launch_.heads; ++head) {
        for (int query = 0; query < launch_.query_count; ++query) RunQuery(head, query);
      }
    }
  }

  // Machine has recorded why.
  struct BadAccess {};

 private:
  using Floats = std::vector<float>;

  void* OnHost(const void* address, int64_t bytes) const {
    if (std::byte* found = machine_.Resolve(device_, address, 0, bytes)) return found;
    throw BadAccess();
  }
  template <typename T>
  T& At(T* array, int64_t index) const {
    return *static_cast<T*>(OnHost(array + index, sizeof(T)));
  }

  math::Row RowIn(const AttentionLaunch::Heads& x, int head, int position, int width,
                  bool is_f32) const {
    const int64_t step = is_f32 ? 4 : 2, address = x.address + batch_ * x.batch_stride +
                                                   head * x.head_stride +
                                                   position * x.position_stride;
    if ((address | width * step) % 16 != 0 || width > AttentionLaunch::kWidest)
      machine_.Violate("a row of attention is not aligned, or too wide");
    return {std::bit_cast<int64_t>(OnHost(std::bit_cast<void*>(address), width * step)), step,
            is_f32 ? math::Element::kF32 : launch_.element};
  }
  Floats Read(const AttentionLaunch::Heads& x, int head, int position, int width,
              bool is_f32 = false) const {
    const math::Row row = RowIn(x, head, position, width, is_f32);
    Floats values(width);
    for (int i = 0; i < width; ++i) values[i] = row.Real(i);
    return values;
  }
  void Add(const AttentionLaunch::Heads& x, int head, int position, float factor,
           const Floats& values) const {
    const math::Row row = RowIn(x, head, position, static_cast<int>(values.size()), true);
    for (int i = 0; i < std::ssize(values); ++i) row.At<float>(i) += factor * values[i];
  }

  static float Dot(const Floats& a, const Floats& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0f);
  }

  void RunQuery(int head, int query) const {
    const AttentionLaunch& launch = launch_;
    const int key_head = head / (launch.heads / launch.key_heads);
    const int64_t index = (batch_ * launch.heads + head) * launch.query_count + query;
    const AttentionLaunch::Keys seen = At(launch.seen, batch_ * launch.seen_stride + query);
    const Floats q = Read(launch.queries, head, query, launch.width);
    Floats out = launch.is_backward || launch.continues
                     ? Read(launch.out, head, query, launch.value_width, launch.is_out_f32)
                     : Floats(launch.value_width);
    float& log_sum = At(launch.log_sums, index);
    double total = launch.continues ? log_sum : -INFINITY;
    for (int key = seen.begin; key < seen.end; ++key) {
      if (launch.key_bias != nullptr &&
          At(launch.key_bias, batch_ * launch.key_bias_stride + key) != 0)
        continue;
      const Floats k = Read(launch.keys, key_head, key, launch.width);
      const Floats v = Read(launch.values, key_head, key, launch.value_width);
      const double score = Dot(q, k) * launch.scale;
      if (launch.is_backward) {
        const auto weight = static_cast<float>(std::exp(score - log_sum));
        const float slope = weight * (Dot(out, v) - At(launch.products, index)) * launch.scale;
        Add(launch.of_queries, head, query, slope, k);
        Add(launch.of_keys, key_head, key, slope, q);
        Add(launch.of_values, key_head, key, weight, out);
        continue;
      }
      total = std::max(total, score) + std::log1p(std::exp(-std::abs(total - score)));
      const auto weight = static_cast<float>(std::exp(score - total));
      for (int i = 0; i < launch.value_width; ++i) out[i] += weight * (v[i] - out[i]);
    }
    if (launch.is_backward) return;
    log_sum = static_cast<float>(total);
    const math::Row result = RowIn(launch.out, head, query, launch.value_width, launch.is_out_f32);
    for (int i = 0; i < launch.value_width; ++i) result.SetReal(i, out[i]);
  }

  Machine& machine_;
  const int device_;
  const AttentionLaunch launch_;
  int64_t batch_ = 0;
};

}  // namespace

cudaError_t LaunchAttention(const AttentionLaunch& launch, cudaStream_t stream) {
  testing::gpu::NoteCall(launch.is_backward ? "attention backward" : "attention forward");
  return testing::gpu::LaunchKernel(1, stream, [launch](Machine& machine, int device) {
    ++machine.counts(device).kernels_run;
    try {
      HostAttention(machine, device, launch).Run();
    } catch (const HostAttention::BadAccess&) {  // NOLINT(bugprone-empty-catch)
    }
  });
}

cudaError_t LoadAttentionKernels() { return cudaSuccess; }

}  // namespace dtensor::cuda
