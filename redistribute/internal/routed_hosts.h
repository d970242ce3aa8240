#pragma once

#include "dtensor/mesh/hosts.h"
#include "dtensor/placement/bound_layout.h"

namespace dtensor {

// The hosts as routing sees them. It sees one if there is one, and also if every rank has its own:
// there is then no way to keep traffic off the links.
struct RoutedHosts {
  RoutedHosts(const BoundLayout& from, const BoundLayout& to, const Hosts& real);

  bool every_rank_has_own_host;
  Hosts hosts;
  bool has_one_host;
};

}  // namespace dtensor
