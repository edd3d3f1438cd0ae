/* Assertions, and a connected pair of queue pairs to test on. */
#pragma once
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <infiniband/verbs.h>
#include <mlx5_direct.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define PATIENCE UINT64_C(20000000000)

#define CHECK(condition)                                                                    \
	do {                                                                                \
		if (!(condition)) {                                                         \
			fprintf(stderr, "%s:%d: %s; the last error is \"%s\"\n", __FILE__, \
				__LINE__, #condition, m5d_last_error());                    \
			exit(1);                                                            \
		}                                                                           \
	} while (0)

#define OK(call) CHECK((call) == M5D_OK)

/* The call gives `code`, and its own explanation has `words`. */
#define REFUSED(code, words, call)                                    \
	do {                                                          \
		m5d_device_list(0, (char[1]){0}, 0);                  \
		CHECK((call) == (code));                              \
		CHECK(strstr(m5d_last_error(), (words)) != NULL);     \
	} while (0)

#define SIZED(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})
#define BLANK(type) ((type){.size = sizeof(type)})

enum {
	MEMORY = 8192,
	ALL_ACCESS = M5D_ACCESS_LOCAL_WRITE | M5D_ACCESS_REMOTE_WRITE | M5D_ACCESS_REMOTE_READ |
		     M5D_ACCESS_REMOTE_ATOMIC,
};

static m5d_device *device;
static m5d_worker *worker;

static inline uint32_t path_named(char **argv)
{
	return strcmp(argv[1], "direct") ? M5D_VERBS_PATH : M5D_DIRECT_PATH;
}

static inline void open_worker(char **argv)
{
	OK(m5d_device_open(NULL, &device));
	OK(m5d_worker_create(device, path_named(argv), &worker));
}

/* Never zero, and different from one seed, and one place, to the next. */
static inline uint8_t pattern(size_t place, unsigned seed)
{
	return (uint8_t)(1 + (seed * 131 + place * 7) % 255);
}

static inline void fill(uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern(i, seed);
}

static inline int is_filled(const uint8_t *bytes, size_t length, unsigned seed)
{
	size_t same = 0;
	while (same < length && bytes[same] == pattern(same, seed))
		same++;
	return same == length;
}

struct end {
	m5d_cq *cq;
	m5d_qp *qp;
	m5d_region *region;
	uint8_t *memory;
	uint32_t key, remote_key;
};

static inline void give_memory(struct end *end, m5d_device *on)
{
	m5d_region_info info = BLANK(m5d_region_info);
	OK(m5d_region_allocate(on, MEMORY, ALL_ACCESS, &end->region));
	OK(m5d_region_query(end->region, &info));
	end->memory = info.start;
	end->key = info.local_key;
	end->remote_key = info.remote_key;
}

static inline struct end open_end(m5d_qp_options options)
{
	struct end end;
	options.size = sizeof options;
	OK(m5d_cq_create(worker, 512, 0, &end.cq));
	OK(m5d_qp_create(end.cq, &options, &end.qp));
	give_memory(&end, device);
	return end;
}

static inline void close_end(struct end *end)
{
	OK(m5d_qp_release(end->qp));
	OK(m5d_cq_release(end->cq));
	OK(m5d_region_release(end->region));
}

static inline void connect_both(m5d_qp *a, m5d_qp *b)
{
	uint8_t of_a[M5D_ENDPOINT_BYTES], of_b[M5D_ENDPOINT_BYTES];
	CHECK(m5d_qp_endpoint(a, of_a, sizeof of_a) == M5D_ENDPOINT_BYTES);
	CHECK(m5d_qp_endpoint(b, of_b, sizeof of_b) == M5D_ENDPOINT_BYTES);
	OK(m5d_qp_connect(a, of_b, sizeof of_b));
	OK(m5d_qp_connect(b, of_a, sizeof of_a));
}

static inline void open_pair(struct end *a, struct end *b, m5d_qp_options options)
{
	*a = open_end(options);
	*b = open_end(options);
	connect_both(a->qp, b->qp);
}

static inline m5d_sge piece(const struct end *end, size_t offset, size_t length)
{
	return m5d_sge_of(end->memory + offset, (uint32_t)length, end->key);
}

static inline m5d_remote place(const struct end *end, size_t offset)
{
	return m5d_remote_at((uintptr_t)end->memory + offset, end->remote_key);
}

static inline m5d_qp_info qp_info(m5d_qp *qp)
{
	m5d_qp_info info = BLANK(m5d_qp_info);
	OK(m5d_qp_query(qp, &info));
	return info;
}

static inline m5d_completion next(m5d_cq *cq)
{
	m5d_completion done;
	int count;
	while (!(count = m5d_poll(cq, &done, 1)))
		CHECK(m5d_cq_wait(cq, 0, PATIENCE) == 1);
	CHECK(count == 1);
	return done;
}

static m5d_completion latest;

/* The next completion is this success, and is left in `latest`. */
#define EXPECT(cq, operation_, id_)                                                         \
	CHECK((latest = next(cq), latest.status == M5D_OK) && latest.operation == (operation_) && \
	      latest.id == (uint64_t)(id_))

/* Nothing completes in a while that is many times what a message takes. */
static inline int stays_quiet(m5d_cq *cq)
{
	m5d_cq_wait(cq, 0, 20000000);
	return m5d_poll(cq, &latest, 1) == 0;
}
