/* The native API from end to end: a trader fires prepared orders, and an exchange reads them.
 *
 *   cc orders.c $(pkg-config --cflags --libs mlx5_direct) -o orders
 *   ./orders listen  HOST:PORT
 *   ./orders connect HOST:PORT
 */
#include <mlx5_direct.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ORDERS = 1000, SLOTS = 64 };
static const uint64_t PATIENCE_NS = UINT64_C(60000000000);

struct order {
	char symbol[8];
	uint64_t price;
};

static int check(int result)
{
	if (result < 0) {
		fprintf(stderr, "orders: %s\n", m5d_last_error());
		exit(1);
	}
	return result;
}

/* Gives how many requests have finished, and sleeps if none has. */
static int take(m5d_cq *cq, m5d_completion *done, int capacity)
{
	int count = check(m5d_poll(cq, done, capacity));
	for (int i = 0; i < count; i++)
		check(done[i].status);
	if (!count && !check(m5d_cq_wait(cq, 10000, PATIENCE_NS))) {
		fprintf(stderr, "orders: the peer has gone quiet\n");
		exit(1);
	}
	return count;
}

static void trade(m5d_cq *cq, m5d_qp *qp)
{
	struct order first = {"ACME", 0};
	m5d_prepared *order;
	m5d_completion done;
	check(m5d_prepare_send(&first, sizeof first, 0, 0, &order));
	char *bytes = (char *)m5d_prepared_data(order);
	for (uint64_t price = 1; price <= ORDERS; price++) {
		/* While there is nothing to do. */
		while (m5d_qp_set_trigger(qp) == M5D_E_FULL)
			take(cq, &done, 1);
		/* Once the price is known. */
		memcpy(bytes + offsetof(struct order, price), &price, sizeof price);
		check(m5d_fire(qp, order));
	}
	while (m5d_flush(qp, 0) == M5D_E_FULL)
		take(cq, &done, 1);
	while (!take(cq, &done, 1))
		;
	printf("%d orders sent\n", ORDERS);
	m5d_prepared_release(order);
}

static void match(m5d_device *device, m5d_cq *cq, m5d_qp *qp)
{
	m5d_region *region;
	m5d_region_info memory;
	memory.size = sizeof memory;
	check(m5d_region_allocate(device, SLOTS * sizeof(struct order), M5D_ACCESS_LOCAL_WRITE, &region));
	check(m5d_region_query(region, &memory));
	struct order *slots = (struct order *)memory.start;
	for (uint64_t slot = 0; slot < SLOTS; slot++)
		check(m5d_receive(qp, m5d_sge_of(&slots[slot], sizeof *slots, memory.local_key), slot, 0));

	unsigned long long total = 0;
	for (int seen = 0; seen < ORDERS;) {
		m5d_completion done[16];
		int count = take(cq, done, 16);
		for (int i = 0; i < count; i++, seen++) {
			struct order *order = &slots[done[i].id];
			total += order->price;
			check(m5d_receive(qp, m5d_sge_of(order, sizeof *order, memory.local_key), done[i].id, 0));
		}
	}
	printf("%d orders for %s, worth %llu\n", ORDERS, slots->symbol, total);
	m5d_region_release(region);
}

int main(int argc, char **argv)
{
	int listens = argc == 3 && !strcmp(argv[1], "listen");
	if (argc != 3 || (!listens && strcmp(argv[1], "connect"))) {
		fprintf(stderr, "usage: orders listen|connect HOST:PORT\n");
		return 2;
	}
	m5d_device *device;
	m5d_worker *worker;
	m5d_cq *cq;
	m5d_qp *qp;
	m5d_link *link;
	check(m5d_device_open(NULL, &device));
	check(m5d_worker_create(device, 0, &worker));
	check(m5d_cq_create(worker, 256, 0, &cq));
	check(m5d_qp_create(cq, NULL, &qp));
	if (listens) {
		m5d_listener *listener;
		check(m5d_listener_bind(argv[2], &listener));
		printf("listening on port %d\n", m5d_listener_port(listener));
		fflush(stdout);
		check(m5d_listener_accept(listener, PATIENCE_NS, &link));
		m5d_listener_release(listener);
	} else {
		check(m5d_link_connect(argv[2], PATIENCE_NS, &link));
	}
	check(m5d_link_connect_qp(link, qp));

	if (listens)
		match(device, cq, qp);
	else
		trade(cq, qp);
	check(m5d_link_barrier(link));

	m5d_link_release(link);
	m5d_qp_release(qp);
	m5d_cq_release(cq);
	m5d_worker_release(worker);
	m5d_device_release(device);
	return 0;
}
