// The two passes of the antialiased resize. Source rows are read a band at a time and resized along their length into a
// ring, from which each output row is blended as soon as its rows are there.
#include "resample.h"

enum { BAND_ROWS = 8, BAND_PAIRS = BAND_ROWS / 2, BLOCK = 32, HALF = 1 << (WEIGHT_BITS - 1) };

// One value of a resized row, and the same value of the next row.
typedef int16_t ValuePair[2];

// Pair n of resized rows lies `pitch` × (n & mask) values from the start.
typedef struct {
    ValuePair *values;
    size_t pitch;
    int mask;
} Ring;

INLINE ValuePair *row_pair(const Ring *ring, int number) { return ring->values + (number & ring->mask) * ring->pitch; }

#ifndef __AVX2__

// Adds `count` pairs, of which number i is first[i × step] and second[i × step], in a loop that a compiler vectorises.
INLINE void add_pairs(int32_t *restrict sums, const int16_t *first, const int16_t *second, int step, int count,
                      WeightPair pair) {
    int32_t weights[2] = {pair.high[0] * (1 << LOW_BITS) + pair.low[0], pair.high[1] * (1 << LOW_BITS) + pair.low[1]};
#pragma GCC unroll 1
    for (int i = 0; i < count; i++) sums[i] += first[i * step] * weights[0] + second[i * step] * weights[1];
}

INLINE uint8_t level(int32_t sum) { return to_byte((sum + HALF) >> WEIGHT_BITS); }

// Resizes a band's rows, which lie `pitch` bytes apart, into pairs of rows that lie `out_pitch` values apart.
static void resize_band(const uint8_t *band, size_t pitch, const Taps *taps, int width, void *scratch, ValuePair *out,
                        size_t out_pitch) {
    int16_t (*columns)[3 * BAND_ROWS] = scratch;
    for (int x = 0; x <= taps->length; x++)
        for (int row = 0; row < BAND_ROWS; row++)
            for (int c = 0; c < 3; c++) columns[x][c * BAND_ROWS + row] = band[row * pitch + 4 * x + c];
    for (int x = 0; x < width; x++) {
        Span span = taps->spans[x];
        int32_t sums[3 * BAND_ROWS] = {0};
        for (int k = 0, column = 2 * span.first_pair; k < span.pairs; k++, column += 2)
            add_pairs(sums, columns[column], columns[column + 1], 1, 3 * BAND_ROWS, span.weights[k]);
        int16_t levels[3 * BAND_ROWS];
        for (int i = 0; i < 3 * BAND_ROWS; i++) levels[i] = level(sums[i]);
        for (int pair = 0; pair < BAND_PAIRS; pair++)
            for (int c = 0; c < 3; c++)
                memcpy(out + pair * out_pitch + 3 * x + c, levels + c * BAND_ROWS + 2 * pair, sizeof(ValuePair));
    }
}

// Makes BLOCK values of an output row, from value `first` on.
INLINE void blend_block(const Ring *ring, Span span, size_t first, uint8_t *restrict out) {
    int32_t sums[BLOCK] = {0};
    for (int k = 0; k < span.pairs; k++) {
        const int16_t *values = (int16_t *)(row_pair(ring, span.first_pair + k) + first);
        add_pairs(sums, values, values + 1, 2, BLOCK, span.weights[k]);
    }
    for (int i = 0; i < BLOCK; i++) out[i] = level(sums[i]);
}

#else

// Eight sums, apart for the high and the low bits of the weights. They may wrap around, since their total does not.
typedef uint32_t Lanes __attribute__((vector_size(32)));
typedef struct {
    Lanes high, low;
} Sums;

INLINE Sums no_sums(void) { return (Sums){.low = (Lanes)_mm256_set1_epi32(HALF)}; }

// As FACTORS, but in one load, for a pair that lies in memory.
INLINE __m256i everywhere(const int16_t pair[2]) {
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return _mm256_set1_epi32(both);
}

