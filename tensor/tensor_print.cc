#include <ostream>

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor {
namespace {

constexpr int64_t kMostShownWhole = 200;
constexpr int64_t kShownAtEachEnd = 3;

// Appends the part of `tensor` whose leading indices are `index`.
void AppendValues(const Tensor& tensor, Dims& index, std::string& text) {
  const int dim = static_cast<int>(index.size());
  if (dim == tensor.ndim()) return absl::StrAppend(&text, tensor.At(index).ToString());
  const std::string separator = dim + 1 == tensor.ndim() ? ", " : ",\n" + std::string(dim + 1, ' ');
  const int64_t size = tensor.shape()[dim];
  const bool shorten = tensor.num_elements() > kMostShownWhole && size > 2 * kShownAtEachEnd;
  text += '[';
  for (int64_t i = 0; i < size; ++i) {
    if (i > 0) text += separator;
    if (shorten && i == kShownAtEachEnd) {
      absl::StrAppend(&text, "...", separator);
      i = size - kShownAtEachEnd;
    }
    index.push_back(i);
    AppendValues(tensor, index, text);
    index.pop_back();
  }
  text += ']';
}

}  // namespace

std::string Tensor::ValuesToString() const {
  if (num_elements() == 0) return "[]";
  Dims index;
  std::string text;
  AppendValues(*this, index, text);
  return text;
}

std::string Tensor::ToString() const {
  return absl::StrCat(TypeToString(dtype_, shape_),
                      device().is_cpu() ? "" : " on " + device().ToString(),
                      ndim() > 1 ? "\n" : " ", ValuesToString());
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << tensor.ToString();
}

}  // namespace dtensor
