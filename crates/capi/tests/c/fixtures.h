/* One live handle of every kind, each in use, on an Ethernet port. */
#pragma once

#include "check.h"

static m5d_device *the_device;
static m5d_worker *the_worker;
static m5d_region *the_region;
static m5d_cq *the_cq;
static m5d_srq *the_srq;
static m5d_qp *the_qp, *the_peer, *the_datagram_qp, *the_ethernet_qp;
static m5d_destination *the_destination;
static m5d_prepared *the_prepared;
static m5d_interface *the_interface;
static m5d_receiver *the_receiver;
static m5d_flow *the_flow;
static m5d_udp_route *the_udp_route;
static m5d_listener *the_listener;
static m5d_link *the_link;
static uint32_t the_path = M5D_DIRECT_PATH;

m5d_sge some_sge;
m5d_remote some_remote;
m5d_completion some_completion = {.flags = M5D_WITH_HEADER};
m5d_frame some_frame;
m5d_udp_datagram some_udp_datagram;
m5d_multicast_group some_multicast_group = {{[10] = 0xff, 0xff, 239, 1, 1, 1}, 0};
uint64_t scratch[64];

#define the_ibv_context m5d_device_ibv_context(the_device)
#define the_ibv_mr m5d_region_ibv_mr(the_region)
#define the_ibv_cq m5d_cq_ibv_cq(the_cq)
#define the_ibv_srq m5d_srq_ibv_srq(the_srq)
#define the_ibv_qp m5d_qp_ibv_qp(the_qp)
#define the_ibv_comp_channel the_ibv_cq->channel
#define the_ibv_send_wr &(struct ibv_send_wr){0}
#define the_ibv_recv_wr &(struct ibv_recv_wr){0}
#define the_ibv_wc &(struct ibv_wc){0}

static inline void make_fixtures(void)
{
	uint8_t endpoint[M5D_ENDPOINT_BYTES];
	char address[32];
	struct end memory;
	OK(m5d_interface_open("mlx5_0", &the_interface));
	OK(m5d_interface_device(the_interface, &the_device));
	OK(m5d_worker_create(the_device, the_path, &the_worker));
	give_memory(&memory, the_device);
	the_region = memory.region;
	some_sge = piece(&memory, 0, 64);
	some_remote = place(&memory, 64);
	OK(m5d_cq_create(the_worker, 256, 0, &the_cq));
	OK(m5d_srq_create(the_cq, 4, 0, &the_srq));
	OK(m5d_qp_create(the_cq, NULL, &the_qp));
	OK(m5d_qp_create(the_cq, &SIZED(m5d_qp_options, .srq = the_srq), &the_peer));
	OK(m5d_qp_create(the_cq, &SIZED(m5d_qp_options, .transport = M5D_DATAGRAM), &the_datagram_qp));
	OK(m5d_qp_create(the_cq, &SIZED(m5d_qp_options, .transport = M5D_ETHERNET, .interface = the_interface),
			 &the_ethernet_qp));
	connect_both(the_qp, the_peer);
	CHECK(m5d_qp_endpoint(the_datagram_qp, endpoint, sizeof endpoint) > 0);
	OK(m5d_destination_create(the_datagram_qp, endpoint, sizeof endpoint, &the_destination));
	OK(m5d_prepare_send_to(the_destination, "tick", 4, 0, 0, &the_prepared));
	OK(m5d_receiver_create(the_worker, the_interface, &SIZED(m5d_receiver_options, .depth = 4), &the_receiver));
	OK(m5d_receiver_subscribe(the_receiver, "239.1.1.1:5000", &the_flow));
	OK(m5d_udp_route_create(the_interface, 1, "239.1.1.1:5000", NULL, &the_udp_route));
	OK(m5d_listener_bind("127.0.0.1:0", &the_listener));
	snprintf(address, sizeof address, "127.0.0.1:%d", m5d_listener_port(the_listener));
	OK(m5d_link_connect(address, PATIENCE, &the_link));
}

#define FIXTURES(X)                                                                                  \
	X(link, the_link) X(listener, the_listener) X(udp_route, the_udp_route) X(flow, the_flow)    \
	X(receiver, the_receiver) X(prepared, the_prepared) X(destination, the_destination)          \
	X(qp, the_ethernet_qp) X(qp, the_datagram_qp) X(qp, the_peer) X(qp, the_qp) X(srq, the_srq)  \
	X(cq, the_cq) X(region, the_region) X(worker, the_worker) X(device, the_device)              \
	X(interface, the_interface)

#define ONE(kind, handle) +1
enum { FIXTURE_COUNT = FIXTURES(ONE) };

/* Releases the handle at `position` of that list, and forgets it. */
static inline void release_fixture(int position)
{
#define RELEASE(kind, handle)                     \
	if (position-- == 0) {                    \
		OK(m5d_##kind##_release(handle)); \
		handle = NULL;                    \
	}
	FIXTURES(RELEASE)
}

static inline void release_fixtures(void)
{
	for (int position = 0; position < FIXTURE_COUNT; position++)
		release_fixture(position);
}
