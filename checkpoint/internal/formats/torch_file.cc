#include "dtensor/checkpoint/internal/formats/torch_file.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/little_endian.h"
#include "dtensor/checkpoint/internal/formats/other_entries.h"
#include "dtensor/checkpoint/internal/formats/pickle_opcodes.h"
#include "dtensor/checkpoint/internal/formats/torch_state.h"
#include "dtensor/checkpoint/internal/formats/zip.h"
#include "dtensor/checkpoint/internal/storage/strided_read.h"

namespace dtensor::checkpoint {
namespace {

constexpr std::string_view kOldMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
// The same number, in protocol 1.
constexpr std::string_view kOldDecimalMagic = "L119547037146038801333356L";

// Entries that aren't tensors keep it, to be read if they are compared.
struct ParsedState {
  std::string text;
  std::unique_ptr<const Pickle> pickle;
  std::map<std::string, uint32_t> crcs;
};

using FindStorage = absl::FunctionRef<absl::StatusOr<ZipArchive::Member>(const std::string& key)>;

// The bytes of its storage that a tensor which isn't empty lies in.
absl::StatusOr<Range> SpanInStorage(const SavedEntry& saved, int64_t storage_bytes) {
  const int64_t size = saved.item.type->size();
  int64_t last = saved.offset;
  bool overflows = false;
  for (size_t dim = 0; dim < saved.strides.size(); ++dim) {
    int64_t distance = 0;
    overflows |= __builtin_mul_overflow(saved.item.shape[dim] - 1, saved.strides[dim], &distance) ||
                 __builtin_add_overflow(last, distance, &last);
  }
  if (overflows || last >= storage_bytes / size) {
    return Damaged("it reaches past the ", Counted(storage_bytes, "byte"), " of its storage");
  }
  return Range{saved.offset * size, (last + 1) * size};
}

// Adds `span` to runs that don't overlap, unless it would.
bool Claim(std::map<int64_t, int64_t>& end_by_begin, Range span) {
  const auto after = end_by_begin.lower_bound(span.end);
  if (after != end_by_begin.begin() && std::prev(after)->second > span.begin) return false;
  end_by_begin[span.begin] = span.end;
  return true;
}

absl::StatusOr<std::vector<FileEntry>> PlaceEntries(const std::shared_ptr<const ParsedState>& state,
                                                    const std::string& root_name, int file,
                                                    FindStorage find, ExtentStore& store) {
  DT_ASSIGN_OR_RETURN(std::vector<SavedEntry> saved_entries,
                      FlattenSavedState(*state->pickle, root_name));
  struct Storage {
    int extent = -1;
    std::map<int64_t, int64_t> counted;
  };
  std::map<std::string, Storage> storages;
  const auto place = [&](SavedEntry& saved) -> absl::StatusOr<Part> {
    Storage& storage = storages[saved.storage];
    if (storage.extent < 0) {
      DT_ASSIGN_OR_RETURN(const ZipArchive::Member member, find(saved.storage));
      storage.extent = store.AddExtent(file, saved.item.name, member.bytes, member.crc);
    }
    DT_ASSIGN_OR_RETURN(const Range span,
                        SpanInStorage(saved, store.extent(storage.extent).length));
    const Shape& shape = saved.item.shape;
    Part part{storage.extent,
              HasDistinctElements(shape, saved.strides) && Claim(storage.counted, span),
              saved.offset};
    if (!IsContiguous(shape, saved.strides.data())) {
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        if (shape[dim] == 1) saved.strides[dim] = 0;  // It may be anything, and overflow.
      }
      part.strides = std::make_shared<const Dims>(saved.strides);
    }
    return part;
  };
  std::vector<FileEntry> entries;
  for (SavedEntry& saved : saved_entries) {
    Part part;
    if (saved.other) {
      saved.item.read_plain = [state, value = *saved.other] {
        return ToPlainValue(*state->pickle, value, state->crcs);
      };
    } else if (saved.item.values != nullptr) {
      part.extent = store.AddExtent(file, saved.item.name, {});
      part.decoded = std::move(saved.item.values);
    } else if (saved.item.problem.ok() && saved.item.bytes() > 0) {
      DT_ASSIGN_OR_RETURN(part, WithContext(place(saved), "tensor " + Quoted(saved.item.name)));
    }
    entries.push_back(
        {std::move(saved.item), std::move(part), saved.shard, saved.model_parallel_size});
  }
  return entries;
}

absl::StatusOr<std::vector<FileEntry>> ListArchive(const File& opened, int file, Range bytes,
                                                   const std::string& root_name,
                                                   ExtentStore& store) {
  DT_ASSIGN_OR_RETURN(const ZipArchive archive, ZipArchive::Open(opened, bytes));
  if (!archive.Has("data.pkl") || archive.Has("constants.pkl")) {
    return Invalid("this ZIP archive is not a state dict from torch.save; save one");
  }
  if (archive.Has("byteorder")) {
    DT_ASSIGN_OR_RETURN(const std::string order, archive.Read("byteorder"));
    if (order != "little") return Invalid("it is big-endian; load and save it with PyTorch here");
  }
  const auto state = std::make_shared<ParsedState>();
  DT_ASSIGN_OR_RETURN(state->text, archive.Read("data.pkl"));
  DT_ASSIGN_OR_RETURN(state->pickle, Pickle::Parse(state->text));
  state->crcs = archive.Crcs();
  return PlaceEntries(
      state, root_name, file, [&](const std::string& key) { return archive.Find("data/" + key); },
      store);
}

// The element size of each storage that a pickle refers to.
std::map<std::string_view, int64_t> ElementSizes(const Pickle& pickle) {
  std::map<std::string_view, int64_t> sizes;
  std::vector<bool> seen(pickle.node_count());
  for (std::vector<Pickle::Value> pending = {pickle.root()}; !pending.empty();) {
    const Pickle::Value value = pending.back();
    pending.pop_back();
    if (seen[value.id()]) continue;
    seen[value.id()] = true;
    for (size_t i = 0; i < value.size(); ++i) pending.push_back(value[i]);
    const StoredType* type =
        value.kind() == Pickle::Kind::kPersistent ? TypeOfTorchGlobal(value[0][1]) : nullptr;
    if (type != nullptr) sizes[value[0][2].text()] = type->size();
  }
  return sizes;
}

// Five pickles: a magic number, a version, the system, the state, and the keys of the storages.
// Then each storage, after its length in elements.
absl::StatusOr<std::vector<FileEntry>> ListOldFormat(const File& opened, int file, Range bytes,
                                                     const std::string& root_name,
                                                     ExtentStore& store) {
  const auto state = std::make_shared<ParsedState>();
  std::string& text = state->text;
  std::vector<std::unique_ptr<const Pickle>> pickles;
  int64_t used = 0;
  for (int64_t length = 64 << 10; pickles.size() < 5; length *= 4) {
    DT_ASSIGN_OR_RETURN(
        text, opened.ReadText({bytes.begin, bytes.begin + std::min(length, bytes.size())}));
    pickles.clear();
    for (used = 0; pickles.size() < 5; used += static_cast<int64_t>(pickles.back()->bytes_used())) {
      auto pickle = Pickle::Parse(std::string_view(text).substr(used));
      if (absl::IsOutOfRange(pickle.status()) && length < std::min<int64_t>(bytes.size(), 1 << 30))
        break;
      DT_ASSIGN_OR_RETURN(pickles.emplace_back(), std::move(pickle));
    }
  }
  const std::map<std::string_view, int64_t> sizes = ElementSizes(*pickles[3]);
  std::map<std::string, ZipArchive::Member, std::less<>> members;
  int64_t at = bytes.begin + used;
  for (size_t i = 0; i < pickles[4]->root().size() && bytes.end - at >= 8; ++i) {
    const auto size = sizes.find(pickles[4]->root()[i].text());
    if (size == sizes.end()) return Invalid("it has a storage of a dtype that dtensor can't read");
    DT_ASSIGN_OR_RETURN(const std::string length, opened.ReadText({at, at + 8}));
    const uint64_t count = FromLittleEndian(length);
    if (count > static_cast<uint64_t>((bytes.end - at - 8) / size->second)) break;
    const Range data{at + 8, at + 8 + static_cast<int64_t>(count) * size->second};
    members[std::string(size->first)] = {data, std::nullopt};
    at = data.end;
  }
  const auto find = [&](const std::string& key) -> absl::StatusOr<ZipArchive::Member> {
    if (const auto found = members.find(key); found != members.end()) return found->second;
    return Damaged("the file is truncated before its data ends; download or copy it again");
  };
  state->pickle = std::move(pickles[3]);
  return PlaceEntries(state, root_name, file, find, store);
}

}  // namespace

