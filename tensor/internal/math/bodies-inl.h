// The kernels, written once. cpu_kernels.cc includes this file for each instruction set, and
// cuda/math_body.h for each width of a GPU thread, each in a namespace that has defined:
//
//   Reals      a float for each lane of this thread, with operators, Select, Exp and so on
//   Lanes      a loop over a row, whose Load and Store take the lanes' elements
//   ForEachLanes   the same loop, for a lambda marked DT_STEP; also beside float8 and its scale
//   Stream     a Row that is ready for Lanes, and Float8Stream, for one of float8
//   Thread(), GroupThreads(), GroupSum, GroupMax, GroupFold: the threads that share a row
//
// Each kernel's comment lists its operands, outputs first.

#include "dtensor/tensor/internal/math/formulas-inl.h"

constexpr float kInfinity = INFINITY;

// out, a, b, c
DT_KERNEL void Map(const Task& task) {
  const Stream out = task.row(0), a = task.row(1), b = task.row(2), c = task.row(3);
  const Function function = task.launch().function;
  if (function == Function::kCopy) {
    return ForEachLanes(a, task.length(), [=](const Lanes& at, const Stream& row) DT_STEP {
      at.Store(out, at.Load(row));
    });
  }
  if (function == Function::kAdd) {
    return ForEachLanes(a, task.length(), [=](const Lanes& at, const Stream& row) DT_STEP {
      at.Store(out, at.Load(row) + at.Load(b));
    });
  }
  for (Lanes at(task.length()); at; ++at) {
    at.Store(out, Value(function, at.Load(a), at.Load(b), at.Load(c)));
  }
}

DT_KERNEL void MapIntegers(const Task& task) {
  const Row out = task.row(0), a = task.row(1), b = task.row(2), c = task.row(3);
  const Function function = task.launch().function;
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    out.SetInteger(i, IntegerValue(function, a.Integer(i), b.Integer(i), c.Integer(i)));
  }
}

// out, a, b, c, g. The integer says which of a, b and c.
DT_KERNEL void MapGradient(const Task& task) {
  const Stream out = task.row(0), a = task.row(1), b = task.row(2), c = task.row(3);
  const Stream g = task.row(4);
  const Function function = task.launch().function;
  const int64_t by = task.launch().integer;
  for (Lanes at(task.length()); at; ++at) {
    at.Store(out, Gradient(function, by, at.Load(g), at.Load(a), at.Load(b), at.Load(c)));
  }
}

DT_KERNEL float Identity(Fold fold) {
  return fold == Fold::kMax ? -kInfinity : fold == Fold::kMin ? kInfinity : 0;
}

DT_KERNEL Reals Folded(Fold fold, Reals total, Reals x) {
  if (fold == Fold::kSum) return total + x;
  if (fold == Fold::kSumOfSquares) return total + x * x;
  if (fold == Fold::kMagnitude) return LargerMagnitude(total, x);
  return fold == Fold::kMax ? Larger(total, x) : Smaller(total, x);
}

DT_KERNEL float FoldOf(Fold fold, const Stream& x, int64_t length) {
  Reals total = Identity(fold);
  for (Lanes at(length); at; ++at) {
    total = Folded(fold, total, at.Or(at.Load(x), Identity(fold)));
  }
  if (fold == Fold::kMax) return GroupMax(total);
  return fold == Fold::kMin ? -GroupMax(-total) : GroupSum(total);
}

// Every float8 cast starts with this fold.
DT_KERNEL float LargestMagnitude(const Stream& x, int64_t length) {
  Reals total = 0.0f;
  ForEachLanes(x, length, [&](const Lanes& at, const Stream& row) DT_STEP {
    total = LargerMagnitude(total, at.Or(at.Load(row), 0.0f));
  });
  return GroupMax(total);
}

// one result, x. The result is divided by the first real.
DT_KERNEL void FoldRow(const Task& task) {
  const Fold fold = task.launch().fold;
  const float total = fold == Fold::kMagnitude ? LargestMagnitude(task.row(1), task.length())
                                               : FoldOf(fold, task.row(1), task.length());
  if (Thread() == 0) task.row(0).SetReal(0, total / task.launch().reals[0]);
}

