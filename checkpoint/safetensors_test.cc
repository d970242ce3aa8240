#include "dtensor/checkpoint/safetensors.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

std::string FileOf(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8).append(header).append(data);
}

absl::StatusOr<Checkpoint> Open(std::string_view contents) {
  return Checkpoint::Open(WriteTempFile("file.safetensors", contents));
}

TEST(Safetensors, ReadsAFileThatPyTorchWrote) {
  const Checkpoint file =
      OrThrow(Checkpoint::Open("testing/golden/checkpoints/expected.safetensors"));
  EXPECT_EQ(file.entries().size(), 11);

  EXPECT_EQ(file.Read("step")->ToString(), "i64[scalar] 1200");
  EXPECT_EQ(file.Read("mask")->ToString(), "bool[3] [1, 0, 1]");
  EXPECT_EQ(file.Read("layer.0.fp8")->Slice(0, 0, 1).ToVector<float>(),
            (std::vector<float>{0.171875, 0.75, 2.5, 1}));
  EXPECT_EQ(file.Read("layer.0.up.weight")->At({0, 3}).ToDouble(), 1.1875);
  EXPECT_TRUE(FailsWith(file.Read("nothing"), "has no tensor 'nothing'"));
}

TEST(Safetensors, WritesTheFormatToTheByte) {
  const std::string path = TempPath("out.safetensors");
  ASSERT_OK(WriteSafetensors(path, {{"a", Tensor::Iota({2, 2}, DType::kU8).Transpose(0, 1)},
                                    {"é\"", Tensor::Full({}, 1, DType::kBF16)}}));
  EXPECT_EQ(
      ReadWholeFile(path),
      FileOf(
          R"({"__metadata__": {"format": "pt"}, "é\"": {"dtype": "BF16", "shape": [], "data_offsets": [0, 2]}, )"
          R"("a": {"dtype": "U8", "shape": [2, 2], "data_offsets": [2, 6]}}       )",
          {"\x80\x3f\0\2\1\3", 6}));
}

TEST(Safetensors, RoundTripsEveryDType) {
  std::vector<NamedTensor> tensors = {
      {"empty", Tensor::Zeros({0, 3}, DType::kF32)},
      {"long", Tensor::Iota({600, 500}, DType::kI64).Transpose(0, 1)}};
  for (const DType dtype : kAllDTypes) {
    tensors.push_back({std::string(ToString(dtype)), Tensor::Iota({3, 1, 3}, dtype)});
  }
  ASSERT_OK(WriteSafetensors(TempPath("all"), tensors, {{"note", "two\nlines"}}));
  const Checkpoint file = OrThrow(Checkpoint::Open(TempPath("all")));
  EXPECT_EQ(file.metadata().at("note"), "two\nlines");
  for (const auto& [name, tensor] : tensors) {
    const Tensor back = OrThrow(file.Read(name));
    EXPECT_EQ(back.dtype(), tensor.dtype());
    EXPECT_EQ(back.shape(), tensor.shape());
    EXPECT_EQ(back.ToVector<double>(), tensor.ToVector<double>()) << name;
  }
}

TEST(Safetensors, ReadsAnyBoxIntoAnyStrides) {
  for (const Shape& shape : {Shape{40, 30, 300}, Shape{3, 200000}, Shape{400000}}) {
    ASSERT_OK(WriteSafetensors(TempPath("big"), {{"t", Tensor::Iota(shape, DType::kI64)}}));
    const Checkpoint file = OrThrow(Checkpoint::Open(TempPath("big")));
    for (int seed = 0; seed < 30; seed += kSweepStride) {
      Generator random(seed);
      Box box = Box::Whole(shape);
      for (int dim = 0; dim < box.ndim(); ++dim) {
        if (random.OneIn(3)) continue;
        box.offsets[dim] = random.Below(shape[dim]);
        box.sizes[dim] = random.OneIn(4) ? 1 : random.Below(shape[dim] - box.offsets[dim] + 1);
      }
      const Tensor destination = random.OneIn(2) ? Tensor::Empty(box.sizes, DType::kI64)
                                                 : Tensor::Empty(shape, DType::kI64).Slice(box);
      ASSERT_OK(file.ReadBox("t", box, destination));
      ASSERT_TRUE(destination.ToVector<int64_t>() == ElementsOf(box, shape)) << box.ToString();
    }
  }
}

