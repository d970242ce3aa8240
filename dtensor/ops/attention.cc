#include "dtensor/tensor/internal/math/attention.h"

#include <algorithm>
#include <cmath>

#include "dtensor/dtensor/ops/internal/key_ring.h"
#include "dtensor/dtensor/ops/internal/sharding.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

struct AttentionSettings {
  bool is_causal;
  double scale;
  int64_t window;
  // Their numbers among the inputs, or 0.
  int padding_mask = 0;
  int sequence_lengths = 0;
};

// Every mask but the padding comes down to one run of keys for each query.
class LocalAttention {
 public:
  LocalAttention(const LocalCall& call, const AttentionSettings& settings)
      : call_(call),
        settings_(settings),
        allocator_(call.world().allocator()),
        batch_shape_(call.input_shape(0).begin(), call.input_shape(0).end() - 3),
        key_count_(call.global_shape(1).end()[-2]),
        queries_(AsHeads(call.input(0))),
        ring_(call, AsHeads(call.input(1)), AsHeads(call.input(2))),
        seen_(SeenKeys()),
        key_bias_(KeyBias()) {}

  void Forward(LocalForward& call) const {
    const DType dtype = queries_.dtype();
    const Tensor out = PositionsFirst(call.output_shape(), ring_.is_alone() ? dtype : DType::kF32);
    const Tensor log_sums =
        Tensor::Empty(DimsView(queries_.shape()).first(3), DType::kF32, allocator_);
    bool continues = false;
    ring_.Run([&](const KeyRing::Part& part) {
      math::Attend(InputsFor(part), AsHeads(out), log_sums, std::exchange(continues, true));
    });
    const Tensor result = Narrowed(out);
    call.SetOutput(0, result);
    call.Save(result);
    call.Save(log_sums);
  }

  void Backward(LocalBackward& call) const {
    const Tensor gradient = AsHeads(call.output_gradient());
    math::AttentionGradients gradients{gradient, call.saved(1),
                                       RowProducts(gradient, AsHeads(call.saved(0)))};
    const Tensor of_queries = PositionsFirst(call.input_shape(0), DType::kF32);
    of_queries.Fill(0);
    gradients.of_queries = AsHeads(of_queries);
    const Tensor of_keys = Tensor::Zeros(call.input_shape(1), DType::kF32, allocator_);
    const Tensor of_values = Tensor::Zeros(call.input_shape(2), DType::kF32, allocator_);
    ring_.Run(
        [&](const KeyRing::Part& part) {
          gradients.of_keys = part.of_keys;
          gradients.of_values = part.of_values;
          math::AttendBackward(InputsFor(part), gradients);
        },
        AsHeads(of_keys), AsHeads(of_values));
    call.SetGradient(0, Narrowed(of_queries));
    call.SetGradient(1, math::Cast(of_keys, queries_.dtype()));
    call.SetGradient(2, math::Cast(of_values, queries_.dtype()));
  }

 private:
  Tensor AsHeads(const Tensor& x) const {
    return x.ViewOrCopy({NumElements(batch_shape_), x.size(-3), x.size(-2), x.size(-1)});
  }

  // A mask or the lengths, with a row for each of the batch.
  Tensor ForEachOfBatch(const Tensor& x) const {
    Shape shape = batch_shape_;
    shape.push_back(x.size(-1));
    return x.Expand(shape).ViewOrCopy({NumElements(batch_shape_), x.size(-1)});
  }

  // Models join the heads of a position next, which is then free.
  Tensor PositionsFirst(DimsView shape, DType dtype) const {
    Shape stored(shape.begin(), shape.end());
    std::swap(stored.end()[-3], stored.end()[-2]);
    return Tensor::Empty(stored, dtype, allocator_).Transpose(-3, -2);
  }
  Tensor Narrowed(const Tensor& positions_first) const {
    return math::Cast(positions_first.Transpose(-3, -2), queries_.dtype()).Transpose(-3, -2);
  }

  Tensor RowProducts(const Tensor& a, const Tensor& b) const {
    const Tensor terms = Tensor::Empty(a.shape(), DType::kF32, allocator_);
    math::Map(terms, math::Function::kMul, a, b);
    const Tensor sums =
        Tensor::Empty({a.size(0), a.size(1), a.size(2), 1}, DType::kF32, allocator_);
    math::Reduce(sums, math::Fold::kSum, terms);
    return sums.View(DimsView(a.shape()).first(3));
  }

