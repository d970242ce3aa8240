#include <cmath>
#include <map>

#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor {
namespace ops {
namespace {

// By their frequencies: the cosines and then the sines of `first` and later positions.
struct RotaryTable {
  int64_t first = 0;
  Tensor values;
};
using RotaryTables = std::map<std::vector<float>, RotaryTable>;

constexpr size_t kMostRotaryTables = 16;
// A model that generates asks for one position after another.
constexpr int64_t kPositionsAhead = 256;

// A table outlives the caller's stream, and later calls may be on others.
Tensor ForAnyStream(const Tensor& values, Device device) {
  if (device.is_cpu()) return values;
  const StreamScope scope(device, nullptr);
  Tensor copy = values.To(device);
  StreamMark(Gpu::Of(device), nullptr).Wait();
  return copy;
}

// Angles are rounded to f32, as the models were trained with.
Tensor TurnsOf(World& world, const std::vector<float>& frequencies, Range positions) {
  auto& tables = world.Cache<RotaryTables>();
  if (tables.size() > kMostRotaryTables) tables.clear();
  RotaryTable& table = tables[frequencies];
  if (!table.values.defined() || positions.begin < table.first ||
      positions.end > table.first + table.values.size(1)) {
    const int64_t count = positions.size() + kPositionsAhead, pairs = std::ssize(frequencies);
    const Tensor values = Tensor::Empty({2, count, pairs}, DType::kF32);
    for (int64_t i = 0; i < count * pairs; ++i) {
      const int64_t position = positions.begin + i / pairs;
      const float angle = static_cast<float>(position) * frequencies[i % pairs];
      values.data<float>()[i] = std::cos(angle);
      values.data<float>()[count * pairs + i] = std::sin(angle);
    }
    table = {positions.begin, ForAnyStream(values, world.device())};
  }
  return table.values.Slice(1, positions.begin - table.first, positions.end - table.first);
}

// For the runs of positions that a rank holds.
Tensor TurnsOfRuns(World& world, const std::vector<float>& frequencies,
                   const std::vector<Range>& runs, int64_t first_position) {
  const int64_t begin = runs.empty() ? 0 : runs.front().begin;
  const int64_t end = runs.empty() ? 0 : runs.back().end;
  Tensor all = TurnsOf(world, frequencies, {first_position + begin, first_position + end});
  if (runs.size() < 2) return all;
  int64_t at = 0;
  for (const Range& run : runs) at += run.size();
  Tensor turns = Tensor::Empty({2, at, all.size(2)}, DType::kF32, world.allocator());
  at = 0;
  for (const Range& run : runs) {
    turns.Slice(1, at, at + run.size()).CopyFrom(all.Slice(1, run.begin - begin, run.end - begin));
    at += run.size();
  }
  return turns;
}

// [2, ..., position, pair], with a dim of 1 for the heads if they share the positions.
Tensor TurnsAt(World& world, const std::vector<float>& frequencies, const Tensor& positions,
               int64_t first_position, bool has_heads) {
  Shape shape = positions.shape();
  if (has_heads) shape.insert(shape.end() - 1, 1);
  shape.push_back(1);
  const Tensor column = Tensor::Empty(shape, DType::kI64, world.allocator());
  math::Map(column, math::Function::kAdd, positions.ViewOrCopy(shape), first_position);
  shape.back() = std::ssize(frequencies);
  shape.insert(shape.begin(), 2);
  Tensor turns = Tensor::Empty(shape, DType::kF32, world.allocator());
  const Tensor angles = turns.Slice(0, 1, 2);
  math::Map(angles, math::Function::kMul, column,
            Tensor::FromVector({shape.back()}, frequencies, world.allocator()));
  math::Map(turns.Slice(0, 0, 1), math::Function::kCos, angles);
  math::Map(angles, math::Function::kSin, angles);
  return turns;
}

// Returns whether the heads share them.
bool CheckPositions(const DTensor& positions, DimsView x) {
  if (IsFloating(positions.dtype()) || positions.dtype() == DType::kBool)
    Fail("positions are integers, not ", ToString(positions.dtype()));
  const DimsView shape = positions.shape();
  const bool has_heads = shape.size() + 1 < x.size();
  const auto broadcasts = [](int64_t size, int64_t to) { return size == to || size == 1; };
  if (!shape.empty() && shape.size() < x.size() && shape.back() == x.end()[-2] &&
      std::equal(shape.rbegin() + 1, shape.rend(), x.rbegin() + (has_heads ? 3 : 2), broadcasts))
    return has_heads;
  Fail("positions of shape ", ShapeToString(shape), " don't fit shape ", ShapeToString(x));
}

// The first or the second element of each pair.
Tensor SideOfPairs(const Tensor& x, bool is_interleaved, int64_t side) {
  const int64_t pairs = x.size(-1) / 2;
  if (!is_interleaved) return x.Slice(-1, side * pairs, (side + 1) * pairs);
  Shape shape = x.shape();
  Dims strides = x.strides();
  shape.back() = pairs;
  strides.back() *= 2;
  return x.Slice(-1, side, x.size(-1)).WithStrides(shape, strides);
}

void Turn(const Tensor& out, const Tensor& x, const Tensor& turns, bool is_interleaved,
          double direction) {
  if (out.num_elements() == 0) return;
  const Tensor first = SideOfPairs(out, is_interleaved, 0);
  const DimsView shape = DimsView(turns.shape()).subspan(1);
  math::Launcher(math::Kernel::kRotate, first.shape())
      .Add({first, SideOfPairs(out, is_interleaved, 1), SideOfPairs(x, is_interleaved, 0),
            SideOfPairs(x, is_interleaved, 1), turns.Slice(0, 0, 1).View(shape),
            turns.Slice(0, 1, 2).View(shape)})
      .WithReals({direction})
      .Run();
}

}  // namespace
}  // namespace ops

