// Decodes a region of a progressive JPEG. Each of its scans adds some frequencies to all blocks, or one more bit.
//
// Every scan is read only down to the region's last row. A refining scan has a bit for each coefficient that is not
// zero so far, so it cannot be followed without knowing which those are. The blocks above and beside the region keep
// just that, as a mask; only those inside it keep their coefficients.
#include "bits.h"

enum { UNSEEN = -1, MOST_SCANS = 64 };

// What the scans have told of one component. Lengths are in its blocks.
typedef struct {
    int down, across;   // in an MCU
    int rows, columns;  // that a scan of this component alone has, down to the end of `kept`
    int all_rows;       // that such a scan has in all
    Region kept;
    int16_t (*blocks)[64];  // those of `kept`
    uint64_t *nonzero;      // for each of rows × columns, bit k is set if zigzag coefficient k is not zero
    int8_t known_bit[64];   // the lowest bit that has been read of each coefficient, or UNSEEN
} Coefficients;

// The place in one scan.
typedef struct {
    const uint8_t *bytes;
    const uint32_t *starts;  // of the present restart interval, and of those after it
    int interval, left;      // the MCUs in an interval, and those still to come in this one
    Bits bits;
    int empty_blocks;  // how many more have no new coefficient
    int16_t predictors[3];
} Reader;

// For each byte, the places of its set bits.
static uint8_t SET_BITS[256][8];

static __attribute__((constructor)) void list_set_bits(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0, count = 0; bit < 8; bit++)
            if (byte >> bit & 1) SET_BITS[byte][count++] = bit;
}

// Lists the places of a mask's set bits, and returns their number. It writes up to eight more.
INLINE size_t list_places(uint64_t mask, uint8_t *places) {
    size_t count = 0;
#pragma GCC unroll 8
    for (int byte = 0; byte < 8; byte++, mask >>= 8) {
        uint64_t eight;
        memcpy(&eight, SET_BITS[mask & 255], 8);
        eight += byte * 0x0808080808080808u;
        memcpy(places + count, &eight, 8);
        count += count_bits(mask & 255);
    }
    return count;
}

INLINE void begin_mcu(Reader *reader) {
    if (RARELY(!reader->left)) {
        reader->bits = bits_at(reader->bytes, 8 * *++reader->starts);
        reader->left = reader->interval;
        reader->empty_blocks = 0;
        memset(reader->predictors, 0, sizeof reader->predictors);
    }
    reader->left--;
}

INLINE bool is_within_data(const Reader *reader) {
    return position_of(&reader->bits, reader->bytes) <= 8 * reader->starts[1];
}

// Returns a block's coefficients, or `spare` if they are not kept.
INLINE int16_t *block_at(const Coefficients *own, int row, int column, int16_t *spare) {
    unsigned y = row - own->kept.top, x = column - own->kept.left;
    return y < (unsigned)own->kept.height && x < (unsigned)own->kept.width ? own->blocks[y * own->kept.width + x]
                                                                           : spare;
}

// Appends `count` bits to `word`. The window must have that many.
INLINE uint64_t append_bits(uint64_t word, Bits *bits, size_t count) {
    word = word << count | bits->window >> 1 >> (63 - count);
    consume(bits, count);
    return word;
}

// The same for up to 63 bits, whatever the window has.
INLINE uint64_t append_many_bits(uint64_t word, Bits *bits, size_t count) {
    refill(bits);
    if (RARELY(count > 32)) {
        word = append_bits(word, bits, 32);
        count -= 32;
        refill(bits);
    }
    return append_bits(word, bits, count);
}

static bool read_dc_scan(Reader reader, const Scan *scan, const Huffman *const *tables, Coefficients *all) {
    // The MCU of a scan that has one component is a single block.
    const Coefficients *first = &all[scan->component[0]];
    bool is_alone = scan->components == 1;
    int rows = is_alone ? first->rows : (first->kept.top + first->kept.height) / first->down;
    int columns = is_alone ? first->columns : divide_up(first->columns, first->across);
    for (int row = 0; row < rows; row++) {
        for (int column = 0; column < columns; column++) {
            begin_mcu(&reader);
            for (int i = 0; i < scan->components; i++) {
                const Coefficients *own = &all[scan->component[i]];
                int down = is_alone ? 1 : own->down, across = is_alone ? 1 : own->across;
                for (int y = 0; y < down; y++) {
                    for (int x = 0; x < across; x++) {
                        int16_t spare = 0, *dc = block_at(own, row * down + y, column * across + x, &spare);
                        if (scan->refines) {
                            *dc |= append_many_bits(0, &reader.bits, 1) << scan->bit;
                        } else {
                            if (!read_dc(&reader.bits, tables[i], &reader.predictors[i])) return false;
                            *dc = (int16_t)(reader.predictors[i] * (1 << scan->bit));
                        }
                    }
                }
            }
            if (!is_within_data(&reader)) return false;
        }
    }
    return true;
}

