#pragma once

#include <cstdlib>

#include "dtensor/bench/timing.h"

// The five basic moves, of a square f32 tensor on two ranks.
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

// A program's arguments are the tensors' sides.
inline std::vector<int64_t> SidesFrom(char** arguments) {
  std::vector<int64_t> sides;
  for (; *arguments != nullptr; ++arguments) sides.push_back(std::strtoll(*arguments, nullptr, 10));
  return sides;
}

inline Measurement MeasurementOf(const Case& which, int64_t side, std::string contender) {
  return {SizeName(4 * side * side), which.name, std::move(contender)};
}

// One rank's local tensor.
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

// `move` returns the result's elements, and `drop` frees them. A wrong one ends the process.
template <typename Barrier, typename Move, typename Drop = void (*)()>
std::vector<double> TimeCase(
    const Case& which, int64_t side, int rank, float* source, Barrier barrier, Move move,
    Drop drop = [] {}) {
  const Part from(which.from, side, rank), to(which.to, side, rank);
  const float* result = nullptr;
  const auto rewrite = [&](int repeat) {
    from.ForEachValue(repeat, [&](int64_t at, float value) { source[at] = value; });
  };
  const auto check = [&](int repeat) {
    int32_t is_wrong = 0;
    to.ForEachValue(repeat, [&](int64_t at, float value) { is_wrong |= result[at] != value; });
    if (is_wrong == 0) return drop();
    std::fprintf(stderr, "wrong result for %s on rank %d\n", which.name, rank);
    std::abort();
  };
  return TimeRepeats(
      RepeatsFor(4 * side * side), rewrite, barrier, [&] { result = move(); }, check);
}

}  // namespace dtensor::bench
