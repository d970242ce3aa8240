// FusedAttention in Highway vectors, for cpu_kernels.cc. A tile has a row for each key and a lane
// for each query, so a softmax needs no sum across lanes, and keys and values need no transposing.

constexpr int64_t kBlock = FusedAttention::kBlock;
constexpr int64_t kTileKeys = 96;

// For x up to about 0. Below -64 it is 0, which keeps subnormal numbers out of the products.
DT_KERNEL Vector ExpOfScore(Vector x) {
  const auto of = [](float value) DT_STEP { return hn::Set(kTag, value); };
  // Adding it rounds to an integer, and leaves that and the exponent's bias in the low bits.
  const Vector rounder = of(0x1.8p23f + 127);
  const Vector biased = hn::MulAdd(x, of(1.44269504f), rounder), twos = biased - rounder;
  const Vector rest = hn::MulAdd(twos, of(2.12194440e-4f), hn::MulAdd(twos, of(-0.693359375f), x));
  Vector series = of(1.0f / 720);
  HWY_UNROLL(6)
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = hn::MulAdd(series, rest, of(term));
  const Vector power = hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(kIntegerTag, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, of(-64)), series * power);
}

// What to subtract from a query's scores. It may have seen no key.
DT_KERNEL Vector ShiftOf(Vector largest) {
  return hn::IfThenZeroElse(hn::Eq(largest, hn::Set(kTag, -kInfinity)), largest);
}

// Hands out rows of scratch memory, or with none only counts them.
class ScratchRows {
 public:
  explicit ScratchRows(float* data) : data_(data) {}

  // An odd number of cache lines apart, a column's elements don't compete for the cache.
  Rows<float> Take(int64_t rows, int64_t columns) {
    const int64_t pitch = ((columns + 15) / 16 | 1) * 16;
    const int64_t at = std::exchange(taken_, taken_ + rows * pitch);
    return {data_ != nullptr ? data_ + at : nullptr, pitch};
  }
  int64_t taken() const { return taken_; }

 private:
  float* const data_;
  int64_t taken_ = 0;
};

DT_KERNEL Row RowOfFloats(const float* data) {
  return {reinterpret_cast<int64_t>(data), sizeof(float), Element::kF32};
}

// Rows `first` and on of one head, times `factor`, with zeros up to a whole vector.
HWY_NOINLINE void LoadRows(Rows<float> out, const FusedAttention::Heads& from, int64_t head,
                           int64_t first, int64_t count, int64_t width, float factor = 1) {
  for (int64_t row = 0; row < count; ++row) {
    const Stream source = from.At(head, first + row);
    float* to = out[row];
    for (Lanes at(width); at; ++at, to += kLanes)
      hn::StoreU(at.Or(at.Load(source) * factor, 0).lanes, kTag, to);
  }
}

HWY_NOINLINE void StoreRows(const FusedAttention::Heads& to, int64_t head, int64_t first,
                            Rows<const float> from, int64_t count, int64_t width,
                            bool accumulates) {
  for (int64_t row = 0; row < count; ++row) {
    const Stream target = to.At(head, first + row), source = RowOfFloats(from[row]);
    for (Lanes at(width); at; ++at)
      at.Store(target, accumulates ? at.Load(source) + at.Load(target) : at.Load(source));
  }
}

// It fills the rows of `out` with zeros up to a whole vector.
HWY_NOINLINE void TransposeRows(Rows<float> out, Rows<const float> from, int64_t rows,
                                int64_t columns) {
  const auto places =
      hn::Iota(kIntegerTag, 0) * hn::Set(kIntegerTag, static_cast<int32_t>(from.pitch));
  for (int64_t row = 0; row < rows; row += kLanes) {
    const Mask is_there = hn::FirstN(kTag, rows - row);
    for (int64_t column = 0; column < columns; ++column) {
      hn::StoreU(hn::MaskedGatherIndex(is_there, kTag, from[row] + column, places), kTag,
                 out[column] + row);
    }
  }
}

