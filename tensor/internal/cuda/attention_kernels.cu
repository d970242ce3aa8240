// Attention by the method of FlashAttention-2 (Dao, 2023). A block keeps a tile of one head's
// queries or keys, and goes through the tiles of the other kind, fetching one while it multiplies
// the one before. The backward pass is a kernel of each kind, so that no sum needs atomics, and
// every run gives the same bits.

#include "dtensor/tensor/internal/cuda/attention_kernels.h"

#include <cmath>

#include "dtensor/tensor/internal/cuda/tensor_cores.h"

namespace dtensor::cuda {
namespace {

using math::AttentionLaunch;
using math::Element;
using Heads = AttentionLaunch::Heads;
using Keys = AttentionLaunch::Keys;
using Scores = Fragment<kTileRows>;

// Exponentials are taken in base 2, which is one instruction.
constexpr float kLog2E = 1.44269504088896340736f;
constexpr float kLn2 = 0.69314718055994530942f;

DT_TILE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__host__ DT_TILE int TilesOf(int rows) { return (rows + kTileRows - 1) / kTileRows; }

// What a block works on: tile `first / kTileRows` of `rows`, in one of `heads`.
template <Element kElement, int kWidth>
struct Block {
  using Matrix = Tile<kElement, kWidth>;

  // Under a causal mask the last queries and the first keys have the most work, so they go first.
  DT_TILE Block(const AttentionLaunch& launch, int rows, int heads, bool is_reversed)
      : launch(launch) {
    const unsigned tiles = TilesOf(rows), tile = blockIdx.x % tiles;
    first = (is_reversed ? tiles - 1 - tile : tile) * kTileRows;
    count = min(rows - first, kTileRows);
    head = blockIdx.x / tiles % heads;
    batch = blockIdx.x / tiles / heads;
    seen = launch.seen + batch * launch.seen_stride;
  }

  static DT_TILE const char* Shared(int tiles) {
    extern __shared__ __align__(128) char memory[];
    return memory + tiles * Matrix::kBytes;
  }
  static DT_TILE Matrix MatrixAt(int number) {
    return Matrix(__cvta_generic_to_shared(Shared(number)));
  }

  DT_TILE int64_t AddressIn(const Heads& x, int in_head, int position) const {
    return x.address + batch * x.batch_stride + in_head * x.head_stride +
           position * x.position_stride;
  }
  DT_TILE int IndexOfQuery(int in_head, int query) const {
    return (batch * launch.heads + in_head) * launch.query_count + query;
  }
  DT_TILE bool IsPadding(int key) const {
    return launch.key_bias != nullptr && launch.key_bias[batch * launch.key_bias_stride + key] != 0;
  }
  // Whether some of the queries from `query` to `last` miss some of the tile of keys from `key`.
  DT_TILE bool IsMasked(int query, int last, int key) const {
    return launch.key_bias != nullptr || key < seen[last].begin ||
           key + kTileRows > seen[query].end;
  }

  DT_TILE void Fetch(int matrix, const Heads& x, int in_head, int position, int rows,
                     int width) const {
    MatrixAt(matrix).Fetch(AddressIn(x, in_head, position), x.position_stride, rows, width);
  }

  // Calls visit(its row 0 or 1, the pair's place in `x`, the pair), for those that `x` has.
  template <typename Pair, typename Visit>
  DT_TILE void ForEachPairIn(const Heads& x, int width, Fragment<kWidth>& own, Visit visit) const {
    own.ForEachPair([&](int row, int column, float2& pair) {
      if (own.RowOf(row) >= count || column >= width) return;
      const int64_t address = AddressIn(x, head, first + own.RowOf(row));
      visit(row, static_cast<Pair*>(__cvta_global_to_generic(address))[column / 2], pair);
    });
  }

