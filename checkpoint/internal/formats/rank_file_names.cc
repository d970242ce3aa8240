#include "dtensor/checkpoint/internal/formats/rank_file_names.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/file.h"

namespace dtensor::checkpoint {
namespace {

namespace fs = std::filesystem;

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

  // The first number that follows one of these, and any separators.
  std::optional<size_t> PlaceAfter(std::initializer_list<std::string_view> endings) const {
    for (size_t place = 0; place < numbers.size(); ++place) {
      const std::string word =
          "_" + words[place].substr(0, words[place].find_last_not_of("_-.") + 1);
      for (const std::string_view ending : endings) {
        if (absl::EndsWithIgnoreCase(word, ending)) return place;
      }
    }
    return std::nullopt;
  }
  std::optional<size_t> PlaceOfRank() const {
    if (IsMetas()) return 0;
    return PlaceAfter({"_rank", "-rank", ".rank", "prank", "localrank", "globalrank"});
  }
  bool IsMetas() const {
    return words[0] == "consolidated." && !numbers.empty() && numbers[0].size() == 2;
  }

  // -1 if it is too large to count anything.
  int64_t NumberAt(size_t place) const {
    int number = 0;
    return absl::SimpleAtoi(numbers[place], &number) ? number : -1;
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

absl::Status NotAmongThem(const fs::path& path) {
  return absl::DataLossError(
      Quoted(path.string()) +
      (PathExists(path) ? " is missing from what is read; name the folder that has them all"
                        : " is missing"));
}

// For "00001-of-00003", and for "world_size_4_rank_0".
absl::Status CheckCountInNames(const std::set<fs::path>& files) {
  const Numbered first(files.begin()->filename().string());
  std::optional<size_t> count = first.PlaceAfter({"world_size", "worldsize"});
  std::optional<size_t> place = first.PlaceOfRank();
  int64_t number = 0;
  if (!count || !place) {
    count = first.PlaceAfter({"-of", "_of"});
    if (count.value_or(0) == 0 || first.words[*count].size() > 4) return absl::OkStatus();
    place = *count - 1;
    number = first.NumberAt(*place) == 0 ? 0 : 1;
  }
  std::set<int64_t> numbers;
  for (const fs::path& file : files) {
    const Numbered name(file.filename().string());
    if (name.words != first.words) continue;
    if (name.numbers[*count] != first.numbers[*count]) {
      return Damaged(Quoted(files.begin()->string()), " and ", Quoted(file.string()),
                     " are not of one save");
    }
    numbers.insert(name.NumberAt(*place));
  }
  for (const int64_t end = number + first.NumberAt(*count); number < end; ++number) {
    if (!numbers.contains(number))
      return NotAmongThem(files.begin()->parent_path() / first.With(*place, number));
  }
  return absl::OkStatus();
}

// `paths` are files, or their folders.
absl::Status CheckOtherRanks(const std::set<fs::path>& paths, bool has_layout) {
  const fs::path folder = paths.begin()->parent_path();
  const Numbered first(paths.begin()->filename().string());
  const std::optional<size_t> place = first.PlaceOfRank();
  if (!place) return absl::OkStatus();
  std::set<int64_t> numbers;
  std::optional<fs::path> unread;
  for (const fs::path& entry : EntriesOf(folder.empty() ? "." : folder)) {
    const Numbered name(entry.filename().string());
    // The numbers before the rank's are a step's, or the like.
    if (name.words != first.words ||
        !std::equal(&name.numbers[0], &name.numbers[*place], first.numbers.begin())) {
      continue;
    }
    numbers.insert(name.NumberAt(*place));
    if (!unread && !paths.contains(folder / entry.filename())) unread = folder / entry.filename();
  }
  // A rank in a name may be a LoRA's, which never counts from 0.
  const bool counts_from_0 =
      numbers.contains(0) || first.PlaceAfter({"mp_rank", "tp_rank", "pp_rank"}) ||
      first.IsMetas() ||
      (!has_layout && paths.begin()->has_extension() && first.words[0].starts_with("rank"));
  if (!counts_from_0 || numbers.empty()) return absl::OkStatus();
  if (unread) return NotAmongThem(*unread);
  for (int64_t number = 0; number < *numbers.rbegin() && !(has_layout && numbers.contains(0));
       ++number) {
    if (!numbers.contains(number)) return NotAmongThem(folder / first.With(*place, number));
  }
  return absl::OkStatus();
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
    if (found == by_number.end())
      return Damaged(Quoted(Numbered(files.front()).With(place, number)), " is missing: ", counts);
    ordered.push_back(found->second);
  }
  return ordered;
}

absl::StatusOr<std::vector<std::string>> SortRankFiles(std::vector<std::string> files) {
  for (const std::string& file : files) {
    if (Numbered(file).words != Numbered(files.front()).words)
      return FindVaryingNumber({files.front(), file}).status();
  }
  std::ranges::sort(files, [](auto& a, auto& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return files;
}

bool NamesARank(const std::string& name) { return Numbered(name).PlaceOfRank().has_value(); }

absl::Status CheckNamesShowNoMore(const std::vector<std::string>& files, bool has_layout) {
  std::set<fs::path> read;
  std::set<fs::path> folders;
  for (const std::string& file : files) {
    read.insert(file);
    // A folder with a config is a model's, whose name may give a LoRA's rank.
    const fs::path folder = fs::path(NormalPath(file)).parent_path();
    if (absl::StrContains(folder.filename().string(), "p_rank") ||
        !(PathExists(folder / "config.json") || PathExists(folder / "adapter_config.json"))) {
      folders.insert(folder);
    }
  }
  DT_RETURN_IF_ERROR(CheckCountInNames(read));
  DT_RETURN_IF_ERROR(CheckOtherRanks(read, has_layout));
  return folders.empty() ? absl::OkStatus() : CheckOtherRanks(folders, has_layout);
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
