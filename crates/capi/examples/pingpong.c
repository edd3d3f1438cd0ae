/* A plain verbs ping-pong that checks every byte. -DWITH_ENGINE moves it to the engine: the three
 * blocks that it turns on are the whole port. Either form talks to either, and it is C or C++.
 *
 *   cc -DWITH_ENGINE pingpong.c $(pkg-config --cflags --libs mlx5_direct) -o pingpong
 *   ./pingpong listen  HOST PORT [GID_INDEX]
 *   ./pingpong connect HOST PORT [GID_INDEX]
 */
#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <netdb.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef WITH_ENGINE
#include <mlx5_direct.h>
#define ibv_post_send m5d_ibv_post_send
#define ibv_post_recv m5d_ibv_post_recv
#define ibv_poll_cq m5d_ibv_poll_cq
#endif

enum { ROUNDS = 200, LONGEST = 4096, INLINE = 64, DEPTH = 16, PORT = 1 };

/* What the peer needs, in network order. */
struct address {
	uint32_t qp_number, lid;
	union ibv_gid gid;
};

static struct {
	uint8_t out[LONGEST], in[LONGEST];
} memory;

static void fail(const char *what, const char *why)
{
	fprintf(stderr, "pingpong: %s: %s\n", what, why);
	exit(1);
}

/* For the calls that set errno, and for those that return it. */
static void need(int succeeded, const char *what)
{
	if (!succeeded)
		fail(what, strerror(errno));
}

static void check(int error, const char *what)
{
	if (error)
		fail(what, strerror(error));
}

static int open_socket(int listens, const char *host, const char *port)
{
	struct addrinfo wanted, *found;
	memset(&wanted, 0, sizeof wanted);
	wanted.ai_socktype = SOCK_STREAM;
	int error = getaddrinfo(host, port, &wanted, &found), on = 1;
	if (error)
		fail(host, gai_strerror(error));
	int fd = socket(found->ai_family, SOCK_STREAM, 0);
	need(fd >= 0, "socket");
	if (listens) {
		char chosen[8];
		int listener = fd;
		setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
		need(!bind(listener, found->ai_addr, found->ai_addrlen) && !listen(listener, 1), "listen");
		need(!getsockname(listener, found->ai_addr, &found->ai_addrlen), "getsockname");
		getnameinfo(found->ai_addr, found->ai_addrlen, NULL, 0, chosen, sizeof chosen, NI_NUMERICSERV);
		printf("listening on port %s\n", chosen);
		fflush(stdout);
		need((fd = accept(listener, NULL, NULL)) >= 0, "accept");
		close(listener);
	} else {
		need(!connect(fd, found->ai_addr, found->ai_addrlen), "connect");
	}
	freeaddrinfo(found);
	return fd;
}

/* Sends `length` bytes, and overwrites them with the peer's. */
static void swap(int fd, void *bytes, ssize_t length)
{
	need(send(fd, bytes, length, MSG_NOSIGNAL) == length, "send");
	if (recv(fd, bytes, length, MSG_WAITALL) != length)
		fail("recv", "the peer hung up");
}

static void connect_qp(struct ibv_qp *qp, int fd, int gid_index)
{
	struct ibv_port_attr port;
	struct address address;
	check(ibv_query_port(qp->context, PORT, &port), "ibv_query_port");
	need(!ibv_query_gid(qp->context, PORT, gid_index, &address.gid), "ibv_query_gid");
	address.qp_number = htonl(qp->qp_num);
	address.lid = htonl(port.lid);
	swap(fd, &address, sizeof address);

	struct ibv_qp_attr change;
	memset(&change, 0, sizeof change);
	change.qp_state = IBV_QPS_INIT;
	change.port_num = change.ah_attr.port_num = PORT;
	check(ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
	      "the move to INIT");

	change.qp_state = IBV_QPS_RTR;
	change.path_mtu = IBV_MTU_1024;
	change.dest_qp_num = ntohl(address.qp_number);
	change.min_rnr_timer = 12;
	change.ah_attr.dlid = (uint16_t)ntohl(address.lid);
	change.ah_attr.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	change.ah_attr.grh.dgid = address.gid;
	change.ah_attr.grh.sgid_index = (uint8_t)gid_index;
	change.ah_attr.grh.hop_limit = 64;
	check(ibv_modify_qp(qp, &change,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
	      "the move to RTR");

	change.qp_state = IBV_QPS_RTS;
	change.timeout = 14;
	change.retry_cnt = change.rnr_retry = 7;
	check(ibv_modify_qp(qp, &change,
			    IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
	      "the move to RTS");
}

/* Messages are numbered in the order of the wire. Their lengths climb past the inline limit. */
static uint32_t length_of(int message)
{
	return message < 2 * INLINE ? 1 + message : LONGEST - 13 * (2 * ROUNDS - 1 - message);
}

static uint8_t byte_of(int message, uint32_t place)
{
	return (uint8_t)(message * 31 + place * 7 + place / 256);
}

static void post_receive(struct ibv_qp *qp, uint32_t key)
{
	struct ibv_sge place = {(uintptr_t)memory.in, LONGEST, key};
	struct ibv_recv_wr request = {0, NULL, &place, 1}, *refused;
	check(ibv_post_recv(qp, &request, &refused), "ibv_post_recv");
}

static struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc done;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &done)))
		sched_yield(); /* On a core of its own, it would only spin. */
	if (count < 0 || done.status != IBV_WC_SUCCESS)
		fail("ibv_poll_cq", count < 0 ? "it failed" : ibv_wc_status_str(done.status));
	return done;
}

