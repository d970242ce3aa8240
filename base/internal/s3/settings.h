#pragma once

#include <string>

namespace dtensor::s3 {

// Where requests go, by the AWS CLI's variables and its config file. The library finds the
// credentials.
struct Settings {
  static Settings Find();
  // It changes if any of the AWS variables does.
  static std::string Signature();

  std::string region;
  // Empty for Amazon's own.
  std::string endpoint;
  std::string ca_bundle;
  int attempts;
};

}  // namespace dtensor::s3
