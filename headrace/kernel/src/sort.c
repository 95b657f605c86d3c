// A radix argsort, for shuffling a window by its rows' hashes and for putting a ticket's rows in table order.
#include "kernel.h"

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS, PASSES = 3, INDEX_BITS = 64 - PASSES * DIGIT_BITS };

// Sorts by the keys' 33 highest bits that differ, and then by insertion. So it is quick only if few keys agree in all
// of those, as holds for hashes and for row ids. `count` is less than 2^31, and `spare` has as many words as `order`.
EXPORT void argsort(int64_t count, const uint64_t *keys, uint64_t *order, uint64_t *spare) {
    uint64_t least = UINT64_MAX, most = 0, index_mask = ((uint64_t)1 << INDEX_BITS) - 1;
    for (int64_t i = 0; i < count; i++) {
        least = keys[i] < least ? keys[i] : least;
        most = keys[i] > most ? keys[i] : most;
    }
    int bits = 64 - __builtin_clzll((most - least) | 1), dropped_bits = larger(bits - PASSES * DIGIT_BITS, 0);
    int passes = divide_up(bits - dropped_bits, DIGIT_BITS);

    uint64_t *from = passes % 2 ? spare : order, *to = passes % 2 ? order : spare;
    uint32_t starts[PASSES][DIGITS] = {{0}};
    for (int64_t i = 0; i < count; i++) {
        uint64_t key = (keys[i] - least) >> dropped_bits;
        from[i] = key << INDEX_BITS | i;
        for (int pass = 0; pass < passes; pass++) starts[pass][key >> pass * DIGIT_BITS & (DIGITS - 1)]++;
    }
    for (int pass = 0; pass < passes; pass++) {
        uint32_t *start = starts[pass];
        for (uint32_t digit = 0, total = 0; digit < DIGITS; digit++) {
            total += start[digit];
            start[digit] = total - start[digit];
        }
        for (int64_t i = 0; i < count; i++)
            to[start[from[i] >> (INDEX_BITS + pass * DIGIT_BITS) & (DIGITS - 1)]++] = from[i];
        uint64_t *sorted = to;
        to = from;
        from = sorted;
    }

    uint64_t previous = UINT64_MAX;
    for (int64_t i = 0; i < count; i++) {
        uint64_t key = order[i] >> INDEX_BITS, index = order[i] & index_mask;
        int64_t place = i;
        for (; key == previous && place && keys[order[place - 1]] > keys[index]; place--)
            order[place] = order[place - 1];
        order[place] = index;
        previous = key;
    }
}