  // All the loads come first, since a store could otherwise hold up the next one.
  DT_TILE void AddTo(const Heads& x, int width, Fragment<kWidth>& sums, float scale) const {
    ForEachPairIn<float2>(x, width, sums, [&](int, float2 old, float2& pair) {
      pair = {old.x + pair.x * scale, old.y + pair.y * scale};
    });
    ForEachPairIn<float2>(x, width, sums, [](int, float2& total, float2 pair) { total = pair; });
  }

  const AttentionLaunch& launch;
  const Keys* seen;
  int batch;
  int head;
  int first;
  int count;
};

// Matrices 0 to 3 are the keys and the values of two tiles, and 4 is the queries.
template <Element kElement, int kWidth>
struct QueryBlock : Block<kElement, kWidth> {
  DT_TILE explicit QueryBlock(const AttentionLaunch& launch)
      : Block<kElement, kWidth>(launch, launch.query_count, launch.heads, /*is_reversed=*/true) {
    this->Fetch(4, launch.queries, this->head, this->first, this->count, launch.width);
  }

  // The last query stands in for the rows past it.
  DT_TILE int QueryOf(int row) const {
    return this->first + min(Scores::RowOf(row), this->count - 1);
  }

  // Calls visit(first key, whether to mask, keys, values). No key outside the block's is read.
  template <typename Visit>
  DT_TILE void ForEachKeyTile(Visit visit) const {
    const AttentionLaunch& launch = this->launch;
    const int last = this->first + this->count - 1;
    const int begin = this->seen[this->first].begin, end = this->seen[last].end;
    const int key_head = this->head / (launch.heads / launch.key_heads);
    const auto fetch = [&](int matrix, int key) {
      if (key >= end) return;
      this->Fetch(matrix, launch.keys, key_head, key, end - key, launch.width);
      this->Fetch(matrix + 1, launch.values, key_head, key, end - key, launch.value_width);
    };
    fetch(0, begin);
    AwaitCopies();
    for (int key = begin, matrix = 0; key < end; key += kTileRows, matrix ^= 2) {
      fetch(matrix ^ 2, key + kTileRows);
      visit(key, this->IsMasked(this->first, last, key), this->MatrixAt(matrix),
            this->MatrixAt(matrix + 1));
      AwaitCopies();
    }
  }