// Reads the high bits of a block's coefficients from `scan.first` to `scan.last`.
INLINE bool read_first_bits(Reader *reader, Scan scan, const Huffman *table, int16_t *block, uint64_t *nonzero) {
    if (reader->empty_blocks) {
        reader->empty_blocks--;
        return true;
    }
    size_t index = scan.first - 1;
    uint64_t found = 0;
    do {
        uint32_t entry = peek_symbol(&reader->bits, table), advance = entry >> 8 & 255;
        if (RARELY(!entry)) return false;
        int value = take_value(&reader->bits, entry);
        if (advance == END_OF_BLOCK) {
            reader->empty_blocks = value - 1;
            break;
        }
        index += advance;
        block[BLOCK_ORDER[index]] = (int16_t)(value * (1 << scan.bit));
        found |= (uint64_t)(value != 0) << (index & 63);
    } while (index < (size_t)scan.last);
    *nonzero |= found;
    return index <= (size_t)scan.last;
}

// Reads one more bit of those coefficients. A symbol passes some that are zero so far and sets the next, and then
// comes a correction bit for each of the others that it has passed.
INLINE bool read_next_bit(Reader *reader, Scan scan, const Huffman *table, int16_t *block, bool is_kept,
                          uint64_t *nonzero) {
    uint64_t band = (UINT64_MAX << scan.first) & (UINT64_MAX >> (63 - scan.last));
    uint64_t old = *nonzero & band, found = 0, corrections = 0;
    size_t old_count = count_bits(old), corrected = 0;
    if (!reader->empty_blocks) {
        uint8_t zeros[64 + 8];
        size_t zero_count = list_places(band & ~old, zeros), passed = 0, index;
        do {
            uint32_t entry = peek_symbol(&reader->bits, table), advance = entry >> 8 & 255;
            if (RARELY(!entry)) return false;
            int value = take_value(&reader->bits, entry);
            if (advance == END_OF_BLOCK) {
                reader->empty_blocks = value;
                break;
            }
            passed += advance;
            if (RARELY(passed > zero_count)) return false;
            index = zeros[passed - 1];
            size_t count = index + 1 - scan.first - passed - corrected;
            // The symbol took at most 17 of 56 bits, and the next lookup needs LOOKUP_BITS.
            corrections = RARELY(count > 24) ? append_many_bits(corrections, &reader->bits, count)
                                             : append_bits(corrections, &reader->bits, count);
            corrected += count;
            block[BLOCK_ORDER[index]] = (int16_t)(value * (1 << scan.bit));
            found |= (uint64_t)(value != 0) << index;
        } while (index < (size_t)scan.last);
        *nonzero |= found;
    }
    if (reader->empty_blocks) {
        reader->empty_blocks--;
        corrections = append_many_bits(corrections, &reader->bits, old_count - corrected);
    }
    if (!is_kept) return true;
    for (corrections = corrections << 1 << (63 - old_count); corrections; corrections <<= 1, old &= old - 1) {
        int16_t *value = &block[BLOCK_ORDER[__builtin_ctzll(old)]];
        *value += (*value >> 15 | 1) * (int)(corrections >> 63 << scan.bit);  // away from zero
    }
    return true;
}

INLINE bool read_ac_scan(Reader reader, Scan scan, const Huffman *table, Coefficients own, bool refines) {
    int16_t spare[64];
    for (int row = 0; row < own.rows; row++) {
        for (int column = 0; column < own.columns; column++, own.nonzero++) {
            begin_mcu(&reader);
            int16_t *block = block_at(&own, row, column, spare);
            bool is_read = refines ? read_next_bit(&reader, scan, table, block, block != spare, own.nonzero)
                                   : read_first_bits(&reader, scan, table, block, own.nonzero);
            if (!is_read || !is_within_data(&reader)) return false;
        }
    }
    return true;
}

static __attribute__((noinline)) bool read_first_ac_scan(Reader reader, Scan scan, const Huffman *table,
                                                         Coefficients own) {
    return read_ac_scan(reader, scan, table, own, false);
}

static __attribute__((noinline)) bool read_refining_ac_scan(Reader reader, Scan scan, const Huffman *table,
                                                            Coefficients own) {
    return read_ac_scan(reader, scan, table, own, true);
}

// Notes which bits a scan adds. Returns false unless they are the next ones.
static bool follows_in_order(const Scan *scan, Coefficients *own) {
    if (own->known_bit[0] == UNSEEN && scan->first) return false;
    for (int k = scan->first; k <= scan->last; k++) {
        if (own->known_bit[k] != (scan->refines ? scan->bit + 1 : UNSEEN)) return false;
        own->known_bit[k] = scan->bit;
    }
    return true;
}

