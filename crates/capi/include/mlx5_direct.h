// mlx5-direct: an RDMA data-path engine that drives mlx5 queues itself, with a verbs fallback.
// Build with `pkg-config --cflags --libs mlx5_direct`. docs/c-api.md is the guide.
//
// Results   A call returns M5D_OK or a count, or else a negative m5d_code; m5d_last_error then has
//           the cause. One that makes a handle sets `*out`, to NULL if it fails. The m5d_ibv_ calls
//           return what their namesakes in verbs do.
// Pointers  A null one is refused, unless its comment allows it or it is of an empty array. Any
//           other must be what it says: a live handle, a whole string, an array of the given length.
// Handles   Release each once, in any order: what others depend on lives until they are gone.
// Threads   A worker and all its queues take no lock, so one thread at a time uses them, the
//           making and releasing of those queues included.
// Structs   One that grows begins with `size`. Zero the struct, set that to its sizeof, and then set
//           the fields that you care about: a zero asks for the default.
//
// This file is generated from the library's source by cbindgen.

#ifndef MLX5_DIRECT_H
#define MLX5_DIRECT_H

#include <stddef.h>
#include <stdint.h>

// Binds each call when the program loads, so that the first post pays for no look-up.
#if defined(__GNUC__) && !defined(__clang__)
#define M5D_API __attribute__((noplt))
#else
#define M5D_API
#endif

// The structs of <infiniband/verbs.h>, which only a program that uses them need include.
struct ibv_comp_channel;
struct ibv_context;
struct ibv_cq;
struct ibv_mr;
struct ibv_pd;
struct ibv_qp;
struct ibv_recv_wr;
struct ibv_send_wr;
struct ibv_srq;
struct ibv_wc;

// The version of the API that this header describes. It goes up when something is added. Nothing
// is changed or taken away while the soname is libmlx5_direct.so.1.
#define M5D_API_VERSION 1

// A time-out that never passes.
#define M5D_FOREVER 18446744073709551615ull

// The length of what m5d_region_export writes.
#define M5D_REGION_BYTES 28

// The length of what m5d_qp_endpoint writes.
#define M5D_ENDPOINT_BYTES 48

// The most bytes in one message of an m5d_link.
#define M5D_LINK_MAX_MESSAGE 65536

// How many bytes come before the message in a datagram's receive.
#define M5D_DATAGRAM_HEADER_BYTES 40

// What a call returns, and the status of a completion. Later versions may add negative codes.
typedef enum m5d_code {
    // success
    M5D_OK = 0,
    // a pointer that the call needs is null
    M5D_E_NULL = -1,
    // an argument makes no sense, or does not belong with the others
    M5D_E_INVALID = -2,
    // a size or count is past what the device or the library allows
    M5D_E_LIMIT = -3,
    // the device, the path or this version of the library cannot do that
    M5D_E_UNSUPPORTED = -4,
    // the host has no such RDMA device or interface
    M5D_E_NO_DEVICE = -5,
    // the port is not active
    M5D_E_PORT_DOWN = -6,
    // a GID, LID or IP address is missing, or cannot reach the peer's
    M5D_E_ADDRESS = -7,
    // the process may not pin that much memory; raise ulimit -l
    M5D_E_MEMORY_LOCK = -8,
    // the process lacks a capability, or access to the device
    M5D_E_PERMISSION = -9,
    // the queue pair refused a change of state
    M5D_E_TRANSITION = -10,
    // the peer did not answer, or hung up
    M5D_E_PEER_UNREACHABLE = -11,
    // the peer's bytes are not what this library speaks
    M5D_E_PEER_GARBLED = -12,
    // the device has failed the queue
    M5D_E_QUEUE_FAILED = -13,
    // the operating system or the driver failed
    M5D_E_SYSTEM = -14,
    // a bug in the library stopped the call; the objects that it was given are of no further use
    M5D_E_INTERNAL = -15,
    // the time ran out; nothing is known to be wrong with the peer
    M5D_E_TIMED_OUT = -16,
    // the queue or its completion queue is full; poll, then post again
    M5D_E_FULL = -32,
    // the queue pair is not connected
    M5D_E_NOT_CONNECTED = -33,
    // the queue pair's transport has no such operation
    M5D_E_TRANSPORT = -34,
    // the data is longer than the queue pair's max_inline
    M5D_E_INLINE_TOO_LONG = -35,
    // the message is longer than the queue pair's max_message
    M5D_E_MESSAGE_TOO_LONG = -36,
    // the list has more pieces than the queue's max_gather or max_scatter
    M5D_E_TOO_MANY_PIECES = -37,
    // flushed: the queue pair failed or was reset first; see its earliest failure
    M5D_E_FLUSHED = -64,
    // the message is longer than the receive's memory, or than the port allows
    M5D_E_LOCAL_LENGTH = -65,
    // the device or its provider found the request malformed
    M5D_E_LOCAL_OPERATION = -66,
    // the local key is wrong, is of another protection domain, or does not cover the memory
    M5D_E_LOCAL_PROTECTION = -67,
    // a peer's write named memory here that it may not write
    M5D_E_LOCAL_ACCESS = -68,
    // the peer's answer broke the protocol
    M5D_E_BAD_RESPONSE = -69,
    // the peer's receive is too small, or its queue pair does not allow the operation
    M5D_E_REMOTE_INVALID_REQUEST = -70,
    // the remote key is wrong, or its region does not cover the range or allow the access
    M5D_E_REMOTE_ACCESS = -71,
    // the peer could not carry out the request, or gave up on it
    M5D_E_REMOTE_OPERATION = -72,
    // retries exceeded: the peer is gone, not connected, or unreachable at its address
    M5D_E_RETRIES_EXCEEDED = -73,
    // the peer posted no receive in time
    M5D_E_RECEIVER_NOT_READY = -74,
    // the request failed in a way that has no code of its own
    M5D_E_REQUEST_FAILED = -75,
} m5d_code;

// The bits of m5d_device_info's `features`.
typedef enum m5d_feature {
    // libmlx5 drives it, which the direct path needs.
    M5D_HAS_MLX5 = 1,
    // It has fetch-add and compare-swap.
    M5D_HAS_ATOMICS = 2,
    // It takes M5D_ACCESS_ON_DEMAND.
    M5D_HAS_ON_DEMAND_PAGING = 4,
    // It can stamp completions and frames.
    M5D_HAS_CLOCK = 8,
    // m5d_device_nanoseconds gives the time of its PTP clock, and not the time since it started.
    M5D_HAS_WALL_CLOCK = 16,
} m5d_feature;

// The bits that say what may be done with a region. They equal the IBV_ACCESS_ bits of these names.
typedef enum m5d_access {
    // The device may write it: needed for receives, reads, and for the next two to write.
    M5D_ACCESS_LOCAL_WRITE = 1,
    // Peers may write it.
    M5D_ACCESS_REMOTE_WRITE = 2,
    // Peers may read it.
    M5D_ACCESS_REMOTE_READ = 4,
    // Peers may use atomics on it.
    M5D_ACCESS_REMOTE_ATOMIC = 8,
    // Its pages are not pinned; the device faults them in.
    M5D_ACCESS_ON_DEMAND = 64,
    // The device may reorder its writes, so that only a completion tells that data has landed.
    M5D_ACCESS_RELAXED_ORDERING = 1048576,
} m5d_access;