INLINE void add_pairs(Sums *sums, __m256i pairs, const WeightPair *weights) {
    sums->high += (Lanes)_mm256_madd_epi16(pairs, everywhere(weights->high));
    sums->low += (Lanes)_mm256_madd_epi16(pairs, everywhere(weights->low));
}

INLINE __m256i levels(Sums sums) {
    return _mm256_srai_epi32((__m256i)((sums.high << LOW_BITS) + sums.low), WEIGHT_BITS);
}

// Gives each pair of columns three vectors, one for each channel, with a lane for each of the band's rows.
static void transpose_band(const uint8_t *band, size_t pitch, int length, __m256i (*pairs)[3]) {
    const __m256i by_channel = BYTES(0, 8, 4, 12, 1, 9, 5, 13, 2, 10, 6, 14, 3, 11, 7, 15);
    for (int x = 0; x < length; x += 4, band += 16, pairs += 2) {
        __m256i rows[4];
        for (int row = 0; row < 4; row++) {
            const __m128i *upper = (const void *)(band + row * pitch),
                          *lower = (const void *)(band + (row + 4) * pitch);
            rows[row] = _mm256_shuffle_epi8(_mm256_loadu2_m128i(lower, upper), by_channel);
        }
        __m256i first = _mm256_unpacklo_epi32(rows[0], rows[1]), second = _mm256_unpacklo_epi32(rows[2], rows[3]);
        __m256i channels[3] = {
            _mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second),
            _mm256_unpacklo_epi64(_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3]))};
        for (int c = 0; c < 3; c++) {
            pairs[0][c] = _mm256_and_si256(channels[c], _mm256_set1_epi16(255));
            pairs[1][c] = _mm256_srli_epi16(channels[c], 8);
        }
    }
}

// Clamps four neighbouring values of eight rows, and stores them in their pairs of rows.
INLINE void store_four(const __m256i values[4], ValuePair *out, size_t pitch) {
    __m256i first = _mm256_min_epu16(_mm256_packus_epi32(values[0], values[1]), _mm256_set1_epi16(255));
    __m256i second = _mm256_min_epu16(_mm256_packus_epi32(values[2], values[3]), _mm256_set1_epi16(255));
    _mm256_storeu2_m128i((__m128i *)(out + 2 * pitch), (__m128i *)out, SHUFFLE_32(first, second, 0x88));
    _mm256_storeu2_m128i((__m128i *)(out + 3 * pitch), (__m128i *)(out + pitch), SHUFFLE_32(first, second, 0xDD));
}

static void resize_band(const uint8_t *band, size_t pitch, const Taps *taps, int width, void *scratch, ValuePair *out,
                        size_t out_pitch) {
    __m256i(*pairs)[3] = scratch;
    transpose_band(band, pitch, taps->length, pairs);
    for (int x = 0; x < width; x += 4) {
        __m256i values[12];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            Span span = taps->spans[x + i];
            Sums sums[3] = {no_sums(), no_sums(), no_sums()};
            for (int k = 0; k < span.pairs; k++)
                for (int c = 0; c < 3; c++) add_pairs(&sums[c], pairs[span.first_pair + k][c], span.weights + k);
            for (int c = 0; c < 3; c++) values[3 * i + c] = levels(sums[c]);
        }
        for (int i = 0; i < 12; i += 4) store_four(values + i, out + 3 * x + i, out_pitch);
    }
}

