// What every file of the kernel shares. The kernel is compiled twice on x86-64: as portable code, and with AVX2.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))
#define STORE(address, vector) _mm256_storeu_si256((__m256i *)(address), vector)
// Two 16-bit factors in every 32-bit lane, for _mm256_madd_epi16.
#define FACTORS(low, high) _mm256_set1_epi32((int32_t)((uint32_t)(uint16_t)(low) | (uint32_t)(uint16_t)(high) << 16))
// The same 16 bytes in each half, for _mm256_shuffle_epi8.
#define BYTES(...) _mm256_broadcastsi128_si256(_mm_setr_epi8(__VA_ARGS__))
// Two 32-bit lanes of `a` and then two of `b`, in each half.
#define SHUFFLE_32(a, b, order) \
    _mm256_castps_si256(_mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), order))
#endif

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int clamp(int value, int least, int most) { return smaller(larger(value, least), most); }
INLINE uint8_t to_byte(int16_t value) {  // in 16 bits throughout, so that a loop over it vectorises well
    value = value < 0 ? 0 : value;
    return (uint8_t)(value > 255 ? 255 : value);
}
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

INLINE int count_bits(uint64_t mask) { return __builtin_popcountll(mask); }

INLINE void prefetch(const uint8_t *start, int64_t bytes) {
    for (uintptr_t line = (uintptr_t)start & -64; line < (uintptr_t)start + bytes; line += 64)
        __builtin_prefetch((const void *)line);
}

// Memory that is reused from one image to the next.
typedef struct {
    void *bytes;
    size_t capacity;
} Buffer;

// Vector code works in whole vectors, so it may touch this many bytes past the end of a row.
enum { SLACK_BYTES = 128 };

// Returns room for `size` bytes and the slack, or NULL if memory has run out. The old content is lost.
static inline void *reserve(Buffer *buffer, size_t size) {
    size += SLACK_BYTES;
#ifdef HEADRACE_EXACT_BUFFERS  // for the sanitisers, from which spare room would hide an overrun
    buffer->capacity = 0;
#endif
    if (size > buffer->capacity) {
        free(buffer->bytes);
        buffer->bytes = malloc(size);
        buffer->capacity = buffer->bytes ? size : 0;
    }
    return buffer->bytes;
}
