#include <ostream>

#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/checkpoint_text.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"

namespace dtensor::cli {

absl::Status VerifyCommand(const Arguments& arguments, const Streams& streams) {
  ProgressBar bar(streams.err, streams.err_is_terminal);
  DT_ASSIGN_OR_RETURN(const StreamingOptions options, ReadStreamingOptions(arguments, bar));
  const absl::StatusOr<Checkpoint> checkpoint =
      Checkpoint::Open(arguments.paths[0], ReadOpenOptions(arguments));
  if (checkpoint.ok() && checkpoint->CheckWhole().ok()) PrintWarnings(*checkpoint, streams.err);
  absl::Status status = checkpoint.ok() ? checkpoint->Verify(options) : checkpoint.status();
  bar.Clear();
  if (arguments.json && !absl::IsInvalidArgument(status)) {
    JsonWriter json(streams.out);
    json.BeginObject().Field("verified", status.ok());
    if (status.ok()) {
      json.Field("format", checkpoint->format())
          .Field("tensors", std::ssize(checkpoint->entries()));
      json.Field("bytes", BytesOf(*checkpoint)).Field("has_checksums", checkpoint->HasChecksums());
    } else {
      json.Field("error", status.message());
    }
    json.End().Finish();
  } else if (status.ok()) {
    PrintLine("verified",
              absl::StrCat("yes: ", Summarise(*checkpoint), " (", checkpoint->format(), ")"),
              streams.out);
    PrintLine("checksums",
              checkpoint->HasChecksums()
                  ? "all match"
                  : "none are stored, so changed values would not be noticed",
              streams.out);
  }
  return status;
}

}  // namespace dtensor::cli
