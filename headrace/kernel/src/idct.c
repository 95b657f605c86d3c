// The inverse DCT of libjpeg's accurate integer method, and of its reduced sizes.
//
// Each is two products with a matrix of integers, first down the columns and then along the rows, with a rounding shift
// after each. libjpeg factorises the matrices, which changes nothing so long as no sum overflows. Its vector code does
// overflow, differently on each processor, on values that no encoder writes, so a block with such values is declined.
#include "jpeg.h"

// Frequencies are taken in the order 0 4 2 6 1 3 5 7. AT gives a coefficient's place in a block: row by row, except
// that AVX2 multiplies two rows at once, and has them interleaved.
#define RANK(frequency) ((frequency) % 2 ? 4 + (frequency) / 2 : (frequency) % 4 + (frequency) / 4)
#ifdef __AVX2__
#define AT(row, column) (RANK(row) / 2 * 16 + RANK(column) * 2 + RANK(row) % 2)
#else
#define AT(row, column) (RANK(row) * 8 + RANK(column))
#endif

// clang-format off
const uint8_t BLOCK_ORDER[64 + END_OF_BLOCK] = {
    AT(0, 0), AT(0, 1), AT(1, 0), AT(2, 0), AT(1, 1), AT(0, 2), AT(0, 3), AT(1, 2),
    AT(2, 1), AT(3, 0), AT(4, 0), AT(3, 1), AT(2, 2), AT(1, 3), AT(0, 4), AT(0, 5),
    AT(1, 4), AT(2, 3), AT(3, 2), AT(4, 1), AT(5, 0), AT(6, 0), AT(5, 1), AT(4, 2),
    AT(3, 3), AT(2, 4), AT(1, 5), AT(0, 6), AT(0, 7), AT(1, 6), AT(2, 5), AT(3, 4),
    AT(4, 3), AT(5, 2), AT(6, 1), AT(7, 0), AT(7, 1), AT(6, 2), AT(5, 3), AT(4, 4),
    AT(3, 5), AT(2, 6), AT(1, 7), AT(2, 7), AT(3, 6), AT(4, 5), AT(5, 4), AT(6, 3),
    AT(7, 2), AT(7, 3), AT(6, 4), AT(5, 5), AT(4, 6), AT(3, 7), AT(4, 7), AT(5, 6),
    AT(6, 5), AT(7, 4), AT(7, 5), AT(6, 6), AT(5, 7), AT(6, 7), AT(7, 6), AT(7, 7),
    [64 ... 63 + END_OF_BLOCK] = AT(7, 7),
};

enum { LARGEST_COEFFICIENT = 8191, LARGEST_BETWEEN_PASSES = 16383 };

// Row i gives samples i and size - 1 - i: the even frequencies' part, plus and minus the odd frequencies' part.
typedef struct {
    int size, first_shift, second_shift;
    int16_t rows[4][8];
} Basis;

static const Basis FULL = {8, 11, 18, {
    {8192,  8192,  10703,   4433, 11363,   9633,   6437,   2260},
    {8192, -8192,   4433, -10704,  9633,  -2259, -11362,  -6436},
    {8192, -8192,  -4433,  10704,  6437, -11362,   2261,   9633},
    {8192,  8192, -10703,  -4433,  2260,  -6436,   9633, -11363},
}};
static const Basis HALF = {4, 12, 19, {
    {16384, 0,  15137, -6270, 20995,   7373, -4926, -4176},
    {16384, 0, -15137,  6270,  8697, -17799, 11893, -1730},
}};
// Its first factor is 32768, which does not fit. So at this size the even part is doubled.
static const Basis QUARTER = {2, 13, 20, {
    {16384, 0, 0, 0, 29692, -10426, 6967, -5906},
}};
// clang-format on

void build_quantisation(Quantisation *table, const uint8_t *source) {
    if (!memcmp(table->source, source, 64)) return;
    memcpy(table->source, source, 64);
    for (int i = 0; i < 64; i++) {
        table->steps[BLOCK_ORDER[i]] = source[i];
        table->largest[BLOCK_ORDER[i]] = LARGEST_COEFFICIENT / larger(source[i], 1);
    }
}

