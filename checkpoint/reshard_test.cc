#include "dtensor/checkpoint/reshard.h"

#include <filesystem>
#include <random>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/internal/formats/ranks_format.h"
#include "dtensor/checkpoint/internal/storage/crc32.h"
#include "dtensor/checkpoint/internal/upload_parts.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

namespace fs = std::filesystem;

Layout LayoutOfValues(Generator& generator, DimsView shape) {
  while (true) {
    Layout layout = generator.RandomLayout(shape, 6);
    if (!layout.reduction()) return layout;
  }
}

// Each element of the tensor "t" is its own row-major position.
void ExpectRankFiles(const std::string& folder, const Layout& layout, DimsView shape) {
  for (const auto& [rank, shard] : DenseLayout(layout, shape).by_rank) {
    const Tensor local =
        OrThrow(OrThrow(Checkpoint::Open(folder + "/" + RankFileName(rank))).Read("t"));
    EXPECT_EQ(local.shape(), DimsView(shard.local_shape)) << "rank " << rank;
    EXPECT_EQ(local.ToVector<int64_t>(), shard.elements) << "rank " << rank;
  }
}

TEST(Reshard, AnyLayoutBecomesAnyOtherInAnyMemory) {
  const std::string whole = TempPath("whole.safetensors");
  for (int seed = 0; seed < 700; seed += kSweepStride) {
    Generator generator(seed);
    const Shape shape = generator.RandomShape();
    const Move move{shape, LayoutOfValues(generator, shape), LayoutOfValues(generator, shape)};
    SCOPED_TRACE(absl::StrCat("seed ", seed, ": ", move.ToString()));
    const DType dtype = seed % 2 == 0 ? DType::kI16 : DType::kF64;
    ASSERT_OK(WriteSafetensors(whole, {{"t", Tensor::Iota(shape, dtype)}}));
    const bool links = seed % 5 < 2;
    const auto reshard = [&](const std::string& from, const char* to, const Layout& layout,
                             CheckpointFormat format) {
      return Reshard(from, TempPath(to),
                     {.to = layout.ToJson(),
                      .format = format,
                      .overwrite = true,
                      .sync = false,
                      .streaming = {.memory_budget = 1 << generator.Below(14)},
                      .hard_links = links});
    };
    const auto format = seed % 3 == 0 ? CheckpointFormat::kDcp : CheckpointFormat::kRanks;
    ASSERT_OK(reshard(whole, "from", move.from, format));
    const ReshardReport report =
        OrThrow(reshard(TempPath("from"), "to", move.to, CheckpointFormat::kRanks));
    ExpectRankFiles(TempPath("to"), move.to, shape);
    EXPECT_OK(OrThrow(Checkpoint::Open(TempPath("to"))).Verify());

    // Each stored byte is read once, however many links lead to it.
    int64_t stored = NumElements(shape);
    if (format == CheckpointFormat::kRanks) {
      stored = 0;
      const DenseLayout dense(move.from, shape);
      std::set<std::vector<int64_t>> distinct;
      for (const auto& [rank, shard] : dense.by_rank) {
        if (distinct.insert(shard.elements).second || !links) stored += std::ssize(shard.elements);
      }
    }
    // But pieces that share the rows of a file each read over the short gaps between theirs.
    int64_t side_by_side = 1;
    const BoundLayout bound = OrThrow(BoundLayout::Create(move.from, shape));
    for (const int rank :
         format == CheckpointFormat::kRanks ? move.from.ranks() : std::vector<int>()) {
      std::set<Dims> columns;
      for (const Piece& piece : bound.Pieces(rank)) {
        if (shape.size() > 1)
          columns.emplace(piece.box.offsets.begin() + 1, piece.box.offsets.end());
      }
      side_by_side = std::max(side_by_side, std::ssize(columns));
    }
    EXPECT_GE(report.bytes_read, stored * SizeOf(dtype));
    EXPECT_LE(report.bytes_read, stored * SizeOf(dtype) * side_by_side);
  }
}