// out, a stack
DT_KERNEL void FoldStack(const Task& task) {
  const Stream out = task.row(0), top = task.row(1);
  const Launch& launch = task.launch();
  for (Lanes at(task.length()); at; ++at) {
    Reals total = Identity(launch.fold);
    Row level = top;
    for (int64_t i = 0; i < task.depth(1); ++i, level.address += launch.operands[1].depth_stride) {
      total = Folded(launch.fold, total, at.Load(level));
    }
    at.Store(out, total / launch.reals[0]);
  }
}

// one result, x. The integer is the function's identity.
DT_KERNEL void FoldIntegers(const Task& task) {
  const Row x = task.row(1);
  const Function function = task.launch().function;
  int64_t total = task.launch().integer;
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    total = IntegerValue(function, total, x.Integer(i), 0);
  }
  total = GroupFold(total, [=](int64_t a, int64_t b) { return IntegerValue(function, a, b, 0); });
  if (Thread() == 0) task.row(0).SetInteger(0, total);
}

// one index, x, the one value wanted. The integer is the index of the row's start.
DT_KERNEL void FirstMatch(const Task& task) {
  const Row x = task.row(1), wanted = task.row(2);
  int64_t first = INT64_MAX;
  for (int64_t i = Thread(); i < task.length() && first == INT64_MAX; i += GroupThreads()) {
    const float value = x.Real(i);
    const bool is_nan = value != value;  // NOLINT(misc-redundant-expression)
    if (x.is_integer() ? x.Integer(i) == wanted.Integer() : is_nan || value == wanted.Real()) {
      first = task.launch().integer + i;
    }
  }
  first = GroupFold(first, [](int64_t a, int64_t b) { return a < b ? a : b; });
  if (Thread() == 0) task.row(0).SetInteger(0, first);
}

// out, f32 scratch that may be out, x
DT_KERNEL void Softmax(const Task& task) {
  const Stream out = task.row(0), scratch = task.row(1), x = task.row(2);
  const float largest = FoldOf(Fold::kMax, x, task.length());
  Reals sum = 0.0f;
  for (Lanes at(task.length()); at; ++at) {
    const Reals weight = Exp(at.Load(x) - largest);
    at.Store(scratch, weight);
    sum = sum + at.Or(weight, 0.0f);
  }
  const float share = 1.0f / GroupSum(sum);
  for (Lanes at(task.length()); at; ++at) at.Store(out, at.Load(scratch) * share);
}

// out, y, g
DT_KERNEL void SoftmaxGradient(const Task& task) {
  const Stream out = task.row(0), y = task.row(1), g = task.row(2);
  Reals products = 0.0f;
  for (Lanes at(task.length()); at; ++at)
    products = products + at.Or(at.Load(y) * at.Load(g), 0.0f);
  const float mean = GroupSum(products);
  for (Lanes at(task.length()); at; ++at) at.Store(out, at.Load(y) * (at.Load(g) - mean));
}

// out, the f32 scores, which it overwrites and which may be out, each key's bias, and one of each
// per row: the first key that is seen, the end of those, the logarithm of the sum of exponentials,
// and the same over earlier keys. Scores are scaled by the first real. If the integer is 0, the
// earlier logarithm is over all keys already, and no other is written.
DT_KERNEL void AttentionWeights(const Task& task) {
  const Stream out = task.row(0), scores = task.row(1), bias = task.row(2);
  const int64_t begin = task.row(3).Integer(), end = task.row(4).Integer();
  const float scale = task.launch().reals[0], earlier = task.row(6).Real();
  Reals most = earlier;
  for (Lanes at(task.length()); at; ++at) {
    const Reals added = Select(at.IsWithin(begin, end), at.Load(bias), -kInfinity);
    const Reals score = Select(added == 0.0f, at.Load(scores) * scale, -kInfinity);
    at.Store(scores, score);
    most = Larger(most, at.Or(score, -kInfinity));
  }
  const bool is_summing = task.launch().integer != 0;
  const float largest = is_summing ? GroupMax(most) : earlier;
  const float shift = largest == -kInfinity ? 0 : largest;
  // nvcc never ends on one loop that stores to either row.
  if (!is_summing) {
    for (Lanes at(task.length()); at; ++at) at.Store(out, Exp(at.Load(scores) - shift));
    return;
  }
  Reals sum = 0.0f;
  for (Lanes at(task.length()); at; ++at) {
    const Reals weight = Exp(at.Load(scores) - shift);
    at.Store(scores, weight);
    sum = sum + at.Or(weight, 0.0f);
  }
  const float total = GroupSum(sum) + expf(earlier - shift), share = total == 0 ? 0 : 1 / total;
  for (Lanes at(task.length()); at; ++at) at.Store(out, at.Load(scores) * share);
  if (Thread() == 0) task.row(5).SetReal(0, shift + logf(total));
}

