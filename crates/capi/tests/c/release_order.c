/* Handles are released in any order, with work under way. What is left goes on working, and at the
 * end the device is closed.
 */
#include "fixtures.h"

#include <dirent.h>

static int open_descriptors(void)
{
	int count = 0;
	DIR *directory = opendir("/proc/self/fd");
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void use_what_is_left(void)
{
	if (the_qp && the_peer && the_cq && the_region) {
		OK(m5d_receive(the_peer, some_sge, 1, 0));
		OK(m5d_send_inline(the_qp, "tick", 4, 0, 0));
		do
			latest = next(the_cq);
		while (latest.id != 1);
		CHECK(latest.status == M5D_OK && latest.length == 4);
	}
	if (the_datagram_qp && the_prepared)
		OK(m5d_fire(the_datagram_qp, the_prepared));
	if (the_datagram_qp)
		OK(m5d_qp_set_trigger(the_datagram_qp));
	if (the_ethernet_qp)
		OK(m5d_send_frame_inline(the_ethernet_qp, scratch, 60, 0, M5D_MORE));
	if (the_receiver)
		CHECK(m5d_receiver_poll(the_receiver, &some_frame) == 0);
	if (the_cq)
		CHECK(m5d_poll(the_cq, &latest, 1) >= 0);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	the_path = path_named(argv);
	make_fixtures();
	release_fixtures();
	int descriptors = open_descriptors();
	/* The count is prime, so each stride visits every handle. The last goes from the device up. */
	_Static_assert(FIXTURE_COUNT == 17, "");
	for (int stride = 1; stride < FIXTURE_COUNT; stride++) {
		make_fixtures();
		for (int turn = 1; turn <= FIXTURE_COUNT; turn++) {
			use_what_is_left();
			release_fixture(turn * stride % FIXTURE_COUNT);
		}
		CHECK(open_descriptors() == descriptors);
	}
}