  DT_TILE void Mask(Scores& scores, int first_key, float fill) const {
    const Keys seen[] = {this->seen[QueryOf(0)], this->seen[QueryOf(1)]};
    scores.ForEachPair([&](int row, int column, float2& pair) {
      const auto misses = [&](int key) {
        return key < seen[row].begin || key >= seen[row].end || this->IsPadding(key);
      };
      if (misses(first_key + column)) pair.x = fill;
      if (misses(first_key + column + 1)) pair.y = fill;
    });
  }
};

template <Element kElement, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kWidth == 64 ? 4 : 2)
    AttendForward(const __grid_constant__ AttentionLaunch launch) {
  using Matrix = Tile<kElement, kWidth>;
  const QueryBlock<kElement, kWidth> block(launch);
  Fragment<kWidth> out;
  // Each row's largest exponent so far, and this thread's part of its sum relative to that.
  float largest[] = {-INFINITY, -INFINITY}, sums[] = {0, 0};
  if (launch.continues) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      largest[row] = launch.log_sums[block.IndexOfQuery(block.head, block.QueryOf(row))] * kLog2E;
      sums[row] = largest[row] != -INFINITY && Lane() % 4 == 0 ? 1 : 0;
    }
    block.template ForEachPairIn<float2>(launch.out, launch.value_width, out,
                                         [](int, float2 old, float2& pair) { pair = old; });
  }
  const float scale = launch.scale * kLog2E;
  block.ForEachKeyTile([&](int first_key, bool is_masked, Matrix keys, Matrix values) {
    Scores scores = block.MatrixAt(4).TimesTransposed(keys);
    if (is_masked) block.Mask(scores, first_key, -INFINITY);
    float most[] = {-INFINITY, -INFINITY}, shifts[2], kept[2];
    scores.ForEachPair(
        [&](int row, int, float2 pair) { most[row] = fmaxf(most[row], fmaxf(pair.x, pair.y)); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float in_tile = FoldRow(most[row], [](float a, float b) { return fmaxf(a, b); });
      const float now = fmaxf(largest[row], in_tile * scale);
      shifts[row] = now == -INFINITY ? 0 : now;
      kept[row] = Exp2(largest[row] - shifts[row]);
      largest[row] = now;
      sums[row] *= kept[row];
    }
    // The product is rounded as it was for the largest, whose exponent is then exactly 0.
    scores.ForEachPair([&](int row, int, float2& pair) {
      pair = {Exp2(__fmul_rn(pair.x, scale) - shifts[row]),
              Exp2(__fmul_rn(pair.y, scale) - shifts[row])};
      sums[row] += pair.x + pair.y;
    });
    out.ForEachPair([&](int row, int, float2& pair) { pair.x *= kept[row], pair.y *= kept[row]; });
    values.AddWeighted(out, scores);
  });

  float shares[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = FoldRow(sums[row], [](float a, float b) { return a + b; });
    shares[row] = sum == 0 ? 0 : 1 / sum;
    if (Lane() % 4 == 0 && Scores::RowOf(row) < block.count) {
      launch.log_sums[block.IndexOfQuery(block.head, block.QueryOf(row))] =
          largest[row] * kLn2 + logf(sum);
    }
  }
  out.ForEachPair(
      [&](int row, int, float2& pair) { pair.x *= shares[row], pair.y *= shares[row]; });
  if (launch.is_out_f32) {
    block.template ForEachPairIn<float2>(launch.out, launch.value_width, out,
                                         [](int, float2& to, float2 pair) { to = pair; });
  } else {
    block.template ForEachPairIn<uint32_t>(
        launch.out, launch.value_width, out,
        [](int, uint32_t& to, float2 pair) { to = Narrow<kElement>(pair); });
  }
}

// Turns a score into its weight, and the weight's gradient into the unscaled score's.
DT_TILE void Differentiate(float& score, float& gradient, float scale, float log_sum,
                           float product) {
  score = Exp2(__fmul_rn(score, scale) - __fmul_rn(log_sum, kLog2E));
  gradient = score * (gradient - product);
}

// Matrix 5 is the gradient of the result.
template <Element kElement, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kWidth == 64 ? 3 : 2)
    AttendBackwardToQueries(const __grid_constant__ AttentionLaunch launch) {
  using Matrix = Tile<kElement, kWidth>;
  const QueryBlock<kElement, kWidth> block(launch);
  block.Fetch(5, launch.out, block.head, block.first, block.count, launch.value_width);
  float log_sums[2], products[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    log_sums[row] = launch.log_sums[block.IndexOfQuery(block.head, block.QueryOf(row))];
    products[row] = launch.products[block.IndexOfQuery(block.head, block.QueryOf(row))];
  }
  const float scale = launch.scale * kLog2E;
  Fragment<kWidth> of_queries;
  block.ForEachKeyTile([&](int first_key, bool is_masked, Matrix keys, Matrix values) {
    Scores scores = block.MatrixAt(4).TimesTransposed(keys);
    Scores gradients = block.MatrixAt(5).TimesTransposed(values);
    scores.ForEachPairWith(gradients, [&](int row, int, float2& score, float2& gradient) {
      Differentiate(score.x, gradient.x, scale, log_sums[row], products[row]);
      Differentiate(score.y, gradient.y, scale, log_sums[row], products[row]);
    });
    if (is_masked) block.Mask(gradients, first_key, 0);
    keys.AddWeighted(of_queries, gradients);
  });
  block.AddTo(launch.of_queries, launch.width, of_queries, launch.scale);
}