// out, the weights, their gradients, and one mean of those. The result is scaled by the first real.
DT_KERNEL void AttentionGradient(const Task& task) {
  const Stream out = task.row(0), weights = task.row(1), g = task.row(2), mean = task.row(3);
  for (Lanes at(task.length()); at; ++at)
    at.Store(out, at.Load(weights) * (at.Load(g) - at.Load(mean)) * task.launch().reals[0]);
}

// out, one mean, one inverse deviation, x, weight, bias. The first real is epsilon, and the integer
// says whether to subtract the mean.
DT_KERNEL void Normalize(const Task& task) {
  const Stream out = task.row(0), x = task.row(3), weight = task.row(4), bias = task.row(5);
  const int64_t length = task.length();
  const auto count = static_cast<float>(length);
  const float mean = task.launch().integer != 0 ? FoldOf(Fold::kSum, x, length) / count : 0;
  Reals squares = 0.0f;
  for (Lanes at(length); at; ++at) {
    squares = Folded(Fold::kSumOfSquares, squares, at.Or(at.Load(x) - mean, 0.0f));
  }
  const float inverse = 1.0f / sqrtf(GroupSum(squares) / count + task.launch().reals[0]);
  for (Lanes at(length); at; ++at) {
    at.Store(out, (at.Load(x) - mean) * inverse * at.Load(weight) + at.Load(bias));
  }
  if (Thread() != 0) return;
  task.row(1).SetReal(0, mean);
  task.row(2).SetReal(0, inverse);
}

// x's gradient, the row's share of the weight's, one mean, one inverse deviation, x, weight, g
DT_KERNEL void NormalizeGradient(const Task& task) {
  const Stream out = task.row(0), share = task.row(1);
  const Stream x = task.row(4), weight = task.row(5), g = task.row(6);
  const float mean = task.row(2).Real(), inverse = task.row(3).Real();
  Reals sum = 0.0f, products = 0.0f;
  for (Lanes at(task.length()); at; ++at) {
    const Reals weighted = at.Load(g) * at.Load(weight);
    sum = sum + at.Or(weighted, 0.0f);
    products = products + at.Or(weighted * (at.Load(x) - mean), 0.0f);
  }
  const auto count = static_cast<float>(task.length());
  const float shift = task.launch().integer != 0 ? GroupSum(sum) / count : 0;
  const float slope = GroupSum(products) * inverse / count;
  for (Lanes at(task.length()); at; ++at) {
    const Reals normal = (at.Load(x) - mean) * inverse, gradient = at.Load(g);
    at.Store(out, (gradient * at.Load(weight) - shift - normal * slope) * inverse);
    at.Store(share, gradient * normal);
  }
}

// One of each per row: the largest logit, the sum of exponentials relative to it, the target's
// logit or 0. Then x, one target, the number of classes, and the target to ignore. The integer is
// the class of the row's start. A target that is no class makes the sum NaN.
DT_KERNEL void CrossEntropy(const Task& task) {
  const Stream x = task.row(3);
  const float largest = FoldOf(Fold::kMax, x, task.length());
  const float shift = largest == -kInfinity ? 0 : largest;
  Reals sum = 0.0f;
  for (Lanes at(task.length()); at; ++at) sum = sum + at.Or(Exp(at.Load(x) - shift), 0.0f);
  const float total = GroupSum(sum);
  if (Thread() != 0) return;
  const int64_t target = task.row(4).Integer(), first = task.launch().integer;
  const bool is_held = target >= first && target - first < task.length();
  task.row(0).SetReal(0, largest);
  const bool is_valid =
      (target >= 0 && target < task.row(5).Integer()) || target == task.row(6).Integer();
  task.row(1).SetReal(0, is_valid ? total : NAN);
  task.row(2).SetReal(0, is_held ? x.Real(target - first) : 0);
}

// out, x, and one of each per row: the target, the largest logit and the sum over all classes, g
DT_KERNEL void CrossEntropyGradient(const Task& task) {
  const Stream out = task.row(0), x = task.row(1);
  const int64_t target = task.row(2).Integer(), first = task.launch().integer;
  const int64_t place = target >= first ? target - first : -1;
  const float largest = task.row(3).Real(), share = 1 / task.row(4).Real(), g = task.row(5).Real();
  for (Lanes at(task.length()); at; ++at) {
    const Reals probability = Exp(at.Load(x) - largest) * share;
    at.Store(out, Select(at.Is(place), probability - 1.0f, probability) * g);
  }
}

