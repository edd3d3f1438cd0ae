/* Every post, with every byte checked at the peer. */
#include "check.h"

static struct end a, b;

static void received(unsigned id, size_t length, unsigned seed)
{
	EXPECT(b.cq, M5D_OP_RECEIVE, id);
	CHECK(latest.length == length && is_filled(b.memory, length, seed) && b.memory[length] == 0);
	memset(b.memory, 0, length);
}

/* Many lengths have code of their own, for each of these flags. */
static void inline_data_of_every_length(void)
{
	const uint64_t flags_of_copy[] = {0, M5D_SIGNALED, M5D_FENCE, M5D_MORE, M5D_MORE, M5D_MORE | M5D_SIGNALED, M5D_SIGNALED};
	enum { COPIES = sizeof flags_of_copy / sizeof *flags_of_copy, SLOT = 320 };
	uint8_t data[300];
	for (unsigned length = 0; length <= sizeof data; length += length < 100 ? 1 : 9) {
		fill(data, length, length);
		for (int copy = 0; copy < COPIES; copy++)
			OK(m5d_receive(b.qp, piece(&b, SLOT * copy, SLOT), copy, 0));
		for (int copy = 0; copy < COPIES; copy++) {
			OK(m5d_write_inline(a.qp, data, length, place(&b, SLOT * (COPIES + copy)), copy, flags_of_copy[copy]));
			OK(m5d_send_inline(a.qp, data, length, copy, flags_of_copy[copy]));
		}
		memset(data, 0, sizeof data);
		for (int copy = 0; copy < COPIES; copy++) {
			EXPECT(b.cq, M5D_OP_RECEIVE, copy);
			CHECK(latest.length == length && latest.flags == 0);
			if (flags_of_copy[copy] & M5D_SIGNALED) {
				EXPECT(a.cq, M5D_OP_WRITE, copy);
				EXPECT(a.cq, M5D_OP_SEND, copy);
			}
		}
		for (int copy = 0; copy < 2 * COPIES; copy++)
			CHECK(is_filled(b.memory + SLOT * copy, length, length) && !b.memory[SLOT * copy + length]);
		memset(b.memory, 0, MEMORY);
	}
}

static void sends_and_writes(void)
{
	fill(a.memory, 5000, 1);
	OK(m5d_receive(b.qp, piece(&b, 0, 6000), 10, 0));
	OK(m5d_send(a.qp, piece(&a, 0, 5000), 11, M5D_SIGNALED | M5D_FENCE));
	received(10, 5000, 1);
	CHECK(latest.qp_number == qp_info(b.qp).number && latest.timestamp == 0);
	EXPECT(a.cq, M5D_OP_SEND, 11);
	CHECK(latest.qp_number == qp_info(a.qp).number && latest.length == 0);

	OK(m5d_receive(b.qp, piece(&b, 0, 0), 12, 0));
	OK(m5d_write(a.qp, piece(&a, 0, 3000), place(&b, 0), UINT64_MAX, M5D_SIGNALED));
	OK(m5d_send(a.qp, piece(&a, 0, 0), 0, 0));
	EXPECT(b.cq, M5D_OP_RECEIVE, 12);
	EXPECT(a.cq, M5D_OP_WRITE, UINT64_MAX);
	CHECK(is_filled(b.memory, 3000, 1) && b.memory[3000] == 0);
	memset(b.memory, 0, MEMORY);
}

static void immediates(uint32_t value, uint64_t more)
{
	uint64_t flags = M5D_IMMEDIATE(value) | more;
	m5d_sge eight = piece(&a, 0, 8);
	fill(a.memory, 8, value);
	for (int i = 0; i < 6; i++)
		OK(m5d_receive(b.qp, piece(&b, 8 * i, 8), i, 0));
	OK(m5d_send(a.qp, eight, 0, flags));
	OK(m5d_send_inline(a.qp, a.memory, 8, 0, flags));
	OK(m5d_send_list(a.qp, &eight, 1, 0, flags));
	OK(m5d_write(a.qp, eight, place(&b, 24), 0, flags));
	OK(m5d_write_inline(a.qp, a.memory, 8, place(&b, 32), 0, flags));
	OK(m5d_write_list(a.qp, &eight, 1, place(&b, 40), 0, flags));
	OK(m5d_flush(a.qp, 9));
	for (int i = 0; i < 6; i++) {
		EXPECT(b.cq, i < 3 ? M5D_OP_RECEIVE : M5D_OP_RECEIVE_WRITE, i);
		CHECK(latest.flags == M5D_WITH_IMMEDIATE && latest.immediate == value && latest.length == 8);
		CHECK(is_filled(b.memory + 8 * i, 8, value));
	}
	EXPECT(a.cq, M5D_OP_FLUSH, 9);
	memset(b.memory, 0, MEMORY);
}

