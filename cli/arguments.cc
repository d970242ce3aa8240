#include "dtensor/cli/arguments.h"

#include <CLI/CLI.hpp>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/completion.h"
#include "dtensor/version.h"

namespace dtensor::cli {
namespace {

constexpr const char* kCommands =
    "show, plan, run, reshard, inspect, verify, diff, preset, publish, pull, launch or completion";
constexpr const char* kLayoutHelp =
    R"(A LAYOUT is short text like dp=2,tp=4:S(0),R, a JSON file, or JSON itself.
Placements are S(dim), R, P and P(sum|avg|max|min|prod), one per mesh axis.
A preset can stand for them, as in tp=4:llama; see dtensor preset.

)";
constexpr const char* kStatusHelp =
    "Exit status: 0 done, 1 failed or different, 2 bad input.\n\nExamples:";

// Unlike an optional that CLI11 fills, this tells an empty value from none.
void AddValue(CLI::App& command, const char* name, const char* placeholder, Arguments::Value& value,
              const char* help) {
  command
      .add_option_function<std::string>(
          name, [&value](const std::string& text) { value = text; }, help)
      ->type_name(placeholder);
}

void AddRequired(CLI::App& command, const char* name, std::string& value, const char* help) {
  command.add_option(name, value, help)->required()->type_name("");
}

CLI::App& AddCommand(CLI::App& app, Arguments& arguments, const char* name, const char* help,
                     std::initializer_list<const char*> examples) {
  CLI::App& command = *app.add_subcommand(name, help);
  std::string footer = absl::StrCat(command.get_name() != "preset" ? kLayoutHelp : "", kStatusHelp);
  for (const char* example : examples) absl::StrAppend(&footer, "\n  dtensor ", name, " ", example);
  command.footer(footer);
  command.add_flag("--json", arguments.json, "Print JSON");
  return command;
}

void AddConfig(CLI::App& command, Arguments& arguments) {
  AddValue(command, "--config", "PATH", arguments.config,
           "The model's config.json or params.json, its folder, or 'none' (default: the one beside "
           "the weights)");
}

void AddTransforms(CLI::App& command, Arguments& arguments) {
  // As a vector, CLI11 would split a JSON list at its commas.
  command
      .add_option_function<std::string>(
          "--transform",
          [&arguments](const std::string& text) { arguments.transforms.push_back(text); },
          "A preset's name, a JSON list or a file, applied before the layout; may be repeated")
      ->type_name("T")
      ->trigger_on_parse();
}

void AddTensors(CLI::App& command, Arguments& arguments) {
  AddValue(command, "--shape", "8x6", arguments.shape, "One tensor of this shape, or 'scalar'");
  AddValue(command, "--dtype", "DTYPE", arguments.dtype,
           "With --shape: f64 f32 (default) f16 bf16 e4m3 e5m2 i64 i32 i16 i8 u8 bool");
  AddValue(command, "--tensors", "CHECKPOINT", arguments.tensors,
           "Many tensors: a checkpoint, or a JSON list of names, shapes and dtypes");
  AddConfig(command, arguments);
  AddTransforms(command, arguments);
}

void AddMove(CLI::App& command, Arguments& arguments) {
  AddTensors(command, arguments);
  AddValue(command, "--from", "LAYOUT", arguments.from,
           "The source layout (default: a checkpoint's own)");
  AddValue(command, "--to", "LAYOUT", arguments.to, "The target layout");
  AddValue(command, "--ranks-per-host", "N", arguments.ranks_per_host,
           "Plan for hosts of N ranks each (default: one host)");
  AddValue(command, "--memory", "SIZE", arguments.memory,
           "What a rank may use beyond its source and result (default: 256MiB)");
}

void AddShow(CLI::App& app, Arguments& arguments) {
  CLI::App& show = AddCommand(app, arguments, "show", "Show who holds what",
                              {"'dp=2,tp=2:S(0),S(1)' --shape 8x6", "tp=4:llama --tensors llama"});
  AddTensors(show, arguments);
  AddRequired(show, "LAYOUT", arguments.layout, "The layout to show");
  AddValue(show, "--svg", "FILE", arguments.svg, "Also draw it to FILE");
}

void AddPlan(CLI::App& app, Arguments& arguments) {
  CLI::App& plan = AddCommand(app, arguments, "plan", "Explain how one layout becomes another",
                              {"--shape 8x6 --from 'tp=4:S(0)' --to 'tp=4:S(1)'",
                               "--tensors llama --to tp=8:llama --json > plan.json"});
  AddMove(plan, arguments);
  AddValue(plan, "--rank", "R", arguments.rank,
           "Add rank R's split sizes to each all-to-all-single");
  plan.add_flag("--sync", arguments.is_link,
                "Sum up weight sync from a job with --from to another with --to");
  plan.add_flag("--transfers", arguments.transfers, "List every transfer");
  AddValue(plan, "--svg", "FILE", arguments.svg, "Also draw the steps to FILE");
  AddValue(plan, "--intra-host-latency", "TIME", arguments.intra_host_latency,
           "For the time estimate (default: 2us)");
  AddValue(plan, "--intra-host-bandwidth", "RATE", arguments.intra_host_bandwidth,
           "Of one rank, for the time estimate (default: 10GB/s)");
  AddValue(plan, "--inter-host-latency", "TIME", arguments.inter_host_latency,
           "For the time estimate (default: 10us)");
  AddValue(plan, "--inter-host-bandwidth", "RATE", arguments.inter_host_bandwidth,
           "Of one host, for the time estimate (default: 25GB/s)");
}

void AddRun(CLI::App& app, Arguments& arguments) {
  CLI::App& run = AddCommand(
      app, arguments, "run", "Start the ranks, redistribute, and check every element",
      {"--shape 1024x1024 --from 'tp=2:P' --to 'tp=2:S(1)'", "--plan plan.json --backend nccl"});
  AddMove(run, arguments);
  AddValue(run, "--plan", "FILE", arguments.plan,
           "A file from 'dtensor plan --json', in place of the layouts");
  AddValue(run, "--backend", "NAME", arguments.backend,
           "shm (default): a process per rank; threads: a thread per rank; ucx: through UCX "
           "between hosts; mpi: through mpirun; "
           "nccl: a GPU per rank. Under a launcher, the default is what suits it");
  run.add_flag("--share-gpus", arguments.share_gpus, "With nccl: let ranks share GPUs, slowly");
  run.add_option("--repeat", arguments.repeat, "Timed calls, after one to warm up (default: 5)")
      ->type_name("N");
  AddValue(run, "--timeout", "TIME", arguments.timeout,
           "How long a rank waits for a stalled one (default: 600s)");
  AddValue(run, "--dump", "DIR", arguments.dump,
           "Write each target rank's tensors to DIR/rank-00000.safetensors and so on");
}

void AddSource(CLI::App& command, Arguments& arguments, const char* name) {
  AddRequired(command, name, arguments.paths[0], "A checkpoint: a folder or a file, in any format");
  AddValue(command, "--from", "LAYOUT", arguments.from, "The layout of bare files, one per rank");
  command.add_flag("--partial", arguments.partial,
                   "Accept what looks like only a part of a checkpoint");
  command.add_flag("--first-replica", arguments.first_replica,
                   "Take the first of each set of replicas, without comparing them");
  AddConfig(command, arguments);
}

void AddStreaming(CLI::App& command, Arguments& arguments) {
  AddValue(command, "--memory", "SIZE", arguments.memory, "For buffers (default: 256MiB)");
  AddValue(command, "--threads", "N", arguments.threads,
           "That read and write (default: the cores, up to 8)");
}

void AddDestination(CLI::App& command, Arguments& arguments) {
  AddRequired(command, "DST", arguments.paths[1],
              "A new folder, or one file that ends in .safetensors");
  AddValue(command, "--to", "LAYOUT", arguments.to, "The target layout (default: whole tensors)");
  AddTransforms(command, arguments);
  AddValue(command, "--format", "NAME", arguments.format,
           "ranks (default with --to): a safetensors file per rank; hf (default without): whole "
           "tensors; dcp");
  AddValue(command, "--max-file-size", "SIZE", arguments.max_file_size,
           "For hf and dcp (default: 5GB)");
  command.add_flag("--overwrite", arguments.overwrite,
                   "Replace the checkpoint in DST, once the result is whole");
  command.add_flag("--hard-links", arguments.hard_links, "Make identical rank files links to one");
  command.add_flag("--dry-run", arguments.dry_run, "Only print the plan and the space needed");
  command.add_flag("--no-sync", arguments.no_sync,
                   "Don't wait for the disk; a power cut may then lose the result");
  AddStreaming(command, arguments);
}

void AddReshard(CLI::App& app, Arguments& arguments) {
  CLI::App& reshard =
      AddCommand(app, arguments, "reshard", "Rewrite a checkpoint in another layout or format",
                 {"llama llama-tp8 --to tp=8:llama", "step-9000 model.safetensors",
                  "consolidated llama --from tp=8:llama --transform meta-to-hf"});
  AddSource(reshard, arguments, "SRC");
  AddDestination(reshard, arguments);
  AddValue(reshard, "--plan", "FILE", arguments.plan,
           "A file from 'dtensor plan --json', in place of the layouts and transforms");
}

void AddMeeting(CLI::App& command, Arguments& arguments) {
  AddRequired(command, "NAME", arguments.name, "What the weights are published as");
  AddValue(command, "--meet", "PLACE", arguments.meet,
           "Between hosts: a shared folder, or tcp://HOST:PORT (default: this host)");
}

void AddSyncCommands(CLI::App& app, Arguments& arguments) {
  CLI::App& publish =
      AddCommand(app, arguments, "publish",
                 "Offer a checkpoint to subscribers, until it is interrupted", {"policy llama"});
  AddMeeting(publish, arguments);
  AddSource(publish, arguments, "CHECKPOINT");
  AddTransforms(publish, arguments);
  publish.add_option("--step", arguments.step, "The version's number (default: 0)")->type_name("N");

  CLI::App& pull =
      AddCommand(app, arguments, "pull", "Save a publisher's latest version as a checkpoint",
                 {"policy latest"});
  AddMeeting(pull, arguments);
  AddDestination(pull, arguments);
  AddValue(pull, "--config", "PATH", arguments.config,
           "The model's config.json, its folder, or 'none' (default: the publisher's)");
  AddValue(pull, "--timeout", "TIME", arguments.timeout,
           "How long to wait for a version (default: 60s)");
}

void AddLookingCommands(CLI::App& app, Arguments& arguments) {
  AddSource(AddCommand(app, arguments, "inspect", "List a checkpoint's tensors and layouts",
                       {"llama-tp8"}),
            arguments, "CHECKPOINT");

  CLI::App& verify =
      AddCommand(app, arguments, "verify",
                 "Read a checkpoint, and check its checksums and replicas", {"llama-tp8"});
  AddSource(verify, arguments, "CHECKPOINT");
  AddStreaming(verify, arguments);

  CLI::App& diff =
      AddCommand(app, arguments, "diff", "Compare two checkpoints' tensors, in any formats",
                 {"llama llama-tp8"});
  AddSource(diff, arguments, "A");
  AddRequired(diff, "B", arguments.paths[1], "The checkpoint to compare it with");
  AddStreaming(diff, arguments);

  AddCommand(app, arguments, "preset", "List the presets, or print one to edit",
             {"llama > mine.json"})
      .add_option("NAME", arguments.paths[0], "The preset to print")
      ->type_name("");
}

void AddLaunch(CLI::App& app, Arguments& arguments) {
  CLI::App& launch = *app.add_subcommand("launch", "Start the ranks of a program on this machine");
  launch.usage("dtensor launch -n N [OPTIONS] -- PROGRAM [ARGS]");
  launch.footer(
      "The program calls JoinWorld. The exit status is that of the first rank to fail.\n\n"
      "Example:\n  dtensor launch -n 4 -- ./train --steps 100");
  launch.add_option("-n,--ranks", arguments.ranks, "How many ranks")->required()->type_name("N");
  launch
      .add_option("--grace", arguments.grace,
                  "After a failure, how long the others get before SIGTERM, and then SIGKILL "
                  "(default: 5s)")
      ->type_name("TIME");
}

CLI::App& AddCompletion(CLI::App& app, std::string& shell) {
  CLI::App& completion = *app.add_subcommand("completion", "Print a script for a shell's tab key");
  AddRequired(completion, "SHELL", shell, "bash, zsh or fish");
  completion.footer("Example:\n  source <(dtensor completion bash)");
  return completion;
}

std::vector<CommandWords> WordsOf(const CLI::App& app) {
  std::vector<CommandWords> commands;
  for (const CLI::App* command : app.get_subcommands(nullptr)) {
    CommandWords& words = commands.emplace_back(command->get_name(), command->get_description());
    for (const CLI::Option* option : command->get_options())
      std::ranges::copy(option->get_lnames(), std::back_inserter(words.options));
  }
  return commands;
}

// Where launch's own words end. The program's must not be parsed.
int EndOfOwnWords(int argc, const char* const* argv) {
  if (argc < 2 || std::string_view(argv[1]) != "launch") return argc;
  for (int at = 2; at < argc; ++at) {
    const std::string_view word = argv[at];
    if (word == "--" || !word.starts_with('-')) return at;
    if (word == "-n" || word == "--ranks" || word == "--grace") ++at;
  }
  return argc;
}

}  // namespace