#ifndef __AVX2__

// Transforms each column of a block. The loops here and below are shaped for a compiler to vectorise.
INLINE void pass(const int16_t *restrict in, const Basis *basis, int shift, int32_t *restrict out) {
#pragma GCC unroll 4
    for (int i = 0; i < basis->size / 2; i++) {
        const int16_t *row = basis->rows[i];
#pragma GCC unroll 1
        for (int x = 0; x < 8; x++) {
            int32_t even = row[0] * in[x] + row[1] * in[8 + x] + row[2] * in[16 + x] + row[3] * in[24 + x];
            int32_t odd = row[4] * in[32 + x] + row[5] * in[40 + x] + row[6] * in[48 + x] + row[7] * in[56 + x];
            even = (basis->size == 2 ? 2 * even : even) + (1 << (shift - 1));
            out[8 * i + x] = (even + odd) >> shift;
            out[8 * (basis->size - 1 - i) + x] = (even - odd) >> shift;
        }
    }
}

INLINE void interleave_halves(const int16_t *restrict in, int16_t *restrict out) {
    for (int i = 0; i < 32; i++) {
        out[2 * i] = in[i];
        out[2 * i + 1] = in[32 + i];
    }
}

// Uses `in` as scratch.
INLINE void transpose(int16_t *in, int16_t *out) {
    interleave_halves(in, out);
    interleave_halves(out, in);
    interleave_halves(in, out);
}

INLINE bool transform(int16_t *restrict block, const Quantisation *table, const Basis *basis, uint8_t *out,
                      ptrdiff_t stride) {
    int16_t values[64], transposed[64], excess = 0;
    int32_t samples[64];
    for (int i = 0; i < 64; i++) {
        excess |= (block[i] > table->largest[i]) | (block[i] < (int16_t)-table->largest[i]);
        values[i] = (int16_t)(block[i] * table->steps[i]);
        block[i] = 0;
    }
    if (excess) return false;

    pass(values, basis, basis->first_shift, samples);
    int32_t widest = 0;
    for (int i = 0; i < 8 * basis->size; i++) {
        widest |= abs(samples[i]);
        values[i] = (int16_t)samples[i];
    }
    if (widest > LARGEST_BETWEEN_PASSES) return false;

    transpose(values, transposed);
    pass(transposed, basis, basis->second_shift, samples);
    for (int i = 0; i < 8 * basis->size; i++) values[i] = (int16_t)samples[i];
    transpose(values, transposed);
    uint8_t bytes[64];
    for (int i = 0; i < 8 * basis->size; i++) bytes[i] = to_byte((int16_t)(transposed[i] + 128));
    for (int y = 0; y < basis->size; y++) memcpy(out + y * stride, bytes + 8 * y, basis->size);
    return true;
}

#else

INLINE void pass(const __m256i in[4], const Basis *basis, int shift, __m256i out[8]) {
#pragma GCC unroll 4
    for (int i = 0; i < basis->size / 2; i++) {
        const int16_t *row = basis->rows[i];
        __m256i even = _mm256_madd_epi16(in[0], FACTORS(row[0], row[1]));
        __m256i more = basis->size == 2 ? even : _mm256_madd_epi16(in[1], FACTORS(row[2], row[3]));
        even = _mm256_add_epi32(_mm256_add_epi32(even, _mm256_set1_epi32(1 << (shift - 1))), more);
        __m256i odd = _mm256_add_epi32(_mm256_madd_epi16(in[2], FACTORS(row[4], row[5])),
                                       _mm256_madd_epi16(in[3], FACTORS(row[6], row[7])));
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), shift);
        out[basis->size - 1 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), shift);
    }
}

// Packs four columns of eight samples into bytes, as eight rows of four.
INLINE __m256i pack_rows(const __m256i columns[4]) {
    __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(columns[0], columns[1]), _mm256_packs_epi32(columns[2], columns[3]));
    __m256i transpose = BYTES(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm256_xor_si256(_mm256_shuffle_epi8(bytes, transpose), _mm256_set1_epi8(-128));
}

