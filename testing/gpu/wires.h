#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

namespace dtensor::testing::gpu {

// What a message says about the call that sent it. Both ends must say the same.
struct Envelope {
  friend bool operator==(const Envelope&, const Envelope&) = default;

  int64_t kind;
  int64_t count;
  int64_t type;
  int64_t reduction = 0;
  int64_t root = 0;
  // How many collectives its group has, since NCCL chooses algorithms for a whole group.
  int64_t grouped = 0;
};

// Carries messages one way, a chunk at a time. It holds chunks back only for an aborted sender.
struct Wire {
  static constexpr int64_t kChunkBytes = 16 << 10;
  static constexpr uint64_t kSlots = 4;

  struct Slot {
    Envelope envelope;
    bool is_from_aborted;
    std::byte chunk[kChunkBytes];
  };

  // The receiver's end, and the sender's.
  std::atomic<bool> is_connected[2];
  // A small message to an aborted receiver is lost, and its send ends.
  std::atomic<bool> is_receiver_aborted;
  // In messages.
  std::atomic<uint64_t> requested;
  std::atomic<uint64_t> delivered;
  // In chunks.
  std::atomic<uint64_t> written;
  std::atomic<uint64_t> read;
  Slot slots[kSlots];
};

// One rank's mapping of what the ranks of a communicator share: a file that is removed once they
// all have it.
class Wires {
 public:
  static constexpr int kMostRanks = 64;

  struct Member {
    // Of its host and GPU. 0 until it has come.
    std::atomic<uint64_t> identity;
    std::atomic<int> splits;
    // Of its last two splits.
    int colors[2];
    int keys[2];
  };

  Wires(const std::string& name, int size);
  Wires(const Wires&) = delete;
  Wires& operator=(const Wires&) = delete;
  ~Wires();

  Member& member(int rank) const { return static_cast<Member*>(memory_)[rank]; }
  Wire& wire(int from, int to, bool for_collectives) const;
  void RemoveFile() const;

 private:
  const std::string path_;
  const int size_;
  const size_t bytes_;
  void* memory_;
};

// One message under way, at one of its ends.
class Passage {
 public:
  Passage(Wire& wire, bool is_send, const Envelope& envelope, int64_t bytes)
      : wire_(&wire), is_send_(is_send), envelope_(envelope), bytes_(bytes) {}

  std::pair<const Wire*, bool> end() const { return {wire_, is_send_}; }
  // Whether the other end has begun.
  bool IsWanted() const;
  void Begin(std::byte* data);
  // Returns whether it got anything done.
  bool Advance();
  // Ends it at once. A send leaves what the wire has room for, or zeros in its place.
  void Abort(bool sends_zeros);
  bool is_done() const { return is_done_; }
  bool is_mismatched() const { return is_mismatched_; }

 private:
  void Write(bool is_aborted, bool sends_zeros);

  Wire* wire_;
  bool is_send_;
  Envelope envelope_;
  int64_t bytes_;
  std::byte* data_ = nullptr;
  int64_t moved_ = 0;
  bool has_written_all_ = false;
  bool is_done_ = false;
  bool is_mismatched_ = false;
};

}  // namespace dtensor::testing::gpu
