// Packs columns of numbers into a record for each row, and unpacks wanted rows. headrace/kernel/records.py says why.
#include "kernel.h"

enum { BLOCK_ROWS = 64 };  // a block's records stay in the processor's first cache while each column is handled

// Where a column lies in the records of one row group. Python fills it, as four 64-bit words.
typedef struct {
    uint64_t byte;      // the start of eight bytes of the record, which hold the column's bits
    uint64_t rotation;  // to the left, from those bytes to the number
    uint64_t varying;   // the bits of the number that are stored
    uint64_t constant;  // the other bits
} Field;

// A column outside the records.
typedef struct {
    uint8_t *values;
    int64_t size;   // of a number: 1, 2, 4 or 8 bytes
    int64_t field;  // its index among a group's fields
} Column;

// The wanted rows of one row group.
typedef struct {
    int64_t end;  // of its rows, in `rows` and `places`
    const uint8_t *records;
    int64_t record_bytes;
    const Field *fields;
} Group;

typedef struct {
    const uint8_t *record;
    const Field *fields;
} Source;

INLINE uint64_t rotate_left(uint64_t word, uint64_t bits) { return word << (bits & 63) | word >> (-bits & 63); }

INLINE void pack_sized(const uint8_t *values, int size, Field field, int64_t count, int64_t record_bytes,
                       uint8_t *records) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t number = 0, word;
        memcpy(&number, values + i * size, size);
        memcpy(&word, records + i * record_bytes + field.byte, 8);
        word |= rotate_left(number & field.varying, -field.rotation);
        memcpy(records + i * record_bytes + field.byte, &word, 8);
    }
}

EXPORT void pack_records(int64_t column_count, const Column *columns, const Field *fields, int64_t row_count,
                         int64_t record_bytes, uint8_t *records) {
    for (int64_t first = 0; first < row_count; first += 4 * BLOCK_ROWS) {
        int64_t count = row_count - first < 4 * BLOCK_ROWS ? row_count - first : 4 * BLOCK_ROWS;
        uint8_t *block = memset(records + first * record_bytes, 0, count * record_bytes);
        for (const Column *column = columns; column < columns + column_count; column++) {
            const uint8_t *values = column->values + first * column->size;
            if (column->size == 1) pack_sized(values, 1, fields[column->field], count, record_bytes, block);
            if (column->size == 2) pack_sized(values, 2, fields[column->field], count, record_bytes, block);
            if (column->size == 4) pack_sized(values, 4, fields[column->field], count, record_bytes, block);
            if (column->size == 8) pack_sized(values, 8, fields[column->field], count, record_bytes, block);
        }
    }
}

INLINE void unpack_sized(const Source *sources, int64_t count, int64_t index, int size, uint8_t *values) {
    for (int64_t i = 0; i < count; i++) {
        const Field *field = sources[i].fields + index;
        uint64_t word;
        memcpy(&word, sources[i].record + field->byte, 8);
        word = (rotate_left(word, field->rotation) & field->varying) | field->constant;
        memcpy(values + i * size, &word, size);
    }
}

// Writes the numbers of row rows[i] at places[i] of each column. `sources` is room for one `Source` a row.
EXPORT void unpack_records(int64_t group_count, const Group *groups, const int64_t *rows, const int64_t *places,
                           Source *sources, int64_t column_count, const Column *columns) {
    int64_t row_count = 0, record_bytes = 0;
    for (const Group *group = groups; group < groups + group_count; group++) {
        for (int64_t i = row_count; i < group->end; i++)
            sources[places[i]] = (Source){group->records + rows[i] * group->record_bytes, group->fields};
        row_count = group->end;
        record_bytes = group->record_bytes > record_bytes ? group->record_bytes : record_bytes;
    }
    for (int64_t first = 0; first < row_count; first += BLOCK_ROWS) {
        int64_t count = row_count - first < BLOCK_ROWS ? row_count - first : BLOCK_ROWS, ahead = 0;
        for (int64_t number = 0; number < column_count; number++) {
            // The next block's records are fetched meanwhile, a few with each column.
            for (; ahead * column_count < (number + 1) * count && first + count + ahead < row_count; ahead++)
                prefetch(sources[first + count + ahead].record, record_bytes);
            const Column *column = columns + number;
            uint8_t *values = column->values + first * column->size;
            if (column->size == 1) unpack_sized(sources + first, count, column->field, 1, values);
            if (column->size == 2) unpack_sized(sources + first, count, column->field, 2, values);
            if (column->size == 4) unpack_sized(sources + first, count, column->field, 4, values);
            if (column->size == 8) unpack_sized(sources + first, count, column->field, 8, values);
        }
    }
}
