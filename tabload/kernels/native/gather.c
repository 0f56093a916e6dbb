/* Chosen records into columns. */
#include "records.h"

enum { TILE = 16, AHEAD = 2 * TILE, RING = 4 * TILE, LONG_FIELD = 8 * LINE };

/* Copies a long field while fetching the same of a later row, one line for each line. With
 * `bypass`, `to` and `n` are multiples of 16, and the stores skip the cache. */
static void copy_long(char *to, const char *from, size_t n, uintptr_t later, int bypass) {
    size_t done = 0;
#ifdef __SSE2__
    for (; bypass && done < n; done += 16) {
        if (done % LINE == 0) PREFETCH_TO_L2(later + done);
        _mm_stream_si128((__m128i *)(to + done), _mm_loadu_si128((const __m128i *)(from + done)));
    }
#endif
    for (; done + LINE <= n; done += LINE) {
        PREFETCH_TO_L2(later + done);
        memcpy(to + done, from + done, LINE);
    }
    copy(to + done, from + done, n - done);
}

/* The rows of one tile, and of the tile whose records are to be fetched meanwhile. */
typedef struct {
    const uintptr_t *row, *later;
    size_t rows, first, reach; /* fetch `reach` bytes of each later record, from `first` on */
} Tile;

INLINE void fetch(uintptr_t address, size_t reach) {
    for (size_t byte = 0; byte + LINE / 2 < reach; byte += LINE) PREFETCH_TO_L2(address + byte);
    PREFETCH_TO_L2(address + reach - 1);
}

/* One field of each row, by `moves` moves of 16 bytes, or else by `copy`. */
INLINE void pass(const Tile *tile, char *out, size_t offset, size_t width, const size_t moves,
                 const int fetches) {
    size_t first = tile->first, reach = tile->reach;
    for (size_t i = 0, rows = tile->rows; i < rows; i++, out += width) {
        const char *from = (const char *)tile->row[i] + offset;
        if (fetches) fetch(tile->later[i] + first, reach);
        if (!moves) copy(out, from, width);
        for (size_t m = 0; m + 1 < moves; m++) memcpy(out + 16 * m, from + 16 * m, 16);
        if (moves) memcpy(out + width - 16, from + width - 16, 16);
    }
}

/* Picks a pass that was compiled for this width, so that its loop has no branch. */
INLINE void copy_field(const Tile *tile, char *out, size_t offset, size_t width, const int fetches) {
#define MOVES(n) case n: pass(tile, out, offset, width, n, fetches); break;
#define WIDTH(w) pass(tile, out, offset, w, 0, fetches)
    switch (width < 16 ? 0 : (width + 15) / 16) {
        MOVES(1) MOVES(2) MOVES(3) MOVES(4) MOVES(5) MOVES(6) MOVES(7) MOVES(8)
    default: BY_WIDTH(width, WIDTH)
    }
}

/* The addresses of a tile of rows. Past the last row, it repeats. */
INLINE int locate(const Records *records, size_t stride, const void *indices, size_t rows,
                  size_t base, uintptr_t *ring) {
    const Concat *whole = records->whole;
    for (size_t i = 0; i < TILE; i++) {
        uint64_t index = load64(indices, MIN(base + i, rows - 1));
        if (index >= records->total) return -1;
        ring[base % RING + i] = whole ? concat_address(whole, index)
                                       : (uintptr_t)records->buffer.buf + index * stride;
    }
    return 0;
}

static int gather_rows(const Records *records, size_t stride, const void *indices, size_t rows,
                       const Field *fields, size_t count) {
    size_t first = stride, last = 0, widest = 0; /* fetch only the part of a record that is wanted */
    for (size_t f = 0; f < count; f++) {
        first = MIN(first, fields[f].offset);
        if (fields[f].offset + fields[f].width > last) last = fields[f].offset + fields[f].width;
        if (fields[f].width > fields[widest].width) widest = f;
    }
    Tile tile = {.first = first, .reach = last > first ? MIN(last - first, LONG_FIELD) : 1};
    if (count == 1 && tile.reach == LONG_FIELD) tile.reach = 1; /* `copy_long` fetches the rest */
    uintptr_t ring[RING];
    for (size_t base = 0; rows && base < AHEAD; base += TILE)
        if (locate(records, stride, indices, rows, base, ring)) return -1;
    for (size_t base = 0; base < rows; base += TILE) {
        if (locate(records, stride, indices, rows, base + AHEAD, ring)) return -1;
        tile.rows = MIN(TILE, rows - base);
        tile.row = ring + base % RING, tile.later = ring + (base + AHEAD) % RING;
        /* The prefetches go in the longest pass, where they are most evenly paced. */
        for (size_t f = 0; f < count; f++) {
            size_t offset = fields[f].offset, width = fields[f].width;
            char *out = (char *)fields[f].column.buf + base * width;
            if (width >= LONG_FIELD) {
                int bypass = ((uintptr_t)out | width) % 16 == 0 && rows * width > LARGER_THAN_CACHE;
                for (size_t i = 0; i < tile.rows; i++) {
                    if (f == widest) fetch(tile.later[i] + first, tile.reach);
                    copy_long(out + i * width, (const char *)tile.row[i] + offset, width,
                              ring[(base + i + 4) % RING] + offset, bypass);
                }
            } else if (f == widest) {
                copy_field(&tile, out, offset, width, 1);
            } else {
                copy_field(&tile, out, offset, width, 0);
            }
        }
    }
    FINISH_BYPASSING_STORES();
    return 0;
}

PyObject *gather(PyObject *self, PyObject *args) {
    Py_buffer indices;
    Py_ssize_t stride;
    PyObject *object, *tuple, *result = NULL;
    if (!PyArg_ParseTuple(args, "Ony*O!", &object, &stride, &indices, &PyTuple_Type, &tuple))
        return NULL;
    size_t rows = (size_t)indices.len / 8, count = (size_t)PyTuple_Size(tuple);
    Records records;
    if (!open_records(object, stride, &records)) {
        Field *fields = parse_fields(tuple, "(nnw*)", stride, rows);
        if (fields) {
            int status;
            Py_BEGIN_ALLOW_THREADS
            status = gather_rows(&records, stride, indices.buf, rows, fields, count);
            Py_END_ALLOW_THREADS
            release_fields(fields, count);
            result = status ? fail(PyExc_IndexError, "a row is out of range") : Py_NewRef(Py_None);
        }
        close_records(&records);
    }
    PyBuffer_Release(&indices);
    return result;
}
