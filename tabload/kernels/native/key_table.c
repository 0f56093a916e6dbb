/* A hash table from keys to positive numbers, with linear probing.
 * Its hash has a random secret, so keys cannot be chosen to collide. */
#include "keys.h"
#include <sys/mman.h>

enum { TILE = 256, FIRST_BITS = 4, RECENT_BITS = 12 };
enum { OUT_OF_RANGE = -1, OUT_OF_MEMORY = -2, NOT_POSITIVE = -3 };

/* An integer is (0, value), and a short string its view. A long string has its length and its hash
 * in `head`, and its place in the table's heap in `tail`. A number of 0 marks a free slot. */
typedef struct {
    uint64_t head, tail, number;
} Slot;

typedef struct {
    uint64_t secret[4];
    size_t width, bits, count;
    Slot *slots;
    char *heap;
    size_t heap_size, heap_room;
    Py_ssize_t users; /* readers, or -1 for a writer. Changed only under the GIL. */
} Table;

typedef struct {
    uint64_t head, tail, hash;
    const char *bytes; /* of a long string */
} Probe;

INLINE uint64_t fold(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

INLINE size_t length_of(uint64_t head) { return (uint32_t)head; }

INLINE uint64_t hash_words(const Table *table, uint64_t head, uint64_t tail) {
    return fold(head ^ table->secret[0], tail ^ table->secret[1]) * (table->secret[2] | 1);
}

INLINE uint64_t hash_long(const Table *table, const char *bytes, size_t length) {
    uint64_t state = table->secret[3];
    for (size_t at = 0; at + 16 < length; at += 16)
        state = fold(load64(bytes + at, 0) ^ table->secret[0], load64(bytes + at, 1) ^ state);
    uint64_t before_last = load64(bytes + (length < 16 ? 0 : length - 16), 0);
    return fold(before_last ^ table->secret[1], load64(bytes + length - 8, 0) ^ state);
}

INLINE Slot *home(const Table *table, uint64_t hash) {
    return table->slots + (hash >> (64 - table->bits));
}

INLINE Slot *next(const Table *table, Slot *slot) {
    return ++slot == table->slots + ((size_t)1 << table->bits) ? table->slots : slot;
}

/* A tile's rows go through two rounds. The first has no branch to mispredict: it takes each key as
 * it stands and tries its home slot alone. The second sees to the rest. */
typedef struct {
    size_t count;
    uint16_t rows[TILE]; /* those that are left for the second round */
    Probe probes[TILE];
} Rest;

INLINE uint64_t head_of(const char *values, size_t width, size_t i) {
    return width == VIEW ? load64(values, 2 * i) : 0;
}

INLINE uint64_t tail_of(const char *values, size_t width, size_t i) {
    return load64(values, width == VIEW ? 2 * i + 1 : i);
}

INLINE void find_homes(const Table *table, const char *values, size_t width, size_t n, Slot **homes) {
    for (size_t i = 0; i < n; i++) {
        homes[i] = home(table, hash_words(table, head_of(values, width, i), tail_of(values, width, i)));
        PREFETCH_TO_L2(homes[i]);
    }
}

INLINE uint64_t holds(const Slot *slot, const char *values, size_t width, size_t i) {
    uint64_t head = head_of(values, width, i), tail = tail_of(values, width, i);
    return !((slot->head ^ head) | (slot->tail ^ tail)) & !!slot->number;
}

INLINE uint64_t is_at_home(const Slot *slot, const char *values, size_t width, size_t i) {
    return holds(slot, values, width, i) & (length_of(head_of(values, width, i)) <= INLINE_BYTES);
}

/* A guess from the first and the last. */
INLINE int are_long(const char *values, size_t width, size_t n) {
    return length_of(head_of(values, width, 0)) > INLINE_BYTES ||
           length_of(head_of(values, width, n - 1)) > INLINE_BYTES;
}

/* A column of long strings gains nothing from the first round. */
INLINE int skips_first_round(const char *values, size_t width, size_t n, Rest *rest) {
    if (!are_long(values, width, n)) return 0;
    for (rest->count = 0; rest->count < n; rest->count++) rest->rows[rest->count] = rest->count;
    return 1;
}

/* Drops the nulls from the rest, hashes the others in full and starts to fetch their slots. */
INLINE int prepare(const Table *table, const Keys *keys, size_t base, Rest *rest) {
    size_t kept = 0;
    for (size_t k = 0; k < rest->count; k++) {
        rest->rows[kept] = rest->rows[k];
        kept += !is_null(keys, base + rest->rows[k]);
    }
    rest->count = kept;
    for (size_t k = 0; k < kept; k++) {
        size_t row = base + rest->rows[k], length;
        Probe probe = {head_of(keys->values.buf, keys->width, row),
                       tail_of(keys->values.buf, keys->width, row)};
        if ((length = length_of(probe.head)) > INLINE_BYTES) {
            if (!(probe.bytes = string_at(keys, row, &length))) return OUT_OF_RANGE;
            probe.head = hash_long(table, probe.bytes, length) >> 32 << 32 | length, probe.tail = 0;
        } else if (keys->width == VIEW) {
            size_t in_head = MIN(length, 4); /* whatever follows the string must not count */
            probe.head = low_bytes(probe.head, 4 + in_head);
            probe.tail = low_bytes(probe.tail, length - in_head);
        }
        probe.hash = hash_words(table, probe.head, probe.tail);
        PREFETCH_TO_L2(home(table, probe.hash));
        PREFETCH_TO_L2((uintptr_t)home(table, probe.hash) + LINE);
        rest->probes[k] = probe;
    }
    for (size_t k = 0; table->heap && k < kept; k++)
        PREFETCH_TO_L2((uintptr_t)table->heap + home(table, rest->probes[k].hash)->tail);
    return 0;
}

INLINE int differ(const char *a, const char *b, size_t length) {
    uint64_t bits = load64(a + length - 8, 0) ^ load64(b + length - 8, 0);
    for (size_t word = 0; word < (length - 1) / 8; word++) bits |= load64(a, word) ^ load64(b, word);
    return bits != 0;
}

/* The key's slot, or the free one where it would go. */
INLINE Slot *locate(const Table *table, const Probe *probe) {
    Slot *slot = home(table, probe->hash);
    if (probe->bytes) {
        size_t length = length_of(probe->head);
        while (slot->number && (slot->head != probe->head ||
                                differ(table->heap + slot->tail, probe->bytes, length)))
            slot = next(table, slot);
    } else {
        while (((slot->head ^ probe->head) | (slot->tail ^ probe->tail)) && slot->number)
            slot = next(table, slot);
    }
    return slot;
}

/* A second probe costs a mispredicted branch, so a table stays sparse while it is small. */
static size_t capacity(size_t bits) {
    return ((size_t)1 << bits) / 8 * (bits <= 12 ? 1 : bits <= 15 ? 2 : bits <= 20 ? 4 : 5);
}

/* Zeroed by writing: calloc's pages would fault twice, on the read and then on the write. */
static Slot *new_slots(size_t bits) {
    size_t size = sizeof(Slot) << bits, huge = 2 << 20;
    void *slots;
    if (posix_memalign(&slots, size < huge ? LINE : huge, size)) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= huge) madvise(slots, size, MADV_HUGEPAGE);
#endif
    return memset(slots, 0, size);
}

