/* libmlx5 through `ibv_post_send`, and through `ibv_wr_*` with extended polling.
 *
 * Work requests are built beforehand: only an id and an address change per operation.
 */
#include <errno.h>
#include <stdint.h>
#include <string.h>

#include "objects.h"

#ifdef WITH_ENGINE
#define verbs_peer lookalike_peer
#endif

static const uint64_t PATTERN = 0x0123456789abcdefULL;

struct rig {
	uint64_t source[ROUND], target[ROUND + OVERHANG];
	struct objects verbs;
	struct ibv_sge pieces[BATCH], places[BATCH], word, halves[2];
	struct ibv_send_wr writes[BATCH], messages[BATCH];
	struct ibv_recv_wr slots[BATCH];
	uint64_t id_sum;
	int failures;
	size_t (*step)(void);
};

INLINE void post_writes(struct rig *rig, int batch)
{
	struct ibv_send_wr *first = &rig->writes[BATCH - batch], *refused;
	int failures = 0;
	for (int start = 0; start < ROUND; start += batch) {
		for (int i = 0; i < batch; i++) {
			first[i].wr_id = start + i;
			first[i].wr.rdma.remote_addr = (uintptr_t)&rig->target[start + i];
		}
		failures |= ibv_post_send(rig->verbs.sender, first, &refused);
	}
	rig->failures |= failures;
}

INLINE void post_sends(struct rig *rig, int batch)
{
	struct ibv_send_wr *first = &rig->messages[BATCH - batch], *refused;
	struct ibv_sge *pieces = &rig->pieces[BATCH - batch];
	int failures = 0;
	for (int start = 0; start < ROUND; start += batch) {
		for (int i = 0; i < batch; i++) {
			first[i].wr_id = start + i;
			pieces[i].addr = (uintptr_t)&rig->source[start + i];
		}
		failures |= ibv_post_send(rig->verbs.sender, first, &refused);
	}
	rig->failures |= failures;
}

/* Inline writes of `written` bytes, or with none sends. */
INLINE void build_requests(struct rig *rig, int batch, size_t written)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(rig->verbs.sender);
	uint32_t lkey = rig->verbs.mr->lkey, rkey = rig->verbs.mr->rkey;
	int failures = 0;
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (int start = 0; start < ROUND; start += batch) {
		ibv_wr_start(qp);
		for (int i = start; i < start + batch; i++) {
			qp->wr_id = i;
			if (written) {
				ibv_wr_rdma_write(qp, rkey, (uintptr_t)&rig->target[i]);
				ibv_wr_set_inline_data(qp, rig->source, written);
			} else {
				ibv_wr_send(qp);
				ibv_wr_set_sge(qp, lkey, (uintptr_t)&rig->source[i], PAYLOAD);
			}
		}
		failures |= ibv_wr_complete(qp);
	}
	rig->failures |= failures;
}

static void post_receives(struct rig *rig)
{
	struct ibv_recv_wr *refused;
	int failures = 0;
	for (int start = 0; start < ROUND; start += BATCH) {
		for (int i = 0; i < BATCH; i++) {
			rig->slots[i].wr_id = start + i;
			rig->places[i].addr = (uintptr_t)&rig->target[start + i];
		}
		failures |= ibv_post_recv(rig->verbs.receiver, rig->slots, &refused);
	}
	rig->failures |= failures;
}

INLINE void poll_classic(struct rig *rig, struct ibv_cq_ex *queue, int with_length)
{
	struct ibv_wc done[BATCH];
	uint64_t sum = 0;
	int failures = 0;
	for (int start = 0; start < ROUND; start += BATCH) {
		int count = ibv_poll_cq(ibv_cq_ex_to_cq(queue), BATCH, done);
		for (int i = 0; i < count; i++) {
			failures |= done[i].status;
			sum += done[i].wr_id + (with_length ? done[i].byte_len : 0);
		}
	}
	rig->id_sum = sum;
	rig->failures |= failures;
}

INLINE void poll_extended(struct rig *rig, struct ibv_cq_ex *queue, int with_length)
{
	struct ibv_poll_cq_attr attributes = {0};
	uint64_t sum = 0;
	int failures = 0;
	for (int start = 0; start < ROUND; start += BATCH) {
		if (ibv_start_poll(queue, &attributes))
			break;
		int left = BATCH;
		do {
			failures |= queue->status;
			sum += queue->wr_id + (with_length ? ibv_wc_read_byte_len(queue) : 0);
		} while (--left && !ibv_next_poll(queue));
		ibv_end_poll(queue);
	}
	rig->id_sum = sum;
	rig->failures |= failures;
}