// Stores rows 0, 1, 4 and 5.
INLINE void store_four_rows(__m256i rows, uint8_t *out, ptrdiff_t stride) {
    __m128i halves[2] = {_mm256_castsi256_si128(rows), _mm256_extracti128_si256(rows, 1)};
    for (int i = 0; i < 2; i++, out += 4 * stride) {
        _mm_storel_epi64((__m128i *)out, halves[i]);
        _mm_storel_epi64((__m128i *)(out + stride), _mm_unpackhi_epi64(halves[i], halves[i]));
    }
}

INLINE bool transform(int16_t *block, const Quantisation *table, const Basis *basis, uint8_t *out, ptrdiff_t stride) {
    __m256i zero = _mm256_setzero_si256(), excess = zero, widest = zero;
    __m256i values[4], samples[8] = {0}, pairs[4];
    for (int i = 0; i < 4; i++) {
        __m256i coefficients = LOAD(block + 16 * i);
        STORE(block + 16 * i, zero);
        excess =
            _mm256_or_si256(excess, _mm256_subs_epu16(_mm256_abs_epi16(coefficients), LOAD(table->largest + 16 * i)));
        values[i] = _mm256_mullo_epi16(coefficients, LOAD(table->steps + 16 * i));
    }
    pass(values, basis, basis->first_shift, samples);

    for (int i = 0; i < 4; i++) {
        pairs[i] = _mm256_packs_epi32(samples[2 * i], samples[2 * i + 1]);
        widest = _mm256_or_si256(widest, _mm256_abs_epi16(pairs[i]));
    }
    excess = _mm256_or_si256(excess, _mm256_subs_epu16(widest, _mm256_set1_epi16(LARGEST_BETWEEN_PASSES)));
    // Transposes, in units of a pair of frequencies.
    __m256i top_first = SHUFFLE_32(pairs[0], pairs[1], 0x88), top_second = SHUFFLE_32(pairs[0], pairs[1], 0xDD);
    __m256i bottom_first = SHUFFLE_32(pairs[2], pairs[3], 0x88), bottom_second = SHUFFLE_32(pairs[2], pairs[3], 0xDD);
    values[0] = _mm256_permute2x128_si256(top_first, bottom_first, 0x20);
    values[1] = _mm256_permute2x128_si256(top_second, bottom_second, 0x20);
    values[2] = _mm256_permute2x128_si256(top_first, bottom_first, 0x31);
    values[3] = _mm256_permute2x128_si256(top_second, bottom_second, 0x31);
    pass(values, basis, basis->second_shift, samples);

    __m256i left = pack_rows(samples);
    if (basis->size < 8) {
        uint8_t rows[32];
        STORE(rows, left);
        for (int y = 0; y < basis->size; y++) memcpy(out + y * stride, rows + 4 * y, basis->size);
    } else {
        __m256i right = pack_rows(samples + 4);
        store_four_rows(_mm256_unpacklo_epi32(left, right), out, stride);
        store_four_rows(_mm256_unpackhi_epi32(left, right), out + 2 * stride, stride);
    }
    return _mm256_testz_si256(excess, excess);
}

#endif

static bool average(int16_t *block, const Quantisation *table, uint8_t *out) {
    int sample = (block[0] * table->steps[0] + 4) >> 3;
    memset(block, 0, 64 * sizeof *block);
    *out = clamp(sample + 128, 0, 255);
    return abs(sample) < 512;  // beyond which libjpeg wraps around
}

bool inverse_dct(int16_t *block, const Quantisation *table, int size, uint8_t *out, ptrdiff_t stride) {
    if (size == 8) return transform(block, table, &FULL, out, stride);
    if (size == 4) return transform(block, table, &HALF, out, stride);
    return size == 2 ? transform(block, table, &QUARTER, out, stride) : average(block, table, out);
}
