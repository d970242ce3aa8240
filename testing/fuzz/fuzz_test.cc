// A short, seeded run of every parser on changed inputs. ./dev fuzz does the long one.

#include <random>

#include "dtensor/base/text.h"
#include "dtensor/testing/fuzz/parsers.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

void Mutate(std::string& input, const std::string& other, std::mt19937& random) {
  constexpr std::string_view kExtremes[] = {
      "0", "-1", "2147483648", "9223372036854775807", "1e99", "\xff\xff\xff\xff", "\x1b"};
  const size_t at = random() % (input.size() + 1), length = 1 + random() % 8;
  const size_t digit = input.find_first_of("0123456789", at);
  const std::string_view extreme = kExtremes[random() % std::size(kExtremes)];
  switch (random() % 6) {
    case 0:
      input.replace(at, 1, 1, static_cast<char>(random()));
      break;
    case 1:
      input.erase(at, length);
      break;
    case 2:
      input.insert(at, other.substr(random() % other.size(), 4 * length));
      break;
    case 3:
      input.replace(at, extreme.size(), extreme);
      break;
    case 4:
      if (digit != std::string::npos) input.replace(digit, 1, extreme);
      break;
    default:
      if (digit != std::string::npos) input[digit] = static_cast<char>('0' + random() % 10);
  }
}

TEST(Parsers, AcceptOrCleanlyRefuseChangedInputs) {
  for (const FuzzedParser& parser : FuzzedParsers()) {
    SCOPED_TRACE(parser.name);
    const std::string folder = TempPath(parser.name);
    const std::vector<std::string> seeds = parser.seeds();
    EXPECT_TRUE(parser.run(seeds[0], folder));
    std::mt19937 random(parser.name.size());
    int outcomes[2] = {};
    for (int round = 0; round < 4000; round += kSweepStride) {
      std::string input = seeds[random() % seeds.size()];
      for (int changes = 1 + round % 3; changes > 0; --changes)
        Mutate(input, seeds[random() % seeds.size()], random);
      ASSERT_NO_THROW(++outcomes[parser.run(input, folder)]) << Quoted(input);
    }
    EXPECT_GT(outcomes[0], 0);
    EXPECT_GT(outcomes[1], 0);
  }
}

}  // namespace
}  // namespace dtensor::testing
