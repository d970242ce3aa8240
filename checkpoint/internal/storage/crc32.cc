#include "dtensor/checkpoint/internal/storage/crc32.h"

#include <libdeflate.h>

#include <array>

namespace dtensor::checkpoint {
namespace {

// Polynomials over GF(2), modulo the CRC's, with the coefficient of x^0 in the top bit.
constexpr uint32_t kOne = 0x80000000;
constexpr uint32_t kModulus = 0xedb88320;

constexpr uint32_t Multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    product ^= b & -(a >> 31);
    b = b >> 1 ^ (kModulus & -(b & 1));
  }
  return product;
}

// [i][n] is the factor that n * 256^i zero bytes apply.
constexpr auto kZeroFactors = [] {
  std::array<std::array<uint32_t, 256>, 8> factors{};
  uint32_t step = kOne >> 8;
  for (auto& row : factors) {
    row[0] = kOne;
    for (size_t n = 1; n < row.size(); ++n) row[n] = Multiply(row[n - 1], step);
    step = Multiply(row.back(), step);
  }
  return factors;
}();

uint32_t AppendZeros(uint32_t state, uint64_t bytes) {
  for (size_t digit = 0; bytes != 0; ++digit, bytes >>= 8) {
    state = Multiply(kZeroFactors[digit][bytes & 255], state);
  }
  return state;
}

}  // namespace

uint32_t Crc32(std::string_view bytes) { return libdeflate_crc32(0, bytes.data(), bytes.size()); }

uint32_t CrcShare(const void* part, int64_t bytes, int64_t bytes_after) {
  // The two inversions undo the standard's own, which are not linear.
  return AppendZeros(~libdeflate_crc32(~0u, part, bytes), bytes_after);
}

uint32_t CrcOfZeros(int64_t bytes) { return ~AppendZeros(~0u, bytes); }

}  // namespace dtensor::checkpoint
