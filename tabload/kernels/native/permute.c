/* A keyed bijection of row numbers. */
#include "common.h"

enum { ROUNDS = 6 };

typedef struct {
    uint64_t size;
    uint32_t high, low, keys[2 * ROUNDS];
} Network;

INLINE uint32_t advance(uint32_t digit, uint32_t other, uint32_t radix, const uint32_t *key,
                        const int narrow) {
    uint32_t x = (other ^ key[0]) * 0x9E3779B1u;
    x = ((x ^ (x >> 16)) + key[1]) * 0x85EBCA6Bu;
    digit += narrow ? ((x >> 16) * radix) >> 16 : (uint32_t)(((uint64_t)x * radix) >> 32);
    return MIN(digit, digit - radix); /* modulo the radix: too small a digit wraps to a huge one */
}

/* Round by round over many positions, which the compiler turns into vector code. */
INLINE void encrypt(const Network *net, uint32_t *restrict high, uint32_t *restrict low, size_t n) {
#define ROUND_PAIRS(narrow)                                                                     \
    for (const uint32_t *key = net->keys; key < net->keys + 2 * ROUNDS; key += 4) {             \
        for (size_t i = 0; i < n; i++) high[i] = advance(high[i], low[i], net->high, key, narrow); \
        for (size_t i = 0; i < n; i++) low[i] = advance(low[i], high[i], net->low, key + 2, narrow); \
    }
    if (net->high <= 1 << 16 && net->low <= 1 << 16) ROUND_PAIRS(1) else ROUND_PAIRS(0)
}

INLINE void permute_run(Network net, uint64_t start, uint64_t first, void *out, size_t count) {
    enum { TILE = 512 };
    uint32_t high[TILE], low[TILE];
    for (size_t base = 0, n; base < count; base += n) {
        uint32_t first_high = (uint32_t)((start + base) / net.low);
        uint32_t first_low = (uint32_t)((start + base) % net.low);
        n = MIN(MIN(TILE, count - base), net.low - first_low);
        for (size_t i = 0; i < n; i++) high[i] = first_high, low[i] = first_low + (uint32_t)i;
        encrypt(&net, high, low, n);
        uint32_t top = 0; /* only the last high digit can be past the end */
        for (size_t i = 0; i < n; i++) top |= high[i] == net.high - 1;
        for (size_t i = 0; top && i < n; i++)
            while ((uint64_t)high[i] * net.low + low[i] >= net.size)
                encrypt(&net, high + i, low + i, 1);
        for (size_t i = 0; i < n; i++)
            store64(out, base + i, first + (uint64_t)high[i] * net.low + low[i]);
    }
}

#ifdef CHOOSE_AVX2_AT_RUN_TIME
__attribute__((target("avx2"))) static void permute_avx2(Network net, uint64_t start,
                                                         uint64_t first, void *out, size_t count) {
    permute_run(net, start, first, out, count);
}
#endif

PyObject *permute(PyObject *self, PyObject *args) {
    Py_buffer keys, out;
    long long size, high, low, start, first;
    PyObject *result;
    if (!PyArg_ParseTuple(args, "LLLy*LLw*", &size, &high, &low, &keys, &start, &first, &out))
        return NULL;
    Network net = {(uint64_t)size, (uint32_t)high, (uint32_t)low, {0}};
    size_t count = (size_t)out.len / 8;
    if (high < 1 || low < 1 || high > 1LL << 31 || low > 1LL << 31 || size > high * low ||
        size <= (high - 1) * low || keys.len != sizeof net.keys) {
        result = fail(PyExc_ValueError, "the radices or keys do not suit the size");
    } else if (start < 0 || start > size || count > (uint64_t)(size - start)) {
        result = fail(PyExc_IndexError, "a position is out of range");
    } else {
        memcpy(net.keys, keys.buf, sizeof net.keys);
        Py_BEGIN_ALLOW_THREADS
#ifdef CHOOSE_AVX2_AT_RUN_TIME
        if (__builtin_cpu_supports("avx2"))
            permute_avx2(net, start, first, out.buf, count);
        else
#endif
            permute_run(net, start, first, out.buf, count);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    }
    PyBuffer_Release(&keys);
    PyBuffer_Release(&out);
    return result;
}
