// The stages that turn a JPEG into a view of it, in the order in which they run:
//
//   header.c   finds the size, the tables and the scan; exif.c finds the orientation
//   huffman.c  builds lookup tables from the Huffman tables
//   unstuff.c  copies the scan without its escapes and markers
//   scan.c     skips to each wanted MCU, and decodes its coefficients; progressive.c gathers them from several scans
//   idct.c     turns each block of coefficients into samples of a plane
//   colour.c   upsamples a row of the planes, and converts it to RGB
//   turn.c     turns those rows upright, if EXIF asks for that
//   resize.c   resizes and flips them into the batch; resample.c does so for an antialiased view
//
// render.c runs them. An MCU is the smallest rectangle that holds whole 8×8 blocks of every component.
//
// The pixels are those of libjpeg-turbo followed by OpenCV's or Pillow's resize, bit for bit. A stage that returns
// false declines the image: it is unusual or damaged, so that those libraries must decide what it holds.
#pragma once

#include "resample.h"

typedef struct {
    int top, left, height, width;
} Region;

typedef struct {
    int quantisation, dc, ac;  // the numbers of its tables
} Component;

// What one scan holds. A baseline JPEG has a single scan, with everything.
typedef struct {
    int components, component[3];
    int first, last;       // its coefficients, in zigzag order
    int bit;               // the lowest bit of them that it has
    bool refines;          // whether it has only that bit
    const uint8_t *bytes;  // entropy-coded, up to the next marker
} Scan;

// A scan that refines DC coefficients is plain bits.
INLINE bool has_codes(const Scan *scan) { return scan->first || !scan->refines; }

enum { UPRIGHT = 1, END_OF_IMAGE = 0xD9 };

typedef struct {
    int height, width;  // as stored
    int orientation;    // EXIF's, from 1 to 8
    bool is_progressive;
    int components;                  // 1 or 3
    int blocks_across, blocks_down;  // of the first component in an MCU; the others have one block
    int restart_interval;            // in MCUs; 0 if there are no restart markers
    uint8_t ids[3];
    Component component[3];
    const uint8_t *quantisation[4];  // 64 steps in zigzag order
    const uint8_t *huffman[2][4];    // DC, then AC: the number of codes of each of the 16 lengths, then their symbols
    Scan scan;
    const uint8_t *end;  // the end marker, which is the file's last two bytes
} Header;

INLINE bool swaps_sides(const Header *header) { return header->orientation > 4; }
INLINE int upright_height(const Header *header) { return swaps_sides(header) ? header->width : header->height; }
INLINE int upright_width(const Header *header) { return swaps_sides(header) ? header->height : header->width; }

// Reads up to the first scan's bytes.
bool read_header(const uint8_t *data, size_t length, Header *header);
// Reads on from the marker after a scan, up to the next scan's bytes.
bool read_next_scan_header(const uint8_t *marker, Header *header);
// Returns 0 if the orientation is in doubt.
int read_orientation(const uint8_t *exif, size_t length);
int count_symbols(const uint8_t *huffman_table);

enum { LOOKUP_BITS = 11, SKIP_BITS = 12 };
enum { END_OF_BLOCK = 64, SKIP_END_OF_BLOCK = 512 };  // the advance that stands for it in each kind of entry

typedef enum { DC, AC, PROGRESSIVE_AC } TableKind;

// A symbol's entry holds, from its low end: in 8 bits, the length of its code and value; in 8 bits, how far it advances
// through the block; and in 16 bits, a bias that gives the coefficient when it is added to that code and value.
// In a progressive scan, the end of a block has a value too: the number of blocks that it ends.
// A pair's entry is that of the second symbol, as if the first were part of its code. If the bits do not determine a
// second, it is the first one's entry again.
// A skip entry covers as many symbols as its bits determine: 6 bits of total length, then the total advance.
// An entry of 0 means that the first code is too long for the table.
typedef struct {
    uint32_t symbols[1 << LOOKUP_BITS];
    uint32_t pairs[1 << LOOKUP_BITS];
    uint16_t skips[1 << SKIP_BITS];
    bool has_pairs, has_skips;
    TableKind kind;
    int most_value_bits;                    // of any coefficient that it codes
    int code_limit[17], symbol_offset[17];  // for each length: its last code + 1, and what turns a code into an index
    int source_size;
    uint8_t source[16 + 256];  // the table as stored, so that the next image with the same one need not build it
} Huffman;

