#include "dtensor/checkpoint/internal/formats/zip.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/little_endian.h"
#include "dtensor/checkpoint/internal/storage/crc32.h"

namespace dtensor::checkpoint {
namespace {

constexpr std::string_view kRecordSignature = "PK\x01\x02";
constexpr std::string_view kEndSignature = "PK\x05\x06";
constexpr std::string_view kEnd64Signature = "PK\x06\x06";
constexpr std::string_view kLocatorSignature = "PK\x06\x07";
constexpr size_t kHeaderBytes = 30;
constexpr size_t kRecordBytes = 46;
constexpr size_t kEndBytes = 22;
constexpr size_t kEnd64Bytes = 56;
constexpr size_t kLocatorBytes = 20;
// A 32-bit field with this value stands for one in the Zip64 extra field.
constexpr uint64_t kSeeZip64 = 0xffffffff;
constexpr uint64_t kZip64Field = 1;
// For a directory or a pickle.
constexpr uint64_t kMostBytesHeld = 1 << 30;

uint64_t Field(std::string_view bytes, size_t offset, size_t size) {
  return FromLittleEndian(bytes.substr(offset, size));
}

absl::Status Broken(std::string_view what) {
  return Damaged("its ZIP archive is truncated or damaged: ", what, "; download or copy it again");
}

std::string_view FindExtraField(std::string_view extra, uint64_t id) {
  while (extra.size() >= 4) {
    const std::string_view data = extra.substr(4, Field(extra, 2, 2));
    if (Field(extra, 0, 2) == id) return data;
    extra.remove_prefix(4 + data.size());
  }
  return {};
}

// Appends fields given as {bytes, value}.
void Append(std::string& text, std::initializer_list<std::pair<int, uint64_t>> fields) {
  for (const auto [bytes, value] : fields) AppendLittleEndian(text, bytes, value);
}

void AppendEntry(const std::string& name, uint64_t size, uint32_t crc, bool is_aligned,
                 std::string& archive, std::string& directory) {
  constexpr uint64_t kVersion = 45;
  constexpr uint64_t kFirstDate = 0x21;
  constexpr uint64_t kPaddingField = 0x4246;
  const uint64_t short_size = std::min(size, kSeeZip64);
  std::string shared;
  Append(shared, {{2, kVersion},
                  {6, 0},
                  {2, kFirstDate},
                  {4, crc},
                  {4, short_size},
                  {4, short_size},
                  {2, name.size()}});
  std::string extra;
  if (short_size == kSeeZip64) Append(extra, {{2, kZip64Field}, {2, 16}, {8, size}, {8, size}});

  directory += kRecordSignature;
  Append(directory, {{2, kVersion}});
  directory += shared;
  Append(directory, {{2, extra.size()}, {6, 0}, {4, 0}, {4, archive.size()}});
  directory += name + extra;

  if (is_aligned) {
    const size_t padding = -(archive.size() + kHeaderBytes + name.size() + extra.size() + 4) % 64;
    Append(extra, {{2, kPaddingField}, {2, padding}});
    extra.append(padding, 'Z');
  }
  absl::StrAppend(&archive, kZipSignature, shared);
  Append(archive, {{2, extra.size()}});
  archive += name + extra;
}

}  // namespace

absl::StatusOr<ZipArchive> ZipArchive::Open(const File& file, Range bytes) {
  ZipArchive archive(file, bytes);
  DT_ASSIGN_OR_RETURN(const std::string directory, archive.ReadDirectory());
  for (std::string_view rest = directory; !rest.empty();) {
    if (rest.size() < kRecordBytes || !rest.starts_with(kRecordSignature)) {
      return Broken("its directory has a stray entry");
    }
    const size_t name_size = Field(rest, 28, 2);
    const size_t extra_size = Field(rest, 30, 2);
    const size_t size = kRecordBytes + name_size + extra_size + Field(rest, 32, 2);
    if (size > rest.size()) return Broken("its directory ends early");
    uint64_t numbers[] = {Field(rest, 24, 4), Field(rest, 20, 4), Field(rest, 42, 4)};
    std::string_view wide =
        FindExtraField(rest.substr(kRecordBytes + name_size, extra_size), kZip64Field);
    for (uint64_t& number : numbers) {
      if (number != kSeeZip64 || wide.size() < 8) continue;
      number = Field(wide, 0, 8);
      wide.remove_prefix(8);
    }
    const auto [full_size, stored_size, offset] = numbers;
    const bool is_encrypted = (Field(rest, 8, 2) & 1) != 0;
    const std::string_view name = rest.substr(kRecordBytes, name_size);
    archive.records_[std::string(name.substr(name.find('/') + 1))] = {
        offset, full_size, static_cast<uint32_t>(Field(rest, 16, 4)),
        Field(rest, 10, 2) == 0 && !is_encrypted && full_size == stored_size};
    rest.remove_prefix(size);
    if (file.is_remote() && offset < static_cast<uint64_t>(bytes.size()))
      file.ExpectReadsAround({bytes.begin + static_cast<int64_t>(offset)});
  }
  return archive;
}

absl::StatusOr<std::string> ZipArchive::ReadDirectory() const {
  // The end record is last, unless the archive has a comment.
  for (const uint64_t longest_comment : {0, 0xffff}) {
    const uint64_t size =
        std::min<uint64_t>(bytes_.size(), kLocatorBytes + kEndBytes + longest_comment);
    DT_ASSIGN_OR_RETURN(const std::string tail, ReadAt(bytes_.size() - size, size));
    const size_t at =
        size < kEndBytes ? std::string::npos : tail.rfind(kEndSignature, size - kEndBytes);
    if (at == std::string::npos || at + kEndBytes + Field(tail, at + 20, 2) != size) continue;
    if (at < kLocatorBytes || tail.compare(at - kLocatorBytes, 4, kLocatorSignature) != 0) {
      return ReadAt(Field(tail, at + 16, 4), Field(tail, at + 12, 4));
    }
    DT_ASSIGN_OR_RETURN(const std::string end,
                        ReadAt(Field(tail, at - kLocatorBytes + 8, 8), kEnd64Bytes));
    if (end.starts_with(kEnd64Signature)) return ReadAt(Field(end, 48, 8), Field(end, 40, 8));
  }
  return Broken("it doesn't end with a directory");
}

absl::StatusOr<Range> ZipArchive::Locate(uint64_t offset, uint64_t size) const {
  const auto length = static_cast<uint64_t>(bytes_.size());
  if (offset > length || size > length - offset) return Broken("an entry lies past its end");
  const int64_t begin = bytes_.begin + static_cast<int64_t>(offset);
  return Range{begin, begin + static_cast<int64_t>(size)};
}

absl::StatusOr<std::string> ZipArchive::ReadAt(uint64_t offset, uint64_t size) const {
  DT_ASSIGN_OR_RETURN(const Range range, Locate(offset, size));
  if (size > kMostBytesHeld) return Broken("its directory is over 1 GiB");
  return file_->ReadText(range);
}

std::map<std::string, uint32_t> ZipArchive::Crcs() const {
  std::map<std::string, uint32_t> crcs;
  for (const auto& [name, record] : records_) crcs.emplace(name, record.crc);
  return crcs;
}

absl::StatusOr<ZipArchive::Member> ZipArchive::Find(const std::string& name) const {
  const auto found = records_.find(name);
  if (found == records_.end()) return Broken("it lacks the entry " + Quoted(name));
  const Record& record = found->second;
  if (!record.is_stored) {
    return Invalid("its ZIP entry ", Quoted(name),
                   " is compressed, as torch.save never writes it; load and save it with PyTorch");
  }
  DT_ASSIGN_OR_RETURN(const std::string header, ReadAt(record.header_offset, kHeaderBytes));
  if (!header.starts_with(kZipSignature))
    return Broken("the entry " + Quoted(name) + " has no header");
  DT_ASSIGN_OR_RETURN(const Range bytes, Locate(record.header_offset + kHeaderBytes +
                                                    Field(header, 26, 2) + Field(header, 28, 2),
                                                record.size));
  return Member{bytes, record.crc != 0 ? std::optional(record.crc) : std::nullopt};
}

absl::StatusOr<std::string> ZipArchive::Read(const std::string& name) const {
  DT_ASSIGN_OR_RETURN(const Member member, Find(name));
  if (static_cast<uint64_t>(member.bytes.size()) > kMostBytesHeld) {
    return Invalid("its ZIP entry ", Quoted(name),
                   " is over 1 GiB; save the large values as tensors");
  }
  DT_ASSIGN_OR_RETURN(std::string text, file_->ReadText(member.bytes));
  if (!member.crc || *member.crc == Crc32(text)) return text;
  return Broken("the entry " + Quoted(name) + " fails its CRC-32 checksum");
}

ZipFrame FrameAsZip(const std::vector<std::pair<std::string, std::string>>& small,
                    const std::string& name, int64_t size, uint32_t crc) {
  ZipFrame frame;
  for (const auto& [small_name, text] : small) {
    AppendEntry("archive/" + small_name, text.size(), Crc32(text), false, frame.before,
                frame.after);
    frame.before += text;
  }
  AppendEntry("archive/" + name, size, crc, true, frame.before, frame.after);
  const uint64_t count = small.size() + 1;
  const uint64_t start = frame.before.size() + size;
  const uint64_t length = frame.after.size();
  if (start + length + kEndBytes >= kSeeZip64) {
    frame.after += kEnd64Signature;
    Append(frame.after, {{8, kEnd64Bytes - 12},
                         {2, 45},
                         {2, 45},
                         {8, 0},
                         {8, count},
                         {8, count},
                         {8, length},
                         {8, start}});
    frame.after += kLocatorSignature;
    Append(frame.after, {{4, 0}, {8, start + length}, {4, 1}});
  }
  frame.after += kEndSignature;
  Append(frame.after,
         {{4, 0}, {2, count}, {2, count}, {4, length}, {4, std::min(start, kSeeZip64)}, {2, 0}});
  return frame;
}

}  // namespace dtensor::checkpoint
