// Copies runs of token ids into packed sequences, with their labels and positions, and checks the ids on the way.
// `CausalLanguage.pack` in headrace/tasks/clm.py does the same in NumPy.
#include "kernel.h"

enum { IGNORED = -100, PREFETCHED_RUNS = 2, PREFETCHED_BYTES = 512 };

// A run takes counts[i] ids from starts[i] of its row, and the end token for any that lie past the row's length.
// `most` is the largest `Stored`. As `Unsigned`, which is as wide, a negative id is too large.
#define DEFINE_PACK_TOKENS(stored, Unsigned, most)                                                                    \
    EXPORT void pack_##stored(int64_t count, const stored##_t *const *rows, const int64_t *lengths,                   \
                              const int64_t *starts, const int64_t *counts, const int64_t *targets,                   \
                              int64_t largest_id, int64_t eos_id, int32_t *all_ids, int32_t *all_labels,              \
                              int32_t *all_positions, bool *is_outside) {                                             \
        Unsigned largest = largest_id < most ? largest_id : most;                                                     \
        for (int64_t i = 0; i < count; i++) {                                                                         \
            if (i + PREFETCHED_RUNS < count) prefetch((const uint8_t *)rows[i + PREFETCHED_RUNS], PREFETCHED_BYTES);  \
            int64_t length = counts[i], left = lengths[i] > starts[i] ? lengths[i] - starts[i] : 0;                   \
            int64_t copied = left < length ? left : length;                                                           \
            const stored##_t *restrict row = copied ? rows[i] + starts[i] : NULL;                                     \
            int32_t *restrict ids = all_ids + targets[i], *restrict labels = all_labels + targets[i];                 \
            int32_t *restrict positions = all_positions + targets[i];                                                 \
            Unsigned outside = 0;                                                                                     \
            for (int64_t x = 0; x < copied; x++) {                                                                    \
                outside |= (Unsigned)row[x] > largest;                                                                \
                ids[x] = labels[x] = (int32_t)row[x];                                                                 \
            }                                                                                                         \
            for (int64_t x = copied; x < length; x++) ids[x] = labels[x] = (int32_t)eos_id;                           \
            for (int32_t x = 0; x < length; x++) positions[x] = x;                                                    \
            if (length) labels[0] = IGNORED;                                                                          \
            is_outside[i] = outside;                                                                                  \
        }                                                                                                             \
    }

DEFINE_PACK_TOKENS(int16, uint16_t, INT16_MAX)
DEFINE_PACK_TOKENS(uint16, uint16_t, UINT16_MAX)
DEFINE_PACK_TOKENS(int32, uint32_t, INT32_MAX)
DEFINE_PACK_TOKENS(uint32, uint32_t, UINT32_MAX)
DEFINE_PACK_TOKENS(int64, uint64_t, INT64_MAX)