// The bits of m5d_worker_create's `flags`.
typedef enum m5d_worker_flag {
    // Fails where the direct path cannot be had, in place of falling back to verbs.
    M5D_DIRECT_PATH = 1,
    // Takes the fallback: ibv_post_send and ibv_poll_cq.
    M5D_VERBS_PATH = 2,
    // Never copies a request to the device with its doorbell.
    M5D_NO_BLUEFLAME = 4,
    // Takes no doorbell register of its own, of which a device has a few hundred. Its queue pairs
    // then have no BlueFlame. A worker that only adopts needs none.
    M5D_SHARED_DOORBELL = 8,
} m5d_worker_flag;

// The bits of m5d_cq_create's `flags`.
typedef enum m5d_cq_flag {
    // Gives each completion a timestamp from the device's clock.
    M5D_CQ_TIMESTAMPS = 1,
    // Lets the device pack runs of receive completions. It needs the direct path and no timestamps.
    M5D_CQ_COMPRESSION = 2,
} m5d_cq_flag;

// The transport of a queue pair.
typedef enum m5d_transport {
    // Reliable connected (RC): one peer, every operation, in order and acknowledged.
    M5D_RELIABLE = 0,
    // Unreliable connected (UC): one peer, sends and writes, which may be lost.
    M5D_UNRELIABLE = 1,
    // Unreliable datagram (UD): any peer or multicast group, sends of one MTU, which may be lost.
    M5D_DATAGRAM = 2,
    // The sending of raw Ethernet frames. It needs CAP_NET_RAW.
    M5D_ETHERNET = 3,
    // The sending end of XRC. It can only be adopted, and posted to with m5d_ibv_post_send.
    M5D_XRC_SENDER = 4,
} m5d_transport;

// The bits of m5d_qp_options' `exact`. Each makes a zero in its field mean zero, and not the default.
typedef enum m5d_exact {
    // With 0 it has no receive queue.
    M5D_EXACT_RECEIVE_DEPTH = 1,
    // With 0 it sends from the first GID.
    M5D_EXACT_GID_INDEX = 2,
    // With 0 the Q_Key is 0.
    M5D_EXACT_QKEY = 4,
    // With 0 it waits for an acknowledgement for ever.
    M5D_EXACT_TIMEOUT = 8,
    // With 0 it never sends a packet again.
    M5D_EXACT_RETRIES = 16,
    // With 0 a send fails at once if the peer has no receive.
    M5D_EXACT_RNR_RETRIES = 32,
    // With 0 peers are told to wait 655 ms.
    M5D_EXACT_RNR_TIMER = 64,
} m5d_exact;

// The bits of a post's `flags`. M5D_IMMEDIATE gives the others.
typedef enum m5d_post_flag {
    // More requests follow, so leave the doorbell to them. The next post without this bit rings it
    // once for them all, and so do m5d_qp_ring and a post that is refused.
    M5D_MORE = 1,
    // Wakes a peer that sleeps for solicited completions only.
    M5D_SOLICITED = 2,
    // Of a frame: has the device fill in the IPv4 header's checksum, and that of UDP or TCP.
    M5D_CHECKSUMS = 4,
    // Asks for a completion when it succeeds. A failure always yields one.
    M5D_SIGNALED = 8,
    // The upper 32 bits are immediate data. Write M5D_IMMEDIATE(value).
    M5D_HAS_IMMEDIATE = 16,
    // Holds it back until the earlier reads and atomics of its queue pair have finished.
    M5D_FENCE = 128,
} m5d_post_flag;

// What a request did.
typedef enum m5d_operation {
    // A send, a datagram or a frame.
    M5D_OP_SEND = 0,
    // A write.
    M5D_OP_WRITE = 1,
    // A read.
    M5D_OP_READ = 2,
    // A fetch-and-add.
    M5D_OP_FETCH_ADD = 3,
    // A compare-and-swap.
    M5D_OP_COMPARE_SWAP = 4,
    // A request that did nothing.
    M5D_OP_NOP = 5,
    // The marker of m5d_flush.
    M5D_OP_FLUSH = 6,
    // A bind of a memory window, through m5d_ibv_post_send.
    M5D_OP_BIND = 7,
    // An invalidation of a memory window, through m5d_ibv_post_send.
    M5D_OP_INVALIDATE = 8,
    // A receive that a peer's send took, or that failed.
    M5D_OP_RECEIVE = 9,
    // A receive that a peer's write with immediate data took. Its memory was not written.
    M5D_OP_RECEIVE_WRITE = 10,
} m5d_operation;

// The bits of a completion's `flags`. Later versions may set others.
typedef enum m5d_completion_flag {
    // The peer added immediate data.
    M5D_WITH_IMMEDIATE = 1,
    // It is a datagram's receive, whose first M5D_DATAGRAM_HEADER_BYTES are not the message.
    M5D_WITH_HEADER = 2,
} m5d_completion_flag;

// The kinds of rule. Only the first takes fields, flags or a priority.
typedef enum m5d_rule_kind {
    // The frames that match every field that is set.
    M5D_RULE_MATCHING = 0,
    // A copy of every frame that the port receives or sends. It takes none away.
    M5D_RULE_SNIFFER = 1,
    // Every frame that no other rule takes, nor the kernel.
    M5D_RULE_LEFTOVERS = 2,
    // The multicast frames among those.
    M5D_RULE_MULTICAST_LEFTOVERS = 3,
} m5d_rule_kind;

// The bits of a rule's `flags`.
typedef enum m5d_rule_flag {
    // Matches UDP.
    M5D_RULE_UDP = 1,
    // Matches TCP.
    M5D_RULE_TCP = 2,
    // Takes a copy, and lets the frame go on to later rules and to the kernel.
    M5D_RULE_PASS_ON = 4,
} m5d_rule_flag;

// The bits of a frame's `flags`. Later versions may set others.
typedef enum m5d_frame_flag {
    // The device found both its IP and its UDP or TCP checksum right.
    M5D_CHECKSUMS_VALID = 1,
} m5d_frame_flag;

// The bits of m5d_qp_adopt's `flags`.
typedef enum m5d_adopt_flag {
    // Vouches that the queue pair was made in a thread domain, all of whose queue pairs one worker
    // drives. A lone request then goes through BlueFlame, and otherwise rings an 8-byte doorbell.
    M5D_PRIVATE_DOORBELL = 1,
} m5d_adopt_flag;

// Where finished requests are collected. A native post that could overrun it is refused.
typedef struct m5d_cq m5d_cq;

// A peer of datagram queue pairs, ready to be sent to. Making one can take a system call, so keep it.
// It serves every datagram queue pair of its port and protection domain, on any thread.
typedef struct m5d_destination m5d_destination;

// An open RDMA device with one protection domain. Any thread may use it.
typedef struct m5d_device m5d_device;

// An attached rule or a subscription.
typedef struct m5d_flow m5d_flow;

// An Ethernet port of an RDMA device, with the kernel's interface on it as it was when opened. Any
// thread may use it.
typedef struct m5d_interface m5d_interface;

// A TCP connection for swapping endpoints, regions and other small messages. Its peer may be a Rust
// SetupLink. It is neither encrypted nor authenticated, so use it on a network that you trust.
typedef struct m5d_link m5d_link;

