// Makes padded token ids and their attention mask, and checks the ids while each row is in the processor's cache.
// `TokenColumn` in headrace/text/column.py does the same in NumPy.
#include "kernel.h"

enum { PREFETCHED_ROWS = 6 };

// Python fills it, as 64-bit words.
typedef struct {
    int64_t largest_id;
    int64_t pad_id;  // that of any padding which is stored with the rows, or -1
    int64_t fill_id;
    int64_t special_count;
    int64_t special_ids[];
} Vocabulary;

static bool is_special(const Vocabulary *vocabulary, int64_t id) {
    for (int64_t i = 0; i < vocabulary->special_count; i++)
        if (vocabulary->special_ids[i] == id) return true;
    return false;
}

INLINE int64_t cut(int64_t length, int64_t width) { return length < 0 ? 0 : length < width ? length : width; }

// `Stored` is the type of the column's ids, of which `most` is the largest, and `Id` that of the batch's. As
// `Unsigned`, which is as wide as `Stored`, a negative id is too large.
#define DEFINE_PAD_TOKENS(name, Stored, Unsigned, most, Id)                                                          \
    EXPORT void name(int64_t count, const Stored *const *rows, const int64_t *lengths, const Vocabulary *vocabulary, \
                     int64_t width, Id *restrict ids, int8_t *restrict mask, bool *restrict is_outside) {            \
        int64_t pad_id = vocabulary->pad_id;                                                                         \
        Unsigned largest = vocabulary->largest_id < most ? vocabulary->largest_id : most;                            \
        for (int64_t i = 0; i < count; i++, ids += width, mask += width) {                                           \
            int64_t ahead = i + PREFETCHED_ROWS < count ? i + PREFETCHED_ROWS : i;                                   \
            prefetch((const uint8_t *)rows[ahead], cut(lengths[ahead], width) * sizeof(Stored));                     \
            const Stored *restrict row = rows[i];                                                                    \
            int64_t length = cut(lengths[i], width), copied = length;                                                \
            Unsigned outside = 0;                                                                                    \
            if (lengths[i] > width) { /* a row that is cut keeps its closing token, which lies before any padding */ \
                int64_t last = lengths[i] - 1;                                                                       \
                while (last >= width && pad_id >= 0 && row[last] == pad_id) last--;                                  \
                if (row[last] != pad_id && is_special(vocabulary, row[last])) {                                      \
                    ids[--copied] = (Id)row[last];                                                                   \
                    outside = (Unsigned)row[last] > largest;                                                         \
                }                                                                                                    \
            }                                                                                                        \
            for (int64_t x = 0; x < copied; x++) {                                                                   \
                outside |= (Unsigned)row[x] > largest;                                                               \
                ids[x] = (Id)row[x];                                                                                 \
            }                                                                                                        \
            for (int64_t x = 0; x < length; x++) mask[x] = ids[x] != (Id)pad_id;                                     \
            for (int64_t x = length; x < width; x++) ids[x] = (Id)vocabulary->fill_id;                               \
            for (int64_t x = length; x < width; x++) mask[x] = 0;                                                    \
            for (int64_t x = 0; outside && x < width; x++) ids[x] = 0;                                               \
            is_outside[i] = outside;                                                                                 \
        }                                                                                                            \
    }

#define DEFINE_FOR_STORED(stored, Unsigned, most)                                   \
    DEFINE_PAD_TOKENS(pad_##stored##_as_int16, stored##_t, Unsigned, most, int16_t) \
    DEFINE_PAD_TOKENS(pad_##stored##_as_int32, stored##_t, Unsigned, most, int32_t) \
    DEFINE_PAD_TOKENS(pad_##stored##_as_int64, stored##_t, Unsigned, most, int64_t)

DEFINE_FOR_STORED(int16, uint16_t, INT16_MAX)
DEFINE_FOR_STORED(uint16, uint16_t, UINT16_MAX)
DEFINE_FOR_STORED(int32, uint32_t, INT32_MAX)
DEFINE_FOR_STORED(uint32, uint32_t, UINT32_MAX)
DEFINE_FOR_STORED(int64, uint64_t, INT64_MAX)