// out x, out y, x, y, cos, sin. The first real is the direction, 1 or -1.
DT_KERNEL void Rotate(const Task& task) {
  const Stream out_x = task.row(0), out_y = task.row(1), in_x = task.row(2), in_y = task.row(3);
  const Stream cosines = task.row(4), sines = task.row(5);
  for (Lanes at(task.length()); at; ++at) {
    const Reals x = at.Load(in_x), y = at.Load(in_y);
    const Reals cos = at.Load(cosines), sin = at.Load(sines) * task.launch().reals[0];
    at.Store(out_x, x * cos - y * sin);
    at.Store(out_y, y * cos + x * sin);
  }
}

// out, one id, the table as a stack, the number of ids. The integer is the id of its first row.
// Other ranks' ids give zeros, and what is no id gives NaN.
DT_KERNEL void GatherRows(const Task& task) {
  const int64_t id = task.row(1).Integer(), first = task.launch().integer;
  const Stream out = task.row(0);
  if (id >= first && id - first < task.depth(2)) {
    const Stream source = task.row(2, id - first);
    for (Lanes at(task.length()); at; ++at) at.Store(out, at.Load(source));
    return;
  }
  const float fill = id >= 0 && id < task.row(3).Integer() ? 0 : NAN;
  for (Lanes at(task.length()); at; ++at) at.Store(out, fill);
}

// Stacks: the table that is added to, ids, rows, and the tokens sorted by id. Then one of each: a
// place in that order, and how many tokens have its id if it is the first of them, or else 0. So
// one task makes each sum, in the order of the tokens. The integer is the id of the table's first
// row.
DT_KERNEL void ScatterRows(const Task& task) {
  const int64_t place = task.row(4).Integer(), count = task.row(5).At<int32_t>(0);
  if (count == 0) return;
  const int64_t id = task.row(1, task.row(3, place).At<int32_t>(0)).Integer(),
                first = task.launch().integer;
  if (id < first || id - first >= task.depth(0)) return;
  const Stream out = task.row(0, id - first);
  for (Lanes at(task.length()); at; ++at) {
    Reals total = at.Load(out);
    for (int64_t i = place; i < place + count; ++i)
      total = total + at.Load(task.row(2, task.row(3, i).At<int32_t>(0)));
    at.Store(out, total);
  }
}

// out, indices, x as a stack, the number of indices there are. The integer is the index of the
// stack's top. Other ranks' indices give zeros, and what is no index gives NaN.
DT_KERNEL void Gather(const Task& task) {
  const Row out = task.row(0), indices = task.row(1);
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    const int64_t index = indices.Integer(i), first = task.launch().integer;
    const bool is_held = index >= first && index - first < task.depth(2);
    const Row x = task.row(2, is_held ? index - first : 0);
    if (out.is_integer()) {
      out.SetInteger(i, is_held ? x.Integer(i) : 0);
    } else {
      out.SetReal(i, is_held ? x.Real(i) : index >= 0 && index < task.row(3).Integer() ? 0 : NAN);
    }
  }
}

// A stack of f32 or i64 sums, indices, their addends, the number of indices there are. The integer
// is the index of the stack's top. Each sum belongs to one thread, which adds in the row's order.
// What is no index makes the first sum NaN.
DT_KERNEL void ScatterAdd(const Task& task) {
  const Row indices = task.row(1), addends = task.row(2);
  const int64_t first = task.launch().integer, limit = task.row(3).Integer();
  Row sums = task.row(0);
  sums.step = task.launch().operands[0].depth_stride;
  for (int64_t i = 0; i < task.length(); ++i) {
    const int64_t index = indices.Integer(i);
    const bool is_valid = index >= 0 && index < limit;
    const int64_t at = is_valid ? index - first : 0;
    if (at < 0 || at >= task.depth(0) || at % GroupThreads() != Thread()) continue;
    if (sums.is_integer()) {
      sums.At<int64_t>(at) =
          IntegerValue(Function::kAdd, sums.At<int64_t>(at), addends.Integer(i), 0);
    } else {
      sums.At<float>(at) += is_valid ? addends.Real(i) : NAN;
    }
  }
}