INLINE void blend_block(const Ring *ring, Span span, size_t first, uint8_t *out) {
    Sums sums[4] = {no_sums(), no_sums(), no_sums(), no_sums()};
    for (int k = 0; k < span.pairs; k++) {
        ValuePair *values = row_pair(ring, span.first_pair + k) + first;
        for (int i = 0; i < 4; i++) add_pairs(&sums[i], LOAD(values + 8 * i), span.weights + k);
    }
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(levels(sums[0]), levels(sums[1])),
                                        _mm256_packs_epi32(levels(sums[2]), levels(sums[3])));
    STORE(out, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

#endif

static void blend_row(const Ring *ring, Span span, size_t values, uint8_t *out) {
    size_t first = 0;
    for (; first + BLOCK <= values; first += BLOCK) blend_block(ring, span, first, out + first);
    if (first < values) {
        uint8_t rest[BLOCK];
        blend_block(ring, span, first, rest);
        memcpy(out + first, rest, values - first);
    }
}

// The next multiple of a cache line.
static size_t aligned(size_t bytes) { return (bytes + 63) / 64 * 64; }

bool resample_rows(ReadRow *read, const void *source, const Axis axes[2], bool is_cubic, bool flip,
                   ResampleMemory *memory, uint8_t *out) {
    Taps rows, columns;
    if (!make_taps(&rows, axes[0], is_cubic, false, &memory->row_taps)) return false;
    if (!make_taps(&columns, axes[1], is_cubic, flip, &memory->column_taps)) return false;

    int width = axes[1].count, ring_pairs = BAND_PAIRS;
    while (ring_pairs < rows.most_pairs + BAND_PAIRS - 1) ring_pairs *= 2;
    size_t values = 3 * (size_t)width, pitch = aligned(4 * (size_t)columns.length + SLACK_BYTES);
    size_t ring_pitch = aligned((values + BLOCK) * sizeof(ValuePair));
    // The scratch memory takes a band's levels in 16 bits.
    size_t band_bytes = BAND_ROWS * pitch, scratch_bytes = 2 * band_bytes, ring_bytes = ring_pairs * ring_pitch;
    uint8_t *band = reserve(&memory->rows, band_bytes + scratch_bytes + ring_bytes);
    if (!band) return false;
    band += -(uintptr_t)band % 64;
    Ring ring = {(ValuePair *)(band + band_bytes + scratch_bytes), ring_pitch / sizeof(ValuePair), ring_pairs - 1};
    // A row's last block is blended whole, so what lies past its end must be levels too.
    for (int pair = 0; pair < ring_pairs; pair++) memset(row_pair(&ring, pair) + values, 0, BLOCK * sizeof(ValuePair));

    for (int y = 0, rows_read = 0; y < axes[0].count; y++, out += values) {
        Span span = rows.spans[y];
        for (; rows_read < 2 * (span.first_pair + span.pairs); rows_read += BAND_ROWS) {
            for (int row = 0; row < smaller(BAND_ROWS, rows.length - rows_read); row++)
                read(source, rows.start + rows_read + row, columns.start, columns.length, band + row * pitch);
            resize_band(band, pitch, &columns, width, band + band_bytes, row_pair(&ring, rows_read / 2), ring.pitch);
        }
        blend_row(&ring, span, values, out);
    }
    return true;
}

void release_resample_memory(ResampleMemory *memory) {
    free(memory->row_taps.bytes), free(memory->column_taps.bytes), free(memory->rows.bytes);
}

typedef struct {
    const uint8_t *pixels;
    int64_t stride;
} Array;

static void read_array_row(const void *source, int row, int left, int width, uint8_t *out) {
    const Array *array = source;
    const uint8_t *pixels = array->pixels + row * array->stride + 3 * (size_t)left;
    for (size_t x = 0; x + 1 < (size_t)width; x++) memcpy(out + 4 * x, pixels + 3 * x, 4);
    memcpy(out + 4 * (size_t)(width - 1), pixels + 3 * (size_t)(width - 1), 3);
}

// Resizes RGB rows that lie `stride` bytes apart, as `resample_rows` does.
EXPORT void resample(const uint8_t *pixels, int64_t stride, const Axis axes[2], int64_t is_cubic, uint8_t *out,
                     bool *done) {
    ResampleMemory memory = {0};
    *done = resample_rows(read_array_row, &(Array){pixels, stride}, axes, is_cubic, false, &memory, out);
    release_resample_memory(&memory);
}
