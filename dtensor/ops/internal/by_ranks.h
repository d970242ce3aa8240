#pragma once

#include <list>

#include "dtensor/placement/layout.h"

namespace dtensor::autograd {

// A T for each set of ranks that moves tensors together, in the order of their first use. What a
// rank puts off or batches for one set must not depend on the others, which its peers may know
// nothing of.
template <typename T>
class ByRanks {
 public:
  struct Entry {
    Layout from;
    Layout to;
    T value = {};
  };

  T& Of(const Layout& from, const Layout& to) {
    for (Entry& entry : entries_) {
      if (entry.from.ranks() == from.ranks() && entry.to.ranks() == to.ranks()) return entry.value;
    }
    return entries_.emplace_back(from, to).value;
  }

  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }

 private:
  std::list<Entry> entries_;
};

}  // namespace dtensor::autograd
