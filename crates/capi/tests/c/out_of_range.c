/* Every argument that has a range, outside it. Afterwards the queues still work. */
#include "fixtures.h"

#define OUT ((void *)scratch)
#define BAD_QP(code, words, ...) REFUSED(code, words, m5d_qp_create(the_cq, &SIZED(m5d_qp_options, __VA_ARGS__), OUT))
#define BAD_RULE(code, words, ...) REFUSED(code, words, m5d_receiver_attach(the_receiver, &SIZED(m5d_rule, __VA_ARGS__), OUT))
#define BAD_RECEIVER(code, words, ...) \
	REFUSED(code, words, m5d_receiver_create(the_worker, the_interface, &SIZED(m5d_receiver_options, __VA_ARGS__), OUT))
#define BAD_ROUTE(code, words, ...) \
	REFUSED(code, words, m5d_udp_route_create(the_interface, 1, "239.1.1.1:1", &SIZED(m5d_udp_route_options, __VA_ARGS__), OUT))

static uint8_t bytes[70000];

static void devices_and_memory(void)
{
	REFUSED(M5D_E_LIMIT, "7 are needed", m5d_device_list(0, OUT, 6));
	CHECK(m5d_device_list(UINT32_MAX, OUT, 64) == 0);
	REFUSED(M5D_E_NO_DEVICE, "mlx5_9", m5d_device_open("mlx5_9", OUT));
	REFUSED(M5D_E_INVALID, "UTF-8", m5d_device_open("\xff", OUT));
	OK(m5d_device_nanoseconds(the_device, UINT64_MAX, scratch));
	REFUSED(M5D_E_INVALID, "0x10", m5d_worker_create(the_device, 16, OUT));
	REFUSED(M5D_E_INVALID, "both", m5d_worker_create(the_device, M5D_DIRECT_PATH | M5D_VERBS_PATH, OUT));
	REFUSED(M5D_E_INVALID, "at least 1", m5d_region_allocate(the_device, 0, 0, OUT));
	REFUSED(M5D_E_LIMIT, "limit", m5d_region_allocate(the_device, SIZE_MAX, 0, OUT));
	REFUSED(M5D_E_INVALID, "access", m5d_region_allocate(the_device, 8, IBV_ACCESS_ZERO_BASED, OUT));
	REFUSED(M5D_E_INVALID, "LOCAL_WRITE", m5d_region_register(the_device, bytes, 8, M5D_ACCESS_REMOTE_WRITE, OUT));
	CHECK(m5d_region_register(the_device, bytes, SIZE_MAX, 0, OUT) < 0);
	REFUSED(M5D_E_INVALID, "descriptor", m5d_region_register_dma_buf(the_device, -1, 0, 8, 0, OUT));
	REFUSED(M5D_E_SYSTEM, "dma-buf", m5d_region_register_dma_buf(the_device, 999, 0, 8, 0, OUT));
	REFUSED(M5D_E_LIMIT, "28", m5d_region_export(the_region, bytes, M5D_REGION_BYTES - 1));
	REFUSED(M5D_E_PEER_GARBLED, "region", m5d_remote_import(bytes, M5D_REGION_BYTES, &(m5d_remote){0}, OUT));
	REFUSED(M5D_E_LIMIT, "bytes", m5d_remote_import(bytes, SIZE_MAX, &(m5d_remote){0}, OUT));
}

