// Undoes a PNG's row filters. Each predicts a byte from the same channel of the pixels to its left, above it, and above
// that on the left, so nothing to the right of a crop or below it is needed.
#include "kernel.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };

// The channels of one pixel, and lanes to spare. The compiler turns this into the processor's own vectors.
typedef int16_t Pixel __attribute__((vector_size(16)));
typedef uint32_t PixelWords __attribute__((vector_size(16)));

// These move four bytes, whatever the number of channels.
INLINE Pixel load_pixel(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, 4);
    // The first and third byte go to the first two lanes, and the others to the next two.
    return (Pixel)(PixelWords){word, word >> 8} & 255;
}

INLINE void store_pixel(uint8_t *bytes, Pixel pixel) {
    uint32_t word = ((PixelWords)pixel)[0] | ((PixelWords)pixel)[1] << 8;
    memcpy(bytes, &word, 4);
}

INLINE Pixel choose(Pixel mask, Pixel if_set, Pixel otherwise) { return (mask & if_set) | (~mask & otherwise); }

// Whichever of the three is nearest to left + above - corner, and of equals the first.
INLINE Pixel paeth(Pixel left, Pixel above, Pixel corner) {
    Pixel is_less = left < above, low = choose(is_less, left, above), high = choose(is_less, above, left);
    Pixel threshold = 3 * corner - above - left;
    return choose(threshold > low, choose(high > threshold, corner, low), high);
}

INLINE Pixel predict(int filter, Pixel left, Pixel above, Pixel corner) {
    return filter == SUB ? left : filter == AVERAGE ? (left + above) >> 1 : paeth(left, above, corner);
}

INLINE void undo(int filter, const uint8_t *in, const uint8_t *previous, int64_t bytes, int64_t channels,
                 uint8_t *out) {
    Pixel left = {0}, corner = {0};
    uint8_t last[8] = {0};  // the row's end is read from a copy, since nothing need follow it
    int64_t x = 0;
    for (int is_end = 0; is_end < 2; is_end++) {
        if (is_end) in = memcpy(last, in, bytes - x);
        for (int64_t end = is_end ? bytes : bytes - 3; x < end; x += channels, in += channels) {
            Pixel above = load_pixel(previous + x);
            left = (load_pixel(in) + predict(filter, left, above, corner)) & 255;
            store_pixel(out + x, left);
            corner = above;
        }
    }
}

// `rows` has `count` rows, `stride` bytes apart: each is its filter's number, then pixels of 1 to 4 `channels`. This
// writes the first `width` pixels of each to `out`, in rows of `out_stride` bytes, of which 3 must be to spare. `out`
// starts with one more row, of zeros.
EXPORT void unfilter(const uint8_t *rows, int64_t count, int64_t stride, int64_t width, int64_t channels, uint8_t *out,
                     int64_t out_stride) {
    int64_t bytes = width * channels;
    for (int64_t y = 0; y < count; y++, rows += stride) {
        const uint8_t *restrict in = rows + 1, *previous = out + y * out_stride;
        uint8_t *restrict row = out + (y + 1) * out_stride;
        switch (rows[0]) {
        case SUB:
            undo(SUB, in, previous, bytes, channels, row);
            break;
        case UP:
            for (int64_t x = 0; x < bytes; x++) row[x] = in[x] + previous[x];
            break;
        case AVERAGE:
            undo(AVERAGE, in, previous, bytes, channels, row);
            break;
        case PAETH:
            undo(PAETH, in, previous, bytes, channels, row);
            break;
        default:
            memcpy(row, in, bytes);
        }
    }
}
