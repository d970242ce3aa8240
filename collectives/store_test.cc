// The three stores, and worlds that meet at them. Every socket is on the loopback interface.

#include "dtensor/collectives/store.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/descriptor.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/collectives/internal/bootstrap/secure_channel.h"
#include "dtensor/collectives/join.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

using namespace std::chrono_literals;

constexpr Store::Timeout kLong = 60s;
constexpr const char* kSecret = "a secret that is long enough";

sockaddr_in Loopback(int port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}}; }

int FreePort() {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address = Loopback(0);
  socklen_t length = sizeof(address);
  EXPECT_EQ(bind(probe.file(), reinterpret_cast<sockaddr*>(&address), length), 0);
  getsockname(probe.file(), reinterpret_cast<sockaddr*>(&address), &length);
  return ntohs(address.sin_port);
}

ServedStoreOptions OnLoopback(bool is_server, std::string name = "job",
                              std::string secret = kSecret) {
  return {is_server, std::move(name), kLong, std::move(secret), "127.0.0.1"};
}

void OnThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

class EveryStore : public ::testing::TestWithParam<std::string> {
 protected:
  std::unique_ptr<Store> Open(bool is_server = false) const {
    return OrThrow(GetParam() == "folder" ? OpenFolderStore(TempPath(name_ + "/a folder"))
                   : GetParam() == "host"
                       ? OpenHostStore(OnLoopback(is_server, name_))
                       : OpenTcpStore("127.0.0.1", port_, OnLoopback(is_server)));
  }

  absl::StatusOr<std::unique_ptr<World>> Join(int rank, int size,
                                              Store::Timeout timeout = kLong) const {
    return JoinWorld(rank, size, *Open(), {.world = {.timeout = timeout}, .announce = false});
  }

  const std::string name_ = RandomToken();
  const int port_ = FreePort();
};

INSTANTIATE_TEST_SUITE_P(Stores, EveryStore, ::testing::Values("host", "tcp", "folder"),
                         [](const auto& about) { return about.param; });

TEST_P(EveryStore, HoldsAnyBytes) {
  const auto server = Open(true);
  const auto client = Open();
  const std::string keys[] = {"", "../up", std::string("a\0b", 3), "a", std::string(5000, 'k')};
  const std::string values[] = {std::string(3 << 20, '\xff'), "", std::string(1, '\0'), "x", "y"};
  for (int i = 0; i < 5; ++i) EXPECT_OK(client->Set(keys[i], values[i], kLong));
  for (int i = 0; i < 5; ++i) EXPECT_TRUE(OrThrow(server->Get(keys[i], 0ms)) == values[i]) << i;
  EXPECT_OK(server->Set("a", "again", kLong));
  EXPECT_EQ(OrThrow(client->Get("a", Store::Timeout::max())), "again");
}

TEST_P(EveryStore, WaitsForKeysUntilTheDeadline) {
  const auto server = Open(true);
  const auto client = Open();
  for (const Store::Timeout timeout : {-1ms, 0ms, 30ms})
    EXPECT_TRUE(absl::IsDeadlineExceeded(client->Get("late", timeout).status()));
  auto waiting =
      std::async(std::launch::async, [&] { return client->Wait({"late", "later"}, kLong); });
  EXPECT_OK(server->Set("late", "", kLong));
  EXPECT_EQ(waiting.wait_for(30ms), std::future_status::timeout);
  EXPECT_OK(server->Set("later", "", kLong));
  EXPECT_OK(waiting.get());
}

TEST_P(EveryStore, AddsAtomically) {
  const auto server = Open(true);
  std::vector<int64_t> sums(4 * 25);
  OnThreads(4, [&](int thread) {
    const auto client = Open();
    for (int i = 0; i < 25; ++i) sums[thread * 25 + i] = OrThrow(client->Add("count", 2, kLong));
  });
  std::ranges::sort(sums);
  for (int i = 0; i < 100; ++i) EXPECT_EQ(sums[i], 2 * i + 2);
  EXPECT_TRUE(FailsWith(server->Add("count", INT64_MAX, kLong), "overflow"));
  EXPECT_EQ(OrThrow(server->Get("count", kLong)), "200");
  EXPECT_OK(server->Set("word", "x", kLong));
  EXPECT_FALSE(server->Add("word", 1, kLong).ok());
}

