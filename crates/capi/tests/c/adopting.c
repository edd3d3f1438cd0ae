/* Which worker drives what, the two kinds of call on one queue, and lending the engine's objects. */
#include "verbs_objects.h"

#include <pthread.h>

struct pair {
	struct ibv_qp *a, *b;
	m5d_qp *of_a, *of_b;
};

static struct pair adopted_pair(struct ibv_cq *for_a, struct ibv_cq *for_b, struct ibv_srq *srq)
{
	struct pair pair = {new_qp(IBV_QPT_RC, for_a, for_a, NULL), new_qp(IBV_QPT_RC, for_b, for_b, srq), NULL, NULL};
	OK(m5d_qp_adopt(NULL, pair.a, 0, &pair.of_a));
	OK(m5d_qp_adopt(NULL, pair.b, 0, &pair.of_b));
	connect_through_verbs(pair.a, pair.b);
	connect_through_verbs(pair.b, pair.a);
	return pair;
}

static void destroy_pair(struct pair pair)
{
	OK(m5d_qp_release(pair.of_a));
	OK(m5d_qp_release(pair.of_b));
	CHECK(!ibv_destroy_qp(pair.a) && !ibv_destroy_qp(pair.b));
}

/* As in a server: its completion queues outlive every connection, and are polled in between. */
static void *queue_pairs_come_and_go(void *offset)
{
	struct ibv_cq *near = new_cq(NULL), *far = new_cq(NULL);
	for (size_t round = 1; round <= 8; round++) {
		struct pair first = adopted_pair(near, far, NULL), second = adopted_pair(near, far, NULL);
		exchange(first.a, first.b, (uintptr_t)offset, round);
		destroy_pair(first);
		for (size_t length = 1; length < 30; length++)
			exchange(second.a, second.b, (uintptr_t)offset, length);
		destroy_pair(second);
		CHECK(m5d_ibv_poll_cq(far, 1, &(struct ibv_wc){0}) == 0);
	}
	CHECK(!ibv_destroy_cq(near) && !ibv_destroy_cq(far));
	return NULL;
}

static void threads_adopt_side_by_side(void)
{
	pthread_t threads[3];
	for (uintptr_t i = 0; i < 3; i++)
		CHECK(!pthread_create(&threads[i], NULL, queue_pairs_come_and_go, (void *)(2048 * i)));
	for (int i = 0; i < 3; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

static void a_shared_queue_is_filled_before_its_queue_pairs(void)
{
	struct ibv_cq *near = new_cq(NULL), *far = new_cq(NULL);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}});
	struct ibv_sge place = bytes_at(1024, 8);
	m5d_cq *cq, *other;
	m5d_srq *shared;
	OK(m5d_cq_adopt(NULL, far, &cq));
	OK(m5d_cq_adopt(NULL, near, &other));
	OK(m5d_srq_adopt(cq, srq, &shared));
	REFUSED(M5D_E_INVALID, "another completion queue", m5d_srq_adopt(other, srq, &(m5d_srq *){0}));
	OK(m5d_cq_release(cq));
	OK(m5d_cq_release(other));
	for (uint64_t id = 0; id < 2; id++)
		CHECK(!m5d_ibv_post_srq_recv(srq, &(struct ibv_recv_wr){id, NULL, &place, 1}, NULL));
	for (uint64_t id = 0; id < 2; id++) {
		struct pair pair = adopted_pair(near, far, srq);
		fill(memory, 8, id);
		CHECK(!post_one_send(pair.a, 0, 8, 0) && next_wc(far).wr_id == id && is_filled(memory + 1024, 8, id));
		destroy_pair(pair);
	}
	OK(m5d_srq_release(shared));
	CHECK(!ibv_destroy_srq(srq) && !ibv_destroy_cq(near) && !ibv_destroy_cq(far));
}

