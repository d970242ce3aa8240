#include "dtensor/base/internal/s3/xml.h"

#include <aws/common/xml_parser.h>

#include <algorithm>

#include "dtensor/base/internal/s3/library.h"

namespace dtensor::s3 {
namespace {

struct XmlReading {
  static int Enter(aws_xml_node* node, void* self) {
    return DT_AWS(aws_xml_node_traverse)(node, Visit, self);
  }

  static int Visit(aws_xml_node* node, void* self) {
    const auto& [xml, record_names] = *static_cast<XmlReading*>(self);
    const std::string name(TextOf(DT_AWS(aws_xml_node_get_name)(node)));
    if (std::ranges::count(record_names, name) > 0) {
      XmlReading inner{xml.records.emplace_back(), {}};
      return Enter(node, &inner);
    }
    aws_byte_buf text{};
    DT_AWS(aws_byte_buf_init)(&text, Heap(), 64);
    aws_byte_cursor escaped{};
    int failed = DT_AWS(aws_xml_node_as_body)(node, &escaped);
    if (failed == 0) failed = DT_AWS(aws_byte_buf_append_unescaped_xml)(Heap(), escaped, &text);
    xml.texts[name] = TextOf({text.len, text.buffer});
    DT_AWS(aws_byte_buf_clean_up)(&text);
    return failed;
  }

  Xml& xml;
  std::initializer_list<std::string_view> record_names;
};

}  // namespace

absl::StatusOr<Xml> Xml::Parse(std::string_view text,
                               std::initializer_list<std::string_view> record_names) {
  Xml xml;
  XmlReading reading{xml, record_names};
  const aws_xml_parser_options options{
      .doc = Cursor(text), .on_root_encountered = XmlReading::Enter, .user_data = &reading};
  if (!text.empty() && DT_AWS(aws_xml_parse)(Heap(), &options) == 0 && !xml.texts.empty())
    return xml;
  return absl::UnavailableError("the reply is not S3's; check AWS_ENDPOINT_URL");
}

}  // namespace dtensor::s3
