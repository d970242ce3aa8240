#include "dtensor/checkpoint/internal/storage/mismatch.h"

#include <cmath>
#include <cstring>

#include "dtensor/tensor/scalar.h"

namespace dtensor::checkpoint {
namespace {

// NaN stays, once it is met.
double Larger(double a, double b) { return std::isnan(b) || b > a ? b : a; }

}  // namespace

Mismatch Mismatch::Find(const Box& box, const StoredType& type, const std::byte* first,
                        const std::byte* second) {
  Mismatch found;
  const int64_t size = type.size();
  const int64_t count = box.volume();
  if (std::memcmp(first, second, count * size) == 0) return found;
  for (int64_t i = 0; i < count; ++i, first += size, second += size) {
    if (std::memcmp(first, second, size) == 0) continue;
    if (found.count++ == 0) found.first_index = box.IndexAt(i);
    if (!type.is_native()) continue;
    found.largest = Larger(found.largest, std::abs(Scalar::Load(type.dtype, first).ToDouble() -
                                                   Scalar::Load(type.dtype, second).ToDouble()));
  }
  return found;
}

void Mismatch::Merge(const Mismatch& other) {
  if (other.count == 0) return;
  if (count == 0 || other.first_index < first_index) first_index = other.first_index;
  count += other.count;
  largest = Larger(largest, other.largest);
}

}  // namespace dtensor::checkpoint
