#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

// The work that dtensor and its peers are timed on, and the one way in which they are all timed:
// a square f32 tensor on two ranks.
namespace dtensor::bench {

enum class Held { kRows, kColumns, kWhole, kAddend };

struct Case {
  const char* name;
  Held from;
  Held to;
};

inline constexpr Case kCases[] = {
    {"S(0)->R", Held::kRows, Held::kWhole},      {"S(1)->R", Held::kColumns, Held::kWhole},
    {"S(0)->S(1)", Held::kRows, Held::kColumns}, {"P->R", Held::kAddend, Held::kWhole},
    {"P->S(1)", Held::kAddend, Held::kColumns},
};

// A program's one argument is the tensor's side.
inline int64_t SideFrom(int argc, char** argv) {
  return argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 512;
}

// One rank's local tensor. Values change with every repeat, so that a stale result is a wrong one.
struct Part {
  Part(Held held, int64_t side, int rank)
      : side(side),
        rows(held == Held::kRows ? side / 2 : side),
        columns(held == Held::kColumns ? side / 2 : side),
        first((held == Held::kRows ? rank * rows * side : 0) +
              (held == Held::kColumns ? rank * columns : 0)),
        weight(held != Held::kAddend ? 1
               : rank == 0           ? 3
                                     : -2) {}

  template <typename Visit>
  void ForEachValue(int repeat, Visit visit) const {
    for (int64_t row = 0; row < rows; ++row) {
      const auto start = static_cast<int32_t>(first + row * side + repeat);
      for (int32_t column = 0; column < columns; ++column) {
        visit(row * columns + column, static_cast<float>(weight * ((start + column) & 0x3fffff)));
      }
    }
  }

  int64_t side;
  int64_t rows;
  int64_t columns;
  int64_t first;
  int32_t weight;
};

// Returns this rank's time for each repeat, in microseconds, or nothing if a result is wrong.
// `move` returns the result's elements.
template <typename Barrier, typename Move>
std::vector<double> TimeCase(const Case& which, int64_t side, int rank, float* source,
                             Barrier barrier, Move move) {
  constexpr int kWarmUps = 3;
  const int repeats =
      static_cast<int>(std::clamp<int64_t>((int64_t{1} << 26) / (side * side), 9, 5001));
  std::vector<double> times;
  int64_t wrong = 0;
  for (int repeat = 0; repeat < kWarmUps + repeats; ++repeat) {
    // Rewritten, so that no other core's cache still holds it.
    Part(which.from, side, rank).ForEachValue(repeat, [&](int64_t at, float value) {
      source[at] = value;
    });
    barrier();
    barrier();  // A rank that slept in the first one is awake in the second.
    const auto start = std::chrono::steady_clock::now();
    const float* result = move();
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    if (repeat >= kWarmUps) times.push_back(elapsed.count());
    Part(which.to, side, rank).ForEachValue(repeat, [&](int64_t at, float value) {
      wrong += result[at] != value ? 1 : 0;
    });
  }
  return wrong == 0 ? times : std::vector<double>();
}

// `times` are the slowest rank's.
inline void Report(const char* contender, const Case& which, int64_t side,
                   std::vector<double> times) {
  std::ranges::sort(times);
  std::printf("{\"contender\": \"%s\", \"case\": \"%s\", \"bytes\": %ld, \"median_us\": %.3f}\n",
              contender, which.name, 4 * side * side, times[times.size() / 2]);
}

}  // namespace dtensor::bench
