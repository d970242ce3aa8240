#include "dtensor/nn/internal/token_routes.h"

#include <algorithm>
#include <numeric>

#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor::nn {
namespace {

Tensor RowsAt(const Tensor& x, const Tensor& numbers, Allocator& allocator) {
  Tensor rows = Tensor::Empty({numbers.size(0), x.size(1)}, x.dtype(), allocator);
  math::Launcher(math::Kernel::kGatherRows, rows.shape())
      .Add({rows, numbers})
      .AddStack(x)
      .Add(x.size(0) + 1)
      .Run();
  return rows;
}

// `inverse` names, for each row of `x`, the `copies` rows that are taken from it. So the gradient
// is a gather too.
DTensor TakeRows(const DTensor& x, const Tensor& numbers, const Tensor& inverse,
                 int64_t copies = 1) {
  return Apply({.name = "Experts",
                .rule = {.dims = "__->__", .shapes = {{numbers.size(0), x.shape()[1]}}},
                .forward =
                    [&](LocalForward& call) {
                      call.SetOutput(0, RowsAt(call.input(0), numbers, call.world().allocator()));
                    },
                .backward =
                    [=](LocalBackward& call) {
                      const Shape& shape = call.input_shape(0);
                      const Tensor parts =
                          RowsAt(call.output_gradient(), inverse, call.world().allocator());
                      const Tensor sums = math::SumToShape(parts.View({shape[0], copies, shape[1]}),
                                                           {shape[0], 1, shape[1]}, parts.dtype());
                      call.SetGradient(0, sums.View(shape));
                    }},
               {&x, 1});
}

}  // namespace

TokenRoutes::TokenRoutes(MeshGroup group, const std::vector<std::vector<int64_t>>& experts,
                         int64_t expert_count, const std::vector<int64_t>& choices,
                         int64_t per_token)
    : group_(std::move(group)), per_token_(per_token) {
  int64_t most = 0;
  for (const std::vector<int64_t>& held : experts) most = std::max(most, std::ssize(held));
  // Each member has `most` bins, and the last bin is for the experts of none.
  const int64_t bins = most * group_.size();
  std::vector<int64_t> bin_of(expert_count, bins), counts(bins + 1), places(bins + 1);
  for (int64_t member = 0; member < group_.size(); ++member) {
    for (int64_t i = 0; i < std::ssize(experts[member]); ++i)
      bin_of[experts[member][i]] = member * most + i;
  }
  for (const int64_t expert : choices) ++counts[bin_of[expert]];
  std::exclusive_scan(counts.begin(), counts.end(), places.begin(), int64_t{0});
  counts.pop_back();
  for (int64_t member = 0; member < group_.size(); ++member)
    sent_.push_back(places[(member + 1) * most] - places[member * most]);

  std::vector<int64_t> slots(places[bins]), tokens(places[bins]),
      place_of(choices.size(), places[bins]);
  for (int64_t slot = 0; slot < std::ssize(choices); ++slot) {
    const int64_t bin = bin_of[choices[slot]];
    if (bin == bins) continue;
    const int64_t place = place_of[slot] = places[bin]++;
    slots[place] = slot;
    tokens[place] = slot / per_token;
  }
  sending_ = {Column(slots), Column(place_of)};
  sent_tokens_ = Column(tokens);
  counts_.resize(experts[group_.index()].size());
  OrderArrivals(group_.ReceivedSizes(counts), most);
}

Tensor TokenRoutes::Column(const std::vector<int64_t>& numbers) const {
  return Tensor::FromVector({std::ssize(numbers), 1}, numbers, group_.world().allocator());
}

void TokenRoutes::OrderArrivals(const MeshGroup::Sizes& arriving, int64_t most_experts) {
  std::vector<int64_t> starts(arriving.size()), order;
  std::exclusive_scan(arriving.begin(), arriving.end(), starts.begin(), int64_t{0});
  received_.resize(group_.size());
  for (int64_t expert = 0; expert < std::ssize(counts_); ++expert) {
    for (int64_t member = 0; member < group_.size(); ++member) {
      const int64_t bin = member * most_experts + expert;
      for (int64_t i = 0; i < arriving[bin]; ++i) order.push_back(starts[bin] + i);
      counts_[expert] += arriving[bin];
      received_[member] += arriving[bin];
    }
  }
  if (group_.size() == 1) return;
  std::vector<int64_t> inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  arriving_ = {Column(order), Column(inverse)};
}

DTensor TokenRoutes::Dispatch(const DTensor& tokens) const {
  DTensor rows = TakeRows(tokens, sent_tokens_, sending_.backward, per_token_);
  if (group_.size() == 1) return rows;
  return TakeRows(group_.AllToAllSingle(rows, sent_, received_), arriving_.forward,
                  arriving_.backward);
}

DTensor TokenRoutes::Return(const DTensor& rows) const {
  const DTensor own =
      group_.size() == 1
          ? rows
          : group_.AllToAllSingle(TakeRows(rows, arriving_.backward, arriving_.forward), received_,
                                  sent_);
  return TakeRows(own, sending_.backward, sending_.forward);
}

}  // namespace dtensor::nn
