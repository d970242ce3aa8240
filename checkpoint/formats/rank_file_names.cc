#include "dtensor/checkpoint/formats/rank_file_names.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

// A path as the text between its numbers, and the numbers.
struct Numbered {
  explicit Numbered(std::string_view path) {
    for (size_t at = 0; at < path.size(); ++at) {
      if (!absl::ascii_isdigit(path[at])) {
        words.back() += path[at];
      } else if (at > 0 && absl::ascii_isdigit(path[at - 1])) {
        numbers.back() += path[at];
      } else {
        numbers.emplace_back(1, path[at]);
        words.emplace_back();
      }
    }
  }

  // With `number` at `place`, as wide as the one there if that has zeros in front.
  std::string With(size_t place, int64_t number) const {
    std::string path = words.front();
    for (size_t i = 0; i < numbers.size(); ++i) {
      std::string digits = i == place ? absl::StrCat(number) : numbers[i];
      if (numbers[i].front() == '0' && digits.size() < numbers[i].size()) {
        digits.insert(0, numbers[i].size() - digits.size(), '0');
      }
      absl::StrAppend(&path, digits, words[i + 1]);
    }
    return path;
  }

  std::vector<std::string> words = {""};
  std::vector<std::string> numbers;
};

// Which of their numbers differs.
absl::StatusOr<size_t> FindVaryingNumber(const std::vector<std::string>& files) {
  const Numbered first(files.front());
  std::optional<size_t> varying;
  for (const std::string& file : files) {
    const Numbered other(file);
    if (other.words != first.words) {
      return Invalid(Quoted(files.front()), " and ", Quoted(file),
                     " differ in more than a number; "
                     "name the rank files with a pattern in quotes, like 'folder/model_*.pt'");
    }
    for (size_t place = 0; place < first.numbers.size(); ++place) {
      if (other.numbers[place] == first.numbers[place]) continue;
      if (varying.value_or(place) != place) {
        return Invalid("two numbers vary in the names of the files, as in ", Quoted(file),
                       ", so their order is ambiguous; link them under names with the rank alone");
      }
      varying = place;
    }
  }
  return varying.value_or(0);
}

}  // namespace

absl::StatusOr<std::vector<std::string>> OrderRankFiles(const std::vector<std::string>& files,
                                                        const std::vector<int>& ranks) {
  const std::string counts =
      absl::StrCat("the layout has ", Counted(std::ssize(ranks), "rank"), ", and there ",
                   files.size() == 1 ? "is " : "are ", Counted(std::ssize(files), "file"));
  if (files.size() == 1 && ranks.size() == 1) return files;
  if (files.size() == 1 || files.size() > ranks.size()) {
    DT_RETURN_IF_ERROR(FindVaryingNumber(files).status());
    return Invalid(counts, ", like ", Quoted(files.front()), "; give one file for each rank");
  }
  DT_ASSIGN_OR_RETURN(const size_t place, FindVaryingNumber(files));
  std::map<int64_t, std::string> by_number;
  for (const std::string& file : files) {
    int number = 0;
    if (!absl::SimpleAtoi(Numbered(file).numbers[place], &number) ||
        !by_number.emplace(number, file).second) {
      return Invalid("the number in ", Quoted(file),
                     " is repeated or too large; give each file its rank's");
    }
  }
  const bool are_ranks = std::ranges::all_of(
      by_number, [&](const auto& one) { return std::ranges::binary_search(ranks, one.first); });
  const int64_t start = by_number.begin()->first == 1 ? 1 : 0;
  std::vector<std::string> ordered;
  for (int64_t index = 0; index < std::ssize(ranks); ++index) {
    const int64_t number = are_ranks ? ranks[index] : start + index;
    const auto found = by_number.find(number);
    if (found == by_number.end()) {
      return absl::DataLossError(absl::StrCat(Quoted(Numbered(files.front()).With(place, number)),
                                              " is missing: ", counts));
    }
    ordered.push_back(found->second);
  }
  return ordered;
}

absl::Status CheckSeriesIsWhole(const std::vector<std::string>& files) {
  const std::string& first = files.front();
  const size_t of = first.rfind("-of-");
  int count = 0;
  if (of == std::string::npos || of < 6 || first[of - 6] != '-' ||
      !absl::SimpleAtoi(first.substr(of + 4, 5), &count) || std::ssize(files) >= count) {
    return absl::OkStatus();
  }
  for (int number = 1; number <= count; ++number) {
    const std::string file =
        absl::StrFormat("%s%05d%s", first.substr(0, of - 5), number, first.substr(of));
    if (std::ranges::count(files, file) == 0)
      return absl::DataLossError(Quoted(file) + " is missing");
  }
  return absl::OkStatus();
}

std::optional<std::string> FindGap(const std::vector<std::string>& files, int first) {
  const size_t name_start = files.front().rfind('/') + 1;
  std::set<int> numbers;
  for (const std::string& file : files) {
    const Numbered name(file.substr(name_start));
    if (int number = 0; !name.numbers.empty() && absl::SimpleAtoi(name.numbers[0], &number))
      numbers.insert(number);
  }
  while (numbers.contains(first)) ++first;
  if (numbers.empty() || first > *numbers.rbegin()) return std::nullopt;
  return files.front().substr(0, name_start) +
         Numbered(files.front().substr(name_start)).With(0, first);
}

}  // namespace dtensor::checkpoint