// What both directions do with a key head and its blocks of queries.
class AttentionTiles {
 public:
  AttentionTiles(const FusedAttention& task, ScratchRows& scratch)
      : task_(task),
        keys_(scratch.Take(task.key_count, task.width)),
        values_(scratch.Take(task.key_count, task.value_width)),
        queries_(scratch.Take(kBlock, task.width)),
        queries_across_(scratch.Take(task.width, kBlock)),
        outs_(scratch.Take(kBlock, task.value_width)),
        outs_across_(scratch.Take(task.value_width, kBlock)),
        scores_(scratch.Take(kTileKeys, kBlock)) {}

 protected:
  // Calls `visit` for each of the task's blocks, with its queries loaded.
  template <typename Visit>
  DT_KERNEL void ForEachBlock(bool skips_blind_ones, Visit visit) {
    LoadRows(keys_, task_.keys, 0, 0, task_.key_count, task_.width);
    LoadRows(values_, task_.values, 0, 0, task_.key_count, task_.value_width);
    const int64_t blocks = (task_.query_count + kBlock - 1) / kBlock;
    for (int64_t number = task_.share; number < task_.heads * blocks; number += task_.shares) {
      head_ = number / blocks;
      first_ = number % blocks * kBlock;
      count_ = std::min(kBlock, task_.query_count - first_);
      const Range *seen = task_.seen + first_, *last = seen + count_ - 1;
      seen_by_any_ = {seen->begin, last->end};
      seen_by_all_ = {last->begin, seen->end};
      if (skips_blind_ones && seen_by_any_.empty()) continue;
      for (int64_t i = 0; i < kBlock; ++i) {
        begins_[i] = static_cast<int32_t>(seen[std::min(i, count_ - 1)].begin);
        ends_[i] = static_cast<int32_t>(seen[std::min(i, count_ - 1)].end);
      }
      LoadRows(queries_, task_.queries, head_, first_, count_, task_.width, task_.scale);
      TransposeRows(queries_across_, queries_, count_, task_.width);
      visit();
    }
  }

  // Calls `visit(first key, count)` for each tile that the block sees, with its scores found.
  template <typename Visit>
  DT_KERNEL void ForEachTile(Visit visit) {
    for (int64_t key = seen_by_any_.begin; key < seen_by_any_.end; key += kTileKeys) {
      const int64_t count = std::min(kTileKeys, seen_by_any_.end - key);
      MultiplyTile(scores_, RowsFrom(keys_, key).AsFactor(), queries_across_, count, count_,
                   task_.width, /*accumulates=*/false);
      if (task_.key_bias != nullptr || key < seen_by_all_.begin || key + count > seen_by_all_.end)
        HideScores(key, count);
      visit(key, count);
    }
  }

  static Rows<float> RowsFrom(Rows<float> rows, int64_t first) { return {rows[first], rows.pitch}; }
  // Of the block's first query, in the log_sums and the products.
  int64_t offset() const { return head_ * task_.query_count + first_; }
  DT_KERNEL Vector OfQueries(const float* numbers, int64_t at) const {
    return hn::LoadN(kTag, numbers + offset() + at, count_ - at);
  }

  const FusedAttention task_;
  const Rows<float> keys_;
  const Rows<float> values_;
  // The block's. Those that lie across have a lane for each query.
  const Rows<float> queries_;
  const Rows<float> queries_across_;
  const Rows<float> outs_;
  const Rows<float> outs_across_;
  const Rows<float> scores_;
  int64_t head_ = 0;
  int64_t first_ = 0;
  int64_t count_ = 0;

 private:
  HWY_NOINLINE void HideScores(int64_t first, int64_t count) const {
    for (int64_t row = 0; row < count; ++row) {
      const bool is_padding = task_.key_bias != nullptr && task_.key_bias[first + row] != 0;
      const auto key = hn::Set(kIntegerTag, is_padding ? -1 : static_cast<int32_t>(first + row));
      for (int64_t at = 0; at < count_; at += kLanes) {
        const auto is_seen = hn::And(hn::Le(hn::LoadU(kIntegerTag, begins_ + at), key),
                                     hn::Lt(key, hn::LoadU(kIntegerTag, ends_ + at)));
        const Vector score = hn::LoadU(kTag, scores_[row] + at);
        hn::StoreU(Select(hn::RebindMask(kTag, is_seen), score, -kInfinity).lanes, kTag,
                   scores_[row] + at);
      }
    }
  }

