// Upsamples one row of the colour planes and converts it from YCbCr to RGB, with libjpeg's weights and rounding.
#include "jpeg.h"

// The factors of the conversion, in 1/65536.
enum { RED_CR = 91881, GREEN_CB = -22554, GREEN_CR = -46802, BLUE_CB = 116130, ONE = 65536 };

static size_t scratch_row_bytes(int width) { return ((size_t)width + SLACK_BYTES) / 64 * 64; }

// Two upsampled rows, and one of 16-bit sums that has half as many samples.
size_t colour_scratch_bytes(int width) { return 3 * scratch_row_bytes(width); }

static const uint8_t *sample_at(const Plane *plane, int row, int column) {
    const uint8_t *samples = plane->samples.bytes;
    return samples + (ptrdiff_t)(row - plane->held.top) * plane->held.width + (column - plane->held.left);
}

// Returns `width` samples of a colour plane that has half the resolution. Each takes 3/4 of the nearest stored sample
// and 1/4 of the next nearest, in each halved direction; the image's edges repeat.
static const uint8_t *upsample(const Planes *planes, const Plane *plane, int row, int left, int width,
                               uint16_t *restrict sums, uint8_t *restrict out) {
    int first = left / 2, last = (left + width - 1) / 2, count = last - first + 1;
    int near_row = planes->halved_down ? row / 2 : row;
    const uint8_t *restrict near = sample_at(plane, near_row, first);
    if (!planes->interpolates) {
        for (int i = 0; i < count; i++) out[2 * i] = out[2 * i + 1] = near[i];
        return out + left % 2;
    }
    int far_row = planes->halved_down ? clamp(near_row + (row % 2 ? 1 : -1), 0, plane->height - 1) : row;
    const uint8_t *restrict far = sample_at(plane, far_row, first);
    // A neighbour that is not held could affect only a sample that is not returned.
    int before = larger(first - 1, plane->held.left) - first;
    int after = smaller(last + 1, smaller(plane->width, plane->held.left + plane->held.width) - 1) - first;
    int whole_vectors = divide_up(count, 16);
    for (int i = 0; i < 16 * whole_vectors; i++) sums[i + 1] = 3 * near[i] + far[i];
    sums[0] = 3 * near[before] + far[before];
    sums[count + 1] = 3 * near[after] + far[after];
    uint16_t even_rounding = planes->halved_down ? 8 : 4, odd_rounding = planes->halved_down ? 7 : 8;
    for (int i = 0; i < 16 * whole_vectors; i++) {
        out[2 * i] = (uint16_t)(3 * sums[i + 1] + sums[i] + even_rounding) >> 4;
        out[2 * i + 1] = (uint16_t)(3 * sums[i + 1] + sums[i + 2] + odd_rounding) >> 4;
    }
    return out + left % 2;
}

// A factor that does not fit 16 bits is split into whole multiples of ONE and a rest. `scale` multiplies by that rest:
// it gives (value × factor + ONE / 2) >> 16.
#ifndef __AVX2__

INLINE int16_t scale(int16_t value, int16_t factor) {
    int16_t twice = (int16_t)((int16_t)(2 * value) * factor >> 16);
    return (int16_t)(twice + 1) >> 1;
}

static void to_rgb(const uint8_t *luma, const uint8_t *blue, const uint8_t *red, int width, uint8_t *restrict out) {
    for (int x = 0; x < 16 * divide_up(width, 16); x++) {
        int16_t y = luma[x], cb = blue[x] - 128, cr = red[x] - 128;
        int16_t green_part = (GREEN_CB * cb + (GREEN_CR + ONE) * cr + ONE / 2) >> 16;
        out[4 * x] = to_byte(y + cr + scale(cr, RED_CR - ONE));
        out[4 * x + 1] = to_byte(y - cr + green_part);
        out[4 * x + 2] = to_byte(y + 2 * cb + scale(cb, BLUE_CB - 2 * ONE));
        out[4 * x + 3] = 0;
    }
}

#else

INLINE __m256i load_16(const uint8_t *samples) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)samples));
}

INLINE __m256i scale(__m256i value, int factor) {
    __m256i twice = _mm256_mulhi_epi16(_mm256_add_epi16(value, value), _mm256_set1_epi16(factor));
    return _mm256_srai_epi16(_mm256_add_epi16(twice, _mm256_set1_epi16(1)), 1);
}

INLINE __m256i green_part(__m256i cb_and_cr) {
    __m256i sum = _mm256_madd_epi16(cb_and_cr, FACTORS(GREEN_CB, GREEN_CR + ONE));
    return _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(ONE / 2)), 16);
}

static void to_rgb(const uint8_t *luma, const uint8_t *blue, const uint8_t *red, int width, uint8_t *out) {
    for (int x = 0; x < width; x += 16) {
        __m256i y = load_16(luma + x), centre = _mm256_set1_epi16(128);
        __m256i cb = _mm256_sub_epi16(load_16(blue + x), centre), cr = _mm256_sub_epi16(load_16(red + x), centre);
        __m256i r = _mm256_add_epi16(_mm256_add_epi16(y, cr), scale(cr, RED_CR - ONE));
        __m256i b = _mm256_add_epi16(_mm256_add_epi16(y, _mm256_add_epi16(cb, cb)), scale(cb, BLUE_CB - 2 * ONE));
        __m256i g =
            _mm256_packs_epi32(green_part(_mm256_unpacklo_epi16(cb, cr)), green_part(_mm256_unpackhi_epi16(cb, cr)));
        g = _mm256_add_epi16(_mm256_sub_epi16(y, cr), g);

        __m256i r_then_b = _mm256_packus_epi16(r, b), g_then_0 = _mm256_packus_epi16(g, _mm256_setzero_si256());
        __m256i rg = _mm256_unpacklo_epi8(r_then_b, g_then_0), b0 = _mm256_unpackhi_epi8(r_then_b, g_then_0);
        __m256i low = _mm256_unpacklo_epi16(rg, b0), high = _mm256_unpackhi_epi16(rg, b0);
        STORE(out + 4 * x, _mm256_permute2x128_si256(low, high, 0x20));
        STORE(out + 4 * x + 32, _mm256_permute2x128_si256(low, high, 0x31));
    }
}

#endif

void convert_row(const Planes *planes, int row, int left, int width, void *scratch, uint8_t *out) {
    size_t row_bytes = scratch_row_bytes(width);
    uint8_t *rows = scratch;
    const uint8_t *colour[2];
    for (int i = 0; i < 2; i++) {
        const Plane *plane = &planes->plane[i + 1];
        if (planes->components == 1) {
            colour[i] = memset(rows + i * row_bytes, 128, width);
        } else if (planes->halved_across) {
            colour[i] =
                upsample(planes, plane, row, left, width, (uint16_t *)(rows + 2 * row_bytes), rows + i * row_bytes);
        } else {
            colour[i] = sample_at(plane, row, left);
        }
    }
    to_rgb(sample_at(&planes->plane[0], row, left), colour[0], colour[1], width, out);
}
