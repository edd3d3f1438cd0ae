/* Prepared sends and writes, with and without a trigger. */
#include "check.h"

static struct end a, b;
static const uint8_t zeros[256];

static void fire(m5d_prepared *request, int with_trigger)
{
	if (with_trigger)
		OK(m5d_qp_set_trigger(a.qp));
	OK(m5d_fire(a.qp, request));
}

static void arrived(unsigned operation, size_t offset, size_t length)
{
	EXPECT(b.cq, operation, length);
	CHECK(latest.length == length && is_filled(b.memory + offset, length, length));
	CHECK(b.memory[offset + length] == 0);
	memset(b.memory, 0, 1024);
}

static void every_length(void)
{
	m5d_prepared *request;
	for (size_t length = 1; length <= 236; length++) {
		OK(m5d_prepare_send(zeros, length, length, M5D_SIGNALED, &request));
		fill(m5d_prepared_data(request), length, length);
		OK(m5d_receive(b.qp, piece(&b, 0, 256), length, 0));
		fire(request, length % 2);
		OK(m5d_prepared_release(request));
		arrived(M5D_OP_RECEIVE, 0, length);
		EXPECT(a.cq, M5D_OP_SEND, length);
	}
}

static void a_write_is_shortened_and_aimed(void)
{
	m5d_prepared *request;
	OK(m5d_prepare_write(zeros, 220, place(&b, 0), 0, M5D_SIGNALED | M5D_IMMEDIATE(77), &request));
	uint8_t *data = m5d_prepared_data(request);
	for (size_t length = 1; length <= 220; length += 3) {
		fill(data, length, length);
		OK(m5d_prepared_set_length(request, length));
		OK(m5d_prepared_set_id(request, 1000 + length));
		OK(m5d_prepared_set_remote(request, place(&b, length)));
		OK(m5d_receive(b.qp, piece(&b, 0, 0), length, 0));
		fire(request, length % 2);
		arrived(M5D_OP_RECEIVE_WRITE, length, length);
		CHECK(latest.immediate == 77);
		EXPECT(a.cq, M5D_OP_WRITE, 1000 + length);
	}
	OK(m5d_prepared_release(request));
}

static void other_posts_go_round_a_trigger(void)
{
	m5d_prepared *request;
	OK(m5d_prepare_send("C", 1, 0, 0, &request));
	OK(m5d_qp_set_trigger(a.qp));
	OK(m5d_qp_set_trigger(a.qp));
	OK(m5d_receive(a.qp, piece(&a, 0, 1), 9, 0));
	OK(m5d_send_inline(b.qp, "z", 1, 0, 0));
	EXPECT(a.cq, M5D_OP_RECEIVE, 9);
	for (int i = 0; i < 4; i++)
		OK(m5d_receive(b.qp, piece(&b, i, 1), i, 0));
	OK(m5d_send_inline(a.qp, "A", 1, 0, 0));
	OK(m5d_qp_set_trigger(a.qp));
	OK(m5d_send_inline(a.qp, "B", 1, 0, M5D_MORE));
	OK(m5d_fire(a.qp, request));
	OK(m5d_fire(a.qp, request));
	for (int i = 0; i < 4; i++)
		EXPECT(b.cq, M5D_OP_RECEIVE, i);
	CHECK(!memcmp(b.memory, "ABCC", 5));
	OK(m5d_prepared_release(request));
	OK(m5d_qp_set_trigger(a.qp));
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	open_worker(argv);
	for (uint32_t transport = M5D_RELIABLE; transport <= M5D_UNRELIABLE; transport++) {
		open_pair(&a, &b, SIZED(m5d_qp_options, .transport = transport, .max_inline = 236, .send_depth = 8));
		every_length();
		a_write_is_shortened_and_aimed();
		other_posts_go_round_a_trigger();
		close_end(&a);
		close_end(&b);
	}
}
