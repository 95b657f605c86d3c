// A bilinear resize with the fixed-point arithmetic of OpenCV's INTER_LINEAR: along each row first, then between two
// rows. Rows are converted to RGB only when they are needed, and a flip is the columns' taps in reverse.
#include "jpeg.h"

enum { WEIGHT_ONE = 2048, GROUP = 8 };  // vector code makes a GROUP of pixels at a time

// The two source rows or columns that an output row or column blends, and their weights in 1/2048.
typedef struct {
    int first, second;
    int16_t weights[2];
} Tap;

// Rounds a weight of at most 1 to the nearest 1/2048, and a tie to the even one: a float of 2^23 holds no fraction.
static int16_t to_weight(float share) { return (int16_t)(share * WEIGHT_ONE + 0x1p23f - 0x1p23f); }

// The taps of `count` outputs from `first` on, when `source` samples from `start` on are resized to `resized`.
// Past an edge, OpenCV gives a column one whole tap, but a row two taps on the same sample, which round differently.
static void fill_taps(Tap *taps, int count, int first, int start, int source, int resized, bool is_column) {
    double step = 1 / ((double)resized / source);
    for (int i = 0; i < count; i++) {
        float centre = (float)((first + i + 0.5) * step - 0.5);
        int before = centre < 0 ? -1 : (int)centre;
        float share = is_column && (before < 0 || before >= source - 1) ? 0 : centre - before;
        Tap tap = {start + clamp(before, 0, source - 1),
                   start + clamp(before + 1, 0, source - 1),
                   {to_weight(1 - share), to_weight(share)}};
        if (!tap.weights[1]) tap.second = tap.first;
        taps[i] = tap;
    }
}

// The taps of a window's rows from `first` on.
static void fill_rows(Tap *taps, const View *view, int first, int count) {
    fill_taps(taps, count, view->window_top + first, view->source.top, view->source.height, view->resized_height,
              false);
}

static void fill_columns(Tap *taps, const View *view, int first, int count) {
    fill_taps(taps, count, view->window_left + first, view->source.left, view->source.width, view->resized_width, true);
}

Region needed_for_bilinear(const View *view, int height, int width) {
    Tap top, bottom, left, right;
    fill_rows(&top, view, 0, 1), fill_rows(&bottom, view, height - 1, 1);
    fill_columns(&left, view, 0, 1), fill_columns(&right, view, width - 1, 1);
    return (Region){top.first, left.first, bottom.second + 1 - top.first, right.second + 1 - left.first};
}

// The columns' taps as the row loop reads them. A column's second sample is its first one's neighbour, or has no
// weight.
typedef struct {
    int32_t offsets[GROUP];  // of each first sample, in bytes
    int16_t weights[2 * 4 * GROUP];
} TapGroup;

// Where a group has the weight of a value's first or second sample. Between the passes, a pixel is 4 values of 15 bits.
#ifdef __AVX2__
#define WEIGHT(value, sample) (2 * (value) + (sample))
#else
#define WEIGHT(value, sample) ((value) + 4 * GROUP * (sample))
#endif

INLINE uint8_t blend_value(int16_t upper, int16_t lower, const int16_t weights[2]) {
    return (int16_t)((int16_t)(weights[0] * upper >> 16) + (int16_t)(weights[1] * lower >> 16) + 2) >> 2;
}

// Makes the pixels from `first` on, which do not fill a group.
static void blend_rest(const int16_t *upper, const int16_t *lower, const int16_t weights[2], int first, int width,
                       uint8_t *out) {
    for (int x = first; x < width; x++)
        for (int c = 0; c < 3; c++) out[3 * x + c] = blend_value(upper[4 * x + c], lower[4 * x + c], weights);
}

#ifndef __AVX2__

static void resize_row(const uint8_t *pixels, const TapGroup *groups, int count, int16_t *restrict out) {
    for (const TapGroup *group = groups; group < groups + count; group++, out += 4 * GROUP) {
        uint32_t samples[2][GROUP];
        for (int i = 0; i < GROUP; i++) {
            memcpy(&samples[0][i], pixels + group->offsets[i], 4);
            memcpy(&samples[1][i], pixels + group->offsets[i] + 4, 4);
        }
        const uint8_t *first = (uint8_t *)samples[0], *second = (uint8_t *)samples[1];
        for (int i = 0; i < 4 * GROUP; i++)
            out[i] = ((int16_t)first[i] * group->weights[WEIGHT(i, 0)] +
                      (int16_t)second[i] * group->weights[WEIGHT(i, 1)]) >>
                     4;
    }
}

static void blend(const int16_t *upper, const int16_t *lower, const int16_t weights[2], int width,
                  uint8_t *restrict out) {
    int x = 0;
    for (; x + GROUP <= width; x += GROUP) {
        uint8_t pixels[4 * GROUP];
        for (int i = 0; i < 4 * GROUP; i++) pixels[i] = blend_value(upper[4 * x + i], lower[4 * x + i], weights);
        // Each pixel's spare byte is overwritten by the next.
        for (int i = 0; i < GROUP; i++) memcpy(out + 3 * (x + i), pixels + 4 * i, i + 1 < GROUP ? 4 : 3);
    }
    blend_rest(upper, lower, weights, x, width, out);
}

#else

INLINE __m256i load_pair_everywhere(const uint8_t *pair) {
    int64_t bytes;
    memcpy(&bytes, pair, sizeof bytes);
    return _mm256_set1_epi64x(bytes);
}

