// The kernel's functions on images, which otherwise only Python calls.
#include "jpeg.h"

void read_sizes(int64_t count, const uint8_t *const *files, const int64_t *lengths, int64_t (*sizes)[2]);
void render(int64_t count, const uint8_t *const *files, const int64_t *lengths, EntryPoint *const *entry_points,
            const View *views, int64_t target_count, const Target *targets, const int64_t *places, bool *done);
void resample(const uint8_t *pixels, int64_t stride, const Axis axes[2], int64_t is_cubic, uint8_t *out, bool *done);
void recolour(int64_t count, uint8_t *const *images, int64_t pixel_count, const void *changes, int64_t change_count);
void blur(uint8_t *pixels, int64_t height, int64_t width, int64_t radius_across, const uint16_t *weights_across,
          int64_t radius_down, const uint16_t *weights_down, bool *done);
void unfilter(const uint8_t *rows, int64_t count, int64_t stride, int64_t width, int64_t channels, uint8_t *out,
              int64_t out_stride);
void normalize(const uint8_t *pixels, int64_t images, int64_t count, const float *scales, const float *shifts,
               float *out);
