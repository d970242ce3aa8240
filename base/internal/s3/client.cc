#include "dtensor/base/internal/s3/client.h"

#include <aws/auth/auth.h>
#include <aws/auth/credentials.h>
#include <aws/common/uri.h>
#include <aws/http/connection.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3_client.h>
#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dtensor/base/internal/s3/lent_buffers.h"
#include "dtensor/base/internal/s3/library.h"
#include "dtensor/base/internal/s3/objects.h"
#include "dtensor/base/internal/s3/settings.h"
#include "dtensor/base/internal/s3/xml.h"
#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/base/interrupt.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::s3 {
namespace {

// One try of a request. The library's threads fill it in.
struct Attempt {
  static Attempt& Of(void* self) { return *static_cast<Attempt*>(self); }

  void TakeHeaders(const aws_http_headers* headers) {
    for (size_t i = 0; headers != nullptr && i < DT_AWS(aws_http_headers_count)(headers); ++i) {
      aws_http_header header{};
      DT_AWS(aws_http_headers_get_index)(headers, i, &header);
      reply.headers[absl::AsciiStrToLower(TextOf(header.name))] = TextOf(header.value);
    }
  }

  void TakeBody(std::string_view bytes) {
    if (into.empty()) reply.body += bytes;
    if (!into.empty() && bytes.data() == into.data() + received) received += bytes.size();
  }

  void TakeResult(const aws_s3_meta_request_result& result) {
    error = result.error_code;
    http_status = result.response_status;
    TakeHeaders(result.error_response_headers);
    if (const aws_byte_buf* body = result.error_response_body)
      reply.body = TextOf({body->len, body->buffer});
  }

  void SetCallbacks(aws_s3_meta_request_options& options) {
    options.user_data = this;
    options.headers_callback = [](aws_s3_meta_request*, const aws_http_headers* headers, int,
                                  void* self) { return Of(self).TakeHeaders(headers), 0; };
    options.body_callback = [](aws_s3_meta_request*, const aws_byte_cursor* body, uint64_t,
                               void* self) { return Of(self).TakeBody(TextOf(*body)), 0; };
    options.finish_callback = [](aws_s3_meta_request*, const aws_s3_meta_request_result* result,
                                 void* self) {
      const std::scoped_lock lock(Of(self).mutex);
      Of(self).TakeResult(*result);
      Of(self).is_finished = true;
      Of(self).changed.notify_one();
    };
    options.shutdown_callback = [](void* self) {
      const std::scoped_lock lock(Of(self).mutex);
      Of(self).is_released = true;
      Of(self).changed.notify_one();
    };
  }

  // Returns an interruption, if there was one.
  absl::Status Await(aws_s3_meta_request* running, LentBuffers& buffers) {
    absl::Status stop;
    std::unique_lock lock(mutex);
    while (!changed.wait_for(lock, std::chrono::milliseconds(50), [&] { return is_finished; })) {
      lock.unlock();
      if (stop.ok()) stop = InterruptScope::Check();
      if (!stop.ok()) DT_AWS(aws_s3_meta_request_cancel)(running);
      lock.lock();
    }
    lock.unlock();
    buffers.Forget(running);
    DT_AWS(aws_s3_meta_request_release)(running);
    lock.lock();
    changed.wait(lock, [&] { return is_released; });
    return stop;
  }

  bool lacks_credentials() const {
    return error >> AWS_ERROR_ENUM_STRIDE_BITS == AWS_C_AUTH_PACKAGE_ID;
  }
  bool is_worth_repeating() const {
    if (lacks_credentials() || error == AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE) return false;
    // An error may also come in the body of a 200.
    return http_status < 300 || http_status == 408 || http_status == 429 ||
           (http_status >= 500 && http_status != 501) ||
           absl::StrContains(reply.body, "RequestTimeout<");
  }

