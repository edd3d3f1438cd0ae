/* Raw Ethernet through libmlx5. A sniffer brings the sender's frames back to the receiver. */
#include <stdint.h>

#include "objects.h"

#ifdef WITH_ENGINE
#define verbs_frames_peer lookalike_frames_peer
#endif

enum { FRAME = 64, PATTERN = 0xa5 };

struct rig {
	uint8_t frame[FRAME], buffers[ROUND][FRAME];
	struct objects verbs;
	struct ibv_flow *flow;
	struct ibv_sge piece, places[ROUND];
	struct ibv_send_wr send;
	/* Built once, in chains of a batch: frames complete in order, so none changes. */
	struct ibv_recv_wr slots[ROUND];
	uint64_t sum;
	int failures;
	size_t (*step)(void);
};

INLINE void post_frames(struct rig *rig, int flags)
{
	struct ibv_send_wr *refused;
	int failures = 0;
	rig->send.send_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM | flags;
	for (int i = 0; i < ROUND; i++) {
		rig->send.wr_id = i;
		failures |= ibv_post_send(rig->verbs.sender, &rig->send, &refused);
	}
	rig->failures |= failures;
}

INLINE void build_frames(struct rig *rig, int is_inline)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(rig->verbs.sender);
	uint32_t key = rig->verbs.mr->lkey;
	int failures = 0;
	qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM;
	for (int i = 0; i < ROUND; i++) {
		ibv_wr_start(qp);
		qp->wr_id = i;
		ibv_wr_send(qp);
		if (is_inline)
			ibv_wr_set_inline_data(qp, rig->frame, FRAME);
		else
			ibv_wr_set_sge(qp, key, (uintptr_t)rig->frame, FRAME);
		failures |= ibv_wr_complete(qp);
	}
	rig->failures |= failures;
}

static void classic_inline(struct rig *rig) { post_frames(rig, IBV_SEND_INLINE); }
static void classic_registered(struct rig *rig) { post_frames(rig, 0); }
static void built_inline(struct rig *rig) { build_frames(rig, 1); }
static void built_registered(struct rig *rig) { build_frames(rig, 0); }

/* Each takes a frame's length and its last byte, and reposts after every batch. */
static void classic_receive(struct rig *rig)
{
	struct ibv_wc done[BATCH];
	struct ibv_recv_wr *refused;
	uint64_t sum = 0;
	int failures = 0;
	for (int start = 0; start < ROUND; start += BATCH) {
		int count = ibv_poll_cq(ibv_cq_ex_to_cq(rig->verbs.receives), BATCH, done);
		for (int i = 0; i < count; i++) {
			failures |= done[i].status;
			sum += done[i].byte_len + rig->buffers[done[i].wr_id][done[i].byte_len - 1];
		}
		failures |= ibv_post_recv(rig->verbs.receiver, &rig->slots[start], &refused);
	}
	rig->sum = sum;
	rig->failures |= failures;
}

static void extended_receive(struct rig *rig)
{
	struct ibv_cq_ex *queue = rig->verbs.receives;
	struct ibv_poll_cq_attr attributes = {0};
	struct ibv_recv_wr *refused;
	uint64_t sum = 0;
	int failures = 0;
	for (int start = 0; start < ROUND && !ibv_start_poll(queue, &attributes); start += BATCH) {
		int left = BATCH;
		do {
			uint32_t length = ibv_wc_read_byte_len(queue);
			failures |= queue->status;
			sum += length + rig->buffers[queue->wr_id][length - 1];
		} while (--left && !ibv_next_poll(queue));
		ibv_end_poll(queue);
		failures |= ibv_post_recv(rig->verbs.receiver, &rig->slots[start], &refused);
	}
	rig->sum = sum;
	rig->failures |= failures;
}

static void complete_sends(struct rig *rig)
{
	struct ibv_wc done[ROUND];
	while (rig->step())
		;
	REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(rig->verbs.sends), ROUND, done) == ROUND);
}

