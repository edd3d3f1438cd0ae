/* What a peer written in C offers to the benchmarks. `src/peer.rs` mirrors it. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))

enum { ROUND = 256, BATCH = 32, PAYLOAD = 8, ODD_PAYLOAD = 7, LONG_PAYLOAD = 64 };
/* The last long write of a round runs this many words past it. */
enum { OVERHANG = LONG_PAYLOAD / 8 - 1 };

struct rig;
typedef void stage(struct rig *);

/* One round is `before`, `measured` and `after`, which checks that the work was done. */
struct operation {
	const char *name;
	stage *before, *measured, *after;
};

struct peer {
	/* `step` lets the soft NIC work, and gives zero once it has nothing to do. */
	struct rig *(*open)(const char *device, size_t (*step)(void));
	stage *close;
	/* Ends with a null name. */
	const struct operation *operations;
};

/* A peer that did not do its work has no figure to give. */
#define REQUIRE(condition)                                                                   \
	do {                                                                                 \
		if (!(condition)) {                                                          \
			fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
			exit(1);                                                             \
		}                                                                            \
	} while (0)

static inline void nothing(struct rig *rig) { (void)rig; }

/* Each word of a round holds the first `length` bytes of `pattern`, and is cleared for the next. */
static inline void check_words(uint64_t *words, uint64_t pattern, int length)
{
	for (int i = 0; i < ROUND; i++) {
		REQUIRE(words[i] == (pattern & UINT64_MAX >> (64 - 8 * length)));
		words[i] = 0;
	}
}

static inline void check_long_writes(uint64_t *words, uint64_t pattern)
{
	REQUIRE(words[ROUND + OVERHANG - 1] == pattern);
	words[ROUND + OVERHANG - 1] = 0;
	check_words(words, pattern, PAYLOAD);
}
