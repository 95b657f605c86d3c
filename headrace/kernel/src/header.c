// Parses a JPEG's marker segments. Whatever libjpeg would warn of, or an ordinary encoder never writes, is declined.
#include "jpeg.h"

enum { BASELINE = 0xC0, EXTENDED = 0xC1, HUFFMAN = 0xC4, SCAN = 0xDA, QUANTISATION = 0xDB, RESTART_INTERVAL = 0xDD };
enum { JFIF = 0xE0, EXIF = 0xE1, ICC = 0xE2, ADOBE = 0xEE, LAST_APPLICATION = 0xEF, COMMENT = 0xFE };
enum { LONGEST_SIDE = 65500, ORIENTATION_TAG = 0x0112, TIFF_SHORT = 3 };
// A bit's position in the scan must fit the 28 bits that an entry point has for it.
enum { LONGEST_FILE = 1 << 25 };

typedef struct {
    const uint8_t *bytes;
    size_t length;
} Segment;

// What earlier segments said that later ones are checked against.
typedef struct {
    uint8_t ids[3];
    int profile_parts, profile_parts_seen;
} Seen;

static uint32_t read_number(const uint8_t *bytes, int size, bool big_endian) {
    uint32_t value = 0;
    for (int i = 0; i < size; i++) value = value << 8 | bytes[big_endian ? i : size - 1 - i];
    return value;
}

