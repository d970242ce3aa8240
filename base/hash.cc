#include "dtensor/base/hash.h"

#include <xxhash.h>

namespace dtensor {

Hasher& Hasher::AddBytes(std::string_view bytes) {
  return Add(XXH3_64bits(bytes.data(), bytes.size()));
}

}  // namespace dtensor
