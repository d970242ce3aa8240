#include "dtensor/placement/layout.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "dtensor/placement/conversions.h"
#include "dtensor/placement/flat_offsets.h"
#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/placement/layout_rules.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

using Numbers = std::vector<int64_t>;

BoundLayout Bound(std::string_view layout, DimsView shape) {
  return OrThrow(BoundLayout::Create(L(layout), shape));
}

// Each rank's elements of a vector, with a slash between ranks.
std::string Held(std::string_view layout, int64_t length) {
  const BoundLayout bound = Bound(layout, {length});
  return absl::StrJoin(bound.layout().ranks(), "/", [&](std::string* text, int rank) {
    *text += absl::StrJoin(bound.Pieces(rank), ",", [&](std::string* out, const Piece& piece) {
      *out += absl::StrJoin(ElementsOf(piece.box, {length}), ",");
    });
  });
}

std::string OneShard(int ranks, std::string_view keys) {
  return absl::StrCat(R"({"mesh": "a=)", ranks, R"(", "placements": [{"shard": 0, )", keys, "}]}");
}

TEST(Layout, BoxesEqualPyTorchs) {
  const JsonValue golden = OrThrow(JsonValue::Parse(ReadWholeFile("testing/golden/shards.json")));
  const std::vector<JsonValue> cases = OrThrow(golden["cases"].AsList());
  ASSERT_EQ(cases.size(), 300);
  for (const JsonValue& test : cases) {
    std::string text;
    for (const int64_t size : OrThrow(ReadDims(test["mesh"]))) {
      absl::StrAppend(&text, text.empty() ? "" : ",", "x", text.size(), "=", size);
    }
    const BoundLayout bound =
        Bound(text + ":" + *test["placements"].AsString(), *ReadShape(test["shape"]));
    int rank = 0;
    for (const JsonValue& expected : OrThrow(test["ranks"].AsList())) {
      ASSERT_EQ(bound.LocalShape(rank), *ReadDims(expected["sizes"])) << bound.layout();
      std::vector<Piece> pieces;
      if (!expected["offsets"].is_null()) {
        pieces.push_back({*ReadBox(expected), Dims(bound.shape().size(), 0)});
      }
      ASSERT_EQ(bound.Pieces(rank++), pieces) << bound.layout();
    }
  }
}

TEST(Layout, PiecesOfEveryKindEqualTheDenseReference) {
  for (int seed = 0; seed < 10000; seed += kSweepStride) {
    Generator random(seed);
    const Shape shape = random.RandomShape();
    const Layout layout = random.RandomLayout(shape, 12);
    const BoundLayout bound = OrThrow(BoundLayout::Create(layout, shape));
    for (const auto& [rank, expected] : DenseLayout(layout, shape).by_rank) {
      ASSERT_EQ(bound.LocalShape(rank), DimsView(expected.local_shape)) << layout;
      ASSERT_EQ(layout.AddendOf(rank), expected.addend) << layout;
      Numbers local(expected.elements.size(), -1);
      for (const Piece& piece : bound.Pieces(rank)) {
        const bool is_flat = std::holds_alternative<FlatSpec>(layout.spec());
        const Numbers places =
            ElementsOf({piece.local_offsets, is_flat ? Dims{piece.box.volume()} : piece.box.sizes},
                       expected.local_shape);
        const Numbers elements = ElementsOf(piece.box, shape);
        ASSERT_FALSE(elements.empty());
        for (size_t i = 0; i < places.size(); ++i) local.at(places[i]) = elements[i];
      }
      ASSERT_EQ(local, expected.elements) << layout << " on " << ShapeToString(shape);
    }
    ASSERT_EQ(L(layout.ToString()), layout);
    ASSERT_EQ(L(layout.ToJson()), layout);
  }
}

