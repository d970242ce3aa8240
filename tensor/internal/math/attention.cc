#include "dtensor/tensor/internal/math/attention.h"

#include <numeric>
#include "dtensor/tensor/internal/math/blockwise_attention.h"
#include "dtensor/tensor/internal/math/cpu_kernels.h"
#include "dtensor/tensor/internal/math/flash_attention.h"
#include "dtensor/tensor/internal/math/fused_attention.h"
#include "dtensor/tensor/internal/math/threads.h"

namespace dtensor::math {
namespace {

constexpr int64_t kScoresWorthAThread = 1 << 13;

bool SuitsFusedKernel(const AttentionInputs& inputs) {
  const int64_t rows = inputs.queries.size(1) / inputs.keys.size(1) * inputs.queries.size(2);
  return inputs.queries.device().is_cpu() && rows > ThinProduct::kMostRows;
}

FusedAttention::Heads HeadsOf(const Tensor& x, int64_t batch, int64_t head) {
  const int64_t bytes = SizeOf(x.dtype());
  const Dims& strides = x.strides();
  return {{reinterpret_cast<int64_t>(x.bytes()) + (batch * strides[0] + head * strides[1]) * bytes,
           x.size(3) == 1 ? bytes : strides[3] * bytes, static_cast<Element>(x.dtype())},
          strides[1] * bytes,
          strides[2] * bytes};
}

// A task is a key head, or with more threads than those a share of its queries.
class FusedTasks {
 public:
  struct Place {
    int64_t batch;
    int64_t key_head;
    int64_t first_head;
    // Of its first query, in `log_sums`.
    int64_t offset;
  };

  explicit FusedTasks(const AttentionInputs& inputs)
      : inputs_(inputs), key_heads_(inputs.keys.size(0) * inputs.keys.size(1)) {
    const ThreadPool* pool = ThreadScope::Current();
    const int64_t scores = inputs.queries.num_elements() /
                           std::max<int64_t>(inputs.queries.size(3), 1) * inputs.keys.size(2);
    threads_ =
        std::clamp<int64_t>(scores / kScoresWorthAThread, 1, pool != nullptr ? pool->size() : 1);
    // Few heads would leave threads idle at the end.
    if (key_heads_ < 4 * threads_) shares_ = threads_ / std::gcd(threads_, key_heads_);
  }

  int64_t shares() const { return shares_; }

  // `run` completes a task and runs it.
  void Run(const Tensor& out, const Tensor& log_sums, bool is_backward,
           absl::FunctionRef<void(FusedAttention&, const Place&, float* scratch)> run) const {
    const int64_t count = key_heads_ * shares_, threads = std::min(threads_, count);
    const int64_t floats = ScratchFor(TaskAt({}, 0, out, log_sums), is_backward);
    const Tensor scratch = Tensor::Empty({threads, floats}, DType::kF32, log_sums.allocator());
    ThreadScope::Share(threads, threads, [&](Range thread) {
      const Range tasks = EvenPart(count, threads, thread.begin);
      for (int64_t number = tasks.begin; number < tasks.end; ++number) {
        const Place place = PlaceOf(number / shares_);
        FusedAttention task = TaskAt(place, number % shares_, out, log_sums);
        run(task, place, scratch.data<float>() + thread.begin * floats);
      }
    });
  }

 private:
  int64_t group() const { return inputs_.queries.size(1) / inputs_.keys.size(1); }

  Place PlaceOf(int64_t number) const {
    const int64_t key_head = number % inputs_.keys.size(1);
    return {number / inputs_.keys.size(1), key_head, key_head * group(),
            number * group() * inputs_.queries.size(2)};
  }

  FusedAttention TaskAt(const Place& place, int64_t share, const Tensor& out,
                        const Tensor& log_sums) const {
    const Tensor& bias = inputs_.key_bias;
    return {
        .queries = HeadsOf(inputs_.queries, place.batch, place.first_head),
        .keys = HeadsOf(inputs_.keys, place.batch, place.key_head),
        .values = HeadsOf(inputs_.values, place.batch, place.key_head),
        .out = HeadsOf(out, place.batch, place.first_head),
        .log_sums = log_sums.data<float>() + place.offset,
        .seen = inputs_.SeenBy(place.batch),
        .key_bias = bias.defined() ? bias.data<float>() + place.batch * bias.strides()[0] : nullptr,
        .heads = group(),
        .query_count = inputs_.queries.size(2),
        .key_count = inputs_.keys.size(2),
        .width = inputs_.keys.size(3),
        .value_width = inputs_.values.size(3),
        .scale = static_cast<float>(inputs_.scale),
        .share = share,
        .shares = shares_};
  }

  const AttentionInputs& inputs_;
  const int64_t key_heads_;
  int64_t threads_ = 1;
  int64_t shares_ = 1;
};

// Where each share of the queries adds its part of a gradient of the keys or the values.
class SharedSum {
 public:
  SharedSum(const Tensor& total, int64_t shares) : parts_{total} {
    while (std::ssize(parts_) < shares)
      parts_.push_back(Tensor::Zeros(total.shape(), DType::kF32, total.allocator()));
  }

  const Tensor& operator[](int64_t share) const { return parts_[share]; }
  void Finish() const {
    for (size_t i = 1; i < parts_.size(); ++i) Map(parts_[0], Function::kAdd, parts_[0], parts_[i]);
  }

 private:
  std::vector<Tensor> parts_;
};

}  // namespace

void Attend(const AttentionInputs& inputs, const Tensor& out, const Tensor& log_sums,
            bool continues) {
  if (log_sums.num_elements() == 0 || AttendOnTensorCores(inputs, out, log_sums, continues)) return;
  if (!SuitsFusedKernel(inputs)) return AttendByBlocks(inputs, out, log_sums, continues);
  FusedTasks(inputs).Run(out, log_sums, /*is_backward=*/false,
                         [&](FusedAttention& task, const FusedTasks::Place&, float* scratch) {
                           task.continues = continues;
                           RunForward(task, scratch);
                         });
}

void AttendBackward(const AttentionInputs& inputs, const AttentionGradients& gradients) {
  if (gradients.log_sums.num_elements() == 0 || AttendBackwardOnTensorCores(inputs, gradients))
    return;
  if (!SuitsFusedKernel(inputs)) return AttendBackwardByBlocks(inputs, gradients);
  const FusedTasks tasks(inputs);
  const SharedSum of_keys(gradients.of_keys, tasks.shares());
  const SharedSum of_values(gradients.of_values, tasks.shares());
  tasks.Run(gradients.of_out, gradients.log_sums, /*is_backward=*/true,
            [&](FusedAttention& task, const FusedTasks::Place& place, float* scratch) {
              task.of_queries = HeadsOf(gradients.of_queries, place.batch, place.first_head);
              task.of_keys = HeadsOf(of_keys[task.share], place.batch, place.key_head);
              task.of_values = HeadsOf(of_values[task.share], place.batch, place.key_head);
              task.products = gradients.products.data<float>() + place.offset;
              RunBackward(task, scratch);
            });
  of_keys.Finish();
  of_values.Finish();
}

}  // namespace dtensor::math
