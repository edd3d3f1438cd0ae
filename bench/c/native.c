/* The native C API, called through the shared library. Its rounds are those of `verbs.c`. */
#include <mlx5_direct.h>
#include <string.h>

#include "peer.h"

#define OK(call) REQUIRE((call) == M5D_OK)

enum { DATAGRAM = M5D_DATAGRAM_HEADER_BYTES + PAYLOAD };
static const uint64_t PATTERN = 0x0123456789abcdefULL;

struct rig {
	uint64_t source[ROUND], target[ROUND + OVERHANG];
	uint8_t datagrams[ROUND][DATAGRAM];
	m5d_worker *worker;
	m5d_region *region;
	m5d_cq *sends, *receives;
	m5d_qp *sender, *receiver;
	uint32_t key, remote_key;
	/* Made by the first round that needs them. */
	m5d_destination *destination;
	m5d_srq *shared;
	m5d_qp *triggered[ROUND];
	m5d_prepared *prepared[ROUND];
	uint64_t id_sum;
	int failures;
	size_t (*step)(void);
};

INLINE uint64_t flags_at(int index, int batch)
{
	return M5D_SIGNALED | (index + 1 < batch ? M5D_MORE : 0);
}

INLINE void post_writes(struct rig *rig, int batch, size_t length)
{
	m5d_qp *qp = rig->sender;
	uint32_t key = rig->remote_key;
	int failures = 0;
	for (size_t start = 0; start < ROUND; start += batch)
		for (int i = 0; i < batch; i++)
			failures |= m5d_write_inline(qp, rig->source, length,
						     m5d_remote_at((uintptr_t)&rig->target[start + i], key),
						     start + i, flags_at(i, batch));
	rig->failures |= failures;
}

INLINE void post_sends(struct rig *rig, int batch)
{
	m5d_qp *qp = rig->sender;
	uint32_t key = rig->key;
	int failures = 0;
	for (size_t start = 0; start < ROUND; start += batch)
		for (int i = 0; i < batch; i++)
			failures |= m5d_send(qp, m5d_sge_of(&rig->source[start + i], PAYLOAD, key),
					     start + i, flags_at(i, batch));
	rig->failures |= failures;
}

INLINE void post_receives(struct rig *rig, int is_shared)
{
	m5d_qp *qp = rig->receiver;
	m5d_srq *shared = rig->shared;
	uint32_t key = rig->key;
	int failures = 0;
	for (size_t start = 0; start < ROUND; start += BATCH) {
		for (size_t i = start; i < start + BATCH; i++) {
			m5d_sge place = m5d_sge_of(&rig->target[i], PAYLOAD, key);
			failures |= is_shared ? m5d_srq_receive(shared, place, i, M5D_MORE)
					      : m5d_receive(qp, place, i, M5D_MORE);
		}
		failures |= is_shared ? m5d_srq_ring(shared) : m5d_qp_ring(qp);
	}
	rig->failures |= failures;
}

INLINE void poll_round(struct rig *rig, m5d_cq *cq, int with_length)
{
	m5d_completion done[BATCH];
	uint64_t sum = 0;
	int failures = 0;
	for (int start = 0; start < ROUND; start += BATCH) {
		int count = m5d_poll(cq, done, BATCH);
		for (int i = 0; i < count; i++) {
			failures |= done[i].status;
			sum += done[i].id + (with_length ? done[i].length : 0);
		}
	}
	rig->id_sum = sum;
	rig->failures |= failures;
}

static void write_each(struct rig *rig) { post_writes(rig, 1, PAYLOAD); }
static void write_odd(struct rig *rig) { post_writes(rig, 1, ODD_PAYLOAD); }
static void write_long(struct rig *rig) { post_writes(rig, 1, LONG_PAYLOAD); }
static void write_batches(struct rig *rig) { post_writes(rig, BATCH, PAYLOAD); }
static void send_each(struct rig *rig) { post_sends(rig, 1); }
static void send_batches(struct rig *rig) { post_sends(rig, BATCH); }
static void receive_own(struct rig *rig) { post_receives(rig, 0); }
static void receive_shared(struct rig *rig) { post_receives(rig, 1); }
static void poll_sends(struct rig *rig) { poll_round(rig, rig->sends, 0); }
static void poll_receives(struct rig *rig) { poll_round(rig, rig->receives, 1); }

static void write_halves(struct rig *rig)
{
	m5d_qp *qp = rig->sender;
	uint32_t key = rig->remote_key;
	m5d_sge halves[] = {
		m5d_sge_of(rig->source, PAYLOAD / 2, rig->key),
		m5d_sge_of((char *)rig->source + PAYLOAD / 2, PAYLOAD / 2, rig->key),
	};
	int failures = 0;
	for (size_t i = 0; i < ROUND; i++)
		failures |= m5d_write_list(qp, halves, 2, m5d_remote_at((uintptr_t)&rig->target[i], key), i, M5D_SIGNALED);
	rig->failures |= failures;
}

