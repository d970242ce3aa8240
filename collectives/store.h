#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Keys and values that the processes of a job share, so that they can find each other. Both are any
// bytes. A call that outlasts its timeout returns DeadlineExceeded. Use one from one thread at a
// time.
//
// Whoever can read a job's store can join the job, so a store of your own must keep strangers out.
class Store {
 public:
  using Timeout = std::chrono::milliseconds;

  virtual ~Store() = default;

  virtual absl::Status Set(std::string_view key, std::string_view value, Timeout timeout) = 0;
  // Waits until the key has a value. With a timeout of 0, it only looks.
  virtual absl::StatusOr<std::string> Get(std::string_view key, Timeout timeout) = 0;
  // Adds to a decimal integer that starts at 0, atomically, and returns the sum.
  virtual absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount, Timeout timeout) = 0;

  // Waits until every key has a value.
  absl::Status Wait(absl::Span<const std::string> keys, Timeout timeout);
};

// Of a store that one of the processes serves, for as long as it keeps that Store.
struct ServedStoreOptions {
  // True in exactly one process.
  bool is_server = false;
  // Stores with different names never meet.
  std::string name = {};
  // How long the others wait for the server to appear.
  Store::Timeout timeout = std::chrono::minutes(10);
  // For TCP, at least 16 characters that nobody can guess. By default DTENSOR_SECRET, or else a
  // private file in the home folder, which is made on first use.
  std::string secret = {};
  // For TCP, where the server listens. By default on every interface.
  std::string listen_address = {};
};

// For the processes of one user on this host. The kernel vouches for each.
absl::StatusOr<std::unique_ptr<Store>> OpenHostStore(const ServedStoreOptions& options);

// Each end proves that it knows the secret, and what passes between them is encrypted.
absl::StatusOr<std::unique_ptr<Store>> OpenTcpStore(const std::string& host, int port,
                                                    const ServedStoreOptions& options);

// For processes of one user that share a file system. It keeps a file for each key, in a folder
// that only the user can enter, under `path`. They stay until you remove them.
absl::StatusOr<std::unique_ptr<Store>> OpenFolderStore(const std::string& path);

}  // namespace dtensor

#pragma GCC visibility pop
