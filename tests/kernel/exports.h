// The kernel's functions on images, which otherwise only Python calls.
#include "jpeg.h"

void read_sizes(int64_t count, const uint8_t *const *files, const int64_t *lengths, int64_t (*sizes)[2]);
void render(int64_t count, const uint8_t *const *files, const int64_t *lengths, EntryPoint *const *entry_points,
            const View *views, int64_t height, int64_t width, uint8_t *out, bool *done);
void resample(const uint8_t *pixels, int64_t stride, const void *axes, int64_t is_cubic, uint8_t *out, bool *done);
