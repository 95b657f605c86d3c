// Walks a baseline JPEG's scan: jumps or skips to the MCUs that a region touches, and decodes only those.
#include <stdatomic.h>

#include "bits.h"

enum { MOST_BLOCKS = 6 };
enum { MCUS_WORTH_TABLES = 48 };  // to decode or skip fewer, building pairs or skips takes longer than they save
enum { PREDICTOR_BITS = 12, POSITION_SHIFT = 3 * PREDICTOR_BITS };  // an entry point is a position and three predictors

// What is the same for one block of every MCU.
typedef struct {
    const Huffman *dc, *ac;
    const Quantisation *quantisation;
    int component, size;
    ptrdiff_t stride, mcu_step;  // in its plane: from a row to the next, and from an MCU to the next
    uint8_t *out;                // where its samples go in the next MCU that is decoded
} Slot;

typedef struct {
    const uint8_t *bytes;
    const uint32_t *starts;
    int slots;
    Slot slot[MOST_BLOCKS];
    bool has_pairs, has_skips;
    // Every `spacing` MCUs comes a landmark: the start of a restart interval, or else the place of an entry point.
    int spacing;
    bool has_restarts;
    EntryPoint *entry_points;

    int mcu, next_landmark;
    Bits bits;
    uint32_t end;  // the position at which the present interval's bits end
    int16_t predictors[3];
} Walk;

static void remember(const Walk *walk, uint32_t position, EntryPoint *entry_point) {
    uint64_t word = position;
    for (int i = 0; i < 3; i++) {
        uint32_t biased = walk->predictors[i] + (1 << (PREDICTOR_BITS - 1));
        if (biased >> PREDICTOR_BITS) return;
        word = word << PREDICTOR_BITS | biased;
    }
    atomic_store_explicit(entry_point, word, memory_order_relaxed);  // other processes may be storing the same word
}

// Moves to a landmark, if it is known where that lies.
static bool jump(Walk *walk, int landmark) {
    uint32_t position;
    if (walk->has_restarts || !landmark) {
        position = 8 * walk->starts[landmark];
        walk->end = 8 * walk->starts[landmark + 1];
        memset(walk->predictors, 0, sizeof walk->predictors);
    } else {
        uint64_t word =
            walk->entry_points ? atomic_load_explicit(walk->entry_points + landmark, memory_order_relaxed) : 0;
        position = word >> POSITION_SHIFT;
        if (!position || position > walk->end) return false;
        for (int i = 2; i >= 0; i--, word >>= PREDICTOR_BITS)
            walk->predictors[i] = (int)(word % (1 << PREDICTOR_BITS)) - (1 << (PREDICTOR_BITS - 1));
    }
    walk->bits = bits_at(walk->bytes, position);
    walk->mcu = landmark * walk->spacing;
    walk->next_landmark = walk->mcu + walk->spacing;
    return true;
}

// `bits` stands in for the walk's own, so that it can stay in registers.
INLINE void begin_mcu(Walk *walk, Bits *bits) {
    if (walk->mcu != walk->next_landmark) return;
    int landmark = walk->mcu / walk->spacing;
    walk->next_landmark += walk->spacing;
    if (walk->has_restarts) {
        jump(walk, landmark);
        *bits = walk->bits;
    } else if (walk->entry_points) {
        remember(walk, position_of(bits, walk->bytes), walk->entry_points + landmark);
    }
}

static __attribute__((noinline)) bool skip_to(Walk *walk, int target) {
    int landmark = target / walk->spacing;
    while (landmark * walk->spacing > walk->mcu && !jump(walk, landmark)) landmark--;
    Bits bits = walk->bits;
    for (; walk->mcu < target; walk->mcu++) {
        begin_mcu(walk, &bits);
        for (Slot *slot = walk->slot; slot < walk->slot + walk->slots; slot++) {
            if (!read_dc(&bits, slot->dc, &walk->predictors[slot->component])) return false;
            if (!(walk->has_skips ? skip_ac(&bits, slot->ac) : read_ac(&bits, slot->ac, 0, NULL))) return false;
        }
        if (position_of(&bits, walk->bytes) > walk->end) return false;
    }
    walk->bits = bits;
    return true;
}

INLINE bool finish_block(Slot *slot, int16_t *block) {
    slot->out += slot->mcu_step;
    return inverse_dct(block, slot->quantisation, slot->size, slot->out - slot->mcu_step, slot->stride);
}

// Each block is transformed only after the next has been read. A processor stalls if it loads as a vector what it has
// just stored value by value.
static __attribute__((noinline)) bool decode_to(Walk *walk, int target) {
    _Alignas(32) int16_t blocks[2][64] = {0};
    int16_t *block = blocks[0], *waiting = blocks[1];
    Slot *waiting_slot = NULL;
    Bits bits = walk->bits;
    for (; walk->mcu < target; walk->mcu++) {
        begin_mcu(walk, &bits);
        for (Slot *slot = walk->slot; slot < walk->slot + walk->slots; slot++) {
            if (!read_dc(&bits, slot->dc, &walk->predictors[slot->component])) return false;
            block[0] = walk->predictors[slot->component];
            if (!(walk->has_pairs ? read_ac_in_pairs(&bits, slot->ac, block) : read_ac(&bits, slot->ac, 0, block)))
                return false;
            if (waiting_slot && !finish_block(waiting_slot, waiting)) return false;
            int16_t *zeroed = waiting;
            waiting = block, waiting_slot = slot, block = zeroed;
        }
        if (position_of(&bits, walk->bytes) > walk->end) return false;
    }
    walk->bits = bits;
    return finish_block(waiting_slot, waiting);
}