// Waits for peers to open an m5d_link.
typedef struct m5d_listener m5d_listener;

// A send, write or frame of inline bytes whose WQE is already encoded. It belongs to no queue pair
// and takes no room in one, so any number can be ready, and each can be fired any number of times.
typedef struct m5d_prepared m5d_prepared;

// A send queue and a receive queue.
typedef struct m5d_qp m5d_qp;

// A queue of the frames that its flows bring, in their order of arrival. It owns its buffers, lends
// each frame without a copy, and reposts them itself. It needs CAP_NET_RAW.
typedef struct m5d_receiver m5d_receiver;

// Memory that is registered with a device. Any thread may use it.
typedef struct m5d_region m5d_region;

// Receives that any number of queue pairs draw on. They complete in any order.
typedef struct m5d_srq m5d_srq;

// The Ethernet, IPv4 and UDP headers from a local port to a destination. Any thread may use it.
typedef struct m5d_udp_route m5d_udp_route;

// One thread's share of a device: it makes that thread's queues, and owns their doorbell register.
typedef struct m5d_worker m5d_worker;

// What a device is and can do. It grows.
typedef struct m5d_device_info {
    // Set it to the struct's sizeof.
    uint32_t size;
    // Bits of m5d_feature.
    uint32_t features;
    // The kernel's name for it, such as "mlx5_0".
    char name[64];
    // The NUMA node that it hangs off, or -1.
    int32_t numa_node;
    // How many ports it has. They count from 1.
    uint32_t port_count;
    // The most requests in one send or receive queue.
    uint32_t max_queue_depth;
    // The most pieces in one list.
    uint32_t max_pieces;
    // The most entries in one completion queue.
    uint32_t max_completions;
} m5d_device_info;

// Something that happened on a device outside any request. It grows.
typedef struct m5d_event {
    // Set it to the struct's sizeof.
    uint32_t size;
    // An `enum ibv_event_type`, such as IBV_EVENT_PORT_ERR.
    uint32_t kind;
    // The port that it is about, or 0.
    uint32_t port;
    // The queue pair that it is about, or 0.
    uint32_t qp_number;
} m5d_event;

// Where a region is, and its keys. It grows.
typedef struct m5d_region_info {
    // Set it to the struct's sizeof.
    uint32_t size;
    // Bits of m5d_access.
    uint32_t access;
    // Its first byte. For a dma-buf this is an offset, and not a pointer to follow.
    void *start;
    // Its size in bytes.
    size_t length;
    // The key for an m5d_sge.
    uint32_t local_key;
    // The key for a peer's m5d_remote.
    uint32_t remote_key;
} m5d_region_info;

// A place in a peer's memory. Add to its address to move within the peer's region.
typedef struct m5d_remote {
    // The address at the peer.
    uint64_t address;
    // The remote key of the peer's region.
    uint32_t key;
    // Never read.
    uint32_t unused;
} m5d_remote;

// How a worker reaches the device. It grows.
typedef struct m5d_worker_info {
    // Set it to the struct's sizeof.
    uint32_t size;
    // M5D_DIRECT_PATH or M5D_VERBS_PATH.
    uint32_t path;
    // Why it is not on the direct path, or NULL if it is. The text lasts as long as the worker.
    const char *fallback_reason;
} m5d_worker_info;

// The options of a queue pair. It grows.
typedef struct m5d_qp_options {
    // Set it to the struct's sizeof.
    uint32_t size;
    // An m5d_transport. The default is M5D_RELIABLE.
    uint32_t transport;
    // How many requests can always be under way; 128 by default. One that yields no completion
    // counts until a later one has been polled; the engine signals often enough for that.
    uint32_t send_depth;
    // How many receives can always be posted; 128 by default.
    uint32_t receive_depth;
    // The most bytes that one request carries inline; by default 64, or for Ethernet 226.
    uint32_t max_inline;
    // The most pieces in one list of a send, write or read; 1 by default.
    uint32_t max_gather;
    // The most pieces in one receive; 1 by default, which is also the fastest.
    uint32_t max_scatter;
    // Bits of m5d_exact.
    uint32_t exact;
    // Where its receives complete; by default with its sends.
    struct m5d_cq *receive_cq;
    // A shared queue to take its receives from. They complete on that queue's completion queue.
    struct m5d_srq *srq;
    // Where it sends frames from. M5D_ETHERNET needs it, and no other transport takes it.
    const struct m5d_interface *interface;
    // Its port; by default the first that is active.
    uint32_t port;
    // The GID to send from; by default the best, with RoCE v2 and IPv4 first.
    uint32_t gid_index;
    // The position of its partition key in the port's table.
    uint32_t pkey_index;
    // Of M5D_DATAGRAM: the key that a datagram must carry; 0x11111111 by default.
    uint32_t qkey;
    // A cap on the MTU in bytes, the same at both ends; by default the smaller of the two ports'.
    uint32_t mtu;
    // The service level, up to 15; on Ethernet the VLAN priority.
    uint32_t service_level;
    // The traffic class; on RoCE v2 the DSCP and ECN bits.
    uint32_t traffic_class;
    // The 20-bit flow label, which on RoCE v2 picks the UDP source port.
    uint32_t flow_label;
    // How many routers a packet may pass; 64 by default.
    uint32_t hop_limit;
    // It waits 4.096 us times two to this power for an acknowledgement; by default 14, or 67 ms.
    uint32_t timeout;
    // How often it then sends again, up to the default of 7.
    uint32_t retries;
    // How often it tries a peer that has no receive. The default, 7, is for ever.
    uint32_t rnr_retries;
    // The code for how long peers wait before they do so; by default 12, or 0.64 ms.
    uint32_t rnr_timer;
    // Zero.
    uint32_t reserved;
} m5d_qp_options;

// What a queue pair is, and what it takes. It grows.
typedef struct m5d_qp_info {
    // Set it to the struct's sizeof.
    uint32_t size;
    // An m5d_transport.
    uint32_t transport;
    // Its number, which its completions and events carry.
    uint32_t number;
    // An `enum ibv_qp_state`, as the device has it now.
    uint32_t state;
    // The most bytes that one request carries inline.
    uint32_t max_inline;
    // The most pieces in one list of a send, write or read.
    uint32_t max_gather;
    // The most pieces in one receive; 0 if it takes none.
    uint32_t max_scatter;
    // The most bytes in one message: the port's limit, a datagram's MTU, or the longest frame.
    uint32_t max_message;
} m5d_qp_info;

// A finished request. Its size never changes.
typedef struct m5d_completion {
    // The number that the request was posted with.
    uint64_t id;
    // M5D_OK, or the m5d_code of its failure.
    int32_t status;
    // An m5d_operation.
    uint16_t operation;
    // Bits of m5d_completion_flag.
    uint16_t flags;
    // The queue pair that did the work; 0 for a shared receive whose queue pair has been released.
    uint32_t qp_number;
    // Of a receive: how many bytes the peer sent or wrote, without a datagram's header.
    uint32_t length;
    // With M5D_WITH_IMMEDIATE: the peer's number, in host order.
    uint32_t immediate;
    // Of a failure: the device's own code, which its maker's support will ask for.
    uint32_t vendor_code;
    // When the device finished it, with M5D_CQ_TIMESTAMPS, and otherwise 0.
    uint64_t timestamp;
    // With M5D_WITH_HEADER: part of the sender's address, for m5d_destination_reply.
    uint64_t origin;
    // Zero. A later version that uses it will say so in `flags`.
    uint64_t reserved;
    // Likewise.
    uint64_t reserved_too;
} m5d_completion;

