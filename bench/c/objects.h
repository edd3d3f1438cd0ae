/* The verbs objects of a libmlx5 peer. With a thread domain and single-threaded completion queues,
 * it takes no lock that it can avoid. With -DWITH_ENGINE the same peer runs on the C API's look-alikes.
 */
#pragma once

#include <infiniband/verbs.h>
#include <string.h>

#include "peer.h"

#ifdef WITH_ENGINE
#include <mlx5_direct.h>
#define ibv_post_send m5d_ibv_post_send
#define ibv_post_recv m5d_ibv_post_recv
#define ibv_poll_cq m5d_ibv_poll_cq
#endif

struct objects {
	struct ibv_context *context;
	struct ibv_pd *pd, *parent;
	struct ibv_td *td;
	struct ibv_mr *mr;
	struct ibv_cq_ex *sends, *receives;
	/* The peer makes these. */
	struct ibv_qp *sender, *receiver;
	struct m5d_qp *adopted[2];
};

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **devices = ibv_get_device_list(NULL), **device = devices;
	REQUIRE(devices);
	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	REQUIRE(*device);
	struct ibv_context *context = ibv_open_device(*device);
	ibv_free_device_list(devices);
	return context;
}

static struct ibv_cq_ex *create_cq(struct objects *verbs)
{
	struct ibv_cq_init_attr_ex attributes = {
		.cqe = 2 * ROUND - 1,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
		.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
		.parent_domain = verbs->parent,
	};
	return ibv_create_cq_ex(verbs->context, &attributes);
}

static void open_objects(struct objects *verbs, const char *device, void *memory, size_t length)
{
	REQUIRE(verbs->context = open_device(device));
	REQUIRE(verbs->pd = ibv_alloc_pd(verbs->context));
	REQUIRE(verbs->mr = ibv_reg_mr(verbs->pd, memory, length,
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	REQUIRE(verbs->td = ibv_alloc_td(verbs->context, &(struct ibv_td_init_attr){0}));
	struct ibv_parent_domain_init_attr parent = {.pd = verbs->pd, .td = verbs->td};
	REQUIRE(verbs->parent = ibv_alloc_parent_domain(verbs->context, &parent));
	REQUIRE(verbs->sends = create_cq(verbs));
	REQUIRE(verbs->receives = create_cq(verbs));
}

static void adopt_queue_pairs(struct objects *verbs)
{
	(void)verbs;
#ifdef WITH_ENGINE
	REQUIRE(!m5d_qp_adopt(NULL, verbs->sender, M5D_PRIVATE_DOORBELL, &verbs->adopted[0]));
	REQUIRE(!m5d_qp_adopt(NULL, verbs->receiver, M5D_PRIVATE_DOORBELL, &verbs->adopted[1]));
#endif
}

static void close_objects(struct objects *verbs)
{
#ifdef WITH_ENGINE
	REQUIRE(!m5d_qp_release(verbs->adopted[0]) && !m5d_qp_release(verbs->adopted[1]));
#endif
	REQUIRE(!ibv_destroy_qp(verbs->sender) && !ibv_destroy_qp(verbs->receiver));
	REQUIRE(!ibv_destroy_cq(ibv_cq_ex_to_cq(verbs->sends)));
	REQUIRE(!ibv_destroy_cq(ibv_cq_ex_to_cq(verbs->receives)));
	REQUIRE(!ibv_dealloc_pd(verbs->parent) && !ibv_dealloc_td(verbs->td));
	REQUIRE(!ibv_dereg_mr(verbs->mr) && !ibv_dealloc_pd(verbs->pd));
	REQUIRE(!ibv_close_device(verbs->context));
}