Region lay_out(Planes *planes, const Header *header, Region region, int shrink) {
    int size = 8 / shrink;
    // At a reduced scale, 4:2:0 colour is not upsampled but decoded with an IDCT of twice the size.
    int colour_size = header->blocks_down == 2 && shrink > 1 ? 2 * size : size;
    int mcu_height = size * header->blocks_down, mcu_width = size * header->blocks_across;
    planes->components = header->components;
    planes->halved_across = colour_size < mcu_width;
    planes->halved_down = colour_size < mcu_height;
    planes->interpolates = size > 1 && divide_up(header->width * colour_size, 8 * header->blocks_across) > 2;

    int margin_down = planes->halved_down, margin_across = planes->halved_across;  // for the neighbours in upsampling
    int bottom = smaller(region.top + region.height + margin_down, divide_up(header->height, shrink));
    int right = smaller(region.left + region.width + margin_across, divide_up(header->width, shrink));
    Region mcus = {.top = larger(region.top - margin_down, 0) / mcu_height,
                   .left = larger(region.left - margin_across, 0) / mcu_width};
    mcus.height = divide_up(bottom, mcu_height) - mcus.top;
    mcus.width = divide_up(right, mcu_width) - mcus.left;

    for (int i = 0; i < header->components; i++) {
        Plane *plane = &planes->plane[i];
        int down = i ? colour_size : mcu_height, across = i ? colour_size : mcu_width;  // its samples in an MCU
        plane->block_size = i ? colour_size : size;
        plane->held = (Region){mcus.top * down, mcus.left * across, mcus.height * down, mcus.width * across};
        plane->height = divide_up(header->height * down, 8 * header->blocks_down);
        plane->width = divide_up(header->width * across, 8 * header->blocks_across);
    }
    return mcus;
}

// Builds a component's tables, makes room for its plane, and adds its blocks to the walk.
static bool add_component(Walk *walk, Decoder *decoder, const Header *header, int number) {
    Component tables = header->component[number];
    Huffman *dc = &decoder->huffman[0][tables.dc], *ac = &decoder->huffman[1][tables.ac];
    if (!build_huffman(dc, header->huffman[0][tables.dc], DC)) return false;
    if (!build_huffman(ac, header->huffman[1][tables.ac], AC)) return false;
    if (walk->has_pairs) build_pairs(ac);
    if (walk->has_skips) build_skips(ac);
    Quantisation *quantisation = &decoder->quantisation[tables.quantisation];
    build_quantisation(quantisation, header->quantisation[tables.quantisation]);

    Plane *plane = &decoder->planes.plane[number];
    ptrdiff_t stride = plane->held.width, size = plane->block_size;
    uint8_t *samples = reserve(&plane->samples, (size_t)plane->held.height * stride);
    if (!samples) return false;
    int down = number ? 1 : header->blocks_down, across = number ? 1 : header->blocks_across;
    for (int y = 0; y < down; y++)
        for (int x = 0; x < across; x++)
            walk->slot[walk->slots++] =
                (Slot){dc, ac, quantisation, number, size, stride, across * size, samples + (y * stride + x) * size};
    return true;
}

bool decode_baseline(Decoder *decoder, const Header *header, Region region, int shrink, EntryPoint *entry_points) {
    int mcus_across = divide_up(header->width, 8 * header->blocks_across);
    int mcu_count = mcus_across * divide_up(header->height, 8 * header->blocks_down);
    int interval = header->restart_interval;
    // A block takes at least two bits, so this bounds the planes' memory by the file's size.
    if (mcu_count / 4 > header->end - header->scan.bytes) return false;
    const uint8_t *marker = unstuff(header, interval ? divide_up(mcu_count, interval) : 1, &decoder->scan);
    if (!marker || marker[1] != END_OF_IMAGE) return false;  // more images may follow that, as in an MPO file

    Region mcus = lay_out(&decoder->planes, header, region, shrink);
    int skipped_mcus = (mcus.top + mcus.height) * mcus_across - mcus.height * mcus.width;
    Walk walk = {.bytes = decoder->scan.bytes.bytes,
                 .starts = decoder->scan.starts.bytes,
                 .has_pairs = mcus.height * mcus.width >= MCUS_WORTH_TABLES,
                 .has_skips = skipped_mcus >= MCUS_WORTH_TABLES,
                 .spacing = interval ? interval : divide_up(mcu_count, ENTRY_POINTS),
                 .has_restarts = interval,
                 .entry_points = entry_points};
    for (int i = 0; i < header->components; i++)
        if (!add_component(&walk, decoder, header, i)) return false;

    jump(&walk, 0);
    for (int row = mcus.top; row < mcus.top + mcus.height; row++) {
        int first = row * mcus_across + mcus.left;
        if (!skip_to(&walk, first) || !decode_to(&walk, first + mcus.width)) return false;
        if (row + 1 == mcus.top + mcus.height) break;
        for (Slot *slot = walk.slot; slot < walk.slot + walk.slots; slot++)
            slot->out += ((slot->component ? 1 : header->blocks_down) * slot->size - 1) * slot->stride;
    }
    return true;
}