/* Room for `keys` for good, and for `more` beyond them for now. */
static int make_room(Table *table, size_t keys, size_t more) {
    Table grown = *table;
    while (capacity(grown.bits) < keys || (size_t)3 << (grown.bits - 2) < keys + more)
        grown.bits++;
    if (grown.bits == table->bits) return 0;
    if (!(grown.slots = new_slots(grown.bits))) return OUT_OF_MEMORY;
    for (Slot *old = table->slots; old < table->slots + ((size_t)1 << table->bits); old++) {
        if (!old->number) continue;
        uint64_t tail = length_of(old->head) > INLINE_BYTES ? 0 : old->tail;
        Slot *slot = home(&grown, hash_words(table, old->head, tail));
        while (slot->number) slot = next(&grown, slot);
        *slot = *old;
    }
    free(table->slots);
    table->slots = grown.slots, table->bits = grown.bits;
    return 0;
}

static int insert(Table *table, Slot *slot, const Probe *probe) {
    size_t length = probe->bytes ? length_of(probe->head) : 0;
    if (table->heap_size + length > table->heap_room) {
        size_t room = 2 * (table->heap_size + length);
        char *heap = realloc(table->heap, room);
        if (!heap) return OUT_OF_MEMORY;
        table->heap = heap, table->heap_room = room;
    }
    slot->head = probe->head, slot->tail = length ? table->heap_size : probe->tail;
    if (length) memcpy(table->heap + table->heap_size, probe->bytes, length);
    table->heap_size += length, table->count++;
    return 0;
}