static void poll_empty(struct rig *rig)
{
	m5d_cq *cq = rig->sends;
	m5d_completion done;
	int found = 0;
	for (int i = 0; i < ROUND; i++)
		found |= m5d_poll(cq, &done, 1);
	rig->failures |= found;
}

static void send_datagrams(struct rig *rig)
{
	m5d_qp *qp = rig->sender;
	m5d_destination *destination = rig->destination;
	uint32_t key = rig->key;
	int failures = 0;
	for (size_t i = 0; i < ROUND; i++)
		failures |= m5d_send_to(qp, destination, m5d_sge_of(&rig->source[i], PAYLOAD, key), i, M5D_SIGNALED);
	rig->failures |= failures;
}

/* Where each prepared request is patched. One rig at a time is measured. */
static void *patches[ROUND];

INLINE void patch_and_fire(struct rig *rig, int is_triggered)
{
	m5d_qp *qp = rig->sender;
	int failures = 0;
	for (size_t i = 0; i < ROUND; i++) {
		memcpy(patches[i], &PATTERN, PAYLOAD);
		failures |= m5d_fire(is_triggered ? rig->triggered[i] : qp, rig->prepared[i]);
	}
	rig->failures |= failures;
}

static void fire_triggers(struct rig *rig) { patch_and_fire(rig, 1); }
static void fire_in_turn(struct rig *rig) { patch_and_fire(rig, 0); }

static void check_calls(struct rig *rig) { REQUIRE(rig->failures == 0); }

static void check_ids(struct rig *rig, uint64_t added_to_each)
{
	check_calls(rig);
	REQUIRE(rig->id_sum == ROUND * (ROUND - 1) / 2 + ROUND * added_to_each);
}

static void run_device(struct rig *rig)
{
	while (rig->step())
		;
}

static void complete_sends(struct rig *rig)
{
	run_device(rig);
	poll_sends(rig);
	check_ids(rig, 0);
}

static void check_polled_writes(struct rig *rig)
{
	check_ids(rig, 0);
	check_words(rig->target, PATTERN, PAYLOAD);
}

static void check_polled_receives(struct rig *rig)
{
	check_ids(rig, PAYLOAD);
	check_words(rig->target, PATTERN, PAYLOAD);
}

static void finish_writes(struct rig *rig)
{
	complete_sends(rig);
	check_words(rig->target, PATTERN, PAYLOAD);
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
	poll_receives(rig);
	check_polled_receives(rig);
}

static void finish_receives(struct rig *rig)
{
	send_batches(rig);
	finish_sends(rig);
}

static void finish_datagrams(struct rig *rig)
{
	run_device(rig);
	for (int i = 0; i < ROUND; i++)
		memcpy(&rig->target[i], rig->datagrams[i] + M5D_DATAGRAM_HEADER_BYTES, PAYLOAD);
	memset(rig->datagrams, 0, sizeof rig->datagrams);
	finish_sends(rig);
}

static void queue_send_completions(struct rig *rig)
{
	write_batches(rig);
	run_device(rig);
}

static void queue_receive_completions(struct rig *rig)
{
	receive_own(rig);
	send_batches(rig);
	complete_sends(rig);
}

static void connect_to(m5d_qp *qp, const m5d_qp *other)
{
	uint8_t endpoint[M5D_ENDPOINT_BYTES];
	REQUIRE(m5d_qp_endpoint(other, endpoint, sizeof endpoint) > 0);
	OK(m5d_qp_connect(qp, endpoint, sizeof endpoint));
}

/* In place of any that it has. */
static void make_queue_pairs(struct rig *rig, m5d_transport transport)
{
	m5d_qp_options options = {
		.size = sizeof options, .transport = transport, .send_depth = 2 * ROUND,
		.receive_depth = ROUND, .max_gather = 2, .receive_cq = rig->receives, .srq = rig->shared,
	};
	m5d_qp_release(rig->sender);
	m5d_qp_release(rig->receiver);
	OK(m5d_qp_create(rig->sends, &options, &rig->sender));
	OK(m5d_qp_create(rig->sends, &options, &rig->receiver));
	if (transport == M5D_RELIABLE) {
		connect_to(rig->sender, rig->receiver);
		connect_to(rig->receiver, rig->sender);
	}
}

static void share_receives(struct rig *rig)
{
	if (rig->shared)
		return;
	OK(m5d_srq_create(rig->receives, 0, 0, &rig->shared));
	make_queue_pairs(rig, M5D_RELIABLE);
}