bool build_huffman(Huffman *table, const uint8_t *source, TableKind kind);
void build_pairs(Huffman *table);
void build_skips(Huffman *table);
uint32_t long_symbol(const Huffman *table, uint64_t bits);

// The scan's bits. Interval n, which begins after the nth restart marker, is bytes[starts[n]] up to bytes[starts[n+1]].
typedef struct {
    Buffer bytes, starts;
} Unstuffed;

// Returns the marker that ends the scan, or NULL.
const uint8_t *unstuff(const Header *header, int intervals, Unstuffed *out);

// A block's 64 values are stored in the order that the IDCT loads them. This maps a zigzag index to that order. The
// indexes past 63, which a symbol can advance to, map to the last coefficient, as they do in libjpeg.
extern const uint8_t BLOCK_ORDER[64 + END_OF_BLOCK];

typedef struct {
    int16_t steps[64];
    int16_t largest[64];  // the largest coefficient that no IDCT of libjpeg-turbo overflows on
    uint8_t source[64];
} Quantisation;

void build_quantisation(Quantisation *table, const uint8_t *source);
// Writes size×size samples, where size is 8, 4, 2 or 1, and leaves the block zeroed.
bool inverse_dct(int16_t *block, const Quantisation *table, int size, uint8_t *out, ptrdiff_t stride);

// The decoded part of one component. All lengths are in its own samples, at the scale of decoding.
typedef struct {
    Buffer samples;
    Region held;
    int height, width;  // of the whole image
    int block_size;
} Plane;

typedef struct {
    int components;
    bool halved_across, halved_down;  // whether the colour planes have half the samples of the first in that direction
    bool interpolates;                // whether they are then upsampled smoothly, or by repeating samples
    Plane plane[3];
} Planes;

// Where the decoder stood at evenly spaced MCUs on earlier visits to an image; 0 where it has not been yet.
// The first would be the start of the scan, so it is left to Python: see `Files.soundness`.
enum { ENTRY_POINTS = 256 };
typedef _Atomic uint64_t EntryPoint;

// The region `held` of the upright image, as pixels of four bytes. It is not used for an image that is stored upright.
typedef struct {
    bool is_used;
    Buffer pixels;
    Region held;
    ptrdiff_t stride;  // in pixels
} Turned;

// All the memory that one thread needs, which it keeps from one image to the next.
typedef struct {
    Huffman huffman[2][4];
    Quantisation quantisation[4];
    Unstuffed scan;
    Buffer coefficients[3];
    Planes planes;
    Turned turned;
    Buffer colour_rows, taps, resize_rows;
    ResampleMemory resample_memory;
} Decoder;

// These decode what a region needs into `decoder->planes`. The region is of the stored image at 1/shrink scale.
bool decode_baseline(Decoder *decoder, const Header *header, Region region, int shrink, EntryPoint *entry_points);
bool decode_progressive(Decoder *decoder, Header header, Region region, int shrink);
// Sets the planes' sizes as libjpeg does, and returns the MCUs that the region needs.
Region lay_out(Planes *planes, const Header *header, Region region, int shrink);

size_t colour_scratch_bytes(int width);
// Writes `width` pixels of four bytes: red, green, blue and one to spare.
void convert_row(const Planes *planes, int row, int left, int width, void *scratch, uint8_t *out);

// Where a region of the upright image at 1/shrink scale lies in the stored one.
Region as_stored(Region upright, const Header *header, int shrink);
// Prepares `upright_row` for a region whose planes have been decoded. Returns false if memory has run out.
bool turn_upright(Decoder *decoder, const Header *header, Region upright, int shrink);
// Returns such pixels as `convert_row` writes, of the upright image. They may be in `room`.
const uint8_t *upright_row(const Decoder *decoder, int row, int left, int width, void *scratch, uint8_t *room);

enum { BILINEAR, ANTIALIASED_BILINEAR, ANTIALIASED_BICUBIC };

// A view of an image: `source` is resized, and a window of the batch's size is kept. Python fills it, as eleven int32.
typedef struct {
    Region source;  // of the upright image at 1/shrink scale
    int shrink;
    int resized_height, resized_width;
    int window_top, window_left;
    int flip;  // whether the window is mirrored left to right
    int filter;
} View;

// An array of the batch, with height×width×3 bytes for each of its places.
typedef struct {
    int64_t height, width;
    uint8_t *pixels;
} Target;

// The part of a bilinear view's source that its window is made from.
Region needed_for_bilinear(const View *view, int height, int width);
bool resize_planes(Decoder *decoder, const View *view, int height, int width, uint8_t *out);