static void lists(void)
{
	fill(a.memory, 300, 2);
	m5d_sge from[] = {piece(&a, 0, 100), piece(&a, 100, 0), piece(&a, 100, 200)};
	m5d_sge into[] = {piece(&b, 0, 7), piece(&b, 7, 400)};
	OK(m5d_receive_list(b.qp, into, 2, 20, 0));
	OK(m5d_write_list(a.qp, from, 3, place(&b, 1000), 0, 0));
	OK(m5d_send_list(a.qp, from, 3, 21, M5D_SIGNALED));
	received(20, 300, 2);
	CHECK(is_filled(b.memory + 1000, 300, 2));
	EXPECT(a.cq, M5D_OP_SEND, 21);
}

/* Often enough that most take the short way, in every slot of the ring. */
static void short_lists(void)
{
	for (uint32_t round = 0; round < 600; round++) {
		size_t count = 1 + round % 2;
		m5d_sge from[] = {piece(&a, 0, 1 + round), piece(&a, 1 + round, 9), piece(&a, 0, 1)};
		uint32_t length = from[0].length + (count == 2 ? 9 : 0);
		fill(a.memory, length, round);
		OK(m5d_receive(b.qp, piece(&b, 0, 1000), round, 0));
		OK(m5d_write_list(a.qp, from, count, place(&b, 1000), 0, round % 3 ? 0 : M5D_MORE));
		OK(m5d_send_list(a.qp, from, count, round, M5D_SIGNALED));
		received(round, length, round);
		CHECK(is_filled(b.memory + 1000, length, round));
		EXPECT(a.cq, M5D_OP_SEND, round);
		CHECK(m5d_send_list(a.qp, from, 3, 0, 0) == M5D_E_TOO_MANY_PIECES);
	}
}

static void reads_and_atomics(void)
{
	uint8_t exported[M5D_REGION_BYTES];
	m5d_remote start;
	size_t length;
	CHECK(m5d_region_export(b.region, exported, sizeof exported) == M5D_REGION_BYTES);
	OK(m5d_remote_import(exported, sizeof exported, &start, &length));
	CHECK(length == MEMORY);

	fill(b.memory, 600, 3);
	m5d_sge into[] = {piece(&a, 1000, 1), piece(&a, 1001, 599)};
	OK(m5d_read(a.qp, piece(&a, 0, 600), start, 30, M5D_SIGNALED));
	OK(m5d_read_list(a.qp, into, 2, start, 31, M5D_SIGNALED));
	EXPECT(a.cq, M5D_OP_READ, 30);
	EXPECT(a.cq, M5D_OP_READ, 31);
	CHECK(is_filled(a.memory, 600, 3) && is_filled(a.memory + 1000, 600, 3));

	uint64_t *word = (uint64_t *)b.memory, *old = (uint64_t *)a.memory;
	*word = 40;
	OK(m5d_fetch_add(a.qp, piece(&a, 0, 8), start, 2, 32, M5D_SIGNALED));
	OK(m5d_compare_swap(a.qp, piece(&a, 8, 8), start, 41, 7, 0, M5D_MORE));
	OK(m5d_compare_swap(a.qp, piece(&a, 16, 8), start, 42, 9, 0, M5D_MORE));
	OK(m5d_compare_swap(a.qp, piece(&a, 24, 8), start, 9, 11, 33, M5D_SIGNALED));
	EXPECT(a.cq, M5D_OP_FETCH_ADD, 32);
	EXPECT(a.cq, M5D_OP_COMPARE_SWAP, 33);
	CHECK(old[0] == 40 && old[1] == 42 && old[2] == 42 && old[3] == 9 && *word == 11);
}

static void the_callers_own_memory(void)
{
	static uint8_t own[100];
	m5d_region *region;
	m5d_region_info info = BLANK(m5d_region_info);
	OK(m5d_region_register(device, own, sizeof own, M5D_ACCESS_LOCAL_WRITE, &region));
	OK(m5d_region_query(region, &info));
	CHECK(info.start == own && info.length == sizeof own && info.access == M5D_ACCESS_LOCAL_WRITE);
	fill(a.memory, sizeof own, 4);
	OK(m5d_receive(b.qp, m5d_sge_of(own, sizeof own, info.local_key), 40, 0));
	OK(m5d_send(a.qp, piece(&a, 0, sizeof own), 0, 0));
	EXPECT(b.cq, M5D_OP_RECEIVE, 40);
	CHECK(is_filled(own, sizeof own, 4));
	OK(m5d_region_release(region));
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	open_worker(argv);
	for (uint32_t transport = M5D_RELIABLE; transport <= M5D_UNRELIABLE; transport++) {
		open_pair(&a, &b, SIZED(m5d_qp_options, .transport = transport, .max_inline = 300,
					.max_gather = 2, .max_scatter = 2));
		inline_data_of_every_length();
		sends_and_writes();
		immediates(0, 0);
		immediates(0xfedcba98, 0);
		immediates(0x01020304, M5D_MORE);
		lists();
		short_lists();
		the_callers_own_memory();
		if (transport == M5D_RELIABLE)
			reads_and_atomics();
		else
			REFUSED(M5D_E_TRANSPORT, "transport", m5d_read(a.qp, piece(&a, 0, 8), place(&b, 0), 0, 0));
		CHECK(m5d_poll(a.cq, &latest, 1) == 0 && m5d_poll(b.cq, &latest, 1) == 0);
		close_end(&a);
		close_end(&b);
	}
}
