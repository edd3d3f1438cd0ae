/* What a plain verbs program makes for itself. */
#pragma once

#include "check.h"

enum { DEPTH = 16, INLINE = 64 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static uint8_t memory[MEMORY];

static inline void open_verbs(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
	CHECK(mr = ibv_reg_mr(pd, memory, sizeof memory, ALL_ACCESS));
	ibv_free_device_list(devices);
}

/* Each of these fails while the engine still holds anything of theirs. */
static inline void close_verbs(void)
{
	CHECK(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
}

static inline struct ibv_cq *new_cq(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq = ibv_create_cq(context, 8 * DEPTH, memory, channel, 0);
	CHECK(cq);
	return cq;
}

static inline struct ibv_qp *new_qp(enum ibv_qp_type type, struct ibv_cq *sends, struct ibv_cq *receives, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr attributes = {
		.send_cq = sends, .recv_cq = receives, .srq = srq, .cap = {DEPTH, DEPTH, 1, 1, INLINE}, .qp_type = type,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &attributes);
	CHECK(qp);
	return qp;
}

static inline void connect_through_verbs(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_port_attr port;
	CHECK(!ibv_query_port(context, 1, &port));
	struct ibv_qp_attr change = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS, .path_mtu = port.active_mtu,
		.dest_qp_num = peer->qp_num, .ah_attr = {.dlid = port.lid, .port_num = 1}, .max_rd_atomic = 1,
		.max_dest_rd_atomic = 1, .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		change.ah_attr.is_global = change.ah_attr.grh.hop_limit = 1;
		CHECK(!ibv_query_gid(context, 1, 0, &change.ah_attr.grh.dgid));
	}
	int serves = qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_XRC_RECV;
	int retries = qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_XRC_SEND;
	CHECK(!ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	change.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			     serves * (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
	if (qp->qp_type == IBV_QPT_XRC_RECV)
		return;
	change.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_SQ_PSN |
			     retries * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)));
}

static inline struct ibv_sge bytes_at(size_t offset, size_t length)
{
	return (struct ibv_sge){(uintptr_t)memory + offset, (uint32_t)length, mr->lkey};
}

static inline struct ibv_wc next_wc(struct ibv_cq *cq)
{
	struct ibv_wc done;
	int count;
	for (time_t start = time(NULL); !(count = m5d_ibv_poll_cq(cq, 1, &done)); sched_yield())
		CHECK(time(NULL) < start + 5);
	CHECK(count == 1 && done.status == IBV_WC_SUCCESS);
	return done;
}

static inline int post_one_receive(struct ibv_qp *qp, size_t offset, uint64_t id)
{
	struct ibv_sge place = bytes_at(offset, 1024);
	struct ibv_recv_wr request = {id, NULL, &place, 1}, *refused;
	return qp->srq ? m5d_ibv_post_srq_recv(qp->srq, &request, &refused) : m5d_ibv_post_recv(qp, &request, &refused);
}

static inline int post_one_send(struct ibv_qp *qp, size_t offset, size_t length, uint64_t id)
{
	struct ibv_sge data = bytes_at(offset, length);
	struct ibv_send_wr *refused, request = {
		.wr_id = id, .sg_list = &data, .num_sge = 1, .opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED | (length <= INLINE && id % 2 ? IBV_SEND_INLINE : 0),
	};
	return m5d_ibv_post_send(qp, &request, &refused);
}

/* One message through the look-alikes, in the 2,048 bytes from `offset`. The two ends' queues differ. */
static inline void exchange(struct ibv_qp *from, struct ibv_qp *to, size_t offset, size_t length)
{
	fill(memory + offset, length, length);
	memset(memory + offset + 1024, 0, 1024);
	CHECK(!post_one_receive(to, offset + 1024, ~length) && !post_one_send(from, offset, length, length));
	struct ibv_wc done = next_wc(to->recv_cq);
	CHECK(done.wr_id == ~length && done.opcode == IBV_WC_RECV && done.byte_len == length && done.qp_num == to->qp_num);
	CHECK(is_filled(memory + offset + 1024, length, length) && !memory[offset + 1024 + length]);
	done = next_wc(from->send_cq);
	CHECK(done.wr_id == length && done.opcode == IBV_WC_SEND && done.qp_num == from->qp_num);
}
