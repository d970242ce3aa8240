#include "dtensor/dtensor/ops/internal/signature.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/base/text.h"

namespace dtensor::ops {
namespace {

// Letters are their own labels, and the leading dims follow, from the last one back.
constexpr int kFirstLeadingLabel = 128;

class SignatureReader {
 public:
  SignatureReader(const ShardingRule& rule, absl::Span<const DTensor> tensors, Signature& signature)
      : rule_(rule), tensors_(tensors), signature_(signature) {}

  void Read() {
    std::string text = rule_.dims;
    std::erase(text, ' ');
    const std::vector<std::string_view> sides = absl::StrSplit(text, "->");
    if (sides.size() != 2) FailRule("needs one \"->\"");
    const std::vector<std::string_view> inputs = absl::StrSplit(sides[0], ',');
    const std::vector<std::string_view> outputs = absl::StrSplit(sides[1], ',');
    CheckCounts(std::ssize(inputs), std::ssize(outputs));
    signature_.labels.resize(kFirstLeadingLabel + kMaxDims);
    for (size_t i = 0; i < inputs.size(); ++i)
      signature_.inputs.push_back(Labelled(inputs[i], tensors_[i].shape()));
    for (const Signature::Operand& input : signature_.inputs) Measure(input);
    for (size_t i = 0; i < outputs.size(); ++i) {
      signature_.outputs.push_back(
          Labelled(outputs[i], rule_.shapes.empty() ? ShapeOf(outputs[i]) : rule_.shapes[i]));
      Measure(signature_.outputs.back());
    }
    for (int label = 0; label < kFirstLeadingLabel; ++label) {
      signature_.labels[label].is_whole = Lists(rule_.whole, label);
      signature_.labels[label].is_contiguous = Lists(rule_.contiguous, label);
    }
    for (Signature::Operand& input : signature_.inputs) Finish(input);
    for (Signature::Operand& output : signature_.outputs) Finish(output);
  }

 private:
  static bool Lists(const std::string& letters, int label) {
    return label < kFirstLeadingLabel &&
           letters.find(static_cast<char>(label)) != std::string::npos;
  }

  [[noreturn]] void FailRule(std::string_view why) const {
    ThrowInvalid("the rule ", Quoted(rule_.dims), " ", why);
  }

  [[noreturn]] void FailShapes(std::string_view why) const {
    const auto shape = [](std::string* out, const DTensor& x) {
      absl::StrAppend(out, "[", ShapeToString(x.shape()), "]");
    };
    ThrowInvalid("the shapes ", absl::StrJoin(tensors_, ", ", shape), " ", why);
  }

  void CheckCounts(int64_t inputs, int64_t outputs) const {
    if (inputs != std::ssize(tensors_)) {
      FailRule(
          absl::StrCat("has ", Counted(inputs, "input"), ", and the call has ", tensors_.size()));
    }
    if (!rule_.shapes.empty() && std::ssize(rule_.shapes) != outputs)
      FailRule("needs one shape for each output");
    if (rule_.added >= inputs) FailRule("adds an input that doesn't exist");
    for (const ShardingRule::Inputs& set : rule_.linear_in) {
      for (const int input : set) {
        if (input < 0 || input >= inputs) FailRule("is linear in an input that doesn't exist");
      }
    }
  }

  Signature::Operand Labelled(std::string_view letters, const Shape& shape) {
    const bool has_leading = absl::ConsumePrefix(&letters, "...");
    const int leading = static_cast<int>(std::ssize(shape) - std::ssize(letters));
    OrThrow(CheckShape(shape));
    Signature::Operand operand{shape};
    for (int dim = 0; dim < leading; ++dim)
      operand.dims.push_back({kFirstLeadingLabel + leading - 1 - dim});
    for (const char letter : letters) {
      const bool is_label = absl::ascii_isalpha(letter);
      if (!is_label && letter != '_' && letter != '1')
        FailRule("may have only letters, _, 1 and a leading ...");
      if (is_label && operand.Find(letter) >= 0) FailRule("repeats a letter in one operand");
      operand.dims.push_back({is_label ? letter : Signature::Dim::kNeverCut});
    }
    if (leading < 0 || (leading > 0 && !has_leading))
      FailShapes(absl::StrCat("don't have the dims of ", rule_.dims));
    most_leading_ = std::max(most_leading_, leading);
    return operand;
  }

  void Measure(const Signature::Operand& operand) {
    for (size_t dim = 0; dim < operand.dims.size(); ++dim) {
      const int label = operand.dims[dim].label;
      if (label == Signature::Dim::kNeverCut) continue;
      const int64_t size = operand.shape[dim];
      int64_t& length = signature_.labels[label].length;
      const bool is_leading = label >= kFirstLeadingLabel;
      if (length < 0 || (is_leading && length == 1)) {
        length = size;
      } else if (Lists(rule_.grouped, label) && length != 0 && size != 0) {
        length = std::gcd(length, size);
      } else if (size != length && !is_leading) {
        FailShapes(
            absl::StrFormat("don't fit %s: %c is both %d and %d", rule_.dims, label, length, size));
      } else if (size != length && size != 1) {
        FailShapes(absl::StrCat("don't broadcast: ", length, " meets ", size));
      }
    }
  }

  Shape ShapeOf(std::string_view letters) const {
    Shape shape;
    if (absl::ConsumePrefix(&letters, "...")) {
      for (int i = most_leading_; i-- > 0;)
        shape.push_back(signature_.labels[kFirstLeadingLabel + i].length);
    }
    for (const char letter : letters) {
      const bool is_known = absl::ascii_isalpha(letter) && !Lists(rule_.grouped, letter);
      shape.push_back(letter == '1' ? 1 : is_known ? signature_.labels[letter].length : -1);
      if (shape.back() < 0)
        FailRule(absl::StrFormat("doesn't give the size of %c; add shapes", letter));
    }
    return shape;
  }

  void Finish(Signature::Operand& operand) const {
    for (size_t i = 0; i < operand.dims.size(); ++i) {
      Signature::Dim& dim = operand.dims[i];
      if (dim.label == Signature::Dim::kNeverCut) continue;
      const Signature::Label& label = signature_.labels[dim.label];
      if (label.is_whole || (dim.label >= kFirstLeadingLabel && operand.shape[i] != label.length)) {
        dim.label = Signature::Dim::kNeverCut;
      } else if (label.length > 0) {
        dim.multiple = operand.shape[i] / label.length;
      }
    }
  }

  const ShardingRule& rule_;
  const absl::Span<const DTensor> tensors_;
  Signature& signature_;
  int most_leading_ = 0;
};

}  // namespace

int Signature::Operand::Find(int label) const {
  const auto found = std::ranges::find(dims, label, &Dim::label);
  return found == dims.end() ? -1 : static_cast<int>(found - dims.begin());
}

Signature::Signature(const ShardingRule& rule, absl::Span<const DTensor> tensors) {
  SignatureReader(rule, tensors, *this).Read();
}

std::string Letters(int count) { return std::string("abcdefghijklmnopqrstuvwxyzABCDEF", count); }

}  // namespace dtensor::ops
