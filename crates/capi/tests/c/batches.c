/* M5D_MORE: what starts a batch, and what never does. */
#include "check.h"

static struct end a, b;

static void post_two_for_later(void)
{
	for (int i = 0; i < 2; i++) {
		OK(m5d_receive(b.qp, piece(&b, 8 * i, 8), i, 0));
		OK(m5d_send(a.qp, piece(&a, 8 * i, 8), i, M5D_MORE | M5D_SIGNALED));
	}
	CHECK(stays_quiet(b.cq));
}

static void both_arrive(void)
{
	for (int i = 0; i < 2; i++) {
		EXPECT(b.cq, M5D_OP_RECEIVE, i);
		EXPECT(a.cq, M5D_OP_SEND, i);
	}
	CHECK(is_filled(b.memory, 16, 1));
	memset(b.memory, 0, 16);
}

static void ways_to_ring(void)
{
	post_two_for_later();
	OK(m5d_qp_ring(a.qp));
	both_arrive();

	post_two_for_later();
	OK(m5d_write_inline(a.qp, "x", 1, place(&b, 100), 0, 0));
	both_arrive();

	post_two_for_later();
	REFUSED(M5D_E_INLINE_TOO_LONG, "64", m5d_send_inline(a.qp, a.memory, 65, 0, M5D_MORE));
	both_arrive();

	post_two_for_later();
	REFUSED(M5D_E_INVALID, "flags", m5d_send(a.qp, piece(&a, 0, 1), 0, M5D_MORE | 0x400));
	both_arrive();

	post_two_for_later();
	OK(m5d_qp_set_trigger(a.qp));
	both_arrive();
}

/* A loop that only ever says "more", and polls when it is refused, still gets everything through. */
static void a_full_queue_rings_by_itself(void)
{
	enum { COUNT = 1000 };
	uint64_t *words = (uint64_t *)b.memory, refusals = 0;
	for (uint64_t i = 0; i < COUNT; i++) {
		int code;
		while ((code = m5d_write_inline(a.qp, &i, 8, place(&b, 8 * i), i, M5D_MORE))) {
			CHECK(code == M5D_E_FULL && m5d_cq_wait(a.cq, 0, PATIENCE) == 1);
			CHECK(m5d_poll(a.cq, &latest, 1) == 0);
			refusals++;
		}
	}
	while (m5d_flush(a.qp, 5) == M5D_E_FULL)
		CHECK(m5d_poll(a.cq, &latest, 1) == 0);
	EXPECT(a.cq, M5D_OP_FLUSH, 5);
	CHECK(refusals > 0);
	for (uint64_t i = 0; i < COUNT; i++)
		CHECK(words[i] == i);
}

static void receives_wait_for_their_ring(int is_direct)
{
	OK(m5d_receive(b.qp, piece(&b, 0, 8), 1, M5D_MORE));
	OK(m5d_send_inline(a.qp, "tick", 4, 0, 0));
	/* The fallback hands each receive to verbs at once. */
	CHECK(!is_direct || stays_quiet(b.cq));
	OK(m5d_qp_ring(b.qp));
	EXPECT(b.cq, M5D_OP_RECEIVE, 1);

	int posted = 0, code;
	while (!(code = m5d_receive(b.qp, piece(&b, 0, 8), posted, M5D_MORE)))
		posted++;
	CHECK(code == M5D_E_FULL && posted >= 16);
	OK(m5d_send_inline(a.qp, "tock", 4, 0, 0));
	EXPECT(b.cq, M5D_OP_RECEIVE, 0);
}

static void a_release_starts_nothing(void)
{
	OK(m5d_send_inline(a.qp, "late", 4, 0, M5D_MORE));
	close_end(&a);
	CHECK(stays_quiet(b.cq));
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	open_worker(argv);
	open_pair(&a, &b, SIZED(m5d_qp_options, .send_depth = 16, .receive_depth = 16));
	fill(a.memory, 16, 1);
	ways_to_ring();
	a_full_queue_rings_by_itself();
	receives_wait_for_their_ring(path_named(argv) == M5D_DIRECT_PATH);
	a_release_starts_nothing();
}
