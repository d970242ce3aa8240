#pragma once

#include <ucp/api/ucp.h>

#include <string_view>

#include "absl/status/status.h"
#include "dtensor/base/internal/shared_library.h"

// ucp.h, for a library that is loaded on first use.
namespace dtensor::ucx {

// Throws Error if the library can't be loaded.
void* FindFunction(const char* name);

// With UCX's own words, unless `status` is UCS_OK.
absl::Status StatusOf(ucs_status_t status, std::string_view what);

}  // namespace dtensor::ucx

#define DT_UCX_FUNCTION(name) DT_LAZY_FUNCTION(::dtensor::ucx::FindFunction, name)

// A function that isn't listed fails to link.
#define ucp_cleanup DT_UCX_FUNCTION(ucp_cleanup)
#define ucp_config_modify DT_UCX_FUNCTION(ucp_config_modify)
#define ucp_config_read DT_UCX_FUNCTION(ucp_config_read)
#define ucp_config_release DT_UCX_FUNCTION(ucp_config_release)
#define ucp_ep_close_nbx DT_UCX_FUNCTION(ucp_ep_close_nbx)
#define ucp_ep_create DT_UCX_FUNCTION(ucp_ep_create)
#define ucp_init_version DT_UCX_FUNCTION(ucp_init_version)
#define ucp_request_cancel DT_UCX_FUNCTION(ucp_request_cancel)
#define ucp_request_check_status DT_UCX_FUNCTION(ucp_request_check_status)
#define ucp_request_free DT_UCX_FUNCTION(ucp_request_free)
#define ucp_tag_msg_recv_nbx DT_UCX_FUNCTION(ucp_tag_msg_recv_nbx)
#define ucp_tag_probe_nb DT_UCX_FUNCTION(ucp_tag_probe_nb)
#define ucp_tag_recv_nbx DT_UCX_FUNCTION(ucp_tag_recv_nbx)
#define ucp_tag_send_nbx DT_UCX_FUNCTION(ucp_tag_send_nbx)
#define ucp_tag_send_sync_nbx DT_UCX_FUNCTION(ucp_tag_send_sync_nbx)
#define ucp_worker_arm DT_UCX_FUNCTION(ucp_worker_arm)
#define ucp_worker_create DT_UCX_FUNCTION(ucp_worker_create)
#define ucp_worker_destroy DT_UCX_FUNCTION(ucp_worker_destroy)
#define ucp_worker_flush_nbx DT_UCX_FUNCTION(ucp_worker_flush_nbx)
#define ucp_worker_get_efd DT_UCX_FUNCTION(ucp_worker_get_efd)
#define ucp_worker_progress DT_UCX_FUNCTION(ucp_worker_progress)
#define ucp_worker_query DT_UCX_FUNCTION(ucp_worker_query)
#define ucp_worker_release_address DT_UCX_FUNCTION(ucp_worker_release_address)
#define ucs_status_string DT_UCX_FUNCTION(ucs_status_string)
