// The kernels that only a GPU needs, for math_body.h. Each comment lists the operands.

// Rounding to odd keeps enough of what was dropped for a narrower float to be rounded correctly.
DT_KERNEL float RoundedToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  if (!(nearest < value || nearest > value)) return nearest;
  const auto bits = formats::BitCast<uint32_t>(nearest);
  return formats::BitCast<float>((fabsf(nearest) > fabs(value) ? bits - 1 : bits) | 1);
}

DT_KERNEL void SetDouble(const Row& out, int64_t index, double value) {
  if (out.element == Element::kF64) {
    out.At<double>(index) = value;
  } else if (out.element == Element::kF32) {
    out.At<float>(index) = static_cast<float>(value);
  } else if (!out.is_integer() || out.element == Element::kBool) {
    out.SetReal(index, RoundedToOdd(value));
  } else {
    out.SetInteger(index, value >= 0x1p63    ? INT64_MAX
                          : value >= -0x1p63 ? static_cast<int64_t>(value)
                          : value < 0        ? INT64_MIN
                                             : 0);
  }
}

// out, x. Between any dtypes, as Scalar::Store does.
DT_KERNEL void Convert(const Task& task) {
  const Row out = task.row(0), x = task.row(1);
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    if (!x.is_integer()) {
      SetDouble(out, i, x.element == Element::kF64 ? x.At<double>(i) : x.Real(i));
    } else if (out.is_integer()) {
      out.SetInteger(i, x.Integer(i));
    } else if (out.element == Element::kF32) {
      out.At<float>(i) = static_cast<float>(x.Integer(i));
    } else {
      SetDouble(out, i, static_cast<double>(x.Integer(i)));
    }
  }
}

// ScatterRows' order and counts as stacks, all the ids, one id, its token. A token's place is the
// number of those that sort before it. There are fewer than 2^20.
DT_KERNEL void SortIds(const Task& task) {
  const Row ids = task.row(2);
  const int64_t own = task.row(3).Integer(), token = task.row(4).Integer();
  constexpr int64_t kSmaller = 1, kEqual = kSmaller << 20, kEqualAndEarlier = kEqual << 20;
  int64_t sums = 0;
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    const int64_t id = ids.Integer(i);
    sums += id < own ? kSmaller : id > own ? 0 : i < token ? kEqual + kEqualAndEarlier : kEqual;
  }
  sums = GroupFold(sums, [](int64_t a, int64_t b) { return a + b; });
  if (Thread() != 0) return;
  const int64_t earlier = sums / kEqualAndEarlier, place = sums % kEqual + earlier;
  task.row(0, place).SetInteger(0, token);
  task.row(1, place).SetInteger(0, earlier == 0 ? sums % kEqualAndEarlier / kEqual : 0);
}

// Stacks: the merged order, an order whose runs are sorted, and x. Then each element's place in
// that order, and whether to descend. The integer is the length of a run. An element's new place is
// its place in its own run, plus how many of the other run go before it.
DT_KERNEL void MergeRuns(const Task& task) {
  const int64_t run = task.launch().integer, count = task.depth(1);
  const bool is_descending = task.row(4).Integer() != 0;
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    const auto index_at = [&](int64_t place) { return task.row(1, place).At<int64_t>(i); };
    const auto key_at = [&](int64_t place) {
      return task.row(2, index_at(place)).SortKey(i, is_descending);
    };
    const int64_t place = task.row(3).Integer(i), key = key_at(place);
    const int64_t own = place / run * run, other = (place / run ^ 1) * run;
    int64_t low = other;
    for (int64_t high = other + run < count ? other + run : count; low < high;) {
      const int64_t middle = (low + high) / 2, found = key_at(middle);
      if (found < key || (found == key && other < own)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    task.row(0, (own < other ? own : other) + place - own + low - other).At<int64_t>(i) =
        index_at(place);
  }
}

// A stack of three i64s, ids, the number of ids, an id to ignore, whether to. Unless an earlier
// launch has, a wrong id writes the integer, itself and that number to the stack.
DT_KERNEL void CheckIds(const Task& task) {
  const Row ids = task.row(1);
  const int64_t limit = task.row(2).Integer(), ignored = task.row(3).Integer();
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    const int64_t id = ids.Integer(i);
    if ((id >= 0 && id < limit) || (id == ignored && task.row(4).Integer() != 0)) continue;
    if (task.row(0).Integer() != 0) return;
    task.row(0, 2).SetInteger(0, limit);
    task.row(0, 1).SetInteger(0, id);
    PublishToHost();
    task.row(0).SetInteger(0, task.launch().integer);
  }
}

constexpr Body kGpuBodies[] = {Convert, SortIds, MergeRuns, CheckIds};
