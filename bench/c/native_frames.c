/* Raw Ethernet through the native C API. Its rounds are those of `frames.c`. */
#include <mlx5_direct.h>
#include <string.h>

#include "peer.h"

#define OK(call) REQUIRE((call) == M5D_OK)

enum { FRAME = 64, PATTERN = 0xa5 };

struct rig {
	uint8_t frame[FRAME];
	m5d_region *region;
	m5d_cq *sends;
	m5d_qp *sender;
	m5d_receiver *receiver;
	m5d_flow *flow;
	uint32_t key;
	uint64_t sum;
	int failures;
	size_t (*step)(void);
};

INLINE void post_frames(struct rig *rig, int is_inline)
{
	const uint64_t flags = M5D_SIGNALED | M5D_CHECKSUMS;
	m5d_qp *qp = rig->sender;
	m5d_sge piece = m5d_sge_of(rig->frame, FRAME, rig->key);
	int failures = 0;
	for (size_t i = 0; i < ROUND; i++)
		failures |= is_inline ? m5d_send_frame_inline(qp, rig->frame, FRAME, i, flags)
				      : m5d_send_frame(qp, piece, i, flags);
	rig->failures |= failures;
}

static void send_inline(struct rig *rig) { post_frames(rig, 1); }
static void send_registered(struct rig *rig) { post_frames(rig, 0); }

static void receive(struct rig *rig)
{
	m5d_receiver *receiver = rig->receiver;
	m5d_frame frame;
	uint64_t sum = 0;
	for (int i = 0; i < ROUND && m5d_receiver_poll(receiver, &frame) == 1; i++)
		sum += frame.length + frame.data[frame.length - 1];
	rig->sum = sum;
}

static void complete_sends(struct rig *rig)
{
	m5d_completion done[ROUND];
	while (rig->step())
		;
	REQUIRE(m5d_poll(rig->sends, done, ROUND) == ROUND);
}

static void check_received(struct rig *rig)
{
	REQUIRE(rig->failures == 0 && rig->sum == ROUND * (FRAME + PATTERN));
}

static void finish_sends(struct rig *rig)
{
	complete_sends(rig);
	receive(rig);
	check_received(rig);
}

static void queue_frames(struct rig *rig)
{
	send_inline(rig);
	complete_sends(rig);
}

static struct rig *open_rig(const char *name, size_t (*step)(void))
{
	struct rig *rig = calloc(1, sizeof *rig);
	m5d_interface *interface;
	m5d_device *device;
	m5d_worker *worker;
	m5d_region_info region = {.size = sizeof region};
	REQUIRE(rig);
	rig->step = step;
	memset(rig->frame, PATTERN, FRAME);
	OK(m5d_interface_open(name, &interface));
	OK(m5d_interface_device(interface, &device));
	OK(m5d_worker_create(device, M5D_DIRECT_PATH, &worker));
	OK(m5d_region_register(device, rig->frame, FRAME, 0, &rig->region));
	OK(m5d_region_query(rig->region, &region));
	rig->key = region.local_key;

	m5d_qp_options sending = {
		.size = sizeof sending, .transport = M5D_ETHERNET, .interface = interface, .send_depth = 2 * ROUND,
	};
	m5d_receiver_options receiving = {.size = sizeof receiving, .depth = 2 * ROUND, .max_frame = FRAME};
	m5d_rule sniffer = {.size = sizeof sniffer, .kind = M5D_RULE_SNIFFER};
	OK(m5d_cq_create(worker, 4 * ROUND, 0, &rig->sends));
	OK(m5d_qp_create(rig->sends, &sending, &rig->sender));
	OK(m5d_receiver_create(worker, interface, &receiving, &rig->receiver));
	OK(m5d_receiver_attach(rig->receiver, &sniffer, &rig->flow));
	OK(m5d_worker_release(worker) | m5d_device_release(device) | m5d_interface_release(interface));
	return rig;
}

static void close_rig(struct rig *rig)
{
	OK(m5d_flow_release(rig->flow) | m5d_receiver_release(rig->receiver));
	OK(m5d_qp_release(rig->sender) | m5d_cq_release(rig->sends) | m5d_region_release(rig->region));
	free(rig);
}

const struct peer native_frames_peer = {open_rig, close_rig, (const struct operation[]){
	{"frame_recv_x32", queue_frames, receive, check_received},
	{"frame_send", nothing, send_inline, finish_sends},
	{"frame_send_sge", nothing, send_registered, finish_sends},
	{0},
}};