static void queues(void)
{
	m5d_worker *stranger;
	m5d_cq *foreign;
	REFUSED(M5D_E_INVALID, "capacity", m5d_cq_create(the_worker, 0, 0, OUT));
	REFUSED(M5D_E_LIMIT, "capacity", m5d_cq_create(the_worker, UINT32_MAX, 0, OUT));
	REFUSED(M5D_E_INVALID, "flags", m5d_cq_create(the_worker, 1, 4, OUT));
	REFUSED(M5D_E_INVALID, "both", m5d_cq_create(the_worker, 1, M5D_CQ_TIMESTAMPS | M5D_CQ_COMPRESSION, OUT));
	REFUSED(M5D_E_LIMIT, "count", m5d_cq_moderate(the_cq, 4096, 0));
	REFUSED(M5D_E_LIMIT, "delay", m5d_cq_moderate(the_cq, 0, UINT32_MAX));
	REFUSED(M5D_E_INVALID, "negative", m5d_poll(the_cq, &latest, -1));
	REFUSED(-EINVAL, "negative", m5d_ibv_poll_cq(the_ibv_cq, -1, the_ibv_wc));
	REFUSED(M5D_E_INVALID, "flags", m5d_qp_adopt(NULL, the_ibv_qp, 2, OUT));
	REFUSED(M5D_E_INVALID, "access", m5d_region_adopt(the_device, the_ibv_mr, IBV_ACCESS_ZERO_BASED, OUT));
	CHECK(m5d_ibv_post_send(the_ibv_qp, &(struct ibv_send_wr){.opcode = 999}, NULL) == EINVAL);
	CHECK(m5d_ibv_post_send(the_ibv_qp, &(struct ibv_send_wr){.opcode = IBV_WR_SEND, .num_sge = 99}, NULL) > 0);
	CHECK(m5d_ibv_post_recv(the_ibv_qp, &(struct ibv_recv_wr){.num_sge = 99}, NULL) == EINVAL);
	CHECK(m5d_ibv_post_srq_recv(the_ibv_srq, &(struct ibv_recv_wr){.num_sge = 99}, NULL) == EINVAL);
	REFUSED(M5D_E_LIMIT, "limit", m5d_srq_create(the_cq, UINT32_MAX, 0, OUT));
	REFUSED(M5D_E_LIMIT, "limit", m5d_srq_create(the_cq, 0, UINT32_MAX, OUT));
	REFUSED(M5D_E_LIMIT, "limit", m5d_srq_set_limit(the_srq, UINT32_MAX));

	BAD_QP(M5D_E_INVALID, "transport", .transport = 99);
	BAD_QP(M5D_E_INVALID, "transport", .transport = M5D_XRC_SENDER);
	BAD_QP(M5D_E_INVALID, "interface", .transport = M5D_ETHERNET);
	BAD_QP(M5D_E_INVALID, "interface", .interface = the_interface);
	BAD_QP(M5D_E_INVALID, "only sends", .transport = M5D_ETHERNET, .interface = the_interface, .srq = the_srq);
	BAD_QP(M5D_E_INVALID, "exact", .exact = 128);
	BAD_QP(M5D_E_INVALID, "MTU", .mtu = 1500);
	BAD_QP(M5D_E_LIMIT, "send_depth", .send_depth = UINT32_MAX);
	BAD_QP(M5D_E_LIMIT, "receive_depth", .receive_depth = UINT32_MAX);
	BAD_QP(M5D_E_LIMIT, "max_inline", .max_inline = UINT32_MAX);
	BAD_QP(M5D_E_LIMIT, "max_gather", .max_gather = UINT32_MAX);
	BAD_QP(M5D_E_LIMIT, "max_scatter", .max_scatter = UINT32_MAX);
	BAD_QP(M5D_E_LIMIT, "port", .port = 257);
	BAD_QP(M5D_E_LIMIT, "gid_index", .gid_index = 256);
	BAD_QP(M5D_E_LIMIT, "pkey_index", .pkey_index = 65536);
	BAD_QP(M5D_E_LIMIT, "service_level", .service_level = 16);
	BAD_QP(M5D_E_LIMIT, "traffic_class", .traffic_class = 256);
	BAD_QP(M5D_E_LIMIT, "flow_label", .flow_label = 1 << 20);
	BAD_QP(M5D_E_LIMIT, "hop_limit", .hop_limit = 256);
	BAD_QP(M5D_E_LIMIT, "timeout", .timeout = 32);
	BAD_QP(M5D_E_LIMIT, "retries", .retries = 8);
	BAD_QP(M5D_E_LIMIT, "rnr_retries", .rnr_retries = 8);
	BAD_QP(M5D_E_LIMIT, "rnr_timer", .rnr_timer = 32);
	OK(m5d_worker_create(the_device, the_path, &stranger));
	OK(m5d_cq_create(stranger, 1, 0, &foreign));
	BAD_QP(M5D_E_INVALID, "another worker", .receive_cq = foreign);

	REFUSED(M5D_E_LIMIT, "48", m5d_qp_endpoint(the_qp, bytes, M5D_ENDPOINT_BYTES - 1));
	REFUSED(M5D_E_PEER_GARBLED, "endpoint", m5d_qp_connect(the_qp, bytes, M5D_ENDPOINT_BYTES));
	CHECK(m5d_qp_endpoint(the_peer, bytes, M5D_ENDPOINT_BYTES) > 0);
	REFUSED(M5D_E_PEER_GARBLED, "endpoint", m5d_qp_connect(the_qp, bytes, M5D_ENDPOINT_BYTES - 1));
	REFUSED(M5D_E_TRANSPORT, "transport", m5d_qp_connect(the_datagram_qp, bytes, M5D_ENDPOINT_BYTES));
	REFUSED(M5D_E_TRANSPORT, "transport", m5d_destination_create(the_qp, bytes, M5D_ENDPOINT_BYTES, OUT));
	REFUSED(M5D_E_TRANSPORT, "transport", m5d_qp_attach_multicast(the_qp, &some_multicast_group));
	REFUSED(M5D_E_TRANSPORT, "transport", m5d_link_connect_qp(the_link, the_ethernet_qp));
	m5d_multicast_group unicast = {{0xfe, 0x80}, 0};
	REFUSED(M5D_E_INVALID, "multicast", m5d_destination_multicast(the_datagram_qp, &unicast, OUT));
	REFUSED(M5D_E_INVALID, "multicast", m5d_qp_attach_multicast(the_datagram_qp, &unicast));
	REFUSED(M5D_E_INVALID, "multicast", m5d_qp_detach_multicast(the_datagram_qp, &unicast));
}