// Rows are keys here, and columns are queries. Matrices 0 to 3 are the queries and the result's
// gradients of two tiles, 4 is the keys and 5 the values. The tiles' Statistics follow them.
template <Element kElement, int kWidth>
struct KeyBlock : Block<kElement, kWidth> {
  struct Statistics {
    float2 log_sums[kTileRows / 2];
    float2 products[kTileRows / 2];
  };

  DT_TILE explicit KeyBlock(const AttentionLaunch& launch)
      : Block<kElement, kWidth>(launch, launch.key_count, launch.key_heads, /*is_reversed=*/false),
        begin(FirstQuery([&](Keys seen) { return seen.end > this->first; })),
        end(FirstQuery([&](Keys seen) { return seen.begin >= this->first + this->count; })) {
    this->Fetch(4, launch.keys, this->head, this->first, this->count, launch.width);
    this->Fetch(5, launch.values, this->head, this->first, this->count, launch.value_width);
  }

  template <typename Holds>
  DT_TILE int FirstQuery(Holds holds) const {
    int low = 0;
    for (int high = this->launch.query_count; low < high;) {
      const int middle = (low + high) / 2;
      holds(this->seen[middle]) ? high = middle : low = middle + 1;
    }
    return low;
  }

  static DT_TILE const Statistics& StatisticsOf(int matrix) {
    return reinterpret_cast<const Statistics*>(KeyBlock::Shared(6))[matrix / 2];
  }

  DT_TILE void FetchQueries(int matrix, int head, int query) const {
    const AttentionLaunch& launch = this->launch;
    this->Fetch(matrix, launch.queries, head, query, end - query, launch.width);
    this->Fetch(matrix + 1, launch.out, head, query, end - query, launch.value_width);
    const int column = threadIdx.x % kTileRows;
    const float* const from = threadIdx.x < kTileRows ? launch.log_sums : launch.products;
    StartCopy<4>(__cvta_generic_to_shared(&StatisticsOf(matrix)) + 4 * threadIdx.x,
                 reinterpret_cast<int64_t>(from + this->IndexOfQuery(head, query + column)),
                 query + column < end);
  }

  // Calls visit(first query, queries, gradients, statistics), for each head that shares the keys.
  template <typename Visit>
  DT_TILE void ForEachQueryTile(Visit visit) const {
    const int group = this->launch.heads / this->launch.key_heads;
    const int end_head = (this->head + 1) * group;
    int head = begin < end ? end_head - group : end_head, query = begin;
    if (head < end_head) FetchQueries(0, head, query);
    AwaitCopies();
    for (int matrix = 0; head < end_head; matrix ^= 2) {
      const int current = query;
      query += kTileRows;
      if (query >= end) query = begin, ++head;
      if (head < end_head) FetchQueries(matrix ^ 2, head, query);
      visit(current, this->MatrixAt(matrix), this->MatrixAt(matrix + 1), StatisticsOf(matrix));
      AwaitCopies();
    }
  }

  DT_TILE void Mask(Scores& weights, Scores& gradients, int first_query) const {
    const int last = first_query + kTileRows - 1;
    if (last < end && !this->IsMasked(first_query, last, this->first)) return;
    int keys[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      keys[row] = this->first + Scores::RowOf(row);
      if (Scores::RowOf(row) >= this->count || this->IsPadding(keys[row])) keys[row] = -1;
    }
    weights.ForEachPairWith(gradients, [&](int row, int column, float2& weight, float2& gradient) {
      const auto misses = [&](int query) {
        const Keys seen = this->seen[min(query, end - 1)];
        return query >= end || keys[row] < seen.begin || keys[row] >= seen.end;
      };
      if (misses(first_query + column)) weight.x = gradient.x = 0;
      if (misses(first_query + column + 1)) weight.y = gradient.y = 0;
    });
  }

  // The queries that see any of its keys.
  const int begin;
  const int end;
};