// A piece of local, registered memory. It has the layout of `struct ibv_sge`.
typedef struct m5d_sge {
    // Where it starts.
    uint64_t address;
    // Its size in bytes, below 2 GiB.
    uint32_t length;
    // The local key of its region.
    uint32_t key;
} m5d_sge;

// A multicast group of datagram queue pairs. Its size never changes.
typedef struct m5d_multicast_group {
    // A GID in ff00::/8, or an IPv4 group as a mapped address, in network order.
    uint8_t gid[16];
    // On InfiniBand the LID that the subnet manager gave it, from 0xc000 up; on Ethernet 0.
    uint16_t lid;
} m5d_multicast_group;

// What an interface is. It grows.
typedef struct m5d_interface_info {
    // Set it to the struct's sizeof.
    uint32_t size;
    // The kernel's name for it.
    char name[16];
    // The longest IP packet that it carries.
    uint32_t mtu;
    // Its first IPv4 address in network order, or zeros.
    uint8_t ipv4[4];
    // Its MAC address.
    uint8_t mac[6];
    // Its port on its device.
    uint16_t port;
} m5d_interface_info;

// The options of a receiver. It grows.
typedef struct m5d_receiver_options {
    // Set it to the struct's sizeof.
    uint32_t size;
    // How many frames can wait, rounded up to a power of two; by default what fits in 4 MiB, up to 2,048.
    uint32_t depth;
    // The longest frame in bytes; by default the MTU, with a header and two VLAN tags.
    uint32_t max_frame;
    // Unless it is 0, each frame has a timestamp from the device's clock.
    uint32_t timestamps;
    // Addresses as for m5d_receiver_subscribe. They all begin at the same frame, and end with the receiver.
    const char *const *subscriptions;
    // How many of those there are.
    size_t subscription_count;
} m5d_receiver_options;

// A steering rule. It grows.
//
// A field and its mask that are both zero match anything. With a zero mask the field must match
// exactly; otherwise, wherever the mask has a one. Arrays are in network order, numbers in host order.
typedef struct m5d_rule {
    // Set it to the struct's sizeof.
    uint32_t size;
    // An m5d_rule_kind.
    uint32_t kind;
    // Bits of m5d_rule_flag.
    uint32_t flags;
    // From 0, which is tried first, to 15.
    uint32_t priority;
    // The destination's MAC address.
    uint8_t destination_mac[6];
    // Its mask.
    uint8_t destination_mac_mask[6];
    // The sender's MAC address.
    uint8_t source_mac[6];
    // Its mask.
    uint8_t source_mac_mask[6];
    // The EtherType that follows any VLAN tag.
    uint16_t ether_type;
    // Its mask.
    uint16_t ether_type_mask;
    // The 12-bit VLAN id. Without it, tags make no difference.
    uint16_t vlan;
    // Its mask.
    uint16_t vlan_mask;
    // The destination of an IPv4 packet.
    uint8_t destination_ipv4[4];
    // Its mask.
    uint8_t destination_ipv4_mask[4];
    // The sender of an IPv4 packet.
    uint8_t source_ipv4[4];
    // Its mask.
    uint8_t source_ipv4_mask[4];
    // The destination of an IPv6 packet.
    uint8_t destination_ipv6[16];
    // Its mask.
    uint8_t destination_ipv6_mask[16];
    // The sender of an IPv6 packet.
    uint8_t source_ipv6[16];
    // Its mask.
    uint8_t source_ipv6_mask[16];
    // The destination's port. It needs M5D_RULE_UDP or M5D_RULE_TCP.
    uint16_t destination_port;
    // Its mask.
    uint16_t destination_port_mask;
    // The sender's port. It needs M5D_RULE_UDP or M5D_RULE_TCP.
    uint16_t source_port;
    // Its mask.
    uint16_t source_port_mask;
} m5d_rule;

// A frame as it came off the wire, without its CRC. Its size never changes.
typedef struct m5d_frame {
    // From the destination's MAC address on, with any VLAN tag. It lasts until the receiver's next poll.
    const uint8_t *data;
    // Its size in bytes.
    uint32_t length;
    // Bits of m5d_frame_flag.
    uint32_t flags;
    // When it arrived, if the receiver has timestamps, and otherwise 0.
    uint64_t timestamp;
    // Zero. A later version that uses it will say so in `flags`.
    uint64_t reserved;
} m5d_frame;

// What a receiver holds and has lost. It grows.
typedef struct m5d_receiver_info {
    // Set it to the struct's sizeof.
    uint32_t size;
    // How many frames can wait.
    uint32_t depth;
    // Frames that polls have passed over for being longer than max_frame.
    uint64_t oversized;
    // Frames that the port has dropped for want of a buffer since the receiver was made, those of its
    // other verbs queues included; -1 if the device does not count them.
    int64_t dropped;
} m5d_receiver_info;

// The options of a route. It grows.
typedef struct m5d_udp_route_options {
    // Set it to the struct's sizeof.
    uint32_t size;
    // How many routers a datagram may pass; 64 by default.
    uint32_t hop_limit;
    // The IPv4 address to send from, as text; by default the interface's.
    const char *source_address;
    // The next hop's MAC address, as text. By default the kernel's tables give it, which can take an
    // empty datagram to that hop and up to three seconds.
    const char *next_hop;
    // The byte that holds DSCP and ECN.
    uint32_t traffic_class;
    // The VLAN id, up to 4,094. Frames are tagged only if this or the next is not 0.
    uint16_t vlan;
    // The VLAN priority, up to 7.
    uint16_t vlan_priority;
} m5d_udp_route_options;

// A UDP datagram inside a frame. Its size never changes.
typedef struct m5d_udp_datagram {
    // What it carries, inside the frame.
    const uint8_t *payload;
    // The payload's size in bytes.
    uint32_t length;
    // The sender's port, in host order.
    uint16_t source_port;
    // The destination's port, in host order.
    uint16_t destination_port;
    // The sender's IPv6 address. An IPv4 one is mapped: it is the last four bytes.
    uint8_t source_address[16];
    // The destination's address, likewise.
    uint8_t destination_address[16];
} m5d_udp_datagram;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// What a code or a completion's status means. The text is never null, and lasts for good.
M5D_API const char *m5d_strerror(int code);

// The cause of this thread's latest failure, often with its remedy; "" if there was none. A call
// that succeeds leaves it alone. The text lasts until this thread calls the function again.
M5D_API const char *m5d_last_error(void);

// The errno behind this thread's latest failure, or 0 if it had none.
M5D_API int m5d_last_errno(void);

// The version of the API that the loaded library has. With M5D_API_VERSION or more, it has all
// that this header declares.
M5D_API uint32_t m5d_api_version(void);

// The library's release, such as "0.1.0".
M5D_API const char *m5d_version(void);

// Writes the name of the host's RDMA device number `index`, from 0, into `buffer`. Returns 1, or 0
// past the last device, or a code. 64 bytes are enough.
M5D_API int m5d_device_list(uint32_t index, char *buffer, size_t capacity);