static void check_received(struct rig *rig)
{
	REQUIRE(rig->failures == 0 && rig->sum == ROUND * (FRAME + PATTERN));
	memset(rig->buffers, 0, sizeof rig->buffers);
}

static void finish_sends(struct rig *rig)
{
	complete_sends(rig);
	classic_receive(rig);
	check_received(rig);
}

static void queue_frames(struct rig *rig)
{
	classic_inline(rig);
	complete_sends(rig);
}

static struct ibv_qp *create_qp(struct objects *verbs, int receives)
{
	struct ibv_qp_init_attr_ex attributes = {
		.send_cq = ibv_cq_ex_to_cq(verbs->sends),
		.recv_cq = ibv_cq_ex_to_cq(receives ? verbs->receives : verbs->sends),
		.cap = {ROUND, receives ? ROUND : 0, 1, 1, FRAME},
		.qp_type = IBV_QPT_RAW_PACKET,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = verbs->parent,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(verbs->context, &attributes);
	REQUIRE(qp);
	struct ibv_qp_attr change = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	REQUIRE(!ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_PORT));
	for (change.qp_state = IBV_QPS_RTR; change.qp_state <= IBV_QPS_RTS; change.qp_state++)
		REQUIRE(!ibv_modify_qp(qp, &change, IBV_QP_STATE));
	return qp;
}

static struct rig *open_rig(const char *device, size_t (*step)(void))
{
	struct rig *rig = calloc(1, sizeof *rig);
	REQUIRE(rig);
	rig->step = step;
	memset(rig->frame, PATTERN, FRAME);
	open_objects(&rig->verbs, device, rig, sizeof rig->frame + sizeof rig->buffers);
	rig->verbs.sender = create_qp(&rig->verbs, 0);
	rig->verbs.receiver = create_qp(&rig->verbs, 1);
	adopt_queue_pairs(&rig->verbs);
	struct ibv_flow_attr sniffer = {.type = IBV_FLOW_ATTR_SNIFFER, .size = sizeof sniffer, .port = 1};
	REQUIRE(rig->flow = ibv_create_flow(rig->verbs.receiver, &sniffer));

	uint32_t key = rig->verbs.mr->lkey;
	struct ibv_recv_wr *refused;
	rig->piece = (struct ibv_sge){(uintptr_t)rig->frame, FRAME, key};
	rig->send = (struct ibv_send_wr){.sg_list = &rig->piece, .num_sge = 1, .opcode = IBV_WR_SEND};
	for (int i = 0; i < ROUND; i++) {
		rig->places[i] = (struct ibv_sge){(uintptr_t)rig->buffers[i], FRAME, key};
		rig->slots[i] = (struct ibv_recv_wr){i, (i + 1) % BATCH ? &rig->slots[i + 1] : NULL,
						     &rig->places[i], 1};
	}
	for (int start = 0; start < ROUND; start += BATCH)
		REQUIRE(!ibv_post_recv(rig->verbs.receiver, &rig->slots[start], &refused));
	return rig;
}

static void close_rig(struct rig *rig)
{
	REQUIRE(!ibv_destroy_flow(rig->flow));
	close_objects(&rig->verbs);
	free(rig);
}

const struct peer verbs_frames_peer = {open_rig, close_rig, (const struct operation[]){
	{"frame_recv_x32", queue_frames, classic_receive, check_received},
	{"frame_send", nothing, classic_inline, finish_sends},
	{"frame_send_sge", nothing, classic_registered, finish_sends},
	{0},
}};

#ifndef WITH_ENGINE
const struct peer verbs_wr_frames_peer = {open_rig, close_rig, (const struct operation[]){
	{"frame_recv_x32", queue_frames, extended_receive, check_received},
	{"frame_send", nothing, built_inline, finish_sends},
	{"frame_send_sge", nothing, built_registered, finish_sends},
	{0},
}};
#endif