  absl::Span<char> into;
  Reply reply = {};
  size_t received = 0;
  int error = 0;
  int http_status = 0;
  std::mutex mutex = {};
  std::condition_variable changed = {};
  bool is_finished = false;
  bool is_released = false;
};

// The library wouldn't repeat a 429, so Send does all the repeating. Its own strategy of no retries
// refuses the first try too.
aws_retry_strategy* OneTry() {
  static aws_retry_strategy_vtable methods{
      .destroy = [](aws_retry_strategy*) {},
      .acquire_token =
          [](aws_retry_strategy* self, const aws_byte_cursor*,
             aws_retry_strategy_on_retry_token_acquired_fn* give, void* user, uint64_t) {
            return give(self, 0, new aws_retry_token{Heap(), self, AWS_ATOMIC_INIT_INT(1), nullptr},
                        user),
                   0;
          },
      .schedule_retry = [](aws_retry_token*, aws_retry_error_type,
                           aws_retry_strategy_on_retry_ready_fn*, void*) { return AWS_OP_ERR; },
      .record_success = [](aws_retry_token*) { return 0; },
      .release_token = [](aws_retry_token* token) { delete token; }};
  static aws_retry_strategy strategy{Heap(), &methods, AWS_ATOMIC_INIT_INT(1), nullptr};
  return &strategy;
}

// It lasts as long as the process, since its threads can't be stopped from a fork or at exit.
class Client {
 public:
  static absl::StatusOr<Client*> Get() {
    DT_RETURN_IF_ERROR(LoadLibrary());
    static std::mutex mutex;
    static auto* clients = new std::map<std::pair<pid_t, std::string>, std::unique_ptr<Client>>;
    const std::scoped_lock lock(mutex);
    std::unique_ptr<Client>& known = (*clients)[{getpid(), Settings::Signature()}];
    if (known != nullptr) return known.get();
    auto client = std::make_unique<Client>();
    DT_RETURN_IF_ERROR(client->Start());
    return (known = std::move(client)).get();
  }

  absl::StatusOr<Reply> Send(const Request& request) {
    const std::string bucket(BucketOf(request.url));
    const auto is_plain = [](char c) {
      return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
    };
    if (bucket.empty() || !std::ranges::all_of(bucket, is_plain))
      return Invalid(Quoted(bucket.substr(bucket.rfind('@') + 1)),
                     " is no bucket's name; write s3://bucket/key");
    std::minstd_rand random(std::hash<std::thread::id>()(std::this_thread::get_id()));
    for (int tries = 1;; ++tries) {
      Attempt attempt{request.into};
      const std::string region = RegionOf(bucket);
      DT_RETURN_IF_ERROR(Try(request, region, attempt));
      if (attempt.error == 0 && (request.into.empty() || attempt.received == request.into.size()))
        return std::move(attempt.reply);
      if (attempt.error == 0)
        return Damaged(Quoted(request.url), ": the store sent other bytes than were asked for");
      const std::string& its_region = attempt.reply.headers["x-amz-bucket-region"];
      if (tries == 1 && !its_region.empty() && its_region != region &&
          std::ranges::all_of(its_region,
                              [](char c) { return absl::ascii_isalnum(c) || c == '-'; })) {
        const std::scoped_lock lock(mutex_);
        regions_[bucket] = its_region;
        continue;
      }
      if (!attempt.is_worth_repeating() || tries >= settings_.attempts)
        return FailureOf(request, attempt, tries);
      // Up to 6.4 s, and at random, so that throttled threads don't all come back together.
      for (auto ticks = 1 + random() % (1U << std::min(tries, 8)); ticks > 0; --ticks) {
        std::this_thread::sleep_for(std::chrono::milliseconds(25));
        DT_RETURN_IF_ERROR(InterruptScope::Check());
      }
    }
  }

 private:
  static absl::Status Unless(bool succeeded, std::string_view what) {
    if (succeeded) return absl::OkStatus();
    return Invalid("S3: can't ", what, ": ", DT_AWS(aws_error_str)(DT_AWS(aws_last_error)()));
  }

