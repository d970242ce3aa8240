// libFuzzer's entry points, for tools/fuzz.sh. It fuzzes the parser $PARSER, in the folder $WORK.

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "dtensor/testing/fuzz/parsers.h"

namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : throw std::runtime_error(std::string(name) + " is not set");
}

const dtensor::testing::FuzzedParser& Chosen() {
  for (const dtensor::testing::FuzzedParser& parser : dtensor::testing::FuzzedParsers()) {
    if (parser.name == Variable("PARSER")) return parser;
  }
  throw std::runtime_error("there is no parser " + Variable("PARSER"));
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  int number = 0;
  for (const std::string& seed : Chosen().seeds())
    std::ofstream(Variable("WORK") + "/corpus/seed-" + std::to_string(number++), std::ios::binary)
        << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const dtensor::testing::FuzzedParser& parser = Chosen();
  static const std::string folder = Variable("WORK");
  parser.run({reinterpret_cast<const char*>(data), size}, folder);
  return 0;
}