absl::StatusOr<bool> IsTorchFile(const File& file) {
  DT_ASSIGN_OR_RETURN(const std::string start, file.ReadStart(9));
  // A safetensors header's length may begin like either.
  if (start.size() == 9 && FromLittleEndian(start.substr(4, 4)) == 0 &&
      (start[8] == '{' || start[8] == ' ')) {
    return false;
  }
  return start.starts_with(kZipSignature) || start == kOldDecimalMagic.substr(0, 9) ||
         (start.size() == 9 && start[0] == opcode::kProtocol && start[1] >= 2 && start[1] <= 5);
}

absl::StatusOr<std::vector<FileEntry>> ListTorchFile(int file, Range bytes,
                                                     const std::string& root_name,
                                                     ExtentStore& store) {
  DT_ASSIGN_OR_RETURN(const auto opened, store.files().Open(file));
  DT_ASSIGN_OR_RETURN(const std::string start,
                      opened->ReadText({bytes.begin, std::min(bytes.begin + 32, bytes.end)}));
  const bool is_old = absl::StrContains(start, kOldMagic) || start.starts_with(kOldDecimalMagic);
  if (!is_old && !start.starts_with(kZipSignature)) {
    return Damaged("this is not what torch.save writes: it is damaged, or a plain pickle");
  }
  auto entries = (is_old ? ListOldFormat : ListArchive)(*opened, file, bytes, root_name, store);
  if (absl::IsOutOfRange(entries.status())) return Damaged(entries.status().message());
  return entries;
}

}  // namespace dtensor::checkpoint
