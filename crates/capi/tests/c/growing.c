/* Callers that were built with an older header, whose structs are shorter, or a newer one. */
#include "fixtures.h"

#include <stddef.h>

static void options_of_an_older_caller(void)
{
	m5d_qp *qp;
	m5d_qp_options options;
	/* What lies beyond the struct that it knows is not its to set, and is not read. */
	memset(&options, 0xff, sizeof options);
	memset(&options, 0, offsetof(m5d_qp_options, max_scatter));
	options.size = offsetof(m5d_qp_options, max_scatter);
	options.max_inline = 100;
	OK(m5d_qp_create(the_cq, &options, &qp));
	CHECK(qp_info(qp).max_inline == 100 && qp_info(qp).max_scatter == 1);
	OK(m5d_qp_release(qp));
}

static void options_of_a_newer_caller(void)
{
	m5d_qp *qp;
	struct {
		m5d_qp_options known;
		uint64_t added;
	} options = {{.size = sizeof options, .max_inline = 100}, 0};
	OK(m5d_qp_create(the_cq, &options.known, &qp));
	CHECK(qp_info(qp).max_inline == 100);
	OK(m5d_qp_release(qp));
	options.added = 1;
	REFUSED(M5D_E_UNSUPPORTED, "newer library", m5d_qp_create(the_cq, &options.known, &qp));
	CHECK(qp == NULL);
}

static void answers_to_either(void)
{
	struct {
		m5d_qp_info known;
		uint32_t added, beyond;
	} info;
	memset(&info, 0xff, sizeof info);
	info.known.size = offsetof(m5d_qp_info, max_inline);
	OK(m5d_qp_query(the_qp, &info.known));
	CHECK(info.known.size == offsetof(m5d_qp_info, max_inline));
	CHECK(info.known.state == IBV_QPS_RTS && info.known.max_inline == UINT32_MAX);

	info.known.size = sizeof info.known + sizeof info.added;
	OK(m5d_qp_query(the_qp, &info.known));
	CHECK(info.known.max_inline == 64 && info.added == 0 && info.beyond == UINT32_MAX);
}

static void sizes_that_nobody_set(void)
{
	const uint32_t sizes[] = {0, 2, sizeof(m5d_qp_options) - 2, 4104, UINT32_MAX};
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
		REFUSED(M5D_E_INVALID, "sizeof", m5d_qp_create(the_cq, &(m5d_qp_options){.size = sizes[i]}, (void *)scratch));
		REFUSED(M5D_E_INVALID, "sizeof", m5d_qp_query(the_qp, &(m5d_qp_info){.size = sizes[i]}));
		REFUSED(M5D_E_INVALID, "sizeof", m5d_receiver_attach(the_receiver, &(m5d_rule){.size = sizes[i]}, (void *)scratch));
	}
}

int main(void)
{
	make_fixtures();
	options_of_an_older_caller();
	options_of_a_newer_caller();
	answers_to_either();
	sizes_that_nobody_set();
	release_fixtures();
}
