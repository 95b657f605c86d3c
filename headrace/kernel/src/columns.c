// Gathers the wanted rows of a column from its row groups, each in one pass over Arrow's own buffers.
#include "kernel.h"

enum { PREFETCHED_ROWS = 24, PREFETCHED_SPANS = 8 };

// A column of one row group. Python fills it, as five 64-bit words.
typedef struct {
    int64_t end;              // of its wanted rows, in `rows` and `places`
    const uint8_t *validity;  // a bit for each row, or NULL if none is null
    int64_t first;            // Arrow's offset: where row 0 is in `validity` and `values`
    const uint8_t *values;    // numbers, or for cells of any length their 64-bit offsets
    const uint8_t *items;     // what those offsets count from
} Piece;

INLINE bool is_valid(const Piece *piece, int64_t row) {
    return !piece->validity || (piece->validity[row / 8] >> row % 8 & 1);
}

INLINE void take_sized(const Piece *piece, int64_t i, const int64_t *rows, const int64_t *places, int size,
                       uint8_t *out) {
    const uint8_t *values = piece->values + piece->first * size;
    for (int64_t end = piece->end; i < end; i++) {
        if (i + PREFETCHED_ROWS < end) __builtin_prefetch(values + rows[i + PREFETCHED_ROWS] * size);
        memcpy(out + places[i] * size, values + rows[i] * size, size);
    }
}

// Copies row rows[i] to out[places[i]], for numbers of 1, 2, 4 or 8 bytes. Clears valid[places[i]] for each null.
EXPORT void take_numbers(int64_t count, const Piece *pieces, const int64_t *rows, const int64_t *places, int64_t size,
                         uint8_t *out, bool *valid) {
    int64_t start = 0;
    for (const Piece *piece = pieces; piece < pieces + count; start = piece++->end) {
        if (size == 1) take_sized(piece, start, rows, places, 1, out);
        if (size == 2) take_sized(piece, start, rows, places, 2, out);
        if (size == 4) take_sized(piece, start, rows, places, 4, out);
        if (size == 8) take_sized(piece, start, rows, places, 8, out);
        for (int64_t i = start; piece->validity && i < piece->end; i++)
            valid[places[i]] = is_valid(piece, piece->first + rows[i]);
    }
}

// Finds where each cell lies, and how many items of `size` bytes it has. A null has a length of -1.
EXPORT void find_spans(int64_t count, const Piece *pieces, const int64_t *rows, const int64_t *places, int64_t size,
                       uintptr_t *addresses, int64_t *lengths) {
    int64_t i = 0;
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        const int64_t *offsets = (const int64_t *)piece->values + piece->first;
        for (; i < piece->end; i++) {
            int64_t row = rows[i];
            addresses[places[i]] = (uintptr_t)piece->items + offsets[row] * size;
            lengths[places[i]] = is_valid(piece, piece->first + row) ? offsets[row + 1] - offsets[row] : -1;
        }
    }
}

// Copies the spans end to end.
EXPORT void join_spans(int64_t count, const uint8_t *const *addresses, const int64_t *lengths, int64_t size,
                       uint8_t *out) {
    for (int64_t i = 0; i < count; i++) {
        if (i + PREFETCHED_SPANS < count) __builtin_prefetch(addresses[i + PREFETCHED_SPANS]);
        if (lengths[i] <= 0) continue;
        memcpy(out, addresses[i], lengths[i] * size);
        out += lengths[i] * size;
    }
}