static void classic_write(struct rig *rig) { post_writes(rig, 1); }
static void classic_writes(struct rig *rig) { post_writes(rig, BATCH); }
static void classic_send(struct rig *rig) { post_sends(rig, 1); }
static void classic_sends(struct rig *rig) { post_sends(rig, BATCH); }
static void classic_poll_sends(struct rig *rig) { poll_classic(rig, rig->verbs.sends, 0); }
static void classic_poll_receives(struct rig *rig) { poll_classic(rig, rig->verbs.receives, 1); }
static void built_write(struct rig *rig) { build_requests(rig, 1, PAYLOAD); }
static void built_odd_write(struct rig *rig) { build_requests(rig, 1, ODD_PAYLOAD); }
static void built_long_write(struct rig *rig) { build_requests(rig, 1, LONG_PAYLOAD); }
static void built_writes(struct rig *rig) { build_requests(rig, BATCH, PAYLOAD); }
static void built_send(struct rig *rig) { build_requests(rig, 1, 0); }
static void built_sends(struct rig *rig) { build_requests(rig, BATCH, 0); }
static void extended_poll_sends(struct rig *rig) { poll_extended(rig, rig->verbs.sends, 0); }
static void extended_poll_receives(struct rig *rig) { poll_extended(rig, rig->verbs.receives, 1); }

static void classic_poll_empty(struct rig *rig)
{
	struct ibv_cq *queue = ibv_cq_ex_to_cq(rig->verbs.sends);
	struct ibv_wc done;
	int found = 0;
	for (int i = 0; i < ROUND; i++)
		found |= ibv_poll_cq(queue, 1, &done);
	rig->failures |= found;
}

static void extended_poll_empty(struct rig *rig)
{
	struct ibv_cq_ex *queue = rig->verbs.sends;
	struct ibv_poll_cq_attr attributes = {0};
	for (int i = 0; i < ROUND; i++)
		if (ibv_start_poll(queue, &attributes) != ENOENT)
			rig->failures = 1;
}

static void run_device(struct rig *rig)
{
	while (rig->step())
		;
}

static void check_calls(struct rig *rig) { REQUIRE(rig->failures == 0); }

static void check_ids(struct rig *rig, uint64_t added_to_each)
{
	check_calls(rig);
	REQUIRE(rig->id_sum == ROUND * (ROUND - 1) / 2 + ROUND * added_to_each);
}

static void check_target(struct rig *rig) { check_words(rig->target, PATTERN, PAYLOAD); }

static void check_polled_writes(struct rig *rig)
{
	check_ids(rig, 0);
	check_target(rig);
}

static void check_polled_receives(struct rig *rig)
{
	check_ids(rig, PAYLOAD);
	check_target(rig);
}

static void complete_sends(struct rig *rig)
{
	run_device(rig);
	classic_poll_sends(rig);
	check_ids(rig, 0);
}

static void finish_writes(struct rig *rig)
{
	complete_sends(rig);
	check_target(rig);
}

static void shorten_writes(struct rig *rig) { rig->word.length = ODD_PAYLOAD; }
static void lengthen_writes(struct rig *rig) { rig->word.length = LONG_PAYLOAD; }

static void split_writes(struct rig *rig)
{
	struct ibv_send_wr *last = &rig->writes[BATCH - 1];
	for (int i = 0; i < 2; i++)
		rig->halves[i] = (struct ibv_sge){rig->word.addr + i * PAYLOAD / 2, PAYLOAD / 2, rig->word.lkey};
	last->sg_list = rig->halves;
	last->num_sge = 2;
	last->send_flags = IBV_SEND_SIGNALED;
}

static void split_inline_writes(struct rig *rig)
{
	split_writes(rig);
	rig->writes[BATCH - 1].send_flags |= IBV_SEND_INLINE;
}

static void finish_odd_writes(struct rig *rig)
{
	complete_sends(rig);
	check_words(rig->target, PATTERN, ODD_PAYLOAD);
}

static void finish_long_writes(struct rig *rig)
{
	complete_sends(rig);
	check_long_writes(rig->target, PATTERN);
}

static void finish_sends(struct rig *rig)
{
	complete_sends(rig);
	classic_poll_receives(rig);
	check_polled_receives(rig);
}

static void finish_receives(struct rig *rig)
{
	classic_sends(rig);
	finish_sends(rig);
}

static void queue_send_completions(struct rig *rig)
{
	classic_writes(rig);
	run_device(rig);
}

static void queue_receive_completions(struct rig *rig)
{
	post_receives(rig);
	classic_sends(rig);
	complete_sends(rig);
}