static void await_datagrams(struct rig *rig)
{
	uint8_t endpoint[M5D_ENDPOINT_BYTES];
	if (!rig->destination) {
		make_queue_pairs(rig, M5D_DATAGRAM);
		REQUIRE(m5d_qp_endpoint(rig->receiver, endpoint, sizeof endpoint) > 0);
		OK(m5d_destination_create(rig->sender, endpoint, sizeof endpoint, &rig->destination));
	}
	for (int i = 0; i < ROUND; i++)
		OK(m5d_receive(rig->receiver, m5d_sge_of(rig->datagrams[i], DATAGRAM, rig->key), i, 0));
}

static void prepare(struct rig *rig)
{
	for (int i = 0; i < ROUND; i++) {
		m5d_remote word = m5d_remote_at((uintptr_t)&rig->target[i], rig->remote_key);
		if (!rig->prepared[i])
			OK(m5d_prepare_write(rig->source, PAYLOAD, word, i, M5D_SIGNALED, &rig->prepared[i]));
		patches[i] = memset(m5d_prepared_data(rig->prepared[i]), 0, PAYLOAD);
	}
}

/* A queue pair has one trigger, so each operation has its own, which writes to itself. */
static void set_triggers(struct rig *rig)
{
	m5d_qp_options options = {.size = sizeof options, .send_depth = 16, .exact = M5D_EXACT_RECEIVE_DEPTH};
	prepare(rig);
	for (int i = 0; i < ROUND; i++) {
		if (!rig->triggered[i]) {
			OK(m5d_qp_create(rig->sends, &options, &rig->triggered[i]));
			connect_to(rig->triggered[i], rig->triggered[i]);
		}
		OK(m5d_qp_set_trigger(rig->triggered[i]));
	}
}

static struct rig *open_rig(const char *name, size_t (*step)(void))
{
	struct rig *rig = calloc(1, sizeof *rig);
	m5d_device *device;
	m5d_region_info region = {.size = sizeof region};
	REQUIRE(rig);
	rig->step = step;
	for (int i = 0; i < ROUND; i++)
		rig->source[i] = PATTERN;
	OK(m5d_device_open(name, &device));
	OK(m5d_worker_create(device, M5D_DIRECT_PATH, &rig->worker));
	OK(m5d_region_register(device, rig, offsetof(struct rig, worker),
			       M5D_ACCESS_LOCAL_WRITE | M5D_ACCESS_REMOTE_WRITE, &rig->region));
	OK(m5d_device_release(device));
	OK(m5d_region_query(rig->region, &region));
	rig->key = region.local_key;
	rig->remote_key = region.remote_key;
	OK(m5d_cq_create(rig->worker, 4 * ROUND, 0, &rig->sends));
	OK(m5d_cq_create(rig->worker, 4 * ROUND, 0, &rig->receives));
	make_queue_pairs(rig, M5D_RELIABLE);
	return rig;
}

/* What was never made is null, which is refused and does no harm. */
static void close_rig(struct rig *rig)
{
	for (int i = 0; i < ROUND; i++) {
		m5d_qp_release(rig->triggered[i]);
		m5d_prepared_release(rig->prepared[i]);
	}
	m5d_destination_release(rig->destination);
	m5d_srq_release(rig->shared);
	OK(m5d_qp_release(rig->sender) | m5d_qp_release(rig->receiver));
	OK(m5d_cq_release(rig->sends) | m5d_cq_release(rig->receives));
	OK(m5d_region_release(rig->region) | m5d_worker_release(rig->worker));
	free(rig);
}

const struct peer native_peer = {open_rig, close_rig, (const struct operation[]){
	{"write_inline", nothing, write_each, finish_writes},
	{"write_inline_7", nothing, write_odd, finish_odd_writes},
	{"write_inline_64", nothing, write_long, finish_long_writes},
	{"write_2_pieces", nothing, write_halves, finish_writes},
	{"send_sge", receive_own, send_each, finish_sends},
	{"write_inline_x32", nothing, write_batches, finish_writes},
	{"send_sge_x32", receive_own, send_batches, finish_sends},
	{"recv_x32", nothing, receive_own, finish_receives},
	{"poll_empty", nothing, poll_empty, check_calls},
	{"poll_x32", queue_send_completions, poll_sends, check_polled_writes},
	{"poll_recv_x32", queue_receive_completions, poll_receives, check_polled_receives},
	{"srq_recv_x32", share_receives, receive_shared, finish_receives},
	{"ud_send_sge", await_datagrams, send_datagrams, finish_datagrams},
	{"prepared_fire", set_triggers, fire_triggers, finish_writes},
	{"prepared_post", prepare, fire_in_turn, finish_writes},
	{0},
}};
