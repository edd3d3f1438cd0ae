// Preloaded into a stock verbs program, this adopts each queue pair that the program makes, and sends
// its posts and polls to the look-alikes.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <mlx5_direct.h>
#include <stdio.h>
#include <stdlib.h>

#define STOCK(name) ((__typeof__(&name))(uintptr_t)dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))

static m5d_qp *adopted[64];
static size_t adopted_count;
static unsigned long completions;

static int count_completions(struct ibv_cq *cq, int most, struct ibv_wc *wc)
{
    int taken = m5d_ibv_poll_cq(cq, most, wc);
    completions += taken > 0 ? (unsigned long)taken : 0;
    return taken;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    struct ibv_qp *qp = STOCK(ibv_create_qp)(pd, attributes);
    if (adopted_count == sizeof adopted / sizeof *adopted ||
        m5d_qp_adopt(NULL, qp, 0, &adopted[adopted_count++]) != M5D_OK) {
        fprintf(stderr, "not adopted: %s\n", m5d_last_error());
        exit(1);
    }
    struct ibv_context_ops *calls = &qp->context->ops;
    calls->post_send = m5d_ibv_post_send;
    calls->post_recv = m5d_ibv_post_recv;
    calls->post_srq_recv = m5d_ibv_post_srq_recv;
    calls->poll_cq = count_completions;
    calls->req_notify_cq = m5d_ibv_req_notify_cq;
    return qp;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context)
{
    // The look-alike calls this in turn.
    static int is_inside;
    if (is_inside)
        return STOCK(ibv_get_cq_event)(channel, cq, context);
    is_inside = 1;
    int result = m5d_ibv_get_cq_event(channel, cq, context);
    is_inside = 0;
    return result;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    for (size_t index = 0; index < adopted_count; index++) {
        if (adopted[index] != NULL && m5d_qp_ibv_qp(adopted[index]) == qp) {
            m5d_qp_release(adopted[index]);
            adopted[index] = NULL;
        }
    }
    return STOCK(ibv_destroy_qp)(qp);
}

__attribute__((destructor)) static void report(void)
{
    printf("the engine gave %lu completions\n", completions);
}