INLINE void count_at_home(const Table *table, const Keys *keys, size_t base, size_t n,
                          const size_t width, Rest *rest) {
    const char *values = (const char *)keys->values.buf + base * width;
    if (skips_first_round(values, width, n, rest)) return;
    Slot *homes[TILE];
    size_t left = 0;
    find_homes(table, values, width, n, homes);
    for (size_t i = 0; i < n; i++) {
        uint64_t found = is_at_home(homes[i], values, width, i) & !is_null(keys, base + i);
        homes[i]->number += found;
        rest->rows[left] = i, left += !found;
    }
    rest->count = left;
}

/* The keys come by value, or each store would make them be read again. */
static int add_rows(Table *table, const Keys keys, const void *amounts) {
    Rest rest;
    /* Keys with amounts are distinct as a rule. Without growth, the first of them stay at home. */
    if (amounts && !table->count && make_room(table, keys.rows, 0)) return OUT_OF_MEMORY;
    for (size_t base = 0; base < keys.rows; base += TILE) {
        size_t n = MIN(TILE, keys.rows - base);
        const Table copy = *table;
        if (amounts)
            for (rest.count = 0; rest.count < n; rest.count++) rest.rows[rest.count] = rest.count;
        else if (keys.width == VIEW)
            count_at_home(&copy, &keys, base, n, VIEW, &rest);
        else
            count_at_home(&copy, &keys, base, n, 8, &rest);
        int status = make_room(table, table->count, rest.count);
        if (status || (status = prepare(table, &keys, base, &rest))) return status;
        for (size_t k = 0; k < rest.count; k++) {
            Slot *slot = locate(table, rest.probes + k);
            uint64_t amount = amounts ? load64(amounts, base + rest.rows[k]) : 1;
            if ((int64_t)amount < 1 || (int64_t)(slot->number + amount) < 1) return NOT_POSITIVE;
            if (!slot->number && insert(table, slot, rest.probes + k)) return OUT_OF_MEMORY;
            slot->number += amount;
            Slot *first = home(table, rest.probes[k].hash), moved = *first;
            if (!amounts && slot->number > moved.number) /* the more frequent key goes home */
                *first = *slot, *slot = moved;
        }
    }
    return 0;
}

INLINE void find_at_home(const Table *table, const char *values, size_t n, const size_t width,
                         char *out, Rest *rest) {
    if (skips_first_round(values, width, n, rest)) return;
    Slot *homes[TILE];
    size_t left = 0;
    find_homes(table, values, width, n, homes);
    for (size_t i = 0; i < n; i++) {
        store64(out, i, homes[i]->number);
        rest->rows[left] = i, left += !is_at_home(homes[i], values, width, i);
    }
    rest->count = left;
}