// Opens the device called `name`. With NULL, it opens the first that has an active port.
M5D_API int m5d_device_open(const char *name, struct m5d_device **out);

// Gives up the handle. The device stays open while anything that was made from it lives.
M5D_API int m5d_device_release(struct m5d_device *device);

// Fills `info`.
M5D_API int m5d_device_query(const struct m5d_device *device, struct m5d_device_info *info);

// Reads the device's clock, in the units of a completion's timestamp.
M5D_API int m5d_device_now(const struct m5d_device *device, uint64_t *timestamp);

// Converts a timestamp, with no system call. The counter wraps, so do it within seconds.
M5D_API
int m5d_device_nanoseconds(const struct m5d_device *device,
                           uint64_t timestamp,
                           uint64_t *nanoseconds);

// Takes the next asynchronous event, which needs no acknowledgement. Returns 1, or 0 once
// `timeout_ns` has passed, or a code.
M5D_API
int m5d_device_next_event(const struct m5d_device *device,
                          uint64_t timeout_ns,
                          struct m5d_event *info);

// Returns a descriptor that is readable while there is an event, or a code. Do not read or close it.
M5D_API
int m5d_device_event_fd(const struct m5d_device *device);

// Maps `length` zeroed bytes and registers them with the m5d_access bits `access`. They are
// page-aligned, near the device, faulted in, and from 1 MiB up on huge pages if the host has any.
M5D_API
int m5d_region_allocate(const struct m5d_device *device,
                        size_t length,
                        uint32_t access,
                        struct m5d_region **out);

// Registers the caller's memory, which stays allocated until the region is released.
M5D_API
int m5d_region_register(const struct m5d_device *device,
                        void *start,
                        size_t length,
                        uint32_t access,
                        struct m5d_region **out);

// Registers part of the dma-buf `fd`, such as GPU memory. Requests address it by offset in the dma-buf.
M5D_API
int m5d_region_register_dma_buf(const struct m5d_device *device,
                                int fd,
                                uint64_t offset,
                                size_t length,
                                uint32_t access,
                                struct m5d_region **out);

// Deregisters the region, and unmaps it if the library mapped it. A request that still names it fails.
M5D_API
int m5d_region_release(struct m5d_region *region);

// Fills `info`.
M5D_API int m5d_region_query(const struct m5d_region *region, struct m5d_region_info *info);

// Writes what a peer needs to reach the region, in a form that every later release reads. Returns
// its length, which is M5D_REGION_BYTES, or a code.
M5D_API int m5d_region_export(const struct m5d_region *region, void *buffer, size_t capacity);

// Reads what a peer's m5d_region_export wrote: where its region starts, and how long that is.
M5D_API
int m5d_remote_import(const void *bytes,
                      size_t length,
                      struct m5d_remote *start,
                      size_t *region_length);

// Makes a worker, on the direct path if the device allows it and otherwise on the fallback.
// `flags` has bits of m5d_worker_flag.
M5D_API
int m5d_worker_create(const struct m5d_device *device,
                      uint32_t flags,
                      struct m5d_worker **out);

// Gives up the handle. The worker lives on while any of its queues does.
M5D_API int m5d_worker_release(struct m5d_worker *worker);

// Fills `info`.
M5D_API int m5d_worker_query(const struct m5d_worker *worker, struct m5d_worker_info *info);

// Makes a completion queue with room for `capacity` requests, summed over the queues that use it.
// Posts are quickest with 32 or more for each of those. `flags` has bits of m5d_cq_flag.
M5D_API
int m5d_cq_create(struct m5d_worker *worker,
                  uint32_t capacity,
                  uint32_t flags,
                  struct m5d_cq **out);

// Gives up the handle. The queue lives on while a queue pair or a shared queue uses it.
M5D_API int m5d_cq_release(struct m5d_cq *cq);

// Spins for `spin_ns` and then sleeps, until there is something to poll. Returns 1, or 0 once
// `timeout_ns` has passed, or a code. What there is may be the engine's own bookkeeping, so the
// poll can still find nothing.
M5D_API int m5d_cq_wait(const struct m5d_cq *cq, uint64_t spin_ns, uint64_t timeout_ns);

// Clears the queue's descriptor, and has the next completion make it readable; with
// `solicited_only`, the next failure or M5D_SOLICITED message. Returns 1 if it is safe to sleep on
// the descriptor, or 0 if there is something to poll already, or a code.
M5D_API int m5d_cq_arm(const struct m5d_cq *cq, int solicited_only);

// Returns the descriptor that m5d_cq_arm speaks of, for epoll, or a code. Do not read or close it.
M5D_API int m5d_cq_fd(const struct m5d_cq *cq);

// Delays each wake-up until `completions` have come or `delay_us` has passed; up to 4,095 of either.
M5D_API
int m5d_cq_moderate(const struct m5d_cq *cq,
                    uint32_t completions,
                    uint32_t delay_us);

// Makes a queue pair of the worker of `cq`, on which it completes. `options` may be NULL. A
// connected transport takes receives at once, and sends once it has connected; the others are ready.
M5D_API
int m5d_qp_create(struct m5d_cq *cq,
                  const struct m5d_qp_options *options,
                  struct m5d_qp **out);

// Ends whatever is under way, with no completions, and destroys the queue pair. One that was adopted
// is only reset, and is then the program's to destroy.
M5D_API
int m5d_qp_release(struct m5d_qp *qp);

// Fills `info`. It makes a system call.
M5D_API int m5d_qp_query(const struct m5d_qp *qp, struct m5d_qp_info *info);

// Writes what a peer needs to reach the queue pair, in a form that every later release reads.
// Returns its length, which is M5D_ENDPOINT_BYTES, or a code. It changes with each reset.
M5D_API int m5d_qp_endpoint(const struct m5d_qp *qp, void *buffer, size_t capacity);

// Connects to what the peer's m5d_qp_endpoint wrote, working out the address, the MTU and the
// timers. The peer must have connected too before anything is sent to it.
M5D_API int m5d_qp_connect(struct m5d_qp *qp, const void *endpoint, size_t length);

// Moves the queue pair to the error state, so that all that is under way completes as flushed.
M5D_API int m5d_qp_fail(struct m5d_qp *qp);

// Ends whatever is under way, and makes the queue pair as good as new: the way back from a failure.
// To connect again, both ends reset and swap their new endpoints.
//
// Afterwards it calls `each`, unless that is NULL, with `context` and every request that had not been
// polled, finished or flushed. `each` may call the library, and must not throw.
M5D_API
int m5d_qp_reset(struct m5d_qp *qp,
                 void (*each)(const struct m5d_completion *completion, void *context),
                 void *context);

// Listens on `address`, which is "HOST:PORT". With port 0 the system picks one.
M5D_API int m5d_listener_bind(const char *address, struct m5d_listener **out);

// Returns the TCP port that it listens on, or a code.
M5D_API int m5d_listener_port(const struct m5d_listener *listener);

// Waits up to `timeout_ns` for a peer. The link starts with the same time-out, up to a minute.
M5D_API
int m5d_listener_accept(const struct m5d_listener *listener,
                        uint64_t timeout_ns,
                        struct m5d_link **out);