  // For each of the batch, or once for all: 0, and where each sequence ends.
  std::vector<std::vector<int64_t>> SequenceEdges() const {
    if (settings_.sequence_lengths == 0) return {{0, key_count_}};
    const Tensor rows = ForEachOfBatch(call_.input(settings_.sequence_lengths));
    const std::vector<int64_t> lengths = rows.ToVector<int64_t>();
    std::vector<std::vector<int64_t>> edges(rows.size(0), {0});
    for (int64_t i = 0; i < std::ssize(lengths); ++i) {
      std::vector<int64_t>& row = edges[i / rows.size(1)];
      if (lengths[i] < 0 || lengths[i] > key_count_ - row.back()) {
        ThrowInvalid("a sequence of length ", lengths[i], " doesn't fit after position ",
                     row.back(), " in a row of ", key_count_);
      }
      row.push_back(row.back() + lengths[i]);
    }
    for (std::vector<int64_t>& row : edges) row.push_back(key_count_);
    return edges;
  }

  // In global positions.
  std::vector<Range> SeenKeys() const {
    const int64_t first_position = key_count_ - call_.global_shape(0).end()[-2];
    const int64_t window =
        settings_.window > 0 ? std::min(settings_.window, key_count_) : key_count_;
    const bool sees_all =
        !settings_.is_causal && settings_.window == 0 && settings_.sequence_lengths == 0;
    const std::vector<Range> runs = call_.Runs(0, -2);
    std::vector<Range> seen;
    for (const std::vector<int64_t>& edges : SequenceEdges()) {
      for (const Range& run : runs) {
        for (int64_t at = first_position + run.begin; at < first_position + run.end; ++at) {
          const auto end = std::ranges::upper_bound(edges, at);
          seen.push_back(sees_all ? Range{0, key_count_}
                                  : Range{std::max(end[-1], at - window + 1),
                                          std::min(*end, at + (settings_.is_causal ? 1 : window))});
        }
      }
    }
    return seen;
  }

  Tensor KeyBias() const {
    if (settings_.padding_mask == 0) return {};
    const Tensor mask = ForEachOfBatch(call_.input(settings_.padding_mask));
    Tensor bias = Tensor::Empty(mask.shape(), DType::kF32, allocator_);
    math::Map(bias, math::Function::kWhere, mask, 0, -INFINITY);
    return bias;
  }

  math::AttentionInputs InputsFor(const KeyRing::Part& part) const {
    math::AttentionInputs inputs{queries_, part.keys, part.values,
                                 seen_,    key_bias_, settings_.scale};
    if (ring_.is_alone()) return inputs;
    const auto keys_before = [&](int64_t position) {
      int64_t count = 0;
      for (const Range& run : part.positions)
        count += std::clamp<int64_t>(position - run.begin, 0, run.size());
      return count;
    };
    for (Range& seen : inputs.seen) seen = {keys_before(seen.begin), keys_before(seen.end)};
    if (!key_bias_.defined()) return inputs;
    inputs.key_bias =
        Tensor::Empty({key_bias_.size(0), part.keys.size(2)}, DType::kF32, allocator_);
    for (const Range& run : part.positions) {
      inputs.key_bias.Slice(1, keys_before(run.begin), keys_before(run.end))
          .CopyFrom(key_bias_.Slice(1, run.begin, run.end));
    }
    return inputs;
  }

  const LocalCall& call_;
  const AttentionSettings settings_;
  Allocator& allocator_;
  const Shape batch_shape_;
  const int64_t key_count_;
  const Tensor queries_;
  const KeyRing ring_;
  const std::vector<Range> seen_;
  const Tensor key_bias_;
};