DTensor Rotary(const DTensor& x, const RotaryOptions& options) {
  const OperationScope scope("Rotary");
  ops::ExpectFloat(x);
  const int64_t width = x.shape()[ops::DimOf(x, -1)];
  if (width % 2 != 0) ops::Fail("the last dim is ", width, ", which has no pairs to rotate");
  if (!(options.theta > 0)) ops::Fail("theta is ", options.theta, "; give a positive one");
  std::vector<float> frequencies = options.frequencies;
  for (int64_t i = 0; options.frequencies.empty() && i < width; i += 2) {
    frequencies.push_back(1 / std::pow(static_cast<float>(options.theta),
                                       static_cast<float>(i) / static_cast<float>(width)));
  }
  if (2 * std::ssize(frequencies) != width)
    ops::Fail("there are ", frequencies.size(), " frequencies for ", width / 2, " pairs");
  const bool is_interleaved = options.interleaved;
  absl::InlinedVector<DTensor, 3> inputs = {x};
  if (options.positions) inputs.push_back(*options.positions);
  const bool has_heads = options.positions && ops::CheckPositions(*options.positions, x.shape());
  const auto forward = [&](LocalForward& call) {
    const int64_t first = options.first_position;
    const Tensor turns =
        options.positions ? ops::TurnsAt(call.world(), frequencies, call.input(1), first, has_heads)
                          : ops::TurnsOfRuns(call.world(), frequencies, call.Runs(0, -2), first);
    ops::Turn(call.NewOutput(), call.input(0), turns, is_interleaved, 1);
    call.Save(turns);
  };
  return Apply({.name = "Rotary",
                .rule = {.dims = !options.positions ? "...td->...td"
                                 : has_heads        ? "...htd,...t->...htd"
                                                    : "...td,...t->...td",
                         .whole = "d",
                         .linear_in = {{0}}},
                .forward = forward,
                .backward =
                    [=](LocalBackward& call) {
                      ops::Turn(call.NewGradient(0), call.output_gradient(), call.saved(0),
                                is_interleaved, -1);
                    }},
               inputs);
}

}  // namespace dtensor