static void send_message(struct ibv_qp *qp, uint32_t key, int message)
{
	struct ibv_sge data = {(uintptr_t)memory.out, length_of(message), key};
	struct ibv_send_wr request, *refused;
	for (uint32_t place = 0; place < data.length; place++)
		memory.out[place] = byte_of(message, place);
	memset(&request, 0, sizeof request);
	request.sg_list = &data;
	request.num_sge = 1;
	request.opcode = IBV_WR_SEND;
	request.send_flags = IBV_SEND_SIGNALED | (data.length <= INLINE ? IBV_SEND_INLINE : 0);
	check(ibv_post_send(qp, &request, &refused), "ibv_post_send");
	await(qp->send_cq);
}

static uint32_t receive_message(struct ibv_qp *qp, uint32_t key, int message)
{
	uint32_t length = await(qp->recv_cq).byte_len;
	if (length != length_of(message))
		fail("a message", "wrong length");
	for (uint32_t place = 0; place < length; place++)
		if (memory.in[place] != byte_of(message, place))
			fail("a message", "wrong bytes");
	post_receive(qp, key);
	return length;
}

int main(int argc, char **argv)
{
	int listens = argc > 1 && !strcmp(argv[1], "listen");
	if (argc < 4 || argc > 5 || (!listens && strcmp(argv[1], "connect")))
		fail("usage", "pingpong listen|connect HOST PORT [GID_INDEX]");

	struct ibv_device **devices = ibv_get_device_list(NULL);
	if (!devices || !devices[0])
		fail("ibv_get_device_list", "no RDMA device");
	struct ibv_context *context = ibv_open_device(devices[0]);
	need(context != NULL, "ibv_open_device");
	ibv_free_device_list(devices);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	need(pd != NULL, "ibv_alloc_pd");
	struct ibv_mr *mr = ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
	need(mr != NULL, "ibv_reg_mr");

	struct ibv_qp_init_attr shape;
	memset(&shape, 0, sizeof shape);
	shape.qp_type = IBV_QPT_RC;
	shape.send_cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0);
	shape.recv_cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0);
	need(shape.send_cq && shape.recv_cq, "ibv_create_cq");
	shape.cap.max_send_wr = shape.cap.max_recv_wr = DEPTH;
	shape.cap.max_send_sge = shape.cap.max_recv_sge = 1;
	shape.cap.max_inline_data = INLINE;
	struct ibv_qp *qp = ibv_create_qp(pd, &shape);
	need(qp != NULL, "ibv_create_qp");
#ifdef WITH_ENGINE
	m5d_qp *engine;
	if (m5d_qp_adopt(NULL, qp, 0, &engine))
		fail("m5d_qp_adopt", m5d_last_error());
#endif

	int fd = open_socket(listens, argv[2], argv[3]);
	char ready = 0;
	connect_qp(qp, fd, argc > 4 ? atoi(argv[4]) : 0);
	post_receive(qp, mr->lkey);
	swap(fd, &ready, 1);
	unsigned long checked = 0;
	for (int message = 0; message < 2 * ROUNDS; message++) {
		if (message % 2 == listens)
			send_message(qp, mr->lkey, message);
		else
			checked += receive_message(qp, mr->lkey, message);
	}
	swap(fd, &ready, 1);
	close(fd);
	printf("%d round trips, %lu bytes checked\n", ROUNDS, checked);

#ifdef WITH_ENGINE
	m5d_qp_release(engine);
#endif
	check(ibv_destroy_qp(qp), "ibv_destroy_qp");
	check(ibv_destroy_cq(shape.send_cq), "ibv_destroy_cq");
	check(ibv_destroy_cq(shape.recv_cq), "ibv_destroy_cq");
	check(ibv_dereg_mr(mr), "ibv_dereg_mr");
	check(ibv_dealloc_pd(pd), "ibv_dealloc_pd");
	return ibv_close_device(context);
}
