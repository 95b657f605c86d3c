// Takes a run of RGB pixels apart into channels of 16-bit levels, which stay in the cache, and puts it together again.
#pragma once

#include "kernel.h"

enum { RUN = 512 };
typedef int16_t Channels[3][RUN];

#ifdef __AVX2__
// Each half of a vector takes eight pixels, which are 24 bytes: 16 in one load, and the last 16 in another.
#define LEVEL(byte, first) ((byte) >= (first) && (byte) < (first) + 16 ? (byte) - (first) : -1), -1
#define LEVELS(c, first)                                                                                        \
    BYTES(LEVEL(c, first), LEVEL(c + 3, first), LEVEL(c + 6, first), LEVEL(c + 9, first), LEVEL(c + 12, first), \
          LEVEL(c + 15, first), LEVEL(c + 18, first), LEVEL(c + 21, first))

INLINE __m256i halves(const uint8_t *first) {
    return _mm256_loadu2_m128i((const __m128i *)(first + 24), (const __m128i *)first);
}
#endif

INLINE void split(const uint8_t *pixels, int count, Channels channels) {
    int i = 0;
#ifdef __AVX2__
    for (; i + 16 <= count; i += 16) {
        __m256i front = halves(pixels + 3 * i), back = halves(pixels + 3 * i + 8);
#pragma GCC unroll 3
        for (int c = 0; c < 3; c++)
            STORE(channels[c] + i, _mm256_shuffle_epi8(front, LEVELS(c, 0)) | _mm256_shuffle_epi8(back, LEVELS(c, 8)));
    }
#endif
    for (; i < count; i++)
        for (int c = 0; c < 3; c++) channels[c][i] = pixels[3 * i + c];
}

INLINE void join(Channels channels, int count, uint8_t *pixels) {
    int i = 0;
#ifdef __AVX2__
    for (; i + 16 <= count; i += 16) {
        __m256i red_green = _mm256_packus_epi16(LOAD(channels[0] + i), LOAD(channels[1] + i));
        __m256i blue = LOAD(channels[2] + i);
        __m256i front = _mm256_shuffle_epi8(red_green, BYTES(0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5)) |
                        _mm256_shuffle_epi8(blue, BYTES(-1, -1, 0, -1, -1, 2, -1, -1, 4, -1, -1, 6, -1, -1, 8, -1));
        __m256i back =
            _mm256_shuffle_epi8(red_green, BYTES(-1, 3, 11, -1, 4, 12, -1, 5, 13, -1, 6, 14, -1, 7, 15, -1)) |
            _mm256_shuffle_epi8(blue, BYTES(4, -1, -1, 6, -1, -1, 8, -1, -1, 10, -1, -1, 12, -1, -1, 14));
        uint8_t *first = pixels + 3 * i;
        _mm256_storeu2_m128i((__m128i *)(first + 24), (__m128i *)first, front);
        _mm256_storeu2_m128i((__m128i *)(first + 32), (__m128i *)(first + 8), back);
    }
#endif
    for (; i < count; i++)
        for (int c = 0; c < 3; c++) pixels[3 * i + c] = channels[c][i];
}
