/* UCX's `rc_mlx5` through UCT, its lowest and cheapest interface, on a single-threaded worker. */
#include <stdint.h>
#include <string.h>
#include <uct/api/uct.h>

#include "peer.h"

enum { MESSAGE_ID = 0, ADDRESS_BYTES = 256 };
static const uint64_t PATTERN = 0x0123456789abcdefULL;

struct rig {
	uint64_t source[ROUND], target[ROUND];
	uct_component_h component;
	uct_md_h domain;
	ucs_async_context_t *async;
	uct_worker_h worker;
	uct_iface_h interface;
	uct_ep_h ends[2];
	uct_mem_h memory;
	uct_rkey_bundle_t key;
	int arrivals, failures;
	size_t (*step)(void);
};

#define SUCCEEDS(call) REQUIRE((call) == UCS_OK)

static void put_short(struct rig *rig)
{
	uct_ep_h end = rig->ends[0];
	uct_rkey_t key = rig->key.rkey;
	int failures = 0;
	for (int i = 0; i < ROUND; i++)
		failures |= uct_ep_put_short(end, rig->source, PAYLOAD, (uintptr_t)&rig->target[i], key);
	rig->failures |= failures;
}

static void send_zero_copy(struct rig *rig)
{
	uct_ep_h end = rig->ends[0];
	uct_iov_t piece = {.length = PAYLOAD, .memh = rig->memory, .count = 1};
	int failures = 0;
	for (int i = 0; i < ROUND; i++) {
		piece.buffer = &rig->source[i];
		failures |= uct_ep_am_zcopy(end, MESSAGE_ID, NULL, 0, &piece, 1, 0, NULL) ^ UCS_INPROGRESS;
	}
	rig->failures |= failures;
}

static void send_messages(struct rig *rig)
{
	uct_ep_h end = rig->ends[0];
	int failures = 0;
	/* The message is its header word alone, which is the least that UCX sends. */
	for (int i = 0; i < ROUND; i++)
		failures |= uct_ep_am_short(end, MESSAGE_ID, rig->source[i], NULL, 0);
	rig->failures |= failures;
}

static void deliver_messages(struct rig *rig)
{
	send_messages(rig);
	while (rig->step())
		;
}

static void receive_messages(struct rig *rig)
{
	uct_iface_h interface = rig->interface;
	while (rig->arrivals < ROUND)
		REQUIRE(uct_iface_progress(interface));
}

static void progress_empty(struct rig *rig)
{
	uct_iface_h interface = rig->interface;
	unsigned found = 0;
	for (int i = 0; i < ROUND; i++)
		found |= uct_iface_progress(interface);
	rig->failures |= found;
}

static ucs_status_t on_message(void *context, void *data, size_t length, unsigned flags)
{
	struct rig *rig = context;
	(void)flags;
	REQUIRE(length == PAYLOAD && rig->arrivals < ROUND);
	memcpy(&rig->target[rig->arrivals++], data, PAYLOAD);
	return UCS_OK;
}

static void settle(struct rig *rig)
{
	REQUIRE(rig->failures == 0);
	size_t advanced;
	do {
		advanced = rig->step() + uct_iface_progress(rig->interface);
	} while (advanced || uct_iface_flush(rig->interface, 0, NULL) != UCS_OK);
}

static void finish(struct rig *rig)
{
	settle(rig);
	for (int i = 0; i < ROUND; i++)
		REQUIRE(rig->target[i] == PATTERN);
	memset(rig->target, 0, sizeof rig->target);
	rig->arrivals = 0;
}

static uct_component_h find_component(const char *name)
{
	uct_component_h *components, found = NULL;
	unsigned count;
	SUCCEEDS(uct_query_components(&components, &count));
	for (unsigned i = 0; i < count; i++) {
		uct_component_attr_t attributes = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
		SUCCEEDS(uct_component_query(components[i], &attributes));
		if (!strcmp(attributes.name, name))
			found = components[i];
	}
	uct_release_component_list(components);
	return found;
}

