/* The hash of a key that never changes. */
#include "keys.h"

INLINE uint64_t splitmix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

/* The length, then the little-endian words one by one. `bytes` is as `string_at` gave it. */
INLINE uint64_t hash_string(const char *bytes, size_t length, uint64_t seed) {
    uint64_t state = splitmix(seed + length);
    for (size_t word = 0; word < length / 8; word++) state = splitmix(state ^ load64(bytes, word));
    size_t rest = length % 8;
    if (!rest) return state;
    /* A view has room for a whole first word. Later ones are read from the string's end. */
    uint64_t last = length < 8 ? low_bytes(load64(bytes, 0), rest)
                               : load64(bytes + length - 8, 0) >> 8 * (8 - rest);
    return splitmix(state ^ last);
}

static int hash_rows(const Keys *keys, uint64_t seed, uint64_t null, uint64_t buckets,
                     uint64_t first, void *out) {
    for (size_t row = 0; row < keys->rows; row++) {
        uint64_t hash;
        if (is_null(keys, row)) {
            store64(out, row, null);
            continue;
        }
        if (keys->width == VIEW) {
            size_t length;
            const char *bytes = string_at(keys, row, &length);
            if (!bytes) return -1;
            hash = hash_string(bytes, length, seed);
        } else {
            hash = splitmix(load64(keys->values.buf, row) * 0x9E3779B97F4A7C15ull + seed);
        }
        store64(out, row, buckets ? hash % buckets + first : hash);
    }
    return 0;
}

PyObject *hash_keys(PyObject *self, PyObject *args) {
    Keys keys;
    Py_buffer out;
    unsigned long long seed, null, buckets, first;
    PyObject *result;
    if (!PyArg_ParseTuple(args, "O&KKKKw*", parse_keys, &keys, &seed, &null, &buckets, &first, &out))
        return NULL;
    if ((size_t)out.len != 8 * keys.rows) {
        result = fail(PyExc_ValueError, "the output does not suit the keys");
    } else {
        int status;
        Py_BEGIN_ALLOW_THREADS
        status = hash_rows(&keys, seed, null, buckets, first, out.buf);
        Py_END_ALLOW_THREADS
        result = status ? fail(PyExc_IndexError, "a string is out of range") : Py_NewRef(Py_None);
    }
    release_keys(&keys);
    PyBuffer_Release(&out);
    return result;
}
