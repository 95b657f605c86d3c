// The JPEG functions that Python calls, each for many images. Image i is the `lengths[i]` bytes at `files[i]`.
#include "jpeg.h"

enum { LONGEST_RESIZED_SIDE = 1 << 20 };

// Writes each image's upright height and width, or two zeros if its header is declined.
EXPORT void read_sizes(int64_t count, const uint8_t *const *files, const int64_t *lengths, int64_t (*sizes)[2]) {
    for (int64_t i = 0; i < count; i++) {
        for (int line = 0; line < 10 && i + 4 < count; line++)  // a header is about ten cache lines
            if (64 * line < lengths[i + 4]) __builtin_prefetch(files[i + 4] + 64 * line);
        Header header;
        bool is_taken = read_header(files[i], lengths[i], &header);
        sizes[i][0] = is_taken ? upright_height(&header) : 0;
        sizes[i][1] = is_taken ? upright_width(&header) : 0;
    }
}

static bool lies_within(int start, int64_t length, int whole) {
    return start >= 0 && length > 0 && length <= whole && start <= whole - length;
}

static bool fits(const View *view, const Header *header, int64_t height, int64_t width) {
    int shrink = view->shrink;
    // simplejpeg is asked for a size, not a scale, and on an image this narrow a smaller scale may give that size.
    if (shrink != 1 && ((shrink != 2 && shrink != 4 && shrink != 8) || header->width < 8)) return false;
    if (view->filter < BILINEAR || view->filter > ANTIALIASED_BICUBIC) return false;
    return lies_within(view->source.top, view->source.height, divide_up(upright_height(header), shrink)) &&
           lies_within(view->source.left, view->source.width, divide_up(upright_width(header), shrink)) &&
           lies_within(view->window_top, height, view->resized_height) &&
           lies_within(view->window_left, width, view->resized_width) &&
           larger(view->resized_height, view->resized_width) <= LONGEST_RESIZED_SIDE;
}

static void release(Decoder *decoder) {
    Buffer buffers[] = {decoder->scan.bytes,  decoder->scan.starts, decoder->turned.pixels,
                        decoder->colour_rows, decoder->taps,        decoder->resize_rows};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free(buffers[i].bytes);
    for (int i = 0; i < 3; i++) free(decoder->coefficients[i].bytes), free(decoder->planes.plane[i].samples.bytes);
    release_resample_memory(&decoder->resample_memory);
    free(decoder);
}

// A region of the decoded image, as the source of an antialiased resize.
typedef struct {
    const Decoder *decoder;
    Region region;
    void *scratch;
} Decoded;

static void read_decoded_row(const void *source, int row, int left, int width, uint8_t *out) {
    const Decoded *decoded = source;
    Region region = decoded->region;
    const uint8_t *pixels =
        upright_row(decoded->decoder, region.top + row, region.left + left, width, decoded->scratch, out);
    if (pixels != out) memcpy(out, pixels, 4 * (size_t)width);
}

static bool write_view(Decoder *decoder, const View *view, int height, int width, uint8_t *out) {
    if (view->filter == BILINEAR) return resize_planes(decoder, view, height, width, out);
    Decoded decoded = {decoder, view->source, reserve(&decoder->colour_rows, colour_scratch_bytes(view->source.width))};
    Axis axes[2] = {{view->source.height, view->resized_height, view->window_top, height},
                    {view->source.width, view->resized_width, view->window_left, width}};
    return decoded.scratch && resample_rows(read_decoded_row, &decoded, axes, view->filter == ANTIALIASED_BICUBIC,
                                            view->flip, &decoder->resample_memory, out);
}

static Region around(Region a, Region b) {
    int top = smaller(a.top, b.top), left = smaller(a.left, b.left);
    int bottom = larger(a.top + a.height, b.top + b.height), right = larger(a.left + a.width, b.left + b.width);
    return (Region){top, left, bottom - top, right - left};
}

// Decodes the region that holds all of an image's views, which must have one scale.
static bool decode_for(Decoder *decoder, const Header *header, int64_t count, const View *views, const Target *targets,
                       EntryPoint *entry_points) {
    Region region = {0};
    for (int64_t n = 0; n < count; n++) {
        const View *view = &views[n];
        int64_t height = targets[n].height, width = targets[n].width;
        if (view->shrink != views->shrink || !fits(view, header, height, width)) return false;
        Region needed = view->filter == BILINEAR ? needed_for_bilinear(view, height, width) : view->source;
        region = n ? around(region, needed) : needed;
    }
    Region stored = as_stored(region, header, views->shrink);
    bool is_decoded = header->is_progressive ? decode_progressive(decoder, *header, stored, views->shrink)
                                             : decode_baseline(decoder, header, stored, views->shrink, entry_points);
    return is_decoded && turn_upright(decoder, header, region, views->shrink);
}

// Each image has one view for each target, and `views` has them image by image. This writes those of image i to place
// `places[i]` of the targets, and sets `done[i]` to whether it did. `entry_points[i]` is NULL, or ENTRY_POINTS words
// that belong to that image and began as zeros.
EXPORT void render(int64_t count, const uint8_t *const *files, const int64_t *lengths, EntryPoint *const *entry_points,
                   const View *views, int64_t target_count, const Target *targets, const int64_t *places, bool *done) {
    Decoder *decoder = calloc(1, sizeof *decoder);
    for (int64_t i = 0; i < count; i++, views += target_count) {
        for (int line = 0; line < 24 && i + 1 < count; line++)  // all of a thumbnail
            if (64 * line < lengths[i + 1]) __builtin_prefetch(files[i + 1] + 64 * line);
        Header header;
        done[i] = decoder && read_header(files[i], lengths[i], &header) &&
                  decode_for(decoder, &header, target_count, views, targets, entry_points[i]);
        for (int64_t n = 0; done[i] && n < target_count; n++) {
            int64_t height = targets[n].height, width = targets[n].width;
            done[i] = write_view(decoder, &views[n], height, width, targets[n].pixels + places[i] * 3 * height * width);
        }
    }
    if (decoder) release(decoder);
}