static int read_16(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

static bool starts_with(Segment segment, const char *prefix, size_t length) {
    return segment.length >= length && !memcmp(segment.bytes, prefix, length);
}

int count_symbols(const uint8_t *huffman_table) {
    int count = 0;
    for (int i = 0; i < 16; i++) count += huffman_table[i];
    return count;
}

static bool read_frame(Segment segment, Header *header, Seen *seen) {
    const uint8_t *bytes = segment.bytes;
    if (header->components || segment.length < 6 || bytes[0] != 8) return false;
    int count = bytes[5];
    if ((count != 1 && count != 3) || segment.length != 6 + 3 * (size_t)count) return false;
    header->height = read_16(bytes + 1);
    header->width = read_16(bytes + 3);
    header->components = count;
    for (int i = 0; i < count; i++) {
        const uint8_t *fields = bytes + 6 + 3 * i;
        int sampling = fields[1];
        bool is_usual = sampling == 0x11 || (i == 0 && (sampling == 0x21 || sampling == 0x22));
        if (!is_usual || fields[2] > 3 || memchr(seen->ids, fields[0], i)) return false;
        seen->ids[i] = fields[0];
        header->component[i].quantisation = fields[2];
    }
    header->blocks_across = count == 1 ? 1 : bytes[7] >> 4;
    header->blocks_down = count == 1 ? 1 : bytes[7] & 15;
    bool has_size = smaller(header->height, header->width) > 0 && larger(header->height, header->width) <= LONGEST_SIDE;
    return has_size && memcmp(seen->ids, "RGB", 3);
}

static bool read_quantisation(Segment segment, Header *header) {
    if (segment.length % 65) return false;
    for (size_t at = 0; at < segment.length; at += 65) {
        if (segment.bytes[at] > 3) return false;  // which includes a table of 16-bit steps
        header->quantisation[segment.bytes[at]] = segment.bytes + at + 1;
    }
    return true;
}

static bool read_huffman(Segment segment, Header *header) {
    size_t at = 0;
    while (at + 17 <= segment.length) {
        int is_ac = segment.bytes[at] >> 4, number = segment.bytes[at] & 15;
        int count = count_symbols(segment.bytes + at + 1);
        if (is_ac > 1 || number > 3 || count > 256) return false;
        header->huffman[is_ac][number] = segment.bytes + at + 1;
        at += 17 + count;
    }
    return at == segment.length;
}

// Whether the scan is the only one: it holds every coefficient of every component, and has the tables for them.
static bool read_scan(Segment segment, Header *header, const Seen *seen) {
    int count = header->components;
    if (!count || segment.length != 4 + 2 * (size_t)count || segment.bytes[0] != count) return false;
    for (int i = 0; i < count; i++) {
        const uint8_t *fields = segment.bytes + 1 + 2 * i;
        Component *component = &header->component[i];
        component->dc = fields[1] >> 4;
        component->ac = fields[1] & 15;
        if (fields[0] != seen->ids[i] || component->dc > 3 || component->ac > 3) return false;
        if (!header->huffman[0][component->dc] || !header->huffman[1][component->ac]) return false;
        if (!header->quantisation[component->quantisation]) return false;
    }
    return !memcmp(segment.bytes + 1 + 2 * count, "\0\x3F\0", 3);
}

// Whether EXIF data surely leaves the image as it is stored.
static bool is_upright(Segment exif) {
    bool big_endian = starts_with(exif, "Exif\0\0MM\0*", 10);
    if (exif.length < 14 || (!big_endian && !starts_with(exif, "Exif\0\0II*\0", 10))) return false;
    const uint8_t *tiff = exif.bytes + 6;
    size_t length = exif.length - 6, directory = read_number(tiff + 4, 4, big_endian);
    if (directory > length - 2) return false;
    size_t count = read_number(tiff + directory, 2, big_endian);
    if (12 * count > length - 2 - directory) return false;
    for (const uint8_t *entry = tiff + directory + 2; count--; entry += 12) {
        if (read_number(entry, 2, big_endian) != ORIENTATION_TAG) continue;
        bool is_one_short =
            read_number(entry + 2, 2, big_endian) == TIFF_SHORT && read_number(entry + 4, 4, big_endian) == 1;
        if (!is_one_short || read_number(entry + 8, 2, big_endian) > 1) return false;
    }
    return true;
}

// A colour profile is never applied, but libjpeg-turbo warns if its parts do not add up.
static bool count_profile_part(Segment segment, Seen *seen) {
    if (segment.length <= 14 || segment.bytes[12] != ++seen->profile_parts_seen) return false;
    if (seen->profile_parts_seen == 1) seen->profile_parts = segment.bytes[13];
    return segment.bytes[13] == seen->profile_parts;
}

static bool read_segment(int marker, Segment segment, Header *header, Seen *seen) {
    switch (marker) {
    case BASELINE:
    case EXTENDED:
        return read_frame(segment, header, seen);
    case QUANTISATION:
        return read_quantisation(segment, header);
    case HUFFMAN:
        return read_huffman(segment, header);
    case RESTART_INTERVAL:
        if (segment.length != 2) return false;
        header->restart_interval = read_16(segment.bytes);
        return true;
    case JFIF:
        return !starts_with(segment, "JFIF", 4) || starts_with(segment, "JFIF\0\1", 6);
    case EXIF:
        return segment.length >= 4 && (!starts_with(segment, "Exif", 4) || is_upright(segment));
    case ICC:
        return !starts_with(segment, "ICC_PROFILE", 11) || count_profile_part(segment, seen);
    case ADOBE:  // its last field is 1 for YCbCr
        return !starts_with(segment, "Adobe", 5) || (segment.length >= 12 && segment.bytes[11] == 1);
    default:
        return marker == COMMENT || (marker >= JFIF && marker <= LAST_APPLICATION);
    }
}

bool read_header(const uint8_t *data, size_t length, Header *header) {
    if (length < 4 || length >= LONGEST_FILE) return false;
    if (read_16(data) != 0xFFD8 || read_16(data + length - 2) != 0xFFD9) return false;
    *header = (Header){.scan_end = data + length - 2};
    Seen seen = {0};
    for (const uint8_t *at = data + 2; header->scan_end - at >= 4 && at[0] == 0xFF;) {
        int marker = at[1], size = read_16(at + 2);
        if (size < 2 || size > header->scan_end - at - 2) return false;
        Segment segment = {at + 4, size - 2};
        at += 2 + size;
        if (marker == SCAN) {
            header->scan = at;
            return read_scan(segment, header, &seen) && seen.profile_parts == seen.profile_parts_seen;
        }
        if (!read_segment(marker, segment, header, &seen)) return false;
    }
    return false;
}
