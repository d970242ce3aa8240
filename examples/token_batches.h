// Batches from a text file that has one sequence of token ids on each line.

#pragma once

#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "dtensor/dtensor.h"

namespace causal_lm {

using namespace dtensor;

class TokenBatches {
 public:
  // A row has one sequence and padding, or with `packs` as many sequences as fit. A sequence that
  // is longer than a row goes on in the next.
  TokenBatches(const std::string& path, int64_t length, bool packs) : length_(length) {
    std::ifstream file(path);
    int64_t number = 1;
    for (std::string line; std::getline(file, line); ++number) {
      if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
      std::ranges::replace_if(line, [](char c) { return c == ',' || c == '[' || c == ']'; }, ' ');
      std::istringstream words(line + " ");
      std::vector<int64_t> ids;
      for (int64_t id = 0; words >> id;) ids.push_back(id);
      if (!words.eof())
        throw std::runtime_error(path + ": line " + std::to_string(number) + " is not token ids");
      for (int64_t first = 0; first + 1 < std::ssize(ids); first += length)
        Append(absl::MakeSpan(ids).subspan(first, length + 1), packs);
    }
    if (rows_.empty()) throw std::runtime_error(path + " has no line of two or more token ids");
  }

  struct Batch {
    nn::Values values;
    // How many tokens have one.
    int64_t targets;
  };

  // It depends on the step alone, so that a run can resume.
  Batch At(World& world, const Layout& layout, int64_t step, int64_t size) const {
    std::vector<const Row*> rows;
    int64_t targets = 0, most_sequences = 0;
    for (int64_t i = 0; i < size; ++i) {
      const Row& row = *rows.emplace_back(&rows_[(step * size + i) % std::ssize(rows_)]);
      targets += std::ssize(row.targets);
      most_sequences = std::max(most_sequences, std::ssize(row.lengths));
    }
    const auto padded = [&](std::vector<int64_t> Row::* field, int64_t width, int64_t padding) {
      std::vector<int64_t> all;
      for (const Row* row : rows) {
        all.insert(all.end(), (row->*field).begin(), (row->*field).end());
        all.resize(all.size() + width - (row->*field).size(), padding);
      }
      return OrThrow(DTensor::FromWhole(world, Tensor::FromVector({size, width}, all), layout));
    };
    const DTensor positions = padded(&Row::positions, length_, -1);
    return {{{padded(&Row::tokens, length_, 0)},
             {{"targets", padded(&Row::targets, length_, CrossEntropyOptions().ignore_index)},
              {"positions", positions},
              {"padding_mask", GreaterEqual(positions, 0)},
              {"sequence_lengths", padded(&Row::lengths, most_sequences, 0)}}},
            targets};
  }

 private:
  struct Row {
    std::vector<int64_t> tokens;
    std::vector<int64_t> targets;
    std::vector<int64_t> positions;
    std::vector<int64_t> lengths;
  };

  void Append(absl::Span<const int64_t> ids, bool packs) {
    const int64_t count = std::ssize(ids) - 1;
    if (!packs || rows_.empty() || std::ssize(rows_.back().tokens) + count > length_)
      rows_.emplace_back();
    Row& row = rows_.back();
    row.tokens.insert(row.tokens.end(), ids.begin(), ids.end() - 1);
    row.targets.insert(row.targets.end(), ids.begin() + 1, ids.end());
    for (int64_t position = 0; position < count; ++position) row.positions.push_back(position);
    row.lengths.push_back(count);
  }

  const int64_t length_;
  std::vector<Row> rows_;
};

}  // namespace causal_lm
