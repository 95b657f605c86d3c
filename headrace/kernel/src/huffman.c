// Builds the lookup tables that decode a symbol or two, or skip several, with one load. jpeg.h describes their entries.
#include "jpeg.h"

enum { SIXTEEN_ZEROS = 0xF0 };

// A symbol's low four bits are the size of the value that follows its code. That value is negative if it starts with 0.
static uint32_t symbol_entry(const Huffman *table, uint32_t code, int length, bool is_negative) {
    int symbol = table->source[16 + table->symbol_offset[length] + (int)code], size = symbol & 15;
    bool ends_block = table->kind != DC && !size && symbol != SIXTEEN_ZEROS;
    if (ends_block && table->kind == PROGRESSIVE_AC) {  // it ends 2^n blocks, plus as many as the next n bits say
        int n = symbol >> 4;
        return ((1u << n) - (code << n)) << 16 | END_OF_BLOCK << 8 | (length + n);
    }
    uint32_t advance = ends_block ? END_OF_BLOCK : (symbol >> 4) + 1;
    uint32_t bias = -(code << size) - (is_negative ? (1u << size) - 1 : 0);
    return bias << 16 | advance << 8 | (length + size);
}

static void fill(uint32_t *entries, int count, uint32_t entry) {
    for (int i = 0; i < count; i++) entries[i] = entry;
}

bool build_huffman(Huffman *table, const uint8_t *source, TableKind kind) {
    int size = 16 + count_symbols(source);
    if (kind == table->kind && size == table->source_size && !memcmp(source, table->source, size)) return true;
    table->source_size = 0;
    table->has_pairs = table->has_skips = false;
    table->kind = kind;
    table->most_value_bits = 0;
    memcpy(table->source, source, size);
    memset(table->symbols, 0, sizeof table->symbols);
    for (int i = 16; i < size; i++) {
        if (kind == DC && source[i] > 15) return false;
        table->most_value_bits = larger(table->most_value_bits, source[i] & 15);
    }

    int code = 0, index = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        int limit = code + source[length - 1];
        if (limit >= 1 << length) return false;  // no code may be all ones
        table->code_limit[length] = limit;
        table->symbol_offset[length] = index - code;
        for (; code < limit; code++, index++) {
            if (length >= LOOKUP_BITS) continue;  // an entry depends on the code and the next bit
            int half = 1 << (LOOKUP_BITS - length - 1);
            fill(table->symbols + 2 * code * half, half, symbol_entry(table, code, length, true));
            fill(table->symbols + (2 * code + 1) * half, half, symbol_entry(table, code, length, false));
        }
    }
    table->source_size = size;
    return true;
}

// Returns the entry for bits whose code is too long for `symbols`, or 0 if they start with no code at all.
uint32_t long_symbol(const Huffman *table, uint64_t bits) {
    for (int length = LOOKUP_BITS; length <= 16; length++) {
        int code = (int)(bits >> (64 - length));
        if (code < table->code_limit[length]) return symbol_entry(table, code, length, !(bits >> (63 - length) & 1));
    }
    return 0;
}

void build_pairs(Huffman *table) {
    if (table->has_pairs) return;
    memcpy(table->pairs, table->symbols, sizeof table->pairs);
    for (uint32_t start = 0; start < 1 << LOOKUP_BITS;) {
        uint32_t first = table->symbols[start];
        int length = first & 63, left = LOOKUP_BITS - length;
        if (!first || left < 2 || (first >> 8 & 255) == END_OF_BLOCK) {
            start++;
            continue;
        }
        // Codes are in order of length, so those that leave room for the bit after them come first.
        uint32_t *pairs = table->pairs + start, first_bits = start >> left;
        for (int rest = 0; rest < 2 * table->code_limit[left - 1]; rest++) {
            uint32_t second = table->symbols[rest << length];
            pairs[rest] = second + (first & 0xFFFF) - (first_bits << (second & 63) << 16);
        }
        start += 1 << left;
    }
    table->has_pairs = true;
}

// Fills the skip entries for every string of `known` bits: each is its first symbol, plus the entry for the bits that
// are left. Those for strings of n bits start at shorter[1 << n].
static void fill_skips(const Huffman *table, int known, const uint16_t *shorter, uint16_t *entries) {
    int filled = 0, index = 16;
    for (int length = 1; length <= known; length++) {
        for (int count = table->source[length - 1]; count--; index++) {
            int symbol = table->source[index], size = symbol & 15, left = known - length - size;
            bool ends_block = !size && symbol != SIXTEEN_ZEROS;
            uint16_t first = (ends_block ? SKIP_END_OF_BLOCK : (symbol >> 4) + 1) << 6 | (length + size);
            int end = filled + (1 << (known - length));
            if (ends_block || left <= 0) {
                while (filled < end) entries[filled++] = first;
            }
            for (; filled < end; filled += 1 << left)
                for (int rest = 0; rest < 1 << left; rest++)
                    entries[filled + rest] = first + shorter[(1 << left) + rest];
        }
    }
    memset(entries + filled, 0, ((1 << known) - filled) * sizeof *entries);
}

void build_skips(Huffman *table) {
    if (table->has_skips) return;
    uint16_t shorter[1 << SKIP_BITS];
    for (int known = 1; known < SKIP_BITS; known++) fill_skips(table, known, shorter, shorter + (1 << known));
    fill_skips(table, SKIP_BITS, shorter, table->skips);
    table->has_skips = true;
}