/* A decoder gives every use of a dictionary's value the same view, so a long string that was looked
 * up a moment ago need be neither hashed nor compared. */
INLINE Slot *recent_slot(Slot *recent, const char *views, size_t i) {
    return recent + (tail_of(views, VIEW, i) * 0x9E3779B97F4A7C15 >> (64 - RECENT_BITS));
}

INLINE void find_in_recent(Slot *recent, const char *views, size_t n, char *out, Rest *rest) {
    size_t left = 0;
    for (size_t i = 0; i < n; i++) {
        const Slot *slot = recent_slot(recent, views, i);
        store64(out, i, slot->number);
        rest->rows[left] = i, left += !holds(slot, views, VIEW, i);
    }
    rest->count = left;
}

static int find_rows(const Table table, const Keys keys, uint64_t null, uint64_t absent, char *out,
                     Slot *recent) {
    Rest rest;
    for (size_t base = 0; base < keys.rows; base += TILE) {
        size_t n = MIN(TILE, keys.rows - base);
        const char *values = (const char *)keys.values.buf + base * keys.width;
        int remembers = recent && are_long(values, keys.width, n);
        if (remembers)
            find_in_recent(recent, values, n, out + 8 * base, &rest);
        else if (keys.width == VIEW)
            find_at_home(&table, values, n, VIEW, out + 8 * base, &rest);
        else
            find_at_home(&table, values, n, 8, out + 8 * base, &rest);
        if (prepare(&table, &keys, base, &rest)) return OUT_OF_RANGE;
        for (size_t k = 0; k < rest.count; k++) {
            uint64_t i = rest.rows[k], number = locate(&table, rest.probes + k)->number;
            store64(out, base + i, number = number ? number : absent);
            if (remembers)
                *recent_slot(recent, values, i) =
                    (Slot){head_of(values, VIEW, i), tail_of(values, VIEW, i), number};
        }
        fill_nulls(&keys, base, n, null, out);
    }
    return 0;
}

/* Without `bytes`, it only adds up their size. */
static size_t list_items(const Table *table, char *bytes, void *ends, void *numbers) {
    size_t size = 0, count = 0;
    for (Slot *slot = table->slots; slot < table->slots + ((size_t)1 << table->bits); slot++) {
        if (!slot->number) continue;
        size_t length = table->width == VIEW ? length_of(slot->head) : 8;
        if (bytes) {
            const char *own = (const char *)slot + (table->width == VIEW ? 4 : 8);
            memcpy(bytes + size, length > INLINE_BYTES ? table->heap + slot->tail : own, length);
            store64(numbers, count++, slot->number);
            store64(ends, count, size + length);
        }
        size += length;
    }
    return size;
}

static void free_table(PyObject *capsule) {
    Table *table = PyCapsule_GetPointer(capsule, "tabload.KeyTable");
    free(table->slots);
    free(table->heap);
    free(table);
}

/* The table, if it can be used in this way now. Width 0 stands for any. */
static Table *open_table(PyObject *capsule, size_t width, int to_write) {
    Table *table = PyCapsule_GetPointer(capsule, "tabload.KeyTable");
    if (table && width && width != table->width)
        return (Table *)fail(PyExc_ValueError, "the keys do not suit the table");
    if (table && (to_write ? table->users : table->users < 0))
        return (Table *)fail(PyExc_RuntimeError, "a table is being changed while it is in use");
    return table;
}

