#pragma once

#include <string>
#include <string_view>
#include <vector>

// Every parser that we wrote, behind one signature, for the seeded test and for libFuzzer.
namespace dtensor::testing {

struct FuzzedParser {
  std::string_view name;
  // Valid inputs. It reads testing/golden, so run it from the root.
  std::vector<std::string> (*seeds)();
  // Returns whether the input was accepted. It throws std::logic_error if an error isn't one clean
  // line, or if what was accepted doesn't hold together. It may write in `folder`.
  bool (*run)(std::string_view input, const std::string& folder);
};

const std::vector<FuzzedParser>& FuzzedParsers();

}  // namespace dtensor::testing
