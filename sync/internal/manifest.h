#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "dtensor/models/internal/stored_type.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/sync/internal/encoding.h"

namespace dtensor::sync {

// What a publisher leaves at the meeting place: all that a subscriber needs to plan and to connect.
struct Manifest {
  struct Rank {
    uint64_t host;
    // For UCX. Empty if the publisher meets only on its host.
    std::string address;
    // Its identity, if the rank sends through NCCL.
    std::string gpu = {};
  };
  struct Entry {
    std::string name;
    const models::StoredType* type;
    BoundLayout layout;
    // The first entry with the same memory. Only that one is in the snapshots.
    int holder;
  };

  // These two throw Error.
  static Manifest Decode(std::string_view bytes);
  static std::string_view IdIn(std::string_view bytes);
  std::string Encode() const;

  std::string SocketOf(int rank) const;

  // Random, so a publisher that was started again has another.
  std::string id;
  bool has_snapshots = true;
  // The text of the model's config, if it was given one.
  std::string config;
  std::vector<Rank> ranks;
  // Sorted by name.
  std::vector<Entry> tensors;
};

// Writes each distinct layout once, since a model has many tensors and few layouts.
class LayoutEncoder {
 public:
  void Write(const BoundLayout& layout, Encoder& to);

 private:
  std::multimap<uint64_t, std::pair<BoundLayout, int64_t>> written_;
};

class LayoutDecoder {
 public:
  BoundLayout Read(Decoder& from);

 private:
  std::vector<BoundLayout> read_;
};

// Throws Error if there is none.
const models::StoredType& TypeNamed(std::string_view name);

}  // namespace dtensor::sync
