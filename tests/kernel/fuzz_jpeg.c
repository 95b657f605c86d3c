// A libFuzzer target: renders views of any bytes, and checks that entry points and the crop change no pixel. Bytes
// that do not start as a JPEG are taken for a PNG's rows.
#include "exports.h"

enum { VISITS = 3, MOST_TARGETS = 2, LONGEST_OUTPUT_SIDE = 40, MOST_PIXELS = 1 << 22 };

static int draw(uint64_t *state, int least, int most) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return least + (int)(*state >> 33) % (most - least + 1);
}

static View draw_view(uint64_t *state, const int64_t size[2], int shrink, int height, int width) {
    View view = {.shrink = shrink, .flip = draw(state, 0, 1), .filter = larger(draw(state, -1, 2), BILINEAR)};
    int rows = divide_up(size[0], view.shrink), columns = divide_up(size[1], view.shrink);
    view.source.height = draw(state, 1, rows);
    view.source.width = draw(state, 1, columns);
    view.source.top = draw(state, 0, rows - view.source.height);
    view.source.left = draw(state, 0, columns - view.source.width);
    view.resized_height = draw(state, height, 2 * height);
    view.resized_width = draw(state, width, 2 * width);
    view.window_top = draw(state, 0, view.resized_height - height);
    view.window_left = draw(state, 0, view.resized_width - width);
    return view;
}

static void adjust(uint64_t *state, uint8_t *pixels, int height, int width) {
    int16_t changes[4][2];
    for (int i = 0; i < 4; i++) changes[i][0] = draw(state, 0, 3), changes[i][1] = draw(state, 0, 32767);
    recolour(1, &pixels, height * width, changes, 4);

    uint16_t weights[20];
    for (int i = 0; i < 20; i++) weights[i] = draw(state, 0, 32768);
    bool done;
    blur(pixels, height, width, draw(state, 0, 19), weights, draw(state, 0, 19), weights, &done);

    float *planes = malloc(3 * height * width * sizeof *planes), ones[3] = {1, 1, 1};
    normalize(pixels, 1, height * width, ones, ones, planes);
    free(planes);
}

// Any bytes will do as pixels.
static void resample_and_adjust(uint64_t *state, const uint8_t *data, size_t length) {
    int width = draw(state, 1, 40), height = smaller(length / (3 * width), 60);
    if (!height) return;
    Axis axes[2] = {{height}, {width}};
    for (Axis *axis = axes; axis < axes + 2; axis++) {
        axis->resized = draw(state, 1, 80);
        axis->first = draw(state, 0, axis->resized - 1);
        axis->count = draw(state, 1, axis->resized - axis->first);
    }
    uint8_t *out = malloc(3 * axes[0].count * axes[1].count);
    bool done;
    resample(data + length - 3 * width * height, 3 * width, axes, draw(state, 0, 1), out, &done);
    adjust(state, out, axes[0].count, axes[1].count);
    free(out);
}

// As the PNG standard words it.
static int predicted(int filter, int left, int above, int corner) {
    int to_left = abs(above - corner), to_above = abs(left - corner), to_corner = abs(left + above - 2 * corner);
    int nearest = to_left <= to_above && to_left <= to_corner ? left : to_above <= to_corner ? above : corner;
    return filter > 4 ? 0 : (int[]){0, left, above, (left + above) / 2, nearest}[filter];
}

// The first three bytes choose the shape. The rows end with the input, so that reading past them is caught.
static void check_unfilter(const uint8_t *data, size_t length) {
    int channels = 1 + data[0] % 4, stored_width = 1 + data[1] % 50, width = 1 + data[2] % stored_width;
    int stride = 1 + stored_width * channels, count = (length - 3) / stride, out_stride = width * channels + 3;
    const uint8_t *rows = data + length - count * stride;
    uint8_t *out = calloc(1 + count, out_stride);
    unfilter(rows, count, stride, width, channels, out, out_stride);
    for (int y = 0; y < count; y++, rows += stride) {
        const uint8_t *above = out + y * out_stride, *row = above + out_stride;
        for (int x = 0; x < width * channels; x++) {
            int left = x < channels ? 0 : row[x - channels], corner = x < channels ? 0 : above[x - channels];
            if (row[x] != (uint8_t)(rows[1 + x] + predicted(rows[0], left, above[x], corner))) abort();
        }
    }
    free(out);
}