/* Each post, with `flags`, on a queue pair of its own transport or else on `qp`. */
static void every_post(int code, const char *words, m5d_qp *qp, uint64_t flags)
{
	m5d_qp *reliable = qp ? qp : the_qp, *datagram = qp ? the_qp : the_datagram_qp, *ethernet = qp ? the_qp : the_ethernet_qp;
	REFUSED(code, words, m5d_send(reliable, some_sge, 0, flags));
	REFUSED(code, words, m5d_send_inline(reliable, bytes, 8, 0, flags));
	REFUSED(code, words, m5d_send_list(reliable, &some_sge, 1, 0, flags));
	REFUSED(code, words, m5d_write(reliable, some_sge, some_remote, 0, flags));
	REFUSED(code, words, m5d_write_inline(reliable, bytes, 8, some_remote, 0, flags));
	REFUSED(code, words, m5d_write_list(reliable, &some_sge, 1, some_remote, 0, flags));
	REFUSED(code, words, m5d_read(reliable, some_sge, some_remote, 0, flags));
	REFUSED(code, words, m5d_read_list(reliable, &some_sge, 1, some_remote, 0, flags));
	REFUSED(code, words, m5d_fetch_add(reliable, some_sge, some_remote, 0, 0, flags));
	REFUSED(code, words, m5d_compare_swap(reliable, some_sge, some_remote, 0, 0, 0, flags));
	REFUSED(code, words, m5d_receive(reliable, some_sge, 0, flags));
	REFUSED(code, words, m5d_receive_list(reliable, &some_sge, 1, 0, flags));
	REFUSED(code, words, m5d_send_to(datagram, the_destination, some_sge, 0, flags));
	REFUSED(code, words, m5d_send_inline_to(datagram, the_destination, bytes, 8, 0, flags));
	REFUSED(code, words, m5d_send_frame(ethernet, some_sge, 0, flags));
	REFUSED(code, words, m5d_send_frame_inline(ethernet, bytes, 60, 0, flags));
}