static void refusals(void)
{
	struct ibv_cq *near = new_cq(NULL), *far = new_cq(NULL), *spare = new_cq(NULL);
	struct pair pair = adopted_pair(near, far, NULL);
	struct ibv_qp *bridge = new_qp(IBV_QPT_RC, near, far, NULL), *used = new_qp(IBV_QPT_RC, spare, spare, NULL);
	m5d_qp *handle;
	REFUSED(M5D_E_INVALID, "already", m5d_qp_adopt(NULL, pair.a, 0, &handle));
	REFUSED(M5D_E_INVALID, "another worker", m5d_qp_adopt(NULL, bridge, 0, &handle));
	REFUSED(EINVAL, "adopt the queue pair too", post_one_send(bridge, 0, 8, 0));
	REFUSED(EINVAL, "adopt the queue pair too", post_one_receive(bridge, 0, 0));

	connect_through_verbs(used, used);
	CHECK(!post_one_receive(used, 1024, 1));
	CHECK(m5d_qp_adopt(NULL, used, 0, &handle) < 0 && !handle && strstr(m5d_last_error(), "posted"));
	CHECK(!post_one_send(used, 0, 8, 2) && next_wc(spare).wr_id + next_wc(spare).wr_id == 3);

	exchange(pair.a, pair.b, 0, 100);
	destroy_pair(pair);
	CHECK(!ibv_destroy_qp(bridge) && !ibv_destroy_qp(used));
	CHECK(!ibv_destroy_cq(near) && !ibv_destroy_cq(far) && !ibv_destroy_cq(spare));
}

static void native_calls_mix_with_look_alikes(void)
{
	struct ibv_cq *near = new_cq(NULL), *far = new_cq(NULL);
	struct pair pair = adopted_pair(near, far, NULL);
	m5d_cq *native;
	m5d_prepared *order;
	OK(m5d_cq_adopt(NULL, far, &native));
	OK(m5d_prepare_send("C", 1, 2, M5D_SIGNALED, &order));
	memory[0] = 'B';
	for (int round = 0; round < 100; round++) {
		for (int i = 0; i < 3; i++)
			CHECK(!(i == 1 ? post_one_receive(pair.b, 1025, 1) : m5d_receive(pair.of_b, m5d_sge_of(memory + 1024 + i, 1, mr->lkey), i, 0)));
		OK(m5d_send_inline(pair.of_a, "A", 1, 0, M5D_SIGNALED | (round % 2 ? M5D_MORE : 0)));
		if (round % 3 == 0)
			OK(m5d_qp_set_trigger(pair.of_a));
		CHECK(!post_one_send(pair.a, 0, 1, 1));
		OK(m5d_fire(pair.of_a, order));
		for (uint64_t i = 0; i < 3; i++)
			CHECK(next_wc(near).wr_id == i && (round % 2 ? next(native).id : next_wc(far).wr_id) == i);
		CHECK(!memcmp(memory + 1024, "ABC", 3));
		memset(memory + 1024, 0, 3);
	}
	OK(m5d_prepared_release(order));
	OK(m5d_cq_release(native));
	destroy_pair(pair);
	CHECK(!ibv_destroy_cq(near) && !ibv_destroy_cq(far));
}

static void the_engines_own_objects_serve_verbs(void)
{
	struct end a, b;
	m5d_region *region;
	m5d_region_info info = BLANK(m5d_region_info);
	OK(m5d_device_adopt(context, pd, &device));
	CHECK(m5d_device_ibv_context(device) == context && m5d_device_ibv_pd(device) == pd);
	OK(m5d_region_adopt(device, mr, ALL_ACCESS, &region));
	OK(m5d_region_query(region, &info));
	CHECK(m5d_region_ibv_mr(region) == mr && info.start == memory && info.remote_key == mr->rkey);
	OK(m5d_region_release(region));

	OK(m5d_worker_create(device, M5D_NO_BLUEFLAME, &worker));
	open_pair(&a, &b, BLANK(m5d_qp_options));
	CHECK(m5d_qp_ibv_qp(a.qp)->send_cq == m5d_cq_ibv_cq(a.cq) && m5d_region_ibv_mr(a.region)->lkey == a.key);
	exchange(m5d_qp_ibv_qp(a.qp), m5d_qp_ibv_qp(b.qp), 0, 200);
	close_end(&a);
	close_end(&b);
	OK(m5d_worker_release(worker));
	OK(m5d_device_release(device));
}

int main(void)
{
	open_verbs();
	threads_adopt_side_by_side();
	a_shared_queue_is_filled_before_its_queue_pairs();
	refusals();
	native_calls_mix_with_look_alikes();
	the_engines_own_objects_serve_verbs();
	close_verbs();
}
