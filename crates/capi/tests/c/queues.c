/* Sleeping, timestamps, shared receives, failure and recovery, and what the queries tell. */
#include "check.h"

#include <poll.h>

static struct end a, b;

static int is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

static void queries(uint32_t path)
{
	char name[64];
	m5d_device_info facts = BLANK(m5d_device_info);
	m5d_worker_info how = BLANK(m5d_worker_info);
	CHECK(m5d_api_version() == M5D_API_VERSION && strchr(m5d_version(), '.'));
	CHECK(m5d_device_list(0, name, sizeof name) == 1 && !strcmp(name, "mlx5_0"));
	CHECK(m5d_device_list(1, name, sizeof name) == 0);
	OK(m5d_device_query(device, &facts));
	CHECK(!strcmp(facts.name, "mlx5_0") && facts.port_count == 1 && facts.max_queue_depth == 32768);
	CHECK(facts.features & M5D_HAS_MLX5 && facts.features & M5D_HAS_ATOMICS && facts.features & M5D_HAS_CLOCK);
	OK(m5d_worker_query(worker, &how));
	CHECK(how.path == path);
	CHECK(path == M5D_DIRECT_PATH ? !how.fallback_reason : !!strstr(how.fallback_reason, "asked"));
	m5d_qp_info info = qp_info(a.qp);
	CHECK(info.transport == M5D_RELIABLE && info.state == IBV_QPS_RTS && info.max_inline == 64);
	CHECK(strstr(m5d_strerror(M5D_E_FULL), "poll") && strstr(m5d_strerror(1), "not a code"));
}

static void sleeping(void)
{
	int fd = m5d_cq_fd(b.cq);
	CHECK(fd >= 0 && m5d_cq_wait(b.cq, 1000, 1000000) == 0);
	OK(m5d_cq_moderate(b.cq, 1, 1));
	for (int i = 0; i < 3; i++)
		OK(m5d_receive(b.qp, piece(&b, 0, 8), i, 0));
	CHECK(m5d_cq_arm(b.cq, 0) == 1 && !is_readable(fd, 0));
	OK(m5d_send_inline(a.qp, "one", 3, 0, 0));
	CHECK(is_readable(fd, 20000));
	EXPECT(b.cq, M5D_OP_RECEIVE, 0);

	CHECK(m5d_cq_arm(b.cq, 1) == 1);
	OK(m5d_send_inline(a.qp, "two", 3, 7, M5D_SIGNALED));
	EXPECT(a.cq, M5D_OP_SEND, 7);
	CHECK(!is_readable(fd, 10));
	OK(m5d_send(a.qp, piece(&a, 0, 4), 0, M5D_SOLICITED));
	CHECK(is_readable(fd, 20000) && m5d_cq_arm(b.cq, 0) == 0 && m5d_cq_wait(b.cq, 0, M5D_FOREVER) == 1);

	m5d_completion done[3] = {[2].id = 99};
	CHECK(m5d_poll(b.cq, done, 0) == 0 && m5d_poll(b.cq, done, 3) == 2);
	CHECK(done[0].id == 1 && done[1].id == 2 && done[2].id == 99);
}

static void timestamps_on_a_separate_receive_queue(void)
{
	m5d_cq *stamped;
	uint64_t before, after, start, middle, end;
	OK(m5d_cq_create(worker, 8, M5D_CQ_TIMESTAMPS, &stamped));
	struct end c = open_end(SIZED(m5d_qp_options, .receive_cq = stamped));
	connect_both(c.qp, (b = open_end(BLANK(m5d_qp_options))).qp);
	OK(m5d_receive(c.qp, piece(&c, 0, 8), 1, 0));
	OK(m5d_device_now(device, &before));
	OK(m5d_send_inline(b.qp, "tick", 4, 0, 0));
	EXPECT(stamped, M5D_OP_RECEIVE, 1);
	OK(m5d_device_now(device, &after));
	OK(m5d_device_nanoseconds(device, before, &start));
	OK(m5d_device_nanoseconds(device, latest.timestamp, &middle));
	OK(m5d_device_nanoseconds(device, after, &end));
	CHECK(start < end && start <= middle && middle <= end);
}

static void shared_receives(void)
{
	m5d_srq *srq;
	m5d_qp *servers[2];
	m5d_event event = BLANK(m5d_event);
	struct end clients[2];
	OK(m5d_srq_create(b.cq, 8, 2, &srq));
	m5d_sge halves[] = {piece(&b, 100, 2), piece(&b, 102, 6)};
	OK(m5d_srq_receive(srq, piece(&b, 0, 8), 0, M5D_MORE));
	OK(m5d_srq_receive_list(srq, halves, 2, 1, M5D_MORE));
	OK(m5d_srq_ring(srq));
	OK(m5d_srq_set_limit(srq, 1));
	CHECK(m5d_device_next_event(device, 0, &event) == 0);
	for (int i = 0; i < 2; i++) {
		OK(m5d_qp_create(b.cq, &SIZED(m5d_qp_options, .srq = srq), &servers[i]));
		clients[i] = open_end(BLANK(m5d_qp_options));
		connect_both(clients[i].qp, servers[i]);
		fill(clients[i].memory, 8, i);
		OK(m5d_send(clients[i].qp, piece(&clients[i], 0, 8), 0, 0));
		latest = next(b.cq);
		CHECK(latest.status == M5D_OK && latest.qp_number == qp_info(servers[i]).number);
		CHECK(is_filled(b.memory + 100 * latest.id, 8, i));
	}
	CHECK(is_readable(m5d_device_event_fd(device), 20000));
	CHECK(m5d_device_next_event(device, PATIENCE, &event) == 1 && event.kind == IBV_EVENT_SRQ_LIMIT_REACHED);
}

