#include "dtensor/models/internal/json_edit.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "dtensor/base/internal/json_reader.h"

namespace dtensor::models {
namespace {

// Past white space and comments.
size_t SkipBlanks(std::string_view text, size_t at) {
  while (at < text.size() && (absl::ascii_isspace(text[at]) || text[at] == '/')) {
    const std::string_view closer = text[at] != '/' ? "" : text[at + 1] == '*' ? "*/" : "\n";
    at = closer.empty() ? at + 1 : std::min(text.find(closer, at + 2), text.size()) + closer.size();
  }
  return std::min(at, text.size());
}

// Just past the value, or the key, that starts at `at`.
size_t EndOfValue(std::string_view text, size_t at) {
  int depth = 0;
  do {
    at = SkipBlanks(text, at);
    const char first = text[at++];
    if (first == '"') {
      while (text[at] != '"') at += text[at] == '\\' ? 2 : 1;
      ++at;
    } else if (first == '{' || first == '[') {
      ++depth;
    } else if (first == '}' || first == ']') {
      --depth;
    } else if (first != ',' && first != ':') {
      at = text.find_first_of(",]}/ \t\r\n", at);
    }
  } while (depth > 0);
  return at;
}

struct JsonMember {
  size_t key;
  size_t key_end;
  size_t value;
  size_t end;
};

std::vector<JsonMember> MembersOf(std::string_view text, size_t object) {
  std::vector<JsonMember> members;
  for (size_t at = SkipBlanks(text, object + 1); text[at] == '"';) {
    JsonMember& member = members.emplace_back(at, EndOfValue(text, at));
    member.value = SkipBlanks(text, SkipBlanks(text, member.key_end) + 1);
    member.end = EndOfValue(text, member.value);
    at = SkipBlanks(text, member.end);
    if (text[at] == ',') at = SkipBlanks(text, at + 1);
  }
  return members;
}

}  // namespace

void SetJsonMember(std::string& text, const std::vector<std::string>& keys,
                   const std::optional<std::string>& value) {
  size_t object = SkipBlanks(text, text.starts_with("\xef\xbb\xbf") ? 3 : 0);
  for (const std::string& key : keys) {
    const std::vector<JsonMember> members = MembersOf(text, object);
    // Of a repeated key, the last counts.
    const auto found = std::find_if(members.rbegin(), members.rend(), [&](const JsonMember& one) {
      return text.compare(one.key, one.key_end - one.key, JsonQuoted(key)) == 0;
    });
    if (&key != &keys.back()) {
      if (found == members.rend() || text[found->value] != '{') return;
      object = found->value;
    } else if (found != members.rend() && value) {
      text.replace(found->value, found->end - found->value, *value);
    } else if (found != members.rend()) {
      // With the comma before it, or else the one after it.
      const bool is_first = found + 1 == members.rend();
      const size_t begin = is_first ? found->key : found[1].end;
      text.erase(begin, (is_first && members.size() > 1 ? members[1].key : found->end) - begin);
    } else if (value && members.empty()) {
      text.insert(object + 1, JsonQuoted(key) + ": " + *value);
    } else if (value) {
      const size_t indent = text.find_last_not_of(" \t\r\n", members.back().key - 1) + 1;
      text.insert(members.back().end, "," + text.substr(indent, members.back().key - indent) +
                                          JsonQuoted(key) + ": " + *value);
    }
  }
}

}  // namespace dtensor::models
