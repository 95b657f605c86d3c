// The stages that turn a baseline JPEG into a view of it, in the order in which they run:
//
//   header.c   finds the size, the tables and the scan
//   huffman.c  builds lookup tables from the Huffman tables
//   unstuff.c  copies the scan without its escapes and markers
//   scan.c     skips to each wanted MCU, and decodes its coefficients
//   idct.c     turns each block of coefficients into samples of a plane
//   colour.c   upsamples a row of the planes, and converts it to RGB
//   resize.c   resizes and flips those rows into the batch; resample.c does so for an antialiased view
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

typedef struct {
    int height, width;
    int components;                  // 1 or 3
    int blocks_across, blocks_down;  // of the first component in an MCU; the others have one block
    int restart_interval;            // in MCUs; 0 if there are no restart markers
    Component component[3];
    const uint8_t *quantisation[4];  // 64 steps in zigzag order
    const uint8_t *huffman[2][4];    // DC, then AC: the number of codes of each of the 16 lengths, then their symbols
    const uint8_t *scan, *scan_end;  // the entropy-coded bytes, which the end marker follows
} Header;

bool read_header(const uint8_t *data, size_t length, Header *header);
int count_symbols(const uint8_t *huffman_table);

enum { LOOKUP_BITS = 11, SKIP_BITS = 12 };
enum { END_OF_BLOCK = 64, SKIP_END_OF_BLOCK = 512 };  // the advance that stands for it in each kind of entry

// A symbol's entry holds, from its low end: in 8 bits, the length of its code and value; in 8 bits, how far it advances
// through the block; and in 16 bits, a bias that gives the coefficient when it is added to that code and value.
// A skip entry covers as many symbols as its bits determine: 6 bits of total length, then the total advance.
// An entry of 0 means that the first code is too long for the table.
typedef struct {
    uint32_t symbols[1 << LOOKUP_BITS];
    uint16_t skips[1 << SKIP_BITS];
    bool has_skips;
    bool is_ac;
    int code_limit[17], symbol_offset[17];  // for each length: its last code + 1, and what turns a code into an index
    int source_size;
    uint8_t source[16 + 256];  // the table as stored, so that the next image with the same one need not build it
} Huffman;

bool build_huffman(Huffman *table, const uint8_t *source, bool is_ac);
void build_skips(Huffman *table);
uint32_t long_symbol(const Huffman *table, uint64_t bits);

// The scan's bits. Interval n, which begins after the nth restart marker, is bytes[starts[n]] up to bytes[starts[n+1]].
typedef struct {
    Buffer bytes, starts;
} Unstuffed;

bool unstuff(const Header *header, int intervals, Unstuffed *out);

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
enum { ENTRY_POINTS = 256 };
typedef _Atomic uint64_t EntryPoint;

// All the memory that one thread needs, which it keeps from one image to the next.
typedef struct {
    Huffman huffman[2][4];
    Quantisation quantisation[4];
    Unstuffed scan;
    Planes planes;
    Buffer colour_rows, taps, resize_rows;
    ResampleMemory resample_memory;
} Decoder;

// Decodes what a region needs into `decoder->planes`. The region is of the image at 1/shrink scale.
bool decode_planes(Decoder *decoder, const Header *header, Region region, int shrink, EntryPoint *entry_points);

size_t colour_scratch_bytes(int width);
// Writes `width` pixels of four bytes: red, green, blue and one to spare.
void convert_row(const Planes *planes, int row, int left, int width, void *scratch, uint8_t *out);

enum { BILINEAR, ANTIALIASED_BILINEAR, ANTIALIASED_BICUBIC };

// A view of an image: `source` is resized, and a window of the batch's size is kept. Python fills it, as eleven int32.
typedef struct {
    Region source;  // of the image at 1/shrink scale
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