static void posts(void)
{
	m5d_sge huge = {some_sge.address, UINT32_MAX, some_sge.key}, two[] = {some_sge, some_sge};
	m5d_sge word = {some_sge.address, 8, some_sge.key};
	every_post(M5D_E_INVALID, "flags", NULL, 0x100);
	every_post(M5D_E_INVALID, "flags", NULL, UINT64_C(1) << 32);
	every_post(M5D_E_TRANSPORT, "transport", the_ethernet_qp, 0);
	REFUSED(M5D_E_INVALID, "flags", m5d_send(the_qp, some_sge, 0, M5D_CHECKSUMS));
	REFUSED(M5D_E_INVALID, "flags", m5d_read(the_qp, some_sge, some_remote, 0, M5D_IMMEDIATE(1)));
	REFUSED(M5D_E_INVALID, "flags", m5d_srq_receive(the_srq, some_sge, 0, M5D_SIGNALED));
	REFUSED(M5D_E_INVALID, "flags", m5d_srq_receive_list(the_srq, &some_sge, 1, 0, M5D_SIGNALED));

	const size_t lengths[] = {227, 228, 65536, INT32_MAX, (size_t)UINT32_MAX + 9, SIZE_MAX};
	for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
		size_t length = lengths[i];
		int code = length > INT32_MAX ? M5D_E_LIMIT : M5D_E_INLINE_TOO_LONG;
		CHECK(m5d_send_inline(the_qp, bytes, length, 0, 0) == code);
		CHECK(m5d_send_inline(the_qp, bytes, length, 0, M5D_IMMEDIATE(1)) == code);
		CHECK(m5d_write_inline(the_qp, bytes, length, some_remote, 0, M5D_MORE) == code);
		CHECK(m5d_send_inline_to(the_datagram_qp, the_destination, bytes, length, 0, 0) == code);
		CHECK(m5d_send_frame_inline(the_ethernet_qp, bytes, length, 0, 0) == code);
		CHECK(m5d_send_udp(the_ethernet_qp, the_udp_route, bytes, length) < 0);
	}
	REFUSED(M5D_E_MESSAGE_TOO_LONG, "longer", m5d_send(the_qp, huge, 0, 0));
	REFUSED(M5D_E_MESSAGE_TOO_LONG, "longer", m5d_write(the_qp, huge, some_remote, 0, 0));
	REFUSED(M5D_E_MESSAGE_TOO_LONG, "longer", m5d_read(the_qp, huge, some_remote, 0, 0));
	REFUSED(M5D_E_MESSAGE_TOO_LONG, "longer", m5d_receive(the_qp, huge, 0, 0));
	REFUSED(M5D_E_MESSAGE_TOO_LONG, "longer", m5d_srq_receive(the_srq, huge, 0, 0));
	REFUSED(M5D_E_MESSAGE_TOO_LONG, "longer", m5d_send_frame(the_ethernet_qp, huge, 0, 0));
	for (size_t count = 2; count; count = count == 2 ? SIZE_MAX : 0) {
		REFUSED(M5D_E_TOO_MANY_PIECES, "pieces", m5d_send_list(the_qp, two, count, 0, 0));
		REFUSED(M5D_E_TOO_MANY_PIECES, "pieces", m5d_write_list(the_qp, two, count, some_remote, 0, 0));
		REFUSED(M5D_E_TOO_MANY_PIECES, "pieces", m5d_read_list(the_qp, two, count, some_remote, 0, 0));
		REFUSED(M5D_E_TOO_MANY_PIECES, "pieces", m5d_receive_list(the_qp, two, count, 0, 0));
		REFUSED(M5D_E_TOO_MANY_PIECES, "pieces", m5d_srq_receive_list(the_srq, two, count, 0, 0));
	}
	REFUSED(M5D_E_INVALID, "8 bytes", m5d_fetch_add(the_qp, some_sge, some_remote, 1, 0, 0));
	REFUSED(M5D_E_INVALID, "multiple of 8", m5d_compare_swap(the_qp, word, m5d_remote_at(4, 0), 0, 1, 0, 0));
	REFUSED(M5D_E_INVALID, "18", m5d_send_frame(the_ethernet_qp, word, 0, 0));
	REFUSED(M5D_E_INVALID, "18", m5d_send_frame_inline(the_ethernet_qp, bytes, 16, 0, 0));
	REFUSED(M5D_E_NULL, "address", m5d_send_frame(the_ethernet_qp, m5d_sge_of(NULL, 60, some_sge.key), 0, 0));
	REFUSED(M5D_E_TRANSPORT, "transport", m5d_send_udp(the_qp, the_udp_route, bytes, 1));
}

static void prepared_requests(void)
{
	m5d_prepared *request;
	REFUSED(M5D_E_INVALID, "one byte", m5d_prepare_send(bytes, 0, 0, 0, OUT));
	REFUSED(M5D_E_LIMIT, "236", m5d_prepare_send(bytes, 237, 0, 0, OUT));
	REFUSED(M5D_E_LIMIT, "220", m5d_prepare_write(bytes, 221, some_remote, 0, 0, OUT));
	REFUSED(M5D_E_LIMIT, "188", m5d_prepare_send_to(the_destination, bytes, 189, 0, 0, OUT));
	REFUSED(M5D_E_LIMIT, "226", m5d_prepare_frame(bytes, 227, 0, 0, OUT));
	REFUSED(M5D_E_INVALID, "flags", m5d_prepare_send(bytes, 1, 0, M5D_MORE, OUT));
	REFUSED(M5D_E_INVALID, "flags", m5d_prepare_frame(bytes, 60, 0, M5D_IMMEDIATE(1), OUT));
	REFUSED(M5D_E_INVALID, "one byte", m5d_prepared_set_length(the_prepared, 0));
	REFUSED(M5D_E_LIMIT, "limit of 4", m5d_prepared_set_length(the_prepared, 5));
	REFUSED(M5D_E_INVALID, "write", m5d_prepared_set_remote(the_prepared, some_remote));
	REFUSED(M5D_E_TRANSPORT, "transport", m5d_fire(the_qp, the_prepared));
	OK(m5d_prepare_send(bytes, 65, 0, 0, &request));
	OK(m5d_qp_set_trigger(the_qp));
	REFUSED(M5D_E_INLINE_TOO_LONG, "64", m5d_fire(the_qp, request));
	OK(m5d_prepare_frame(bytes, 17, 0, 0, &request));
	REFUSED(M5D_E_INVALID, "18", m5d_fire(the_ethernet_qp, request));
}

