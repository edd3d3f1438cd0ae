/* The look-alikes on the other transports, and the usual ways to post. As `lookalikes.c` does, it also
 * runs unadopted.
 */
#include "verbs_objects.h"

#include <fcntl.h>

enum { QKEY = 7, LANDING = 4096, LONGEST = 200 };

static int adopts;

static struct ibv_qp *made(struct ibv_qp_init_attr_ex shape)
{
	struct ibv_qp *qp = ibv_create_qp_ex(context, &shape);
	CHECK(qp && (!adopts || !m5d_qp_adopt(worker, qp, 0, &(m5d_qp *){0})));
	return qp;
}

/* With a completion queue for its sends, and one for its receives. */
static struct ibv_qp *of_type(enum ibv_qp_type type, int signals_all)
{
	return made((struct ibv_qp_init_attr_ex){
		.send_cq = new_cq(NULL), .recv_cq = new_cq(NULL), .cap = {DEPTH, DEPTH, 1, 1, LONGEST}, .qp_type = type,
		.sq_sig_all = signals_all, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	});
}

static void make_ready(struct ibv_qp *qp, int at_init, int at_ready)
{
	struct ibv_qp_attr change = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
	CHECK(!ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_PORT | at_init));
	change.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &change, IBV_QP_STATE));
	change.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &change, IBV_QP_STATE | at_ready));
}

/* Two copies of each length: registered and inline, alone and in a list, the first unsignalled. */
static void every_length(struct ibv_qp *from, struct ibv_qp *to, struct ibv_send_wr first, size_t shortest, size_t header)
{
	for (unsigned turn = 4 * shortest; turn < 4 * LONGEST; turn++) {
		size_t length = turn / 4;
		struct ibv_sge data = bytes_at(0, length);
		first.sg_list = &data;
		first.num_sge = 1;
		first.send_flags = turn & 1 ? IBV_SEND_INLINE : 0;
		struct ibv_send_wr second = first;
		second.wr_id = turn;
		second.send_flags |= IBV_SEND_SIGNALED | (length % 3 ? 0 : IBV_SEND_SOLICITED);
		first.next = turn & 2 ? &second : NULL;
		fill(memory, length, turn);
		memset(memory + LANDING, 0, 2048);
		CHECK(!post_one_receive(to, LANDING, 0) && !post_one_receive(to, LANDING + 1024, 1));
		CHECK(!m5d_ibv_post_send(from, &first, NULL) && (first.next || !m5d_ibv_post_send(from, &second, NULL)));
		first.next = NULL;
		for (uint64_t copy = 0; copy < 2; copy++) {
			struct ibv_wc done = next_wc(to->recv_cq);
			size_t padded = to->qp_type == IBV_QPT_RAW_PACKET && length < 60 ? 60 : length;
			CHECK(done.wr_id == copy && done.byte_len == header + padded);
			CHECK(!(done.wc_flags & IBV_WC_WITH_IMM) == !first.imm_data && (!first.imm_data || done.imm_data == first.imm_data));
			CHECK(is_filled(memory + LANDING + 1024 * copy + header, length, turn));
		}
		CHECK(next_wc(from->send_cq).wr_id == turn);
	}
}

static void connected(void)
{
	struct ibv_qp *a = of_type(IBV_QPT_RC, 0), *b = of_type(IBV_QPT_RC, 1);
	connect_through_verbs(a, b);
	connect_through_verbs(b, a);
	every_length(a, b, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = 9}, 0, 0);

	uint64_t *words = (uint64_t *)memory;
	struct ibv_sge result = bytes_at(8, 8);
	struct ibv_send_wr add = {
		.sg_list = &result, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
		.wr.atomic = {(uintptr_t)words, 5, 0, mr->rkey},
	};
	words[0] = 0;
	for (uint64_t round = 0; round < 3; round++)
		CHECK(!m5d_ibv_post_send(b, &add, NULL) && next_wc(b->send_cq).opcode == IBV_WC_FETCH_ADD && words[1] == 5 * round);
}

static void datagrams(void)
{
	struct ibv_qp *a = of_type(IBV_QPT_UD, 0), *b = of_type(IBV_QPT_UD, 0);
	struct ibv_ah_attr route = {.grh.hop_limit = 1, .is_global = 1, .port_num = 1};
	CHECK(!ibv_query_gid(context, 1, 0, &route.grh.dgid));
	make_ready(a, IBV_QP_PKEY_INDEX | IBV_QP_QKEY, IBV_QP_SQ_PSN);
	make_ready(b, IBV_QP_PKEY_INDEX | IBV_QP_QKEY, IBV_QP_SQ_PSN);
	struct ibv_send_wr request = {.opcode = IBV_WR_SEND, .wr.ud = {ibv_create_ah(pd, &route), b->qp_num, QKEY}};
	every_length(a, b, request, 0, M5D_DATAGRAM_HEADER_BYTES);
}

static void frames(void)
{
	struct ibv_qp *qp = of_type(IBV_QPT_RAW_PACKET, 0);
	make_ready(qp, 0, 0);
	CHECK(ibv_create_flow(qp, &(struct ibv_flow_attr){.type = IBV_FLOW_ATTR_SNIFFER, .size = sizeof(struct ibv_flow_attr), .port = 1}));
	every_length(qp, qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, 18, 0);
}

/* Its target and their shared queue stay with verbs. */
static void xrc(void)
{
	uint32_t number;
	struct ibv_xrcd *domain = ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT});
	struct ibv_cq *arrivals = new_cq(NULL);
	struct ibv_srq *srq = ibv_create_srq_ex(context, &(struct ibv_srq_init_attr_ex){
		.attr = {DEPTH, 1, 0}, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = domain, .cq = arrivals,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
	});
	struct ibv_qp *target = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain,
	});
	struct ibv_qp *sender = made((struct ibv_qp_init_attr_ex){
		.send_cq = new_cq(NULL), .cap = {DEPTH, 0, 1, 0, LONGEST}, .qp_type = IBV_QPT_XRC_SEND,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	});
	CHECK(srq && target && !ibv_get_srq_num(srq, &number));
	REFUSED(M5D_E_UNSUPPORTED, "XRC target", m5d_qp_adopt(worker, target, 0, &(m5d_qp *){0}));
	connect_through_verbs(sender, target);
	connect_through_verbs(target, sender);
	struct ibv_qp receiving = {.srq = srq, .recv_cq = arrivals, .qp_type = IBV_QPT_XRC_RECV};
	every_length(sender, &receiving, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .qp_type.xrc = {number}}, LONGEST - 5, 0);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	open_verbs();
	adopts = strcmp(argv[1], "unadopted");
	OK(m5d_device_adopt(context, NULL, &device));
	OK(m5d_worker_create(device, path_named(argv), &worker));
	connected();
	datagrams();
	xrc();
	frames();
}
