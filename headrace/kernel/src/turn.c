// Gives the rows of an image as it is meant to be seen. If EXIF turns it, the decoded region is turned once, as RGB.
#include "jpeg.h"

enum { STRIP = 8 };  // stored rows are turned into columns this many at a time

// How an orientation makes the upright image: it mirrors the stored one, and then swaps rows with columns.
static bool mirrors_columns(int orientation) { return orientation % 4 >= 2 ? orientation != 6 : orientation == 8; }
static bool mirrors_rows(int orientation) { return orientation % 4 == 3 || orientation == 4 || orientation == 6; }

Region as_stored(Region upright, const Header *header, int shrink) {
    Region region = upright;
    if (swaps_sides(header)) region = (Region){upright.left, upright.top, upright.width, upright.height};
    if (mirrors_rows(header->orientation)) region.top = divide_up(header->height, shrink) - region.top - region.height;
    if (mirrors_columns(header->orientation))
        region.left = divide_up(header->width, shrink) - region.left - region.width;
    return region;
}

// Writes column x of a strip to the STRIP pixels at `out + x * step`.
static void transpose_strip(const uint32_t *restrict strip, size_t stride, int width, uint32_t *restrict out,
                            ptrdiff_t step) {
    int x = 0;
#ifdef __AVX2__
    for (; x + 4 <= width; x += 4) {
        __m256i rows[4];  // four pixels of row y, and of row y + 4
        for (int y = 0; y < 4; y++)
            rows[y] = _mm256_loadu2_m128i((const __m128i *)(strip + (y + 4) * stride + x),
                                          (const __m128i *)(strip + y * stride + x));
        __m256i left[2] = {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])};
        __m256i right[2] = {_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])};
        STORE(out + x * step, _mm256_unpacklo_epi64(left[0], left[1]));
        STORE(out + (x + 1) * step, _mm256_unpackhi_epi64(left[0], left[1]));
        STORE(out + (x + 2) * step, _mm256_unpacklo_epi64(right[0], right[1]));
        STORE(out + (x + 3) * step, _mm256_unpackhi_epi64(right[0], right[1]));
    }
#endif
    for (; x < width; x++)
        for (int y = 0; y < STRIP; y++) out[x * step + y] = strip[y * stride + x];
}

bool turn_upright(Decoder *decoder, const Header *header, Region upright, int shrink) {
    Turned *turned = &decoder->turned;
    turned->is_used = header->orientation != UPRIGHT;
    if (!turned->is_used) return true;
    Region stored = as_stored(upright, header, shrink);
    turned->held = upright;
    turned->stride = STRIP * divide_up(upright.width, STRIP);
    size_t scratch_bytes = colour_scratch_bytes(stored.width), stride = 16 * divide_up(stored.width, 16);
    uint32_t *out = reserve(&turned->pixels, 4 * turned->stride * upright.height);
    uint8_t *scratch = reserve(&decoder->colour_rows, scratch_bytes + 4 * STRIP * stride);
    if (!out || !scratch) return false;

    uint32_t *strip = (uint32_t *)(scratch + scratch_bytes);
    bool is_mirrored = mirrors_columns(header->orientation);
    for (int y = 0; y < stored.height; y++) {
        int row = stored.top + (mirrors_rows(header->orientation) ? stored.height - 1 - y : y);
        uint32_t *restrict pixels = strip + y % STRIP * stride;
        convert_row(&decoder->planes, row, stored.left, stored.width, scratch, (uint8_t *)pixels);
        if (!swaps_sides(header)) {
            uint32_t *restrict to = out + y * turned->stride;
            for (int x = 0; x < stored.width; x++) to[x] = pixels[is_mirrored ? stored.width - 1 - x : x];
        } else if (y % STRIP == STRIP - 1 || y == stored.height - 1) {
            uint32_t *first = out + y / STRIP * STRIP + (is_mirrored ? (stored.width - 1) * turned->stride : 0);
            transpose_strip(strip, stride, stored.width, first, is_mirrored ? -turned->stride : turned->stride);
        }
    }
    return true;
}

const uint8_t *upright_row(const Decoder *decoder, int row, int left, int width, void *scratch, uint8_t *room) {
    const Turned *turned = &decoder->turned;
    if (turned->is_used) {
        const uint8_t *pixels = turned->pixels.bytes;
        return pixels + 4 * ((row - turned->held.top) * turned->stride + left - turned->held.left);
    }
    convert_row(&decoder->planes, row, left, width, scratch, room);
    return room;
}
