#include <stddef.h>

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

/* The engine writes the WQE and CQE formats by hand. Its tests hold them to what the C compiler
 * makes of the header, since bindgen gets the size of a packed segment wrong. */
#define OFFSET(name, type, field) static const size_t C_##name = offsetof(struct type, field)
#define SIZE(name, type) static const size_t C_##name = sizeof(struct type)
#define VALUE(name) static const size_t C_##name = MLX5_##name

SIZE(CONTROL_SIZE, mlx5_wqe_ctrl_seg);
OFFSET(CONTROL_OPCODE, mlx5_wqe_ctrl_seg, opmod_idx_opcode);
OFFSET(CONTROL_QPN, mlx5_wqe_ctrl_seg, qpn_ds);
OFFSET(CONTROL_FLAGS, mlx5_wqe_ctrl_seg, fm_ce_se);
OFFSET(CONTROL_IMMEDIATE, mlx5_wqe_ctrl_seg, imm);
OFFSET(DATA_COUNT, mlx5_wqe_data_seg, byte_count);
OFFSET(DATA_KEY, mlx5_wqe_data_seg, lkey);
OFFSET(DATA_ADDRESS, mlx5_wqe_data_seg, addr);
OFFSET(REMOTE_ADDRESS, mlx5_wqe_raddr_seg, raddr);
OFFSET(REMOTE_KEY, mlx5_wqe_raddr_seg, rkey);
OFFSET(ATOMIC_OPERAND, mlx5_wqe_atomic_seg, swap_add);
OFFSET(ATOMIC_COMPARE, mlx5_wqe_atomic_seg, compare);
SIZE(VECTOR_SIZE, mlx5_wqe_av);
OFFSET(VECTOR_QPN, mlx5_wqe_av, dqp_dct);
OFFSET(SRQ_NEXT, mlx5_wqe_srq_next_seg, next_wqe_index);

SIZE(CQE_SIZE, mlx5_cqe64);
OFFSET(CQE_LID, mlx5_cqe64, slid);
OFFSET(CQE_SOURCE, mlx5_cqe64, flags_rqpn);
OFFSET(CQE_IMMEDIATE, mlx5_cqe64, imm_inval_pkey);
OFFSET(CQE_BYTE_COUNT, mlx5_cqe64, byte_cnt);
OFFSET(CQE_TIMESTAMP, mlx5_cqe64, timestamp);
OFFSET(CQE_QPN, mlx5_cqe64, sop_drop_qpn);
OFFSET(CQE_COUNTER, mlx5_cqe64, wqe_counter);
OFFSET(CQE_OP_OWN, mlx5_cqe64, op_own);
OFFSET(CQE_VENDOR_SYNDROME, mlx5_err_cqe, vendor_err_synd);
OFFSET(CQE_SYNDROME, mlx5_err_cqe, syndrome);

VALUE(INVALID_LKEY);
VALUE(INLINE_SEG);
VALUE(EXTENDED_UD_AV);
VALUE(CQ_DOORBELL);
