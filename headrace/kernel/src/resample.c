// An antialiased bilinear or bicubic resize with Pillow's arithmetic: along each row first, rounded to bytes, and then
// along each column. Its weights have 22 bits.
#include "kernel.h"

enum { WEIGHT_BITS = 22, HALF = 1 << (WEIGHT_BITS - 1), ROWS_AT_ONCE = 4 };

// One direction: `source` samples become `resized`, of which `count` are kept from `first` on.
typedef struct {
    int32_t source, resized, first, count;
} Axis;

// Output i is the sum of `length` samples from starts[i] on, each times its weight. Weights past an edge are zero.
typedef struct {
    int length;  // even
    int32_t *starts, *used, *weights;
} Taps;

static double filter(double x, bool is_cubic) {
    x = x < 0 ? -x : x;
    if (!is_cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static bool make_taps(Taps *taps, Axis axis, bool is_cubic) {
    double step = (double)axis.source / axis.resized, widening = step < 1 ? 1 : step;
    double reach = (is_cubic ? 2 : 1) * widening, narrowing = 1 / widening;
    taps->length = ((int)(2 * reach) + 2) & -2;
    taps->starts = calloc((size_t)axis.count * (2 + taps->length), sizeof(int32_t));
    double *shares = malloc(taps->length * sizeof(double));
    bool has_memory = taps->starts && shares;
    if (has_memory) taps->used = taps->starts + axis.count, taps->weights = taps->used + axis.count;
    for (int i = 0; has_memory && i < axis.count; i++) {
        double centre = (axis.first + i + 0.5) * step, total = 0;
        int start = larger((int)(centre - reach + 0.5), 0);
        int used = smaller(smaller((int)(centre + reach + 0.5), axis.source) - start, taps->length);
        for (int k = 0; k < used; k++) total += shares[k] = filter((k + start - centre + 0.5) * narrowing, is_cubic);
        for (int k = 0; k < used; k++) {
            double share = shares[k] / total;
            taps->weights[(size_t)i * taps->length + k] = (int)(share * (1 << WEIGHT_BITS) + (share < 0 ? -0.5 : 0.5));
        }
        taps->starts[i] = start, taps->used[i] = used;
    }
    free(shares);
    return has_memory;
}

#ifndef __AVX2__

// Resizes ROWS_AT_ONCE rows, which lie `pitch` bytes apart, into rows that lie `out_pitch` apart.
static void resample_rows(const uint8_t *rows, size_t pitch, const Taps *taps, int count, uint8_t *out,
                          size_t out_pitch) {
    for (int row = 0; row < ROWS_AT_ONCE; row++, rows += pitch, out += out_pitch) {
        for (int x = 0; x < count; x++) {
            const uint8_t *pixels = rows + 3 * (size_t)taps->starts[x];
            int32_t sums[3] = {HALF, HALF, HALF};
            for (int k = 0; k < taps->used[x]; k++)
                for (int c = 0; c < 3; c++) sums[c] += pixels[3 * k + c] * taps->weights[(size_t)x * taps->length + k];
            for (int c = 0; c < 3; c++) out[3 * x + c] = to_byte(sums[c] >> WEIGHT_BITS);
        }
    }
}

#else

// A vector holds two neighbouring pixels, one in each half. Each store's fourth byte is overwritten by the next.
static void resample_rows(const uint8_t *rows, size_t pitch, const Taps *taps, int count, uint8_t *out,
                          size_t out_pitch) {
    const __m256i spread = _mm256_setr_epi32(-256, -255, -254, -1, -253, -252, -251, -1);  // bytes 0 to 5, widened
    const __m256i by_half = _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1);
    for (int x = 0; x < count; x++) {
        const uint8_t *pixels = rows + 3 * (size_t)taps->starts[x];
        const int32_t *weights = taps->weights + (size_t)x * taps->length;
        __m256i sums[ROWS_AT_ONCE] = {0};
        for (int k = 0; k < taps->used[x]; k += 2) {
            __m128i pair = _mm_loadl_epi64((const __m128i *)(weights + k));
            __m256i factors = _mm256_permutevar8x32_epi32(_mm256_castsi128_si256(pair), by_half);
            for (int row = 0; row < ROWS_AT_ONCE; row++) {
                int64_t bytes;
                memcpy(&bytes, pixels + row * pitch + 3 * k, sizeof bytes);
                __m256i values = _mm256_shuffle_epi8(_mm256_set1_epi64x(bytes), spread);
                sums[row] = _mm256_add_epi32(sums[row], _mm256_mullo_epi32(values, factors));
            }
        }
        __m256i joined[2];  // rows 0 and 2, then 1 and 3
        for (int row = 0; row < 2; row++) {
            __m256i sum = _mm256_add_epi32(_mm256_permute2x128_si256(sums[row], sums[row + 2], 0x21),
                                           _mm256_blend_epi32(sums[row], sums[row + 2], 0xF0));
            joined[row] = _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(HALF)), WEIGHT_BITS);
        }
        __m256i words = _mm256_packs_epi32(joined[0], joined[1]);
        uint32_t results[8];
        STORE(results, _mm256_packus_epi16(words, words));
        for (int row = 0; row < ROWS_AT_ONCE; row++)
            memcpy(out + row * out_pitch + 3 * x, &results[row % 2 + row / 2 * 4], 4);
    }
}

