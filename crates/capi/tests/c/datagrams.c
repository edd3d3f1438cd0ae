/* Datagrams: to an endpoint, back to their sender, prepared, and to a multicast group. */
#include "check.h"

enum { HEADER = M5D_DATAGRAM_HEADER_BYTES };

static struct end a, b;

static void await(struct end *end, size_t length)
{
	EXPECT(end->cq, M5D_OP_RECEIVE, 1);
	CHECK(latest.length == length && latest.flags & M5D_WITH_HEADER);
	CHECK(is_filled(end->memory + HEADER, length, length));
	memset(end->memory + HEADER, 0, length);
	OK(m5d_receive(end->qp, piece(end, 0, 1024), 1, 0));
}

static void every_length(m5d_destination *to_b)
{
	uint8_t data[188];
	m5d_prepared *request;
	for (size_t length = 1; length <= sizeof data; length++) {
		fill(data, length, length);
		OK(m5d_send_inline_to(a.qp, to_b, data, length, 0, 0));
		await(&b, length);
		OK(m5d_prepare_send_to(to_b, data, length, length, M5D_SIGNALED, &request));
		if (length % 2)
			OK(m5d_qp_set_trigger(a.qp));
		OK(m5d_fire(a.qp, request));
		OK(m5d_prepared_release(request));
		await(&b, length);
		EXPECT(a.cq, M5D_OP_SEND, length);
	}
}

static void a_reply(m5d_destination *to_b)
{
	m5d_destination *back;
	fill(a.memory + 2048, 500, 500);
	OK(m5d_send_to(a.qp, to_b, piece(&a, 2048, 500), 0, M5D_IMMEDIATE(5)));
	await(&b, 500);
	CHECK(latest.flags == (M5D_WITH_HEADER | M5D_WITH_IMMEDIATE) && latest.immediate == 5);
	OK(m5d_destination_reply(b.qp, &latest, b.memory, &back));
	fill(b.memory + 2048, 300, 300);
	OK(m5d_send_to(b.qp, back, piece(&b, 2048, 300), 2, M5D_SIGNALED | M5D_MORE));
	OK(m5d_destination_release(back));
	OK(m5d_qp_ring(b.qp));
	await(&a, 300);
	EXPECT(b.cq, M5D_OP_SEND, 2);
	REFUSED(M5D_E_INVALID, "datagram", m5d_destination_reply(b.qp, &latest, b.memory, &back));
}

static void multicast(int is_infiniband)
{
	m5d_multicast_group group = {{0xff, 0x12, [15] = 1}, 0xc001};
	m5d_destination *to_all;
	uint8_t data[9];
	if (!is_infiniband)
		group = (m5d_multicast_group){{[10] = 0xff, 0xff, 239, 1, 1, 1}, 0};
	fill(data, sizeof data, sizeof data);
	OK(m5d_destination_multicast(a.qp, &group, &to_all));
	OK(m5d_qp_attach_multicast(b.qp, &group));
	OK(m5d_send_inline_to(a.qp, to_all, data, sizeof data, 0, 0));
	await(&b, sizeof data);
	OK(m5d_qp_detach_multicast(b.qp, &group));
	OK(m5d_send_inline_to(a.qp, to_all, data, sizeof data, 0, 0));
	CHECK(stays_quiet(b.cq));
}

int main(int argc, char **argv)
{
	uint8_t endpoint[M5D_ENDPOINT_BYTES];
	m5d_destination *to_b;
	m5d_qp_options options = SIZED(m5d_qp_options, .transport = M5D_DATAGRAM, .qkey = 9, .max_inline = 188);
	CHECK(argc == 2);
	open_worker(argv);
	a = open_end(options);
	b = open_end(options);
	OK(m5d_receive(a.qp, piece(&a, 0, 1024), 1, 0));
	OK(m5d_receive(b.qp, piece(&b, 0, 1024), 1, 0));
	CHECK(m5d_qp_endpoint(b.qp, endpoint, sizeof endpoint) == sizeof endpoint);
	OK(m5d_destination_create(a.qp, endpoint, sizeof endpoint, &to_b));
	every_length(to_b);
	a_reply(to_b);
	multicast(!strcmp(getenv("MLX5_SOFTNIC_LINK"), "ib"));
	REFUSED(M5D_E_MESSAGE_TOO_LONG, "longer", m5d_send_to(a.qp, to_b, piece(&a, 0, 4097), 0, 0));
}