static PyObject *outcome(int status) {
    if (status == OUT_OF_RANGE) return fail(PyExc_IndexError, "a string is out of range");
    if (status == NOT_POSITIVE) return fail(PyExc_ValueError, "a number must be positive");
    return status ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

PyObject *table_new(PyObject *self, PyObject *args) {
    Py_ssize_t width, size;
    const char *secret;
    if (!PyArg_ParseTuple(args, "ny#", &width, &secret, &size)) return NULL;
    if ((width != 8 && width != VIEW) || size != 32)
        return fail(PyExc_ValueError, "a table needs a width of 8 or 16, and 32 secret bytes");
    Table *table = calloc(1, sizeof(Table));
    Slot *slots = new_slots(FIRST_BITS);
    PyObject *capsule =
        table && slots ? PyCapsule_New(table, "tabload.KeyTable", free_table) : PyErr_NoMemory();
    if (!capsule) {
        free(table);
        free(slots);
        return NULL;
    }
    memcpy(table->secret, secret, 32);
    table->width = width, table->bits = FIRST_BITS, table->slots = slots;
    return capsule;
}

PyObject *table_add(PyObject *self, PyObject *args) {
    PyObject *capsule, *result = NULL;
    Keys keys;
    Py_buffer amounts;
    if (!PyArg_ParseTuple(args, "OO&z*", &capsule, parse_keys, &keys, &amounts)) return NULL;
    Table *table;
    if (amounts.buf && (size_t)amounts.len != 8 * keys.rows) {
        fail(PyExc_ValueError, "the amounts do not suit the keys");
    } else if ((table = open_table(capsule, keys.width, 1))) {
        int status;
        table->users = -1;
        Py_BEGIN_ALLOW_THREADS
        status = add_rows(table, keys, amounts.buf);
        Py_END_ALLOW_THREADS
        table->users = 0;
        result = outcome(status);
    }
    release_keys(&keys);
    PyBuffer_Release(&amounts);
    return result;
}

PyObject *table_find(PyObject *self, PyObject *args) {
    PyObject *capsule, *result = NULL;
    Keys keys;
    unsigned long long null, absent;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "OO&KKw*", &capsule, parse_keys, &keys, &null, &absent, &out))
        return NULL;
    Table *table;
    if ((size_t)out.len != 8 * keys.rows || !null) {
        fail(PyExc_ValueError, "the output does not suit the keys, or a null's number is 0");
    } else if ((table = open_table(capsule, keys.width, 0))) {
        int status;
        table->users++;
        Table copy = *table;
        Py_BEGIN_ALLOW_THREADS
        int may_repeat = keys.heap_count && keys.rows >> RECENT_BITS;
        Slot *recent = may_repeat ? calloc(1 << RECENT_BITS, sizeof(Slot)) : NULL;
        status = find_rows(copy, keys, null, absent, out.buf, recent);
        free(recent);
        Py_END_ALLOW_THREADS
        table->users--;
        result = outcome(status);
    }
    release_keys(&keys);
    PyBuffer_Release(&out);
    return result;
}

/* The keys' bytes end to end, their offsets, and their numbers. */
PyObject *table_items(PyObject *self, PyObject *args) {
    PyObject *capsule, *result = NULL;
    Table *table;
    if (!PyArg_ParseTuple(args, "O", &capsule) || !(table = open_table(capsule, 0, 0))) return NULL;
    size_t size;
    table->users++;
    Py_BEGIN_ALLOW_THREADS
    size = list_items(table, NULL, NULL, NULL);
    Py_END_ALLOW_THREADS
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    PyObject *offsets = bytes ? PyBytes_FromStringAndSize(NULL, 8 * (table->count + 1)) : NULL;
    PyObject *numbers = offsets ? PyBytes_FromStringAndSize(NULL, 8 * table->count) : NULL;
    if (numbers) {
        char *to[] = {PyBytes_AsString(bytes), PyBytes_AsString(offsets), PyBytes_AsString(numbers)};
        Py_BEGIN_ALLOW_THREADS
        store64(to[1], 0, 0);
        list_items(table, to[0], to[1], to[2]);
        Py_END_ALLOW_THREADS
        result = PyTuple_Pack(3, bytes, offsets, numbers);
    }
    table->users--;
    Py_XDECREF(bytes);
    Py_XDECREF(offsets);
    Py_XDECREF(numbers);
    return result;
}
