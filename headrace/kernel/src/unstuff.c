// Copies a scan without the zero that follows each 0xFF and without its restart markers, so that decoding need not
// look for them. It reads the whole scan whatever the crop, since libjpeg may fail on a stray marker anywhere.
#include "jpeg.h"

enum { FIRST_RESTART = 0xD0 };
// The decoder looks for the end of the data after each MCU: six blocks of 64 symbols, each of at most 31 bits.
enum { OVERRUN_BYTES = 6 * 64 * 4 + 16 };

// Copies up to and including the next 0xFF, and returns how many bytes came before that. There is one at `end`.
INLINE size_t copy_to_escape(const uint8_t *from, const uint8_t *end, uint8_t *to) {
    size_t length = 0;
#ifdef __AVX2__
    for (; (size_t)(end - from) >= length + 64; length += 64) {
        __m256i low = LOAD(from + length), high = LOAD(from + length + 32), escape = _mm256_set1_epi8(-1);
        STORE(to + length, low), STORE(to + length + 32, high);
        uint64_t found = (uint64_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(high, escape)) << 32 |
                         (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(low, escape));
        if (found) return length + __builtin_ctzll(found);
    }
#endif
    size_t rest = (const uint8_t *)memchr(from + length, 0xFF, end - from - length + 1) - (from + length);
    memcpy(to + length, from + length, rest + 1);
    return length + rest;
}

const uint8_t *unstuff(const Header *header, int intervals, Unstuffed *out) {
    const uint8_t *from = header->scan.bytes, *end = header->end;
    if (intervals > end - from) return NULL;
    uint8_t *bytes = reserve(&out->bytes, end - from + OVERRUN_BYTES);
    uint32_t *starts = reserve(&out->starts, (intervals + 1) * sizeof *starts);
    if (!bytes || !starts) return NULL;

    uint32_t size = starts[0] = 0;
    for (int restarts = 0;; from += 2) {
        size_t length = copy_to_escape(from, end, bytes + size);
        from += length, size += length;
        if (from[1] == 0) {
            size++;
        } else if (restarts + 1 == intervals) {
            break;
        } else if (from[1] == FIRST_RESTART + restarts % 8) {
            starts[++restarts] = size;
        } else {
            return NULL;
        }
    }
    memset(bytes + size, 0, OVERRUN_BYTES);
    starts[intervals] = size;
    return from;
}
