#include "dtensor/testing/gpu/wires.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace dtensor::testing::gpu {
namespace {

constexpr size_t kMembersBytes = Wires::kMostRanks * sizeof(Wires::Member);

std::string PathOf(const std::string& name) {
  const char* folder = std::getenv("TEST_TMPDIR");
  return std::string(folder != nullptr ? folder : "/tmp") + "/nccl-fake-" + name;
}

}  // namespace

Wires::Wires(const std::string& name, int size)
    : path_(PathOf(name)), size_(size), bytes_(kMembersBytes + sizeof(Wire) * 2 * size * size) {
  const int file = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  memory_ = ftruncate(file, static_cast<off_t>(bytes_)) == 0
                ? mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                : MAP_FAILED;
  if (memory_ == MAP_FAILED) {
    std::perror(path_.c_str());
    std::abort();
  }
  close(file);
}

Wires::~Wires() { munmap(memory_, bytes_); }

Wire& Wires::wire(int from, int to, bool for_collectives) const {
  auto* wires = reinterpret_cast<Wire*>(static_cast<std::byte*>(memory_) + kMembersBytes);
  return wires[(from * size_ + to) * 2 + (for_collectives ? 1 : 0)];
}

void Wires::RemoveFile() const { unlink(path_.c_str()); }

bool Passage::IsWanted() const {
  return is_send_ ? wire_->requested > wire_->delivered : wire_->written > wire_->read;
}

void Passage::Begin(std::byte* data) {
  data_ = data;
  if (!is_send_) ++wire_->requested;
}

void Passage::Write(bool is_aborted, bool sends_zeros) {
  Wire::Slot& slot = wire_->slots[wire_->written % Wire::kSlots];
  const int64_t bytes = std::min(bytes_ - moved_, Wire::kChunkBytes);
  slot.envelope = envelope_;
  slot.is_from_aborted = is_aborted;
  sends_zeros ? std::fill_n(slot.chunk, bytes, std::byte{})
              : std::copy_n(data_ + moved_, bytes, slot.chunk);
  moved_ += bytes;
  has_written_all_ = moved_ == bytes_;
  ++wire_->written;
}

void Passage::Abort(bool sends_zeros) {
  while (is_send_ && !is_done_ && !has_written_all_ && wire_->written - wire_->read < Wire::kSlots)
    Write(/*is_aborted=*/true, sends_zeros);
  is_done_ = true;
}

bool Passage::Advance() {
  if (is_send_ && wire_->is_receiver_aborted && bytes_ <= Wire::kChunkBytes) return is_done_ = true;
  const bool is_full = wire_->written > wire_->read;
  if (is_full == is_send_ || is_mismatched_) return false;
  if (has_written_all_) return is_done_ = true;
  if (is_send_) return Write(/*is_aborted=*/false, /*sends_zeros=*/false), true;
  const Wire::Slot& slot = wire_->slots[wire_->read % Wire::kSlots];
  // An aborted rank keeps no contract.
  if (slot.envelope != envelope_) return is_mismatched_ = !slot.is_from_aborted;
  const int64_t bytes = std::min(bytes_ - moved_, Wire::kChunkBytes);
  std::copy_n(slot.chunk, bytes, data_ + moved_);
  moved_ += bytes;
  is_done_ = moved_ == bytes_;
  if (is_done_) ++wire_->delivered;
  ++wire_->read;
  return true;
}

}  // namespace dtensor::testing::gpu