// Makes pixels i and i + 1 of a group, as 32-bit values.
INLINE __m256i two_pixels(const uint8_t *pixels, const TapGroup *group, int i) {
    __m256i by_channel = BYTES(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1);
    __m256i pairs = _mm256_blend_epi32(load_pair_everywhere(pixels + group->offsets[i]),
                                       load_pair_everywhere(pixels + group->offsets[i + 1]), 0xF0);
    return _mm256_srai_epi32(
        _mm256_madd_epi16(_mm256_shuffle_epi8(pairs, by_channel), LOAD(group->weights + WEIGHT(4 * i, 0))), 4);
}

static void resize_row(const uint8_t *pixels, const TapGroup *groups, int count, int16_t *out) {
    for (const TapGroup *group = groups; group < groups + count; group++) {
        for (int i = 0; i < GROUP; i += 4, out += 16) {
            __m256i packed = _mm256_packs_epi32(two_pixels(pixels, group, i), two_pixels(pixels, group, i + 2));
            STORE(out, _mm256_permute4x64_epi64(packed, 0xD8));
        }
    }
}

INLINE __m256i blend_four(const int16_t *upper, const int16_t *lower, __m256i upper_weight, __m256i lower_weight) {
    __m256i sum =
        _mm256_add_epi16(_mm256_mulhi_epi16(LOAD(upper), upper_weight), _mm256_mulhi_epi16(LOAD(lower), lower_weight));
    return _mm256_srai_epi16(_mm256_add_epi16(sum, _mm256_set1_epi16(2)), 2);
}

static void blend(const int16_t *upper, const int16_t *lower, const int16_t weights[2], int width, uint8_t *out) {
    __m256i upper_weight = _mm256_set1_epi16(weights[0]), lower_weight = _mm256_set1_epi16(weights[1]);
    __m256i drop_spare = BYTES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    int x = 0;
    for (; x + GROUP <= width; x += GROUP) {
        __m256i bytes =
            _mm256_packus_epi16(blend_four(upper + 4 * x, lower + 4 * x, upper_weight, lower_weight),
                                blend_four(upper + 4 * x + 16, lower + 4 * x + 16, upper_weight, lower_weight));
        bytes = _mm256_shuffle_epi8(_mm256_permute4x64_epi64(bytes, 0xD8), drop_spare);
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7));
        _mm_storeu_si128((__m128i *)(out + 3 * x), _mm256_castsi256_si128(bytes));
        _mm_storel_epi64((__m128i *)(out + 3 * x + 16), _mm256_extracti128_si256(bytes, 1));
    }
    blend_rest(upper, lower, weights, x, width, out);
}

#endif

// Drops each pixel's spare byte.
static void pack_row(const uint8_t *pixels, int width, uint8_t *out) {
    int x = 0;
#ifdef __AVX2__
    const __m128i drop_spare = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    for (; x + 6 <= width; x += 4)  // a store ends 16 bytes on
        _mm_storeu_si128((__m128i *)(out + 3 * x),
                         _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(pixels + 4 * x)), drop_spare));
#endif
    for (; x + 1 < width; x++) memcpy(out + 3 * x, pixels + 4 * x, 4);
    memcpy(out + 3 * x, pixels + 4 * x, 3);
}

bool resize_planes(Decoder *decoder, const View *view, int height, int width, uint8_t *out) {
    Region needed = needed_for_bilinear(view, height, width);
    int group_count = divide_up(width, GROUP);
    size_t row_values = (size_t)group_count * GROUP * 4, scratch_bytes = colour_scratch_bytes(needed.width);
    TapGroup *groups =
        reserve(&decoder->resize_rows, group_count * sizeof(TapGroup) + 2 * row_values * sizeof(int16_t));
    uint8_t *scratch = reserve(&decoder->colour_rows, scratch_bytes + 4 * (size_t)needed.width);
    Tap *rows = reserve(&decoder->taps, ((size_t)height + width) * sizeof(Tap));
    if (!groups || !scratch || !rows) return false;
    uint8_t *room = scratch + scratch_bytes;
    if (view->resized_height == view->source.height && view->resized_width == view->source.width && !view->flip) {
        for (int y = 0; y < needed.height; y++, out += 3 * (size_t)needed.width)
            pack_row(upright_row(decoder, needed.top + y, needed.left, needed.width, scratch, room), needed.width, out);
        return true;
    }

    Tap *columns = rows + height;
    fill_rows(rows, view, 0, height), fill_columns(columns, view, 0, width);
    for (int x = 0; x < group_count * GROUP; x++) {
        const Tap *tap = &columns[clamp(view->flip ? width - 1 - x : x, 0, width - 1)];
        TapGroup *group = &groups[x / GROUP];
        group->offsets[x % GROUP] = 4 * (tap->first - needed.left);
        for (int value = x % GROUP * 4; value < x % GROUP * 4 + 4; value++)
            for (int sample = 0; sample < 2; sample++) group->weights[WEIGHT(value, sample)] = tap->weights[sample];
    }

    // The two rows that a blend needs are neighbours, so an even and an odd one are kept.
    int16_t *resized[2] = {(int16_t *)(groups + group_count), (int16_t *)(groups + group_count) + row_values};
    int held[2] = {-1, -1};
    for (int y = 0; y < height; y++, out += 3 * (size_t)width) {
        const Tap *tap = &rows[y];
        for (int row = tap->first; row <= tap->second; row++) {
            if (held[row % 2] == row) continue;
            const uint8_t *pixels = upright_row(decoder, row, needed.left, needed.width, scratch, room);
            resize_row(pixels, groups, group_count, resized[row % 2]);
            held[row % 2] = row;
        }
        blend(resized[tap->first % 2], resized[tap->second % 2], tap->weights, width, out);
    }
    return true;
}
