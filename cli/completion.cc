#include "dtensor/cli/completion.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/tensor/dtype.h"

namespace dtensor::cli {
namespace {

// The options that take one of a few words.
std::vector<std::pair<std::string, std::string>> OptionChoices() {
  const auto name_of = [](std::string* out, DType dtype) { absl::StrAppend(out, ToString(dtype)); };
  return {{"backend", "shm threads ucx mpi nccl"},
          {"format", "ranks hf dcp"},
          {"dtype", absl::StrJoin(kAllDTypes, " ", name_of)}};
}

// Where it offers nothing, the shell offers file names.
std::string BashScript(const std::vector<CommandWords>& commands) {
  std::string names, cases;
  for (const auto& [option, choices] : OptionChoices())
    absl::StrAppend(&cases, "    *,--", option, ",*) offered='", choices, "' ;;\n");
  for (const CommandWords& command : commands) {
    absl::StrAppend(&names, command.name, " ");
    absl::StrAppend(&cases, "    ", command.name, ",*,-*) offered='--",
                    absl::StrJoin(command.options, " --"), "' ;;\n");
  }
  return absl::StrCat(
      "_dtensor() {\n"
      "  local word=${COMP_WORDS[COMP_CWORD]} offered=\n"
      "  case ${COMP_WORDS[1]},${COMP_WORDS[COMP_CWORD - 1]},$word in\n",
      cases,
      "  esac\n"
      "  ((COMP_CWORD > 1)) || offered='",
      names,
      "--help --version'\n"
      "  COMPREPLY=($(compgen -W \"$offered\" -- \"$word\"))\n"
      "}\n"
      "complete -o default -F _dtensor dtensor\n");
}

std::string FishScript(const std::vector<CommandWords>& commands) {
  std::string script = "complete -c dtensor -n __fish_use_subcommand -l help -l version\n";
  for (const CommandWords& command : commands) {
    absl::StrAppend(&script, "complete -c dtensor -n __fish_use_subcommand -f -a ", command.name,
                    " -d '", absl::StrReplaceAll(command.description, {{"'", "\\'"}}), "'\n");
    absl::StrAppend(&script, "complete -c dtensor -n '__fish_seen_subcommand_from ", command.name,
                    "' -l ", absl::StrJoin(command.options, " -l "), "\n");
  }
  for (const auto& [option, choices] : OptionChoices())
    absl::StrAppend(&script, "complete -c dtensor -n '__fish_prev_arg_in --", option, "' -f -a '",
                    choices, "'\n");
  return script;
}

}  // namespace

absl::StatusOr<std::string> CompletionScript(std::string_view shell,
                                             const std::vector<CommandWords>& commands) {
  if (shell == "bash") return BashScript(commands);
  if (shell == "zsh") return "autoload -U +X bashcompinit && bashcompinit\n" + BashScript(commands);
  if (shell == "fish") return FishScript(commands);
  return Invalid("there is no completion for ", Quoted(shell), "; use bash, zsh or fish");
}

}  // namespace dtensor::cli
