// A symmetric blur of RGB pixels, in place: along each row, and then along each column. `pixels.py` does the same in
// NumPy. Between the passes, a level has FRACTION_BITS after the point.
#include "kernel.h"

enum { FRACTION_BITS = 7, BLOCK = 96 };

// Weight k, in 1/65,536, is that of the two samples k steps away. Weight 0 is half the centre's own, so that the centre
// counts as such a pair too.
typedef struct {
    int radius;
    const uint16_t *weights;
} Weights;

// Past an edge, the image is mirrored without repeating its last sample.
static int reflected(int i, int length) {
    if (i >= 0 && i < length) return i;
    int period = larger(2 * length - 2, 1), within = abs(i) % period;
    return smaller(within, period - within);
}

#ifndef __AVX2__
// Inlined, its loop would be merged with the one around it, and no longer be vectorised.
static __attribute__((noinline)) void add_pairs(const uint16_t *before, const uint16_t *after, uint16_t weight,
                                                size_t length, uint16_t *restrict sums) {
    for (size_t i = 0; i < length; i++) sums[i] += (uint32_t)(uint16_t)(before[i] + after[i]) * weight >> 16;
}
#endif

// Blends rows of `length` values, a whole number of blocks. `around[k]` is the one k steps from the centre.
static void blend(const uint16_t *const *around, Weights blur, size_t length, uint16_t *restrict out) {
    uint16_t lost = (blur.radius + 1) / 2;  // by rounding each term down
#ifdef __AVX2__
    for (size_t first = 0; first < length; first += BLOCK) {
        __m256i sums[BLOCK / 16];
        for (int i = 0; i < BLOCK / 16; i++) sums[i] = _mm256_set1_epi16(lost);
        for (int k = 0; k <= blur.radius; k++) {
            for (int i = 0; i < BLOCK / 16; i++) {
                __m256i pairs = _mm256_add_epi16(LOAD(around[-k] + first + 16 * i), LOAD(around[k] + first + 16 * i));
                sums[i] = _mm256_add_epi16(sums[i], _mm256_mulhi_epu16(pairs, _mm256_set1_epi16(blur.weights[k])));
            }
        }
        for (int i = 0; i < BLOCK / 16; i++) STORE(out + first + 16 * i, sums[i]);
    }
#else
    for (size_t i = 0; i < length; i++) out[i] = lost;
    for (int k = 0; k <= blur.radius; k++) add_pairs(around[-k], around[k], blur.weights[k], length, out);
#endif
}

// Copies a row to the middle of `padded`, with `radius` reflected pixels on either side.
static void pad_row(const uint8_t *restrict row, int width, int radius, uint16_t *restrict padded) {
    uint16_t *middle = padded + 3 * radius;
    for (int i = 0; i < 3 * width; i++) middle[i] = row[i] << FRACTION_BITS;
    for (int k = 1; k <= radius; k++) {
        memcpy(middle - 3 * k, middle + 3 * reflected(-k, width), 3 * sizeof *middle);
        memcpy(middle + 3 * (width - 1 + k), middle + 3 * reflected(width - 1 + k, width), 3 * sizeof *middle);
    }
}

// `done` is false if memory has run out.
EXPORT void blur(uint8_t *pixels, int64_t height, int64_t width, int64_t radius_across, const uint16_t *weights_across,
                 int64_t radius_down, const uint16_t *weights_down, bool *done) {
    Weights across = {radius_across, weights_across}, down = {radius_down, weights_down};
    size_t values = 3 * width, pitch = (values + BLOCK - 1) / BLOCK * BLOCK;
    int ring_rows = smaller(2 * down.radius + 1, height), most = larger(across.radius, down.radius);
    uint16_t *ring = calloc((ring_rows + 2) * pitch + 6 * across.radius, sizeof *ring);
    const uint16_t **pointers = malloc(2 * (2 * most + 1) * sizeof *pointers);
    if ((*done = ring && pointers)) {
        uint16_t *blended = ring + ring_rows * pitch, *padded = blended + pitch;
        const uint16_t **beside = pointers + most, **above = beside + 2 * most + 1;
        for (int k = -across.radius; k <= across.radius; k++) beside[k] = padded + 3 * (across.radius + k);
        for (int y = 0, next = 0; y < height; y++) {
            for (; next <= smaller(y + down.radius, height - 1); next++) {
                pad_row(pixels + next * values, width, across.radius, padded);
                blend(beside, across, pitch, ring + next % ring_rows * pitch);
            }
            for (int k = -down.radius; k <= down.radius; k++)
                above[k] = ring + reflected(y + k, height) % ring_rows * pitch;
            blend(above, down, pitch, blended);
            uint8_t *restrict out = pixels + y * values;
            for (size_t i = 0; i < values; i++)
                out[i] = to_byte((uint16_t)(blended[i] + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS);
        }
    }
    free(ring), free(pointers);
}