TEST_P(EveryStore, WorldsMeetAgainAfterWhateverCameBefore) {
  const auto server = Open(true);
  // These leave their keys behind.
  EXPECT_TRUE(FailsWith(Join(2, 3, 20ms), "rank 2 waited 20 ms for rank 0 to join"));
  EXPECT_TRUE(FailsWith(Join(0, 4, 20ms), "for rank 1 and 2 others to join"));
  for (const int size : {3, 3, 1, 5}) {
    OnThreads(size, [&](int rank) {
      if (rank == size - 1) std::this_thread::sleep_for(20ms);
      const auto world = OrThrow(Join(rank, size));
      EXPECT_EQ(world->ToString(),
                absl::StrCat("rank ", rank, " of ", size, " on 1 host, with shm on cpu"));
      const Tensor own = Tensor::Full({}, rank, DType::kI32);
      EXPECT_EQ(OrThrow(AllReduce(*world, world->ranks(), own)).At({}).ToInteger(),
                size * (size - 1) / 2);
    });
  }
}

TEST_P(EveryStore, EveryRankLearnsWhyAJoinFailed) {
  const auto server = Open(true);
  OnThreads(2, [&](int rank) {
    EXPECT_TRUE(FailsWith(Join(rank, 3, rank == 0 ? 2s : kLong), "for rank 2 to join"));
  });
  OnThreads(3, [&](int rank) {
    EXPECT_TRUE(
        FailsWith(Join(rank, rank == 1 ? 4 : 3), "rank 0 and rank 1 disagree on the number"));
  });
  OnThreads(2, [&](int rank) {
    EXPECT_TRUE(FailsWith(JoinWorld(rank, 2, *Open(), {.world = {.memory_budget = 4096 << rank}}),
                          "rank 0 and rank 1 differ"));
  });
  EXPECT_TRUE(FailsWith(Join(2, 2), "the rank is 2, outside 0 to 1"));
  EXPECT_TRUE(FailsWith(Join(0, 0), "the size is 0"));
  EXPECT_TRUE(FailsWith(JoinWorld(0, 1, *server, {.backend = Backend::kShm, .mpi_communicator = 0}),
                        "use ucx"));
}

TEST(TcpStore, AnswersOnlyThoseWithTheSecretAndTheName) {
  const int port = FreePort();
  auto server = OrThrow(OpenTcpStore("127.0.0.1", port, OnLoopback(true)));
  EXPECT_TRUE(FailsWith(OpenTcpStore("127.0.0.1", port, OnLoopback(true)), "can't listen on port"));
  for (ServedStoreOptions wrong :
       {OnLoopback(false, "other"), OnLoopback(false, "job", "another that is long enough")}) {
    wrong.timeout = 50ms;
    EXPECT_TRUE(
        FailsWith(OpenTcpStore("127.0.0.1", port, wrong), "is another job, or has another secret"));
  }
  const auto client = OrThrow(OpenTcpStore("127.0.0.1", port, OnLoopback(false)));
  server.reset();
  EXPECT_TRUE(FailsWith(client->Get("key", kLong), "server has gone"));
}

