/* One verbs program, renamed. It runs on either path, and unadopted, where libmlx5 itself answers each
 * call: so all that is asserted here is what verbs does.
 */
#include "verbs_objects.h"

#include <arpa/inet.h>

/* The signatures are those of verbs. */
#define SAME_TYPE(name) _Static_assert(_Generic(&m5d_##name, __typeof__(&name): 1, default: 0), #name)
SAME_TYPE(ibv_post_send);
SAME_TYPE(ibv_post_recv);
SAME_TYPE(ibv_post_srq_recv);
SAME_TYPE(ibv_poll_cq);
SAME_TYPE(ibv_req_notify_cq);
SAME_TYPE(ibv_get_cq_event);

static struct ibv_qp *a, *b;

static void a_list_stops_at_its_bad_request(void)
{
	struct ibv_sge data[] = {bytes_at(0, 8), bytes_at(0, 1000)};
	struct ibv_send_wr *refused = NULL, requests[3];
	for (int i = 0; i < 3; i++)
		requests[i] = (struct ibv_send_wr){
			.wr_id = i, .next = i < 2 ? &requests[i + 1] : NULL, .sg_list = &data[i == 1], .num_sge = 1,
			.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
			.imm_data = htonl(70 + i), .wr.rdma = {(uintptr_t)memory + 4096 + 8 * i, mr->rkey},
		};
	fill(memory, 8, 5);
	memset(memory + 4096, 0, 24);
	CHECK(!post_one_receive(b, 1024, 1));
	CHECK(m5d_ibv_post_send(a, requests, &refused) == ENOMEM && refused == &requests[1]);
	struct ibv_wc done = next_wc(b->recv_cq);
	CHECK(done.opcode == IBV_WC_RECV_RDMA_WITH_IMM && done.wc_flags & IBV_WC_WITH_IMM && ntohl(done.imm_data) == 70);
	CHECK(next_wc(a->send_cq).opcode == IBV_WC_RDMA_WRITE && is_filled(memory + 4096, 8, 5) && !memory[4112]);
	CHECK(m5d_ibv_post_send(a, &requests[1], NULL) == ENOMEM && m5d_ibv_poll_cq(a->send_cq, 1, &done) == 0);
}

static void events(struct ibv_comp_channel *channel)
{
	/* The device tells one arming from the next by two bits, so this goes round them twice. */
	for (int round = 0; round < 9; round++) {
		struct ibv_cq *cq;
		void *cq_context;
		CHECK(!m5d_ibv_req_notify_cq(b->recv_cq, 0));
		CHECK(!post_one_receive(b, 1024, round) && !post_one_send(a, 0, 8, round));
		CHECK(!m5d_ibv_get_cq_event(channel, &cq, &cq_context) && cq == b->recv_cq && cq_context == memory);
		ibv_ack_cq_events(cq, 1);
		CHECK(next_wc(cq).wr_id == (uint64_t)round && next_wc(a->send_cq).wr_id == (uint64_t)round);
	}
}

static void full_queues(void)
{
	struct ibv_sge place = bytes_at(1024, 8);
	struct ibv_recv_wr *refused = NULL, requests[DEPTH + 1];
	for (int i = 0; i <= DEPTH; i++)
		requests[i] = (struct ibv_recv_wr){i, i < DEPTH ? &requests[i + 1] : NULL, &place, 1};
	CHECK(m5d_ibv_post_recv(b, requests, &refused) == ENOMEM && refused == &requests[DEPTH]);

	struct ibv_qp_attr now;
	struct ibv_qp_init_attr made;
	CHECK(!ibv_query_qp(a, &now, IBV_QP_CAP, &made));
	for (uint32_t i = 0; i < made.cap.max_send_wr; i++)
		CHECK(!post_one_send(a, 0, 8, i));
	CHECK(post_one_send(a, 0, 8, 0) == ENOMEM);
	CHECK(next_wc(a->send_cq).wr_id == 0 && !post_one_send(a, 0, 8, 0));
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	open_verbs();
	int adopts = strcmp(argv[1], "unadopted");
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	OK(m5d_device_adopt(context, pd, &device));
	OK(m5d_worker_create(device, path_named(argv) | M5D_SHARED_DOORBELL, &worker));
	for (int round = 0; round < 3; round++) {
		m5d_qp *of_a, *of_b;
		enum ibv_qp_type type = round == 1 ? IBV_QPT_UC : IBV_QPT_RC;
		struct ibv_srq *srq = round == 2 ? ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}}) : NULL;
		struct ibv_cq *cqs[] = {new_cq(NULL), new_cq(NULL), new_cq(channel)};
		a = new_qp(type, cqs[0], cqs[0], NULL);
		b = new_qp(type, cqs[1], cqs[2], srq);
		/* Before and after it connects. */
		CHECK(!adopts || !m5d_qp_adopt(worker, a, 0, &of_a));
		connect_through_verbs(a, b);
		connect_through_verbs(b, a);
		CHECK(!adopts || !m5d_qp_adopt(worker, b, 0, &of_b));

		for (size_t length = 1; length < 1000; length += 1 + length / 40) {
			exchange(a, b, 0, length);
			exchange(b, a, 0, length);
		}
		a_list_stops_at_its_bad_request();
		events(channel);
		if (round == 0)
			full_queues();

		CHECK(!adopts || (!m5d_qp_release(of_a) && !m5d_qp_release(of_b)));
		CHECK(!ibv_destroy_qp(a) && !ibv_destroy_qp(b) && (!srq || !ibv_destroy_srq(srq)));
		for (int i = 0; i < 3; i++)
			CHECK(!ibv_destroy_cq(cqs[i]));
	}
	OK(m5d_device_release(device));
	OK(m5d_worker_release(worker));
	CHECK(!ibv_destroy_comp_channel(channel));
	close_verbs();
}
