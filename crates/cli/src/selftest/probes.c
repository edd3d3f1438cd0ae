/*
 * Does to an mlx5 device what the engine never would, to see how it reacts. Each probe has one RC
 * queue pair that is connected to itself, and gives a negative number if it cannot get an answer.
 */
#include <endian.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#define full_barrier() __asm__ volatile("mfence" ::: "memory")
#else
#define full_barrier() __asm__ volatile("dsb sy" ::: "memory")
#endif

/* Two blocks of the ring: control, remote address, and inline data after its length. */
enum { WQE_WORDS = 16, INLINE_BYTES = 8 * WQE_WORDS - 16 - 16 - 4 };

struct question {
    const char *device;
    int timeout_ms;
    uint8_t port;
    uint8_t gid_index;
    const char *failed_step;
    int error;
};

struct rig {
    struct question *question;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct mlx5dv_qp qp_layout;
    struct mlx5dv_cq cq_layout;
    uint32_t consumed;
    struct {
        uint64_t word, fetched;
        uint8_t written[INLINE_BYTES];
    } memory;
};

static int fail(struct rig *rig, const char *step, int error)
{
    rig->question->failed_step = step;
    rig->question->error = error;
    return -1;
}

/* For calls that give an object and set errno, and for those that give an error number. */
#define MAKE(field, call, ...)                       \
    do {                                             \
        if (!(rig->field = call(__VA_ARGS__)))       \
            return fail(rig, #call, errno);          \
    } while (0)
#define CALL(call, ...)                              \
    do {                                             \
        int code = call(__VA_ARGS__);                \
        if (code)                                    \
            return fail(rig, #call, code < 0 ? errno : code); \
    } while (0)

static struct ibv_context *open_device(const char *name)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_context *context = NULL;

    errno = ENODEV;
    for (int i = 0; list && list[i]; i++)
        if (!strcmp(ibv_get_device_name(list[i]), name))
            context = ibv_open_device(list[i]);
    if (list)
        ibv_free_device_list(list);
    return context;
}

static int connect_to_itself(struct rig *rig)
{
    const struct question *question = rig->question;
    struct ibv_port_attr port;
    union ibv_gid gid;

    CALL(ibv_query_port, rig->context, question->port, &port);
    CALL(ibv_query_gid, rig->context, question->port, question->gid_index, &gid);
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = question->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
        .path_mtu = port.active_mtu,
        .dest_qp_num = rig->qp->qp_num,
        .max_dest_rd_atomic = 1,
        .max_rd_atomic = 1,
        .min_rnr_timer = 12,
        .timeout = 14,
        .retry_cnt = 7,
        .ah_attr = {
            .port_num = question->port,
            .dlid = port.lid,
            .is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET ||
                         (port.flags & IBV_QPF_GRH_REQUIRED),
            .grh = { .dgid = gid, .sgid_index = question->gid_index, .hop_limit = 1 },
        },
    };
    CALL(ibv_modify_qp, rig->qp, &attr,
         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    attr.qp_state = IBV_QPS_RTR;
    CALL(ibv_modify_qp, rig->qp, &attr,
         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    attr.qp_state = IBV_QPS_RTS;
    CALL(ibv_modify_qp, rig->qp, &attr,
         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC);
    return 0;
}

static int set_up(struct rig *rig)
{
    MAKE(context, open_device, rig->question->device);
    MAKE(pd, ibv_alloc_pd, rig->context);
    MAKE(mr, ibv_reg_mr, rig->pd, &rig->memory, sizeof rig->memory,
         IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    MAKE(channel, ibv_create_comp_channel, rig->context);
    MAKE(cq, ibv_create_cq, rig->context, 63, NULL, rig->channel, 0);
    /* With sq_sig_all the kernel turns on replies inside the CQE. */
    struct ibv_qp_init_attr init = {
        .send_cq = rig->cq,
        .recv_cq = rig->cq,
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
        .cap = { .max_send_wr = 64, .max_send_sge = 1, .max_inline_data = INLINE_BYTES },
    };
    /* The context has no other queue pair, so nothing shares the BlueFlame register. */
    MAKE(qp, ibv_create_qp, rig->pd, &init);
    struct mlx5dv_obj objects = {
        .qp = { rig->qp, &rig->qp_layout },
        .cq = { rig->cq, &rig->cq_layout },
    };
    CALL(mlx5dv_init_obj, &objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ);
    return connect_to_itself(rig);
}

static int run(struct question *question, int (*probe)(struct rig *))
{
    struct rig rig = { .question = question };
    int answer = set_up(&rig) ? -1 : probe(&rig);

    if (rig.qp)
        ibv_destroy_qp(rig.qp);
    if (rig.cq)
        ibv_destroy_cq(rig.cq);
    if (rig.channel)
        ibv_destroy_comp_channel(rig.channel);
    if (rig.mr)
        ibv_dereg_mr(rig.mr);
    if (rig.pd)
        ibv_dealloc_pd(rig.pd);
    if (rig.context)
        ibv_close_device(rig.context);
    return answer;
}

/* The next CQE if it has come. No probe goes round the ring, so its owner bit is of no interest. */
static struct mlx5_cqe64 *peek(struct rig *rig)
{
    char *end = (char *)rig->cq_layout.buf + (rig->consumed + 1) * rig->cq_layout.cqe_size;
    struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)end - 1;
    uint8_t opcode = *(volatile uint8_t *)&cqe->op_own >> 4;

    full_barrier();
    return opcode == MLX5_CQE_INVALID ? NULL : cqe;
}

static struct mlx5_cqe64 *await_success(struct rig *rig)
{
    struct mlx5_cqe64 *cqe;

    for (int waited = 0; !(cqe = peek(rig)) && waited < rig->question->timeout_ms; waited++)
        usleep(1000);
    if (!cqe || mlx5dv_get_cqe_opcode(cqe) != MLX5_CQE_REQ) {
        fail(rig, "a request", cqe ? EIO : ETIMEDOUT);
        return NULL;
    }
    rig->cq_layout.dbrec[0] = htobe32(++rig->consumed);
    return cqe;
}

/* Splits the copy after each word in turn, and gives how many times. */
static int split_blueflame(struct rig *rig)
{
    const struct mlx5dv_qp *layout = &rig->qp_layout;

    if (layout->bf.size < 8 * WQE_WORDS)
        return 0;
    for (int split = 1; split < WQE_WORDS; split++) {
        uint16_t index = 2 * (split - 1);
        uint8_t *wqe = (uint8_t *)layout->sq.buf + index * MLX5_SEND_WQE_BB;
        struct mlx5_wqe_raddr_seg remote = {
            .raddr = htobe64((uintptr_t)rig->memory.written),
            .rkey = htobe32(rig->mr->rkey),
        };
        uint32_t length = htobe32(INLINE_BYTES | MLX5_INLINE_SEG);
        uint8_t *payload = wqe + 8 * WQE_WORDS - INLINE_BYTES;
        uint64_t words[WQE_WORDS];

        memset(wqe, 0, sizeof words);
        mlx5dv_set_ctrl_seg((void *)wqe, index, MLX5_OPCODE_RDMA_WRITE, 0, rig->qp->qp_num,
                            MLX5_WQE_CTRL_CQ_UPDATE, WQE_WORDS / 2, 0, 0);
        memcpy(wqe + 16, &remote, sizeof remote);
        memcpy(wqe + 32, &length, sizeof length);
        for (int i = 0; i < INLINE_BYTES; i++)
            payload[i] = 17 * split + i;
        memcpy(words, wqe, sizeof words);
        full_barrier();
        layout->dbrec[MLX5_SND_DBR] = htobe32(index + 2);
        full_barrier();

        volatile uint64_t *half = (void *)((char *)layout->bf.reg + (split - 1) % 2 * layout->bf.size);
        for (int i = 0; i < WQE_WORDS; i++) {
            if (i == split) {
                full_barrier();
                usleep(200);
            }
            half[i] = words[i];
        }
        full_barrier();

        struct mlx5_cqe64 *cqe = await_success(rig);
        if (!cqe)
            return -1;
        if (be16toh(cqe->wqe_counter) != index || memcmp(rig->memory.written, payload, INLINE_BYTES))
            return fail(rig, "the check of a split copy's data", EBADMSG);
    }
    usleep(10000);
    return peek(rig) ? fail(rig, "the check that each copy ran once", EBADMSG) : WQE_WORDS - 1;
}

static struct mlx5_cqe64 *post_and_await(struct rig *rig, struct ibv_send_wr *request)
{
    struct ibv_send_wr *refused;
    int code = ibv_post_send(rig->qp, request, &refused);

    if (!code)
        return await_success(rig);
    fail(rig, "ibv_post_send", code);
    return NULL;
}

/* Arms with `number`, completes a request, and tells whether an event came within the time. */
static int wakes(struct rig *rig, uint32_t number, int patience_ms)
{
    uint32_t word = number << 28 | MLX5_CQ_DB_REQ_NOT | rig->consumed;
    struct ibv_send_wr empty_write = { .opcode = IBV_WR_RDMA_WRITE };
    struct pollfd channel = { .fd = rig->channel->fd, .events = POLLIN };
    struct ibv_cq *cq;
    void *unused;

    rig->cq_layout.dbrec[1] = htobe32(word);
    full_barrier();
    *(volatile uint64_t *)((char *)rig->cq_layout.cq_uar + MLX5_CQ_DOORBELL) =
        htobe64((uint64_t)word << 32 | rig->cq_layout.cqn);
    full_barrier();
    if (!post_and_await(rig, &empty_write))
        return -1;
    if (poll(&channel, 1, patience_ms) != 1)
        return 0;
    CALL(ibv_get_cq_event, rig->channel, &cq, &unused);
    ibv_ack_cq_events(cq, 1);
    return 1;
}

/* Gives whether arming again with a number that has had its event works. */
static int stale_arming(struct rig *rig)
{
    int first = wakes(rig, 0, rig->question->timeout_ms);
    if (first <= 0)
        return first ? -1 : fail(rig, "the first arming", ETIMEDOUT);
    int stale = wakes(rig, 0, 200);
    if (stale)
        return stale;
    int fresh = wakes(rig, 1, rig->question->timeout_ms);
    if (fresh <= 0)
        return fresh ? -1 : fail(rig, "the arming after a stale one", ETIMEDOUT);
    return 0;
}

/* Gives 0 if the reply is not in the CQE, 1 if it is there in host order, and 2 if big-endian. */
static int atomic_in_cqe(struct rig *rig)
{
    const uint64_t old = 0x0102030405060708;
    struct ibv_sge result = { (uintptr_t)&rig->memory.fetched, 8, rig->mr->lkey };
    struct ibv_send_wr add_nothing = {
        .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
        .sg_list = &result,
        .num_sge = 1,
        .wr.atomic = { .remote_addr = (uintptr_t)&rig->memory.word, .rkey = rig->mr->rkey },
    };
    uint64_t reply;

    rig->memory.word = old;
    struct mlx5_cqe64 *cqe = post_and_await(rig, &add_nothing);
    if (!cqe)
        return -1;
    if (!(cqe->op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64)))
        return 0;
    memcpy(&reply, cqe->op_own & MLX5_INLINE_SCATTER_32 ? cqe : cqe - 1, sizeof reply);
    if (reply != old && be64toh(reply) != old)
        return fail(rig, "the check of the reply", EBADMSG);
    return reply == old ? 1 : 2;
}

int probe_split_blueflame(struct question *question)
{
    return run(question, split_blueflame);
}

int probe_stale_arming(struct question *question)
{
    return run(question, stale_arming);
}

int probe_atomic_in_cqe(struct question *question)
{
    return run(question, atomic_in_cqe);
}
