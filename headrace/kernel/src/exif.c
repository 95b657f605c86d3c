// Finds the orientation in a JPEG's EXIF data, wherever Pillow would surely find the same.
#include "jpeg.h"

enum { ORIENTATION_TAG = 0x0112, TIFF_SHORT = 3, ENTRY_BYTES = 12 };

static uint32_t read_number(const uint8_t *bytes, int size, bool big_endian) {
    uint32_t value = 0;
    for (int i = 0; i < size; i++) value = value << 8 | bytes[big_endian ? i : size - 1 - i];
    return value;
}

// Whether an entry's values lie within the data. Pillow reads no entry after one whose values do not.
static bool is_whole(const uint8_t *entry, size_t length, bool big_endian) {
    static const uint8_t VALUE_BYTES[] = {8, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};  // by type; none has more than 8
    uint32_t type = read_number(entry + 2, 2, big_endian);
    uint64_t size = (uint64_t)read_number(entry + 4, 4, big_endian) * VALUE_BYTES[type < sizeof VALUE_BYTES ? type : 0];
    return size <= 4 || read_number(entry + 8, 4, big_endian) + size <= length;
}

int read_orientation(const uint8_t *exif, size_t length) {
    if (length < 14) return 0;
    bool big_endian = !memcmp(exif, "Exif\0\0MM\0*", 10);
    if (!big_endian && memcmp(exif, "Exif\0\0II*\0", 10)) return 0;
    const uint8_t *tiff = exif + 6;
    length -= 6;
    size_t directory = read_number(tiff + 4, 4, big_endian);
    if (directory > length - 2) return 0;
    size_t count = read_number(tiff + directory, 2, big_endian);
    if (ENTRY_BYTES * count > length - 2 - directory) return 0;

    int orientation = 0;
    bool is_reached = true;
    for (const uint8_t *entry = tiff + directory + 2; count--; entry += ENTRY_BYTES) {
        is_reached = is_reached && is_whole(entry, length, big_endian);
        if (read_number(entry, 2, big_endian) != ORIENTATION_TAG) continue;
        if (read_number(entry + 2, 2, big_endian) != TIFF_SHORT || read_number(entry + 4, 4, big_endian) != 1) return 0;
        int value = read_number(entry + 8, 2, big_endian);
        if (value < 1 || value > 8) value = UPRIGHT;
        if ((orientation && value != orientation) || (value != UPRIGHT && !is_reached)) return 0;
        orientation = value;
    }
    return orientation ? orientation : UPRIGHT;
}
