#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/formats/file_entry.h"

// What the readers of a file for each rank share.
namespace dtensor::checkpoint {

// Tells which ranks' files are links to one file, whose bytes need be read only once.
class Links {
 public:
  // For the file that the store got last.
  absl::Status Add(int rank, const ExtentStore& store);
  bool IsRepeat(int rank, const BoundLayout& layout) const;

 private:
  std::map<File::Version, int> first_rank_;
  std::map<int, int> same_as_;
};

// Gives `item` this layout, its shape and its values. `parts` are in the order of the mesh.
absl::Status AssembleFromRanks(Item& item, const BoundLayout& layout, std::vector<Part> parts,
                               const Links& links, const ExtentStore& store, PartMaps& maps);

// Sorted.
std::vector<int> RanksOf(const std::map<std::string, BoundLayout>& layouts);

}  // namespace dtensor::checkpoint