  Range seen_by_any_;
  Range seen_by_all_;
  int32_t begins_[kBlock] = {};
  int32_t ends_[kBlock] = {};
};

class ForwardTiles : AttentionTiles {
 public:
  using AttentionTiles::AttentionTiles;

  void Run() {
    ForEachBlock(task_.continues, [&]() DT_STEP {
      StartBlock();
      ForEachTile([&](int64_t key, int64_t count) DT_STEP {
        for (int64_t at = 0; at < count_; at += kLanes) Weigh(at, count);
        MultiplyTile(outs_across_, RowsFrom(values_, key).Transposed(), scores_, task_.value_width,
                     count_, count, /*accumulates=*/true);
      });
      FinishBlock();
    });
  }

 private:
  // Earlier keys count as one, whose score is their log_sum and whose value is their result.
  void StartBlock() {
    if (task_.continues) {
      LoadRows(outs_, task_.out, head_, first_, count_, task_.value_width);
      TransposeRows(outs_across_, outs_, count_, task_.value_width);
    } else {
      std::fill(outs_across_[0], outs_across_[task_.value_width], 0.0f);
    }
    for (int64_t at = 0; at < count_; at += kLanes) {
      const Reals earlier = task_.continues ? Reals(OfQueries(task_.log_sums, at)) : -kInfinity;
      hn::StoreU(earlier.lanes, kTag, largest_ + at);
      hn::StoreU(hn::Set(kTag, 1), kTag, sums_ + at);
    }
  }

  DT_KERNEL void ScaleOuts(int64_t at, Vector factor) const {
    for (int64_t row = 0; row < task_.value_width; ++row)
      hn::StoreU(hn::LoadU(kTag, outs_across_[row] + at) * factor, kTag, outs_across_[row] + at);
  }

  // Turns a vector of queries' scores into weights, relative to their largest score so far.
  DT_KERNEL void Weigh(int64_t at, int64_t count) {
    const Rows<float> scores = {scores_.data + at, scores_.pitch};
    const Vector before = hn::LoadU(kTag, largest_ + at);
    Vector largest = before, other = before;
    for (int64_t row = 0; row < count; row += 2) {
      largest = hn::Max(largest, hn::LoadU(kTag, scores[row]));
      other = hn::Max(other, hn::LoadU(kTag, scores[std::min(row + 1, count - 1)]));
    }
    largest = hn::Max(largest, other);
    const Vector shift = ShiftOf(largest), kept = ExpOfScore(before - shift);
    Vector sum = hn::Zero(kTag);
    HWY_UNROLL(2)
    for (int64_t row = 0; row < count; ++row) {
      const Vector weight = ExpOfScore(hn::LoadU(kTag, scores[row]) - shift);
      hn::StoreU(weight, kTag, scores[row]);
      sum = sum + weight;
    }
    hn::StoreU(largest, kTag, largest_ + at);
    hn::StoreU(hn::MulAdd(hn::LoadU(kTag, sums_ + at), kept, sum), kTag, sums_ + at);
    if (!hn::AllTrue(kTag, hn::Eq(largest, before))) ScaleOuts(at, kept);
  }

  void FinishBlock() {
    for (int64_t at = 0; at < count_; at += kLanes) {
      const Reals sum = hn::LoadU(kTag, sums_ + at);
      ScaleOuts(at, Select(sum == 0.0f, 0.0f, 1.0f / sum).lanes);
      hn::StoreN(hn::LoadU(kTag, largest_ + at) + Log(sum).lanes, kTag,
                 task_.log_sums + offset() + at, count_ - at);
    }
    TransposeRows(outs_, outs_across_, task_.value_width, count_);
    StoreRows(task_.out, head_, first_, outs_, count_, task_.value_width, /*accumulates=*/false);
  }