static void open_interface(struct rig *rig, const char *device)
{
	uct_md_config_t *domain_config;
	REQUIRE(rig->component = find_component("ib"));
	SUCCEEDS(uct_md_config_read(rig->component, NULL, NULL, &domain_config));
	SUCCEEDS(uct_md_open(rig->component, device, domain_config, &rig->domain));
	uct_config_release(domain_config);
	SUCCEEDS(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &rig->async));
	SUCCEEDS(uct_worker_create(rig->async, UCS_THREAD_MODE_SINGLE, &rig->worker));

	char port[UCT_DEVICE_NAME_MAX];
	snprintf(port, sizeof port, "%s:1", device);
	uct_iface_params_t parameters = {
		.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
		.open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
		.mode.device = {.tl_name = "rc_mlx5", .dev_name = port},
	};
	uct_iface_config_t *config;
	SUCCEEDS(uct_md_iface_config_read(rig->domain, "rc_mlx5", NULL, NULL, &config));
	SUCCEEDS(uct_iface_open(rig->domain, rig->worker, &parameters, config, &rig->interface));
	uct_config_release(config);
	SUCCEEDS(uct_iface_set_am_handler(rig->interface, MESSAGE_ID, on_message, rig, 0));
	uct_iface_progress_enable(rig->interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

static void connect_ends(struct rig *rig)
{
	char device[ADDRESS_BYTES], ends[2][ADDRESS_BYTES];
	uct_ep_params_t parameters = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = rig->interface};
	SUCCEEDS(uct_iface_get_device_address(rig->interface, (uct_device_addr_t *)device));
	for (int i = 0; i < 2; i++) {
		SUCCEEDS(uct_ep_create(&parameters, &rig->ends[i]));
		SUCCEEDS(uct_ep_get_address(rig->ends[i], (uct_ep_addr_t *)ends[i]));
	}
	for (int i = 0; i < 2; i++)
		SUCCEEDS(uct_ep_connect_to_ep(rig->ends[i], (uct_device_addr_t *)device,
					      (uct_ep_addr_t *)ends[1 - i]));
}

static struct rig *open_rig(const char *device, size_t (*step)(void))
{
	struct rig *rig = calloc(1, sizeof *rig);
	REQUIRE(rig);
	rig->step = step;
	for (int i = 0; i < ROUND; i++)
		rig->source[i] = PATTERN;
	open_interface(rig, device);
	connect_ends(rig);
	char packed[ADDRESS_BYTES];
	SUCCEEDS(uct_md_mem_reg(rig->domain, rig, sizeof rig->source + sizeof rig->target,
				UCT_MD_MEM_ACCESS_ALL, &rig->memory));
	SUCCEEDS(uct_md_mkey_pack(rig->domain, rig->memory, packed));
	SUCCEEDS(uct_rkey_unpack(rig->component, packed, &rig->key));
	settle(rig);
	return rig;
}

static void close_rig(struct rig *rig)
{
	SUCCEEDS(uct_rkey_release(rig->component, &rig->key));
	SUCCEEDS(uct_md_mem_dereg(rig->domain, rig->memory));
	uct_ep_destroy(rig->ends[0]);
	uct_ep_destroy(rig->ends[1]);
	settle(rig);
	uct_iface_close(rig->interface);
	uct_worker_destroy(rig->worker);
	ucs_async_context_destroy(rig->async);
	uct_md_close(rig->domain);
	free(rig);
}

const struct peer ucx_peer = {open_rig, close_rig, (const struct operation[]){
	{"write_inline", nothing, put_short, finish},
	{"send_sge", nothing, send_zero_copy, finish},
	{"poll_empty", nothing, progress_empty, settle},
	{"message_send", nothing, send_messages, finish},
	{"message_recv", deliver_messages, receive_messages, finish},
	{0},
}};