TEST(Layout, CutsAsDocumented) {
  EXPECT_EQ(Held("a=4:S(0)", 9), "0,1,2/3,4,5/6,7,8/");
  EXPECT_EQ(Held(OneShard(4, R"("split": "even")"), 10), "0,1,2/3,4,5/6,7/8,9");
  EXPECT_EQ(Held(OneShard(4, R"("split": "nonempty")"), 9), "0,1/2,3/4,5/6,7,8");
  EXPECT_EQ(Held(OneShard(4, R"("split": "nonempty")"), 10), "0,1,2/3,4,5/6,7,8/9");
  EXPECT_EQ(Held(OneShard(3, R"("sizes": [1, 0, 3])"), 4), "0//1,2,3");
  EXPECT_EQ(Bound(OneShard(2, R"("unit": 128)"), {300}).LocalShape(1), Shape{44});
  EXPECT_EQ(Held(OneShard(2, R"("sections": [4, 4])"), 8), "0,1,4,5/2,3,6,7");
  EXPECT_EQ(Held(OneShard(4, R"("repeat": true)"), 2), "0/0/1/1");
  EXPECT_EQ(Held(OneShard(3, R"("repeat": true)"), 2), "0/1/");
  // Fused QKV with four query heads and two KV heads, and nine query heads cut by whole KV groups.
  EXPECT_EQ(Held(OneShard(4, R"("sections": [4, 2, 2], "repeat": [false, true, true])"), 8),
            "0,4,6/1,4,6/2,5,7/3,5,7");
  EXPECT_EQ(Held(OneShard(2, R"("sections": [9, 3], "unit": [3, 1])"), 12),
            "0,1,2,3,4,5,9,10/6,7,8,11");
  EXPECT_EQ(Held("a=2,b=2:S(0),S(0)", 5), "0,1/2/3/4");
  EXPECT_EQ(
      Held(R"j({"mesh": "a=2,b=2", "placements": ["S(0)", "S(0)"], "order": ["b", "a"]})j", 5),
      "0,1/3/2/4");
  EXPECT_EQ(Bound("a=2,b=2:S(0),S(1)", {3, 1}).LocalShape(3), (Shape{1, 0}));
  EXPECT_EQ(Bound("a=2@1:R", {3, 1}).LocalShape(0), Shape{0});
}

TEST(Layout, IsReadAsPeopleWriteIt) {
  const Layout expected = OrThrow(Layout::Create(*DeviceMesh::Create({{"dp", 2}, {"tp", 4}}),
                                                 {Shard{-1}, Partial{Reduction::kMax}}));
  const std::string json =
      R"j({"version": 1, "mesh": {"names": ["dp", "tp"], "shape": [2, 4.0]}, "placements": [{"shard": -1}, "P(max)"]})j";
  std::string utf16 = "\xff\xfe";
  for (const char letter : json) utf16 += {letter, '\0'};
  for (const std::string& text : std::vector<std::string>{
           "dp=2,tp=4:S(-1),P(max)", " dp = 2, tp = 4 : s( -1 ) , p(MAX)\n",
           "dp=2,tp=4:(Shard(dim=-1), Partial(max))",
           "dp=2,tp=4:[Shard(-1), Partial(reduce_op='max'),]", json, "\xef\xbb\xbf" + json,
           "// two\r\n/* lines */\r\n" + json + "\r\n", utf16}) {
    EXPECT_EQ(L(text), expected) << text;
  }
  EXPECT_EQ(L("a=2:(Replicate(),)"), L("a=2:R"));
  EXPECT_EQ(L("a=2:Partial()").ToString(), "a=2:P");
}

