// An antialiased bilinear or bicubic resize with Pillow's arithmetic, in two files:
//
//   resample_taps.c  works out which samples each output blends, and their weights
//   resample.c       blends along each row first, rounds to bytes, and then blends along each column
#pragma once

#include "kernel.h"

// One direction: `source` samples become `resized`, of which `count` are kept from `first` on.
typedef struct {
    int32_t source, resized, first, count;
} Axis;

// The weights of two neighbouring samples. A weight has 22 bits after the point, and is (high << LOW_BITS) + low, so
// that vector code can multiply in 16 bits, a pair at a time.
enum { WEIGHT_BITS = 22, LOW_BITS = 11 };
typedef struct {
    int16_t high[2], low[2];
} WeightPair;

// One output is the weighted sum of `pairs` pairs of samples.
typedef struct {
    int first_pair, pairs;
    const WeightPair *weights;
} Span;

// Pair 0 is sample `start` and the one after it. The spans touch `length` samples, and perhaps one more with no weight.
typedef struct {
    int start, length, most_pairs;
    Span *spans;  // one for each output, and then SPARE_SPANS that are empty
} Taps;

enum { SPARE_SPANS = 3 };

bool make_taps(Taps *taps, Axis axis, bool is_cubic, bool is_reversed, Buffer *memory);

// Writes `width` pixels of a source's row, of four bytes each. It may write up to SLACK_BYTES more.
typedef void ReadRow(const void *source, int row, int left, int width, uint8_t *out);

typedef struct {
    Buffer row_taps, column_taps, rows;
} ResampleMemory;

// Writes the kept window to `out` as RGB, mirrored left to right if `flip`. `axes` has the vertical one and then the
// horizontal one. Returns false if memory has run out.
bool resample_rows(ReadRow *read, const void *source, const Axis axes[2], bool is_cubic, bool flip,
                   ResampleMemory *memory, uint8_t *out);
void release_resample_memory(ResampleMemory *memory);