TEST(TcpStore, StrayConnectionsHoldUpNobody) {
  const int port = FreePort();
  const auto server = OrThrow(OpenTcpStore("127.0.0.1", port, OnLoopback(true)));
  EXPECT_OK(server->Set("key", "value", kLong));
  std::vector<Descriptor> strays;
  const sockaddr_in address = Loopback(port);
  // More than it keeps. They say nothing, a part of a greeting, or too much.
  for (int i = 0; i < 400; ++i) {
    const int file = strays.emplace_back(socket(AF_INET, SOCK_STREAM, 0)).file();
    ASSERT_EQ(connect(file, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
    const std::string noise(std::array{0, 10, 40, 1000}[i % 4], '\xff');
    send(file, noise.data(), noise.size(), MSG_NOSIGNAL);
  }
  EXPECT_EQ(OrThrow(OrThrow(OpenTcpStore("127.0.0.1", port, OnLoopback(false)))->Get("key", kLong)),
            "value");
}

TEST(SecureChannel, HidesMessagesAndNoticesAChangeOrARepeat) {
  for (const std::string_view fault : {"none", "change", "repeat"}) {
    int to_client[2];
    int to_server[2];
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, to_client) +
                  socketpair(AF_UNIX, SOCK_STREAM, 0, to_server),
              0);
    const Descriptor client_wire(to_client[1]);
    const Descriptor server_wire(to_server[1]);
    SecureChannel client(Descriptor{to_client[0]}, Digest({"key"}), false);
    SecureChannel server(Descriptor{to_server[0]}, Digest({"key"}), true);
    const auto take = [](const Descriptor& wire) {
      std::string bytes(1000, '\0');
      bytes.resize(
          std::max<ssize_t>(recv(wire.file(), bytes.data(), bytes.size(), MSG_DONTWAIT), 0));
      return bytes;
    };
    const auto give = [](const Descriptor& wire, const std::string& bytes, SecureChannel& end) {
      send(wire.file(), bytes.data(), bytes.size(), 0);
      end.Advance();
    };
    for (int turn = 0; turn < 4; ++turn) {
      give(server_wire, take(client_wire), server);
      give(client_wire, take(server_wire), client);
    }
    ASSERT_EQ(client.state(), SecureChannel::State::kTrusted);
    client.Send("the id of the job");
    std::string sealed = take(client_wire);
    EXPECT_EQ(sealed.find("the job"), std::string::npos);
    if (fault == "change") sealed.back() ^= 1;
    give(server_wire, fault == "repeat" ? sealed + sealed : sealed, server);
    EXPECT_EQ(server.Take().value_or("nothing"),
              fault == "change" ? "nothing" : "the id of the job");
    EXPECT_FALSE(server.Take());
    EXPECT_EQ(server.is_open(), fault == "none");
  }
}

TEST(Secret, ComesFromTheVariableOrAPrivateFile) {
  setenv("DTENSOR_SECRET", " 0123456789abcdef\r\n", 1);
  EXPECT_EQ(OrThrow(FindSecret("")), "0123456789abcdef");
  setenv("DTENSOR_SECRET", "hunter2", 1);
  EXPECT_TRUE(FailsWith(FindSecret(""), "DTENSOR_SECRET has fewer than 16"));
  EXPECT_EQ(FindSecret("").status().message().find("hunter2"), std::string::npos);
  unsetenv("DTENSOR_SECRET");
  unsetenv("HOME");
  EXPECT_TRUE(FailsWith(FindSecret(""), "set DTENSOR_SECRET"));

  const std::string home = TempPath(RandomToken());
  setenv("HOME", home.c_str(), 1);
  std::vector<std::string> found(8);
  OnThreads(8, [&](int i) { found[i] = OrThrow(FindSecret("")); });
  EXPECT_EQ(found, std::vector(8, found[0]));
  ASSERT_EQ(chmod((home + "/.config/dtensor/secret").c_str(), 0644), 0);
  EXPECT_TRUE(FailsWith(FindSecret(""), "other users may read"));
}

TEST(FolderStore, RefusesAFolderThatOthersMayEnter) {
  const std::string path = TempPath(RandomToken());
  ASSERT_OK(OpenFolderStore(path).status());
  std::filesystem::permissions(*std::filesystem::directory_iterator(path),
                               std::filesystem::perms::all);
  EXPECT_TRUE(FailsWith(OpenFolderStore(path), "other users may enter"));
  EXPECT_TRUE(FailsWith(OpenFolderStore(WriteTempFile("a file", "")), "Not a directory"));
}

}  // namespace
}  // namespace dtensor::testing