absl::StatusOr<int> ParseInRange(std::string_view option, std::string_view text, int lowest,
                                 int highest) {
  DT_ASSIGN_OR_RETURN(const int64_t value, ParseInteger(text, option));
  if (value >= lowest && value <= highest) return static_cast<int>(value);
  return Invalid(option, " ", value, " is out of range; use ", lowest, " to ", highest);
}

absl::StatusOr<Arguments> ParseArguments(int argc, const char* const* argv) {
  Arguments arguments;
  CLI::App app("Move tensors between layouts on a device mesh, with the fewest bytes possible.",
               "dtensor");
  app.get_formatter()->enable_footer_formatting(false);
  app.footer(
      absl::StrCat(kLayoutHelp, kStatusHelp,
                   "\n  dtensor show 'dp=2,tp=2:S(0),S(1)' --shape 8x6\n  dtensor reshard --help"));
  app.set_version_flag("--version", DTENSOR_VERSION, "Print the version and exit");
  app.require_subcommand(0, 1);
  AddShow(app, arguments);
  AddPlan(app, arguments);
  AddRun(app, arguments);
  AddReshard(app, arguments);
  AddLookingCommands(app, arguments);
  AddSyncCommands(app, arguments);
  AddLaunch(app, arguments);
  std::string shell;
  const CLI::App& completion = AddCompletion(app, shell);
  arguments.line.assign(argv, argv + argc);
  const int own = EndOfOwnWords(argc, argv);
  arguments.program.assign(argv + own + (own < argc && arguments.line[own] == "--" ? 1 : 0),
                           argv + argc);
  try {
    app.parse(own, argv);
  } catch (const CLI::CallForHelp&) {
    return Arguments{.text = app.help()};
  } catch (const CLI::CallForVersion&) {
    return Arguments{.text = "dtensor " DTENSOR_VERSION "\n"};
  } catch (const CLI::ParseError& error) {
    if (app.get_subcommands().empty()) {
      return Invalid("unknown command ", Quoted(argv[1]), "; use ", kCommands);
    }
    return Invalid(Escaped(error.what()), "; see dtensor ",
                   app.get_subcommands().front()->get_name(), " --help");
  }
  if (app.get_subcommands().empty()) {
    return Invalid("no command given; use ", kCommands, ", or see dtensor --help");
  }
  arguments.command = app.get_subcommands().front()->get_name();
  if (completion.parsed()) {
    DT_ASSIGN_OR_RETURN(arguments.text, CompletionScript(shell, WordsOf(app)));
  }
  return arguments;
}

}  // namespace dtensor::cli