TEST(Reshard, ThreadsShareLargeTensorsWithTransforms) {
  const Tensor first = Tensor::Iota({1536, 700}, DType::kF32);
  ASSERT_OK(
      WriteSafetensors(TempPath("in.safetensors"), {{"a", first}, {"b", first.Slice(1, 0, 300)}}));
  const ReshardOptions common{.sync = false, .streaming = {.memory_budget = 4 << 20, .threads = 4}};
  ReshardOptions cut = common;
  cut.to = "x=5,y=3:S(0),S(1)";
  ASSERT_OK(Reshard(TempPath("in.safetensors"), TempPath("cut"), cut));
  ReshardOptions merge = common;
  merge.transforms = {R"([{"rope": "a", "head_dim": 96, "to": "halves"}, {"cast": "*", "to": "i32"},
                          {"fuse": ["a", "b"], "into": "c", "dim": 1}, {"pad": "c", "dim": -1, "multiple": 64}])"};
  EXPECT_EQ(OrThrow(Reshard(TempPath("cut"), TempPath("out"), merge)).bytes_read, 1536 * 1000 * 4);

  std::vector<int32_t> expected;
  for (int row = 0; row < 1536; ++row) {
    const int within = row % 96;
    const int rotated = row - within + (within < 48 ? 2 * within : 2 * (within - 48) + 1);
    for (int column = 0; column < 1024; ++column) {
      expected.push_back(column < 700    ? rotated * 700 + column
                         : column < 1000 ? row * 700 + column - 700
                                         : 0);
    }
  }
  EXPECT_TRUE(OrThrow(OrThrow(Checkpoint::Open(TempPath("out"))).Read("c")).ToVector<int32_t>() ==
              expected);
}

TEST(Reshard, AFailingProgressCallbackStopsItAndLeavesNothing) {
  const auto stop = [](int64_t done, int64_t /*total*/) {
    return done > 0 ? absl::CancelledError("enough") : absl::OkStatus();
  };
  EXPECT_TRUE(FailsWith(Reshard("testing/golden/checkpoints/dcp", TempPath("parent/out"),
                                {.streaming = {.threads = 1, .on_progress = stop}}),
                        "enough"));
  EXPECT_TRUE(fs::is_empty(TempPath("parent")));
}

// What a trainer does to its "latest".
TEST(Reshard, ASourceThatChangesAtAnyPointIsRefused) {
  const std::string source = TempPath("in.safetensors");
  const auto save = [](const std::string& path, int value) {
    const Tensor tensor = Tensor::Full({64}, value, DType::kF32);
    EXPECT_OK(WriteSafetensors(path, {{"a", tensor}, {"b", tensor}}));
  };
  save(TempPath("next.safetensors"), 2);
  const std::function<void()> changes[] = {
      [&] { save(source, 2); }, [&] { fs::remove(source); },
      [&] {
        // In place, and with its time set back.
        const auto time = fs::last_write_time(source);
        std::this_thread::sleep_for(std::chrono::milliseconds(20));  // A tick of the file clock.
        WriteTempFile("in.safetensors", ReadWholeFile(TempPath("next.safetensors")));
        fs::last_write_time(source, time);
      }};
  for (const auto& change : changes) {
    // Progress comes before the start, after each tensor, and before the commit.
    for (int when = 0; when < 4; ++when) {
      save(source, 1);
      const Checkpoint opened = OrThrow(Checkpoint::Open(source));
      int calls = 0;
      const auto on_progress = [&](int64_t /*done*/, int64_t /*total*/) {
        if (calls++ == when) change();
        return absl::OkStatus();
      };
      EXPECT_TRUE(FailsWith(Reshard(source, TempPath("out"),
                                    {.streaming = {.threads = 1, .on_progress = on_progress}}),
                            "changed"));
      EXPECT_FALSE(fs::exists(TempPath("out")));
      EXPECT_TRUE(FailsWith(opened.Verify(), "changed"));
      EXPECT_TRUE(FailsWith(opened.Read("a"), "changed"));
      EXPECT_TRUE(FailsWith(Diff(opened, opened), "changed"));
    }
  }
}

TEST(Reshard, ItCanBeStoppedAfterTheLastSync) {
  ASSERT_OK(Reshard("testing/golden/torch_files/views.pt", TempPath("out")));
  const std::string before = ReadWholeFile(TempPath("out/model.safetensors"));
  const auto stop_when_written = [](int64_t /*done*/, int64_t /*total*/) {
    return fs::exists(TempPath(".out.dtensor-partial/new/model.safetensors.index.json"))
               ? absl::CancelledError("enough")
               : absl::OkStatus();
  };
  EXPECT_TRUE(
      FailsWith(Reshard("testing/golden/checkpoints/dcp", TempPath("out"),
                        {.overwrite = true, .streaming = {.on_progress = stop_when_written}}),
                "enough"));
  EXPECT_EQ(ReadWholeFile(TempPath("out/model.safetensors")), before);
}

