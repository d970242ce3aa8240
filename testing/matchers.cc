#include "dtensor/testing/matchers.h"

#include <filesystem>
#include <fstream>
#include <sstream>

namespace dtensor::testing {

::testing::AssertionResult Succeeds(const absl::Status& status) {
  return status.ok() ? ::testing::AssertionSuccess()
                     : ::testing::AssertionFailure() << status.ToString();
}

::testing::AssertionResult FailsWith(const absl::Status& status, std::string_view words) {
  if (status.ok()) {
    return ::testing::AssertionFailure()
           << "it succeeded, instead of failing with '" << words << "'";
  }
  if (status.message().find('\n') != std::string_view::npos) {
    return ::testing::AssertionFailure() << "not one line: " << status.message();
  }
  return Contains(status.message(), words);
}

::testing::AssertionResult Contains(std::string_view text, std::string_view words) {
  if (text.find(words) != std::string_view::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "'" << words << "' is not in: " << text;
}

std::string TempPath(std::string_view name) {
  const auto folder = std::filesystem::path(::testing::TempDir()) /
                      ::testing::UnitTest::GetInstance()->current_test_info()->name();
  std::filesystem::create_directories(folder);
  return folder / name;
}

std::string WriteTempFile(std::string_view name, std::string_view contents) {
  std::string path = TempPath(name);
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

std::string ReadWholeFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  EXPECT_TRUE(file.is_open()) << path;
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

}  // namespace dtensor::testing
