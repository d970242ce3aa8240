#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "dtensor/mesh/hosts.h"
#include "dtensor/placement/layout.h"

namespace dtensor::testing {

// Throws if it can't be read.
Layout L(std::string_view text);

// Every layout of `mesh` for `ndim` dims: each axis R, S(d) or one of `reductions`, in every cut
// order that makes a difference.
std::vector<Layout> EveryLayout(std::string_view mesh, int ndim,
                                const std::vector<Reduction>& reductions);

// A tensor and two layouts of it.
struct Move {
  std::string ToString() const;

  Shape shape;
  Layout from;
  Layout to;
};

// Seeded random layouts of every kind.
class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed) {}

  // From 0 to limit - 1.
  int Below(int64_t limit) { return static_cast<int>(random_() % limit); }
  bool OneIn(int chances) { return Below(chances) == 0; }

  // Small and awkward: scalars, and sizes of 0 and 1, come up often.
  Shape RandomShape();
  // It fits `shape`, on some of ranks 0 to `world_size` - 1.
  Layout RandomLayout(DimsView shape, int world_size);
  // Half the time, both layouts are on one mesh.
  Move RandomMove(int world_size);
  Hosts RandomHosts(int world_size);

 private:
  std::vector<int> RandomRanks(int count, int world_size);
  std::vector<int64_t> RandomSizes(int64_t total, int64_t count);
  DeviceMesh RandomMesh(int world_size);
  Shard RandomShard(int dim, int64_t length, int64_t ranks);
  Layout RandomPlacements(const DeviceMesh& mesh, DimsView shape, Reduction reduction);
  EnumerableSpec RandomBoxes(DimsView shape, const std::vector<int>& ranks);

  std::mt19937_64 random_;
};

}  // namespace dtensor::testing