TEST(Layout, RefusesBadTextWithTheCauseAndTheFix) {
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {"dp=2,tp=4", "write MESH:PLACEMENTS"},
           {"dp=2,tp=4:S(0)", "1 placement; give one per axis"},
           {"a=2:R,R", "2 placements"},
           {"a=2:X", "'x' is not a placement"},
           {"a=2:S", "whole number"},
           {"a=2:S(1 0)", "whole number"},
           {"a=2:S(0", ") is missing"},
           {"a=2,b=2:S(0)R", "comma is missing"},
           {"a=2:S(4294967296)", "out of range"},
           {"a=2:P(median)", "use sum, avg"},
           {"a=2,b=2:P,P(max)", "mixes the reductions sum and max"},
           {R"({"mesh": "a=2", "placements": ["R"])", "not valid JSON: parse error at line 1"},
           {R"({"mesh": "a=2", "placement": ["R"]})",
            "placement: unknown key 'placement'; did you mean 'placements'?"},
           {OneShard(2, R"("sektions": [1])"),
            "placements[0].sektions: unknown key 'sektions'; did you mean 'sections'?"},
           {R"({"mesh": "a=2", "mesh": "a=4"})", "'mesh' is repeated"},
           {R"({"version": 2, "novelty": 1})", "version 2 is newer"},
           {R"({"mesh": "a=2"})", "has no \"placements\""},
           {R"({"mesh": 2})", "mesh: found 2; write a string"},
           {R"({"mesh": {"names": ["a"], "shape": [2], "ranks": [1, 1]}})",
            "mesh: rank 1 is repeated"},
           {R"({"mesh": "a=2,b=2", "placements": "R,R", "order": ["a"]})",
            "each of the axes a, b once"},
           {OneShard(2, R"("sizes": [1])"), "one size per rank"},
           {OneShard(2, R"("sizes": [1, 1], "unit": 2)"), "can't be combined"},
           {OneShard(2, R"("unit": 0)"), "1 or more"},
           {OneShard(2, R"("unit": [1, 2])"), "one per section"},
           {OneShard(2, R"("unit": 1.5)"), "whole number"},
           {OneShard(2, R"("unit": 18446744073709551615)"), "overflows"},
           {OneShard(2, R"("split": "odd")"), "use chunk, even, nonempty or zigzag"},
           {R"({"chunk": {"dim": 0, "ranks": []}})", "empty"},
           {R"({"chunk": {"ranks": [0]}})", "chunk.dim: this key is missing"},
           {R"({"mesh": "a=2", "flat": {"ranks": [0]}})", "keep only one"},
           {R"({"flat": {"ranks": [0, 1], "offsets": [1, 2]}})", "start at 0"},
           {std::string(100000, '['), "nests deeper"}}) {
    EXPECT_TRUE(FailsWith(Layout::Parse(text), words)) << text.substr(0, 100);
  }
}

TEST(Layout, RefusesAShapeThatItDoesNotFit) {
  const auto shards = [](std::string_view second) {
    return absl::StrCat(
        R"({"shards": [{"rank": 0, "offsets": [0, 0], "sizes": [2, 8]}, {"rank": 5, )", second,
        "}]}");
  };
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {"a=2:S(2)", "dim 2 is out of range for shape 4x8; use a dim from -2 to 1"},
           {"a=2:S(-3)", "dim -3 is out of range"},
           {OneShard(2, R"("sizes": [1, 2])"), "add up to 3, but the length being cut is 4"},
           {OneShard(2, R"("sections": [9223372036854775807, 5])"), "overflows"},
           {OneShard(5, R"("split": "nonempty")"), "can't share 4 elements among 5 ranks"},
           {R"j({"mesh": "a=3,b=2", "placements": ["S(1)", {"shard": 1, "sections": [1, 2]}]})j",
            "the length being cut is 2"},
           {shards(R"("offsets": [1, 0], "sizes": [3, 8])"),
            "rank 0, [0:2, 0:8], and that of rank 5, [1:4, 0:8], overlap"},
           {shards(R"("offsets": [2, 0], "sizes": [2, 7])"), "hole at index [2, 7]"},
           {shards(R"("offsets": [2, 0], "sizes": [3, 8])"), "doesn't fit"},
           {shards(R"("offsets": [2], "sizes": [2])"), "doesn't fit"},
           {R"({"flat": {"ranks": [0, 1], "offsets": [0, 33]}})",
            "passes the tensor's 32 elements"}}) {
    EXPECT_TRUE(FailsWith(BoundLayout::Create(L(text), {4, 8}), words)) << text;
  }
  EXPECT_TRUE(FailsWith(BoundLayout::Create(L("a=2:S(0)"), {}), "use R or P"));
}

