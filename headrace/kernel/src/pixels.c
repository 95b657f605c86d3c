// Arithmetic on the colours of RGB pixels, in loops that the compiler vectorises. `pixels.py` has each in NumPy too.
#include "kernel.h"

enum { FACTOR_BITS = 10, RUN = 256 };  // a RUN of pixels is taken apart into planes, which stay in the cache

typedef uint8_t Planes[3][RUN];

#ifdef __AVX2__
// Byte i of `to`, among 48 interleaved bytes or three planes of 16, comes from byte SOURCE(i) of the other.
#define FROM_INTERLEAVED(i) ((i) % 16 * 3 + (i) / 16)
#define FROM_PLANES(i) ((i) % 3 * 16 + (i) / 3)
#define PICK(SOURCE, i, from) (SOURCE(i) / 16 == (from) ? SOURCE(i) % 16 : -1)
#define PICK4(S, i, from) PICK(S, i, from), PICK(S, i + 1, from), PICK(S, i + 2, from), PICK(S, i + 3, from)
#define SHUFFLED(S, in, from, i)                                                                              \
    _mm_shuffle_epi8(in[from], _mm_setr_epi8(PICK4(S, i, from), PICK4(S, i + 4, from), PICK4(S, i + 8, from), \
                                             PICK4(S, i + 12, from)))
#define GATHERED(S, in, to) (SHUFFLED(S, in, 0, 16 * to) | SHUFFLED(S, in, 1, 16 * to) | SHUFFLED(S, in, 2, 16 * to))
#endif

INLINE void split(const uint8_t *pixels, int count, Planes planes) {
    int i = 0;
#ifdef __AVX2__
    for (; i + 16 <= count; i += 16) {
        __m128i in[3];
        for (int n = 0; n < 3; n++) in[n] = _mm_loadu_si128((const __m128i *)(pixels + 3 * i + 16 * n));
        __m128i out[3] = {GATHERED(FROM_INTERLEAVED, in, 0), GATHERED(FROM_INTERLEAVED, in, 1),
                          GATHERED(FROM_INTERLEAVED, in, 2)};
        for (int c = 0; c < 3; c++) _mm_storeu_si128((__m128i *)(planes[c] + i), out[c]);
    }
#endif
    for (; i < count; i++)
        for (int c = 0; c < 3; c++) planes[c][i] = pixels[3 * i + c];
}

INLINE void join(Planes planes, int count, uint8_t *pixels) {
    int i = 0;
#ifdef __AVX2__
    for (; i + 16 <= count; i += 16) {
        __m128i in[3];
        for (int c = 0; c < 3; c++) in[c] = _mm_loadu_si128((const __m128i *)(planes[c] + i));
        __m128i out[3] = {GATHERED(FROM_PLANES, in, 0), GATHERED(FROM_PLANES, in, 1), GATHERED(FROM_PLANES, in, 2)};
        for (int n = 0; n < 3; n++) _mm_storeu_si128((__m128i *)(pixels + 3 * i + 16 * n), out[n]);
    }
#endif
    for (; i < count; i++)
        for (int c = 0; c < 3; c++) pixels[3 * i + c] = planes[c][i];
}

// base + (value - base) × factor, rounded down. The factor has FACTOR_BITS after the point, and is below 32.
INLINE uint8_t moved(int16_t value, int16_t base, int16_t factor) {
    return to_byte(base + (int16_t)((int16_t)((value - base) * (1 << (16 - FACTOR_BITS))) * factor >> 16));
}

// Moves every level away from `base`, which changes the brightness or the contrast.
EXPORT void stretch(uint8_t *pixels, int64_t count, int64_t base, int64_t factor) {
    for (int64_t i = 0; i < 3 * count; i++) pixels[i] = moved(pixels[i], base, factor);
}

// Moves every pixel away from its own grey.
EXPORT void saturate(uint8_t *pixels, int64_t count, int64_t factor) {
    for (Planes planes = {0}; count > 0; count -= RUN, pixels += 3 * RUN) {
        split(pixels, count < RUN ? count : RUN, planes);
        for (int i = 0; i < RUN; i++) {
            int16_t grey = (uint16_t)(77 * planes[0][i] + 150 * planes[1][i] + 29 * planes[2][i] + 128) >> 8;
            for (int c = 0; c < 3; c++) planes[c][i] = moved(planes[c][i], grey, factor);
        }
        join(planes, count < RUN ? count : RUN, pixels);
    }
}

INLINE int16_t least(int16_t a, int16_t b) { return a < b ? a : b; }
INLINE int16_t most(int16_t a, int16_t b) { return a > b ? a : b; }
INLINE int16_t wrapped(int16_t angle, int16_t circle) { return angle >= circle ? angle - circle : angle; }

// Turns every hue by `turn` 32,768ths of the circle. A pixel's circle is six times its chroma, so nothing is divided.
EXPORT void turn_hue(uint8_t *pixels, int64_t count, int64_t turn) {
    for (Planes planes = {0}; count > 0; count -= RUN, pixels += 3 * RUN) {
        split(pixels, count < RUN ? count : RUN, planes);
        for (int i = 0; i < RUN; i++) {
            int16_t r = planes[0][i], g = planes[1][i], b = planes[2][i];
            int16_t top = most(r, most(g, b)), chroma = top - least(r, least(g, b)), circle = 6 * chroma;
            int16_t if_red = circle + g - b, if_green = 2 * chroma + b - r, if_blue = 4 * chroma + r - g;
            int16_t hue = top == g ? if_green : if_blue;
            hue = wrapped(top == r ? if_red : hue, circle);
            int16_t step = (int16_t)((int16_t)((int16_t)(4 * circle) * (int16_t)turn >> 16) + 1) >> 1;
            hue = wrapped(hue + step, circle);
            for (int c = 0; c < 3; c++) {
                int16_t angle = wrapped(hue + (5 - 2 * c) * chroma, circle);
                planes[c][i] = top - most(0, least(least(angle, 4 * chroma - angle), chroma));
            }
        }
        join(planes, count < RUN ? count : RUN, pixels);
    }
}

// Turns images of `count` interleaved pixels into three planes of floats each: level × scales[c] + shifts[c].
EXPORT void normalize(const uint8_t *pixels, int64_t images, int64_t count, const float *scales, const float *shifts,
                      float *restrict out) {
    for (Planes planes; images-- > 0; pixels += 3 * count, out += 3 * count) {
        for (int64_t first = 0; first < count; first += RUN) {
            int length = count - first < RUN ? count - first : RUN;
            split(pixels + 3 * first, length, planes);
            for (int c = 0; c < 3; c++)
                for (int i = 0; i < length; i++) out[c * count + first + i] = planes[c][i] * scales[c] + shifts[c];
        }
    }
}
