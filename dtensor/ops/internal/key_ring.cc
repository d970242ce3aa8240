#include "dtensor/dtensor/ops/internal/key_ring.h"

#include <algorithm>

#include "dtensor/collectives/collectives.h"
#include "dtensor/tensor/internal/math/math.h"

namespace dtensor::ops {
namespace {

// More parts need smaller buffers, but each costs a pass over the queries.
constexpr int64_t kKeysWorthAPart = 512;
constexpr int64_t kMostParts = 8;

}  // namespace

KeyRing::KeyRing(const LocalCall& call, Tensor keys, Tensor values)
    : call_(call),
      keys_(std::move(keys)),
      values_(std::move(values)),
      ranks_(call.Group(1, {-2})),
      index_(std::ranges::find(ranks_, call.world().rank()) - ranks_.begin()),
      parts_(std::clamp<int64_t>(
          call.global_shape(1).end()[-2] / std::ssize(ranks_) / kKeysWorthAPart, 2, kMostParts)) {}

int KeyRing::RankAt(int64_t distance) const {
  return ranks_[(index_ + distance + std::ssize(ranks_)) % std::ssize(ranks_)];
}

std::vector<Range> KeyRing::PositionsOf(int64_t part, int64_t step) const {
  std::vector<Range> positions = call_.Runs(1, -2, RankAt(-step));
  // The two runs of a zigzag's middle rank touch, and are one here.
  if (positions.size() == 1) {
    const auto [begin, end] = positions[0];
    positions = {{begin, (begin + end) / 2}, {(begin + end) / 2, end}};
  }
  for (Range& run : positions) {
    const Range slice = EvenPart(run.size(), parts_, part);
    run = {run.begin + slice.begin, run.begin + slice.end};
  }
  return positions;
}

Tensor KeyRing::NewBuffer(int64_t part, int64_t step, DType dtype) const {
  int64_t count = 0;
  for (const Range& run : PositionsOf(part, step)) count += run.size();
  return Tensor::Empty({keys_.size(0), keys_.size(1), count, keys_.size(3) + values_.size(3)},
                       dtype, call_.world().allocator());
}

void KeyRing::ForEachSlice(int64_t part, const Tensor& own, const Tensor& packed,
                           absl::FunctionRef<void(const Tensor&, const Tensor&)> pair) const {
  const std::vector<Range> runs = call_.Runs(1, -2);
  int64_t at = 0;
  for (const Range& slice : PositionsOf(part, 0)) {
    int64_t first = 0;
    for (const Range& run : runs)
      first += std::clamp<int64_t>(slice.begin - run.begin, 0, run.size());
    pair(own.Slice(2, first, first + slice.size()), packed.Slice(2, at, at + slice.size()));
    at += slice.size();
  }
}

Handle KeyRing::Pass(const Tensor& sent, const Tensor& received) const {
  return SendReceiveAsync(call_.world(), sent, RankAt(1), received, RankAt(-1));
}

// A part's gradients follow it a step behind, and so end at its owner.
void KeyRing::Run(absl::FunctionRef<void(const Part&)> visit, const Tensor& of_keys,
                  const Tensor& of_values) const {
  if (is_alone()) return visit({keys_, values_, call_.Runs(1, -2), of_keys, of_values});
  const auto pack = [](const Tensor& own, const Tensor& packed) { packed.CopyFrom(own); };
  const auto add = [](const Tensor& sum, const Tensor& addend) {
    math::Map(sum, math::Function::kAdd, sum, addend);
  };
  const auto add_to_own = [&](int64_t part, const Tensor& sums) {
    ForEachSlice(part, of_keys, KeysIn(sums), add);
    ForEachSlice(part, of_values, ValuesIn(sums), add);
  };
  const int64_t steps = std::ssize(ranks_);
  Tensor earlier_sums;
  Handle sums_arrive;
  for (int64_t part = 0; part < parts_; ++part) {
    Tensor held = NewBuffer(part, 0, keys_.dtype());
    ForEachSlice(part, keys_, KeysIn(held), pack);
    ForEachSlice(part, values_, ValuesIn(held), pack);
    for (int64_t step = 0; step < steps; ++step) {
      const bool is_last = step + 1 == steps;
      const Tensor next = is_last ? Tensor() : NewBuffer(part, step + 1, keys_.dtype());
      Handle keys_arrive = is_last ? Handle() : Pass(held, next);
      Part seen{KeysIn(held), ValuesIn(held), PositionsOf(part, step)};
      Tensor sums;
      if (of_keys.defined()) {
        sums = NewBuffer(part, step, DType::kF32);
        sums.Fill(0);
        seen.of_keys = KeysIn(sums);
        seen.of_values = ValuesIn(sums);
      }
      visit(seen);
      OrThrow(keys_arrive.Wait());
      held = next;
      if (!of_keys.defined()) continue;
      OrThrow(sums_arrive.Wait());
      if (earlier_sums.defined())
        step == 0 ? add_to_own(part - 1, earlier_sums) : add(sums, earlier_sums);
      earlier_sums = {};
      if (step == 0) {
        add_to_own(part, sums);
      } else {
        earlier_sums = NewBuffer(part, (step + 1) % steps, DType::kF32);
        sums_arrive = Pass(sums, earlier_sums);
      }
    }
  }
  OrThrow(sums_arrive.Wait());
  if (earlier_sums.defined()) add_to_own(parts_ - 1, earlier_sums);
}

}  // namespace dtensor::ops