static void count_flushed(const m5d_completion *done, void *sum)
{
	CHECK(done->status == M5D_E_FLUSHED && qp_info(b.qp).state == IBV_QPS_INIT);
	*(uint64_t *)sum += done->id;
}

static void failure_and_recovery(void)
{
	uint64_t sum = 0;
	m5d_event event = BLANK(m5d_event);
	open_pair(&a, &b, BLANK(m5d_qp_options));
	OK(m5d_receive(b.qp, piece(&b, 0, 8), 100, 0));
	OK(m5d_receive(b.qp, piece(&b, 0, 8), 20, 0));
	OK(m5d_write(a.qp, piece(&a, 0, 8), place(&b, MEMORY), 41, M5D_MORE));
	OK(m5d_read(a.qp, piece(&a, 0, 8), place(&b, 0), 42, 0));
	latest = next(a.cq);
	CHECK(latest.status == M5D_E_REMOTE_ACCESS && latest.id == 41 && latest.operation == M5D_OP_WRITE);
	latest = next(a.cq);
	CHECK(latest.status == M5D_E_FLUSHED && latest.id == 42 && latest.qp_number == qp_info(a.qp).number);
	CHECK(strstr(m5d_last_error(), "id 41") && qp_info(a.qp).state == IBV_QPS_ERR);
	CHECK(m5d_device_next_event(device, PATIENCE, &event) == 1);
	CHECK(event.kind == IBV_EVENT_QP_ACCESS_ERR && event.qp_number == qp_info(b.qp).number);

	OK(m5d_qp_reset(a.qp, NULL, NULL));
	OK(m5d_qp_reset(b.qp, count_flushed, &sum));
	CHECK(sum == 120);
	REFUSED(M5D_E_NOT_CONNECTED, "connect", m5d_send_inline(a.qp, "soon", 4, 0, 0));
	connect_both(a.qp, b.qp);
	OK(m5d_receive(b.qp, piece(&b, 0, 8), 1, 0));
	OK(m5d_receive(b.qp, piece(&b, 0, 8), 2, 0));
	OK(m5d_send_inline(a.qp, "back", 4, 0, 0));
	EXPECT(b.cq, M5D_OP_RECEIVE, 1);
	OK(m5d_qp_fail(b.qp));
	latest = next(b.cq);
	CHECK(latest.status == M5D_E_FLUSHED && latest.id == 2 && latest.operation == M5D_OP_RECEIVE);
}

static void an_exact_zero_is_not_the_default(void)
{
	open_pair(&a, &b, SIZED(m5d_qp_options, .exact = M5D_EXACT_RNR_RETRIES | M5D_EXACT_RECEIVE_DEPTH));
	CHECK(m5d_receive(b.qp, piece(&b, 0, 8), 0, 0) == M5D_E_FULL);
	open_pair(&a, &b, SIZED(m5d_qp_options, .exact = M5D_EXACT_RNR_RETRIES));
	OK(m5d_send_inline(a.qp, "lost", 4, 0, 0));
	CHECK(next(a.cq).status == M5D_E_RECEIVER_NOT_READY);
}

static void a_link_keeps_a_message_that_did_not_fit(void)
{
	char address[32], text[8];
	m5d_listener *listener;
	m5d_link *near, *far;
	OK(m5d_listener_bind(" 127.0.0.1:0\n", &listener));
	REFUSED(M5D_E_PEER_UNREACHABLE, "no peer", m5d_listener_accept(listener, 0, &far));
	snprintf(address, sizeof address, "127.0.0.1:%d", m5d_listener_port(listener));
	REFUSED(M5D_E_SYSTEM, "in use", m5d_listener_bind(address, &(m5d_listener *){0}));
	CHECK(m5d_last_errno() == EADDRINUSE);
	OK(m5d_link_connect(address, PATIENCE, &near));
	OK(m5d_listener_accept(listener, PATIENCE, &far));
	OK(m5d_link_send(near, "hello", 6));
	REFUSED(M5D_E_LIMIT, "6 are needed", m5d_link_receive(far, text, 5));
	CHECK(m5d_link_receive(far, text, sizeof text) == 6 && !strcmp(text, "hello"));
	OK(m5d_link_set_timeout(far, 1000000));
	REFUSED(M5D_E_PEER_UNREACHABLE, "did not answer", m5d_link_barrier(far));
	OK(m5d_link_release(near));
	OK(m5d_link_release(far));
	OK(m5d_listener_release(listener));
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	open_worker(argv);
	open_pair(&a, &b, BLANK(m5d_qp_options));
	queries(path_named(argv));
	sleeping();
	timestamps_on_a_separate_receive_queue();
	shared_receives();
	failure_and_recovery();
	an_exact_zero_is_not_the_default();
	a_link_keeps_a_message_that_did_not_fit();
}
