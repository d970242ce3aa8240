#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor::s3 {

// A reply of S3: the texts under its root, and its records, each with texts of its own.
struct Xml {
  // Elements with a name in `record_names` are records.
  static absl::StatusOr<Xml> Parse(std::string_view text,
                                   std::initializer_list<std::string_view> record_names = {});

  // Empty if there is none.
  std::string operator[](const std::string& name) const {
    const auto found = texts.find(name);
    return found != texts.end() ? found->second : "";
  }

  std::map<std::string, std::string> texts;
  std::vector<Xml> records;
};

}  // namespace dtensor::s3