// Returns the table for one of a scan's components, or NULL. Its values must be such that nothing overflows, even in
// the rows that are not read: libjpeg fails if a sum of DC differences leaves 32 bits.
static const Huffman *table_for(Decoder *decoder, const Header *header, int component, int64_t blocks) {
    const Scan *scan = &header->scan;
    bool is_ac = scan->first;
    int number = is_ac ? header->component[component].ac : header->component[component].dc;
    Huffman *table = &decoder->huffman[is_ac][number];
    if (!build_huffman(table, header->huffman[is_ac][number], is_ac ? PROGRESSIVE_AC : DC)) return NULL;
    if (!is_ac) return blocks << table->most_value_bits <= INT32_MAX ? table : NULL;
    return table->most_value_bits <= (scan->refines ? 1 : 15 - scan->bit) ? table : NULL;
}

// Reads the header's present scan. Returns the marker that follows it, or NULL.
static const uint8_t *read_one_scan(Decoder *decoder, const Header *header, Coefficients *all) {
    const Scan *scan = &header->scan;
    const Coefficients *first = &all[scan->component[0]];
    int mcus = scan->components == 1 ? first->all_rows * first->columns : all[1].all_rows * all[1].columns;
    const Huffman *tables[3] = {0};
    for (int i = 0; i < scan->components; i++) {
        Coefficients *own = &all[scan->component[i]];
        int64_t blocks = (int64_t)mcus * (scan->components == 1 ? 1 : own->down * own->across);
        if (!follows_in_order(scan, own)) return NULL;
        if (has_codes(scan) && !(tables[i] = table_for(decoder, header, scan->component[i], blocks))) return NULL;
    }
    int interval = header->restart_interval ? header->restart_interval : mcus;
    const uint8_t *marker = unstuff(header, divide_up(mcus, interval), &decoder->scan);
    if (!marker) return NULL;
    Reader reader = {.bytes = decoder->scan.bytes.bytes, .starts = decoder->scan.starts.bytes};
    reader.interval = reader.left = interval;
    reader.bits = bits_at(reader.bytes, 0);
    bool is_read = !scan->first    ? read_dc_scan(reader, scan, tables, all)
                   : scan->refines ? read_refining_ac_scan(reader, *scan, tables[0], *first)
                                   : read_first_ac_scan(reader, *scan, tables[0], *first);
    return is_read ? marker : NULL;
}

static bool make_room(Coefficients *own, Buffer *memory, const Header *header, int component, Region mcus) {
    own->down = component ? 1 : header->blocks_down;
    own->across = component ? 1 : header->blocks_across;
    own->kept =
        (Region){mcus.top * own->down, mcus.left * own->across, mcus.height * own->down, mcus.width * own->across};
    own->all_rows = divide_up(header->height * own->down, 8 * header->blocks_down);
    own->rows = smaller(own->all_rows, own->kept.top + own->kept.height);
    own->columns = divide_up(header->width * own->across, 8 * header->blocks_across);
    memset(own->known_bit, UNSEEN, sizeof own->known_bit);
    size_t blocks = (size_t)own->kept.height * own->kept.width;
    size_t bytes = blocks * sizeof *own->blocks + (size_t)own->rows * own->columns * sizeof *own->nonzero;
    if (!(own->blocks = reserve(memory, bytes))) return false;
    own->nonzero = (uint64_t *)(own->blocks + blocks);
    memset(own->blocks, 0, bytes);
    return true;
}

static bool fill_plane(Plane *plane, const Coefficients *own, const Quantisation *quantisation) {
    ptrdiff_t stride = plane->held.width, size = plane->block_size;
    uint8_t *samples = reserve(&plane->samples, (size_t)plane->held.height * stride);
    if (!samples) return false;
    int16_t (*block)[64] = own->blocks;
    for (int y = 0; y < own->kept.height; y++)
        for (int x = 0; x < own->kept.width; x++)
            if (!inverse_dct(*block++, quantisation, size, samples + (y * stride + x) * size, stride)) return false;
    return true;
}

bool decode_progressive(Decoder *decoder, Header header, Region region, int shrink) {
    // A block takes at least one bit, so this bounds the memory by the file's size.
    if (divide_up(header.height, 8) * divide_up(header.width, 8) / 8 > header.end - header.scan.bytes) return false;
    Region mcus = lay_out(&decoder->planes, &header, region, shrink);
    Coefficients all[3];
    for (int i = 0; i < header.components; i++)
        if (!make_room(&all[i], &decoder->coefficients[i], &header, i, mcus)) return false;

    for (int scans = 1;; scans++) {
        const uint8_t *marker = read_one_scan(decoder, &header, all);
        if (marker && marker[1] == END_OF_IMAGE) break;
        if (!marker || scans == MOST_SCANS || !read_next_scan_header(marker, &header)) return false;
    }
    for (int i = 0; i < header.components; i++) {
        for (int k = 0; k < 64; k++)
            if (all[i].known_bit[k]) return false;  // libjpeg would guess at the missing bits
        int number = header.component[i].quantisation;
        build_quantisation(&decoder->quantisation[number], header.quantisation[number]);
        if (!fill_plane(&decoder->planes.plane[i], &all[i], &decoder->quantisation[number])) return false;
    }
    return true;
}