  absl::Status Start() {
    constexpr int kMostConnections = 64, kMostThreads = 8, kSilentSeconds = 60;
    std::string_view host = absl::StripSuffix(settings_.endpoint, "/");
    is_plain_http_ = absl::ConsumePrefix(&host, "http://");
    if (!host.empty() && ((!is_plain_http_ && !absl::ConsumePrefix(&host, "https://")) ||
                          absl::StrContains(host, '@')))
      return Invalid(
          "the S3 endpoint must start with https:// or http://, and have no password; check "
          "AWS_ENDPOINT_URL");
    host_ = host.substr(0, host.find('/'));
    base_path_ = host.substr(host_.size());

    aws_tls_ctx_options tls{};
    DT_AWS(aws_tls_ctx_options_init_default_client)(&tls, Heap());
    const bool trusts = settings_.ca_bundle.empty() ||
                        DT_AWS(aws_tls_ctx_options_override_default_trust_store_from_path)(
                            &tls, nullptr, settings_.ca_bundle.c_str()) == 0;
    aws_tls_ctx* context = trusts ? DT_AWS(aws_tls_client_ctx_new)(Heap(), &tls) : nullptr;
    DT_AWS(aws_tls_ctx_options_clean_up)(&tls);
    DT_RETURN_IF_ERROR(
        Unless(context != nullptr, "read the trusted certificates; check AWS_CA_BUNDLE"));
    DT_AWS(aws_tls_connection_options_init_from_ctx)(&tls_, context);

    aws_event_loop_group* loops = DT_AWS(aws_event_loop_group_new_default)(
        Heap(), std::min(AvailableCores(), kMostThreads), nullptr);
    DT_RETURN_IF_ERROR(Unless(loops != nullptr, "start its threads"));
    const aws_host_resolver_default_options resolving{.max_entries = 8, .el_group = loops};
    const aws_client_bootstrap_options connecting{
        .event_loop_group = loops,
        .host_resolver = DT_AWS(aws_host_resolver_new_default)(Heap(), &resolving)};
    aws_client_bootstrap* bootstrap = DT_AWS(aws_client_bootstrap_new)(Heap(), &connecting);
    const aws_credentials_provider_chain_default_options chain{.bootstrap = bootstrap,
                                                               .tls_ctx = context};
    credentials_ = DT_AWS(aws_credentials_provider_new_chain_default)(Heap(), &chain);
    DT_RETURN_IF_ERROR(Unless(credentials_ != nullptr, "look for credentials"));

    aws_signing_config_aws signing{.config_type = AWS_SIGNING_CONFIG_AWS};
    DT_AWS(aws_s3_init_default_signing_config)(&signing, Cursor(settings_.region), credentials_);
    const aws_http_connection_monitoring_options stalls{
        .minimum_throughput_bytes_per_second = 1,
        .allowable_throughput_failure_interval_seconds = kSilentSeconds};
    const aws_s3_client_config config{
        .max_active_connections_override = kMostConnections,
        .region = Cursor(settings_.region),
        .client_bootstrap = bootstrap,
        .tls_mode = is_plain_http_ ? AWS_MR_TLS_DISABLED : AWS_MR_TLS_ENABLED,
        .tls_connection_options = is_plain_http_ ? nullptr : &tls_,
        .signing_config = &signing,
        .part_size = kBytesPerRequest,
        .throughput_target_gbps = 25,
        .retry_strategy = OneTry(),
        .monitoring_options = &stalls,
        .buffer_pool_factory_fn =
            [](aws_allocator*, aws_s3_buffer_pool_config, void* buffers) {
              return static_cast<LentBuffers*>(buffers)->pool();
            },
        .buffer_pool_user_data = &buffers_};
    client_ = DT_AWS(aws_s3_client_new)(Heap(), &config);
    return Unless(client_ != nullptr, "start its client");
  }

  std::string RegionOf(const std::string& bucket) {
    const std::scoped_lock lock(mutex_);
    return regions_.try_emplace(bucket, settings_.region).first->second;
  }

  // Amazon's certificates cover a bucket in the host's name, unless that has dots.
  std::pair<std::string, std::string> HostAndPathOf(const Request& request,
                                                    const std::string& region) const {
    const std::string bucket(BucketOf(request.url));
    std::string host = host_,
                path = request.is_of_bucket ? "" : "/" + UrlEncoded(KeyOf(request.url), true);
    if (host.empty())
      host = absl::StrCat("s3.", region, ".amazonaws.com", region.starts_with("cn-") ? ".cn" : "");
    if (host_.empty() && !absl::StrContains(bucket, '.')) {
      host = absl::StrCat(bucket, ".", host);
      if (path.empty()) path = "/";
    } else {
      path = absl::StrCat(base_path_, "/", bucket, path);
    }
    for (const char* separator = "?"; const auto& [name, value] : request.query)
      absl::StrAppend(&path, std::exchange(separator, "&"), name, "=", UrlEncoded(value, false));
    return {host, path};
  }