// A mask or lengths: integers, whose other dims broadcast to the batch.
void CheckPerRow(std::string_view what, const DTensor& x, DimsView queries) {
  if (IsFloating(x.dtype())) Fail(what, " must be integers, not ", ToString(x.dtype()));
  const DimsView batch = queries.first(queries.size() - 3), shape = x.shape();
  const auto broadcasts = [](int64_t size, int64_t to) { return size == to || size == 1; };
  if (!shape.empty() && shape.size() <= batch.size() + 1 &&
      std::equal(shape.rbegin() + 1, shape.rend(), batch.rbegin(), broadcasts))
    return;
  Fail(what, ", of shape ", ShapeToString(shape), ", must have a row for each of the batch of ",
       ShapeToString(queries));
}

void CheckAttentionShapes(DimsView queries, DimsView keys, DimsView values, bool has_positions) {
  const size_t ndim = queries.size();
  if (ndim < 3 || keys.size() != ndim || values.size() != ndim ||
      queries.first(ndim - 3) != keys.first(ndim - 3) ||
      keys.first(ndim - 1) != values.first(ndim - 1)) {
    Fail("shapes ", ShapeToString(queries), ", ", ShapeToString(keys), " and ",
         ShapeToString(values),
         " aren't [..., head, position, head_dim] with equal batches, and a value for each key");
  }
  if (keys[ndim - 3] == 0 || queries[ndim - 3] == 0 || queries[ndim - 3] % keys[ndim - 3] != 0) {
    Fail(queries[ndim - 3], " query heads can't be shared evenly among ", keys[ndim - 3],
         " key heads");
  }
  if (has_positions && queries[ndim - 2] > keys[ndim - 2]) {
    Fail("there are ", queries[ndim - 2], " queries and only ", keys[ndim - 2],
         " keys, so some would see none");
  }
  if (keys[ndim - 2] > INT32_MAX) Fail("there are more than ", INT32_MAX, " keys");
}

}  // namespace
}  // namespace ops

DTensor Attention(const DTensor& queries, const DTensor& keys, const DTensor& values,
                  const AttentionOptions& options) {
  const OperationScope scope("Attention");
  ops::ExpectFloat(queries);
  ops::ExpectSameDType(queries, keys);
  ops::ExpectSameDType(queries, values);
  ops::CheckAttentionShapes(queries.shape(), keys.shape(), values.shape(),
                            options.causal || options.window != 0 || options.sequence_lengths);
  ops::AttentionSettings settings{
      options.causal,
      options.scale.value_or(1 / std::sqrt(std::max<double>(queries.shape().back(), 1))),
      options.window};
  if (!(settings.scale > 0)) ops::Fail("the scale is ", settings.scale, "; give a positive one");
  if (options.window < 0) ops::Fail("the window is ", options.window, "; give 0 or more");

  const int position_dim = ops::DimOf(keys, -2);
  const int64_t key_count = keys.shape()[position_dim];
  const bool is_ring = queries.shape()[position_dim] == key_count &&
                       !ops::AxesThatCut(keys.layout(), {position_dim}).empty();
  std::string dims = is_ring ? "...htd,...htd,...hte" : "...htd,...hsd,...hse";
  absl::InlinedVector<DTensor, 3> inputs = {queries, keys, values};
  const auto add = [&](std::string_view what, const DTensor& x) {
    ops::CheckPerRow(what, x, queries.shape());
    dims += ",..._";
    inputs.push_back(x);
    return static_cast<int>(inputs.size()) - 1;
  };
  if (options.padding_mask) {
    settings.padding_mask = add("the padding mask", *options.padding_mask);
    if (const int64_t length = options.padding_mask->shape().back(); length != key_count)
      ops::Fail("the padding mask has ", length, " positions for ", key_count, " keys");
  }
  if (options.sequence_lengths)
    settings.sequence_lengths = add("the sequences' lengths", *options.sequence_lengths);
  Shape shape = queries.shape();
  shape.back() = values.shape().back();
  return Apply(
      {.name = "Attention",
       .rule = {.dims = dims + "->...hte", .whole = "sde", .grouped = "h", .shapes = {shape}},
       .forward =
           [&](LocalForward& call) {
             ops::LocalAttention(call, settings).Forward(call);
             for (int input = 0; input < std::ssize(inputs); ++input) call.KeepInput(input);
           },
       .backward =
           [=](LocalBackward& call) { ops::LocalAttention(call, settings).Backward(call); }},
      inputs);
}

}  // namespace dtensor