template <Element kElement, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kWidth == 64 ? 3 : 2)
    AttendBackwardToKeys(const __grid_constant__ AttentionLaunch launch) {
  using Matrix = Tile<kElement, kWidth>;
  const KeyBlock<kElement, kWidth> block(launch);
  const float scale = launch.scale * kLog2E;
  Fragment<kWidth> of_keys, of_values;
  block.ForEachQueryTile([&](int first_query, Matrix queries, Matrix of_out, const auto& columns) {
    Scores weights = block.MatrixAt(4).TimesTransposed(queries);
    Scores gradients = block.MatrixAt(5).TimesTransposed(of_out);
    weights.ForEachPairWith(gradients, [&](int, int column, float2& weight, float2& gradient) {
      const float2 log_sum = columns.log_sums[column / 2], product = columns.products[column / 2];
      Differentiate(weight.x, gradient.x, scale, log_sum.x, product.x);
      Differentiate(weight.y, gradient.y, scale, log_sum.y, product.y);
    });
    block.Mask(weights, gradients, first_query);
    of_out.AddWeighted(of_values, weights);
    queries.AddWeighted(of_keys, gradients);
  });
  block.AddTo(launch.of_keys, launch.width, of_keys, launch.scale);
  block.AddTo(launch.of_values, launch.value_width, of_values, 1);
}

struct Kernel {
  void (*entry)(AttentionLaunch);
  int shared_bytes;
};

struct Kernels {
  Kernel forward;
  Kernel to_queries;
  Kernel to_keys;
};

template <Element kElement, int kWidth>
Kernels KernelsOf() {
  constexpr int kMatrix = Tile<kElement, kWidth>::kBytes;
  constexpr int kStatistics = sizeof(typename KeyBlock<kElement, kWidth>::Statistics);
  return {{AttendForward<kElement, kWidth>, 5 * kMatrix},
          {AttendBackwardToQueries<kElement, kWidth>, 6 * kMatrix},
          {AttendBackwardToKeys<kElement, kWidth>, 6 * kMatrix + 2 * kStatistics}};
}

Kernels KernelsFor(Element element, int width) {
  constexpr int kWidest = AttentionLaunch::kWidest;
  if (element == Element::kF16)
    return width <= 64 ? KernelsOf<Element::kF16, 64>() : KernelsOf<Element::kF16, kWidest>();
  return width <= 64 ? KernelsOf<Element::kBF16, 64>() : KernelsOf<Element::kBF16, kWidest>();
}

}  // namespace

cudaError_t LaunchAttention(const AttentionLaunch& launch, cudaStream_t stream) {
  const auto start = [&](const Kernel& kernel, int heads, int rows) {
    void* arguments[] = {const_cast<AttentionLaunch*>(&launch)};
    return cudaLaunchKernel(reinterpret_cast<const void*>(kernel.entry),
                            launch.batch * heads * TilesOf(rows), kTileThreads, arguments,
                            kernel.shared_bytes, stream);
  };
  const Kernels kernels = KernelsFor(launch.element, max(launch.width, launch.value_width));
  if (!launch.is_backward) return start(kernels.forward, launch.heads, launch.query_count);
  const cudaError_t code = start(kernels.to_keys, launch.key_heads, launch.key_count);
  return code != cudaSuccess ? code : start(kernels.to_queries, launch.heads, launch.query_count);
}

cudaError_t LoadAttentionKernels() {
  for (const Element element : {Element::kBF16, Element::kF16}) {
    for (const int width : {64, AttentionLaunch::kWidest}) {
      const Kernels kernels = KernelsFor(element, width);
      for (const Kernel& kernel : {kernels.forward, kernels.to_queries, kernels.to_keys}) {
        const auto* entry = reinterpret_cast<const void*>(kernel.entry);
        cudaFuncAttributes attributes;
        cudaError_t code = cudaFuncGetAttributes(&attributes, entry);
        if (code == cudaSuccess) {
          code = cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      kernel.shared_bytes);
        }
        if (code != cudaSuccess) return code;
      }
    }
  }
  return cudaSuccess;
}

}  // namespace dtensor::cuda