static struct ibv_qp *create_qp(struct rig *rig)
{
	struct ibv_qp_init_attr_ex attributes = {
		.send_cq = ibv_cq_ex_to_cq(rig->verbs.sends),
		.recv_cq = ibv_cq_ex_to_cq(rig->verbs.receives),
		.cap = {ROUND, ROUND, 2, 1, LONG_PAYLOAD},
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = rig->verbs.parent,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
	};
	return ibv_create_qp_ex(rig->verbs.context, &attributes);
}

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *other)
{
	struct ibv_port_attr port;
	REQUIRE(!ibv_query_port(qp->context, 1, &port));
	struct ibv_qp_attr attributes = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = port.active_mtu,
		.dest_qp_num = other->qp_num,
		.ah_attr = {.dlid = port.lid, .port_num = 1},
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	REQUIRE(!ibv_modify_qp(qp, &attributes,
			       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attributes.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(qp, &attributes,
			       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				       IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attributes.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(qp, &attributes,
			       IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void build_lists(struct rig *rig)
{
	rig->word = (struct ibv_sge){(uintptr_t)rig->source, PAYLOAD, rig->verbs.mr->lkey};
	for (int i = 0; i < BATCH; i++) {
		int more = i + 1 < BATCH;
		rig->pieces[i] = rig->places[i] = rig->word;
		rig->writes[i] = (struct ibv_send_wr){
			.next = more ? &rig->writes[i + 1] : NULL,
			.sg_list = &rig->word,
			.num_sge = 1,
			.opcode = IBV_WR_RDMA_WRITE,
			.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
			.wr.rdma.rkey = rig->verbs.mr->rkey,
		};
		rig->messages[i] = (struct ibv_send_wr){
			.next = more ? &rig->messages[i + 1] : NULL,
			.sg_list = &rig->pieces[i],
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
		};
		rig->slots[i] = (struct ibv_recv_wr){
			.next = more ? &rig->slots[i + 1] : NULL,
			.sg_list = &rig->places[i],
			.num_sge = 1,
		};
	}
}

static struct rig *open_rig(const char *device, size_t (*step)(void))
{
	struct rig *rig = calloc(1, sizeof *rig);
	REQUIRE(rig);
	rig->step = step;
	for (int i = 0; i < ROUND; i++)
		rig->source[i] = PATTERN;
	open_objects(&rig->verbs, device, rig, sizeof rig->source + sizeof rig->target);
	REQUIRE(rig->verbs.sender = create_qp(rig));
	REQUIRE(rig->verbs.receiver = create_qp(rig));
	connect_to(rig->verbs.sender, rig->verbs.receiver);
	connect_to(rig->verbs.receiver, rig->verbs.sender);
	build_lists(rig);
	adopt_queue_pairs(&rig->verbs);
	return rig;
}

static void close_rig(struct rig *rig)
{
	close_objects(&rig->verbs);
	free(rig);
}

const struct peer verbs_peer = {open_rig, close_rig, (const struct operation[]){
	{"write_inline", nothing, classic_write, finish_writes},
	{"write_inline_7", shorten_writes, classic_write, finish_odd_writes},
	{"write_inline_64", lengthen_writes, classic_write, finish_long_writes},
	{"write_2_pieces", split_writes, classic_write, finish_writes},
	{"write_2_inline", split_inline_writes, classic_write, finish_writes},
	{"send_sge", post_receives, classic_send, finish_sends},
	{"write_inline_x32", nothing, classic_writes, finish_writes},
	{"send_sge_x32", post_receives, classic_sends, finish_sends},
	{"recv_x32", nothing, post_receives, finish_receives},
	{"poll_empty", nothing, classic_poll_empty, check_calls},
	{"poll_x32", queue_send_completions, classic_poll_sends, check_polled_writes},
	{"poll_recv_x32", queue_receive_completions, classic_poll_receives, check_polled_receives},
	{0},
}};

#ifndef WITH_ENGINE
const struct peer verbs_wr_peer = {open_rig, close_rig, (const struct operation[]){
	{"write_inline", nothing, built_write, finish_writes},
	{"write_inline_7", nothing, built_odd_write, finish_odd_writes},
	{"write_inline_64", nothing, built_long_write, finish_long_writes},
	{"send_sge", post_receives, built_send, finish_sends},
	{"write_inline_x32", nothing, built_writes, finish_writes},
	{"send_sge_x32", post_receives, built_sends, finish_sends},
	{"recv_x32", nothing, post_receives, finish_receives},
	{"poll_empty", nothing, extended_poll_empty, check_calls},
	{"poll_x32", queue_send_completions, extended_poll_sends, check_polled_writes},
	{"poll_recv_x32", queue_receive_completions, extended_poll_receives, check_polled_receives},
	{0},
}};
#endif