  absl::Status Try(const Request& request, const std::string& region, Attempt& attempt) {
    const auto [host, path] = HostAndPathOf(request, region);
    const std::unique_ptr<aws_http_message, aws_http_message* (*)(aws_http_message*)> message(
        DT_AWS(aws_http_message_new_request)(Heap()), DT_AWS(aws_http_message_release));
    DT_AWS(aws_http_message_set_request_method)(message.get(), Cursor(request.method));
    DT_AWS(aws_http_message_set_request_path)(message.get(), Cursor(path));
    std::map<std::string, std::string> headers = request.headers;
    headers["Host"] = host;
    if (request.method[0] == 'P') headers["Content-Length"] = absl::StrCat(request.body.size());
    for (const auto& [name, value] : headers)
      DT_AWS(aws_http_message_add_header)(message.get(), {Cursor(name), Cursor(value)});

    aws_uri endpoint{};
    const std::string address = (is_plain_http_ ? "http://" : "https://") + host;
    const aws_byte_cursor address_bytes = Cursor(address);
    DT_RETURN_IF_ERROR(Unless(DT_AWS(aws_uri_init_parse)(&endpoint, Heap(), &address_bytes) == 0,
                              "read the endpoint " + Quoted(address)));
    aws_signing_config_aws signing{.config_type = AWS_SIGNING_CONFIG_AWS};
    DT_AWS(aws_s3_init_default_signing_config)(&signing, Cursor(region), credentials_);
    // For a range the library then asks for a buffer, and doesn't grow one.
    aws_s3_meta_request_options options{
        .type = request.into.empty() ? AWS_S3_META_REQUEST_TYPE_DEFAULT
                                     : AWS_S3_META_REQUEST_TYPE_GET_OBJECT,
        .operation_name = Cursor(request.operation),
        .signing_config = &signing,
        .message = message.get(),
        .request_body = request.body.empty() ? aws_byte_cursor{} : Cursor(request.body),
        .endpoint = &endpoint};
    attempt.SetCallbacks(options);
    aws_s3_meta_request* running = buffers_.Lend(
        request.into, [&] { return DT_AWS(aws_s3_client_make_meta_request)(client_, &options); });
    absl::Status status =
        running != nullptr ? attempt.Await(running, buffers_) : Unless(false, "make a request");
    DT_AWS(aws_uri_clean_up)(&endpoint);
    return status;
  }

  // Of the reply it quotes only the code, since the rest may repeat a key's id or a signature.
  absl::Status FailureOf(const Request& request, const Attempt& attempt, int tries) const {
    const std::string url = Quoted(request.url),
                      code = Xml::Parse(attempt.reply.body).value_or(Xml())["Code"];
    const std::string said =
        absl::StrCat(attempt.http_status, code.empty() ? "" : " ", Escaped(code));
    if (attempt.lacks_credentials())
      return Invalid(url,
                     ": no AWS credentials were found; set AWS_ACCESS_KEY_ID and "
                     "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
    if (attempt.http_status == 401 || attempt.http_status == 403 || code == "ExpiredToken")
      return absl::PermissionDeniedError(absl::StrCat(url, ": access is denied (", said, " to ",
                                                      request.operation,
                                                      "); check the credentials and their rights"));
    if (code == "NoSuchBucket")
      return Invalid("there is no bucket ", Quoted(BucketOf(request.url)));
    if (attempt.http_status == 412 ||
        (attempt.http_status == 404 && request.headers.contains("If-Match")))
      return Damaged(
          url,
          " changed while it was being read; wait until its writer has finished, or read a copy");
    if (attempt.http_status == 404)
      return absl::NotFoundError(code == "NoSuchUpload"
                                     ? "the upload of " + url + " has been aborted"
                                     : "there is no object " + url);
    if (attempt.http_status >= 300 && !attempt.is_worth_repeating())
      return Invalid(url, ": the store refuses ", request.operation, " with ", said);
    return absl::UnavailableError(
        absl::StrCat(url, ": ", request.operation, " failed ", Counted(tries, "time"), " at ",
                     host_.empty() ? "Amazon S3" : host_, ", last with ",
                     attempt.http_status >= 300 ? said : DT_AWS(aws_error_str)(attempt.error)));
  }

  const Settings settings_ = Settings::Find();
  bool is_plain_http_ = false;
  // Of an endpoint that was given.
  std::string host_;
  std::string base_path_;
  aws_tls_connection_options tls_ = {};
  aws_credentials_provider* credentials_ = nullptr;
  LentBuffers buffers_;
  aws_s3_client* client_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, std::string> regions_;
};

}  // namespace

absl::StatusOr<Reply> Send(const Request& request) {
  DT_ASSIGN_OR_RETURN(Client* const client, Client::Get());
  return client->Send(request);
}

}  // namespace dtensor::s3