// A view's source region must have the same pixels alone as in the whole image, for which nothing is skipped.
static void check_crop(const uint8_t *data, int64_t length, const int64_t size[2], const View *view) {
    Region crop = view->source, all = {0, 0, divide_up(size[0], view->shrink), divide_up(size[1], view->shrink)};
    uint8_t *pixels[2];
    bool done[2];
    for (int i = 0; i < 2; i++) {
        Region region = i ? crop : all;
        pixels[i] = malloc(3 * region.height * region.width);
        render(1, &data, &length, &(EntryPoint *){NULL}, &(View){region, view->shrink, region.height, region.width}, 1,
               &(Target){region.height, region.width, pixels[i]}, &(int64_t){0}, &done[i]);
    }
    for (int y = 0; done[0] && y < crop.height; y++) {
        const uint8_t *expected = pixels[0] + 3 * ((crop.top + y) * all.width + crop.left);
        if (!done[1] || memcmp(pixels[1] + 3 * y * crop.width, expected, 3 * crop.width)) abort();
    }
    free(pixels[0]), free(pixels[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length) {
    if (length > 3 && data[0] != 0xFF) check_unfilter(data, length);
    const uint8_t *files[VISITS] = {data, data, data};
    int64_t lengths[VISITS] = {length, length, length}, places[VISITS] = {0, 1, 2}, size[1][2];
    read_sizes(1, files, lengths, size);
    if (!size[0][0] || size[0][0] * size[0][1] > MOST_PIXELS) return 0;

    uint64_t state = 0;
    for (size_t i = 0; i < length; i++) state = state * 31 + data[i];
    if (!draw(&state, 0, 3)) resample_and_adjust(&state, data, length);
    int targets = draw(&state, 1, MOST_TARGETS);
    Target plain[MOST_TARGETS], hinted[MOST_TARGETS];
    for (int n = 0; n < targets; n++) {
        int height = draw(&state, 1, LONGEST_OUTPUT_SIDE), width = draw(&state, 1, LONGEST_OUTPUT_SIDE);
        plain[n] = (Target){height, width, malloc(VISITS * 3 * height * width)};
        hinted[n] = (Target){height, width, malloc(VISITS * 3 * height * width)};
    }
    View views[VISITS * MOST_TARGETS];
    for (int i = 0; i < VISITS; i++) {
        int shrink = 1 << larger(draw(&state, -1, 3), 0);
        for (int n = 0; n < targets; n++)
            views[i * targets + n] = draw_view(&state, size[0], shrink, plain[n].height, plain[n].width);
    }

    if (!draw(&state, 0, 3)) check_crop(data, length, size[0], views);

    EntryPoint *points = calloc(ENTRY_POINTS, sizeof *points), *none[VISITS] = {0},
               *shared[VISITS] = {points, points, points};
    bool plain_done[VISITS], hinted_done[VISITS];
    render(VISITS, files, lengths, none, views, targets, plain, places, plain_done);
    render(VISITS, files, lengths, shared, views, targets, hinted, places, hinted_done);
    for (int i = 0; i < VISITS; i++) {
        if (plain_done[i] != hinted_done[i]) abort();
        for (int n = 0; plain_done[i] && n < targets; n++) {
            size_t bytes = 3 * plain[n].height * plain[n].width;
            if (memcmp(plain[n].pixels + i * bytes, hinted[n].pixels + i * bytes, bytes)) abort();
        }
    }
    // Entry points that belong to no image may give any pixels, but must stay within bounds.
    for (int i = 0; i < ENTRY_POINTS; i++) points[i] = (uint64_t)draw(&state, 0, 8 * length + 64) << 36 | state >> 28;
    render(1, files, lengths, shared, views, targets, hinted, places, hinted_done);
    for (int n = 0; n < targets; n++) free(plain[n].pixels), free(hinted[n].pixels);
    free(points);
    return 0;
}