#endif

// Blends `used` rows into one. It makes whole blocks, so it may write past the row's end.
static void blend_rows(const uint8_t *rows, size_t pitch, const int32_t *weights, int used, size_t values,
                       uint8_t *restrict out) {
    enum { BLOCK = 32 };
    for (size_t first = 0; first < values; first += BLOCK) {
#ifdef __AVX2__
        __m256i sums[4];
        for (int i = 0; i < 4; i++) sums[i] = _mm256_set1_epi32(HALF);
        for (int k = 0; k < used; k++) {
            for (int i = 0; i < 4; i++) {
                __m128i bytes = _mm_loadl_epi64((const __m128i *)(rows + k * pitch + first + 8 * i));
                __m256i terms = _mm256_mullo_epi32(_mm256_cvtepu8_epi32(bytes), _mm256_set1_epi32(weights[k]));
                sums[i] = _mm256_add_epi32(sums[i], terms);
            }
        }
        for (int i = 0; i < 4; i++) sums[i] = _mm256_srai_epi32(sums[i], WEIGHT_BITS);
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
        STORE(out + first, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
        int32_t sums[BLOCK] = {0};
        for (int k = 0; k < used; k++)
            for (int i = 0; i < BLOCK; i++) sums[i] += rows[k * pitch + first + i] * weights[k];
        for (int i = 0; i < BLOCK; i++) out[first + i] = to_byte((sums[i] + HALF) >> WEIGHT_BITS);
#endif
    }
}

// Resizes RGB rows that lie `stride` bytes apart, and writes the kept window to `out`. `axes` has the vertical one and
// then the horizontal one. `done` is false if memory has run out.
EXPORT void resample(const uint8_t *pixels, int64_t stride, const Axis axes[2], int64_t is_cubic, uint8_t *out,
                     bool *done) {
    Taps rows = {0}, columns = {0};
    uint8_t *scratch = NULL;
    int height = axes[0].count, width = axes[1].count;
    size_t row_bytes = 3 * (size_t)axes[1].source, values = 3 * (size_t)width;
    size_t pitch = row_bytes + SLACK_BYTES, narrow_pitch = values + SLACK_BYTES;
    if (make_taps(&rows, axes[0], is_cubic) && make_taps(&columns, axes[1], is_cubic)) {
        int top = rows.starts[0], count = rows.starts[height - 1] + rows.used[height - 1] - top;
        scratch = malloc(ROWS_AT_ONCE * pitch + (count + ROWS_AT_ONCE + 1) * narrow_pitch);
        if (scratch) {
            uint8_t *blended = scratch + ROWS_AT_ONCE * pitch, *narrow = blended + narrow_pitch;
            for (int y = 0; y < count; y += ROWS_AT_ONCE) {
                for (int row = 0; row < ROWS_AT_ONCE; row++)  // a copy, since vectors read past a row's end
                    memcpy(scratch + row * pitch, pixels + (top + smaller(y + row, count - 1)) * stride, row_bytes);
                resample_rows(scratch, pitch, &columns, width, narrow + y * narrow_pitch, narrow_pitch);
            }
            for (int y = 0; y < height; y++) {
                blend_rows(narrow + (rows.starts[y] - top) * narrow_pitch, narrow_pitch,
                           rows.weights + (size_t)y * rows.length, rows.used[y], values, blended);
                memcpy(out + y * values, blended, values);
            }
        }
    }
    *done = scratch != NULL;
    free(scratch), free(rows.starts), free(columns.starts);
}