// Stops listening. Its links stay open.
M5D_API int m5d_listener_release(struct m5d_listener *listener);

// Connects to the listener at `address`, which is "HOST:PORT", and keeps trying for `timeout_ns`
// while there is none. The link starts with the same time-out, up to a minute.
M5D_API int m5d_link_connect(const char *address, uint64_t timeout_ns, struct m5d_link **out);

// Sets how long each later call may wait for the peer.
M5D_API int m5d_link_set_timeout(struct m5d_link *link, uint64_t timeout_ns);

// Swaps endpoints and connects `qp`. Both sides call it; when it returns, both can send.
M5D_API int m5d_link_connect_qp(struct m5d_link *link, struct m5d_qp *qp);

// Sends one message of up to M5D_LINK_MAX_MESSAGE bytes.
M5D_API int m5d_link_send(struct m5d_link *link, const void *data, size_t length);

// Waits for one message. Returns its length, or a code. After M5D_E_LIMIT the message is kept for a
// call with more room; after any other failure the link is of no further use.
M5D_API int m5d_link_receive(struct m5d_link *link, void *buffer, size_t capacity);

// Waits until the peer has called this too.
M5D_API int m5d_link_barrier(struct m5d_link *link);

// Hangs up.
M5D_API int m5d_link_release(struct m5d_link *link);

// Sends `piece` to one of the peer's receives, on a reliable or unreliable queue pair.
//
// Like every post it takes the `id` for its completion and `flags` of m5d_post_flag, and returns
// M5D_OK or the reason for a refusal, which leaves the queue usable. Its memory stays as it is until
// this or a later request of the queue pair has completed.
M5D_API
int m5d_send(struct m5d_qp *qp,
             struct m5d_sge piece,
             uint64_t id,
             uint64_t flags);

// As m5d_send, for up to max_inline bytes of any memory, which are copied before it returns.
M5D_API
int m5d_send_inline(struct m5d_qp *qp,
                    const void *data,
                    size_t length,
                    uint64_t id,
                    uint64_t flags);

// As m5d_send, for one message from up to max_gather pieces.
M5D_API
int m5d_send_list(struct m5d_qp *qp,
                  const struct m5d_sge *pieces,
                  size_t count,
                  uint64_t id,
                  uint64_t flags);

// Writes `piece` to the peer's memory, on a reliable or unreliable queue pair. With M5D_IMMEDIATE it
// also takes one of the peer's receives.
M5D_API
int m5d_write(struct m5d_qp *qp,
              struct m5d_sge piece,
              struct m5d_remote remote,
              uint64_t id,
              uint64_t flags);

// As m5d_write, for up to max_inline bytes of any memory, which are copied before it returns.
M5D_API
int m5d_write_inline(struct m5d_qp *qp,
                     const void *data,
                     size_t length,
                     struct m5d_remote remote,
                     uint64_t id,
                     uint64_t flags);

// As m5d_write, from up to max_gather pieces.
M5D_API
int m5d_write_list(struct m5d_qp *qp,
                   const struct m5d_sge *pieces,
                   size_t count,
                   struct m5d_remote remote,
                   uint64_t id,
                   uint64_t flags);

// Fills `piece` from the peer's memory, on a reliable queue pair.
M5D_API
int m5d_read(struct m5d_qp *qp,
             struct m5d_sge piece,
             struct m5d_remote remote,
             uint64_t id,
             uint64_t flags);

// As m5d_read, into up to max_gather pieces.
M5D_API
int m5d_read_list(struct m5d_qp *qp,
                  const struct m5d_sge *pieces,
                  size_t count,
                  struct m5d_remote remote,
                  uint64_t id,
                  uint64_t flags);

// Adds `addend` to the aligned 64-bit word at `remote`, on a reliable queue pair, and puts its old
// value in the 8 bytes of `result`.
M5D_API
int m5d_fetch_add(struct m5d_qp *qp,
                  struct m5d_sge result,
                  struct m5d_remote remote,
                  uint64_t addend,
                  uint64_t id,
                  uint64_t flags);

// As m5d_fetch_add, but sets the word to `desired` if it is `expected`.
M5D_API
int m5d_compare_swap(struct m5d_qp *qp,
                     struct m5d_sge result,
                     struct m5d_remote remote,
                     uint64_t expected,
                     uint64_t desired,
                     uint64_t id,
                     uint64_t flags);

// As m5d_send, on a datagram queue pair.
M5D_API
int m5d_send_to(struct m5d_qp *qp,
                const struct m5d_destination *destination,
                struct m5d_sge piece,
                uint64_t id,
                uint64_t flags);

// As m5d_send_inline, on a datagram queue pair.
M5D_API
int m5d_send_inline_to(struct m5d_qp *qp,
                       const struct m5d_destination *destination,
                       const void *data,
                       size_t length,
                       uint64_t id,
                       uint64_t flags);

// Sends a frame of 18 bytes or more, from its destination's MAC address on, on an Ethernet queue
// pair. The device pads it and adds the CRC. The CPU reads its first bytes at the piece's address.
M5D_API int m5d_send_frame(struct m5d_qp *qp, struct m5d_sge piece, uint64_t id, uint64_t flags);

// As m5d_send_frame, for up to max_inline bytes of any memory, which are copied before it returns.
M5D_API
int m5d_send_frame_inline(struct m5d_qp *qp,
                          const void *data,
                          size_t length,
                          uint64_t id,
                          uint64_t flags);

// Posts a marker whose completion, with `id`, tells that all earlier requests have finished.
M5D_API int m5d_flush(struct m5d_qp *qp, uint64_t id);

// Starts the requests, and shows the device the receives, that were posted with M5D_MORE.
M5D_API int m5d_qp_ring(struct m5d_qp *qp);

// Prepares an m5d_send_inline of 1 to 236 bytes, which is the most that goes out with its doorbell.
// It takes that call's flags but for M5D_MORE.
M5D_API
int m5d_prepare_send(const void *data,
                     size_t length,
                     uint64_t id,
                     uint64_t flags,
                     struct m5d_prepared **out);

// Prepares an m5d_write_inline of 1 to 220 bytes.
M5D_API
int m5d_prepare_write(const void *data,
                      size_t length,
                      struct m5d_remote remote,
                      uint64_t id,
                      uint64_t flags,
                      struct m5d_prepared **out);

// Prepares an m5d_send_inline_to of 1 to 188 bytes.
M5D_API
int m5d_prepare_send_to(const struct m5d_destination *destination,
                        const void *data,
                        size_t length,
                        uint64_t id,
                        uint64_t flags,
                        struct m5d_prepared **out);

// Prepares an m5d_send_frame_inline of up to 226 bytes. With M5D_CHECKSUMS it leaves with valid
// checksums, however it is patched.
M5D_API
int m5d_prepare_frame(const void *data,
                      size_t length,
                      uint64_t id,
                      uint64_t flags,
                      struct m5d_prepared **out);

// The bytes that it carries, to be patched in place, or NULL on failure. The pointer lasts until the
// request is released, and is not aligned. Firing copies the bytes, so they are free at once.
M5D_API
void *m5d_prepared_data(struct m5d_prepared *prepared);

// Has it carry only its first `length` bytes, from 1 to the length that it was prepared with. One that
// makes its WQE a whole 64-byte block shorter is fired as an ordinary post.
M5D_API
int m5d_prepared_set_length(struct m5d_prepared *prepared,
                            size_t length);

