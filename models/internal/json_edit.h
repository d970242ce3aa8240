#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dtensor::models {

// Sets the member at `keys` of a JSON object to `value`, which is JSON, or removes it. The objects
// around it must exist. All other text stays as it is: a JSON library would lose the order of the
// keys, and Python's Infinity and NaN.
void SetJsonMember(std::string& text, const std::vector<std::string>& keys,
                   const std::optional<std::string>& value);

}  // namespace dtensor::models
