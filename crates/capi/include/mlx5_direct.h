#ifndef MLX5_DIRECT_H
#define MLX5_DIRECT_H

#include <stdint.h>

#define M5D_API_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

uint32_t m5d_api_version(void);

#ifdef __cplusplus
}
#endif

#endif
