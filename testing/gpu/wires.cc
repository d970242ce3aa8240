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
  return std::string(folder != nullptr ? folder : "/tmp") + "/nccl-double-" + name;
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

bool Passage::Advance() {
  const bool is_full = wire_->written > wire_->read;
  if (is_full == is_send_ || is_mismatched_) return false;
  if (has_written_all_) return is_done_ = true;
  const int64_t bytes = std::min(bytes_ - moved_, Wire::kChunkBytes);
  if (is_send_) {
    wire_->envelope = envelope_;
    std::copy_n(data_ + moved_, bytes, wire_->chunk);
    moved_ += bytes;
    has_written_all_ = moved_ == bytes_;
    ++wire_->written;
    return true;
  }
  if (wire_->envelope != envelope_) return is_mismatched_ = true;
  std::copy_n(wire_->chunk, bytes, data_ + moved_);
  moved_ += bytes;
  is_done_ = moved_ == bytes_;
  if (is_done_) ++wire_->delivered;
  ++wire_->read;
  return true;
}

}  // namespace dtensor::testing::gpu