// Changes the number that its completions carry.
M5D_API int m5d_prepared_set_id(struct m5d_prepared *prepared, uint64_t id);

// Changes where a prepared write goes.
M5D_API int m5d_prepared_set_remote(struct m5d_prepared *prepared, struct m5d_remote remote);

// Frees it. What has been fired still goes.
M5D_API int m5d_prepared_release(struct m5d_prepared *prepared);

// Does now the part of the next m5d_fire that does not depend on the request: finding room, and
// working out the slot and the doorbell. Call it while there is nothing to do. Polls and receives go
// on meanwhile; any other post undoes it.
M5D_API
int m5d_qp_set_trigger(struct m5d_qp *qp);

// Posts `prepared` as it stands now, and rings its doorbell. It needs no trigger, but is quicker with one.
M5D_API
int m5d_fire(struct m5d_qp *qp,
             const struct m5d_prepared *prepared);

// Posts `piece` for one message, which yields a completion with `id`. The only flag is M5D_MORE. A
// datagram needs M5D_DATAGRAM_HEADER_BYTES more room than its message. On a queue pair with a shared
// queue, the receive goes there.
M5D_API
int m5d_receive(struct m5d_qp *qp,
                struct m5d_sge piece,
                uint64_t id,
                uint64_t flags);

// As m5d_receive, for one message into up to max_scatter pieces.
M5D_API
int m5d_receive_list(struct m5d_qp *qp,
                     const struct m5d_sge *pieces,
                     size_t count,
                     uint64_t id,
                     uint64_t flags);

// As m5d_receive, on a shared queue.
M5D_API int m5d_srq_receive(struct m5d_srq *srq, struct m5d_sge piece, uint64_t id, uint64_t flags);

// As m5d_receive_list, on a shared queue.
M5D_API
int m5d_srq_receive_list(struct m5d_srq *srq,
                         const struct m5d_sge *pieces,
                         size_t count,
                         uint64_t id,
                         uint64_t flags);

// Shows the device the receives that were posted with M5D_MORE.
M5D_API int m5d_srq_ring(struct m5d_srq *srq);

// Takes up to `capacity` finished requests, oldest first. Returns how many, or a code. It never
// blocks. A request that failed is one of them; unless it was only flushed, m5d_last_error tells more.
M5D_API
int m5d_poll(const struct m5d_cq *cq,
             struct m5d_completion *completions,
             int capacity);

// Makes a shared receive queue that completes on `cq`, for `depth` receives of up to `max_scatter`
// pieces. A zero takes the default: 511 receives, of one piece.
M5D_API
int m5d_srq_create(struct m5d_cq *cq,
                   uint32_t depth,
                   uint32_t max_scatter,
                   struct m5d_srq **out);

// Gives up the handle. The queue lives on, with its receives, while a queue pair uses it.
M5D_API int m5d_srq_release(struct m5d_srq *srq);

// Asks for one IBV_EVENT_SRQ_LIMIT_REACHED, when fewer than `limit` receives are left.
M5D_API int m5d_srq_set_limit(struct m5d_srq *srq, uint32_t limit);

// Makes the destination of what a peer's m5d_qp_endpoint wrote, as `qp` reaches it.
M5D_API
int m5d_destination_create(struct m5d_qp *qp,
                           const void *endpoint,
                           size_t length,
                           struct m5d_destination **out);

// Makes the destination of a datagram's sender, which is taken to have the Q_Key of `qp`. `header` is
// the first M5D_DATAGRAM_HEADER_BYTES of the receive that yielded `completion`.
M5D_API
int m5d_destination_reply(struct m5d_qp *qp,
                          const struct m5d_completion *completion,
                          const void *header,
                          struct m5d_destination **out);

// Makes the destination of every queue pair that is attached to `group` and has the Q_Key of `qp`.
M5D_API
int m5d_destination_multicast(struct m5d_qp *qp,
                              const struct m5d_multicast_group *group,
                              struct m5d_destination **out);

// Gives up the handle. Datagrams that are under way to it, and prepared ones, still go.
M5D_API int m5d_destination_release(struct m5d_destination *destination);

// Starts to receive the datagrams of `group`, until it is detached or the queue pair released.
M5D_API int m5d_qp_attach_multicast(struct m5d_qp *qp, const struct m5d_multicast_group *group);

// Stops receiving the datagrams of `group`.
M5D_API int m5d_qp_detach_multicast(struct m5d_qp *qp, const struct m5d_multicast_group *group);

// Opens an interface by its name ("eth0"), by one of its IP addresses, or by its RDMA device
// ("mlx5_0", or with a port "mlx5_0:2"). Make its workers and regions on m5d_interface_device.
M5D_API int m5d_interface_open(const char *name, struct m5d_interface **out);

// The interface on a `port` of a device that is already open.
M5D_API
int m5d_interface_on_port(const struct m5d_device *device,
                          uint32_t port,
                          struct m5d_interface **out);

// Gives a new handle to the interface's device.
M5D_API int m5d_interface_device(const struct m5d_interface *interface, struct m5d_device **out);

// Fills `info`.
M5D_API
int m5d_interface_query(const struct m5d_interface *interface,
                        struct m5d_interface_info *info);

// Gives up the handle. What was made from it carries on.
M5D_API int m5d_interface_release(struct m5d_interface *interface);

// Makes a receiver on `interface`, whose device `worker` was made on. `options` may be NULL. It gets
// no frame until it has a rule or a subscription.
M5D_API
int m5d_receiver_create(const struct m5d_worker *worker,
                        const struct m5d_interface *interface,
                        const struct m5d_receiver_options *options,
                        struct m5d_receiver **out);

// Gives up the handle, and with it the latest frame. Its flows steer on until they are released.
M5D_API int m5d_receiver_release(struct m5d_receiver *receiver);

// Brings the UDP datagrams for `address`, such as "239.1.1.1:5000", here, tagged or not. For a
// multicast group it also has the kernel join, so that the switch sends them.
M5D_API
int m5d_receiver_subscribe(const struct m5d_receiver *receiver,
                           const char *address,
                           struct m5d_flow **out);

// Steers the frames that match `rule` here. They then no longer reach the kernel.
M5D_API
int m5d_receiver_attach(const struct m5d_receiver *receiver,
                        const struct m5d_rule *rule,
                        struct m5d_flow **out);

// Detaches the rule, or ends the subscription.
M5D_API int m5d_flow_release(struct m5d_flow *flow);

// Lends the next frame. Returns 1, or 0 if none has come, or a code. It never blocks.
M5D_API int m5d_receiver_poll(struct m5d_receiver *receiver, struct m5d_frame *frame);

// Sleeps until there is something to poll. Returns 1, or 0 once `timeout_ns` has passed, or a code.
M5D_API int m5d_receiver_wait(const struct m5d_receiver *receiver, uint64_t timeout_ns);

// As m5d_cq_arm.
M5D_API int m5d_receiver_arm(const struct m5d_receiver *receiver);

// As m5d_cq_fd.
M5D_API int m5d_receiver_fd(const struct m5d_receiver *receiver);

// Fills `info`. It reads a file, so keep it off the hot path.
M5D_API int m5d_receiver_query(const struct m5d_receiver *receiver, struct m5d_receiver_info *info);