TEST(LayoutRules, TheFirstMatchWinsAndItsKeysReplaceTheTopLevels) {
  const LayoutRules rules = OrThrow(LayoutRules::Load(WriteTempFile(
      "régles du modèle.json", R"j({"mesh": "tp=2", "placements": ["S(1)"], "tensors": [
      {"match": "layers.[01].*.up", "placements": ["S(0)"]}, {"match": "layers.*", "mesh": "tp=2@2"},
      {"match": "table[0]", "flat": {"ranks": [3]}}]})j")));
  EXPECT_EQ(rules.Choose("layers.1.mlp.up", 2)->layout, L("tp=2:S(0)"));
  EXPECT_EQ(rules.Choose("layers.2.mlp.up", 2)->layout, L("tp=2@2:S(1)"));
  EXPECT_EQ(rules.Choose("table[0]", 2)->layout, L(R"({"flat": {"ranks": [3]}})"));
  EXPECT_EQ(rules.Choose("head", 2)->layout, L("tp=2:S(1)"));
  EXPECT_EQ(rules.Choose("bias", 1)->layout, L("tp=2:R"));
  EXPECT_TRUE(rules.Choose("bias", 1)->replicated_for_lack_of_dim);
  // A rule that names a missing dim is a mistake, and stays one.
  EXPECT_EQ(rules.Choose("layers.0.mlp.up", 0)->layout, L("tp=2:S(0)"));
  EXPECT_TRUE(FailsWith(
      LayoutRules::Parse(R"({"mesh": "a=2", "tensors": [{"match": "x", "placements": ["R"]}]})")
          ->Find("y"),
      "no rule matches tensor 'y'"));
  EXPECT_TRUE(FailsWith(LayoutRules::Parse(R"({"tensors": [{"match": "x", "placements": ["R"]}]})"),
                        "tensors[0]: the layout has no \"mesh\""));
  EXPECT_TRUE(FailsWith(LayoutRules::Load("missing.json"), "No such file"));
}

TEST(Flat, OffsetsNeverPassTheElementCount) {
  EXPECT_EQ(*FlatOffsets({{0, 1, 2, 3}}, 5), (Numbers{0, 2, 4, 5}));
  EXPECT_EQ(*FlatOffsets({{0, 1, 2, 3}}, 2), (Numbers{0, 1, 2, 2}));
  EXPECT_EQ(*FlatOffsets({{0, 1}}, 0), (Numbers{0, 0}));
  EXPECT_EQ(*FlatOffsets({{4, 2}, {0, 7}}, 7), (Numbers{0, 7}));
  EXPECT_TRUE(FailsWith(FlatOffsets({{0, 1}, {0, 8}}, 7), "passes"));
}

TEST(Flat, SplitSizesFollowFromTwoListsOfOffsets) {
  EXPECT_EQ(FlatSplitSizes({0, 3, 6, 9}, {0, 1, 2, 10}, 12, 0)->input_split_sizes,
            (Numbers{1, 1, 1, 0}));
  EXPECT_EQ(FlatSplitSizes({0, 3, 6, 9}, {0, 1, 2, 10}, 12, 2)->output_split_sizes,
            (Numbers{1, 3, 3, 1}));
  EXPECT_TRUE(FailsWith(FlatSplitSizes({0, 3}, {0}, 12, 0), "one per rank"));
  EXPECT_TRUE(FailsWith(FlatSplitSizes({0, 3}, {0, 13}, 12, 0), "passes"));
  EXPECT_TRUE(FailsWith(FlatSplitSizes({0, 3}, {0, 3}, 12, 2), "outside"));
}

