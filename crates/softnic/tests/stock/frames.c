/* Raw Ethernet with nothing but libibverbs.
 *
 *   frames send PORT COUNT      sends numbered UDP frames, and lets the card fill in the checksums
 *   frames receive PORT COUNT   prints "ready", and then the payload of each frame for PORT
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

enum { SLOTS = 64, SLOT = 2048, HEADERS = 42, PAYLOAD = 20 };

static unsigned char slots[SLOTS][SLOT];
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;

static void open_queue(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd && (mr = ibv_reg_mr(pd, slots, sizeof slots, IBV_ACCESS_LOCAL_WRITE)));
    CHECK(cq = ibv_create_cq(context, SLOTS, NULL, NULL, 0));
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET, .cap = {1, SLOTS, 1, 1},
    };
    CHECK(qp = ibv_create_qp(pd, &init));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT));
    for (attr.qp_state = IBV_QPS_RTR; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
}

static struct ibv_wc completion(void) {
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc)) {}
    CHECK(wc.status == IBV_WC_SUCCESS);
    return wc;
}

static void send_frames(int port, int count) {
    const unsigned char headers[HEADERS] = {
        1, 0, 0x5e, 1, 2, 3, 2, 0, 0, 0, 0, 1, 8, 0,
        0x45, 0, 0, 28 + PAYLOAD, 0, 0, 0, 0, 1, 17, 0, 0, 192, 0, 2, 1, 239, 1, 2, 3,
        0, 9, port >> 8, port & 0xff, 0, 8 + PAYLOAD, 0xff, 0xff,
    };
    memcpy(slots[0], headers, HEADERS);
    for (int number = 0; number < count; number++) {
        snprintf((char *)slots[0] + HEADERS, PAYLOAD, "frame %d", number);
        struct ibv_sge sge = {(uintptr_t)slots[0], HEADERS + PAYLOAD, mr->lkey};
        struct ibv_send_wr *bad, wr = {
            .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
            .send_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM,
        };
        CHECK(!ibv_post_send(qp, &wr, &bad));
        completion();
    }
}

static void post_receive(int slot) {
    struct ibv_sge sge = {(uintptr_t)slots[slot], SLOT, mr->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1};
    CHECK(!ibv_post_recv(qp, &wr, &bad));
}

static void receive_frames(int port, int count) {
    struct {
        struct ibv_flow_attr attr;
        struct ibv_flow_spec_tcp_udp udp;
    } rule = {
        {.type = IBV_FLOW_ATTR_NORMAL, .size = sizeof rule, .num_of_specs = 1, .port = 1},
        {IBV_FLOW_SPEC_UDP, sizeof rule.udp, .val.dst_port = htons(port), .mask.dst_port = 0xffff},
    };
    CHECK(ibv_create_flow(qp, &rule.attr));
    for (int slot = 0; slot < SLOTS; slot++)
        post_receive(slot);
    puts("ready");
    fflush(stdout);
    while (count--) {
        struct ibv_wc wc = completion();
        CHECK(wc.wc_flags & IBV_WC_IP_CSUM_OK);
        printf("%.*s\n", (int)wc.byte_len - HEADERS, slots[wc.wr_id] + HEADERS);
        post_receive(wc.wr_id);
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    open_queue();
    (strcmp(argv[1], "send") ? receive_frames : send_frames)(atoi(argv[2]), atoi(argv[3]));
    return 0;
}
