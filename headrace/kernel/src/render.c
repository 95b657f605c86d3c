// The JPEG functions that Python calls, each for many images. Image i is the `lengths[i]` bytes at `files[i]`.
#include "jpeg.h"

enum { LONGEST_RESIZED_SIDE = 1 << 20 };

// Writes each image's height and width, or two zeros if its header is declined.
EXPORT void read_sizes(int64_t count, const uint8_t *const *files, const int64_t *lengths, int64_t (*sizes)[2]) {
    for (int64_t i = 0; i < count; i++) {
        for (int line = 0; line < 10 && i + 4 < count; line++)  // a header is about ten cache lines
            if (64 * line < lengths[i + 4]) __builtin_prefetch(files[i + 4] + 64 * line);
        Header header;
        bool is_taken = read_header(files[i], lengths[i], &header);
        sizes[i][0] = is_taken ? header.height : 0;
        sizes[i][1] = is_taken ? header.width : 0;
    }
}

static bool lies_within(int start, int64_t length, int whole) {
    return start >= 0 && length > 0 && length <= whole && start <= whole - length;
}

static bool fits(const View *view, const Header *header, int64_t height, int64_t width) {
    int shrink = view->shrink;
    // simplejpeg is asked for a size, not a scale, and on an image this narrow a smaller scale may give that size.
    if (shrink != 1 && ((shrink != 2 && shrink != 4 && shrink != 8) || header->width < 8)) return false;
    return lies_within(view->source.top, view->source.height, divide_up(header->height, shrink)) &&
           lies_within(view->source.left, view->source.width, divide_up(header->width, shrink)) &&
           lies_within(view->window_top, height, view->resized_height) &&
           lies_within(view->window_left, width, view->resized_width) &&
           larger(view->resized_height, view->resized_width) <= LONGEST_RESIZED_SIDE;
}

static void release(Decoder *decoder) {
    Plane *plane = decoder->planes.plane;
    Buffer buffers[] = {decoder->scan.bytes, decoder->scan.starts, plane[0].samples, plane[1].samples,
                        plane[2].samples,    decoder->colour_rows, decoder->taps,    decoder->resize_rows};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free(buffers[i].bytes);
    free(decoder);
}

// Writes the view of each image as height×width×3 bytes, one after another from `out` on, and sets `done[i]` to
// whether it did. `entry_points[i]` is NULL, or ENTRY_POINTS words that belong to that image and began as zeros.
EXPORT void render(int64_t count, const uint8_t *const *files, const int64_t *lengths, EntryPoint *const *entry_points,
                   const View *views, int64_t height, int64_t width, uint8_t *out, bool *done) {
    Decoder *decoder = calloc(1, sizeof *decoder);
    for (int64_t i = 0; i < count; i++, out += (size_t)3 * height * width) {
        for (int line = 0; line < 24 && i + 1 < count; line++)  // all of a thumbnail
            if (64 * line < lengths[i + 1]) __builtin_prefetch(files[i + 1] + 64 * line);
        Header header;
        Resize resize;
        done[i] = decoder && read_header(files[i], lengths[i], &header) && fits(&views[i], &header, height, width) &&
                  plan_resize(decoder, &views[i], height, width, &resize) &&
                  decode_planes(decoder, &header, resize.needed, views[i].shrink, entry_points[i]) &&
                  resize_planes(decoder, &resize, out);
    }
    if (decoder) release(decoder);
}
