#include "dtensor/base/internal/s3/settings.h"

#include <aws/common/string.h>
#include <aws/sdkutils/aws_profile.h>
#include <unistd.h>

#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/s3/library.h"

namespace dtensor::s3 {
namespace {

using AwsString = std::unique_ptr<aws_string, void (*)(aws_string*)>;

AwsString Owned(aws_string* text) { return {text, DT_AWS(aws_string_destroy)}; }
AwsString Owned(const std::string& text) {
  return Owned(DT_AWS(aws_string_new_from_c_str)(Heap(), text.c_str()));
}

class ConfigProfile {
 public:
  ConfigProfile() {
    const AwsString path = Owned(DT_AWS(aws_get_config_file_path)(Heap(), nullptr));
    const AwsString name = Owned(DT_AWS(aws_get_profile_name)(Heap(), nullptr));
    if (path != nullptr)
      file_ = DT_AWS(aws_profile_collection_new_from_file)(Heap(), path.get(), AWS_PST_CONFIG);
    if (file_ != nullptr) profile_ = DT_AWS(aws_profile_collection_get_profile)(file_, name.get());
  }
  ConfigProfile(const ConfigProfile&) = delete;
  ConfigProfile& operator=(const ConfigProfile&) = delete;
  ~ConfigProfile() { DT_AWS(aws_profile_collection_release)(file_); }

  std::string operator[](const std::string& key) const { return ValueOf(profile_, key, ""); }

  // From the section that the profile's "services" names.
  std::string OfS3(const std::string& key) const {
    if (file_ == nullptr) return "";
    return ValueOf(DT_AWS(aws_profile_collection_get_section)(
                       file_, AWS_PROFILE_SECTION_TYPE_SERVICES, Owned((*this)["services"]).get()),
                   "s3", key);
  }

 private:
  static std::string ValueOf(const aws_profile* section, const std::string& key,
                             const std::string& inner) {
    const aws_profile_property* property =
        section != nullptr ? DT_AWS(aws_profile_get_property)(section, Owned(key).get()) : nullptr;
    if (property == nullptr) return "";
    const aws_string* value =
        inner.empty() ? DT_AWS(aws_profile_property_get_value)(property)
                      : DT_AWS(aws_profile_property_get_sub_property)(property, Owned(inner).get());
    return value != nullptr ? std::string(TextOf(DT_AWS(aws_byte_cursor_from_string)(value))) : "";
  }

  aws_profile_collection* file_ = nullptr;
  const aws_profile* profile_ = nullptr;
};

std::string Variable(const char* name) {
  const char* value = getenv(name);
  return value != nullptr ? value : "";
}

std::string FirstGiven(std::initializer_list<std::string> values) {
  for (const std::string& value : values) {
    if (!value.empty()) return value;
  }
  return "";
}

}  // namespace

Settings Settings::Find() {
  constexpr int kUsualAttempts = 10;
  const ConfigProfile profile;
  Settings settings{FirstGiven({Variable("AWS_REGION"), Variable("AWS_DEFAULT_REGION"),
                                profile["region"], "us-east-1"}),
                    FirstGiven({Variable("AWS_ENDPOINT_URL_S3"), Variable("AWS_ENDPOINT_URL"),
                                profile.OfS3("endpoint_url"), profile["endpoint_url"]}),
                    FirstGiven({Variable("AWS_CA_BUNDLE"), profile["ca_bundle"]})};
  if (!absl::SimpleAtoi(FirstGiven({Variable("AWS_MAX_ATTEMPTS"), profile["max_attempts"]}),
                        &settings.attempts))
    settings.attempts = kUsualAttempts;
  return settings;
}

std::string Settings::Signature() {
  std::string all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("AWS_")) absl::StrAppend(&all, *entry, "\n");
  }
  return all;
}

}  // namespace dtensor::s3
