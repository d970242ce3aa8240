#pragma once

#include <string>
#include <vector>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/nn/module.h"

// Values as one list: the positional tensors, and then the named ones.
namespace dtensor::nn {

inline std::vector<std::string> NamesOf(const Values& values) {
  return VectorOf(values.named, [](const auto& entry) { return entry.first; });
}

inline std::vector<DTensor> Flattened(const Values& values) {
  std::vector<DTensor> tensors = values.positional;
  for (const auto& [name, tensor] : values.named) tensors.push_back(tensor);
  return tensors;
}

inline Values Unflattened(absl::Span<const DTensor> tensors,
                          const std::vector<std::string>& names) {
  const size_t positional = tensors.size() - names.size();
  Values values({tensors.begin(), tensors.begin() + positional}, {});
  for (size_t i = 0; i < names.size(); ++i) values.named.emplace(names[i], tensors[positional + i]);
  return values;
}

template <typename Change>
Values EachChanged(const Values& values, Change change) {
  std::vector<DTensor> tensors = Flattened(values);
  for (DTensor& tensor : tensors) tensor = change(tensor);
  return Unflattened(tensors, NamesOf(values));
}

}  // namespace dtensor::nn
