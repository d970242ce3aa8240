#include <cmath>
#include <limits>

#include "dtensor/tensor/box.h"
#include "dtensor/tensor/reduction.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

uint16_t Encode(DType dtype, double value) {
  uint16_t bits = 0;
  Scalar(value).Store(dtype, &bits);
  return bits;
}

double Decode(DType dtype, uint16_t bits) { return Scalar::Load(dtype, &bits).ToDouble(); }

TEST(DType, ReadsOurNamesPyTorchsAndSafetensors) {
  for (const DType dtype : kAllDTypes) EXPECT_EQ(*ParseDType(ToString(dtype)), dtype);
  EXPECT_EQ(*ParseDType("F8_E4M3"), DType::kE4M3);
  EXPECT_EQ(*ParseDType("torch.bfloat16"), DType::kBF16);
  EXPECT_EQ(*ParseDType("float8_e4m3fn"), DType::kE4M3);
  EXPECT_EQ(*ParseDType("Half"), DType::kF16);
  EXPECT_EQ(*ParseDType("torch.long"), DType::kI64);
  for (const char* name : {"", "torch.", "u16", "float8_e4m3fnuz"}) {
    EXPECT_TRUE(FailsWith(ParseDType(name), "use one of f64"));
  }
}

TEST(NarrowFloat, HasTheValuesOfItsFormat) {
  const struct {
    DType dtype;
    uint16_t bits;
    double value;
  } cases[] = {
      {DType::kF16, 0x3c00, 1},         {DType::kF16, 0x7bff, 65504},
      {DType::kF16, 0x0001, 0x1p-24},   {DType::kF16, 0xfc00, -kInfinity},
      {DType::kBF16, 0x3f80, 1},        {DType::kBF16, 0x7f7f, 0x1.fep127},
      {DType::kBF16, 0x0001, 0x1p-133}, {DType::kBF16, 0xc2f7, -123.5},
      {DType::kE4M3, 0x38, 1},          {DType::kE4M3, 0x7e, 448},
      {DType::kE4M3, 0x01, 0x1p-9},     {DType::kE4M3, 0xf8, -256},
      {DType::kE5M2, 0x3c, 1},          {DType::kE5M2, 0x7b, 57344},
      {DType::kE5M2, 0x01, 0x1p-16},    {DType::kE5M2, 0x7c, kInfinity},
  };
  for (const auto& [dtype, bits, value] : cases) {
    EXPECT_EQ(Decode(dtype, bits), value);
    EXPECT_EQ(Encode(dtype, value), bits);
  }
  EXPECT_EQ(Encode(DType::kE4M3, kInfinity), 0x7e);
  EXPECT_EQ(Encode(DType::kE4M3, -1000), 0xfe);
  EXPECT_EQ(Encode(DType::kE5M2, 61440), 0x7c);
  EXPECT_EQ(Encode(DType::kF16, 65519.99), 0x7bff);
  EXPECT_EQ(Encode(DType::kF16, 65520), 0x7c00);
  EXPECT_EQ(Encode(DType::kBF16, 1e300), 0x7f80);
  EXPECT_EQ(Encode(DType::kBF16, -1e-300), 0x8000);
}

TEST(NarrowFloat, RoundsEveryGapToNearestEven) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kE4M3, DType::kE5M2}) {
    EXPECT_TRUE(std::isnan(Decode(dtype, Encode(dtype, std::nan("")))));
    for (uint16_t bits = 0; std::isfinite(Decode(dtype, bits + 1)); ++bits) {
      const double middle = (Decode(dtype, bits) + Decode(dtype, bits + 1)) / 2;
      ASSERT_EQ(Encode(dtype, Decode(dtype, bits)), bits);
      ASSERT_EQ(Encode(dtype, std::nextafter(middle, 0)), bits);
      ASSERT_EQ(Encode(dtype, middle), bits + bits % 2);
      ASSERT_EQ(Encode(dtype, std::nextafter(middle, kInfinity)), bits + 1);
    }
  }
}

TEST(Scalar, KeepsIntegersExactAndDefinesEveryConversion) {
  int64_t element = 0;
  Scalar((int64_t{1} << 62) + 1).Store(DType::kI64, &element);
  EXPECT_EQ(Scalar::Load(DType::kI64, &element).ToInteger(), (int64_t{1} << 62) + 1);
  EXPECT_EQ(Scalar(-2.9).ToInteger(), -2);
  EXPECT_EQ(Scalar(std::nan("")).ToInteger(), 0);
  EXPECT_EQ(Scalar(kInfinity).ToInteger(), std::numeric_limits<int64_t>::max());
  EXPECT_EQ(Decode(DType::kU8, Encode(DType::kU8, -1)), 255);
  EXPECT_EQ(Decode(DType::kBool, Encode(DType::kBool, 0.5)), 1);
  EXPECT_EQ(IdentityOf(Reduction::kMax, DType::kI16).ToInteger(), -32768);
  EXPECT_EQ(IdentityOf(Reduction::kMin, DType::kI64).ToInteger(),
            std::numeric_limits<int64_t>::max());
}

TEST(Shape, IsReadAsPeopleWriteIt) {
  for (const char* text :
       {"8x6", "8X6", " 8 x 6 ", "8×6", "8,6", "(8, 6)", "[8,6]", "torch.Size([8, 6])"}) {
    EXPECT_EQ(*ParseShape(text), (Shape{8, 6})) << text;
  }
  for (const char* text : {"scalar", "()", "[]"}) EXPECT_EQ(*ParseShape(text), Shape{});
  EXPECT_EQ(*ParseShape("(8,)"), Shape{8});
  EXPECT_EQ(*ParseShape("0x6"), (Shape{0, 6}));
  for (const char* text : {"8x", "x6", "8 6", "8.5", "eight"}) {
    EXPECT_TRUE(FailsWith(ParseShape(text), "write it like 8x6")) << text;
  }
  EXPECT_TRUE(FailsWith(ParseShape("8x-6"), "negative"));
  for (const char* text :
       {"99999999999999999999", "4294967296x4294967296", "0x4294967296x4294967296"}) {
    EXPECT_TRUE(FailsWith(ParseShape(text), "overflows"));
  }
  EXPECT_TRUE(FailsWith(CheckShape({int64_t{1} << 61}, DType::kF32), "overflows"));
}

TEST(Box, EveryRangeIsCoveredInOrderByFewBoxes) {
  const Shape shape = {5, 6, 7};
  const Box box{{1, 2, 3}, {3, 2, 4}};
  const std::vector<int64_t> all = ElementsOf(box, shape);
  for (int64_t begin = 0; begin <= box.volume(); ++begin) {
    for (int64_t end = begin; end <= box.volume(); ++end) {
      std::vector<int64_t> covered;
      int boxes = 0;
      ForEachBoxOfRange(box, {begin, end}, [&](const Box& part) {
        ++boxes;
        for (const int64_t element : ElementsOf(part, shape)) covered.push_back(element);
      });
      ASSERT_EQ(covered, std::vector(all.begin() + begin, all.begin() + end));
      ASSERT_LE(boxes, 5);
    }
  }
}

TEST(Box, ChunksDoNotOverflow) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  EXPECT_EQ(ChunkPart(kMost, 2, 1), (Range{kMost / 2 + 1, kMost}));
  EXPECT_FALSE((Box{{kMost}, {kMost}}).FitsIn({8}));
}

}  // namespace
}  // namespace dtensor::testing