// Makes the route from `source_port` of `interface` to `destination`, such as "192.0.2.7:6000".
// `options` may be NULL.
M5D_API
int m5d_udp_route_create(const struct m5d_interface *interface,
                         uint32_t source_port,
                         const char *destination,
                         const struct m5d_udp_route_options *options,
                         struct m5d_udp_route **out);

// Frees it.
M5D_API int m5d_udp_route_release(struct m5d_udp_route *route);

// Returns where in a frame the payload begins, which is 42 or with a VLAN tag 46, or a code.
M5D_API int m5d_udp_route_header_length(const struct m5d_udp_route *route);

// Writes the headers at the start of a `frame` of `length` bytes in all, whose other bytes are the
// payload. Send or prepare it with M5D_CHECKSUMS.
M5D_API
int m5d_udp_route_write_headers(const struct m5d_udp_route *route,
                                void *frame,
                                size_t length);

// Sends a copy of `data` as one datagram, on an Ethernet queue pair. The whole frame must fit in
// max_inline. It yields no completion unless it fails.
M5D_API
int m5d_send_udp(struct m5d_qp *qp,
                 const struct m5d_udp_route *route,
                 const void *data,
                 size_t length);

// Finds the datagram in a frame, behind any VLAN tags and IPv4 options. Returns 1, or a code, or 0 for
// another protocol, a fragment, an IPv6 extension header, or lengths that disagree.
M5D_API
int m5d_udp_parse(const void *frame,
                  size_t length,
                  struct m5d_udp_datagram *datagram);

// Makes a device over the program's `context`, with the protection domain `pd`, which is not a parent
// domain, or with NULL one of its own.
//
// Adopting only borrows. The program still destroys each of its objects, after it has released the
// handle that adopted it and all that was made from that.
M5D_API
int m5d_device_adopt(struct ibv_context *context,
                     struct ibv_pd *pd,
                     struct m5d_device **out);

// Makes a region over one that the program registered, on the device's protection domain, with the
// m5d_access bits `access`. Only m5d_region_export needs this: a post takes the keys as they are.
M5D_API
int m5d_region_adopt(const struct m5d_device *device,
                     struct ibv_mr *mr,
                     uint32_t access,
                     struct m5d_region **out);

// Drives an RC, UC, UD, XRC sending or raw Ethernet queue pair that the program made and has not
// posted to, in any state, with its completion queues and its shared receive queue. The m5d_ibv_ calls
// then serve those objects, and the native calls serve `*out`. After a refusal, verbs still does.
//
// With a NULL `worker`, queue pairs that share a completion queue share a worker, and each other gets
// its own. `flags` has bits of m5d_adopt_flag.
//
// Until it is released:
// - every queue pair on those completion queues is adopted before it is posted to;
// - nothing posts to, polls, arms or resizes them through verbs, nor destroys them;
// - ibv_modify_qp and rdma_cm may connect it, but only m5d_qp_reset resets it;
// - unless scatter-to-CQE is off, the CPU may write where its receives, reads and atomics point.
M5D_API
int m5d_qp_adopt(struct m5d_worker *worker,
                 struct ibv_qp *qp,
                 uint32_t flags,
                 struct m5d_qp **out);

// Drives a completion queue that the program made and has not used, or gives another handle to one that
// the engine drives. Native posts get half of its entries. `worker` is as for m5d_qp_adopt.
M5D_API
int m5d_cq_adopt(struct m5d_worker *worker,
                 struct ibv_cq *cq,
                 struct m5d_cq **out);

// Drives a basic shared receive queue that the program made and has not posted to, or gives another
// handle to one that the engine drives. All its queue pairs complete their receives on `cq`. It cannot
// be adopted twice, so keep this handle if it is posted to before, or between, its queue pairs.
M5D_API
int m5d_srq_adopt(struct m5d_cq *cq,
                  struct ibv_srq *srq,
                  struct m5d_srq **out);

// The device's context, or NULL on failure. Like the next five, it lasts as long as the handle, is not
// to be destroyed, and serves the calls of verbs that leave the rings alone, and the m5d_ibv_ calls.
M5D_API
struct ibv_context *m5d_device_ibv_context(const struct m5d_device *device);

// The device's protection domain, or NULL on failure.
M5D_API struct ibv_pd *m5d_device_ibv_pd(const struct m5d_device *device);

// The region as verbs has it, or NULL on failure.
M5D_API struct ibv_mr *m5d_region_ibv_mr(const struct m5d_region *region);

// The completion queue as verbs has it, or NULL on failure.
M5D_API struct ibv_cq *m5d_cq_ibv_cq(const struct m5d_cq *cq);

// The shared receive queue as verbs has it, or NULL on failure.
M5D_API struct ibv_srq *m5d_srq_ibv_srq(const struct m5d_srq *srq);

// The queue pair as verbs has it, or NULL on failure.
M5D_API struct ibv_qp *m5d_qp_ibv_qp(const struct m5d_qp *qp);

// As ibv_post_send. Returns 0, or an errno with `*bad_wr` set to the first request that was not
// posted. Here and in the next two calls `bad_wr` may be NULL.
M5D_API
int m5d_ibv_post_send(struct ibv_qp *qp,
                      struct ibv_send_wr *wr,
                      struct ibv_send_wr **bad_wr);

// As ibv_post_recv.
M5D_API
int m5d_ibv_post_recv(struct ibv_qp *qp,
                      struct ibv_recv_wr *wr,
                      struct ibv_recv_wr **bad_wr);

// As ibv_post_srq_recv.
M5D_API
int m5d_ibv_post_srq_recv(struct ibv_srq *srq,
                          struct ibv_recv_wr *wr,
                          struct ibv_recv_wr **bad_wr);

// As ibv_poll_cq. Returns how many completions it wrote, or a negative errno.
M5D_API int m5d_ibv_poll_cq(struct ibv_cq *cq, int num_entries, struct ibv_wc *wc);

// As ibv_req_notify_cq. Returns 0 or an errno.
M5D_API int m5d_ibv_req_notify_cq(struct ibv_cq *cq, int solicited_only);

// As ibv_get_cq_event. Returns 0, or -1 with errno set. It counts as a use of the completion queue that
// it gives, whose events are still acknowledged with ibv_ack_cq_events.
M5D_API
int m5d_ibv_get_cq_event(struct ibv_comp_channel *channel,
                         struct ibv_cq **cq,
                         void **cq_context);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// The flags of a send or write that carries the 32-bit `value` to the peer's completion.
#define M5D_IMMEDIATE(value) (M5D_HAS_IMMEDIATE | (UINT64_C(0xffffffff) & (value)) << 32)

// The `length` bytes at `start`, in the region whose local key is `key`.
static inline m5d_sge m5d_sge_of(const void *start, uint32_t length, uint32_t key)
{
#ifdef __cplusplus
    return m5d_sge{reinterpret_cast<uintptr_t>(start), length, key};
#else
    return (m5d_sge){(uintptr_t)start, length, key};
#endif
}

// The place at `address` of a peer, in the region whose remote key is `key`.
static inline m5d_remote m5d_remote_at(uint64_t address, uint32_t key)
{
    m5d_remote remote = {address, key, 0};
    return remote;
}

#endif  // MLX5_DIRECT_H
