#include "dtensor/testing/fuzz/parsers.h"

#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/internal/formats/zip.h"
#include "dtensor/checkpoint/internal/storage/crc32.h"
#include "dtensor/placement/layout_rules.h"
#include "dtensor/redistribute/plan_file.h"

namespace dtensor::testing {
namespace {

using Inputs = std::vector<std::string>;

// Beyond these, an accepted input is too slow to go through again.
constexpr int kMostRanksChecked = 64;
constexpr int64_t kMostElementsRead = 1 << 14;

constexpr const char* kLayouts[] = {
    R"({"version": 1, "mesh": "dp=2,tp=2", "order": ["tp", "dp"],
        "placements": ["R", {"shard": 0, "sections": [4, 2, 2], "unit": [2, 1, 2], "repeat": [false, true, true]}]})",
    R"({"mesh": {"names": ["a", "b"], "shape": [2, 2], "ranks": [3, 0, 2, 5]}, "placements": ["P", {"shard": -1, "split": "even"}]})",
    R"json({"mesh": "a=3@1", "placements": [{"shard": 1, "sizes": [1, 0, 5]}]})json",
    R"json({"mesh": "a=2,b=2", "placements": ["P(avg)", {"shard": 0, "split": "nonempty"}]})json",
    R"({"chunk": {"dim": 0, "ranks": [2, 0, 1]}})",
    R"({"flat": {"ranks": [0, 1, 2], "offsets": [0, 10, 17]}})",
    R"({"shards": [{"rank": 0, "offsets": [0, 0], "sizes": [2, 6]}, {"rank": 1, "offsets": [2, 0], "sizes": [6, 6]}]})"};

void Require(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error(std::string(what));
}

bool Accepted(const absl::Status& status) {
  const std::string_view message = status.message();
  Require(status.ok() || (!message.empty() && Escaped(message) == message), message);
  return status.ok();
}

