/* Frames out of one context and into another, on the soft NIC's port. */
#include "check.h"

static m5d_interface *out, *in;
static m5d_worker *listener;
static struct end a;

static m5d_frame next_frame(m5d_receiver *receiver)
{
	m5d_frame frame;
	int count;
	while (!(count = m5d_receiver_poll(receiver, &frame)))
		CHECK(m5d_receiver_wait(receiver, PATIENCE) == 1);
	CHECK(count == 1);
	return frame;
}

static m5d_udp_datagram next_datagram(m5d_receiver *receiver, uint16_t port, size_t length)
{
	m5d_udp_datagram datagram;
	m5d_frame frame = next_frame(receiver);
	CHECK(frame.flags == M5D_CHECKSUMS_VALID && m5d_udp_parse(frame.data, frame.length, &datagram) == 1);
	CHECK(datagram.destination_port == port && datagram.source_port == 6000);
	CHECK(datagram.length == length && is_filled(datagram.payload, length, length));
	return datagram;
}

static m5d_udp_route *route_to(const char *group, uint16_t vlan)
{
	m5d_udp_route *route;
	m5d_udp_route_options options = SIZED(m5d_udp_route_options, .source_address = "192.0.2.1", .vlan = vlan);
	OK(m5d_udp_route_create(out, 6000, group, &options, &route));
	return route;
}

static void every_way_to_send_a_datagram(uint16_t vlan)
{
	const char *groups[] = {"239.1.1.1:5000", "239.1.1.2:5001"};
	m5d_receiver *feed;
	m5d_prepared *order;
	m5d_udp_route *route = route_to(groups[1], vlan);
	size_t start = (size_t)m5d_udp_route_header_length(route);
	CHECK(start == (vlan ? 46 : 42));
	OK(m5d_receiver_create(listener, in, &SIZED(m5d_receiver_options, .depth = 16, .max_frame = 256,
			       .subscriptions = groups, .subscription_count = 2), &feed));
	for (size_t length = 0; length + start <= 226; length++) {
		fill(a.memory + start, length, length);
		OK(m5d_udp_route_write_headers(route, a.memory, start + length));
		OK(m5d_prepare_frame(a.memory, start + length, 0, M5D_CHECKSUMS, &order));
		if (length % 2)
			OK(m5d_qp_set_trigger(a.qp));
		OK(m5d_fire(a.qp, order));
		OK(m5d_prepared_release(order));
		OK(m5d_send_udp(a.qp, route, a.memory + start, length));
		OK(m5d_send_frame_inline(a.qp, a.memory, start + length, 0, M5D_CHECKSUMS));
		OK(m5d_send_frame(a.qp, piece(&a, 0, start + length), length, M5D_CHECKSUMS | M5D_SIGNALED));
		for (int copy = 0; copy < 4; copy++) {
			m5d_udp_datagram datagram = next_datagram(feed, 5001, length);
			CHECK(!memcmp(datagram.source_address + 10, (uint8_t[]){255, 255, 192, 0, 2, 1}, 6));
			CHECK(!memcmp(datagram.destination_address + 12, (uint8_t[]){239, 1, 1, 2}, 4));
		}
		EXPECT(a.cq, M5D_OP_SEND, length);
	}
	OK(m5d_udp_route_release(route));
	OK(m5d_receiver_release(feed));
}