static void links_and_ethernet(void)
{
	const char *missing = NULL;
	CHECK(m5d_listener_bind("127.0.0.1:65536", OUT) < 0 && strstr(m5d_last_error(), "65536"));
	REFUSED(M5D_E_INVALID, "HOST:PORT", m5d_link_connect("127.0.0.1", 0, OUT));
	REFUSED(M5D_E_LIMIT, "65536", m5d_link_send(the_link, bytes, M5D_LINK_MAX_MESSAGE + 1));
	REFUSED(M5D_E_NO_DEVICE, "nowhere", m5d_interface_open("nowhere", OUT));
	REFUSED(M5D_E_LIMIT, "port", m5d_interface_on_port(the_device, 257, OUT));
	CHECK(m5d_interface_on_port(the_device, 0, OUT) < 0 && m5d_interface_on_port(the_device, 2, OUT) < 0);
	BAD_RECEIVER(M5D_E_LIMIT, "depth", .depth = UINT32_MAX);
	BAD_RECEIVER(M5D_E_INVALID, "max_frame", .max_frame = 63);
	BAD_RECEIVER(M5D_E_NULL, "subscriptions", .subscription_count = 1);
	BAD_RECEIVER(M5D_E_NULL, "subscriptions", .subscription_count = 1, .subscriptions = &missing);
	REFUSED(M5D_E_INVALID, "the like of", m5d_receiver_subscribe(the_receiver, "239.1.1.1", OUT));
	BAD_RULE(M5D_E_INVALID, "kind", .kind = 4);
	BAD_RULE(M5D_E_INVALID, "flags", .flags = 8);
	BAD_RULE(M5D_E_INVALID, "both", .flags = M5D_RULE_UDP | M5D_RULE_TCP);
	BAD_RULE(M5D_E_INVALID, "port", .source_port = 1);
	BAD_RULE(M5D_E_INVALID, "IPv6", .source_ipv4 = {1}, .destination_ipv6 = {1});
	BAD_RULE(M5D_E_INVALID, "sniffer", .kind = M5D_RULE_SNIFFER, .vlan = 1);
	BAD_RULE(M5D_E_LIMIT, "priority", .priority = 16);
	BAD_RULE(M5D_E_LIMIT, "priority", .priority = 256);
	BAD_RULE(M5D_E_LIMIT, "VLAN", .vlan = 4096);
	REFUSED(M5D_E_LIMIT, "source_port", m5d_udp_route_create(the_interface, 65536, "239.1.1.1:1", NULL, OUT));
	REFUSED(M5D_E_INVALID, "destination", m5d_udp_route_create(the_interface, 1, "[ff02::1]:1", NULL, OUT));
	BAD_ROUTE(M5D_E_INVALID, "source_address", .source_address = "1.2.3");
	BAD_ROUTE(M5D_E_INVALID, "next_hop", .next_hop = "02:00");
	BAD_ROUTE(M5D_E_LIMIT, "hop_limit", .hop_limit = 256);
	BAD_ROUTE(M5D_E_LIMIT, "traffic_class", .traffic_class = 256);
	BAD_ROUTE(M5D_E_LIMIT, "VLAN", .vlan = 4095);
	BAD_ROUTE(M5D_E_LIMIT, "priority", .vlan_priority = 8);
	REFUSED(M5D_E_INVALID, "42", m5d_udp_route_write_headers(the_udp_route, bytes, 41));
	REFUSED(M5D_E_LIMIT, "length", m5d_udp_route_write_headers(the_udp_route, bytes, SIZE_MAX));
	REFUSED(M5D_E_LIMIT, "frame", m5d_udp_parse(bytes, SIZE_MAX, &some_udp_datagram));
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	the_path = path_named(argv);
	make_fixtures();
	devices_and_memory();
	queues();
	posts();
	prepared_requests();
	links_and_ethernet();

	OK(m5d_srq_receive(the_srq, some_sge, 1, 0));
	OK(m5d_send_inline(the_qp, "well", 4, 0, 0));
	EXPECT(the_cq, M5D_OP_RECEIVE, 1);
	CHECK(stays_quiet(the_cq));
	release_fixtures();
}