std::string Golden(const std::string& name) {
  std::ifstream file("testing/golden/" + name, std::ios::binary);
  Require(file.is_open(), name);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string WriteInput(const std::filesystem::path& path, std::string_view contents) {
  std::filesystem::create_directories(path.parent_path());
  // Some file systems go to the disk to truncate a file.
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

void CheckLayout(const Layout& layout) {
  if (layout.mesh().size() > kMostRanksChecked) return;
  for (const std::string& text : {layout.ToString(), layout.ToJson()}) {
    const absl::StatusOr<Layout> again = Layout::Parse(text);
    Require(again.ok() && *again == layout, text);
  }
  for (const Shape& shape : {Shape{}, Shape{8, 6}, Shape{0, 3, 1}, Shape{int64_t{1} << 40, 6}}) {
    const absl::StatusOr<BoundLayout> bound = BoundLayout::Create(layout, shape);
    if (!Accepted(bound.status())) continue;
    for (const int rank : layout.ranks()) {
      int64_t held = 0;
      for (const Piece& piece : bound->Pieces(rank)) {
        Require(piece.box.FitsIn(shape), "a piece lies outside the tensor");
        held += piece.box.volume();
      }
      Require(held == NumElements(bound->LocalShape(rank)),
              "the pieces don't fill the local tensor");
    }
  }
}

Inputs LayoutTexts() {
  return {"dp=2,tp=4:S(0),R", "tp=3@2:S(-1)", "a=2,b=2@[3,0,2,1]:P(max),R",
          " dp=2, tp=2 : (Shard(dim=1), Partial(sum))", "x=2,y=1:[Replicate(), P(avg)]"};
}

bool RunLayoutText(std::string_view input, const std::string&) {
  const absl::StatusOr<Layout> layout = Layout::Parse(input);
  if (layout.ok()) CheckLayout(*layout);
  return Accepted(layout.status());
}

Inputs LayoutDocuments() {
  Inputs documents(std::begin(kLayouts), std::end(kLayouts));
  documents.emplace_back(
      "\xef\xbb\xbf"
      R"json(// Rules.
      {"mesh": "tp=4", "placements": ["R"], /* First match wins. */
       "tensors": [{"match": "*.w[0-3]", "placements": ["S(0)"]}, {"match": "b", "mesh": "tp=4@4"}]})json");
  std::string& wide = documents.emplace_back("\xff\xfe");
  for (const char letter : std::string_view(kLayouts[2])) wide += {letter, '\0'};
  return documents;
}

bool RunLayoutJson(std::string_view input, const std::string&) {
  const absl::StatusOr<LayoutRules> rules = LayoutRules::Parse(input);
  if (!Accepted(rules.status())) return false;
  for (const LayoutRules::Rule& rule : rules->rules()) CheckLayout(rule.layout);
  if (const auto choice = rules->Choose("a.w1", 1); Accepted(choice.status()))
    CheckLayout(choice->layout);
  return true;
}

std::optional<std::string> TextOf(const PlanFile& file, const PlanFile::WriteOptions& options) {
  const absl::StatusOr<PlanReport> report = PlanReport::Create(file.plans);
  if (!Accepted(report.status())) return std::nullopt;
  std::ostringstream text;
  file.Write(*report, options, text);
  return text.str();
}

Inputs PlanDocuments() {
  Inputs documents;
  for (size_t i = 0; i < std::size(kLayouts); ++i) {
    PlanFile file{.options = {.hosts = OrThrow(Hosts::WithRanksPerHost(i % 2 == 0 ? 2 : 8))},
                  .names = {"w"}};
    file.plans = {OrThrow(Plan::Create(
        {8, 6}, DType::kF32, OrThrow(Layout::Parse(kLayouts[i])),
        OrThrow(Layout::Parse(kLayouts[(i + 2) % std::size(kLayouts)])), file.options))};
    documents.push_back(*TextOf(file, {}));
    documents.push_back(*TextOf(file, {.rank = 0, .transfers = true}));
  }
  return documents;
}

bool RunPlanJson(std::string_view input, const std::string&) {
  const absl::StatusOr<PlanFile> file = PlanFile::Parse(input);
  if (!Accepted(file.status())) return false;
  if (file->world_size() > kMostRanksChecked) return true;
  if (const auto text = TextOf(*file, {.transfers = true})) {
    const absl::Status again = PlanFile::Parse(*text).status();
    Require(again.ok(), again.message());
  }
  return true;
}

bool RunCheckpoint(const std::string& path) {
  const absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(path, {.config = "none"});
  if (!Accepted(checkpoint.status())) return false;
  if (std::ranges::all_of(checkpoint->entries(),
                          [](auto& one) { return one.bytes <= kMostElementsRead; }))
    Accepted(Diff(*checkpoint, *checkpoint, {.threads = 1}).status());
  for (const Checkpoint::Entry& entry : checkpoint->entries()) {
    if (!Accepted(entry.problem) || NumElements(entry.shape) > kMostElementsRead) continue;
    Accepted(checkpoint->ReadBox(entry.name, Box::Whole(entry.shape),
                                 Tensor::Empty(entry.shape, entry.dtype)));
  }
  return true;
}

bool RunFile(std::string_view input, const std::string& folder) {
  return RunCheckpoint(WriteInput(folder + "/file/weights", input));
}

Inputs SafetensorsFiles() {
  return {Golden("checkpoints/expected.safetensors"), Golden("torch_files/rare_dtypes.safetensors"),
          Golden("checkpoints/sharded_safetensors/shard-00001-model-00001-of-00001.safetensors")};
}

Inputs TorchFiles() {
  return {Golden("torch_files/views.pt"),
          Golden("torch_files/rare_dtypes.pt"),
          Golden("torch_files/unreadable.pt"),
          Golden("torch_files/views_protocol_4.pt"),
          Golden("torch_files/dtensors/model_world_size_2_rank_0.pt"),
          Golden("trainer_files/sharded_tensors/rank_0.pt"),
          Golden("trainer_files/numpy_2.pt"),
          Golden("trainer_files/protocol_1_old.pt"),
          Golden("torch_files/views_old_format.pt")};
}

Inputs Pickles() {
  Inputs pickles = {Golden("checkpoints/dcp/.metadata")};
  for (const char* name :
       {"torch_files/views", "torch_files/rare_dtypes", "torch_files/unreadable",
        "torch_files/views_protocol_4", "torch_files/dtensors/model_world_size_2_rank_0",
        "trainer_files/dtensors/rank_0", "trainer_files/sharded_tensors/rank_0",
        "trainer_files/numpy_5", "trainer_files/protocol_1"}) {
    const File file = OrThrow(File::OpenForReading(absl::StrCat("testing/golden/", name, ".pt")));
    pickles.push_back(
        OrThrow(OrThrow(checkpoint::ZipArchive::Open(file, {0, file.size()})).Read("data.pkl")));
  }
  return pickles;
}

// As a DCP's metadata, and as a state dict in a sound archive, whose checksums would otherwise stop
// every change.
bool RunPickle(std::string_view input, const std::string& folder) {
  if (!std::filesystem::exists(folder + "/dcp")) {
    for (const char* name : {"__0_0.distcp", "__1_0.distcp", "__2_0.distcp", "__3_0.distcp"})
      WriteInput(absl::StrCat(folder, "/dcp/", name),
                 Golden(absl::StrCat("checkpoints/dcp/", name)));
  }
  WriteInput(folder + "/dcp/.metadata", input);
  const std::string data(1024, '\1');
  std::vector<std::pair<std::string, std::string>> entries = {{"data.pkl", std::string(input)}};
  for (int key = 1; key < 16; ++key) entries.emplace_back(absl::StrCat("data/", key), data);
  const checkpoint::ZipFrame frame =
      checkpoint::FrameAsZip(entries, "data/0", std::ssize(data), checkpoint::Crc32(data));
  const bool is_dcp = RunCheckpoint(folder + "/dcp");
  // Saved shards are put together only from several files.
  for (const char* name : {"/ranks/rank_0.pt", "/ranks/rank_1.pt"})
    WriteInput(folder + name, frame.before + data + frame.after);
  RunCheckpoint(folder + "/ranks");
  return RunFile(frame.before + data + frame.after, folder) || is_dcp;
}

}  // namespace

const std::vector<FuzzedParser>& FuzzedParsers() {
  static const std::vector<FuzzedParser> parsers = {{"layout-text", LayoutTexts, RunLayoutText},
                                                    {"layout-json", LayoutDocuments, RunLayoutJson},
                                                    {"plan-json", PlanDocuments, RunPlanJson},
                                                    {"safetensors", SafetensorsFiles, RunFile},
                                                    {"zip", TorchFiles, RunFile},
                                                    {"pickle", Pickles, RunPickle}};
  return parsers;
}

}  // namespace dtensor::testing