static void rules_choose_frames(void)
{
	m5d_receiver *receiver;
	m5d_flow *masked, *subscription;
	uint8_t data[3];
	m5d_rule rule = SIZED(m5d_rule, .flags = M5D_RULE_UDP, .vlan = 100, .source_port = 6000,
			      .destination_ipv4 = {239, 2}, .destination_ipv4_mask = {255, 255},
			      .destination_port = 0x1300, .destination_port_mask = 0xff00);
	fill(data, sizeof data, sizeof data);
	OK(m5d_receiver_create(listener, in, &SIZED(m5d_receiver_options, .depth = 16), &receiver));
	OK(m5d_receiver_attach(receiver, &rule, &masked));
	OK(m5d_receiver_subscribe(receiver, "239.9.9.9:9", &subscription));
	CHECK(m5d_receiver_fd(receiver) >= 0 && m5d_receiver_arm(receiver) == 1);
	OK(m5d_send_udp(a.qp, route_to("239.3.0.1:5001", 100), data, sizeof data));
	OK(m5d_send_udp(a.qp, route_to("239.2.0.1:5002", 101), data, sizeof data));
	OK(m5d_send_udp(a.qp, route_to("239.2.0.1:5200", 100), data, sizeof data));
	OK(m5d_send_udp(a.qp, route_to("239.2.7.7:5003", 100), data, sizeof data));
	next_datagram(receiver, 5003, sizeof data);
	OK(m5d_flow_release(masked));
	OK(m5d_send_udp(a.qp, route_to("239.2.7.7:5003", 100), data, sizeof data));
	OK(m5d_send_udp(a.qp, route_to("239.9.9.9:9", 0), data, sizeof data));
	next_datagram(receiver, 9, sizeof data);
	OK(m5d_flow_release(subscription));
	OK(m5d_receiver_release(receiver));
}

static void a_sniffer_sees_frames_as_they_were_sent(void)
{
	m5d_receiver *receiver;
	m5d_flow *flow;
	m5d_udp_route *route;
	m5d_receiver_info info = BLANK(m5d_receiver_info);
	OK(m5d_receiver_create(worker, out, &SIZED(m5d_receiver_options, .depth = 30, .max_frame = 128, .timestamps = 1), &receiver));
	OK(m5d_receiver_attach(receiver, &SIZED(m5d_rule, .kind = M5D_RULE_SNIFFER), &flow));
	fill(a.memory, 200, 1);
	OK(m5d_send_frame(a.qp, piece(&a, 0, 200), 0, M5D_MORE));
	OK(m5d_send_frame_inline(a.qp, a.memory, 64, 0, M5D_MORE));
	OK(m5d_send_frame(a.qp, piece(&a, 0, 100), 0, 0));
	for (uint32_t length = 64; length <= 100; length += 36) {
		m5d_frame frame = next_frame(receiver);
		CHECK(frame.length == length && is_filled(frame.data, length, 1) && !frame.flags && frame.timestamp);
		CHECK(m5d_udp_parse(frame.data, frame.length, &(m5d_udp_datagram){0}) == 0);
	}
	OK(m5d_receiver_query(receiver, &info));
	CHECK(info.depth == 32 && info.oversized == 1 && info.dropped == 0);

	OK(m5d_udp_route_create(out, 1, "192.0.2.7:2", &SIZED(m5d_udp_route_options, .next_hop = "02:00:00:00:00:09",
				.hop_limit = 3, .traffic_class = 0xb8), &route));
	OK(m5d_send_udp(a.qp, route, NULL, 0));
	const uint8_t *bytes = next_frame(receiver).data;
	CHECK(bytes[0] == 2 && bytes[5] == 9 && bytes[15] == 0xb8 && bytes[22] == 3 && bytes[26] == 127);
}

int main(int argc, char **argv)
{
	m5d_device *other;
	m5d_interface_info info = BLANK(m5d_interface_info);
	CHECK(argc == 2);
	OK(m5d_interface_open("mlx5_0", &out));
	OK(m5d_interface_query(out, &info));
	CHECK(!strcmp(info.name, "lo") && info.port == 1 && info.mtu >= 1500 && info.ipv4[0] == 127);
	OK(m5d_interface_device(out, &device));
	OK(m5d_worker_create(device, path_named(argv), &worker));
	a = open_end(SIZED(m5d_qp_options, .transport = M5D_ETHERNET, .interface = out));
	OK(m5d_device_open("mlx5_0", &other));
	OK(m5d_interface_on_port(other, 1, &in));
	OK(m5d_worker_create(other, path_named(argv), &listener));

	every_way_to_send_a_datagram(0);
	every_way_to_send_a_datagram(7);
	rules_choose_frames();
	a_sniffer_sees_frames_as_they_were_sent();
}
