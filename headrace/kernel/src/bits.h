// Reads the symbols of one block from an unstuffed scan. Nothing here checks for the end of the data: see unstuff.c.
#pragma once

#include "jpeg.h"

typedef struct {
    uint64_t window;  // the next bits, from the top
    uint64_t count;   // how many of them lie before `next`
    const uint8_t *next;
} Bits;

// Tops the window up to at least 56 bits, without a branch.
INLINE void refill(Bits *bits) {
    uint64_t word;
    memcpy(&word, bits->next, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    bits->window |= word >> bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

// Drops the number of bits that an entry's low six bits give. That is at most 31, so after a refill it leaves enough
// for the next lookup, which then need not wait for the next refill.
INLINE void consume(Bits *bits, uint32_t entry) {
    bits->window <<= entry & 63;
    bits->count -= entry & 63;
}

INLINE Bits bits_at(const uint8_t *bytes, uint32_t position) {
    Bits bits = {.next = bytes + position / 8};
    refill(&bits);
    consume(&bits, position % 8);
    return bits;
}

INLINE uint32_t position_of(const Bits *bits, const uint8_t *bytes) {
    return (uint32_t)(8 * (bits->next - bytes) - bits->count);
}

// Returns the entry of the next symbol, or 0 if the bits hold none.
INLINE uint32_t peek_symbol(Bits *bits, const Huffman *table) {
    uint32_t entry = table->symbols[bits->window >> (64 - LOOKUP_BITS)];
    refill(bits);
    return RARELY(!entry) ? long_symbol(table, bits->window) : entry;
}

INLINE int16_t value_of(const Bits *bits, uint32_t entry) {
    return (int16_t)((bits->window >> (-entry & 63)) + (entry >> 16));
}

INLINE int16_t take_value(Bits *bits, uint32_t entry) {
    int16_t value = value_of(bits, entry);
    consume(bits, entry);
    return value;
}

// Adds the block's DC difference to `predictor`, which is then its first coefficient.
INLINE bool read_dc(Bits *bits, const Huffman *table, int16_t *predictor) {
    uint32_t entry = peek_symbol(bits, table);
    *predictor = (int16_t)(*predictor + take_value(bits, entry));
    return entry;
}

// Reads the coefficients after zigzag index `index` into a zeroed block, or drops them if `block` is NULL.
INLINE bool read_ac(Bits *bits, const Huffman *table, size_t index, int16_t *block) {
    do {
        uint32_t entry = peek_symbol(bits, table);
        if (RARELY(!entry)) return false;
        index += entry >> 8 & 255;
        int16_t value = take_value(bits, entry);
        if (block) block[BLOCK_ORDER[index]] = value;
    } while (index < 63);
    return true;
}

// Reads all of them. A lookup must wait for the one before, so each takes two symbols where it can.
INLINE bool read_ac_in_pairs(Bits *bits, const Huffman *table, int16_t *block) {
    for (size_t index = 0;;) {
        size_t start = bits->window >> (64 - LOOKUP_BITS);
        uint32_t first = table->symbols[start], both = table->pairs[start];
        refill(bits);
        if (RARELY(!first) && !(both = first = long_symbol(table, bits->window))) return false;
        size_t after_first = index + (first >> 8 & 255);
        block[BLOCK_ORDER[after_first]] = value_of(bits, first);
        index += both >> 8 & 255;
        if (index >= 63) {
            if (RARELY((after_first >= 63) & (both != first))) {  // the block is full, and the second is the next one's
                consume(bits, first);
            } else {
                block[BLOCK_ORDER[index]] = take_value(bits, both);
            }
            return true;
        }
        block[BLOCK_ORDER[index]] = take_value(bits, both);
    }
}

// Passes over a block's AC coefficients, several symbols at a time.
INLINE bool skip_ac(Bits *bits, const Huffman *table) {
    for (size_t index = 0;;) {
        uint32_t entry = table->skips[bits->window >> (64 - SKIP_BITS)];
        refill(bits);
        if (RARELY(!entry)) {
            if (!(entry = long_symbol(table, bits->window))) return false;
            entry = (entry >> 8 & 255) << 6 | (entry & 63);
        }
        size_t reached = index + (entry >> 6);
        if (reached >= 63) {
            // A full block has no closing symbol, so the entry may take in bits that belong to the next block.
            bool overshoots = reached != 63 && reached - SKIP_END_OF_BLOCK >= 63;
            if (overshoots) return read_ac(bits, table, index, NULL);
            consume(bits, entry);
            return true;
        }
        consume(bits, entry);
        index = reached;
    }
}
