// Turns RGB pixels into the planes of floats that a model takes.
#include "channels.h"

// Writes level × scale + shift.
INLINE void scale_levels(const int16_t *levels, int count, float scale, float shift, float *restrict out) {
    int i = 0;
#ifdef __AVX2__
    // A batch outgrows the cache, so its stores bypass it, and the memory need not be read before it is overwritten.
    for (; i < count && (uintptr_t)(out + i) % 32; i++) out[i] = levels[i] * scale + shift;
    for (; i + 8 <= count; i += 8) {
        __m256 floats = _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)(levels + i))));
        _mm256_stream_ps(out + i, floats * scale + shift);
    }
#endif
    for (; i < count; i++) out[i] = levels[i] * scale + shift;
}

// Turns images of `count` pixels into three planes each, with the scale and the shift of each channel.
EXPORT void normalize(const uint8_t *pixels, int64_t images, int64_t count, const float *scales, const float *shifts,
                      float *out) {
    for (_Alignas(32) Channels channels; images-- > 0; pixels += 3 * count, out += 3 * count) {
        for (int64_t first = 0; first < count; first += RUN) {
            int length = count - first < RUN ? count - first : RUN;
            split(pixels + 3 * first, length, channels);
            for (int c = 0; c < 3; c++)
                scale_levels(channels[c], length, scales[c], shifts[c], out + c * count + first);
        }
    }
#ifdef __AVX2__
    _mm_sfence();
#endif
}
