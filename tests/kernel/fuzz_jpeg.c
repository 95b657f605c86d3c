// A libFuzzer target: renders views of any bytes, and checks that entry points change no pixel.
#include "exports.h"

enum { VIEWS = 3, LONGEST_OUTPUT_SIDE = 40, MOST_PIXELS = 1 << 22 };

static int draw(uint64_t *state, int least, int most) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return least + (int)(*state >> 33) % (most - least + 1);
}

static View draw_view(uint64_t *state, const int64_t size[2], int height, int width) {
    View view = {.shrink = 1 << larger(draw(state, -1, 3), 0), .flip = draw(state, 0, 1)};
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

// Any bytes will do as pixels.
static void resample_some(uint64_t *state, const uint8_t *data, size_t length) {
    int width = draw(state, 1, 40), height = smaller(length / (3 * width), 60);
    if (!height) return;
    int32_t axes[2][4] = {{height}, {width}};
    for (int i = 0; i < 2; i++) {
        axes[i][1] = draw(state, 1, 80);
        axes[i][2] = draw(state, 0, axes[i][1] - 1);
        axes[i][3] = draw(state, 1, axes[i][1] - axes[i][2]);
    }
    uint8_t *out = malloc(3 * axes[0][3] * axes[1][3]);
    bool done;
    resample(data + length - 3 * width * height, 3 * width, axes, draw(state, 0, 1), out, &done);
    free(out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length) {
    const uint8_t *files[VIEWS] = {data, data, data};
    int64_t lengths[VIEWS] = {length, length, length}, size[1][2];
    read_sizes(1, files, lengths, size);
    if (!size[0][0] || size[0][0] * size[0][1] > MOST_PIXELS) return 0;

    uint64_t state = 0;
    for (size_t i = 0; i < length; i++) state = state * 31 + data[i];
    resample_some(&state, data, length);
    int height = draw(&state, 1, LONGEST_OUTPUT_SIDE), width = draw(&state, 1, LONGEST_OUTPUT_SIDE);
    View views[VIEWS];
    for (int i = 0; i < VIEWS; i++) views[i] = draw_view(&state, size[0], height, width);

    size_t view_bytes = 3 * height * width;
    uint8_t *plain = malloc(VIEWS * view_bytes), *hinted = malloc(VIEWS * view_bytes);
    EntryPoint *points = calloc(ENTRY_POINTS, sizeof *points), *none[VIEWS] = {0},
               *shared[VIEWS] = {points, points, points};
    bool plain_done[VIEWS], hinted_done[VIEWS];
    render(VIEWS, files, lengths, none, views, height, width, plain, plain_done);
    render(VIEWS, files, lengths, shared, views, height, width, hinted, hinted_done);
    for (int i = 0; i < VIEWS; i++) {
        if (plain_done[i] != hinted_done[i]) abort();
        if (plain_done[i] && memcmp(plain + i * view_bytes, hinted + i * view_bytes, view_bytes)) abort();
    }
    // Entry points that belong to no image may give any pixels, but must stay within bounds.
    for (int i = 0; i < ENTRY_POINTS; i++) points[i] = (uint64_t)draw(&state, 0, 8 * length + 64) << 36 | state >> 28;
    render(1, files, lengths, shared, views, height, width, hinted, hinted_done);
    free(plain);
    free(hinted);
    free(points);
    return 0;
}
