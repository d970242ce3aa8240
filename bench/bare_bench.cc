// The practical limit for the cases of cases.h: two processes with their tensors in shared memory,
// a spin barrier, one vectorised pass from the sources to the result, and a second barrier. With no
// argument, it is the limit for generating a token. After "buffered" a rank can't read its peer's
// tensor, which first copies what is needed to a shared buffer.

#include <immintrin.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <numeric>

#include "dtensor/bench/cases.h"

namespace dtensor::bench {
namespace {

constexpr int64_t kSmallestStreamedSide = 2048;

// Strides are in elements. Every row is whole, aligned cache lines.
struct Pass {
  int64_t rows;
  int64_t length;
  float* to;
  int64_t to_stride;
  const float* from;
  // Null for a copy.
  const float* added;
  int64_t from_stride;
  bool stream;
};

[[gnu::target("avx512f")]] void RunWithAvx512(Pass pass) {
  for (int64_t row = 0; row < pass.rows; ++row) {
    for (int64_t at = 0; at < pass.length; at += 16) {
      __m512 value = _mm512_load_ps(pass.from + row * pass.from_stride + at);
      if (pass.added != nullptr) value += _mm512_load_ps(pass.added + row * pass.from_stride + at);
      float* to = pass.to + row * pass.to_stride + at;
      pass.stream ? _mm512_stream_ps(to, value) : _mm512_store_ps(to, value);
    }
  }
}

[[gnu::target("avx2")]] void RunWithAvx2(Pass pass) {
  for (int64_t row = 0; row < pass.rows; ++row) {
    for (int64_t at = 0; at < pass.length; at += 8) {
      __m256 value = _mm256_load_ps(pass.from + row * pass.from_stride + at);
      if (pass.added != nullptr) value += _mm256_load_ps(pass.added + row * pass.from_stride + at);
      float* to = pass.to + row * pass.to_stride + at;
      pass.stream ? _mm256_stream_ps(to, value) : _mm256_store_ps(to, value);
    }
  }
}

// Fetches every cache line, from eight places at once, which is as fast as a core reads.
float SumOfLines(const float* values, int64_t count) {
  constexpr int kLine = 16, kPlaces = 8;
  const int64_t apart = count / kLine / kPlaces * kLine;
  float sums[kPlaces] = {};
  for (int64_t at = 0; at < apart; at += kLine) {
#pragma GCC unroll 8
    for (int place = 0; place < kPlaces; ++place) sums[place] += values[place * apart + at];
  }
  return std::accumulate(sums, sums + kPlaces, 0.0f);
}

template <typename T>
T* MapShared(int64_t count) {
  void* memory =
      mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) std::abort();
  return static_cast<T*>(memory);
}

class Pair {
 public:
  // Returns in both processes.
  explicit Pair(int64_t elements)
      : sources_{MapShared<float>(elements), MapShared<float>(elements)},
        results_{MapShared<float>(elements), MapShared<float>(elements)},
        buffers_{MapShared<float>(elements), MapShared<float>(elements)},
        rank_(fork() == 0 ? 1 : 0) {
    if (rank_ == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
    BindToCore(rank_);
  }

  void Measure(const Case& which, int64_t side, bool is_buffered) {
    ReportSlowest(MeasurementOf(which, side, is_buffered ? "bare loop, buffered" : "bare loop"),
                  TimeCase(
                      which, side, rank_, sources_[rank_], [&] { Meet(); },
                      [&] { return Move(which, side, is_buffered); }));
  }

  // Each token needs every weight once.
  void MeasureReading(int64_t elements) {
    float* const own = sources_[rank_];
    std::fill_n(own, elements, 0.0f);
    const auto nothing = [](int) {};
    ReportSlowest(
        {"generation", "GPT-2", "reading the weights"},
        TimeRepeats(
            33, nothing, [&] { Meet(); }, [&] { own[0] = SumOfLines(own, elements); }, nothing));
  }

 private:
  struct alignas(128) Counter {
    std::atomic<int64_t> value;
  };

  void ReportSlowest(const Measurement& what, std::vector<double> times) {
    if (rank_ == 1) std::ranges::copy(times, other_times_);
    Meet();
    for (size_t i = 0; i < times.size(); ++i) times[i] = std::max(times[i], other_times_[i]);
    if (rank_ == 0) Report(what, times);
  }

  void Meet() {
    arrivals_[rank_].value.store(++meetings_, std::memory_order_release);
    while (arrivals_[1 - rank_].value.load(std::memory_order_acquire) < meetings_) _mm_pause();
  }

  // Each element goes to the place that it has in the source.
  void FillBuffer(const Case& which, int64_t side, bool stream) {
    const int64_t rows = which.from == Held::kRows ? side / 2 : side;
    const int64_t pitch = which.from == Held::kColumns ? side / 2 : side;
    const int64_t length = which.to == Held::kWhole ? pitch : side / 2;
    const int64_t first = which.to == Held::kWhole ? 0 : (1 - rank_) * length;
    run_({rows, length, buffers_[rank_] + first, pitch, sources_[rank_] + first, nullptr, pitch,
          stream});
    if (stream) _mm_sfence();
  }

  const float* Move(const Case& which, int64_t side, bool is_buffered) {
    const int64_t half = side / 2;
    const bool stream = side >= kSmallestStreamedSide;
    float* const to = results_[rank_];
    const float* sources[2] = {sources_[0], sources_[1]};
    if (is_buffered) {
      FillBuffer(which, side, stream);
      sources[1 - rank_] = buffers_[1 - rank_];
    }
    Meet();
    if (which.from == Held::kAddend) {
      const int64_t length = which.to == Held::kWhole ? side : half,
                    first = which.to == Held::kWhole ? 0 : rank_ * half;
      run_({side, length, to, length, sources[0] + first, sources[1] + first, side, stream});
    }
    for (int step = 0; step < 2 && which.from != Held::kAddend; ++step) {
      const int owner = rank_ ^ step;
      const float* from = sources[owner];
      if (which.from == Held::kColumns) {
        run_({side, half, to + owner * half, side, from, nullptr, half, stream});
      } else if (which.to == Held::kWhole) {
        run_({1, half * side, to + owner * half * side, 0, from, nullptr, 0, stream});
      } else {
        run_({half, half, to + owner * half * half, half, from + rank_ * half, nullptr, side,
              stream});
      }
    }
    if (stream) _mm_sfence();
    Meet();
    return to;
  }

  void (*const run_)(Pass) = __builtin_cpu_supports("avx512f") ? RunWithAvx512 : RunWithAvx2;
  Counter* const arrivals_ = MapShared<Counter>(2);
  double* const other_times_ = MapShared<double>(RepeatsFor(1));
  float* const sources_[2];
  float* const results_[2];
  float* const buffers_[2];
  const int rank_;
  int64_t meetings_ = 0;
};

}  // namespace
}  // namespace dtensor::bench

int main(int, char** argv) {
  using namespace dtensor::bench;
  const bool is_buffered = argv[1] != nullptr && std::string_view(argv[1]) == "buffered";
  const std::vector<int64_t> sides = SidesFrom(argv + (is_buffered ? 2 : 1));
  // The first rank would otherwise spin for ever.
  std::signal(SIGCHLD, [](int) {
    int status = 0;
    if (wait(&status) > 0 && status != 0) _exit(1);
  });
  if (sides.empty()) {
    constexpr int64_t kHalfOfGpt2 = 123'653'376 / 2;
    Pair(kHalfOfGpt2).MeasureReading(kHalfOfGpt2);
    return 0;
  }
  Pair pair(std::ranges::max(sides) * std::ranges::max(sides));
  for (const int64_t side : sides) {
    for (const Case& which : kCases) pair.Measure(which, side, is_buffered);
  }
}