TEST(Conversions, GiveTheSimplestForm) {
  EXPECT_EQ(*ToPlacements(Bound(R"({"chunk": {"dim": -1, "ranks": [1, 2]}})", {4, 5})),
            L("rank=2@1:S(1)"));
  EXPECT_EQ(*ToPlacements(Bound(R"({"flat": {"ranks": [0, 1], "offsets": [0, 5]}})", {4, 5})),
            L(R"({"mesh": "rank=2", "placements": [{"shard": 0, "sizes": [1, 3]}]})"));
  EXPECT_EQ(*ToPlacements(*BoundLayout::Create(
                *ToEnumerableSpec(Bound("a=2,b=2,c=2:S(0),S(1),R", {4, 5})), {4, 5})),
            L("dim0=2,dim1=2,replica=2:S(0),S(1),R"));
  EXPECT_EQ(*ToChunkSpec(Bound("a=2,b=2:S(1),S(1)", {3, 8})),
            L(R"({"chunk": {"dim": 1, "ranks": [0, 1, 2, 3]}})"));
  EXPECT_EQ(*ToFlatSpec(Bound("a=2,b=2:S(0),S(1)", {2, 5})),
            L(R"({"flat": {"ranks": [0, 1, 2, 3], "offsets": [0, 3, 5, 8]}})"));
  EXPECT_TRUE(FailsWith(ToChunkSpec(Bound("a=2,b=2:S(0),S(0)", {5})), "ceil-sized"));
  EXPECT_TRUE(FailsWith(ToFlatSpec(Bound("a=2:S(1)", {2, 4})), "one run"));
  EXPECT_TRUE(FailsWith(ToFlatSpec(Bound("a=2:R", {4})), "replicas"));
  EXPECT_TRUE(FailsWith(ToEnumerableSpec(Bound("a=2:P", {4})), "Partial"));
  EXPECT_TRUE(FailsWith(ToEnumerableSpec(Bound(OneShard(2, R"("sections": [4, 4])"), {8})),
                        "more than one box"));
  EXPECT_TRUE(FailsWith(ToPlacements(Bound(R"({"flat": {"ranks": [0, 1]}})", {3, 3})),
                        "more than one box"));
}

TEST(Conversions, AreExactAndFindTheWayBack) {
  int converted = 0;
  for (int seed = 0; seed < 10000; seed += kSweepStride) {
    Generator random(seed);
    const Shape shape = random.RandomShape();
    const BoundLayout original = OrThrow(BoundLayout::Create(random.RandomLayout(shape, 8), shape));
    const DenseLayout expected(original.layout(), shape);
    // In the order of Layout::Spec.
    const std::array conversions = {ToPlacements, ToChunkSpec, ToEnumerableSpec, ToFlatSpec};
    for (const auto convert : conversions) {
      const absl::StatusOr<Layout> other = convert(original);
      if (!other.ok()) continue;
      ++converted;
      const DenseLayout found(*other, shape);
      ASSERT_EQ(found.by_rank.size(), expected.by_rank.size())
          << original.layout() << " to " << *other;
      for (const auto& [rank, shard] : expected.by_rank) {
        ASSERT_EQ(found.by_rank.at(rank).elements, shard.elements)
            << original.layout() << " to " << *other;
      }
      // Under another cut, repeat can give boxes unequal replicas, which ToPlacements refuses.
      if (original.layout().ToJson().find("repeat") != std::string::npos) continue;
      ASSERT_OK(conversions[original.layout().spec().index()](
          OrThrow(BoundLayout::Create(*other, shape))))
          << original.layout() << " to " << *other << " on " << ShapeToString(shape);
    }
  }
  EXPECT_GT(converted, 15000 / kSweepStride);
}

}  // namespace
}  // namespace dtensor::testing