TEST(Safetensors, AcceptsWhatTheFormatAllows) {
  // Any key order, a leading space, null metadata, unknown fields, misaligned data, a repeated
  // name.
  const Checkpoint file = OrThrow(Open(
      FileOf(R"( {"z": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}, "__metadata__": null,
      "b": {"data_offsets": [1, 3], "shape": [1], "dtype": "I16", "extra": [1]}, "none": {"dtype": "F32", "shape": [0], "data_offsets": [1, 1]},
      "z": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}})",
             "\7\1\2")));
  EXPECT_EQ(file.Read("z")->At({}).ToInteger(), 7);
  EXPECT_EQ(file.Read("b")->At({0}).ToInteger(), 513);
  EXPECT_TRUE(OrThrow(Open(FileOf("{}", ""))).entries().empty());
}

TEST(Safetensors, RefusesDamageWithItsCause) {
  const auto two = [](std::string_view second, std::string_view data) {
    return FileOf(
        std::string(R"({"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}, "b": )")
                .append(second) +
            "}",
        data);
  };
  for (
      const auto& [contents, words] : std::vector<std::pair<std::string, std::string>>{
          {two(R"({"dtype": "U8", "shape": [2], "data_offsets": [3, 5]})", "12345"),
           "'b' comes after a hole"},
          {two(R"({"dtype": "U8", "shape": [2], "data_offsets": [1, 3]})", "123"), "'b' overlaps"},
          {two(R"({"dtype": "U8", "shape": [2], "data_offsets": [2, 4]})", "12345"), "stray byte"},
          {two(R"({"dtype": "I16", "shape": [2], "data_offsets": [2, 4]})", "1234"),
           "don't span the 4 bytes"},
          {two(R"({"dtype": "U8", "shape": [4294967296, 4294967296], "data_offsets": [2, 2]})",
               "12"),
           "overflows"},
          {two(R"({"dtype": "U8", "shape": [9223372036854775805], "data_offsets": [2, 9223372036854775807]})",
               "12"),
           "truncated"},
          {two(R"({"dtype": "U8", "shape": [0]})", "12"), "b.data_offsets: this key is missing"},
          {FileOf(R"({"__metadata__": {"n": 1}})", ""), "write a string"},
          {FileOf({"{}\0\0", 4}, ""), "NUL"},
          {FileOf("[]", ""), "an object"},
          {"neither kind of file", "not a safetensors file"},
          {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"}}) {
    EXPECT_TRUE(FailsWith(Open(contents), words));
  }

  EXPECT_TRUE(FailsWith(Checkpoint::Open(TempPath("absent")), "No such file"));
}

TEST(Safetensors, EveryTruncationIsCalledOne) {
  const std::string whole = ReadWholeFile("testing/golden/checkpoints/expected.safetensors");
  for (size_t length = 0; length < whole.size(); length += kSweepStride) {
    ASSERT_TRUE(FailsWith(Open(whole.substr(0, length)), "truncated")) << length;
  }
  const Checkpoint file = OrThrow(Open(whole));
  std::filesystem::resize_file(TempPath("file.safetensors"), 900);
  EXPECT_TRUE(FailsWith(file.Read("mask"), "truncated while"));
}

TEST(Safetensors, WritesThroughLinksAndPipes) {
  std::filesystem::create_symlink(WriteTempFile("target", "old"), TempPath("link"));
  ASSERT_OK(WriteSafetensors(TempPath("link"), {}));
  EXPECT_OK(Checkpoint::Open(TempPath("target")));
  ASSERT_EQ(mkfifo(TempPath("pipe").c_str(), 0600), 0);
  std::jthread writer([] { EXPECT_OK(WriteSafetensors(TempPath("pipe"), {})); });
  EXPECT_EQ(ReadWholeFile(TempPath("pipe")), ReadWholeFile(TempPath("target")));
}

TEST(Safetensors, AFailedWriteLeavesTheOldFileAndNothingElse) {
  const std::string path = WriteTempFile("kept", "old");
  const Tensor tensor = Tensor::Zeros({100000}, DType::kF32);
  EXPECT_TRUE(FailsWith(WriteSafetensors(path, {{"a", tensor}, {"a", tensor}}), "'a' is taken"));
  EXPECT_TRUE(FailsWith(WriteSafetensors(path, {{"\xff", tensor}}), "not UTF-8"));
  EXPECT_TRUE(FailsWith(WriteSafetensors(TempPath("absent/file"), {}), "No such file"));
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{100000, before.rlim_max};
  ASSERT_NE(std::signal(SIGXFSZ, SIG_IGN), SIG_ERR);
  setrlimit(RLIMIT_FSIZE, &small);
  const absl::Status status = WriteSafetensors(path, {{"a", tensor}});
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_TRUE(FailsWith(status, "File too large"));
  EXPECT_EQ(ReadWholeFile(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(TempPath("")), {}), 1);
}

}  // namespace
}  // namespace dtensor::testing