TEST(Checkpoint, ReadsAnyBoxOfAStridedTensorIntoAStridedOne) {
  const Checkpoint views = OrThrow(Checkpoint::Open("testing/golden/torch_files/views.pt"));
  const Checkpoint expected =
      OrThrow(Checkpoint::Open("testing/golden/torch_files/views.safetensors"));
  Generator generator(1);
  for (int round = 0; round < 20; ++round) {
    for (const Checkpoint::Entry& entry : views.entries()) {
      Box box;
      for (const int64_t length : entry.shape) {
        box.offsets.push_back(generator.Below(length + 1));
        box.sizes.push_back(generator.Below(length - box.offsets.back() + 1));
      }
      Shape swapped = box.sizes;
      if (box.ndim() > 1) std::swap(swapped.front(), swapped.back());
      Tensor read = Tensor::Zeros(swapped, entry.dtype);
      if (box.ndim() > 1) read = read.Transpose(0, -1);
      ASSERT_OK(views.ReadBox(entry.name, box, read));
      EXPECT_EQ(read.ToVector<double>(),
                OrThrow(expected.Read(entry.name)).Slice(box).ToVector<double>())
          << entry.name << box.ToString();
    }
  }
}

// A changed byte may be harmless, as in padding. Where a checksum covers it, it must never change a
// value unnoticed, and it must never crash.
TEST(Checkpoint, ChangedBytesAreRefusedOrHarmless) {
  fs::create_directory(TempPath("dcp"));
  for (const auto& file : fs::directory_iterator("testing/golden/checkpoints/dcp")) {
    WriteTempFile("dcp/" + file.path().filename().string(), ReadWholeFile(file.path()));
  }
  struct Case {
    std::string golden;
    std::string file;
    std::string opened;
    bool is_covered;
  };
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [golden, file, opened, is_covered] :
       std::vector<Case>{{"torch_files/views.pt", "views.pt", "views.pt", true},
                         {"torch_files/views_old_format.pt", "old.pt", "old.pt", false},
                         {"checkpoints/dcp/__3_0.distcp", "dcp/__3_0.distcp", "dcp", true},
                         {"checkpoints/dcp/.metadata", "dcp/.metadata", "dcp", false}}) {
    const std::string original = ReadWholeFile("testing/golden/" + golden);
    const Checkpoint intact = OrThrow(
        Checkpoint::Open("testing/golden/" + (opened == "dcp" ? "checkpoints/dcp" : golden)));
    int refused = 0;
    for (int round = 0; round < 600; round += kSweepStride) {
      std::string changed = original;
      const size_t at = random() % changed.size();
      changed[at] = static_cast<char>(random());
      WriteTempFile(file, round % 10 == 0 ? changed.substr(0, at) : changed);
      const absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(TempPath(opened));
      const auto differences = checkpoint.ok() ? Diff(intact, *checkpoint) : checkpoint.status();
      refused += differences.ok() ? 0 : 1;
      EXPECT_TRUE(!is_covered || !differences.ok() || differences->empty()) << file << " at " << at;
    }
    EXPECT_GT(refused, 0);
    WriteTempFile(file, original);
  }
}

TEST(Crc32, PartsAddUpInAnyOrder) {
  EXPECT_EQ(checkpoint::Crc32("123456789"), 0xcbf43926);
  Generator generator(2);
  std::string text(70'000, '\0');
  for (char& letter : text) letter = static_cast<char>(generator.Below(256));
  uint32_t crc = checkpoint::CrcOfZeros(std::ssize(text));
  for (int64_t end = std::ssize(text), size = 0; end > 0; end -= size) {
    size = std::min<int64_t>(generator.Below(3000), end);
    crc ^= checkpoint::CrcShare(&text[end - size], size, std::ssize(text) - end);
  }
  EXPECT_EQ(crc, checkpoint::Crc32(text));
  // As zlib gives for 2^32 + 5 zeros.
  EXPECT_EQ(checkpoint::CrcOfZeros((int64_t{1} << 32) + 5), 0xb1c2a1a3);
}

// The limits are those of Amazon's manual.
TEST(PartBytesFor, FitsAnyObjectIntoTenThousandParts) {
  for (int64_t parts_of_mib = 8; parts_of_mib <= 525; ++parts_of_mib) {
    for (const int64_t extra : {-1, 0, 1}) {
      const int64_t bytes = (10'000 * parts_of_mib << 20) + extra,
                    part = checkpoint::PartBytesFor(bytes);
      EXPECT_GE(part * 10'000, bytes);
      EXPECT_LE(part, (parts_of_mib + 1) << 20);
    }
  }
  EXPECT_GE(checkpoint::PartBytesFor(1), 5 << 20);
}

}  // namespace
}  // namespace dtensor::testing