// f32 out, global indices. Element i is number i of the SplitMix64 sequence seeded by the integer.
DT_KERNEL void Uniform(const Task& task) {
  const Row out = task.row(0), indices = task.row(1);
  const auto key = static_cast<uint64_t>(task.launch().integer);
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    const auto number = static_cast<uint64_t>(indices.address + i * indices.step) + 1;
    const uint64_t bits = Mix(key + number * 0x9e3779b97f4a7c15);
    out.At<float>(i) = static_cast<float>(static_cast<int32_t>(bits >> 40)) * 0x1p-24f;
  }
}

// The f32 `wide` where it still rounds to `rounded`, and otherwise that. A CPU rounds by storing,
// so the caller must store to `rounded` afterwards.
DT_KERNEL Reals WithChanges(const Lanes& at, const Stream& wide, const Stream& rounded,
                            Reals given) {
  const Reals kept = at.Load(wide);
  return Select(at.Rounded(rounded, kept) == given, kept, given);
}

// f32 values, and what was rounded from them.
DT_KERNEL void TakeOverChanges(const Task& task) {
  const Stream wide = task.row(0), rounded = task.row(1);
  for (Lanes at(task.length()); at; ++at) {
    const Reals given = at.Load(rounded);
    at.Store(wide, WithChanges(at, wide, rounded, given));
    at.Store(rounded, given);
  }
}

// weight, its f32 master that may be itself, mean, mean square, g. AdamW::Apply gives the reals.
DT_KERNEL void AdamW(const Task& task) {
  const Stream weight = task.row(0), master = task.row(1), means = task.row(2);
  const Stream squares = task.row(3), gradients = task.row(4);
  const float* reals = task.launch().reals;
  const float decay = reals[0], mean_rate = reals[1], square_rate = reals[2];
  const float step = reals[3], correction = reals[4], epsilon = reals[5];
  const bool has_master = weight.address != master.address;
  for (Lanes at(task.length()); at; ++at) {
    const Reals g = at.Load(gradients), old_mean = at.Load(means), old_square = at.Load(squares);
    const Reals mean = old_mean + (g - old_mean) * mean_rate;
    const Reals square = old_square + (g * g - old_square) * square_rate;
    const Reals old =
        has_master ? WithChanges(at, master, weight, at.Load(weight)) : at.Load(master);
    const Reals value = old * decay - step * mean / (Sqrt(square) * correction + epsilon);
    at.Store(means, mean);
    at.Store(squares, square);
    at.Store(master, value);
    if (has_master) at.Store(weight, value);
  }
}

// weight, its f32 master that may be itself, g, and the momentum buffer if the integer says so.
// Sgd::Apply gives the reals.
DT_KERNEL void Sgd(const Task& task) {
  const Stream weight = task.row(0), master = task.row(1), gradients = task.row(2);
  const Stream buffer = task.row(3);
  const float* reals = task.launch().reals;
  const float decay = reals[0], momentum = reals[1], rate = reals[2];
  const bool has_master = weight.address != master.address;
  const bool has_buffer = task.launch().integer != 0;
  for (Lanes at(task.length()); at; ++at) {
    Reals direction = at.Load(gradients);
    const Reals old_buffer = at.Load(buffer);
    const Reals old =
        has_master ? WithChanges(at, master, weight, at.Load(weight)) : at.Load(master);
    if (decay != 0) direction = old * decay + direction;
    if (has_buffer) {
      direction = old_buffer * momentum + direction;
      at.Store(buffer, direction);
    }
    const Reals value = old - direction * rate;
    at.Store(master, value);
    if (has_master) at.Store(weight, value);
  }
}

#include "dtensor/tensor/internal/math/float8_bodies-inl.h"

// In the order of Kernel.
constexpr Body kBodies[] = {Map,
                            MapIntegers,
                            MapGradient,
                            FoldRow,
                            FoldStack,
                            FoldIntegers,
                            FirstMatch,
                            Softmax,
                            SoftmaxGradient,
                            AttentionWeights,
                            AttentionGradient,
                            Normalize,
                            NormalizeGradient,
                            CrossEntropy,
                            CrossEntropyGradient,
                            Rotate,
                            GatherRows,
                            ScatterRows,
                            Gather,
                            ScatterAdd,
                            Uniform,
                            TakeOverChanges,
                            AdamW,
                            Sgd,
                            ScaleOfAmax,
                            Quantize,
                            Dequantize,
                            Rescale};
static_assert(sizeof(kBodies) / sizeof(Body) == kSharedKernels);
