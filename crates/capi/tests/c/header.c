/* The header stands alone, can be included twice, and its macros are warning-free. */
#include <mlx5_direct.h>
#include <mlx5_direct.h>

int notify(m5d_qp *qp, const char *text, uint32_t key, uint32_t number);

int notify(m5d_qp *qp, const char *text, uint32_t key, uint32_t number)
{
	int code = m5d_write(qp, m5d_sge_of(text, 4, key), m5d_remote_at(4096, key), 0,
			     M5D_SIGNALED | M5D_MORE | M5D_IMMEDIATE(number));
	return code == M5D_E_FULL ? m5d_send_inline(qp, text, 4, 0, M5D_IMMEDIATE(7)) : code;
}
