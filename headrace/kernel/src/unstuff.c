// Copies a scan without the zero that follows each 0xFF and without its restart markers, so that decoding need not
// look for them. It reads the whole scan whatever the crop, since libjpeg may fail on a stray marker anywhere.
#include "jpeg.h"

enum { FIRST_RESTART = 0xD0 };
// The decoder looks for the end of the data after each MCU: six blocks of 64 symbols, each of at most 31 bits.
enum { OVERRUN_BYTES = 6 * 64 * 4 + 16 };

bool unstuff(const Header *header, int intervals, Unstuffed *out) {
    const uint8_t *from = header->scan, *end = header->scan_end;
    if (intervals > end - from) return false;
    uint8_t *bytes = reserve(&out->bytes, end - from + OVERRUN_BYTES);
    uint32_t *starts = reserve(&out->starts, (intervals + 1) * sizeof *starts);
    if (!bytes || !starts) return false;

    uint32_t size = starts[0] = 0;
    int restarts = 0;
    for (const uint8_t *escape; (escape = memchr(from, 0xFF, end - from)); from = escape + 2) {
        memcpy(bytes + size, from, escape - from + 1);
        size += escape - from;
        if (escape[1] == 0) {  // if this is the scan's last byte, the end marker's 0xFF follows it
            size++;
        } else if (escape[1] == FIRST_RESTART + restarts % 8 && restarts + 1 < intervals) {
            starts[++restarts] = size;
        } else {
            return false;
        }
    }
    memcpy(bytes + size, from, end - from);
    size += end - from;
    memset(bytes + size, 0, OVERRUN_BYTES);
    starts[intervals] = size;
    return restarts + 1 == intervals;
}
