// Parses a JPEG's marker segments. Whatever libjpeg would warn of, or an ordinary encoder never writes, is declined.
#include "jpeg.h"

enum { BASELINE = 0xC0, EXTENDED = 0xC1, PROGRESSIVE = 0xC2 };
enum { HUFFMAN = 0xC4, SCAN = 0xDA, QUANTISATION = 0xDB, RESTART_INTERVAL = 0xDD };
enum { JFIF = 0xE0, EXIF = 0xE1, ICC = 0xE2, ADOBE = 0xEE, LAST_APPLICATION = 0xEF, COMMENT = 0xFE };
enum { LONGEST_SIDE = 65500, HIGHEST_SCAN_BIT = 13 };
// A bit's position in the scan must fit the 28 bits that an entry point has for it.
enum { LONGEST_FILE = 1 << 25 };

typedef struct {
    const uint8_t *bytes;
    size_t length;
} Segment;

// What earlier segments said that later ones are checked against.
typedef struct {
    int profile_parts, profile_parts_seen;
} Seen;

static int read_16(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

static bool starts_with(Segment segment, const char *prefix, size_t length) {
    return segment.length >= length && !memcmp(segment.bytes, prefix, length);
}

int count_symbols(const uint8_t *huffman_table) {
    int count = 0;
    for (int i = 0; i < 16; i++) count += huffman_table[i];
    return count;
}

static bool read_frame(Segment segment, Header *header) {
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
        if (!is_usual || fields[2] > 3 || memchr(header->ids, fields[0], i)) return false;
        header->ids[i] = fields[0];
        header->component[i].quantisation = fields[2];
    }
    header->blocks_across = count == 1 ? 1 : bytes[7] >> 4;
    header->blocks_down = count == 1 ? 1 : bytes[7] & 15;
    bool has_size = smaller(header->height, header->width) > 0 && larger(header->height, header->width) <= LONGEST_SIDE;
    return has_size && memcmp(header->ids, "RGB", 3);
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

// Whether a scan holds what it may: in a baseline JPEG everything, and else DC, or some AC of one component.
static bool read_selection(const uint8_t *fields, const Header *header, Scan *scan) {
    int previous_bit = fields[2] >> 4;
    scan->first = fields[0], scan->last = fields[1], scan->bit = fields[2] & 15, scan->refines = previous_bit;
    if (!header->is_progressive) return scan->components == header->components && !memcmp(fields, "\0\x3F\0", 3);
    if (scan->bit > HIGHEST_SCAN_BIT || (scan->refines && previous_bit != scan->bit + 1)) return false;
    return scan->first ? scan->first <= scan->last && scan->last < 64 && scan->components == 1 : !scan->last;
}

// Whether the scan has its components in the frame's order, and the tables for them.
static bool read_scan(Segment segment, Header *header) {
    int count = segment.length ? segment.bytes[0] : 0;
    if (!count || count > header->components || segment.length != 4 + 2 * (size_t)count) return false;
    Scan *scan = &header->scan;
    *scan = (Scan){.components = count, .bytes = segment.bytes + segment.length};
    if (!read_selection(segment.bytes + 1 + 2 * count, header, scan)) return false;
    for (int i = 0; i < count; i++) {
        const uint8_t *fields = segment.bytes + 1 + 2 * i, *id = memchr(header->ids, fields[0], header->components);
        if (!id || (i && id - header->ids <= scan->component[i - 1])) return false;
        scan->component[i] = id - header->ids;
        Component *component = &header->component[scan->component[i]];
        component->dc = fields[1] >> 4;
        component->ac = fields[1] & 15;
        if (component->dc > 3 || component->ac > 3 || !header->quantisation[component->quantisation]) return false;
        if (!scan->first && has_codes(scan) && !header->huffman[0][component->dc]) return false;
        if (scan->last && !header->huffman[1][component->ac]) return false;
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
    case PROGRESSIVE:
        header->is_progressive = marker == PROGRESSIVE;
        return read_frame(segment, header);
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
    case EXIF:  // of several, the first counts
        if (!starts_with(segment, "Exif", 4) || header->orientation) return segment.length >= 4;
        header->orientation = read_orientation(segment.bytes, segment.length);
        return header->orientation;
    case ICC:
        return !starts_with(segment, "ICC_PROFILE", 11) || count_profile_part(segment, seen);
    case ADOBE:  // its last field is 1 for YCbCr
        return !starts_with(segment, "Adobe", 5) || (segment.length >= 12 && segment.bytes[11] == 1);
    default:
        return marker == COMMENT || (marker >= JFIF && marker <= LAST_APPLICATION);
    }
}

// Reads the segments from `at` on, up to and including a scan's header.
static bool read_up_to_scan(const uint8_t *at, Header *header) {
    Seen seen = {0};
    while (header->end - at >= 4 && at[0] == 0xFF) {
        int marker = at[1], size = read_16(at + 2);
        if (size < 2 || size > header->end - at - 2) return false;
        Segment segment = {at + 4, size - 2};
        at += 2 + size;
        if (marker == SCAN) return read_scan(segment, header) && seen.profile_parts == seen.profile_parts_seen;
        bool is_between_scans = header->scan.bytes;
        if (is_between_scans && marker != HUFFMAN && marker != RESTART_INTERVAL) return false;
        if (!read_segment(marker, segment, header, &seen)) return false;
    }
    return false;
}

bool read_header(const uint8_t *data, size_t length, Header *header) {
    if (length < 4 || length >= LONGEST_FILE) return false;
    if (read_16(data) != 0xFFD8 || read_16(data + length - 2) != 0xFFD9) return false;
    *header = (Header){.end = data + length - 2};
    if (!read_up_to_scan(data + 2, header)) return false;
    if (!header->orientation) header->orientation = UPRIGHT;
    return true;
}

bool read_next_scan_header(const uint8_t *marker, Header *header) { return read_up_to_scan(marker, header); }