  float largest_[kBlock] = {};
  float sums_[kBlock] = {};
};

// It finds the weights again from the log_sums.
class BackwardTiles : AttentionTiles {
 public:
  BackwardTiles(const FusedAttention& task, ScratchRows& scratch)
      : AttentionTiles(task, scratch),
        of_keys_(scratch.Take(task.key_count, task.width)),
        of_values_(scratch.Take(task.key_count, task.value_width)),
        of_queries_across_(scratch.Take(task.width, kBlock)),
        of_scores_(scratch.Take(kTileKeys, kBlock)) {}

  void Run() {
    std::fill(of_keys_[0], of_values_[task_.key_count], 0.0f);
    ForEachBlock(/*skips_blind_ones=*/true, [&]() DT_STEP {
      LoadRows(outs_, task_.out, head_, first_, count_, task_.value_width);
      TransposeRows(outs_across_, outs_, count_, task_.value_width);
      std::fill(of_queries_across_[0], of_queries_across_[task_.width], 0.0f);
      ForEachTile([&](int64_t key, int64_t count) DT_STEP { AddTile(key, count); });
      for (float* at = of_queries_across_[0]; at < of_queries_across_[task_.width]; at += kLanes)
        hn::StoreU(hn::LoadU(kTag, at) * hn::Set(kTag, task_.scale), kTag, at);
      TransposeRows(queries_, of_queries_across_, task_.width, count_);
      StoreRows(task_.of_queries, head_, first_, queries_, count_, task_.width, true);
    });
    StoreRows(task_.of_keys, 0, 0, of_keys_, task_.key_count, task_.width, true);
    StoreRows(task_.of_values, 0, 0, of_values_, task_.key_count, task_.value_width, true);
  }

 private:
  DT_KERNEL void AddTile(int64_t key, int64_t count) const {
    MultiplyTile(of_scores_, RowsFrom(values_, key).AsFactor(), outs_across_, count, count_,
                 task_.value_width, /*accumulates=*/false);
    for (int64_t at = 0; at < count_; at += kLanes) {
      const Vector shift = ShiftOf(OfQueries(task_.log_sums, at));
      const Vector mean = OfQueries(task_.products, at);
      float *score = scores_.data + at, *slope = of_scores_.data + at;
      const int64_t pitch = scores_.pitch;
      HWY_UNROLL(2)
      for (int64_t row = 0; row < count; ++row, score += pitch, slope += pitch) {
        const Vector weight = ExpOfScore(hn::LoadU(kTag, score) - shift);
        hn::StoreU(weight, kTag, score);
        hn::StoreU(weight * (hn::LoadU(kTag, slope) - mean), kTag, slope);
      }
    }
    MultiplyTile(RowsFrom(of_values_, key), scores_.AsFactor(), outs_, count, task_.value_width,
                 count_, true);
    MultiplyTile(RowsFrom(of_keys_, key), of_scores_.AsFactor(), queries_, count, task_.width,
                 count_, true);
    MultiplyTile(of_queries_across_, RowsFrom(keys_, key).Transposed(), of_scores_, task_.width,
                 count_, count, true);
  }

  const Rows<float> of_keys_;
  const Rows<float> of_values_;
  const Rows<float> of_queries_across_;
  const Rows<float> of_scores_;
};

// With no scratch, these only return how much they need.
template <typename Tiles>
DT_KERNEL int64_t RunTiles(const FusedAttention& task, float* scratch) {
  ScratchRows rows(scratch);
  Tiles tiles(task, rows);
  if (scratch != nullptr) tiles.Run();
  return rows.taken();
}
int64_t RunAttention(const FusedAttention& task, bool is_backward, float* scratch) {
  return is_backward ? RunTiles<BackwardTiles>(task, scratch)
                     : RunTiles<ForwardTiles>(task, scratch);
}
