#include <fnmatch.h>

#include <random>
#include <regex>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/base/name_pattern.h"
#include "dtensor/base/text.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

std::string RandomText(std::mt19937& random, std::vector<std::string> pieces) {
  std::string text;
  for (size_t count = random() % 7; count > 0; --count) text += pieces[random() % pieces.size()];
  return text;
}

bool EachPartMatches(absl::Span<const std::string> globs, absl::Span<const std::string> parts) {
  if (globs.empty()) return parts.empty();
  if (globs[0] == "**" && EachPartMatches(globs.subspan(1), parts)) return true;
  return !parts.empty() && fnmatch(globs[0].c_str(), parts[0].c_str(), 0) == 0 &&
         EachPartMatches(globs.subspan(globs[0] == "**" ? 0 : 1), parts.subspan(1));
}

TEST(NamePattern, GlobsMatchAsTheCLibraryHasThem) {
  const auto parts_of = [](const std::string& text) -> std::vector<std::string> {
    if (text.empty()) return {};
    return absl::StrSplit(text, '.');
  };
  int matches = 0;
  for (int seed = 0; seed < 6000; seed += kSweepStride) {
    std::mt19937 random(seed);
    const std::string glob = RandomText(random, {"a", "1", ".", "*", "*", "**.", ".**", "?", "[a1]",
                                                 "[!a]", "[]a]", "[[:digit:]]", "\\*", "]"}) +
                             std::array{"", "", "", "[", "\\"}[seed % 5];
    const NamePattern whole = NamePattern::Glob(glob), by_parts = NamePattern::GlobOfParts(glob);
    for (int i = 0; i < 30; ++i) {
      const std::string name = RandomText(random, {"a", "a", "1", ".", ".", "*", "[", "]"});
      ASSERT_EQ(whole.Matches(name), fnmatch(glob.c_str(), name.c_str(), 0) == 0)
          << glob << " " << name;
      ASSERT_EQ(by_parts.Matches(name), EachPartMatches(parts_of(glob), parts_of(name)))
          << glob << " " << name;
      matches += by_parts.Matches(name) ? 1 : 0;
    }
  }
  EXPECT_GT(matches, 100);
}

TEST(NamePattern, CapturesAsALazyRegularExpression) {
  for (int seed = 0; seed < 1000; seed += kSweepStride) {
    std::mt19937 random(seed);
    std::string text, expression;
    std::vector<std::string> keys;
    int stars = 0;
    for (const char letter : RandomText(random, {"a", "b", "*", "{"})) {
      const std::string key =
          letter == '*' ? absl::StrCat("*", ++stars) : absl::StrCat("{x", keys.size(), "}");
      text += letter == '{' ? key : std::string(1, letter);
      expression += letter == '*' ? "(.*?)" : letter == '{' ? "(.+?)" : std::string(1, letter);
      if (letter == '*' || letter == '{') keys.push_back(key);
    }
    const NamePattern pattern = *NamePattern::Parse(text);
    const std::regex reference(expression);
    for (int i = 0; i < 20; ++i) {
      const std::string name = RandomText(random, {"a", "b", "."});
      const std::optional<NamePattern::Captures> captures = pattern.Match(name);
      std::smatch groups;
      ASSERT_EQ(captures.has_value(), std::regex_match(name, groups, reference))
          << text << " " << name;
      ASSERT_EQ(pattern.Matches(name), captures.has_value());
      if (!captures) continue;
      for (size_t at = 0; at < keys.size(); ++at)
        EXPECT_EQ(captures->at(keys[at]), groups[at + 1].str());
      EXPECT_EQ(pattern.Fill(*captures), name);
    }
  }
  EXPECT_TRUE(NamePattern::Parse("{n}.{n}[0]")->Matches("7.7[0]"));
  EXPECT_FALSE(NamePattern::Parse("{n}.{n}")->Matches("7.8"));
}

TEST(Json, IsReadFromUtf16OfEitherByteOrder) {
  const auto bytes_of = [](std::u16string_view text, int high) {
    std::string bytes(2 * text.size(), 0);
    for (size_t i = 0; i < bytes.size(); ++i)
      bytes[i] = static_cast<char>(text[i / 2] >> (static_cast<int>(i % 2) == high ? 8 : 0));
    return bytes;
  };
  for (const int high : {0, 1}) {
    for (const char* added : {"", "\n"})
      EXPECT_EQ(
          *JsonValue::Parse(bytes_of(u"\ufeff\"\u00e9\U0001f600\"\r\n", high) + added)->AsString(),
          "\u00e9\U0001f600");
    EXPECT_TRUE(FailsWith(JsonValue::Parse(bytes_of(u"\ufeff\"\xd800\"", high)),
                          "byte 4 is not valid UTF-16"));
  }
}

TEST(ThreadPool, RunsEachTaskOnce) {
  ThreadPool pool(3);
  for (int round = 0; round < 2000; ++round) {
    const int count = std::array{0, 1, 2, 50, 3}[round % 5];
    // Long enough for the threads to fall asleep.
    if (round % 401 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::vector<int> runs(count);
    pool.ParallelFor(count, [&](int64_t task) { ++runs[task]; });
    EXPECT_EQ(runs, std::vector<int>(count, 1));
  }
}

TEST(Text, SizesAreReadAndWritten) {
  EXPECT_EQ(*ParseBytes("256MiB"), 256 << 20);
  EXPECT_EQ(*ParseBytes("1.5 GB"), 1'500'000'000);
  EXPECT_EQ(*ParseBytes("2g"), int64_t{2} << 30);
  EXPECT_EQ(*ParseBytes("4096"), 4096);
  for (const char* text : {"", "MiB", "-1", "1 parsec", "1.2.3"}) {
    EXPECT_TRUE(FailsWith(ParseBytes(text), "like 256MiB")) << text;
  }
  EXPECT_TRUE(FailsWith(ParseBytes("99999999TiB"), "overflows"));
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 << 19), "1.5 MiB");
  EXPECT_EQ(FormatSeconds(0.00123), "1.23 ms");
}

TEST(Text, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(Escaped("poids.é中🙂"), "poids.é中🙂");
  EXPECT_EQ(Escaped("a\n\x1b[2J\xff\xc2\x9b\xe4\xb8"), R"(a\x0a\x1b[2J\xff\xc2\x9b\xe4\xb8)");
}

}  // namespace
}  // namespace dtensor::testing
