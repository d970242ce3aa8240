#include "dtensor/cli/checkpoint_text.h"

#include <limits>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/checkpoint_options.h"

namespace dtensor::cli {

int64_t BytesOf(const Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const Checkpoint::Entry& entry : checkpoint.entries()) {
    if (__builtin_add_overflow(bytes, entry.bytes, &bytes))
      return std::numeric_limits<int64_t>::max();
  }
  return bytes;
}

std::string Summarise(const Checkpoint& checkpoint) {
  return absl::StrCat(Counted(std::ssize(checkpoint.entries()), "tensor"), ", ",
                      FormatBytes(BytesOf(checkpoint)));
}

void PrintWarnings(const Checkpoint& checkpoint, std::ostream& err) {
  for (const std::string& warning : checkpoint.warnings()) PrintWarning(warning, err);
  if (const absl::Status whole = checkpoint.CheckWhole(); !whole.ok())
    PrintWarning(std::string(whole.message()), err);
}

}  // namespace dtensor::cli
