#include "dtensor/collectives/internal/ucx/worker.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/tensor/error.h"

namespace dtensor::ucx {
namespace {

constexpr std::chrono::milliseconds kLongestDisconnect(200);

// Each holds unless the variable UCX_NAME is set.
constexpr std::pair<const char*, const char*> kDefaults[] = {
    // Tensors here are on the CPU, and ranks of one host have our own shared memory.
    {"TLS", "^sm,cuda,rocm"},
    // Its own 8 KiB take a system call each. These hold a pairwise slice with its header, and twice
    // as much would slow a fast link under BBR.
    {"TCP_TX_SEG_SIZE", "264k"},
    {"TCP_RX_SEG_SIZE", "264k"},
};

std::shared_ptr<ucp_context> MakeContext(bool serves) {
  ucp_config_t* config = nullptr;
  OrThrow(StatusOf(ucp_config_read(nullptr, nullptr, &config), "reading its variables"));
  for (const auto& [name, value] : kDefaults) {
    if (std::getenv(absl::StrCat("UCX_", name).c_str()) == nullptr)
      ucp_config_modify(config, name, value);
  }
  if (serves) ucp_config_modify(config, "TCP_CONN_NB", "y");
  const ucp_params_t wanted{
      .field_mask = UCP_PARAM_FIELD_FEATURES,
      .features = UCP_FEATURE_TAG | (serves ? uint64_t{UCP_FEATURE_WAKEUP} : 0)};
  ucp_context_h context = nullptr;
  const ucs_status_t status =
      ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, config, &context);
  ucp_config_release(config);
  OrThrow(StatusOf(status, "starting (check UCX_TLS and UCX_NET_DEVICES)"));
  return {context, ucp_cleanup};
}

}  // namespace

Worker::Worker(bool serves) : context_(MakeContext(serves)) {
  const ucp_worker_params_t wanted{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  OrThrow(StatusOf(ucp_worker_create(context_.get(), &wanted, &worker), "starting"));
  worker_ = {worker, ucp_worker_destroy};
}

Worker::~Worker() {
  try {
    for (int peer = 0; peer < std::ssize(peers_); ++peer) Disconnect(peer);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the worker's end closes the rest.
  }
}

std::string Worker::Address() const {
  ucp_worker_attr_t about{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  OrThrow(StatusOf(ucp_worker_query(get(), &about), "starting"));
  std::string address(reinterpret_cast<const char*>(about.address), about.address_length);
  ucp_worker_release_address(get(), about.address);
  return address;
}

void Worker::SetPeers(std::vector<std::string> addresses) {
  for (std::string& address : addresses) peers_.push_back({this, std::move(address)});
}

ucs_status_t Worker::Connect(const std::string& address, ucp_err_handler_t on_loss,
                             ucp_ep_h& endpoint) {
  const ucp_ep_params_t wanted{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLER,
                               .address = reinterpret_cast<const ucp_address_t*>(address.data()),
                               .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                               .err_handler = on_loss};
  return ucp_ep_create(get(), &wanted, &endpoint);
}

ucp_ep_h Worker::EndpointTo(int peer) {
  Peer& own = peers_[peer];
  if (own.endpoint != nullptr) return own.endpoint;
  const auto on_loss = [](void* argument, ucp_ep_h /*endpoint*/, ucs_status_t /*status*/) {
    const Peer* lost = static_cast<Peer*>(argument);
    lost->worker->lost_peers_.push_back(static_cast<int>(lost - lost->worker->peers_.data()));
  };
  OrThrow(StatusOf(own.is_disconnected ? UCS_ERR_NOT_CONNECTED
                                       : Connect(own.address, {on_loss, &own}, own.endpoint),
                   absl::StrCat("connecting to rank ", peer)));
  return own.endpoint;
}

void Worker::Disconnect(int peer) {
  peers_[peer].is_disconnected = true;
  if (ucp_ep_h endpoint = std::exchange(peers_[peer].endpoint, nullptr))
    Finish(ucp_ep_close_nbx(endpoint, &kCloseAtOnce), kLongestDisconnect);
}

ucs_status_t Worker::Finish(ucs_status_ptr_t operation, std::chrono::milliseconds timeout) {
  if (!UCS_PTR_IS_PTR(operation)) return UCS_PTR_STATUS(operation);
  for (Deadline deadline(timeout); ucp_request_check_status(operation) == UCS_INPROGRESS;) {
    if (ucp_worker_progress(get()) == 0 ? !deadline.Nap() : deadline.has_passed()) break;
  }
  const ucs_status_t status = ucp_request_check_status(operation);
  ucp_request_free(operation);
  return status;
}

}  // namespace dtensor::ucx
