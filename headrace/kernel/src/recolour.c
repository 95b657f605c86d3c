// Changes the colours of RGB pixels in place, in loops that the compiler vectorises. `pixels.py` does the same in
// NumPy.
#include "channels.h"

enum { FACTOR_BITS = 10 };
enum { BRIGHTNESS, CONTRAST, SATURATION, HUE };

// The amount is a factor below 32 with FACTOR_BITS after the point, or for the hue 32,768ths of the circle.
typedef struct {
    int16_t kind, amount;
} Change;

INLINE int16_t least(int16_t a, int16_t b) { return a < b ? a : b; }
INLINE int16_t most(int16_t a, int16_t b) { return a > b ? a : b; }

// base + (level - base) × factor, rounded down.
INLINE int16_t moved(int16_t level, int16_t base, int16_t factor) {
    int16_t distance = (int16_t)((int16_t)((level - base) * (1 << (16 - FACTOR_BITS))) * factor >> 16);
    return least(most(base + distance, 0), 255);
}

static void stretch(Channels channels, int16_t base, int16_t factor) {
    for (int c = 0; c < 3; c++)
        for (int i = 0; i < RUN; i++) channels[c][i] = moved(channels[c][i], base, factor);
}

// Moves every pixel away from its own grey.
static void saturate(Channels channels, int16_t factor) {
    for (int i = 0; i < RUN; i++) {
        int16_t grey = (uint16_t)(77 * channels[0][i] + 150 * channels[1][i] + 29 * channels[2][i] + 128) >> 8;
        for (int c = 0; c < 3; c++) channels[c][i] = moved(channels[c][i], grey, factor);
    }
}

// An angle of less than two circles, as one of less than a circle.
INLINE int16_t wrapped(uint16_t angle, uint16_t circle) {
    uint16_t less = angle - circle;
    return less < angle ? less : angle;
}

// A pixel's circle is six times its chroma, so nothing is divided.
static void turn_hue(Channels channels, int16_t turn) {
    for (int i = 0; i < RUN; i++) {
        int16_t r = channels[0][i], g = channels[1][i], b = channels[2][i];
        int16_t top = most(r, most(g, b)), chroma = top - least(r, least(g, b)), circle = 6 * chroma;
        int16_t if_red = circle + g - b, if_green = 2 * chroma + b - r, if_blue = 4 * chroma + r - g;
        int16_t hue = top == g ? if_green : if_blue;
        hue = wrapped(top == r ? if_red : hue, circle);
        int16_t step = (int16_t)((int16_t)((int16_t)(4 * circle) * turn >> 16) + 1) >> 1;
        hue = wrapped(hue + step, circle);
        for (int c = 0; c < 3; c++) {
            int16_t angle = wrapped(hue + (5 - 2 * c) * chroma, circle);
            channels[c][i] = top - most(0, least(least(angle, 4 * chroma - angle), chroma));
        }
    }
}

// The sum of some pixels' grey levels, in thousandths.
static int64_t sum_of_greys(Channels channels, int count) {
    const int16_t shares[3] = {299, 587, 114};
    int32_t sum = 0;
    for (int c = 0; c < 3; c++)
        for (int i = 0; i < count; i++) sum += shares[c] * channels[c][i];
    return sum;
}

// Makes the changes from `first` up to `end` in one pass. Contrast turns on the grey level `mean`. Returns the mean
// grey of the result if `is_measured`.
static int one_pass(uint8_t *pixels, int64_t count, const Change *first, const Change *end, int mean,
                    bool is_measured) {
    _Alignas(32) Channels channels = {0};
    int64_t sum = 0;
    for (int64_t start = 0; start < count; start += RUN, pixels += 3 * RUN) {
        int length = count - start < RUN ? count - start : RUN;
        split(pixels, length, channels);
        for (const Change *change = first; change < end; change++) {
            if (change->kind == HUE) {
                turn_hue(channels, change->amount);
            } else if (change->kind == SATURATION) {
                saturate(channels, change->amount);
            } else {
                stretch(channels, change->kind == CONTRAST ? mean : 0, change->amount);
            }
        }
        if (is_measured) sum += sum_of_greys(channels, length);
        if (first < end) join(channels, length, pixels);
    }
    return (sum + 500 * count) / (1000 * count);
}

// Each of `count` images of `pixel_count` pixels has `change_count` changes of its own, which are made in order.
EXPORT void recolour(int64_t count, uint8_t *const *images, int64_t pixel_count, const Change *changes,
                     int64_t change_count) {
    for (int64_t i = 0; i < count; i++, changes += change_count) {
        const Change *first = changes, *end = changes + change_count;
        int mean = 0;
        for (const Change *change = first; change < end; change++) {
            if (change->kind != CONTRAST) continue;  // which needs the mean of the whole image, and so ends a pass
            mean = one_pass(images[i], pixel_count, first, change, mean, true);
            first = change;
        }
        one_pass(images[i], pixel_count, first, end, mean, false);
    }
}
