#include "dtensor/mesh/device_mesh.h"

#include "dtensor/mesh/hosts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

using Ranks = std::vector<int>;

DeviceMesh Mesh(std::string_view text) { return OrThrow(DeviceMesh::Parse(text)); }

TEST(DeviceMesh, NumbersRanksRowMajorFromItsFirst) {
  EXPECT_EQ(Mesh("tp=3@2").ranks(), (Ranks{2, 3, 4}));
  EXPECT_EQ(Mesh(" dp = 2 , tp = 4 ").CoordinatesOf(6), (Dims{1, 2}));
  EXPECT_EQ(Mesh("tp=3@2").CoordinatesOf(1), std::nullopt);
  EXPECT_EQ(*Mesh("DP=2,TP=4").FindAxis("tp"), 1);
  for (const char* text : {"dp=2,tp=4", "tp=3@2", "a=2,b=2@[3,0,9,1]"}) {
    EXPECT_EQ(Mesh(text).ToString(), text);
  }
}

TEST(DeviceMesh, TakesAnyRankOrder) {
  const DeviceMesh mesh = OrThrow(DeviceMesh::Create({{"a", 2}, {"b", 3}}, {7, 2, 9, 0, 4, 1}));
  for (const int rank : mesh.ranks()) EXPECT_EQ(*mesh.RankAt(*mesh.CoordinatesOf(rank)), rank);
  EXPECT_EQ(mesh.CoordinatesOf(4), (Dims{1, 1}));
  EXPECT_FALSE(mesh.Contains(3));
  EXPECT_EQ(*mesh.Group({"a"}, 4), (Ranks{2, 4}));
  EXPECT_TRUE(FailsWith(mesh.RankAt({2, 0}), "outside"));
}

TEST(DeviceMesh, GivesSubMeshesAndFlattenedGroups) {
  const DeviceMesh mesh = Mesh("tp=2,dp=3,cp=2");
  EXPECT_EQ(*mesh.SubMesh({"dp"}, 9), Mesh("dp=3@[7,9,11]"));
  EXPECT_EQ(*mesh.SubMesh({"cp", "tp"}, 9), Mesh("cp=2,tp=2@[2,8,3,9]"));
  EXPECT_EQ(*mesh.Group({"tp", "cp"}, 9), (Ranks{2, 3, 8, 9}));
  EXPECT_EQ(*mesh.Group({}, 9), Ranks{9});
  EXPECT_EQ(*mesh.Flatten({"tp", "cp"}, "model"), Mesh("model=4,dp=3@[0,2,4,1,3,5,6,8,10,7,9,11]"));
  EXPECT_EQ(*mesh.Flatten({"tp", "cp"}, "model")->Group({"model"}, 9), (Ranks{2, 3, 8, 9}));
  EXPECT_TRUE(FailsWith(mesh.SubMesh({"pp"}, 0), "no axis 'pp'; use one of tp, dp, cp"));
  EXPECT_TRUE(FailsWith(mesh.Group({"tp", "tp"}, 0), "repeated"));
  EXPECT_TRUE(FailsWith(mesh.Group({"tp"}, 12), "rank 12 is not in mesh"));
  EXPECT_TRUE(FailsWith(mesh.Flatten({"tp", "cp"}, "dp"), "repeated"));
}

TEST(DeviceMesh, RefusesBadInputWithTheFix) {
  for (const auto& [text, words] : {std::pair{"", "write NAME=SIZE"},
                                    {"2,4", "write NAME=SIZE"},
                                    {"dp=2,DP=2", "'DP' is repeated; give each axis its own name"},
                                    {"dp=0", "use 1 or more"},
                                    {"dp=two", "whole number"},
                                    {"=2", "can't name"},
                                    {"a b=2", "can't name"},
                                    {"a=4294967296,b=4294967296", "overflows"},
                                    {"a=99999999999999999999", "overflows"},
                                    {"a=2@-1", "out of range"},
                                    {"a=2@1048575", "out of range"},
                                    {"a=2@1,b=2", "whole number"},
                                    {"a=2@[1,1]", "rank 1 is repeated; list each rank once"},
                                    {"a=2@[1]", "list exactly 2"}}) {
    EXPECT_TRUE(FailsWith(DeviceMesh::Parse(text), words)) << text;
  }
}

TEST(Hosts, GroupsAMeshsRanks) {
  EXPECT_EQ(Hosts().Partition(Mesh("a=3").ranks()), (std::vector<Ranks>{{0, 1, 2}}));
  EXPECT_EQ(Hosts::WithRanksPerHost(2)->Partition(Mesh("a=4@1").ranks()),
            (std::vector<Ranks>{{1}, {2, 3}, {4}}));
  EXPECT_EQ(Hosts::FromList({70, -5, 70})->Partition({2, 1, 0}), (std::vector<Ranks>{{2, 0}, {1}}));
  EXPECT_TRUE(FailsWith(Hosts::WithRanksPerHost(0), "1 or more"));
}

}  // namespace
}  // namespace dtensor::testing
